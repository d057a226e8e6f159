import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rabbet
from backends import FLOATS, LAYOUTS, PORTABLE_TILES, assert_same_bits, round_to
from rabbet.quant import int_mm, quantize, scaled_mm

OUT_DTYPES = ("float16", "bfloat16", "float32")


def exact(a, b):
    # Every partial sum is an integer below 2**53, so float64 is exact, and fast.
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)


def fma32(a, b, c):
    """A float32 fma: the float64 sum, rounded to odd so that rounding it again is harmless."""
    product, c = np.broadcast_arrays(a.astype(np.float64) * b, c.astype(np.float64))
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    inexact_and_even = (error != 0) & (total.view(np.int64) & 1 == 0)
    odd = np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)
    return odd.astype(np.float32)


def reference(a, b, scale_a, scale_b, out_dtype, bias=0.0, zero_point=0):
    """scale_a and zero_point broadcast against [..., M, 1]; scale_b and bias against [N]."""
    scaled = np.float32(scale_b) * exact(a.astype(np.int32) - zero_point, b).astype(np.float32)
    return round_to(fma32(np.float32(scale_a), scaled, np.float32(bias)), out_dtype)


def random_problem(rng, m, n, k):
    a, weight = (rng.integers(-128, 128, (rows, k), dtype=np.int8) for rows in (m, n))
    scale_a, scale_b = (rng.uniform(1e-3, 2e-2, rows).astype(np.float32) for rows in (m, n))
    return a, weight.T, scale_a[:, None], scale_b, rng.normal(size=n).astype(np.float32)


def check(backend, rng, m, n, k, out_dtypes=OUT_DTYPES, zero_points=False):
    a, b, scale_a, scale_b, bias = random_problem(rng, m, n, k)
    zero_point = rng.integers(-128, 128, (m, 1), dtype=np.int32) if zero_points else None
    inputs = [backend.put(value) for value in (a, b, scale_a, scale_b)]
    extras = {"zero_point": backend.put(zero_point)} if zero_points else {}
    for dtype in filter(backend.holds, out_dtypes):
        out, check_guards = backend.guarded((m, n), dtype)
        assert scaled_mm(*inputs, dtype, backend.put(bias), **extras, out=out) is out
        check_guards()
        expected = reference(a, b, scale_a, scale_b, dtype, bias, zero_point if zero_points else 0)
        assert_same_bits(backend.get(out), expected)
    assert_same_bits(backend.get(int_mm(*inputs[:2])), exact(a, b).astype(np.int32))


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        pytest.param(0, 8, 16, id="no-rows"),
        pytest.param(8, 0, 16, id="no-columns"),
        pytest.param(3, 5, 0, id="empty-sum"),
        pytest.param(1, 1, 1, id="one-element"),
        pytest.param(7, 13, 33, id="unaligned-rows"),
        pytest.param(129, 132, 656, id="ragged-tiles"),
        pytest.param(16, 512, 8192, id="few-rows-and-stage-reuse"),
        pytest.param(1100, 2312, 400, id="several-tiles-a-block"),
        pytest.param(1, 13_653, 3420, id="odd-model-decode", marks=pytest.mark.large),
        pytest.param(17, 13_653, 3420, id="odd-model-batch", marks=pytest.mark.large),
    ],
)
def test_bit_exact(int8_backend, rng, m, n, k):
    check(int8_backend, rng, m, n, k)


@given(m=st.integers(0, 300), n=st.integers(0, 300), k=st.integers(0, 1100), zero=st.booleans())
def test_bit_exact_on_any_shape(int8_backend, m, n, k, zero):
    check(int8_backend, np.random.default_rng(k), m, n, k, [OUT_DTYPES[k % 3]], zero)


@pytest.mark.parametrize("columns", [16, 32, 48, 64, 96, 128, 192, 256])
def test_every_hopper_tile(hopper, rng, columns):
    for warpgroups, cluster in itertools.product([1, 2], [(1, 1), (2, 1), (1, 2)]):
        rabbet._C.force_hopper_tiles((warpgroups, columns, *cluster, 227 * 1024, 1))
        check(hopper, rng, 9, 2 * columns + 151, 300, ["float16"])
        check(hopper, rng, 330, 23 * columns + 8, 1040, ["bfloat16"], zero_points=True)


