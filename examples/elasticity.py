"""Bend a solid under its own weight: linear elasticity, from the mesh to a picture.

    python examples/elasticity.py [MESH] [--output FILE.vtu] [--plot FILE.png]

MESH is any file of tetrahedra or hexahedra that meshio reads, in metres; without one, a steel beam
is made. The solid is clamped at the low end of its longest axis. Gravity pulls along -z, or -y if
that axis is z.
Everything between the mesh and the displacements stays on the GPU, if there is one.
"""

import argparse
import dataclasses
import itertools
import math
import pathlib
import sys
import time
import warnings

import meshio
import numpy as np
import scipy.sparse.csgraph
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

from rabbet import sparse

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Cells = dict[str, Indices]
"""By their kind, in meshio's words."""
History = list[tuple[float, float]]
"""Seconds, and the residual after them as a share of the load."""

GRAVITY = 9.81
BEAM_LENGTH, BEAM_SIDE = 1.0, 0.1
MOST_STEPS = 10_000

# A hexahedron's corners, in meshio's order.
CUBE = np.array([(x, y, z) for z in (0, 1) for x, y in [(0, 0), (1, 0), (1, 1), (0, 1)]])


@dataclasses.dataclass(frozen=True)
class Element:
    """A kind of cell, by its shape functions at the points where it is integrated."""

    values: Floats
    """[points, corners], times each point's share of the reference cell's volume."""
    slopes: Floats
    """[points, corners, 3], along the reference cell's axes."""
    faces: list[tuple[int, ...]]


def trilinear() -> Element:
    points = 0.5 + (CUBE - 0.5) / math.sqrt(3)  # Gauss's, two along each axis.
    factors = np.where(CUBE, points[:, None], 1 - points[:, None])
    values = factors.prod(2)
    faces = [(0, 1, 2, 3), (4, 5, 6, 7), (0, 1, 5, 4), (1, 2, 6, 5), (2, 3, 7, 6), (3, 0, 4, 7)]
    return Element(values / 8, values[..., None] / factors * (2 * CUBE - 1), [*faces])


ELEMENTS = {
    "tetra": Element(
        np.full((1, 4), 1 / 24),
        np.array([[(-1, -1, -1), *np.eye(3)]]),
        list(itertools.combinations(range(4), 3)),
    ),
    "hexahedron": trilinear(),
}


class MeshError(Exception):
    """Why a mesh cannot be simulated."""


@dataclasses.dataclass(frozen=True)
class Material:
    young: float = 210e9
    poisson: float = 0.3
    density: float = 7850.0

    @property
    def shear(self) -> float:
        return self.young / (2 * (1 + self.poisson))

    @property
    def lame(self) -> float:
        return 2 * self.shear * self.poisson / (1 - 2 * self.poisson)


def make_beam(across: int, kind: str = "tetra") -> tuple[Floats, Cells]:
    """Cubes, `across` to a side: whole, or each cut into six tetrahedra around its diagonal."""
    counts = np.array([round(across * BEAM_LENGTH / BEAM_SIDE), across, across])
    nodes: list[int] = (counts + 1).tolist()
    points = np.indices(nodes, np.float64).reshape(3, -1).T * (BEAM_SIDE / across)
    node = np.arange(len(points)).reshape(nodes)
    steps = node[1, 0, 0], node[0, 1, 0], node[0, 0, 1]
    paths = np.array([np.cumsum([0, *order]) for order in itertools.permutations(steps)])
    corners = paths if kind == "tetra" else CUBE @ steps
    cells = node[:-1, :-1, :-1].reshape(-1, 1, 1) + corners
    return points, {kind: cells.reshape(-1, corners.shape[-1])}


def beam_theory(material: Material) -> float:
    """The beam's tip deflection by Timoshenko's theory: bending plus shear."""
    weight = material.density * GRAVITY
    bending = 1.5 * weight * BEAM_LENGTH**4 / (material.young * BEAM_SIDE**2)
    return bending + 0.6 * weight * BEAM_LENGTH**2 / material.shear


