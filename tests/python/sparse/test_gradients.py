import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from backends import FLOATS, unit_roundoff
from rabbet import sparse

# With repeats, an empty row, and triplets that are negative or past the grid.
ROWS = [0, 3, 0, -1, 1, 3, 4, 0, 1]
COLS = [2, 0, 2, 1, 1, 2, 0, 0, 1]
GRID = (4, 3)


def leaf(backend, values, dtype="float64"):
    return backend.put(values, dtype).requires_grad_()


def build(backend, values, **options):
    return sparse.from_triplets(backend.put(ROWS), backend.put(COLS), values, GRID, **options)


def gradcheck(function, *inputs):
    assert torch.autograd.gradcheck(function, inputs, atol=1e-7, rtol=1e-5, fast_mode=True)


@pytest.mark.parametrize("block", [(), (2, 3)])
def test_assembly(torch_backend, rng, block):
    values = leaf(torch_backend, rng.normal(size=(9, *block)))
    plan = sparse.plan(torch_backend.put(ROWS), torch_backend.put(COLS), GRID, count=8)
    gradcheck(lambda v: build(torch_backend, v).values, values)
    gradcheck(lambda v: plan.assemble(v).values, values)

    elements = sparse.plan_elements(torch_backend.put([[0, 1], [1, 2], [2, -1]]), 3)
    matrices = leaf(torch_backend, rng.normal(size=(3, 2, 2, *block)))
    gradcheck(lambda v: elements.assemble(v).values, matrices)