@pytest.mark.parametrize("columns", [16, 48, 128])
@pytest.mark.parametrize("splits", [2, 4])
def test_k_split_between_blocks(hopper, rng, columns, splits):
    for warpgroups, m, k in [(1, 1, 16), (1, 33, 1040), (2, 150, 2000), (1, 3, 1020)]:
        rabbet._C.force_hopper_tiles((warpgroups, columns, 1, 1, 227 * 1024, splits))
        check(hopper, rng, m, 2 * columns + 40, k, ["bfloat16"], zero_points=m == 33)


@pytest.mark.parametrize("columns", [192, 256])
@pytest.mark.parametrize("k", [16, 400, 1040])
def test_results_that_wait_for_the_next_tile(hopper, rng, columns, k):
    rabbet._C.force_hopper_tiles((2, columns, 2, 1, 227 * 1024, 1))
    check(hopper, rng, 650, 45 * columns + 8, k, ["bfloat16", "float32"], zero_points=k == 400)


@pytest.mark.parametrize("tile", PORTABLE_TILES)
def test_every_portable_tile(portable, rng, tile):
    for splits, m, n, k in [
        (1, 150, 300, 2100),
        (1, 1, 9, 7),
        (3, 135, 265, 1027),
        (9, 3, 40, 600),
    ]:
        rabbet._C.force_portable_tile(tile, splits)
        check(portable, rng, m, n, k, ["bfloat16"], zero_points=m > 100)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 16, 2), (2, 272, 4100), (33, 144, 333), (64, 400, 1024), (70, 132, 200), (3, 36, 45)],
)
def test_row_major_b(backend, rng, m, n, k):
    a, b, scale_a, scale_b, bias = random_problem(rng, m, n + 16, k)
    a_in, b_in = backend.put(a), backend.put(np.ascontiguousarray(b))[:, :n]
    b, scale_b, bias = b[:, :n], scale_b[:n], bias[:n]
    assert_same_bits(backend.get(int_mm(a_in, b_in)), exact(a, b).astype(np.int32))
    terms = backend.put(scale_a), backend.put(scale_b), "float16", backend.put(bias)
    for sums in (None, backend.put(b.sum(0), "int32")):
        actual = backend.get(scaled_mm(a_in, b_in, *terms, zero_point=5, b_colsum=sums))
        assert_same_bits(actual, reference(a, b, scale_a, scale_b, "float16", bias, 5))


@pytest.mark.parametrize("k", [1, 7, 120, 126, 252])
@pytest.mark.parametrize(("m", "n"), [(1, 64), (3, 1001), (70, 4483)])
def test_few_rows_by_a_weight_whose_rows_are_not_aligned(backend, rng, m, n, k):
    check(backend, rng, m, n, k, ["float32"])
    a, wide, *_ = random_problem(rng, m, n, k + 3)
    a, b = a[:, :k], wide[:k]
    sums = backend.put(b.sum(0), "int32")
    actual = scaled_mm(
        backend.put(a), backend.put(wide)[:k], 1, 1, "float32", zero_point=9, b_colsum=sums
    )
    assert_same_bits(backend.get(actual), reference(a, b, 1, 1, "float32", 0, 9))


def scalar_case(backend, a, b, *scales, dtype="float32", bias=None):
    bias = None if bias is None else backend.put([bias], "float32")
    column = backend.put([b], "int8").T
    return backend.get(scaled_mm(backend.put([a], "int8"), column, *scales, dtype, bias)).item()


def test_known_values(backend):
    assert scalar_case(backend, [127, 127], [127, 127], 1, 1) == 32258
    assert scalar_case(backend, [127] * 4096, [127] * 4096, 2**-16, 1, dtype="float16") == 1008
    assert scalar_case(backend, [64, 1], [32, 1], 1, 1, dtype="float16", bias=1) == 2050
    scale = 1 + 2**-12
    assert scalar_case(backend, [1], [1], scale, scale, bias=2**-60) == 1 + 2**-11 + 2**-23
    assert scalar_case(backend, [3], [1], 2.0**-149, 1) == 3 * 2.0**-149
    assert scalar_case(backend, [3], [1], 2.0**-24, 1, dtype="float16") == 3 * 2.0**-24
    assert not np.signbit(scalar_case(backend, [0], [1], -1, 1))


