import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
import torch

import rabbet
from backends import assert_same_bits
from meshes import assembled, elastic, elasticity, poisson
from rabbet import sparse
from systems import free_sheet, matrix_of, tridiagonal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def steps_of(backend, matrix, fixed=None, points=None, b=None, solver=sparse.cg, rtol=1e-8):
    """Solves with multigrid, and checks the residual with SciPy."""
    size, dtype = matrix.shape[0], str(matrix.dtype).removeprefix("torch.")
    b = np.ones(size) if b is None else b
    held = None if fixed is None else backend.put(fixed)
    preconditioner = "multigrid"
    if points is not None:
        modes = sparse.rigid_modes(backend.put(points, dtype))
        preconditioner = sparse.Multigrid(matrix, fixed=held, modes=modes)
    result = solver(
        matrix, backend.put(b, dtype), fixed=held, rtol=rtol, preconditioner=preconditioner
    )
    free = np.ones(size, bool) if fixed is None else ~fixed
    residual = b - matrix.to_scipy() @ backend.get(result.x).astype(float)
    # The allowance is for SciPy's own rounding.
    assert np.linalg.norm(residual[free]) <= 1.1 * rtol * np.linalg.norm(b[free])
    return result.iterations


@pytest.mark.parametrize("side", [16, 32, 64])
def test_steps_do_not_grow_with_the_mesh(torch_device, side):
    assert steps_of(torch_device, *poisson(torch_device, (side,) * 3)) <= 20


def test_jumps_in_the_coefficients(torch_device, rng):
    patches = np.kron(10 ** rng.uniform(0, 4, (4, 4, 4)), np.ones((8, 8, 8)))
    assert steps_of(torch_device, *poisson(torch_device, (32,) * 3, coefficients=patches)) <= 30


@pytest.mark.parametrize("sizes", [(1, 1, 1 / 30), (1 / 30, 1, 1)])
def test_flat_cells(torch_device, sizes):
    assert steps_of(torch_device, *poisson(torch_device, (32,) * 3, sizes)) <= 60


@pytest.mark.parametrize("counts", [(16, 16, 16), (80, 8, 8)])
def test_elasticity(framework, counts):
    assert steps_of(framework, *elasticity(framework, counts)) <= 40


def test_elasticity_on_tetrahedra(torch_device, data_folder):
    mesh = pytest.importorskip("meshio").read(data_folder / "ball.msh")
    points, cells = mesh.points, mesh.cells_dict["tetra"]
    corners = np.concatenate([points[cells], np.ones((len(cells), 4, 1))], 2)
    slopes = np.linalg.inv(corners)[:, :3]
    products = np.einsum("e,eia,ejb->eabij", abs(np.linalg.det(corners)), slopes, slopes)
    matrix = assembled(torch_device, cells, len(points), elastic(products))
    fixed = (points[:, 0] < np.quantile(points[:, 0], 0.1)) | ~np.isin(range(len(points)), cells)
    assert steps_of(torch_device, matrix, fixed.repeat(3), points) <= 40


def test_a_power_network(framework, data_folder):
    matrix = matrix_of(framework, scipy.io.mmread(data_folder / "1138_bus.mtx"))
    jacobi = sparse.cg(matrix, framework.put(np.ones(1138)), rtol=1e-8)
    assert steps_of(framework, matrix) < jacobi.iterations / 4


def test_steps_are_near_pyamgs(torch_device):
    pyamg = pytest.importorskip("pyamg")
    entries, residuals = pyamg.gallery.poisson((24, 24, 24), format="csr"), []
    theirs = pyamg.smoothed_aggregation_solver(entries)
    theirs.solve(np.ones(24**3), tol=1e-8, accel="cg", residuals=residuals)
    assert steps_of(torch_device, matrix_of(torch_device, entries)) <= 2 * len(residuals)


