"""The quantised layers under reverse mode, forward mode and torch.func, and training on top."""

import copy
import warnings

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from rabbet.hf import patch_mhc, quantize_model
from rabbet.nn import BinaryLinear, HyperConnection, HyperHead, Int8Linear, freeze_binary
from tiny_models import IDS, assert_equal, deepseek, make, relative_error

pytestmark = pytest.mark.filterwarnings("error:rabbet")


def int8(device="cpu"):
    return Int8Linear.from_float(torch.nn.Linear(12, 5, device=device))


def binary(device="cpu"):
    return BinaryLinear(12, 5, bias=True, device=device)


def straight_sign(values):
    clipped = torch.where(values.abs() <= 1, values, 0)
    return torch.where(values > 0, 1.0, -1.0) + (clipped - clipped.detach())


def int8_reference(state, x):
    scale = x.detach().abs().amax(-1, keepdim=True) / 127
    rounded = (x.detach() / scale).round() * scale + (x - x.detach())
    return rounded @ (state["weight"] * state["weight_scale"]).T + state["bias"]


def binary_reference(state, x):
    return straight_sign(x) @ straight_sign(state["weight"]).T + state["bias"]


def by_backward(f, state, x):
    inputs = [tensor.clone().requires_grad_() for tensor in (x, *state.values())]
    y = f(dict(zip(state, inputs[1:], strict=True)), inputs[0]).mul_(2)
    first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
    return first, torch.autograd.grad(first[0].square().sum(), inputs)


@torch.no_grad()
def by_dual_tensors(f, state, x):
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(value, value.cos()) for name, value in state.items()}
        return tuple(forward_ad.unpack_dual(f(duals, forward_ad.make_dual(x, x.cos()))))


def loss(f):
    return lambda state, x: f(state, x).square().sum()


def backward_through_vmap(f, state, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(func.vmap(f, (None, 1))(state, x.T).square().sum(), x)


WAYS = {
    "backward twice": by_backward,
    "dual tensors": by_dual_tensors,
    "grad": lambda f, state, x: func.grad(loss(f), (0, 1))(state, x),
    "vjp": lambda f, state, x: func.vjp(f, state, x)[1](x[:, :5]),
    "jvp": lambda f, state, x: func.jvp(f, (state, x), (state, x.cos())),
    "jacrev": lambda f, state, x: func.jacrev(f, (0, 1))(state, x),
    "hessian": lambda f, state, x: func.hessian(loss(f), 1)(state, x[0]),
    "jacfwd twice": lambda f, state, x: func.jacfwd(func.jacfwd(loss(f), 1), 1)(state, x[0]),
    "grad of each row": lambda f, state, x: func.vmap(func.grad(loss(f)), (None, 0))(state, x),
    "backward through vmap": backward_through_vmap,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("build", "reference", "trained"),
    [(int8, int8_reference, ["bias"]), (binary, binary_reference, ["weight", "bias"])],
    ids=["int8", "binary"],
)
def test_derivatives_are_the_estimators(torch_device, build, reference, trained, way):
    torch.manual_seed(0)
    layer, x = build(torch_device.device), torch.randn(3, 12, device=torch_device.device)
    whole = dict(layer.state_dict())
    state = {name: whole[name] for name in trained}
    actual = WAYS[way](lambda state, x: func.functional_call(layer, state, x), state, x)
    expected = WAYS[way](lambda state, x: reference(whole | state, x), state, x)
    # Both sides sum a few dozen float32 terms, in different orders.
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("build", [int8, binary, lambda: freeze_binary(binary())])
def test_vmap_runs_an_ensemble(build):
    layers, x = [build() for _ in range(3)], torch.randn(4, 12)
    states = func.stack_module_state(layers)
    actual = func.vmap(lambda state: func.functional_call(layers[0], state, x))(states)
    assert_equal(actual, torch.stack([layer(x) for layer in layers]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(12,), (0, 12), (2, 3, 12)], ids=str)
def test_the_int8_gradient_keeps_no_float_tensor(torch_device, dtype, shape):
    layer = int8(torch_device.device)
    x = torch.randn(shape, dtype=dtype, device=torch_device.device, requires_grad=True)
    y = layer(x)
    saved = (y.grad_fn.next_functions[0][0] if x.ndim == 1 else y.grad_fn).saved_tensors
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in layer.buffers()][:2]
    y.sum().backward()
    expected = (layer.weight.double() * layer.weight_scale).sum(0).expand(shape)
    # Five weights below 0.3 are rounded to the dtype, and then their sum is.
    torch.testing.assert_close(x.grad.double(), expected, rtol=0, atol=2 * torch.finfo(dtype).eps)
    assert not layer(x.detach()).requires_grad


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
def test_the_int8_gradient_compiles(torch_device):
    torch.compiler.reset()
    layer = int8(torch_device.device)
    x = torch.randn(3, 12, device=torch_device.device, requires_grad=True)
    runs = layer, torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_equal(*(torch.autograd.grad(run(x).square().sum(), x) for run in runs))


