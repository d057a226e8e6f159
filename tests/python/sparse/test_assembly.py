import pickle

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from backends import FLOATS, LAYOUTS, Backend, assert_same_bits, dtype_name, round_to, unit_roundoff
from rabbet import sparse

DTYPES = ("int8", "int16", "int32", "int64", *FLOATS)


def sum_in_order(blocks):
    if len(blocks) > 1024:
        blocks = np.stack([sum_in_order(blocks[i::256]) for i in range(256)])
    return np.add.accumulate(blocks, dtype=blocks.dtype)[-1]


def reference_structure(rows, cols, grid, keep=True):
    """offsets, columns, source_offsets and sources."""
    kept = np.flatnonzero(keep & (rows >= 0) & (cols >= 0) & (rows < grid[0]) & (cols < grid[1]))
    sources = kept[np.lexsort((cols[kept], rows[kept]))]
    places, starts = np.unique(
        rows[sources].astype(np.int64) << 31 | cols[sources], return_index=True
    )
    offsets = np.searchsorted(places >> 31, np.arange(grid[0] + 1))
    parts = offsets, places & (2**31 - 1), np.append(starts, len(sources)), sources
    return [part.astype(np.int32) for part in parts]


def reference(rows, cols, values, grid, dtype, keep=True):
    offsets, columns, starts, sources = reference_structure(rows, cols, grid, keep)
    blocks = values.reshape(len(values), *(values.shape[1:] or (1, 1)))
    wide = blocks.astype(np.float32) if dtype == "float16" else blocks
    sums = [sum_in_order(wide[group]) for group in np.split(sources, starts[1:-1]) if len(group)]
    return offsets, columns, round_to(np.reshape(sums, (-1, *blocks.shape[1:])), dtype)


def assert_matrix(backend, matrix, offsets, columns, values=None):
    assert_same_bits(backend.get(matrix.offsets), np.asarray(offsets, np.int32))
    assert_same_bits(backend.get(matrix.columns), np.asarray(columns, np.int32))
    assert matrix.nnzb == len(columns)
    if values is not None:
        assert_same_bits(backend.get(matrix.values), values)


def densify(offsets, columns, values, grid):
    dense = np.zeros((*grid, *values.shape[1:]), values.dtype)
    dense[np.repeat(np.arange(grid[0]), np.diff(offsets)), columns] = values
    return dense.transpose(0, 2, 1, 3).reshape(np.multiply(grid, values.shape[1:]))


def random_triplets(rng, n, grid, block, dtype):
    """Some are negative or past the grid."""
    rows, cols = (rng.integers(-1, side + 1, n) for side in grid)
    values = (
        rng.normal(size=(n, *block)) if dtype in FLOATS else rng.integers(-128, 128, (n, *block))
    )
    return rows, cols.astype(np.int32), round_to(values, dtype)


def build(backend, rows, cols, values, grid, dtype="float32", **options):
    indices = (backend.put(np.asarray(x, getattr(x, "dtype", np.int64))) for x in (rows, cols))
    values = None if values is None else backend.put(values, dtype)
    return sparse.from_triplets(*indices, values, grid, **options)


problems = {
    "n": st.integers(0, 1500),
    "grid": st.tuples(st.integers(0, 40), st.integers(0, 40)),
    "block": st.sampled_from([(), (1, 1), (2, 2), (2, 3), (3, 3), (4, 4), (1, 5), (9, 8), (70, 1)]),
    "dtype": st.sampled_from(DTYPES),
}


@given(**problems, layout=st.sampled_from(LAYOUTS))
def test_assembly_sums_in_input_order(backend, n, grid, block, dtype, layout):
    dtype = dtype if backend.holds(dtype) else "float32"
    rows, cols, values = random_triplets(np.random.default_rng(n), n, grid, block, dtype)
    expected = reference(rows, cols, values, grid, dtype)
    indices = backend.lay_out(rows, layout), backend.lay_out(cols, layout)
    blocks = backend.lay_out(values, layout, dtype)

    matrix = sparse.from_triplets(*indices, blocks, grid)
    assert (matrix.grid, matrix.block_shape) == (grid, block or (1, 1))
    assert (matrix.shape, dtype_name(matrix)) == (densify(*expected, grid).shape, dtype)
    assert_same_bits(backend.get(matrix.to_dense()), densify(*expected, grid))
    assert_matrix(backend, matrix, *expected)

    plan = sparse.plan(*indices, grid)
    assert_matrix(backend, plan.assemble(blocks), *expected)
    _, _, source_offsets, sources = reference_structure(rows, cols, grid)
    assert_same_bits(backend.get(plan.source_offsets), source_offsets)
    assert_same_bits(backend.get(plan.sources), sources)


