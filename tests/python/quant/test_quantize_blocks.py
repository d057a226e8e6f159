import numpy as np
import pytest
import torch

from backends import FLOATS, LAYOUTS, assert_same_bits, round_to
from rabbet.quant import quantize

FLOAT8 = torch.float8_e4m3fn
BLOCKS = [(1, 128), (128, 128)]


@np.errstate(all="ignore")
def reference(x, block):
    """The codes and the scales, with PyTorch's rounding to float8."""
    x = x.astype(np.float32)
    (m, k), (r, c) = x.shape[-2:], block
    padded = np.pad(np.abs(x), [(0, 0)] * (x.ndim - 2) + [(0, -m % r), (0, -k % c)])
    top = padded.reshape(*x.shape[:-2], -(-m // r), r, -(-k // c), c).max((-3, -1))
    scale = np.maximum(top / np.float32(448), np.float32(2.0**-126))
    scale[~np.isfinite(top)] = np.nan
    quotients = x / scale.repeat(r, -2).repeat(c, -1)[..., :m, :k]
    codes = torch.from_numpy(quotients).to(FLOAT8).view(torch.uint8).numpy()
    return np.where(np.isnan(quotients), np.uint8(127), codes), scale


def check(backend, x, block, dtype="float32", layout="dense"):
    x = round_to(x, dtype)
    q, scale, zero_point = quantize(backend.lay_out(x, layout, dtype), dtype=FLOAT8, block=block)
    assert (q.dtype, zero_point) == (FLOAT8, None)
    codes, expected = reference(x, block)
    assert_same_bits(backend.get(scale), expected)
    assert_same_bits(backend.get(q.view(torch.uint8)), codes)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_bit_exact_with_partial_blocks(torch_backend, rng, block):
    for shape in [(0, 8), (3, 0), (1, 1), (77, 200), (2, 130, 260), (129, 131), (2, 33_000)]:
        x = rng.normal(size=shape) * 2.0 ** rng.integers(-18, 3, shape)
        for dtype in FLOATS:
            check(torch_backend, x, block, dtype)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_enough_blocks_to_fill_a_gpu(gpu, rng, block):
    for shape in [(1100, 2056), (300, 2056), (1100, 2051)]:
        check(gpu, rng.normal(size=shape), block, "bfloat16")


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_any_layout_and_magnitude(torch_device, rng, block):
    for layout, exponent in zip(LAYOUTS, [-145, -100, -55, 0, 65, 120], strict=True):
        check(torch_device, rng.normal(size=(2, 5, 264)) * 2.0**exponent, block, layout=layout)


def test_an_outlier_changes_only_the_scale_of_its_block(torch_backend):
    x = np.ones(384, np.float32)
    x[130] = 1e4
    scale = quantize(torch_backend.put(x), dtype=FLOAT8, block=(1, 128))[1]
    assert_same_bits(torch_backend.get(scale), np.float32([1, 1e4, 1]) / np.float32(448))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_block_that_is_not_finite_gets_a_nan_scale(torch_backend, rng, block):
    x = rng.normal(size=(130, 512))
    x[0, 0], x[127, 255], x[129, 256], x[5, 500] = np.nan, np.inf, -np.inf, -0.0
    x[128:, :128] = 0
    check(torch_backend, x, block)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_the_operator_passes_opcheck_and_compiles(torch_device, rng, block):
    x = torch_device.put(rng.normal(size=(2, 130, 200)), "bfloat16")
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.rabbet.quantize_blocks, (x, block, FLOAT8), test_utils=checks)

    def run(x):
        q, scale, _ = quantize(x, dtype="float8_e4m3fn", block=block)
        return q.view(torch.uint8), scale

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    assert all(map(torch.equal, compiled(x), run(x)))


@pytest.mark.parametrize(
    ("shape", "arguments", "error", "message"),
    [
        ((2, 2), {"dtype": "int8"}, TypeError, "block is given, with dtype int8; expected float8"),
        ((2, 2), {"scale": 1.0}, ValueError, "block is given, with a scale"),
        ((2, 2), {"symmetric": False}, ValueError, "block is given, with symmetric=False"),
        ((2, 2), {"block": (1, 64)}, ValueError, r"block is \(1, 64\); expected None, \(1, 128\)"),
        ((2, 2), {"block": (0, 128)}, ValueError, r"block is \(0, 128\)"),
        ((2, 2), {"block": 128}, ValueError, "block is 128"),
        ((2, 2), {"block": (1, 128.0)}, TypeError, r"block\[1\] is of type float"),
        ((2,), {"block": (128, 128)}, ValueError, r"x has shape \(2,\); expected \(..., M, K\)"),
    ],
)
def test_bad_input(shape, arguments, error, message):
    with pytest.raises(error, match=f"^rabbet.quant.quantize: {message}"):
        quantize(torch.ones(shape), **{"dtype": FLOAT8, "block": (1, 128)} | arguments)