def test_skipped_pruned_and_masked_triplets_get_zero(torch_device):
    values = leaf(torch_device, [1, 0, 3, 4, 5, 6, 7, 8, 9])
    mask = build(torch_device, None, count=7)
    build(torch_device, values, prune_zeros=True, mask=mask, count=8).values.sum().backward()
    assert values.grad.tolist() == [1, 0, 1, 0, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("width", [(), (3,), (70,)])
@pytest.mark.parametrize("shrunk", [False, True])
def test_transpose_and_product(torch_backend, rng, width, shrunk):
    def function(values, x):
        matrix = build(torch_backend, values)
        if shrunk:
            assert matrix.nnzb == 5
        transposed = matrix.T
        return transposed @ (matrix @ x), transposed.values

    inputs = rng.normal(size=(9, 2, 3)), rng.normal(size=(9, *width))
    gradcheck(function, *(leaf(torch_backend, array) for array in inputs))


@pytest.mark.parametrize("shrunk", [False, True])
def test_dense_and_diagonal_blocks(torch_device, rng, shrunk):
    def function(values):
        matrix = build(torch_device, values)
        if shrunk:
            assert matrix.nnzb == 5
        return matrix.to_dense(), matrix.diagonal_blocks()

    gradcheck(function, leaf(torch_device, rng.normal(size=(9, 2, 3))))


def test_a_trace_keeps_the_matrixs_term(torch_device):
    k = leaf(torch_device, np.ones(9))
    (build(torch_device, k).to_dense().trace() + k.sum()).backward()
    assert k.grad.tolist() == [1, 1, 1, 1, 2, 1, 1, 2, 2]


def test_assembling_into_a_matrix(torch_device):
    plan = sparse.plan(torch_device.put(ROWS), torch_device.put(COLS), GRID)
    values, x = leaf(torch_device, np.ones(9)), torch_device.put([1.0, 2.0, 3.0])
    matrix = plan.assemble(values.detach())
    memory = matrix.values.data_ptr()
    for factor in (1, 2):
        values.grad = None
        (plan.assemble(factor * values * values, out=matrix) @ x).sum().backward()
        assert (values.grad / (2 * factor)).tolist() == [3, 1, 3, 0, 2, 3, 0, 1, 2]
    plan.assemble(values.detach(), out=matrix)
    assert (matrix.values.requires_grad, matrix.values.data_ptr()) == (False, memory)


def test_a_pytorch_matrix_keeps_the_gradient(torch_device):
    values = leaf(torch_device, np.ones(9))
    build(torch_device, values).to_torch().to_dense().sum().backward()
    assert values.grad.tolist() == [1, 1, 1, 0, 1, 1, 0, 1, 1]


def test_a_product_with_no_columns_has_zero_gradient(torch_device):
    values, x = leaf(torch_device, np.ones(9)), leaf(torch_device, np.ones((3, 0)))
    (build(torch_device, values) @ x).sum().backward()
    assert (values.grad.tolist(), x.grad.shape) == ([0] * 9, (3, 0))


def test_values_with_more_room_than_the_shared_structure(torch_device, rng):
    def function(values, x):
        plan = sparse.plan(torch_device.put(ROWS), torch_device.put(COLS), GRID)
        matrix = plan.assemble(values)
        assert plan.assemble(values).nnzb == 5
        return matrix @ x, matrix.T.values

    with torch.autograd.set_detect_anomaly(True):
        gradcheck(function, *(leaf(torch_device, rng.normal(size=size)) for size in (9, 3)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_many_blocks_agree_with_dense_autograd(torch_device, rng, dtype):
    rows, cols = rng.integers(0, 150, 6000) ** 2 // 150, rng.integers(0, 150, 6000)
    arrays = rng.integers(-2, 3, (6000, 2, 2)), rng.integers(-2, 3, (300, 2))
    weights = rng.integers(-2, 3, (300, 2))

    values, x = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays)
    blocks = torch.zeros(150, 150, 2, 2, dtype=torch.float64)
    blocks = blocks.index_put((torch.tensor(rows), torch.tensor(cols)), values, accumulate=True)
    (blocks.transpose(1, 2).reshape(300, 300).T @ x).backward(torch.tensor(weights).double())

    ours = [leaf(torch_device, array, dtype) for array in arrays]
    matrix = sparse.from_triplets(*map(torch_device.put, (rows, cols)), ours[0], (150, 150))
    (matrix.T @ ours[1]).backward(torch_device.put(weights, dtype))
    for actual, expected in zip(ours, (values, x), strict=True):
        # The sums are of small integers, so only the result is rounded.
        np.testing.assert_allclose(
            torch_device.get(actual.grad), expected.grad, rtol=unit_roundoff(dtype)
        )


def spring_chain(backend, rng):
    """A plan, and positive definite element matrices for it."""
    cells = np.stack([np.arange(4), np.arange(1, 5)], 1)
    factors = rng.normal(size=(4, 4, 4))
    matrices = factors @ factors.swapaxes(1, 2) + 4 * np.eye(4)
    plan = sparse.plan_elements(backend.put(cells), 5)
    return plan, matrices.reshape(4, 2, 2, 2, 2).transpose(0, 1, 3, 2, 4)


@pytest.mark.parametrize("constrained", [False, True])
def test_solve(torch_backend, rng, constrained):
    plan, matrices = spring_chain(torch_backend, rng)
    fixed = torch_backend.put(np.arange(10) % 4 == 1) if constrained else None

    def function(values, b, x0):
        return sparse.cg(plan.assemble(values), b, x0=x0, fixed=fixed, rtol=1e-14).x

    arrays = matrices, rng.normal(size=10), rng.normal(size=10)
    gradcheck(function, *(leaf(torch_backend, array) for array in arrays))


def test_the_rows_of_fixed_unknowns_need_not_mirror_their_columns(torch_device):
    index = torch_device.put([0, 1, 1]), torch_device.put([0, 0, 1])
    matrix = sparse.from_triplets(*index, torch_device.put([1.0, 3.0, 2.0]), (2, 2))
    x0, b = leaf(torch_device, [1, 0]), torch_device.put([0.0, 7.0])
    x = sparse.cg(matrix, b, x0=x0, fixed=torch_device.put([True, False])).x
    x.sum().backward()
    assert (x.tolist(), x0.grad.tolist()) == ([1, 2], [1 - 3 / 2, 0])


def test_the_gradient_of_a_solve_ignores_the_scale_of_atol(torch_device, rng):
    plan, matrices = spring_chain(torch_device, rng)
    matrix = plan.assemble(torch_device.put(matrices))
    b = leaf(torch_device, 1e9 * rng.normal(size=10))
    sparse.cg(matrix, b, rtol=0, atol=10).x.sum().backward()
    expected = np.linalg.solve(torch_device.get(matrix.to_dense()), np.ones(10))
    np.testing.assert_allclose(torch_device.get(b.grad), expected, rtol=1e-6)


def test_an_unconverged_gradient_warns(torch_device, rng):
    plan, matrices = spring_chain(torch_device, rng)
    b = leaf(torch_device, np.zeros(10))
    x = sparse.cg(plan.assemble(torch_device.put(matrices)), b, maxiter=1).x
    with pytest.warns(RuntimeWarning, match="the gradient's solve did not converge"):
        x.sum().backward()


def test_a_matrix_keeps_its_gradient_when_read_or_moved(torch_device):
    values = leaf(torch_device, np.ones(9))
    matrix = build(torch_device, values)
    with torch.no_grad():
        assert matrix.nnzb == 5
    matrix.to("cpu").values.sum().backward()
    assert values.grad.tolist() == [1, 1, 1, 0, 1, 1, 0, 1, 1]


def test_stored_values_can_be_the_leaf_and_a_numpy_matrix_a_constant():
    matrix = sparse.from_triplets(torch.tensor([0, 1]), torch.tensor([1, 1]), torch.ones(2), (2, 2))
    matrix.values.requires_grad_()
    (matrix @ torch.tensor([2.0, 3.0])).sum().backward()
    assert matrix.values.grad.ravel().tolist() == [3, 3]

    x = torch.ones(2, requires_grad=True)
    (sparse.from_scipy(matrix.to_scipy()) @ x).sum().backward()
    assert x.grad.tolist() == [0, 2]


def test_a_gradient_is_never_silently_wrong():
    plan = sparse.plan(torch.tensor([0]), torch.tensor([0]), (1, 1))
    matrix, x = plan.assemble(torch.ones(1)), torch.ones(1, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad((matrix @ x).sum(), x, create_graph=True)
    loss = sparse.cg(matrix, x).x.sum()
    plan.assemble(torch.zeros(1), out=matrix)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_forward_mode_derivative_is_refused():
    index, ones = torch.tensor([0]), torch.ones(1)
    plan = sparse.plan(index, index, (1, 1))
    matrix = plan.assemble(ones)
    for use in (
        lambda dual: sparse.from_triplets(index, index, dual, (1, 1)),
        plan.assemble,
        matrix.__matmul__,
        lambda dual: sparse.cg(matrix, dual),
    ):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            use(forward_ad.make_dual(ones, ones))


@pytest.mark.filterwarnings("ignore:.*Dynamo")
def test_gradients_are_the_same_under_compile(torch_device, rng):
    plan, matrices = spring_chain(torch_device, rng)

    def loss(values, b):
        matrix = plan.assemble(2 * values)
        return (matrix.T @ sparse.cg(matrix, b).x.sin()).sum()

    inputs = leaf(torch_device, matrices), leaf(torch_device, rng.normal(size=10))
    compiled = torch.compile(loss, backend="aot_eager")
    torch.testing.assert_close(
        torch.autograd.grad(compiled(*inputs), inputs), torch.autograd.grad(loss(*inputs), inputs)
    )