@pytest.mark.parametrize("solver", [sparse.bicgstab, sparse.gmres])
def test_it_serves_the_other_solvers(framework, solver):
    assert steps_of(framework, *elasticity(framework, (8, 6, 6)), solver=solver) <= 30


def test_float32(framework):
    system = elasticity(framework, (6, 8, 8), dtype="float32")
    assert steps_of(framework, *system, rtol=1e-4) <= 20


ODD = {
    "one row": lambda: np.array([[3.0]]),
    "diagonal": lambda: scipy.sparse.diags_array(np.arange(1.0, 1000)),
    "nothing but positive entries": lambda: abs(tridiagonal(999, 4.0)),
    "parts": lambda: scipy.sparse.block_diag([tridiagonal(n) for n in (1, 2, 500, 3, 700)]),
    "pairs": lambda: scipy.sparse.kron(scipy.sparse.eye_array(500), tridiagonal(2)),
    "a star": lambda: scipy.sparse.block_array(
        [
            [[[9000.0]], -np.ones((1, 8999))],
            [-np.ones((8999, 1)), 1.1 * scipy.sparse.eye_array(8999)],
        ]
    ),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_matrices_are_ordinary_input(framework, name):
    assert steps_of(framework, matrix_of(framework, ODD[name]())) <= 25


@pytest.mark.parametrize("has_hubs", [False, True])
def test_a_graph_that_is_no_mesh_gets_no_dense_level(torch_device, rng, has_hubs):
    nodes = 40_000
    ends = rng.integers(nodes, size=(2, 4 * nodes))
    ends[0] = nodes ** rng.random(4 * nodes) if has_hubs else ends[0]
    links = scipy.sparse.csr_array((np.ones(4 * nodes), tuple(ends)), (nodes, nodes))
    links = links + links.T
    matrix = matrix_of(torch_device, scipy.sparse.diags_array(links.sum(1) + 0.01) - links)
    tracemalloc.start()
    try:
        assert steps_of(torch_device, matrix, b=rng.normal(size=nodes)) <= 25
        # A dense second level would take 500 bytes for each entry of the matrix.
        assert tracemalloc.get_traced_memory()[1] < 300 * matrix.nnzb
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("side", [1, 2, 3, 6, 8, 9])
def test_any_blocks_and_a_run_of_long_rows(torch_device, rng, side, dtype):
    # The long rows have more blocks than a kernel takes at once.
    clique = 201 * np.eye(200) - np.ones((200, 200))
    scalars = scipy.sparse.block_diag([tridiagonal(3000, 2.01), clique, tridiagonal(999, 2.01)])
    factor = np.eye(side) + 0.1 * rng.normal(size=(side, side))
    rows, cols = map(torch_device.put, scalars.coords)
    blocks = torch_device.put(scalars.data[:, None, None] * (factor @ factor.T), dtype)
    matrix = sparse.from_triplets(rows, cols, blocks, scalars.shape)
    b = rng.normal(size=matrix.shape[0])
    assert steps_of(torch_device, matrix, b=b, rtol=1e-4) <= 10


def test_an_ill_conditioned_matrix_keeps_its_precision(torch_device, rng):
    # With levels in float16, this takes over 50 steps.
    springs = rng.uniform(1, 2, 100_001)
    diagonals = [-springs[1:-1], springs[:-1] + springs[1:], -springs[1:-1]]
    matrix = matrix_of(torch_device, scipy.sparse.diags_array(diagonals, offsets=[-1, 0, 1]))
    assert steps_of(torch_device, matrix, rtol=1e-4) <= 40


def test_empty_and_all_fixed(framework):
    for size in (0, 300):
        matrix = sparse.from_diagonal(framework.put(np.ones(size)))
        multigrid = sparse.Multigrid(matrix, fixed=framework.put(np.ones(size, bool)))
        assert multigrid.levels == [size]
        assert_same_bits(framework.get(multigrid(framework.put(np.ones(size)))), np.zeros(size))


def test_unused_nodes_and_a_part_that_nothing_holds(framework, rng):
    entries = scipy.sparse.block_diag([free_sheet(rng), scipy.sparse.coo_array((50, 50))])
    b = entries @ rng.normal(size=950)
    assert steps_of(framework, matrix_of(framework, entries), b=b) <= 30


def test_a_cycle_is_symmetric_and_ignores_what_is_fixed(framework, rng):
    matrix, fixed, points = elasticity(framework, (6, 6, 6))
    fixed |= rng.random(len(fixed)) < 0.05
    modes = sparse.rigid_modes(framework.put(points))
    multigrid = sparse.Multigrid(matrix, fixed=framework.put(fixed), modes=modes)
    assert multigrid.levels[0] == len(fixed) > multigrid.levels[1]
    u, v = rng.normal(size=(2, len(fixed)))
    of_u, of_v = (
        framework.get(multigrid(framework.lay_out(np.where(fixed, np.nan, r), "sliced")))
        for r in (u, v)
    )
    assert not of_u[fixed].any()
    # The cycle rounds to float32.
    assert abs(v @ of_u - u @ of_v) < 1e-5 * (u @ of_u)


@pytest.mark.parametrize(("of_matrix", "of_r"), [(1e200, 1), (1e-200, 1e-300), (1, 1e250)])
def test_scales_do_not_matter(framework, rng, of_matrix, of_r):
    matrix, r = matrix_of(framework, tridiagonal(400, 2.1)), rng.normal(size=400)
    expected = framework.get(sparse.Multigrid(matrix)(framework.put(r)))
    actual = framework.get(sparse.Multigrid(of_matrix * matrix)(framework.put(of_r * r)))
    np.testing.assert_allclose(actual / (of_r / of_matrix), expected, atol=1e-4)


def test_update(framework, rng):
    matrix, fixed, points = elasticity(framework, (8, 8, 8))
    modes = sparse.rigid_modes(framework.put(points))
    multigrid = sparse.Multigrid(matrix, fixed=framework.put(fixed), modes=modes)
    r = framework.put(rng.normal(size=len(fixed)))
    before, levels = framework.get(multigrid(r)), multigrid.levels
    modes[...] = 0
    multigrid.update(matrix.T * 2)
    after = framework.get(multigrid(r))
    np.testing.assert_allclose(after, before / 2, atol=1e-5 * abs(before).max())
    assert multigrid.levels == levels

    with pytest.raises(ValueError, match="update: the matrix has another structure"):
        multigrid.update(sparse.from_diagonal(matrix.diagonal_blocks()))
    with pytest.raises(TypeError, match="update: the matrix has dtype float32"):
        multigrid.update(matrix.astype("float32"))
    matrix.values[...] = 0
    assert_same_bits(framework.get(multigrid(r)), after)


def test_update_compares_every_column(framework):
    ring = scipy.sparse.eye_array(6) * 2 + np.roll(np.eye(6), 1, 0)
    with pytest.raises(ValueError, match="another structure"):
        sparse.Multigrid(matrix_of(framework, ring)).update(matrix_of(framework, ring.T))


def test_every_run_gives_the_same_bits(framework, rng, threads):
    matrix, fixed = poisson(framework, (28,) * 3)
    r, results = framework.put(rng.normal(size=len(fixed))), []
    for count in (1, 3):
        rabbet.set_num_threads(count)
        results.append(framework.get(sparse.Multigrid(matrix, fixed=framework.put(fixed))(r)))
    assert_same_bits(*results)


def test_what_does_not_fit_is_refused(framework):
    matrix, b = matrix_of(framework, tridiagonal(4)), framework.put(np.ones(4))
    fixed = framework.put(np.arange(4) == 0)
    multigrid = sparse.Multigrid(matrix, fixed=fixed)
    for other in (None, ~fixed):
        with pytest.raises(ValueError, match="cg: fixed differs from the Multigrid's"):
            sparse.cg(matrix, b, fixed=other, preconditioner=multigrid)
    with pytest.raises(ValueError, match="gmres: the matrix has size 3"):
        sparse.gmres(matrix_of(framework, tridiagonal(3)), b[:3], preconditioner=multigrid)
    with pytest.raises(ValueError, match=r"r has shape \(3,\)"):
        multigrid(b[:3])
    with pytest.raises(TypeError, match="modes has dtype float32"):
        sparse.Multigrid(matrix, modes=framework.put(np.ones((4, 1)), "float32"))
    for shape in [(4,), (3, 1), (4, 0), (4, 65)]:
        with pytest.raises(ValueError, match="modes"):
            sparse.Multigrid(matrix, modes=framework.put(np.ones(shape)))
    with pytest.raises(TypeError, match="A is of type"):
        sparse.Multigrid(b)
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="build it again"):
            duplicate(multigrid)