@given(**problems, width=st.sampled_from([(), (1,), (0,), (3,), (70,)]))
def test_transpose_and_product(backend, n, grid, block, dtype, width):
    dtype = dtype if backend.holds(dtype) else "float32"
    rng = np.random.default_rng(n)
    triplets = random_triplets(rng, n, grid, block, dtype)
    expected = reference(*triplets, grid, dtype)
    dense = densify(*expected, grid)
    matrix = build(backend, *triplets, grid, dtype)

    x = round_to(rng.integers(-3, 4, (dense.shape[1], *width)), dtype)
    product = backend.get(matrix @ backend.lay_out(x, "sliced", dtype))
    if dtype in FLOATS:
        # Each addition may round by the sum's precision, and the result once by its own.
        wide = unit_roundoff("float64" if dtype == "float64" else "float32")
        error = (dense.shape[1] * wide + unit_roundoff(dtype)) * (
            np.abs(dense) @ np.abs(x, dtype=float)
        )
        assert (
            np.abs(product - dense.astype(np.float64) @ x)
            <= error + 2.0**-24 * (dtype == "float16")
        ).all()
    else:
        assert_same_bits(product, dense @ x)

    assert_same_bits(backend.get(matrix.T.to_dense()), dense.T)
    assert_matrix(backend, matrix.T.T, *expected)
    transposed, source = matrix.transpose(return_source=True)
    assert_same_bits(
        backend.get(transposed.values), expected[2][backend.get(source)].swapaxes(1, 2)
    )


@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param(range(300), id="every-short-length"),
        pytest.param([2047, 0, 2048, 2049, 513, 4096, 4097, 3, 9000], id="tile-edges"),
        pytest.param([5, 300_000, 70_000], id="many-merge-rounds"),
        pytest.param([1, 2, 0] * 30_000, id="many-rows"),
    ],
)
@pytest.mark.parametrize("distinct", [7, 2**31 - 1])
def test_rows_of_every_length(backend, rng, lengths, distinct):
    rows = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
    cols, grid = distinct - 1 - rng.integers(0, distinct, len(rows)), (len(lengths), distinct)
    offsets, columns, source_offsets, sources = reference_structure(rows, cols, grid)
    plan = sparse.plan(backend.put(rows), backend.put(cols), grid)
    assert_same_bits(backend.get(plan.sources), sources)
    assert_same_bits(backend.get(plan.source_offsets), source_offsets)
    assert_matrix(backend, plan.assemble(backend.put(rows)), offsets, columns)


@pytest.mark.large
@pytest.mark.parametrize("shuffled_share", [0.3, 0.7, 1])
def test_millions_of_triplets_in_no_order(gpu, rng, shuffled_share):
    n, grid = 3_300_000, (50_000, 40)
    rows, cols, _ = random_triplets(rng, n, grid, (), "float32")
    rows[int(n * shuffled_share) :].sort()
    offsets, columns, source_offsets, sources = reference_structure(rows, cols, grid)
    plan = sparse.plan(gpu.put(rows), gpu.put(cols), grid)
    assert_same_bits(gpu.get(plan.sources), sources)
    assert_same_bits(gpu.get(plan.source_offsets), source_offsets)
    assert_matrix(gpu, plan.assemble(gpu.put(rows)), offsets, columns)


