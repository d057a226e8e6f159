"""The rows of the sparse family that time whole solves, and products of matrices."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from machine import Machine
from rabbet import sparse
from timing import Result, Timing, wall

RTOL = 1e-8


def box(counts: tuple[int, int, int], device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The cells of a mesh of unit cubes, and its nodes' coordinates."""
    x, y, z = counts
    points = torch.cartesian_prod(*(torch.arange(n + 1.0, device=device) for n in counts)).double()
    node = torch.arange(len(points), dtype=torch.int32, device=device).view(x + 1, y + 1, z + 1)
    corners = [node[i : x + i, j : y + j, k : z + k] for i, j, k in np.ndindex(2, 2, 2)]
    return torch.stack(corners, -1).view(-1, 8), points


def element_matrix(*, elastic: bool) -> torch.Tensor:
    """Of a trilinear unit cube: Laplace's, or that of a solid whose Poisson ratio is 0.3."""
    corners = torch.tensor(list(itertools.product([False, True], repeat=3)))
    gauss = 0.5 + (corners.double() - 0.5) / 3**0.5
    factors = torch.where(corners, gauss[:, None], 1 - gauss[:, None])
    slopes = factors.prod(2, keepdim=True) / factors * (2 * corners - 1)
    products = torch.einsum("gai,gbj->abij", slopes, slopes) / 8
    laplace = torch.einsum("abii->ab", products)[..., None, None]
    return 1.5 * products + products.mT + laplace * torch.eye(3) if elastic else laplace


def stiffness(cells: torch.Tensor, nodes: int, *, elastic: bool) -> sparse.BsrMatrix:
    element = element_matrix(elastic=elastic).to(cells.device)
    plan = sparse.plan_elements(cells, nodes)
    matrix = plan.assemble(element.expand(len(cells), *element.shape))
    assert matrix.nnzb > 0  # Reading it gives back the spare room.
    return matrix


def few_runs(work: Callable[[], object]) -> Timing:
    """For work that is long, and that waits for the device by itself."""
    samples = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        samples.append((time.perf_counter() - start) * 1e6)
    return Timing.of(samples[1:])


def pyamg_solve(matrix: sparse.BsrMatrix, free: Any, modes: torch.Tensor | None) -> Timing:
    """It has no fixed unknowns, so it gets the system that is left."""
    import pyamg

    entries = matrix.to_scipy().tocsr()[free][:, free]
    entries = entries if modes is None else entries.tobsr(matrix.block_shape)
    b, near_null = np.ones(entries.shape[0]), None if modes is None else modes.numpy()[free]

    def solve() -> None:
        x = pyamg.smoothed_aggregation_solver(entries, near_null).solve(b, tol=RTOL, accel="cg")
        assert np.linalg.norm(b - entries @ x) < 2 * RTOL * np.linalg.norm(b)

    return few_runs(solve)


def solves(
    machine: Machine, counts: tuple[int, int, int], *, elastic: bool, with_jacobi: bool = True
) -> Iterator[Result]:
    cells, points = box(counts, machine.device)
    matrix = stiffness(cells, len(points), elastic=elastic)
    fixed = (points[:, 0] == 0).repeat_interleave(matrix.block_shape[0])
    modes = sparse.rigid_modes(points) if elastic else None
    b = torch.ones_like(fixed, dtype=torch.float64)

    def build() -> sparse.Multigrid:
        return sparse.Multigrid(matrix, fixed=fixed, modes=modes)

    def solve(preconditioner: Any) -> sparse.CgResult:
        return sparse.cg(matrix, b, fixed=fixed, rtol=RTOL, preconditioner=preconditioner)

    multigrid = build()
    ours = solve(multigrid)
    assert ours.converged
    steps, peers = f"{ours.iterations} steps", {}
    if with_jacobi:
        jacobi = solve("block_jacobi")
        assert (ours.x - jacobi.x).norm() < 1e-6 * ours.x.norm()
        steps += f" for {jacobi.iterations:,}"
        peers["block Jacobi"] = few_runs(lambda: solve("block_jacobi"))
    name = f"{'elasticity' if elastic else 'Poisson'}, {' x '.join(map(str, counts))}"
    yield Result(f"`cg` with multigrid, {name}: {steps}", few_runs(lambda: solve(multigrid)), peers)
    if not machine.on_gpu:
        peers = {**peers, "PyAMG": pyamg_solve(matrix, ~fixed.numpy(), modes)}
    yield Result("the same, with the set-up", few_runs(lambda: solve(build())), peers)


def as_csr(matrix: sparse.BsrMatrix) -> torch.Tensor:
    parts = matrix.offsets, matrix.columns, matrix.to_torch().values().ravel()
    return torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False)


def square(machine: Machine, side: int) -> Result:
    cells, points = box((side, side, side), machine.device)
    matrix = stiffness(cells, len(points), elastic=False).astype("float32")
    x = torch.randn(len(points), device=machine.device)
    torch.testing.assert_close((matrix @ matrix) @ x, matrix @ (matrix @ x), rtol=1e-4, atol=1e-4)
    theirs = as_csr(matrix) if machine.on_gpu else matrix.to_scipy().tocsr()
    peer = {"cuSPARSE" if machine.on_gpu else "SciPy": wall(lambda: theirs @ theirs)}
    return Result(f"`A @ A`, Poisson, {side}^3, float32", wall(lambda: matrix @ matrix), peer)


def many_columns(machine: Machine, nodes: int) -> Iterator[Result]:
    edges, device = 16 * nodes, machine.device
    rows = (nodes ** torch.rand(edges, device=device)).int() - 1
    cols = torch.randint(nodes, (edges,), device=device)
    matrix = sparse.from_triplets(rows, cols, torch.randn(edges, device=device), (nodes, nodes))
    theirs = as_csr(matrix)

    def product(x: torch.Tensor) -> Result:
        torch.testing.assert_close(matrix @ x, theirs @ x, rtol=1e-3, atol=0.1)
        name = f"`A @ X`, {x.shape[1]} columns, {nodes:,} rows, row i about 1/i as long"
        return Result(name, wall(lambda: matrix @ x), {"torch CSR": wall(lambda: theirs @ x)})

    for width in (64, 256):
        yield product(torch.randn(nodes, width, device=device))


def results(machine: Machine) -> Iterator[Result]:
    yield square(machine, 64 if machine.on_gpu else 24)
    yield from many_columns(machine, 10**6 if machine.on_gpu else 20_000)
    if machine.on_gpu:
        yield from solves(machine, (64, 64, 64), elastic=True)
        # Block Jacobi takes seconds for each solve of this size.
        if torch.cuda.mem_get_info()[0] > 30e9:
            yield from solves(machine, (128, 128, 128), elastic=True, with_jacobi=False)
        yield from solves(machine, (320, 32, 32), elastic=True)
        yield from solves(machine, (128, 128, 128), elastic=False)
    else:
        yield from solves(machine, (24, 24, 24), elastic=True)
        yield from solves(machine, (48, 48, 48), elastic=False)
