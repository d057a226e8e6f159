"""Sums, multiples and products of matrices."""

import itertools
import operator

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
import torch

from backends import FLOATS, assert_same_bits, dtype_name, round_to
from rabbet import sparse

every_dtype = pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int16", "int32", "int64"])


def random_matrix(backend, rng, grid, blocks=(1, 1), dtype="float64", count=None):
    """Of small integers, so that every sum is exact. It has spare room."""
    count = grid[0] * grid[1] // 4 if count is None else count
    rows, cols = (backend.put(rng.integers(-1, size, count)) for size in grid)
    values = backend.put(rng.integers(-3, 4, (count, *blocks)), dtype)
    return sparse.from_triplets(rows, cols, values, grid)


def on(backend, entries, dtype="float64"):
    entries = scipy.sparse.coo_array(entries)
    parts = backend.put(entries.row), backend.put(entries.col), backend.put(entries.data, dtype)
    return sparse.from_triplets(*parts, entries.shape)


def pattern(matrix):
    stored = matrix.to_scipy()
    return scipy.sparse.csr_array(
        (np.ones(matrix.nnzb), stored.indices, stored.indptr), matrix.grid
    )


def dense(matrix):
    return matrix.to_scipy().astype(float).toarray()


def assert_structure(backend, matrix, expected):
    expected.sort_indices()
    np.testing.assert_array_equal(backend.get(matrix.offsets), expected.indptr)
    np.testing.assert_array_equal(backend.get(matrix.columns), expected.indices)


def assert_values(backend, matrix, expected, dtype):
    assert dtype_name(matrix) == dtype
    exact = expected if "float" in dtype else expected.astype(np.int64)
    np.testing.assert_array_equal(backend.get(matrix.to_dense()), round_to(exact, dtype))


@every_dtype
def test_sums_and_multiples(framework, rng, dtype):
    dtype = dtype if framework.holds(dtype) else "float32"
    for grid, blocks in [((30, 50), (1, 1)), ((9, 7), (2, 3)), ((0, 4), (1, 1)), ((1, 1), (3, 3))]:
        a, b = (random_matrix(framework, rng, grid, blocks, dtype) for _ in range(2))
        results = a + b, a - b, -a, 3 * a, a * framework.put(2), a + a * 2, a - a
        assert_structure(framework, results[0], pattern(a) + pattern(b))
        assert_structure(framework, results[-1], pattern(a))
        a, b = dense(a), dense(b)
        for result, expected in zip(
            results, [a + b, a - b, -a, 3 * a, 2 * a, 3 * a, 0 * a], strict=True
        ):
            assert_values(framework, result, expected, dtype)


def test_any_spelling_of_alpha(framework):
    matrix = sparse.from_diagonal(framework.put([3.0]))
    for alpha in (0.1, np.float64(0.1), np.array(0.1), framework.put(0.1)):
        products = alpha * matrix, matrix * alpha, matrix / alpha
        assert [product.values.item() for product in products] == [3 * 0.1, 3 * 0.1, 3 / 0.1]
    assert (sparse.from_diagonal(framework.put([1])) * (2**62 + 1)).values.item() == 2**62 + 1
    assert (matrix * 10**30).values.item() == 3 * 1e30


def test_matrices_of_one_plan_share_only_its_structure(framework):
    plan = sparse.plan(framework.put([0, 1, 1]), framework.put([1, 0, 0]), (2, 2))
    a, b = (plan.assemble(framework.put(values)) for values in ([1.0, 2, 3], [4.0, 5, 6]))
    assert a.nnzb == 2
    for result in (a + b, b - a, b.copy(), 1 * b, b.astype("float64")):
        assert plan.assemble(framework.put(np.zeros(3)), out=result) is result
    assert [dense(m).tolist() for m in (a, b)] == [[[0, 1], [5, 0]], [[0, 4], [11, 0]]]
    assert_values(framework, b.astype(np.int16), dense(b), "int16")