@pytest.mark.parametrize(
    ("block", "width"),
    [
        *(((side, side), ()) for side in (1, 2, 3, 4, 5, 6)),
        ((3, 3), (2,)),
        ((5, 2), (13,)),
        ((1, 12), ()),
    ],
)
def test_product_with_skewed_and_empty_rows(torch_device, rng, block, width):
    lengths = np.concatenate(
        [[0, 45_000, 1], np.zeros(6000), rng.pareto(1, 600).clip(0, 3000), [700]]
    )
    grid = (len(lengths) + 4000, 50_000)
    rows = np.repeat(np.arange(len(lengths)), lengths.astype(int))
    cols = np.arange(len(rows)) * 7 % grid[1]
    values = rng.integers(-3, 4, (len(rows), *block))
    x = rng.integers(-3, 4, (grid[1] * block[1], *width))
    offsets = np.searchsorted(rows, np.arange(grid[0] + 1))
    expected = scipy.sparse.bsr_array((values, cols, offsets), np.multiply(grid, block)) @ x
    for dtype in ("float16", "float32", "float64"):
        matrix = build(torch_device, rows, cols, values, grid, dtype)
        product = matrix @ torch_device.put(x, dtype)
        np.testing.assert_array_equal(torch_device.get(product), round_to(expected, dtype))


@pytest.mark.parametrize("side", [2, 3, 4])
def test_alignment_changes_no_bit_of_a_product(torch_device, rng, side):
    triplets = random_triplets(rng, 5000, (70, 70), (side, side), "float32")
    matrix, x = build(torch_device, *triplets, (70, 70)), rng.normal(size=70 * side)
    products = (matrix @ torch_device.lay_out(x, form, "float32") for form in ("dense", "offset"))
    assert_same_bits(*map(torch_device.get, products))


@pytest.mark.parametrize("form", ["banded", "symmetric", "nearly-symmetric", "arrow", "any"])
def test_transposing_a_square_structure(backend, rng, form):
    rows, cols = rng.integers(0, 5000, (2, 20_000))
    cols = {"banded": (rows + cols % 3) % 5000, "arrow": cols % 2}.get(form, cols)
    if form != "any":
        rows, cols = np.append(rows, cols), np.append(cols, rows)
    if form == "nearly-symmetric":
        rows, cols = np.append(rows, 4999), np.append(cols, 17)
    values = rng.integers(-9, 9, (len(rows), 2, 3))
    expected = scipy.sparse.coo_array((values[:, 1, 2], (cols, rows)), (5000, 5000)).tocsr()
    transposed = build(backend, rows, cols, values, (5000, 5000), "int32").T
    assert_matrix(backend, transposed, expected.indptr, expected.indices)
    np.testing.assert_array_equal(backend.get(transposed.values)[:, 2, 1], expected.data)


@given(
    elements=st.integers(0, 60),
    k=st.integers(1, 5),
    block=st.sampled_from([(), (1, 1), (3, 3), (2, 3)]),
    index_dtype=st.sampled_from(["int32", "int64"]),
    layout=st.sampled_from(LAYOUTS),
)
def test_plan_elements_is_plan_on_the_pairs_of_nodes(
    framework, elements, k, block, index_dtype, layout
):
    rng = np.random.default_rng(elements)
    cells = rng.integers(-1, 21, (elements, k))
    rows, cols = np.repeat(cells, k, 1).ravel(), np.tile(cells, k).ravel()
    values = round_to(rng.normal(size=(elements, k, k, *block)), "float32")
    flat = values.reshape(len(rows), *block)
    expected = reference(rows, cols, flat, (20, 20), "float32")

    plan = sparse.plan_elements(framework.lay_out(cells, layout, index_dtype), 20)
    for each in (plan, pickle.loads(pickle.dumps(plan))):
        assert_matrix(framework, each.assemble(framework.lay_out(values, layout)), *expected)
    assert_matrix(framework, plan.assemble(framework.put(flat)), *expected)
    assert_same_bits(framework.get(plan.sources), reference_structure(rows, cols, (20, 20))[3])


@given(**problems)
def test_diagonal_blocks(framework, n, grid, block, dtype):
    dtype = dtype if framework.holds(dtype) else "float32"
    triplets = random_triplets(np.random.default_rng(n), n, grid, block, dtype)
    offsets, columns, values = reference(*triplets, grid, dtype)
    rows = np.repeat(np.arange(grid[0]), np.diff(offsets))
    expected = np.zeros((grid[0], *values.shape[1:]), values.dtype)
    expected[rows[rows == columns]] = values[rows == columns]
    matrix = build(framework, *triplets, grid, dtype)
    assert_same_bits(framework.get(matrix.diagonal_blocks()), expected)


