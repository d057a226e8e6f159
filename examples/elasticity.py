"""Bend a solid under its own weight: linear elasticity on tetrahedra, from the mesh to a picture.

    python examples/elasticity.py [MESH] [--output FILE.vtu] [--plot FILE.png]

MESH is any file that meshio reads, in metres; without one, a steel beam is made. The solid is
clamped at the low end of its longest axis. Gravity pulls along -z, or -y if that axis is z.
Everything between the mesh and the displacements stays on the GPU, if there is one.
"""

import argparse
import dataclasses
import itertools
import math
import pathlib
import sys
import time

import meshio
import numpy as np
import scipy.sparse.csgraph
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

from rabbet import sparse

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

GRAVITY = 9.81
BEAM_LENGTH, BEAM_SIDE = 1.0, 0.1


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


def make_beam(across: int) -> tuple[Floats, Indices]:
    """Cubes, `across` to a side, each cut into six tetrahedra around its diagonal."""
    counts = np.array([round(across * BEAM_LENGTH / BEAM_SIDE), across, across])
    points = np.indices(counts + 1, np.float64).reshape(3, -1).T * (BEAM_SIDE / across)
    node = np.arange(len(points)).reshape(counts + 1)
    steps = node[1, 0, 0], node[0, 1, 0], node[0, 0, 1]
    paths = np.array([np.cumsum([0, *order]) for order in itertools.permutations(steps)])
    return points, (node[:-1, :-1, :-1].reshape(-1, 1, 1) + paths).reshape(-1, 4)


def beam_theory(material: Material) -> float:
    """The beam's tip deflection by Timoshenko's theory: bending plus shear."""
    weight = material.density * GRAVITY
    bending = 1.5 * weight * BEAM_LENGTH**4 / (material.young * BEAM_SIDE**2)
    return bending + 0.6 * weight * BEAM_LENGTH**2 / material.shear


def read_mesh(path: pathlib.Path) -> tuple[Floats, Indices]:
    """Surface cells are left out, and a quadratic tetrahedron is taken by its corners."""
    try:
        mesh = meshio.read(path)
    # Its readers fail in many ways, and it exits once it has tried all that fit the suffix.
    except (Exception, SystemExit) as error:
        cause = (
            "it is not in a format that fits its suffix" if isinstance(error, SystemExit) else error
        )
        raise MeshError(f"meshio cannot read it: {cause}") from error
    kinds = {block.type: block.dim for block in mesh.cells if len(block)}
    if not any(kind.startswith("tetra") for kind in kinds):
        raise MeshError(f"it has no tetrahedra; its cells are: {', '.join(kinds) or 'none'}")
    if others := [kind for kind, dim in kinds.items() if dim == 3 and not kind.startswith("tetra")]:
        raise MeshError(f"it has {', '.join(others)} cells; expected tetrahedra to fill the volume")

    points = np.asarray(mesh.points, np.float64)
    blocks = [block.data[:, :4] for block in mesh.cells if block.type.startswith("tetra")]
    cells = np.concatenate(blocks).astype(np.int64)
    if points.shape[1:] != (3,) or cells.min() < 0 or cells.max() >= len(points):
        raise MeshError("a tetrahedron names a node for which it has no three coordinates")
    if not np.isfinite(points[cells]).all():
        raise MeshError("a node's coordinates are not finite")
    # Gmsh lists an element once for each group that it is in.
    cells = cells[np.sort(np.unique(np.sort(cells), axis=0, return_index=True)[1])]
    edges = points[cells[:, 1:]] - points[cells[:, :1]]
    solid = np.abs(np.linalg.det(edges)) > 1e-12 * np.abs(edges).max((1, 2)) ** 3
    if not solid.any():
        raise MeshError("its tetrahedra are all flat")
    if not solid.all():
        print(f"left out {(~solid).sum():,} flat tetrahedra")
    return points, cells[solid]


def support(points: Floats, cells: Indices) -> tuple[Indices, int]:
    """The nodes to clamp, and the axis of gravity."""
    used = np.unique(cells)
    extent = np.ptp(points[used], axis=0)
    axis = int(extent.argmax())
    depth = (points[used, axis] - points[used, axis].min()) / extent[axis]
    # A round or pointed end is clamped deeper, until it cannot turn about the clamped nodes.
    for limit in (1e-6, 0.05, 0.2, 1):
        clamped = used[depth <= limit]
        spread = points[clamped] - points[clamped[0]]
        if np.linalg.matrix_rank(spread, tol=1e-6 * extent[axis]) >= 2:
            break

    links = np.ones(cells.size), (cells[:, :1].repeat(4), cells.ravel())
    graph = scipy.sparse.coo_array(links, (len(points),) * 2)
    _, part = scipy.sparse.csgraph.connected_components(graph, directed=False)
    if loose := len(np.setdiff1d(part[used], part[clamped])):
        raise MeshError(f"{loose} of its parts share no node with the clamped end, and would fall")
    return clamped, 1 if axis == 2 else 2