@every_dtype
def test_products(framework, rng, dtype):
    dtype = dtype if framework.holds(dtype) else "float32"
    shapes = [(1, 1, 1), (3, 3, 3), (3, 3, 6), (6, 3, 6), (6, 6, 6), (2, 5, 1), (1, 1, 40)]
    grids = [(20, 30, 25), (3, 200, 9), (0, 3, 2), (2, 0, 3)]
    for (r, k, c), (rows, inner, cols) in itertools.product(shapes, grids):
        a = random_matrix(framework, rng, (rows, inner), (r, k), dtype)
        b = random_matrix(framework, rng, (inner, cols), (k, c), dtype)
        product = a @ b
        assert_structure(framework, product, pattern(a) @ pattern(b))
        assert_values(framework, product, dense(a) @ dense(b), dtype)


def assert_product(backend, left, right):
    product = on(backend, left) @ on(backend, right)
    error = product.to_scipy().tocsr() - scipy.sparse.csr_array(left) @ right
    assert not (abs(error) > 1e-13 * (abs(scipy.sparse.csr_array(left)) @ abs(right))).nnz
    return product


@pytest.mark.parametrize(
    ("rows", "inner", "cols", "left", "right"),
    [
        (5000, 300, 400, 8, 9),
        (40, 500, 10**6, 30, 30),
        (6, 9000, 9000, 4000, 3),
        (9, 9, 10**4, 3, 6000),
    ],
)
def test_rows_of_every_length(framework, rng, rows, inner, cols, left, right):
    def scattered(height, width, length):
        places = (
            rng.integers(height, size=height * length),
            rng.integers(width, size=height * length),
        )
        return scipy.sparse.csr_array((rng.normal(size=height * length), places), (height, width))

    a, b = scattered(rows, inner, left), scattered(inner, cols, right)
    first, second = (assert_product(framework, a, b) for _ in range(2))
    assert_structure(framework, first, abs(a) @ abs(b))
    assert_same_bits(framework.get(first.values), framework.get(second.values))


def test_a_row_of_a_million_terms(torch_device):
    row = scipy.sparse.csr_array(np.ones((1, 10**6)))
    assert assert_product(torch_device, row, scipy.sparse.eye_array(10**6)).nnzb == 10**6
    assert assert_product(torch_device, row, row.T).nnzb == 1
    assert assert_product(torch_device, [[2.0], [0.0]], row).nnzb == 10**6


def test_the_widest_grid(framework):
    last = 2**31 - 2
    parts = [0] * 300, last - np.arange(300)[::-1] * 7_000_000, np.ones(300)
    wide = sparse.from_triplets(*map(framework.put, parts), (1, last + 1))
    assert framework.get((on(framework, [[2.0]]) @ wide).columns).tolist() == parts[1].tolist()


@pytest.mark.parametrize("length", [3, 3000])
def test_terms_are_summed_in_order(framework, length):
    row = np.array([[1e20, -1e20, *[1] * (length - 2)]])
    column = on(framework, np.ones((length, 1)))
    assert (on(framework, row) @ column).values.item() == length - 2
    assert (on(framework, row[:, ::-1]) @ column).values.item() == 0


def test_a_galerkin_product(framework, rng):
    a = random_matrix(framework, rng, (60, 60), (3, 3))
    p = random_matrix(framework, rng, (60, 9), (3, 6))
    assert_values(framework, p.T @ a @ p, dense(p).T @ dense(a) @ dense(p), "float64")


def test_public_matrices(torch_device, data_folder):
    matrices = [scipy.io.mmread(path).astype(float) for path in sorted(data_folder.glob("*.mtx"))]
    for left, right in itertools.product(matrices, matrices + [m.T for m in matrices]):
        if left.shape[1] == right.shape[0]:
            assert_product(torch_device, left, right)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [12, 13, 64, 200])