@pytest.mark.parametrize("block", [(), (3, 3), (2, 2)])
@pytest.mark.parametrize("count", [1, 3])
def test_many_repeats_give_the_same_bits_everywhere(backend, rng, threads, block, count):
    threads(count)
    rows = rng.permutation(np.repeat(np.arange(5), [1024, 1025, 2, 40_000, 1300]))
    values = round_to(rng.normal(size=(len(rows), *block)), "float32")
    expected = reference(rows, rows, values, (5, 5), "float32")
    assert_matrix(backend, build(backend, rows, rows, values, (5, 5)), *expected)


def test_known_sums(backend):
    def total(values, dtype, **options):
        zeros = np.zeros(len(values), np.int32)
        return backend.get(build(backend, zeros, zeros, values, (1, 1), dtype, **options).values)

    assert total(np.ones(4096), "float16").tolist() == [[[4096]]]
    assert total([1, -1], "float32", prune_zeros=True).tolist() == [[[0]]]
    assert total([100, 100], "int8").item() == -56
    assert np.signbit(total([-0.0], "float32")).item()


@pytest.mark.parametrize(
    ("rows", "cols", "offsets"),
    [([], [], [0] * 5), ([-1, 4, 0], [0, 0, 3], [0] * 5), ([1, 2], [0, 2], [0, 0, 1, 2, 2])],
)
def test_empty_rows_and_matrices(backend, rows, cols, offsets):
    matrix = build(backend, rows, cols, np.ones(len(rows)), (4, 3))
    assert backend.get(matrix.offsets).tolist() == offsets
    assert backend.get(matrix @ backend.put(np.ones(3), "float32")).tolist() == list(
        np.diff(offsets)
    )
    assert backend.get(matrix.T.offsets)[-1] == offsets[-1]


def test_pruning_drops_only_all_zero_blocks(backend):
    places = [1, 0, 2], [0, 1, 2]
    assert_matrix(backend, build(backend, *places, [0, 0, 0], (3, 3)), [0, 1, 2, 3], [1, 0, 2])
    pruned = build(backend, *places, [0, 0, 0], (3, 3), prune_zeros=True)
    assert_matrix(backend, pruned, [0] * 4, [], np.zeros((0, 1, 1), np.float32))
    for dtype in filter(backend.holds, FLOATS):
        values = [[[0, -0.0]], [[0, np.nan]], [[0, 1e-7]]]
        assert_matrix(
            backend,
            build(backend, *places, values, (3, 3), dtype, prune_zeros=True),
            [0, 1, 1, 2],
            [1, 2],
        )
    assert build(backend, [0], [0], [-128], (1, 1), "int8", prune_zeros=True).nnzb == 1


def test_indices_do_not_wrap(backend):
    rows, cols = np.int32([65_536, 0]), np.int32([1, 1])
    assert build(backend, rows, cols, [1, 2], (65_537, 65_536)).nnzb == 2
    assert build(backend, [2**32, 1, -(2**32)], [0, 2**32 + 1, 0], [1, 2, 3], (2, 2)).nnzb == 0


def test_count_in_any_form_is_clamped(backend):
    for count, expected in [(2, 2), (-5, 0), (99, 3)]:
        forms = [
            count,
            np.int64(count),
            *(backend.put([count], t) for t in ("int8", "int32", "int64")),
        ]
        for form in forms:
            assert build(backend, [0, 1, 2], [0, 1, 2], None, (3, 3), count=form).nnzb == expected
    assert build(backend, [0], [0], None, (1, 1), count=2**70).nnzb == 1


def test_a_mask_keeps_the_blocks_that_were_hit(backend, rng):
    grid = (30, 20)
    mask_rows, mask_cols = rng.integers(0, 20, 200), rng.integers(0, 30, 200)
    mask = build(backend, mask_rows, mask_cols, None, grid[::-1]).T
    assert (mask.values, mask.dtype, mask.block_shape) == (None, None, (1, 1))
    rows, cols, values = random_triplets(rng, 400, grid, (2, 2), "float32")
    keep = np.isin(rows * 100 + cols, mask_cols * 100 + mask_rows)
    expected = reference(rows, cols, values, grid, "float32", keep)
    assert 0 < len(expected[1]) < mask.nnzb
    assert_matrix(backend, build(backend, rows, cols, values, grid, mask=mask), *expected)
    plan = sparse.plan(backend.put(rows), backend.put(cols), grid, mask=mask)
    assert_matrix(backend, plan.assemble(backend.put(values)), *expected)