@pytest.mark.parametrize("m", [1, 9])
@pytest.mark.parametrize(("left", "right"), [(-128, -128), (127, -128), (127, 127)])
def test_the_longest_sum_of_extremes(int8_backend, m, left, right):
    a, weight = (
        int8_backend.put(np.full((rows, 131_071), v), "int8") for rows, v in [(m, left), (2, right)]
    )
    assert (int8_backend.get(int_mm(a, weight.T)) == left * right * 131_071).all()
    half = scaled_mm(a[:, :65_535], weight.T[:65_535], 1, 1, "float32", zero_point=-1 - left)
    assert (int8_backend.get(half) == np.float32((2 * left + 1) * right * 65_535)).all()


def test_the_stride_of_a_single_row_means_nothing(framework):
    a = framework.put([1, 2, 3], "int8")
    a = a.as_strided((1, 3), (0, 1)) if framework.framework == "torch" else a[None]
    assert framework.get(int_mm(a, framework.put(np.ones((3, 1)), "int8"))).item() == 6


def test_every_form_of_scale(framework, rng):
    a, b, rows, columns, _ = random_problem(rng, 6, 6, 20)
    put = framework.put
    forms_a = [(0.5, 0.5), (np.float32(3), 3), (put(np.float32(2)), 2), (put([[0.1]]), 0.1)]
    forms_a += [(put(rows), rows), (put(rows[:, 0]), rows)]
    forms_b = [(2, 2), (put([0.25], "float16"), 0.25)]
    forms_b += [(put(columns.reshape(shape)), columns) for shape in [(6,), (1, 6), (6, 1)]]
    for (given_a, scale_a), (given_b, scale_b) in itertools.product(forms_a, forms_b):
        actual = scaled_mm(put(a), put(b), given_a, given_b, "float32")
        assert_same_bits(framework.get(actual), reference(a, b, scale_a, scale_b, "float32"))


def test_a_batch_takes_scales_and_zero_points_in_one_flat_column(framework, rng):
    x, b = framework.put(rng.normal(size=(2, 3, 20))), framework.put(np.ones((20, 4)), "int8")
    q, scale, zero_point = quantize(x, symmetric=False)
    flat_scale, flat_zero_point = scale.reshape(6, 1), zero_point.reshape(6, 1)
    again = quantize(x, flat_scale, flat_zero_point, symmetric=False)[0]
    assert_same_bits(framework.get(again), framework.get(q))
    actual = scaled_mm(q, b, flat_scale, 1, "float32", zero_point=flat_zero_point)
    expected = scaled_mm(q, b, scale, 1, "float32", zero_point=zero_point)
    assert_same_bits(framework.get(actual), framework.get(expected))
    with pytest.raises(ValueError, match=r"scale_a has shape \(3, 2\)"):
        scaled_mm(q, b, scale.reshape(3, 2), 1, "float32")


def test_scales_and_bias_of_any_float_dtype(backend, rng):
    a, b, *_ = random_problem(rng, 5, 7, 40)
    for dtype in filter(backend.holds, FLOATS):
        terms = [round_to(rng.normal(size=shape), dtype) for shape in [(5, 1), 7, 7]]
        scale_a, scale_b, bias = (backend.put(term, dtype) for term in terms)
        actual = scaled_mm(backend.put(a), backend.put(b), scale_a, scale_b, "float32", bias)
        assert_same_bits(backend.get(actual), reference(a, b, *terms[:2], "float32", terms[2]))


def test_every_form_of_zero_point(int8_backend, rng):
    a, b, *_ = random_problem(rng, 5, 7, 40)
    rows = rng.integers(-128, 128, (5, 1), dtype=np.int32)
    forms = [(-28, -28), (int8_backend.put([3], "int32"), 3), (int8_backend.put(rows[:, 0]), rows)]
    for (form, zero_point), sums in itertools.product(
        forms, [None, int8_backend.put(b.sum(0), "int32")]
    ):
        inputs = (int8_backend.put(a), int8_backend.put(b), 1, 1, "float32")
        actual = scaled_mm(*inputs, zero_point=form, b_colsum=sums)
        assert_same_bits(int8_backend.get(actual), reference(a, b, 1, 1, "float32", 0, zero_point))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_batch_axes(backend, rng, layout):
    a, b, scale_a, scale_b, bias = random_problem(rng, 2 * 3 * 13, 72, 96)
    a, scale_a = a.reshape(2, 3, 13, 96), scale_a.reshape(2, 3, 13, 1)
    expected = reference(a, b, scale_a, scale_b, "float16", bias)
    views = [backend.lay_out(x, layout) for x in (a, b, scale_a, scale_b, bias, expected * 0)]
    scaled_mm(*views[:4], "float16", views[4], out=views[5])
    assert_same_bits(backend.get(views[5]), expected)


