"""The single launch with which a fused block takes one token through its layers."""

import pytest
import torch

from backends import assert_same_bits
from rabbet import quant
from rabbet.quant import _token
from tiny_models import SCHEMES

FLOAT8 = torch.float8_e4m3fn
ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}
# Rows and K: less than a step, partial steps and blocks, several waves, and the longest token.
SHAPES = [([1], 16), ([130, 0, 7], 2064), ([576, 192, 192], 576), ([70001], 32), ([300], 32768)]


def arguments(scheme, rows, k, dtype=torch.bfloat16, device="cuda", **others):
    torch.manual_seed(0)

    def weight(n):
        values = torch.randint(-128, 128, (n, k), device=device)
        return values.to(torch.int8) if scheme == "int8" else values.float().to(FLOAT8)

    def scale(n):
        shape = (-(-n // 128), -(-k // 128)) if scheme == "float8_block" else (n, 1)
        return (0.5 + torch.rand(shape, device=device)) / (64 * k**0.5)

    return {
        "x": torch.randn(1, 1, k, device=device).to(dtype),
        "weights": [weight(n) for n in rows],
        "scales": [scale(n) for n in rows],
        "biases": [torch.randn(n, device=device).to(dtype) for n in rows],
        "has_block_scales": scheme == "float8_block",
        **{"gain": None, "eps": 0.0, "activation": None, "residual": None},
        **others,
    }


def reference(x, weights, scales, biases, has_block_scales, gain, eps, activation, residual):
    """In float64, but for the float32 quotients that decide how the token is rounded."""
    x, is_int8 = x.flatten(), weights[0].dtype == torch.int8
    rounded = []
    for part in (x.float() * (1 if gain is None else gain)).split(
        128 if has_block_scales else len(x)
    ):
        scale = part.abs().max() / part.new_tensor(127 if is_int8 else 448)
        scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
        steps = (part / scale).round() if is_int8 else (part / scale).to(FLOAT8).float()
        rounded.append(steps.double() * scale)
    token = torch.cat(rounded)
    if gain is not None:
        token /= (x.double().square().mean() + eps).sqrt()
    outs = []
    for index, (weight, scale) in enumerate(zip(weights, scales, strict=True)):
        if has_block_scales:
            scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        exact = weight.float().double() * scale[: len(weight), : len(x)]
        outs.append(exact @ token + (biases[index] if biases else 0))
    out = ACTIVATIONS[activation](outs[0]) * outs[1] if activation else torch.cat(outs)
    return out.view(1, 1, -1) + (0 if residual is None else residual)


def assert_right(given):
    actual, dtype = _token.project_token(**given), given["x"].dtype
    assert actual.dtype == dtype
    # One rounding to the dtype, after float32 sums of terms that come to about 1.
    torch.testing.assert_close(
        actual.double(), reference(**given), rtol=torch.finfo(dtype).eps / 2, atol=1e-5
    )


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("rows", "k"), SHAPES, ids=str)
def test_every_element(gpu, scheme, rows, k):
    assert_right(arguments(scheme, rows, k))
    residual = torch.randn(1, 1, sum(rows), device="cuda").half()
    assert_right(arguments(scheme, rows, k, torch.float16, biases=[], residual=residual))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("activation", "n", "k", "dtype"),
    [
        ("silu", 35000, 48, torch.bfloat16),
        ("gelu", 131, _token.LONGEST_WITH_GAIN, torch.float16),
        ("gelu_tanh", 3000, 2064, torch.bfloat16),
    ],
)
def test_a_norm_before_and_a_gate_after(gpu, scheme, activation, n, k, dtype):
    gain = torch.linspace(-1, 2, k, device="cuda").to(dtype)
    assert_right(arguments(scheme, [n, n], k, dtype, gain=gain, eps=0.5, activation=activation))


@pytest.mark.parametrize("size", [1, 0, 1e-30, 1e30])
def test_int8_has_the_bits_of_the_separate_operators(gpu, size):
    given = arguments("int8", [999], 4112)
    given["x"] *= size
    q, scale, _ = quant.quantize(given["x"])
    weight, weight_scale, bias = (given[name][0] for name in ("weights", "scales", "biases"))
    expected = quant.scaled_mm(q, weight.T, scale, weight_scale, torch.bfloat16, bias)
    assert_same_bits(gpu.get(_token.project_token(**given)), gpu.get(expected))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("has_gain", [False, True])
def test_a_token_that_is_not_finite_gives_nan(gpu, scheme, value, has_gain):
    given = arguments(scheme, [40], 400)
    given["gain"] = given["x"].flatten().clone() if has_gain else None
    given["x"][..., 390] = value
    assert _token.project_token(**given).isnan().all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_strides_give_the_same_bits(gpu, scheme):
    def spread(x):
        return torch.stack([x.float()] * 2, -1).to(x.dtype)[..., 1]

    given = arguments(scheme, [200, 200], 272, activation="silu")
    given |= {"gain": given["x"].flatten().abs(), "residual": given["x"][..., :200]}
    others = {name: spread(given[name]) for name in ("x", "gain", "residual")}
    others |= {name: [*map(spread, given[name])] for name in ("weights", "scales", "biases")}
    assert torch.equal(_token.project_token(**given | others), _token.project_token(**given))


def test_it_waits_for_weights_that_the_kernel_before_writes(hopper):
    given = arguments("int8", [2048], 4096)
    floats, results = torch.randn(8, 2048, 4096, device="cuda"), []
    for each in floats:
        weight, scale, _ = quant.quantize(each)
        layer = given | {"weights": [weight], "scales": [scale]}
        results.append((layer, _token.project_token(**layer)))
    for layer, early in results:
        assert torch.equal(early, _token.project_token(**layer))


def test_it_gives_its_shape_when_traced():
    given = arguments("float8_block", [130, 130], 144, device="meta")
    assert _token.project_token(**given).shape == (1, 1, 260)
    assert _token.project_token(**given | {"activation": "silu"}).shape == (1, 1, 130)


@pytest.mark.parametrize(
    ("rows", "k", "others", "message"),
    [
        ([4], 16, {}, "x is on the CPU"),
        ([4], 24, {}, "a multiple of 16"),
        ([4], 16, {"x": torch.ones(2, 16).half()}, "expected one row"),
        ([4], _token.LONGEST + 16, {}, "the length of x"),
        ([4], _token.LONGEST_WITH_GAIN + 16, {"gain": torch.ones(1)}, "the length of x"),
        ([4] * 4, 16, {}, "the number of weights"),
        ([4, 5], 16, {"activation": "silu"}, r"weights\[1\] has shape"),
        ([4], 16, {"scales": []}, "1 weights, 0 scales"),
        ([4], 16, {"scales": [torch.ones(3, 1)]}, r"scales\[0\] has shape"),
        ([4], 16, {"residual": torch.ones(1, 1, 5).bfloat16()}, "residual has shape"),
    ],
)
def test_what_it_cannot_take_is_named(rows, k, others, message):
    with pytest.raises(ValueError, match=message):
        _token.project_token(**arguments("int8", rows, k, device="cpu", **others))