def read_mesh(path: pathlib.Path) -> tuple[Floats, Cells]:
    """Surface cells are left out, and a quadratic cell is taken by its corners."""
    try:
        mesh = meshio.read(path)
    # Its readers fail in many ways, and it exits once it has tried all that fit the suffix.
    except (Exception, SystemExit) as error:
        cause = (
            "it is not in a format that fits its suffix" if isinstance(error, SystemExit) else error
        )
        raise MeshError(f"meshio cannot read it: {cause}") from error
    blocks = [(block.type.rstrip("0123456789"), block) for block in mesh.cells if len(block)]
    kinds = {kind: block.dim for kind, block in blocks}
    if not kinds.keys() & ELEMENTS:
        found = ", ".join(kinds) or "none"
        raise MeshError(f"it has no tetrahedra or hexahedra; its cells are: {found}")
    if others := [kind for kind, dim in kinds.items() if dim == 3 and kind not in ELEMENTS]:
        raise MeshError(
            f"it has {', '.join(others)} cells; expected tetrahedra or hexahedra to fill the volume"
        )

    points, cells = np.asarray(mesh.points, np.float64), {}
    for kind, element in ELEMENTS.items():
        corners = element.values.shape[1]
        listed = [block.data[:, :corners] for own, block in blocks if own == kind]
        if listed and len(solid := tidied(points, np.concatenate(listed), element)):
            cells[kind] = solid
    if not cells:
        raise MeshError("its cells are all flat")
    return points, cells


def tidied(points: Floats, cells: Indices, element: Element) -> Indices:
    """The cells without those that are repeated or flat."""
    cells = cells.astype(np.int64)
    if points.shape[1:] != (3,) or cells.min() < 0 or cells.max() >= len(points):
        raise MeshError("a cell names a node for which it has no three coordinates")
    if not np.isfinite(points[cells]).all():
        raise MeshError("a node's coordinates are not finite")
    # Gmsh lists an element once for each group that it is in.
    cells = cells[np.sort(np.unique(np.sort(cells), axis=0, return_index=True)[1])]
    edges = points[cells] - points[cells[:, :1]]
    jacobians = element.slopes.swapaxes(1, 2) @ edges[:, None]
    sizes = np.linalg.det(jacobians)
    signs = np.sign(sizes) * (np.abs(sizes) > 1e-12 * np.abs(edges).max((1, 2))[:, None] ** 3)
    if tangled := (np.ptp(signs, axis=1) > 0).sum():
        raise MeshError(f"{tangled} of its hexahedra are folded; are their corners out of order?")
    solid = signs[:, 0] != 0
    if not solid.all():
        print(f"left out {(~solid).sum():,} flat cells")
    return np.asarray(cells[solid])


def support(points: Floats, cells: Cells) -> tuple[Indices, int]:
    """The nodes to clamp, and the axis of gravity."""
    nodes = np.concatenate([each.ravel() for each in cells.values()])
    used = np.unique(nodes)
    extent = np.ptp(points[used], axis=0)
    axis = int(extent.argmax())
    depth = (points[used, axis] - points[used, axis].min()) / extent[axis]
    # A round or pointed end is clamped deeper, until it cannot turn about the clamped nodes.
    for limit in (1e-6, 0.05, 0.2, 1):
        clamped = used[depth <= limit]
        spread = points[clamped] - points[clamped[0]]
        if np.linalg.matrix_rank(spread, tol=1e-6 * extent[axis]) >= 2:
            break

    firsts = np.concatenate([each[:, 0].repeat(each.shape[1]) for each in cells.values()])
    links = np.ones(len(nodes)), (firsts, nodes)
    graph = scipy.sparse.coo_array(links, (len(points),) * 2)
    _, part = scipy.sparse.csgraph.connected_components(graph, directed=False)
    if loose := len(np.setdiff1d(part[used], part[clamped])):
        raise MeshError(f"{loose} of its parts share no node with the clamped end, and would fall")
    return clamped, 1 if axis == 2 else 2


