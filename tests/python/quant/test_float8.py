import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rabbet
from backends import LAYOUTS, PORTABLE_TILES, assert_same_bits, round_to
from rabbet.quant import int_mm, quantize, scaled_mm

FLOAT8 = torch.float8_e4m3fn


def decode(codes):
    exponent, fraction = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    magnitude = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    return np.where(codes & 127 == 127, np.nan, np.where(codes > 127, -magnitude, magnitude))


def encode(values):
    """The nearest code, and of two the even one."""
    grid = decode(np.arange(127, dtype=np.uint8))
    size = np.abs(values.astype(np.float64))
    above = np.clip(np.searchsorted(grid, size), 1, 126)
    middle = (grid[above - 1] + grid[above]) / 2
    codes = above - ((size < middle) | ((size == middle) & (above % 2 == 1)))
    return np.where(np.isnan(values), 127, codes + 128 * np.signbit(values)).astype(np.uint8)


def as_float8(backend, codes, layout="dense"):
    return backend.lay_out(codes, layout).view(FLOAT8)


def check_product(backend, a, weight, layout="dense"):
    rng = np.random.default_rng(0)
    terms = [rng.uniform(0.5, 2, len(x)).astype(np.float32) for x in (a, weight, weight)]
    scale_a, scale_b, bias = map(backend.put, terms)
    out, check_guards = backend.guarded((len(a), len(weight)), "float32")
    operands = as_float8(backend, a, layout), as_float8(backend, weight, layout).T
    scaled_mm(*operands, scale_a, scale_b, "float32", bias, out=out)
    check_guards()
    expected = decode(a) @ decode(weight).T * np.outer(terms[0], terms[1]) + terms[2]
    assert np.linalg.norm(backend.get(out) - expected) <= 2e-3 * np.linalg.norm(expected)


@given(
    m=st.integers(0, 200),
    n=st.integers(8, 300),
    k=st.integers(0, 700),
    layout=st.sampled_from(LAYOUTS),
)
def test_product_on_any_shape_and_layout(torch_backend, m, n, k, layout):
    rng = np.random.default_rng(k)
    a, weight = (encode(rng.normal(0, 30, (rows, k))) for rows in (m, n))
    check_product(torch_backend, a, weight, layout)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 40, 16_384), (70, 40, 16_384), (1100, 1300, 144)])
def test_sums_of_one_sign(torch_backend, rng, m, n, k):
    check_product(torch_backend, *(encode(rng.uniform(0, 448, (rows, k))) for rows in (m, n)))


@pytest.mark.parametrize("columns", [16, 32, 48, 64, 96, 128, 192, 256])
def test_every_hopper_tile(hopper, rng, columns):
    a, weight = (encode(rng.normal(0, 30, (rows, 400))) for rows in (200, 70 * columns + 4))
    for tiles in [(1, columns, 1, 2), (2, columns, 2, 1)]:
        rabbet._C.force_hopper_tiles((*tiles, 227 * 1024, 1))
        check_product(hopper, a, weight)
    if columns <= 128:
        rabbet._C.force_hopper_tiles((2, columns, 1, 1, 227 * 1024, 2))
        check_product(hopper, a, weight)


@pytest.mark.parametrize("tile", PORTABLE_TILES)
def test_every_portable_tile(portable, rng, tile):
    a, weight = (encode(rng.normal(0, 30, (rows, 1300))) for rows in (150, 140))
    for splits in (1, 3):
        rabbet._C.force_portable_tile(tile, splits)
        check_product(portable, a, weight)


@pytest.mark.parametrize("out_dtype", ["float16", "bfloat16", "float32"])
def test_every_code_has_its_value_and_nan_stays_in_place(torch_backend, out_dtype):
    codes = np.zeros((256, 3), np.uint8)
    codes[np.arange(256), np.arange(256) % 3] = np.arange(256)
    every, ones = as_float8(torch_backend, codes), as_float8(torch_backend, encode(np.ones((1, 3))))
    expected = round_to(decode(np.arange(256, dtype=np.uint8)), out_dtype)
    for left, right in [(every, ones), (ones, every)]:
        actual = torch_backend.get(scaled_mm(left, right.T, 1, 1, out_dtype))
        np.testing.assert_array_equal(actual.ravel(), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_quantize_is_bit_exact(torch_backend, rng, dtype):
    x = round_to(rng.normal(size=(9, 1000)) * 2.0 ** rng.integers(-18, 1, (9, 1000)), dtype)
    x[0], x[1, 5] = 0, np.inf
    q, scale, zero_point = quantize(torch_backend.put(x, dtype), dtype="float8_e4m3fn")
    expected = np.maximum(np.abs(x).max(1, keepdims=True) / np.float32(448), np.float32(2.0**-126))
    expected[1] = np.nan
    assert (q.dtype, zero_point) == (FLOAT8, None)
    assert_same_bits(torch_backend.get(scale), expected)
    assert_same_bits(torch_backend.get(q.view(torch.uint8)), encode(x / expected))


def test_a_given_scale_rounds_ties_to_even_and_saturates(torch_backend):
    grid = decode(np.arange(127, dtype=np.uint8))
    ties = np.float32((grid[1:] + grid[:-1]) / 2)
    x = np.float32([*ties, *np.nextafter(ties, 999), *-ties, 464, 1e9, -np.inf, -0.0, np.nan])
    q = quantize(torch_backend.put(2 * x), 2, dtype=FLOAT8)[0]
    assert_same_bits(torch_backend.get(q.view(torch.uint8)), encode(x))


X = torch.ones(2, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: scaled_mm(x, X.char(), 1, 1, "float32"), TypeError, "expected float8_e4m3fn"),
        (lambda x: scaled_mm(x, x, 1, 1, "float32", zero_point=0), ValueError, "no zero point"),
        (lambda x: int_mm(x, x), TypeError, "a has dtype float8_e4m3fn; expected int8"),
        (lambda x: quantize(X, symmetric=False, dtype=FLOAT8), ValueError, "no zero point"),
        (lambda x: quantize(X.numpy(), dtype=FLOAT8), TypeError, "PyTorch tensor"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(X.to(FLOAT8))
