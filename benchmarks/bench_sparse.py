import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch

import solving
from machine import Machine
from rabbet import sparse
from timing import Result, Timing, wall


def hexahedral_mesh(side: int, device: str) -> tuple[torch.Tensor, int]:
    """Returns the mesh's cells and its number of nodes."""
    cells, points = solving.box((side, side, side), device)
    return cells, len(points)


def triplets_of(cells: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return cells.repeat_interleave(8, 1).ravel(), cells.repeat(1, 8).ravel()


def stored_bytes(matrix: sparse.BsrMatrix) -> int:
    return int(matrix.to_torch().values().nbytes) + 4 * matrix.nnzb


def assembly(
    machine: Machine,
    name: str,
    triplets: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    nodes: int,
    *,
    with_peers: bool = True,
) -> Result:
    rows, cols, values = triplets
    ours = machine.time(lambda: sparse.from_triplets(*triplets, (nodes, nodes)))
    matrix = sparse.from_triplets(*triplets, (nodes, nodes))
    indices = torch.stack([rows, cols]).long()

    def coalesce() -> torch.Tensor:
        shape = (nodes, nodes, 3, 3)
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()

    expected = coalesce()
    torch.testing.assert_close(matrix.values, expected.values())
    assert torch.equal(matrix.columns.long(), expected.indices()[1])
    peers = {"torch `coalesce`": wall(coalesce)} if with_peers else {}
    if with_peers and not machine.on_gpu:
        within = np.indices((3, 3), np.int32)
        places = [
            (3 * x.numpy()[:, None, None] + within[i]).ravel() for i, x in enumerate([rows, cols])
        ]
        entries = (values.numpy().ravel(), tuple(places))
        peers["SciPy"] = wall(lambda: scipy.sparse.coo_array(entries, matrix.shape).tobsr((3, 3)))
    floor = machine.floor(44 * len(rows) + stored_bytes(matrix))
    return Result(f"`from_triplets`, {name}", ours, peers, floor)


def transpose(machine: Machine, name: str, matrix: sparse.BsrMatrix) -> Result:
    x = torch.randn(matrix.shape[0], device=machine.device)
    torch.testing.assert_close((matrix.T @ x) @ x, (matrix @ x) @ x, rtol=1e-4, atol=1)
    return Result(
        f"`transpose`, {name}",
        machine.time(matrix.transpose),
        {} if machine.on_gpu else {"SciPy": wall(matrix.to_scipy().transpose)},
        machine.floor(2 * stored_bytes(matrix)),
    )


def peer_of(machine: Machine, matrix: sparse.BsrMatrix) -> tuple[str, Any]:
    """Returns the peer's name and its form of the matrix. For 1 x 1 blocks, CSR is its fastest."""
    scalars = matrix.block_shape == (1, 1)
    if not machine.on_gpu:
        return "SciPy", matrix.to_scipy().tocsr() if scalars else matrix.to_scipy()
    if not scalars:
        return "cuSPARSE", matrix.to_torch()
    return "cuSPARSE", solving.as_csr(matrix)


def product(machine: Machine, name: str, matrix: sparse.BsrMatrix) -> Result:
    x = torch.randn(matrix.shape[1], dtype=matrix.dtype, device=machine.device)
    peer, theirs = peer_of(machine, matrix)
    their_x = x if machine.on_gpu else x.numpy()
    torch.testing.assert_close(matrix @ x, torch.as_tensor(theirs @ their_x), rtol=1e-3, atol=0.05)
    return Result(
        f"`A @ x`, {name}",
        machine.time(lambda: matrix @ x),
        {peer: wall(lambda: theirs @ their_x)},
        machine.floor(stored_bytes(matrix) + 4 * matrix.grid[0] + 2 * x.nbytes),
    )


def eager_cg(matrix: Any, inverses: torch.Tensor, b: torch.Tensor, steps: int) -> torch.Tensor:
    """Block-Jacobi CG that never tests for convergence, and so never waits for the device."""
    x, r = torch.zeros_like(b), b.clone()
    p = (inverses * r.view(-1, 1, 3)).sum(2).ravel()
    r_dot_z = r @ p
    for _ in range(steps):
        q = matrix @ p
        alpha = r_dot_z / (p @ q)
        x.addcmul_(p, alpha)
        r.addcmul_(q, alpha, value=-1)
        z = (inverses * r.view(-1, 1, 3)).sum(2).ravel()
        r_dot_z, before = r @ z, r_dot_z
        p = z.addcmul_(p, r_dot_z / before)
    return x


def solve_step(machine: Machine, plan: sparse.AssemblyPlan, elements: int) -> Result:
    """Times a whole solve, set-up included, and divides by its number of steps."""
    steps = 100 if machine.on_gpu else 30
    springs = torch.kron(8.001 * torch.eye(8) - 1, torch.eye(3) + 0.2).view(8, 3, 8, 3)
    stiffness = 1 + torch.rand(elements, 1, 1, 1, 1, device=machine.device)
    matrix = plan.assemble(stiffness * springs.transpose(1, 2).contiguous().to(machine.device))
    b = torch.randn(matrix.shape[0], device=machine.device)
    inverses = torch.linalg.inv(matrix.diagonal_blocks().cpu()).contiguous()
    peer, theirs = peer_of(machine, matrix)
    if machine.on_gpu:
        peer, inverses = "PyTorch on cuSPARSE", inverses.cuda()
    else:
        places = np.arange(len(inverses) + 1)
        jacobi = scipy.sparse.bsr_array((inverses.numpy(), places[:-1], places))

    def their_solve() -> Any:
        if machine.on_gpu:
            return eager_cg(theirs, inverses, b, steps)
        return scipy.sparse.linalg.cg(theirs, b.numpy(), rtol=0, maxiter=steps, M=jacobi)[0]

    def per_step(solve: Callable[[], object]) -> Timing:
        timing = wall(solve)
        return dataclasses.replace(timing, microseconds=timing.microseconds / steps)

    x, iterations, _, _ = sparse.cg(matrix, b, rtol=0, maxiter=steps)
    assert iterations == steps
    assert (x - torch.as_tensor(their_solve())).norm() < 1e-2 * x.norm()
    return Result(
        f"a step of `cg`, in a solve of {steps}",
        per_step(lambda: sparse.cg(matrix, b, rtol=0, maxiter=steps)),
        {peer: per_step(their_solve)},
        machine.floor(stored_bytes(matrix) + 14 * b.nbytes),
    )


def results(machine: Machine) -> Iterator[Result]:
    warnings.filterwarnings("ignore", "Sparse (BSR|CSR) tensor support is in beta")
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    warnings.filterwarnings("ignore", "rabbet.sparse.cg: the solve did not converge")
    side, device = 64 if machine.on_gpu else 24, machine.device
    cells, nodes = hexahedral_mesh(side, device)
    rows, cols = triplets_of(cells)
    n, grid = len(rows), (nodes, nodes)
    values = torch.randn(n, 3, 3, device=device)

    order = torch.randperm(n, device=device)
    yield assembly(machine, f"{side}^3 mesh, {n:,} of 3 x 3", (rows, cols, values), nodes)
    yield assembly(machine, "the same, shuffled", (rows[order], cols[order], values[order]), nodes)
    yield assembly(machine, "the same, all in one row", (rows * 0, cols, values), nodes)

    plan, matrix = (
        sparse.plan_elements(cells, nodes),
        sparse.from_triplets(rows, cols, values, grid),
    )
    out = plan.assemble(values)
    assert torch.equal(out.to_torch().values(), matrix.to_torch().values())
    yield Result("`plan_elements`", machine.time(lambda: sparse.plan_elements(cells, nodes)))
    yield Result(
        "`plan.assemble`",
        machine.time(lambda: plan.assemble(values, out=out)),
        floor=machine.floor(40 * n + stored_bytes(matrix)),
    )

    yield transpose(machine, "the mesh", matrix)
    shifted = sparse.from_triplets(rows, (cols + 1) % nodes, values, grid)
    yield transpose(machine, "a structure that is not symmetric", shifted)

    yield product(machine, "the mesh", matrix)
    for block in (1, 2, 4, 6):
        blocks = plan.assemble(torch.randn(n, block, block, device=device))
        yield product(machine, f"{block} x {block} blocks", blocks)
    yield product(machine, "float64", plan.assemble(values.double()))
    skewed_rows = (nodes ** torch.rand(n // 2, device=device)).int() - 1
    skewed = sparse.from_triplets(skewed_rows, cols[order[: n // 2]], values[: n // 2], grid)
    yield product(machine, "row i about 1/i as long", skewed)
    yield solve_step(machine, plan, len(cells))

    cells, nodes = hexahedral_mesh(round(side * 10 ** (1 / 3)), device)
    values = torch.randn(64 * len(cells), 3, 3, device=device)
    name = f"ten times the mesh, {len(values):,}"
    yield assembly(machine, name, (*triplets_of(cells), values), nodes, with_peers=False)
    yield from solving.results(machine)