def element_matrices(
    corners: torch.Tensor, element: Element, material: Material
) -> tuple[torch.Tensor, torch.Tensor]:
    """From [E, k, 3] coordinates, the stiffness [E, k, k, 3, 3] and each corner's volume [E, k]."""
    values, slopes = corners.new_tensor(element.values), corners.new_tensor(element.slopes)
    edges = slopes.mT @ (corners - corners[:, :1])[:, None]
    normals = torch.linalg.cross(edges.roll(-1, 2), edges.roll(-2, 2))
    determinants = (edges[:, :, 0] * normals[:, :, 0]).sum(2)
    # Of the shape functions. Turning an element inside out changes both signs, and not these.
    gradients = slopes @ (normals / determinants[..., None, None])
    volumes = determinants.abs()[..., None] * values

    outer = torch.einsum("ep,epai,epbj->eabij", volumes.sum(2), gradients, gradients)
    stiffness = material.lame * outer + material.shear * outer.mT
    stiffness.diagonal(0, 3, 4).add_(material.shear * outer.diagonal(0, 3, 4).sum(3, keepdim=True))
    return stiffness.contiguous(), volumes.sum(1)


@dataclasses.dataclass(frozen=True)
class System:
    matrix: sparse.BsrMatrix
    load: torch.Tensor
    fixed: torch.Tensor
    modes: torch.Tensor

    def multigrid(self) -> sparse.Multigrid:
        return sparse.Multigrid(self.matrix, fixed=self.fixed, modes=self.modes)

    def solve(self, multigrid: sparse.Multigrid | None, maxiter: int) -> sparse.CgResult:
        return sparse.cg(
            self.matrix,
            self.load,
            fixed=self.fixed,
            maxiter=maxiter,
            preconditioner=multigrid or "block_jacobi",
        )


def assemble(points: Floats, cells: Cells, material: Material, device: str) -> System:
    clamped, down = support(points, cells)
    nodes, coordinates = len(points), torch.tensor(points, device=device)
    fixed = torch.zeros(nodes, 3, dtype=torch.bool, device=device)
    fixed[clamped] = True

    start, matrices, load = time.perf_counter(), [], coordinates.new_zeros(3 * nodes)
    for kind, listed in cells.items():
        elements = torch.tensor(listed, device=device)
        stiffness, volumes = element_matrices(coordinates[elements], ELEMENTS[kind], material)
        matrices.append(sparse.plan_elements(elements, nodes).assemble(stiffness))
        # The load is assembled too, as a matrix of one column.
        rows, weights = 3 * elements.ravel() + down, material.density * GRAVITY * volumes.ravel()
        column = sparse.from_triplets(rows, torch.zeros_like(rows), weights, (3 * nodes, 1))
        load -= column.to_dense().ravel()
    matrix = sum(matrices[1:], matrices[0])
    print(f"assembled {matrix.nnzb:,} blocks on {device} in {time.perf_counter() - start:.3f} s")
    return System(matrix, load, fixed.ravel(), sparse.rigid_modes(coordinates))


def displacements(system: System) -> Floats:
    """[nodes, 3]; zero for a node that no cell uses."""
    start = time.perf_counter()
    result = system.solve(system.multigrid(), MOST_STEPS)
    if not result.converged:
        raise MeshError("the solve did not converge; is a part held by only an edge or a corner?")
    print(f"solved in {result.iterations:,} steps and {time.perf_counter() - start:.3f} s")
    return np.asarray(result.x.view(-1, 3).cpu())


def history(system: System, *, with_multigrid: bool, most_seconds: float = math.inf) -> History:
    """Times solves from the start, set-up included, that are allowed more and more steps."""
    found, steps, load = [], 1, float(system.load[~system.fixed].norm())
    start = time.perf_counter()
    multigrid = system.multigrid() if with_multigrid else None
    set_up = time.perf_counter() - start
    while True:
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            result = system.solve(multigrid, steps)
        seconds = set_up + time.perf_counter() - start
        found.append((seconds, result.residual / load if load else 1))
        if result.converged or result.iterations < steps or seconds > most_seconds:
            return found
        steps *= 2


def surface_of(cells: Cells) -> Indices:
    """Triangles that cover the faces which only one cell has."""
    triangles = []
    for kind, listed in cells.items():
        faces = np.concatenate(listed[:, ELEMENTS[kind].faces].swapaxes(0, 1))
        _, first, counts = np.unique(np.sort(faces), axis=0, return_index=True, return_counts=True)
        outer = faces[first[counts == 1]]
        triangles += [outer[:, [0, last - 1, last]] for last in range(2, outer.shape[1])]
    return np.concatenate(triangles)