@pytest.mark.parametrize("axes", [2, 3])
def test_rigid_modes_keep_every_distance(framework, rng, axes):
    points = rng.normal(size=(5, axes)) + 1000
    modes = framework.get(sparse.rigid_modes(framework.put(points)))
    assert modes.shape == (5 * axes, 3 * axes - 3)
    assert np.linalg.cond(modes) < 10
    moves = modes.reshape(5, axes, -1)
    stretch = np.einsum("abi,abim->abm", points[:, None] - points, moves[:, None] - moves)
    assert abs(stretch).max() < 1e-11


def test_gradients(torch_device, rng):
    matrix, fixed = poisson(torch_device, (6, 6, 6))
    fixed = torch_device.put(fixed)
    multigrid = sparse.Multigrid(matrix, fixed=fixed)
    r, weights = map(torch_device.put, rng.normal(size=(2, 343)))
    (multigrid(r.requires_grad_()) @ weights).backward()
    assert torch.equal(r.grad, multigrid(weights))

    def loss(scale, preconditioner):
        options = {"fixed": fixed, "rtol": 1e-10, "preconditioner": preconditioner}
        return sparse.cg(scale * matrix, r.detach(), **options).x @ weights

    scale = torch_device.put(2.0)
    for preconditioner in ("multigrid", multigrid):
        slope = torch.func.grad(loss)(scale, preconditioner)
        torch.testing.assert_close(slope, -loss(scale, None) / 2)
    with pytest.warns(UserWarning, match="no gradient for A"):
        sparse.Multigrid(scale.requires_grad_() * matrix)(weights)