def test_strict_names_the_first_real_triplet_past_the_grid(backend):
    rows, cols = np.zeros(50_000, np.int64), np.zeros(50_000, np.int64)
    rows[[3, 40_000, 49_999]], cols[30_001] = [-1, 2, 2], 2**32
    with pytest.raises(
        IndexError, match=r"from_triplets: triplet 30001 lies past the grid \(2, 2\)"
    ):
        build(backend, rows, cols, None, (2, 2), strict=True)
    with pytest.raises(IndexError, match="plan: triplet 30001 "):
        sparse.plan(backend.put(rows), backend.put(cols), (2, 2), strict=True)
    assert build(backend, rows, cols, None, (2, 2), strict=True, count=30_001).nnzb == 1


def test_assemble_overwrites_out(backend):
    plan = sparse.plan(backend.put([1, 0, 1]), backend.put([0, 0, 0]), (2, 1))
    matrix = plan.assemble(backend.put([1.0, 2.0, 3.0]))
    values = matrix.values
    assert plan.assemble(backend.put([10.0, 20.0, 30.0]), out=matrix) is matrix
    assert backend.get(values).ravel().tolist() == [20, 40]


def test_reading_the_count_frees_the_spare_room(torch_device):
    zeros = np.zeros(10_000, np.int32)
    matrix = build(torch_device, zeros, zeros, np.ones((10_000, 3, 3)), (1, 1))
    assert matrix.values.untyped_storage().nbytes() == 36
    assert matrix.columns.untyped_storage().nbytes() == 4


def test_pickles_hold_a_matrix_and_a_plan(framework):
    plan = sparse.plan(framework.put([1, 0, 1]), framework.put([0, 2, 0]), (2, 3))
    values = framework.put([1.0, 2.0, 3.0])
    matrix, plan = pickle.loads(pickle.dumps((plan.assemble(values), plan)))
    for loaded in (matrix, plan.assemble(values)):
        assert_matrix(framework, loaded, [0, 1, 2], [2, 0], np.array([[[2.0]], [[4.0]]]))


def test_a_matrix_stored_by_the_first_release_loads():
    matrix = sparse.BsrMatrix.__new__(sparse.BsrMatrix)
    structure = {"offsets": np.int32([0, 1]), "columns": np.int32([2])}
    matrix.__setstate__({"version": 1, "grid": (1, 3), "values": np.ones((1, 1, 1))} | structure)
    assert (matrix @ np.arange(3.0)).tolist() == [2]


def test_a_plan_stored_by_the_first_release_loads():
    plan = sparse.AssemblyPlan.__new__(sparse.AssemblyPlan)
    arrays = {"offsets": [0, 1], "columns": [2], "source_offsets": [0, 2], "sources": [0, 1]}
    plan.__setstate__({"version": 1, "grid": (1, 3)} | {k: np.int32(v) for k, v in arrays.items()})
    assert plan.assemble(np.array([1.0, 2.0])).to_dense().tolist() == [[0, 0, 3]]


@pytest.mark.parametrize("values", [[1.0, 2.0, 3.0], None])
def test_moving_keeps_the_kind_of_array(framework, values):
    matrix = build(framework, [1, 0, 1], [0, 2, 0], values, (2, 3))
    assert matrix.to(framework.device) is matrix
    on_host = matrix.to("cpu")
    host = Backend("torch" if framework.framework == "torch" else "numpy", "cpu", "")
    expected = [0, 1, 2], [2, 0], values and np.float32([[[2]], [[4]]])
    assert_matrix(host, on_host, *expected)
    assert_matrix(framework, on_host.to(framework.device).T.T, *expected)


INDEX = np.array([0, 1])
VALUES = np.ones(2, np.float32)
HUGE = np.broadcast_to(np.int32(0), 2**31)


def matrix_of(values=VALUES, grid=(2, 2), **options):
    return sparse.from_triplets(INDEX, INDEX, values, grid, **options)