def draw(
    points: Floats, cells: Cells, moved: Floats, histories: dict[str, History], path: pathlib.Path
) -> None:
    used, surface = np.unique(surface_of(cells), return_inverse=True)
    surface, distance = surface.reshape(-1, 3), np.linalg.norm(moved[used], axis=1)
    gain = 0.15 * np.ptp(points[used], axis=0).max() / distance.max() if distance.any() else 1
    bent = points[used] + gain * moved[used]

    figure = Figure(figsize=(12, 5), layout="constrained")
    axes = figure.add_subplot(1, 3, (1, 2), projection="3d", xlabel="x", ylabel="y", zlabel="z")
    skin = axes.plot_trisurf(*bent.T, triangles=surface, cmap="viridis", antialiased=False)
    skin.set_array(distance[surface].mean(1))
    skin.set_clim(0, distance.max())
    axes.set_box_aspect(np.ptp(bent, axis=0))
    axes.locator_params(nbins=2)
    axes.set_title(f"Under its own weight, with displacements drawn {gain:,.0f} times larger")
    figure.colorbar(skin, label="displacement, m", shrink=0.7, pad=0.1)

    chart = figure.add_subplot(1, 3, 3, xlabel="seconds, with the set-up", ylabel="residual / load")
    for name, found in histories.items():
        chart.semilogy(*zip(*found, strict=True), marker="o", label=name)
    chart.set_title("Time to solution")
    chart.legend()
    figure.savefig(path)


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("mesh", nargs="?", type=pathlib.Path, help="default: a beam")
    parser.add_argument("--across", type=int, default=8, help="cubes across the beam")
    parser.add_argument("--cells", choices=ELEMENTS, default="tetra", help="of the beam")
    parser.add_argument("--young", type=float, default=Material.young, help="in pascals")
    parser.add_argument("--poisson", type=float, default=Material.poisson)
    parser.add_argument("--density", type=float, default=Material.density, help="in kg/m^3")
    parser.add_argument("--output", type=pathlib.Path, default="elasticity.vtu")
    parser.add_argument("--plot", type=pathlib.Path, default="elasticity.png")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    arguments = parser.parse_args(words)
    for name in ("across", "young", "density"):
        if not 0 < getattr(arguments, name) < math.inf:
            parser.error(f"--{name} is {getattr(arguments, name)}; expected a positive number")
    if not -1 < arguments.poisson < 0.5:
        parser.error(f"--poisson is {arguments.poisson}; expected between -1 and 0.5")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no GPU")
    for path in (arguments.output, arguments.plot):
        if not path.parent.is_dir():
            parser.error(f"{path}: there is no folder {path.parent}")
        if arguments.mesh and path.resolve() == arguments.mesh.resolve():
            parser.error(f"{path} would overwrite the mesh; choose another --output or --plot")
    if arguments.plot.suffix[1:].lower() not in Figure().canvas.get_supported_filetypes():
        parser.error(f"--plot is {arguments.plot}; expected a suffix such as .png or .pdf")
    return arguments


def main(words: list[str] | None = None) -> None:
    arguments = parse_arguments(words)
    material = Material(arguments.young, arguments.poisson, arguments.density)
    try:
        points, cells = (
            read_mesh(arguments.mesh)
            if arguments.mesh
            else make_beam(arguments.across, arguments.cells)
        )
        print(f"{sum(map(len, cells.values())):,} cells on {len(points):,} nodes")
        system = assemble(points, cells, material, arguments.device)
        moved = displacements(system)
    except MeshError as error:
        sys.exit(f"{arguments.mesh or 'the beam'}: {error}")

    print(f"largest displacement: {np.linalg.norm(moved, axis=1).max():.4g} m")
    if not arguments.mesh:
        tip, theory = -moved[points[:, 0] == points[:, 0].max(), 2].mean(), beam_theory(material)
        print(f"tip deflection: {tip:.4g} m, {tip / theory:.1%} of beam theory's {theory:.4g} m")
    result = meshio.Mesh(points, [*cells.items()], point_data={"displacement": moved})
    result.write(arguments.output, "vtu")
    fast = history(system, with_multigrid=True)
    slow = history(system, with_multigrid=False, most_seconds=1 + 5 * fast[-1][0])
    draw(points, cells, moved, {"multigrid": fast, "block Jacobi": slow}, arguments.plot)
    print(f"wrote {arguments.output} and {arguments.plot}")


if __name__ == "__main__":
    main()
