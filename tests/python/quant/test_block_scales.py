import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rabbet
from backends import FLOATS, LAYOUTS, PORTABLE_TILES, round_to
from float8_reference import (
    FLOAT8,
    assert_near,
    block_product,
    blocks,
    random_codes,
    random_scales,
)
from rabbet.quant import scaled_mm


def check(backend, m, n, k, layout="dense", scale_dtype="float32", out_dtype="float32"):
    rng = np.random.default_rng(k)
    a, weight = random_codes(rng, m, k), random_codes(rng, n, k)
    scales = [round_to(random_scales(rng, rows, blocks(k)), scale_dtype) for rows in (m, blocks(n))]
    bias = rng.normal(size=n).astype(np.float32)
    left, right = (backend.put(codes).view(FLOAT8) for codes in (a, weight))
    scale_a, weight_scale = (backend.lay_out(scale, layout, scale_dtype) for scale in scales)
    out, check_guards = backend.guarded((m, n), out_dtype)
    scaled_mm(left, right.T, scale_a, weight_scale.T, out_dtype, backend.put(bias), out=out)
    check_guards()
    assert_near(backend.get(out), block_product(a, weight, *scales) + bias, out_dtype)


def ones(backend, *shape):
    return backend.put(np.ones(shape, np.float32)).to(FLOAT8)


def test_each_block_has_its_own_two_scales(torch_backend):
    a, weight = ones(torch_backend, 1, 256), ones(torch_backend, 129, 256)
    scales = torch_backend.put([[1.0, 2]]), torch_backend.put([[1.0, 10], [100, 1000]])
    out = scaled_mm(a, weight.T, *scales, "float32")
    assert torch_backend.get(out).tolist() == [[25_728] * 128 + [257_280]]


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        pytest.param(1, 130, 200, id="partial-blocks-one-row"),
        pytest.param(77, 130, 200, id="partial-blocks"),
        pytest.param(5, 300, 100, id="one-block-of-k"),
        pytest.param(3, 200, 0, id="empty-sum"),
        pytest.param(0, 200, 256, id="no-rows"),
        pytest.param(9, 140, 6000, id="many-blocks"),
        pytest.param(1100, 1300, 144, id="large-tiles"),
    ],
)
def test_the_formula(torch_backend, m, n, k):
    check(torch_backend, m, n, k)


@given(
    m=st.integers(1, 150),
    n=st.integers(8, 300),
    k=st.integers(1, 700),
    layout=st.sampled_from(LAYOUTS),
    scale_dtype=st.sampled_from(FLOATS),
    out_dtype=st.sampled_from(FLOATS[:3]),
)
def test_any_shape_and_any_scales(torch_backend, m, n, k, layout, scale_dtype, out_dtype):
    check(torch_backend, m, n, k, layout, scale_dtype, out_dtype)


@pytest.mark.parametrize("columns", [16, 32, 48, 64, 96, 128, 192, 256])
def test_every_hopper_tile(hopper, columns):
    for tiles, k in [((1, columns, 1, 2), 400), ((2, columns, 2, 1), 272)]:
        rabbet._C.force_hopper_tiles((*tiles, 227 * 1024, 1))
        check(hopper, 200, 70 * columns + 8, k, out_dtype="bfloat16")
        # With a multiple of four blocks, the rows' scales are copied four at a time.
        for long_k in (4300, 4500):
            check(hopper, 130, 400, long_k)
    for splits in (2, 4) if columns <= 128 else ():
        rabbet._C.force_hopper_tiles((1, columns, 1, 1, 227 * 1024, splits))
        for k in (4096, 4200, 4600):
            check(hopper, 20, 400, k)


@pytest.mark.parametrize("tile", PORTABLE_TILES)
def test_every_portable_tile(portable, tile):
    for splits, m, k in [(1, 130, 4500), (3, 20, 1300)]:
        rabbet._C.force_portable_tile(tile, splits)
        check(portable, m, 270, k)


def test_batch_axes_whose_scales_have_no_one_stride(torch_backend, rng):
    a, weight = random_codes(rng, 6, 300), random_codes(rng, 140, 300)
    scale_a, weight_scale = random_scales(rng, 6, 3), random_scales(rng, 2, 3)
    put = torch_backend.put
    out = scaled_mm(
        put(a).view(FLOAT8).reshape(2, 3, 300),
        put(weight).view(FLOAT8).T,
        torch_backend.lay_out(scale_a.reshape(2, 3, 3), "transposed"),
        put(weight_scale).T,
        "float32",
    )
    expected = block_product(a, weight, scale_a, weight_scale)
    assert_near(torch_backend.get(out).reshape(6, 140), expected)


def test_a_nan_scale_stays_with_its_rows_or_columns(torch_backend):
    scale_a, scale_b = np.ones((20, 2), np.float32), np.ones((2, 3), np.float32)
    scale_a[7, 1] = scale_b[0, 1] = np.nan
    a, weight = ones(torch_backend, 20, 256), ones(torch_backend, 300, 256)
    out = scaled_mm(a, weight.T, torch_backend.put(scale_a), torch_backend.put(scale_b), "float32")
    expected = np.full((20, 300), 256.0)
    expected[7] = expected[:, 128:256] = np.nan
    np.testing.assert_array_equal(torch_backend.get(out), expected)


def test_shapes_that_also_fit_rows_and_columns_mean_that(torch_device):
    a, scale = ones(torch_device, 2, 256), torch_device.put([[1.0], [10]])
    out = scaled_mm(a, a.T, scale, scale, "float32")
    assert torch_device.get(out).tolist() == [[256, 2560], [2560, 25_600]]


@pytest.mark.parametrize(
    ("dtype", "scale_a", "scale_b", "error", "message"),
    [
        (torch.int8, (4, 2), (2, 3), TypeError, "a has dtype int8.*expected float8_e4m3fn"),
        (FLOAT8, (4, 2), (300,), ValueError, r"scale_b has shape \(300,\); expected.*\(2, 3\)"),
        (FLOAT8, (4, 2), None, ValueError, r"scale_b is a number; expected.*\(2, 3\)"),
        (FLOAT8, (4, 2), (3, 2), ValueError, r"scale_b has shape \(3, 2\); expected.*\(2, 3\)"),
        (FLOAT8, (4, 1), (2, 3), ValueError, r"scale_a has shape \(4, 1\); expected.*\(4, 2\)"),
    ],
)
def test_bad_scales(dtype, scale_a, scale_b, error, message):
    a, b = torch.ones(4, 256).to(dtype), torch.ones(256, 300).to(dtype)
    with pytest.raises(error, match=f"scaled_mm: .*{message}"):
        scaled_mm(a, b, torch.ones(scale_a), torch.ones(scale_b) if scale_b else 1.0, "float32")