def test_many_columns(framework, rng, dtype, width):
    dtype = dtype if framework.holds(dtype) else "float32"
    rows = (700 ** rng.random(9000)).astype(int) * 2 - 2
    parts = rows, rng.integers(9000, size=9000), round_to(rng.integers(-2, 3, 9000), dtype)
    entries = scipy.sparse.coo_array((parts[2].astype(float), parts[:2]), (1500, 9000))
    x = rng.integers(-2, 3, (9000, width))
    for layout in ("dense", "offset"):
        product = on(framework, entries, dtype) @ framework.lay_out(x, layout, dtype)
        np.testing.assert_array_equal(framework.get(product), round_to(entries @ x, dtype))


def test_matrices_that_do_not_fit(framework):
    def diagonal(shape, dtype="float64"):
        return sparse.from_diagonal(framework.put(np.ones(shape), dtype))

    a, integers = diagonal(3), diagonal(3, "int32")
    structure = sparse.from_triplets(*[framework.put([0])] * 2, None, (3, 3))
    for function in (operator.add, operator.sub, operator.matmul):
        with pytest.raises(TypeError, match="the other matrix has dtype float32; expected float64"):
            function(a, diagonal(3, "float32"))
        for other in (diagonal((1, 3, 3)), diagonal((3, 3, 3)), diagonal(4)):
            with pytest.raises(ValueError, match=r"has grid \(3, 3\) and blocks \(1, 1\)"):
                function(a, other)
        for pair in [(a, structure), (structure, a), (structure, structure)]:
            with pytest.raises(ValueError, match="a structure alone"):
                function(*pair)
    for wrong in [
        lambda: a + a.astype("float32"),
        lambda: 2.0 * integers,
        lambda: integers * framework.put(2.0),
        lambda: integers / 2,
        lambda: a * a,
        lambda: a * 1j,
        lambda: a * framework.put([1.0, 2, 3]),
        lambda: a + 1,
        lambda: a.astype("uint8"),
    ]:
        with pytest.raises(TypeError, match=r"rabbet\.sparse\.BsrMatrix"):
            wrong()


FORMULAS = {
    "sum": lambda a, b, _: a - b + a,
    "one structure": lambda a, _, alpha: a * alpha - a / alpha + -a.copy(),
    "product": lambda a, b, _: a @ b.T @ a.astype("float64"),
}


def formula_of(backend, rng, name):
    places = backend.put(rng.integers(-1, 3, (2, 2, 7)))

    def formula(a, b, alpha):
        a, b = (sparse.from_triplets(*at, x, (3, 3)) for at, x in zip(places, [a, b], strict=True))
        return FORMULAS[name](a, b, alpha).to_dense()

    arrays = *rng.normal(size=(2, 7, 2, 3)), 1.5
    return formula, [backend.put(array).requires_grad_() for array in arrays]


@pytest.mark.parametrize("name", FORMULAS)
def test_gradients(torch_device, rng, name):
    assert torch.autograd.gradcheck(*formula_of(torch_device, rng, name), fast_mode=True)


def test_sums_and_matvec_trace_whole(torch_device, rng):
    a, b = (random_matrix(torch_device, rng, (5, 5)) for _ in range(2))
    x, alpha = torch_device.put(np.ones(5)), torch_device.put(2.0).requires_grad_()

    def step(x, alpha):
        return (a + (b * 0.5 - b.__mul__(alpha))).matvec(x)

    results = [torch.compile(step, fullgraph=True, backend="aot_eager")(x, alpha), step(x, alpha)]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(result.sum(), alpha)[0] for result in results))


def test_scipy_takes_a_matrix_as_an_operator(rng):
    entries = np.diag(np.arange(1.0, 21)) + np.eye(20, k=1)
    matrix, b = sparse.from_scipy(scipy.sparse.csr_array(entries)), rng.normal(size=20)
    np.testing.assert_allclose(scipy.sparse.linalg.aslinearoperator(matrix).T @ b, b @ entries)
    np.testing.assert_allclose(entries @ scipy.sparse.linalg.gmres(matrix, b, rtol=1e-12)[0], b)
    largest = scipy.sparse.linalg.eigsh(matrix + matrix.T, 1, return_eigenvectors=False)
    np.testing.assert_allclose(largest, np.linalg.eigvalsh(entries + entries.T)[-1])