@pytest.mark.parametrize("build", [int8, binary])
def test_transforms_that_take_no_custom_function(build):
    layer, x = build(), torch.randn(3, 12)
    gradient = func.grad(lambda x: layer(x).square().sum())
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()
    for run in (compiled, func.functionalize(gradient)):
        torch.testing.assert_close(run(x), gradient(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.* deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_traced_int8_layer_can_be_saved(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(12, 12), int8()), torch.randn(3, 12)
    with pytest.warns(UserWarning, match="under torch.jit.trace, has no gradient"):
        torch.jit.trace(model, x).save(tmp_path / "model.pt")
    assert_equal(torch.jit.load(tmp_path / "model.pt")(x), model(x))


def test_a_layer_made_in_inference_mode_gives_the_gradient():
    with torch.inference_mode():
        layer = int8()
    x = torch.randn(12, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.dequantize().sum(0))


def test_what_gets_no_derivative_objects():
    layer, frozen, x = int8(), freeze_binary(binary()), torch.randn(3, 12)
    for name, f, argument in [
        ("Int8Linear", lambda s: func.functional_call(layer, {"weight_scale": s}, x), x[:1, :5].T),
        ("FrozenBinaryLinear", frozen, x),
    ]:
        with pytest.warns(UserWarning, match=f"rabbet.nn.{name}.* has no gradient"):
            assert not f(argument.clone().requires_grad_()).requires_grad
        with pytest.warns(UserWarning, match=f"rabbet.nn.{name}.* has no gradient"):
            func.vjp(f, argument)
        with pytest.raises(NotImplementedError, match=f"rabbet.nn.{name}"):
            func.jvp(f, (argument,), (argument,))
        with torch.no_grad(), warnings.catch_warnings(action="error"):
            assert_equal(f(argument.clone().requires_grad_()), f(argument))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_prompt_gets_nearly_the_float_models_gradient(torch_device, family):
    model, ids = make(family, torch_device.device), IDS.to(torch_device.device)
    prompt = model.get_input_embeddings()(ids).detach().requires_grad_()
    expected, actual = (
        torch.autograd.grad(each(inputs_embeds=prompt, labels=ids).loss, prompt)[0]
        for each in (model, quantize_model(copy.deepcopy(model), skip=()))
    )
    assert relative_error(actual, expected) < 0.03


def patched():
    model = deepseek().eval()
    patch_mhc(model)
    return model.model.layers[0].attn_hc, torch.randn(3, 4, 32)


def quantised():
    return quantize_model(make("llama")).model.layers[0].mlp, torch.randn(3, 32)


@pytest.mark.parametrize(
    "build",
    [
        lambda: (HyperConnection(8), torch.randn(3, 4, 8)),
        lambda: (HyperHead(8), torch.randn(3, 4, 8)),
        patched,
        quantised,
    ],
    ids=["connection", "head", "patched", "quantised"],
)
def test_torch_func_agrees_with_backward(build):
    module, x = build()
    state = dict(module.named_parameters())

    def f(state, x):
        results = func.functional_call(module, state, x)
        return sum(result.sin().sum() for result in tree_leaves(results))

    expected = torch.autograd.grad(f(state, x.requires_grad_()), [*state.values(), x])
    torch.testing.assert_close(tree_leaves(func.grad(f, (0, 1))(state, x)), list(expected))
    by_row = func.vmap(func.grad(f, 1), (None, 0))(state, x[:, None])
    torch.testing.assert_close(by_row[:, 0], expected[-1])
    if isinstance(module, HyperConnection | HyperHead):
        with pytest.raises(NotImplementedError, match=r"rabbet\.mhc"):
            func.jvp(lambda x: f(state, x), (x,), (x.cos(),))
    else:
        _, tangent = func.jvp(lambda x: f(state, x), (x,), (x.cos(),))
        torch.testing.assert_close(tangent, (expected[-1] * x.cos()).sum())