def element_matrices(
    corners: torch.Tensor, material: Material
) -> tuple[torch.Tensor, torch.Tensor]:
    """From [E, 4, 3] coordinates, the stiffness [E, 4, 4, 3, 3] and the volume [E]."""
    edges = corners[:, 1:] - corners[:, :1]
    normals = torch.linalg.cross(edges.roll(-1, 1), edges.roll(-2, 1))
    determinants = (edges[:, 0] * normals[:, 0]).sum(1)
    # Of the four shape functions. Turning an element inside out changes both signs, and not these.
    gradients = normals / determinants[:, None, None]
    gradients = torch.cat([-gradients.sum(1, keepdim=True), gradients], 1)
    volumes = determinants.abs() / 6

    outer = (volumes[:, None, None] * gradients)[:, :, None, :, None] * gradients[:, None, :, None]
    stiffness = material.lame * outer + material.shear * outer.mT
    stiffness.diagonal(0, 3, 4).add_(material.shear * outer.diagonal(0, 3, 4).sum(3, keepdim=True))
    return stiffness.contiguous(), volumes


def displacements(points: Floats, cells: Indices, material: Material, device: str) -> Floats:
    """[nodes, 3]; zero for a node that no tetrahedron uses."""
    clamped, down = support(points, cells)
    nodes, elements = len(points), torch.tensor(cells, device=device)
    stiffness, volumes = element_matrices(torch.tensor(points, device=device)[elements], material)
    fixed = torch.zeros(nodes, 3, dtype=torch.bool, device=device)
    fixed[clamped] = True

    start = time.perf_counter()
    matrix = sparse.plan_elements(elements, nodes).assemble(stiffness)
    # The load is assembled too, as a matrix of one column: a quarter of the weight at each corner.
    weights = volumes.repeat_interleave(4) * (material.density * GRAVITY / 4)
    rows = 3 * elements.ravel() + down
    load = sparse.from_triplets(rows, torch.zeros_like(rows), -weights, (3 * nodes, 1)).to_dense()
    print(f"assembled {matrix.nnzb:,} blocks on {device} in {time.perf_counter() - start:.3f} s")

    start = time.perf_counter()
    result = sparse.cg(matrix, load.ravel(), fixed=fixed.ravel())
    if not result.converged:
        raise MeshError("the solve did not converge; is a part held by only an edge or a corner?")
    print(f"solved in {result.iterations:,} steps and {time.perf_counter() - start:.3f} s")
    return np.asarray(result.x.view(nodes, 3).cpu())


def draw(points: Floats, cells: Indices, moved: Floats, path: pathlib.Path) -> None:
    faces = np.sort(cells[:, list(itertools.combinations(range(4), 3))].reshape(-1, 3))
    faces, counts = np.unique(faces, axis=0, return_counts=True)
    used, surface = np.unique(faces[counts == 1], return_inverse=True)
    surface, distance = surface.reshape(-1, 3), np.linalg.norm(moved[used], axis=1)
    gain = 0.15 * np.ptp(points[used], axis=0).max() / distance.max() if distance.any() else 1
    bent = points[used] + gain * moved[used]

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.add_subplot(projection="3d", xlabel="x", ylabel="y", zlabel="z")
    skin = axes.plot_trisurf(*bent.T, triangles=surface, cmap="viridis", antialiased=False)
    skin.set_array(distance[surface].mean(1))
    skin.set_clim(0, distance.max())
    axes.set_box_aspect(np.ptp(bent, axis=0))
    axes.locator_params(nbins=2)
    axes.set_title(f"Under its own weight, with displacements drawn {gain:,.0f} times larger")
    figure.colorbar(skin, label="displacement, m", shrink=0.7, pad=0.1)
    figure.savefig(path)


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("mesh", nargs="?", type=pathlib.Path, help="default: a beam")
    parser.add_argument("--across", type=int, default=8, help="cubes across the beam")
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
        points, cells = read_mesh(arguments.mesh) if arguments.mesh else make_beam(arguments.across)
        print(f"{len(cells):,} tetrahedra on {len(points):,} nodes")
        moved = displacements(points, cells, material, arguments.device)
    except MeshError as error:
        sys.exit(f"{arguments.mesh or 'the beam'}: {error}")

    print(f"largest displacement: {np.linalg.norm(moved, axis=1).max():.4g} m")
    if not arguments.mesh:
        tip, theory = -moved[points[:, 0] == points[:, 0].max(), 2].mean(), beam_theory(material)
        print(f"tip deflection: {tip:.4g} m, {tip / theory:.1%} of beam theory's {theory:.4g} m")
    result = meshio.Mesh(points, [("tetra", cells)], point_data={"displacement": moved})
    result.write(arguments.output, "vtu")
    draw(points, cells, moved, arguments.plot)
    print(f"wrote {arguments.output} and {arguments.plot}")


if __name__ == "__main__":
    main()
