import copy
import pickle
import subprocess
import sys

import pytest
import torch

import rabbet
from rabbet.nn import Float8Linear, Int8Linear

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def make_layer(device, bias=True):
    torch.manual_seed(0)
    return Int8Linear.from_float(torch.nn.Linear(37, 11, bias).to(device))


@pytest.mark.parametrize("shape", [(37,), (0, 37), (5, 37), (2, 3, 37)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_matches_the_formula(torch_device, shape, dtype, bias):
    layer = make_layer(torch_device.device, bias)
    x = torch.randn(shape).to(dtype)
    out = layer(x.to(torch_device.device).requires_grad_())

    layer.cpu()
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    rounded = (x.float() / scale).round().double() * scale
    expected = rounded @ (layer.weight.double() * layer.weight_scale).T
    expected += layer.bias if bias else 0
    assert out.dtype == dtype
    assert out.requires_grad
    # One rounding to the dtype, after a few in float32 on values of order 1.
    torch.testing.assert_close(out.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize("block", [False, True])
def test_a_float8_layer_matches_the_formula(torch_device, block):
    torch.manual_seed(0)
    linear = torch.nn.Linear(300, 130).to(torch_device.device)
    linear.weight.data[:128, 128:] *= 50
    layer = Float8Linear.from_float(linear, block=block).half()
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.float8_e4m3fn, torch.float16)
    assert layer.weight_scale.shape == ((2, 3) if block else (130, 1))
    # Float8 keeps three bits, down to 2^-6 of the scale.
    torch.testing.assert_close(layer.dequantize(), linear.weight, rtol=2**-4, atol=1e-5)

    x = torch.randn(2, 3, 300, device=torch_device.device, requires_grad=True)
    parts = []
    for part in x.detach().split(128 if block else 300, -1):
        scale = part.abs().amax(-1, keepdim=True) / part.new_tensor(448)
        parts.append((part / scale).to(torch.float8_e4m3fn).double() * scale)
    expected = torch.cat(parts, -1) @ layer.dequantize().double().T + layer.bias
    out = layer(x)
    assert (out - expected).norm() < 2e-3 * expected.norm()
    out.backward(out.detach())
    torch.testing.assert_close(x.grad, out.detach() @ layer.dequantize())

    fresh = Float8Linear(300, 130, block=block).to(torch_device.device)
    fresh.load_state_dict(layer.state_dict())
    torch.compiler.reset()
    compiled = torch.compile(fresh, fullgraph=True, backend="aot_eager")
    for other in (copy.deepcopy(layer), compiled):
        assert torch.equal(other(x), out)
    with pytest.raises(TypeError, match=r"Float8Linear.load_state_dict: weight has dtype"):
        fresh.load_state_dict(layer.state_dict() | linear.state_dict())


def test_from_float_holds_the_quantised_weight_and_its_own_bias(torch_device):
    linear = torch.nn.Linear(37, 11).to(torch_device.device)
    layer = Int8Linear.from_float(linear)
    weight, scale, _ = rabbet.quant.quantize(linear.weight.detach())
    expected = {"weight": weight, "weight_scale": scale, "bias": linear.bias.detach()}
    torch.testing.assert_close(dict(layer.state_dict()), expected, rtol=0, atol=0)
    assert layer.bias.data_ptr() != linear.bias.data_ptr()
    assert not list(layer.parameters())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_casts_convert_the_bias_alone(torch_device, dtype):
    original = make_layer("cpu")
    moved = copy.deepcopy(original).half().to(torch_device.device, dtype).type(dtype)
    assert moved.bias.dtype == dtype
    for name in ("weight", "weight_scale"):
        expected = getattr(original, name).to(torch_device.device)
        torch.testing.assert_close(getattr(moved, name), expected, rtol=0, atol=0)


def test_state_dicts_and_pickles_restore_the_layer(torch_device):
    layer = make_layer(torch_device.device)
    fresh = Int8Linear(37, 11).to(torch_device.device)
    fresh.load_state_dict(layer.state_dict())
    x = torch.randn(4, 37, device=torch_device.device)
    assert torch.equal(fresh(x), layer(x))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert b"_linear" not in pickle.dumps(layer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_compiles_to_one_graph(torch_device, dtype):
    torch.compiler.reset()
    layer = make_layer(torch_device.device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for shape in [(2, 3, 37), (4, 5, 37), (37,)]:
        x = torch.randn(shape, dtype=dtype, device=torch_device.device)
        assert torch.equal(compiled(x), layer(x))


def test_replays_in_a_cuda_graph(gpu):
    layer, x = make_layer("cuda"), torch.zeros(4, 37, device="cuda")
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, layer(x))


def load_with_scale(layer, value):
    changes = {"weight": -layer.weight, "weight_scale": torch.full((11, 1), value)}
    layer.load_state_dict(layer.state_dict() | changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: Int8Linear(2.5, 3), TypeError, "in_features is 2.5"),
        (lambda _: Int8Linear(2, -3), ValueError, "out_features is -3"),
        (lambda _: Int8Linear(131_072, 2**30), ValueError, "at most 131071"),
        (lambda _: Int8Linear.from_float(torch.nn.ReLU()), TypeError, "linear is a ReLU"),
        (lambda layer: layer([1.0]), TypeError, "x is a list"),
        (lambda layer: layer(torch.ones(37).int()), TypeError, "x has dtype torch.int32"),
        (lambda layer: layer(torch.ones(2, 36)), ValueError, r"\(2, 36\); expected \(..., 37\)"),
        (lambda layer: layer(torch.ones(37, device="meta")), ValueError, "x is on meta"),
        (
            lambda layer: layer.load_state_dict(torch.nn.Linear(37, 11).state_dict(), strict=False),
            TypeError,
            "weight has dtype torch.float32",
        ),
        (lambda layer: load_with_scale(layer, torch.nan), ValueError, "weight_scale is nan"),
        (lambda layer: load_with_scale(layer, 0.0), ValueError, "weight_scale is 0.0 in row 0"),
    ],
)
def test_errors(call, error, message):
    layer = make_layer("cpu")
    with pytest.raises(error, match=f"rabbet.nn.Int8Linear.*{message}"):
        call(layer)
    assert torch.equal(layer.weight, make_layer("cpu").weight)


@pytest.mark.parametrize(
    ("module", "absent", "message"),
    [
        ("nn", "torch", "rabbet.nn needs PyTorch"),
        ("hf", "torch", "rabbet.hf needs PyTorch"),
        ("hf", "transformers", "rabbet.hf needs transformers"),
    ],
)
def test_a_missing_dependency_is_named(module, absent, message):
    code = f"import sys; sys.modules[{absent!r}] = None; import rabbet; rabbet.{module}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"ImportError: {message}" in result.stderr