def test_a_graph_keeps_the_levels_that_it_recorded(gpu):
    matrix, fixed = poisson(gpu, (16,) * 3)
    multigrid, r = sparse.Multigrid(matrix, fixed=gpu.put(fixed)), gpu.put(np.ones(len(fixed)))
    expected, graph = multigrid(r), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        z = multigrid(r)
    for _ in range(2):
        multigrid.update(3 * matrix)
    graph.replay()
    assert torch.equal(z, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_levels_take_little_memory(torch_device, dtype):
    matrix, fixed, points = elasticity(torch_device, (20,) * 3, dtype=dtype)
    modes = sparse.rigid_modes(torch_device.put(points, dtype))
    fixed = torch_device.put(fixed)
    own = matrix.nnzb * (9 * modes.itemsize + 4)

    def in_use():
        # On the CPU the levels are NumPy's arrays, which tracemalloc sees.
        return (
            torch.cuda.memory_allocated() if modes.is_cuda else tracemalloc.get_traced_memory()[0]
        )

    tracemalloc.start()
    try:
        before = in_use()
        multigrid = sparse.Multigrid(matrix, fixed=fixed, modes=modes)
        assert 0.5 * own < in_use() - before <= 1.5 * own
        del multigrid
        assert in_use() - before <= (0 if modes.is_cuda else 0.01 * own)
    finally:
        tracemalloc.stop()
