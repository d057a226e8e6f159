import numpy as np
import pytest
import torch
from scipy import special

from backends import FLOATS, LAYOUTS, assert_same_bits, dtype_name, round_to
from rabbet.quant import gated_quantize, rms_norm_quantize

FLOAT8 = torch.float8_e4m3fn
FORMS = [{}, {"dtype": FLOAT8}, {"dtype": FLOAT8, "block": (1, 128)}]
ACTIVATIONS = {
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
}
# Rows for part of a warp, a warp, a block and a cluster, of each alignment, and one too long for a
# block to hold.
SHAPES = [(0, 8), (5,), (2, 3, 8), (7, 200), (9, 3420), (3, 4097), (2, 14336), (2, 33_000)]
# Enough rows to give each thread all that it can hold, and rows too long for a cluster.
GPU_SHAPES = [(600, 4096), (450, 5124), (70, 32768), (70, 32767), (2, 270_000), (2, 270_001)]


def check_quantized(backend, q, scale, y, form):
    """Against a float64 y: the scales within 1e-5, and each value rounded to the nearest step."""
    k, is_float8 = y.shape[-1], "dtype" in form
    side = 128 if "block" in form else k
    padded = np.pad(np.abs(y), [(0, 0)] * (y.ndim - 1) + [(0, -k % side)])
    top = padded.reshape(*y.shape[:-1], -(-k // side), side).max(-1)
    expected = np.maximum(top / (448 if is_float8 else 127), 2.0**-126)
    assert (backend.get(scale).dtype, scale.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(backend.get(scale).astype(float), expected, rtol=1e-5)

    exact = y / expected.repeat(side, -1)[..., :k]
    step = 2.0 ** (np.frexp(np.maximum(np.abs(exact), 2.0**-6))[1] - 4) if is_float8 else 1
    values = backend.get(q.float() if is_float8 else q)
    assert (dtype_name(q), q.shape) == ("float8_e4m3fn" if is_float8 else "int8", y.shape)
    # An error of 1e-5 in y or the scale may round a value that is next to a tie the other way.
    assert (np.abs(values - exact) <= step / 2 + 2e-5 * np.abs(exact)).all()


def check_norm(backend, rng, shape, dtype, weight_dtype, form, has_residual):
    x, residual = (round_to(rng.normal(0.3, 2, shape), dtype) for _ in range(2))
    weight = round_to(rng.normal(1, 0.5, shape[-1]), weight_dtype)
    q, scale, total = rms_norm_quantize(
        backend.put(x, dtype),
        backend.put(weight, weight_dtype),
        0.25,
        residual=backend.put(residual, dtype) if has_residual else None,
        **form,
    )
    if has_residual:
        x = round_to(x + residual, dtype)
        assert_same_bits(backend.get(total), x)
    else:
        assert total is None
    x = x.astype(np.float64)
    y = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 0.25) * weight
    check_quantized(backend, q, scale, y, form)


def check_gated(backend, gate, up, dtype, activation, form):
    gate, up = round_to(gate, dtype), round_to(up, dtype)
    both, k = backend.put(np.concatenate([gate, up], -1), dtype), gate.shape[-1]
    q, scale = gated_quantize(both[..., :k], both[..., k:], activation=activation, **form)
    check_quantized(backend, q, scale, ACTIVATIONS[activation](gate.astype(float)) * up, form)


def check_norms(backend, rng, shape):
    for i, dtype in enumerate(FLOATS):
        for j, form in enumerate(FORMS):
            check_norm(backend, rng, shape, dtype, FLOATS[(i + j) % 4], form, (i + j) % 2)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rms_norm(torch_backend, rng, shape):
    check_norms(torch_backend, rng, shape)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gated(torch_backend, rng, shape):
    gate, up = rng.normal(0, 2, (2, *shape))
    for i, dtype in enumerate(FLOATS):
        for j, activation in enumerate(ACTIVATIONS):
            check_gated(torch_backend, gate, up, dtype, activation, FORMS[(i + j) % 3])


@pytest.mark.parametrize("shape", GPU_SHAPES, ids=str)
def test_large_shapes(gpu, rng, shape):
    for i, form in enumerate(FORMS[::2]):
        check_norm(gpu, rng, shape, "bfloat16", FLOATS[1 + i], form, has_residual=i == 0)
        check_gated(gpu, *rng.normal(0, 2, (2, *shape)), FLOATS[1 + i], "silu", form)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_accurate_far_into_its_tail(backend, activation):
    gate = np.linspace(-60 if activation == "silu" else -6, 30, 5000)[:, None]
    check_gated(backend, gate, np.ones_like(gate), "float32", activation, {})


def test_every_layout_gives_the_same_bits(framework, rng):
    x, other = rng.normal(size=(2, 3, 1000))

    def run(layout):
        a, b, weight = (framework.lay_out(v, layout, "float16") for v in (x, other, other[0]))
        return map(framework.get, rms_norm_quantize(a, weight, residual=b) + gated_quantize(a, b))

    for layout in LAYOUTS:
        for actual, expected in zip(run(layout), run("dense"), strict=True):
            assert_same_bits(actual, expected)


def test_the_norm_of_zeros(backend):
    x, weight = backend.put(np.zeros((2, 100))), backend.put(np.ones(100))
    for eps, expected in [(1e-6, 2.0**-126), (0, np.nan)]:
        q, scale, _ = rms_norm_quantize(x, weight, eps)
        assert not backend.get(q).any()
        assert_same_bits(backend.get(scale), np.full((2, 1), expected, np.float32))


def test_rows_of_no_values_get_the_least_scale(backend):
    x = backend.put(np.zeros((2, 0)))
    for scale in rms_norm_quantize(x, x[0])[1], gated_quantize(x, x)[1]:
        assert backend.get(scale).tolist() == [[2.0**-126]] * 2


def test_the_squares_of_float16_do_not_overflow(backend):
    x, weight = backend.put(np.full((2, 4096), 60_000), "float16"), backend.put(np.ones(4096))
    q, scale, _ = rms_norm_quantize(x, weight)
    assert (backend.get(q) == 127).all()
    np.testing.assert_allclose(backend.get(scale), 1 / 127, rtol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_closed_gate_gives_zeros(backend, activation):
    gate = backend.put([[-1e4] * 50, [-1e30] * 50], "float32")
    q, scale = gated_quantize(gate, backend.put(np.ones((2, 50)), "float32"), activation=activation)
    assert not backend.get(q).any()
    assert np.isfinite(backend.get(scale)).all()


def test_a_value_that_is_not_finite_gives_its_row_a_nan_scale(backend, rng):
    x, other = rng.normal(size=(2, 5, 100))
    x[1:4, 99] = [np.nan, np.inf, -np.inf]
    x, other = backend.put(x, "float32"), backend.put(other, "float32")
    results = [rms_norm_quantize(x, other[0]), rms_norm_quantize(other, other[0], residual=x)]
    results += [gated_quantize(x, other, activation=name) for name in ACTIVATIONS]
    for _, scale, *_ in [*results, gated_quantize(other, x)]:
        assert np.isnan(backend.get(scale)).ravel().tolist() == [False, True, True, True, False]


def test_block_scales_compile(torch_device, rng):
    x = torch_device.put(rng.normal(size=(2, 3, 200)), "bfloat16")

    def run(x):
        q, scale, total = rms_norm_quantize(x, x[0, 0], residual=x, **FORMS[2])
        gated, gated_scale = gated_quantize(x, total, activation="gelu", **FORMS[2])
        return q.view(torch.uint8), scale, gated.view(torch.uint8), gated_scale

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    assert all(map(torch.equal, compiled(x), run(x)))


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": X}, ValueError, r"weight has shape \(2, 3\); expected \(3,\)"),
        ({"eps": -1.0}, ValueError, "eps is -1; expected 0 or more"),
        ({"residual": X.half()}, TypeError, "residual has dtype float16; expected float32"),
        ({"residual": X[0]}, ValueError, r"residual has shape \(3,\)"),
        ({"block": (1, 128)}, TypeError, "block is given, with dtype int8"),
        ({"block": (128, 128), "dtype": FLOAT8}, ValueError, r"block is \(128, 128\); expected"),
    ],
)
def test_bad_input_to_the_norm(arguments, error, message):
    with pytest.raises(error, match=f"^rabbet.quant.rms_norm_quantize: {message}"):
        rms_norm_quantize(X, **{"weight": X[0]} | arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"up": X.T}, ValueError, r"up has shape \(3, 2\); expected \(2, 3\)"),
        ({"up": X.half()}, TypeError, "up has dtype float16; expected float32"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'; expected 'silu', 'gelu' or"),
        ({"block": (128, 128), "dtype": FLOAT8}, ValueError, r"block is \(128, 128\); expected"),
    ],
)
def test_bad_input_to_the_gate(arguments, error, message):
    with pytest.raises(error, match=f"^rabbet.quant.gated_quantize: {message}"):
        gated_quantize(X, **{"up": X} | arguments)