def test_padding_between_rows_of_out_is_left_alone(backend, rng):
    a, b, *_ = random_problem(rng, 70, 300, 32)
    for n in (256, 257, 260):
        wide = backend.put(np.full((70, 320), 7), "int32")
        int_mm(backend.put(a), backend.put(b)[:, :n], out=wide[:, :n])
        assert (
            backend.get(wide) == np.hstack([exact(a, b)[:, :n], np.full((70, 320 - n), 7)])
        ).all()


def test_a_nan_scale_stays_in_its_row(backend, rng):
    a, b, scale_a, scale_b, _ = random_problem(rng, 9, 20, 16)
    scale_a[4] = np.nan
    actual = backend.get(scaled_mm(*map(backend.put, (a, b, scale_a, scale_b)), "float16"))
    assert (np.isnan(actual) == (np.arange(9) == 4)[:, None]).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": ((8, 16), "uint8")}, TypeError, "a has dtype uint8; expected int8 or float8"),
        ({"b": ((16, 4), "float32")}, TypeError, "b has dtype float32; expected int8"),
        ({"a": ((16,), "int8")}, ValueError, r"a has shape \(16,\); expected \(..., M, K\)"),
        ({"b": ((15, 4), "int8")}, ValueError, r"a has 16 columns; expected \(16, N\)"),
        ({"scale_a": ((7,), "float32")}, ValueError, r"expected one element, \(8,\) or \(8, 1\)"),
        ({"scale_a": ((8,), "int32")}, TypeError, "scale_a has dtype int32"),
        ({"scale_a": "1"}, TypeError, "scale_a is of type str"),
        ({"scale_b": ((8,), "float32")}, ValueError, "scale_b has shape .* b has 4 columns"),
        ({"bias": ((3,), "float32")}, ValueError, r"bias has shape \(3,\); expected \(4,\)"),
        ({"out_dtype": "float64"}, TypeError, "out_dtype is 'float64'; expected float16"),
        ({"out_dtype": "nonsense"}, TypeError, "out_dtype is 'nonsense'"),
        ({"out_dtype": "float16"}, TypeError, "out has dtype float32; expected float16"),
        ({"zero_point": 128}, ValueError, "zero_point is 128; expected -128 to 127"),
        ({"zero_point": ((8,), "int64")}, TypeError, "zero_point has dtype int64"),
        ({"zero_point": 0, "b_colsum": ((5,), "int32")}, ValueError, "b_colsum has shape"),
        ({"a": ((8, 131_072), "int8"), "b": ((131_072, 4), "int8")}, ValueError, "at most 131071"),
        (
            {"a": ((8, 65_536), "int8"), "b": ((65_536, 4), "int8"), "zero_point": 0},
            ValueError,
            "at most 65535 with a zero point",
        ),
    ],
)
def test_bad_input_writes_nothing(framework, change, error, message):
    good = {"a": ((8, 16), "int8"), "b": ((16, 4), "int8"), "scale_a": 1, "scale_b": 1}
    arguments = {
        name: framework.put(np.ones(value[0], value[1])) if isinstance(value, tuple) else value
        for name, value in (good | {"out_dtype": "float32"} | change).items()
    }
    out = framework.put(np.full((8, 4), 7), "float32")
    with pytest.raises(error, match=f"^rabbet.quant.scaled_mm: .*{message}"):
        scaled_mm(**arguments, out=out)
    assert (framework.get(out) == 7).all()


@pytest.mark.parametrize("start", range(4))
def test_rows_at_every_offset_and_of_every_tail(int8_backend, rng, start):
    for k in range(31, 53):
        values = rng.integers(-128, 128, start + 9 * k, dtype=np.int8)
        a, exact = int8_backend.put(values)[start:].reshape(9, k), values[start:].reshape(9, k)
        expected = exact.astype(np.int32) @ exact.astype(np.int32).T
        assert_same_bits(int8_backend.get(int_mm(a, a.T)), expected)
