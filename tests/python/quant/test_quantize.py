import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends import FLOATS, LAYOUTS, assert_same_bits, round_to
from rabbet.quant import quantize, scaled_mm

TINY = np.float32(2.0**-126)


@np.errstate(all="ignore")
def reference(x, symmetric=True):
    x = x.astype(np.float32)
    low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
    scale = (
        np.maximum(high, -low) / np.float32(127) if symmetric else (high - low) / np.float32(255)
    )
    scale = np.where(
        np.isfinite(x).all(-1, keepdims=True), np.maximum(scale, TINY), np.float32("nan")
    )
    zero_point = 0 if symmetric else np.nan_to_num(np.rint(np.float32(-128) - low / scale))
    q = np.clip(np.nan_to_num(np.rint(x / scale)) + zero_point, -128, 127).astype(np.int8)
    return q, scale, None if symmetric else zero_point.astype(np.int32)


def check(backend, x, dtype="float32", symmetric=True, layout="dense"):
    x = round_to(x, dtype)
    actual = quantize(backend.lay_out(x, layout, dtype), symmetric=symmetric)
    for part, expected in zip(actual, reference(x, symmetric), strict=True):
        if expected is None:
            assert part is None
        else:
            assert_same_bits(backend.get(part), expected)


@pytest.mark.parametrize(
    ("x", "dtype", "q", "scale"),
    [
        ([127, 0.5, 1.5, 2.5, -2.5], "float32", [127, 0, 2, 2, -2], 1),
        ([0, 0, 0], "float32", [0, 0, 0], TINY),
        ([1, -0.25], "bfloat16", [127, -32], 0.007874016),
    ],
)
def test_known_values(torch_backend, x, dtype, q, scale):
    result = quantize(torch_backend.put(x, dtype))
    assert torch_backend.get(result[0]).tolist() == q
    assert_same_bits(torch_backend.get(result[1]), np.float32([scale]))
    assert result[2] is None


@pytest.mark.parametrize(
    "shape",
    [(0, 8), (3, 0), (5,), (2, 3, 8), (9, 3420), (140, 4096), (3, 4097), (2, 40_000)],
    ids=str,
)
@pytest.mark.parametrize("symmetric", [True, False])
def test_bit_exact(backend, rng, shape, symmetric):
    for dtype in filter(backend.holds, FLOATS):
        check(backend, rng.normal(0.3, 2, shape), dtype, symmetric)


@pytest.mark.parametrize(
    "shape",
    [(70_000, 8), (20_000, 128), (9_000, 100), (3_000, 7), (40, 65_536), (2, 270_000), (300_001,)],
    ids=str,
)
def test_very_short_and_very_long_rows(gpu, rng, shape):
    x = round_to(rng.normal(0.3, 2, shape), "bfloat16")
    check(gpu, x, "bfloat16")
    check(gpu, x, "float32", symmetric=False)
    q, scale, _ = reference(x)
    assert_same_bits(gpu.get(quantize(gpu.put(x, "bfloat16"), gpu.put(scale))[0]), q)


@pytest.mark.parametrize("symmetric", [True, False])
def test_threads_share_a_long_row(torch_device, threads, rng, symmetric):
    threads(3)
    check(torch_device, rng.normal(0.3, 2, (2, 140_001)), "bfloat16", symmetric)


@given(
    rows=st.integers(1, 9),
    k=st.integers(1, 600),
    exponent=st.integers(-150, 125),
    symmetric=st.booleans(),
    layout=st.sampled_from(LAYOUTS),
)
def test_bit_exact_at_any_magnitude_and_layout(backend, rows, k, exponent, symmetric, layout):
    x = np.random.default_rng(k).uniform(-1, 2, (rows, k)) * 2.0**exponent
    check(backend, x, "float32", symmetric, layout)


def test_values_next_to_a_tie_need_the_true_quotient(backend, rng):
    top = rng.uniform(1, 2, (400, 1)).astype(np.float32)
    ties = (np.arange(-127, 127, dtype=np.float32) + 0.5) * (top / np.float32(127))
    check(backend, np.hstack([top, ties, np.nextafter(ties, 9), np.nextafter(ties, -9)]))


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_row_that_is_not_finite_gets_a_nan_scale(backend, rng, symmetric):
    x = rng.normal(size=(6, 100))
    x[1:5, 99] = [np.nan, -np.nan, np.inf, -np.inf]
    check(backend, x, symmetric=symmetric)
    scale = backend.get(quantize(backend.put(x, "float32"), symmetric=symmetric)[1])
    assert np.isnan(scale).ravel().tolist() == [False, True, True, True, True, False]


def test_a_given_scale_and_zero_point_saturate_and_come_back(backend):
    x = backend.put([[0, 1, 100]], "float32")
    q, scale, zero_point = quantize(x, 0.5, -28, symmetric=False)
    assert (backend.get(q).tolist(), scale, zero_point) == ([[-28, -26, 127]], 0.5, -28)
    ones = backend.put(np.ones((3, 1)), "int8")
    assert (
        backend.get(scaled_mm(q, ones, scale, 1, "float32", zero_point=zero_point)).item() == 78.5
    )

    scales = backend.put([1, 0.25], "float16")
    q, same, _ = quantize(backend.put([[-np.inf, np.nan, 2.5], [-40, 1e30, 1]], "float32"), scales)
    assert backend.get(q).tolist() == [[-128, 0, 2], [-128, 127, 4]]
    assert same is scales


@pytest.mark.parametrize(
    ("x", "arguments", "error", "message"),
    [
        (np.ones(3, np.int8), {}, TypeError, "x has dtype int8"),
        (np.array(1.0), {}, ValueError, r"x has shape \(\); expected \(..., K\)"),
        (np.ones(3), {"dtype": "int16"}, TypeError, "dtype is 'int16'; expected int8"),
        (np.ones(3), {"zero_point": 1}, ValueError, "zero_point is given"),
        (np.ones(3), {"scale": 1, "zero_point": 1}, ValueError, "zero_point is given"),
        (np.ones(3), {"scale": 1, "symmetric": False}, ValueError, "zero_point is missing"),
        (np.ones((2, 3)), {"scale": np.ones(3)}, ValueError, r"scale has shape \(3,\)"),
    ],
)
def test_bad_input(x, arguments, error, message):
    with pytest.raises(error, match=f"^rabbet.quant.quantize: {message}"):
        quantize(x, **arguments)