def assemble_again(values):
    plan = sparse.plan(INDEX, INDEX, (2, 2))
    plan.assemble(values, out=plan.assemble(VALUES))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sparse.plan(VALUES, INDEX, (2, 2)), TypeError, "rows has dtype float32"),
        (lambda: sparse.plan([0, 1], INDEX, (2, 2)), TypeError, "rows is of type list"),
        (lambda: sparse.plan(INDEX[None], INDEX, (2, 2)), ValueError, r"rows has shape \(1, 2\)"),
        (lambda: sparse.plan(INDEX, INDEX[:1], (2, 2)), ValueError, r"cols has shape \(1,\)"),
        (lambda: sparse.plan(HUGE, HUGE, (2, 2)), ValueError, "number of triplets is 2147483648"),
        (lambda: matrix_of(np.ones(3)), ValueError, r"values has shape \(3,\); expected \(2,\)"),
        (lambda: matrix_of(np.ones((2, 3))), ValueError, r"values has shape \(2, 3\)"),
        (lambda: matrix_of(np.ones((2, 0, 1))), ValueError, "at least 1"),
        (lambda: matrix_of(np.ones(2, np.uint8)), TypeError, "values has dtype uint8"),
        (lambda: matrix_of(grid=(2**31, 2)), ValueError, r"grid\[0\] is 2147483648"),
        (lambda: matrix_of(grid=(2, -1)), ValueError, r"grid\[1\] is -1"),
        (lambda: matrix_of(grid=2), ValueError, "grid is 2; expected"),
        (lambda: matrix_of(grid=(2.0, 2)), TypeError, r"grid\[0\] is of type float"),
        (lambda: matrix_of(count=INDEX), ValueError, "count has shape .* one element"),
        (lambda: matrix_of(count=1.5), TypeError, "count is of type float"),
        (lambda: matrix_of(mask=matrix_of(grid=(2, 3))), ValueError, r"mask has grid \(2, 3\)"),
        (lambda: matrix_of(mask=VALUES), TypeError, "mask is of type ndarray"),
        (lambda: matrix_of() @ np.ones(2), TypeError, "x has dtype float64; expected float32"),
        (lambda: matrix_of() @ VALUES[:1], ValueError, "the matrix has 2 columns"),
        (lambda: matrix_of(None) @ VALUES, ValueError, "a structure alone"),
        (lambda: matrix_of(None).to_dense(), ValueError, "a structure alone"),
        (lambda: matrix_of(None).to_scipy(), ValueError, "a structure alone"),
        (lambda: matrix_of(None).diagonal_blocks(), ValueError, "a structure alone"),
        (lambda: matrix_of().to("gpu"), ValueError, "device is 'gpu'; expected"),
        (lambda: matrix_of().to("cuda:99"), ValueError, "device is 'cuda:99', but"),
        (lambda: sparse.plan_elements(INDEX, 2), ValueError, r"cells has shape \(2,\)"),
        (lambda: sparse.plan_elements(VALUES[None], 2), TypeError, "cells has dtype float32"),
        (lambda: sparse.plan_elements(INDEX[None], -1), ValueError, "nodes is -1"),
        (lambda: sparse.plan_elements(INDEX[None, :0], 2), ValueError, "of an element is 0"),
        (lambda: sparse.plan_elements(HUGE.reshape(-1, 4), 2), ValueError, "number of elements"),
        (
            lambda: sparse.plan_elements(INDEX[None], 2).assemble(np.ones((1, 2, 3, 3))),
            ValueError,
            r"expected \(1, 2, 2\) or \(1, 2, 2, br, bc\)",
        ),
        (lambda: assemble_again(np.ones(2)), TypeError, "out has dtype float32; expected float64"),
        (lambda: assemble_again(VALUES[:1]), ValueError, r"values has shape \(1,\)"),
        (lambda: assemble_again(np.ones((2, 2, 2), np.float32)), ValueError, "out has shape"),
        (
            lambda: sparse.plan(INDEX, INDEX, (2, 2)).assemble(VALUES, out=matrix_of()),
            ValueError,
            "expected a matrix that this plan assembled",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=f"^rabbet.sparse.*{message}"):
        call()
