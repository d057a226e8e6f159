"""Mixtures of experts in 8 bits."""

import copy
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rabbet.hf import load_w8a8, quantize_model, save_w8a8
from rabbet.nn import Float8Linear, Int8Linear
from tiny_models import (
    ERRORS,
    IDS,
    SCHEMES,
    assert_equal,
    deepseek,
    logits,
    make,
    mixture,
    quantized_names,
    relative_error,
)

pytestmark = pytest.mark.filterwarnings("error:rabbet")

EXPERTS = "model.layers.1.mlp.experts"


def routed(device, hidden=32, experts=(0, 1, 3)):
    """Seven tokens, each with two of these experts and a weight for each."""
    generator = torch.Generator().manual_seed(0)
    index = torch.tensor(experts)[torch.rand(7, len(experts), generator=generator).argsort()[:, :2]]
    x, weights = torch.randn(7, hidden, generator=generator), torch.rand(7, 2, generator=generator)
    return x.to(device), index.to(device), weights.to(device)


def as_layer(weight, scheme):
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight = torch.nn.Parameter(weight)
    if scheme == "int8":
        return Int8Linear.from_float(linear)
    return Float8Linear.from_float(linear, block=scheme == "float8_block")


def by_a_loop(original, scheme, x, index, weights):
    out = torch.zeros_like(x)
    for expert in index.unique().tolist():
        tokens, slots = torch.where(index == expert)
        halves = [as_layer(w, scheme)(x[tokens]) for w in original.gate_up_proj[expert].chunk(2)]
        rows = as_layer(original.down_proj[expert], scheme)(
            original._apply_gate(torch.cat(halves, -1))
        )
        out = out.index_add(0, tokens, rows * weights[tokens, slots, None])
    return out


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_mixture_quantises_and_reloads(torch_device, tmp_path, family, scheme):
    model = mixture(family, torch_device.device)
    before = logits(model)
    quantize_model(model, scheme=scheme)
    assert EXPERTS in quantized_names(model)
    assert {t.element_size() for t in model.state_dict().values() if t.shape[1:] == (96, 32)} == {1}
    assert not [name for name, parameter in model.named_parameters() if parameter.ndim == 3]
    assert model.model.layers[1].mlp.gate.weight.dtype == torch.float32
    # A token whose experts were nearly tied may go to another, so most tokens are held to the bar.
    errors = (logits(model) - before).norm(dim=-1) / before.norm(dim=-1)
    assert 0 < errors.quantile(0.75) < ERRORS[scheme]

    save_w8a8(model, tmp_path)
    stored = "block_sparse_moe.experts.3.w1" if family == "mixtral" else "mlp.experts.3.gate_proj"
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors[f"model.layers.1.{stored}.weight"].shape == (48, 32)
    loaded = load_w8a8(tmp_path).to(torch_device.device)
    assert_equal(loaded.state_dict(), model.state_dict())
    assert_equal(logits(loaded), logits(model))
    save_w8a8(loaded, tmp_path / "again")
    assert_equal(load_file(tmp_path / "again" / "model.safetensors"), tensors)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("intermediate", [128, 160])
def test_experts_agree_with_a_loop_when_some_have_no_token(torch_device, scheme, intermediate):
    model = mixture(
        "qwen3_moe", torch_device.device, hidden_size=192, moe_intermediate_size=intermediate
    )
    original, inputs = model.get_submodule(EXPERTS), routed(torch_device.device, 192)
    experts = quantize_model(model, scheme=scheme).get_submodule(EXPERTS)
    experts.gate_up_proj_scale[2] = torch.nan
    # The two may round a few of the gate's values to different sides.
    assert relative_error(experts(*inputs), by_a_loop(original, scheme, *inputs)) < 5e-3
    assert_equal(experts(*inputs), experts(*inputs))
    assert experts(*(each[:0] for each in inputs)).shape == (0, 192)

    x, index, weights = (t.requires_grad_(t.is_floating_point()) for t in inputs)
    actual, expected = (
        torch.autograd.grad(out.sin().sum(), (x, weights))
        for out in (experts(x, index, weights), by_a_loop(original, scheme, x, index, weights))
    )
    assert max(map(relative_error, actual, expected)) < 5e-3


def test_forward_mode_is_right_and_scales_object():
    experts = quantize_model(mixture("qwen3_moe")).get_submodule(EXPERTS)
    x, index, weights = routed("cpu")
    tangent, cotangent = torch.randn(2, *x.shape)
    _, pushed = torch.func.jvp(lambda x: experts(x, index, weights), (x,), (tangent,))
    (pulled,) = torch.func.vjp(lambda x: experts(x, index, weights), x)[1](cotangent)
    torch.testing.assert_close((pushed * cotangent).sum(), (pulled * tangent).sum())
    experts.down_proj_scale.requires_grad_()
    with pytest.warns(UserWarning, match="scale of rabbet.hf's experts has no gradient"):
        experts(x, index, weights)


@pytest.mark.parametrize("scheme", ["int8", "float8_block"])
def test_experts_that_are_stored_in_one_tensor(tmp_path, scheme):
    text = mixture("qwen3_moe").config.to_dict()
    del text["model_type"]
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    vision |= {"num_heads": 2, "patch_size": 2, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = quantize_model(transformers.Qwen3VLMoeModel(config), scheme=scheme)
    assert "language_model.layers.0.mlp.experts" in quantized_names(model)
    save_w8a8(model, tmp_path)
    assert_equal(load_w8a8(tmp_path).state_dict(), model.state_dict())


def test_deepseek_v4_keeps_its_clamps():
    model = deepseek(swiglu_limit=0.1).eval()
    original, inputs = model.get_submodule(EXPERTS), routed("cpu")
    experts = quantize_model(model).get_submodule(EXPERTS)
    with torch.no_grad():
        assert relative_error(experts(*inputs), original(*inputs)) < ERRORS["int8"]
        assert_equal(pickle.loads(pickle.dumps(experts))(*inputs), experts(*inputs))


def test_a_captured_call_follows_a_new_routing(gpu):
    experts = quantize_model(mixture("qwen3_moe", "cuda")).get_submodule(EXPERTS)
    x, index, weights = routed("cuda")
    experts(x, index, weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = experts(x, index, weights)
    index.copy_(routed("cuda", experts=(2, 1))[1])
    graph.replay()
    assert_equal(out, experts(x, index, weights))


def test_experts_keep_hooks_and_dtypes_and_check_their_state():
    model, seen = mixture("qwen3_moe"), []
    handle = model.get_submodule(EXPERTS).register_forward_hook(lambda *_: seen.append(1))
    experts = quantize_model(model, scheme="float8").get_submodule(EXPERTS)
    state = copy.deepcopy(experts.state_dict())
    assert logits(model.half()).dtype == torch.float16
    handle.remove()
    assert logits(model.double()).dtype == torch.float64
    assert seen == [1]
    assert_equal(experts.state_dict(), state)
    with pytest.raises(TypeError, match=r"down_proj has dtype torch\.float32"):
        experts.load_state_dict(state | {"down_proj": state["down_proj"].float()})
    state["down_proj_scale"][1, 5] = 0
    with pytest.raises(ValueError, match=r"down_proj_scale is 0\.0 in row 5"):
        experts.load_state_dict(state)


def test_skipped_experts_stay_float_and_others_are_reported():
    assert EXPERTS not in quantized_names(quantize_model(mixture("qwen3_moe"), skip=["experts"]))
    model = make("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    with pytest.warns(
        UserWarning, match=r"only 14% .* largest .*layers.0.mlp.experts.gate_up_proj"
    ):
        quantize_model(model)


def test_a_router_that_is_a_linear_layer_stays_float():
    model = mixture("qwen3_moe")
    model.model.layers[0].mlp.gate = torch.nn.Linear(32, 4)
    assert type(quantize_model(model).model.layers[0].mlp.gate) is torch.nn.Linear


def test_nan_in_an_expert_leaves_the_model_as_it_was():
    model = mixture("qwen3_moe")
    model.get_submodule(EXPERTS).down_proj.data[3, 0, 0] = torch.inf
    with pytest.raises(ValueError, match=f"NaN or infinity in {EXPERTS}.down_proj"):
        quantize_model(model)
    assert quantized_names(model) == []


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("2.up_proj.weight", None),
        ("2.up_proj.weight_scale", None),
        ("2.up_proj.weight", torch.ones(48, 32)),
        ("2.down_proj.weight", torch.ones(32, 47, dtype=torch.int8)),
        ("2.down_proj.weight_scale", torch.ones(31, 1)),
    ],
)
def test_a_missing_or_wrong_expert_is_named(tmp_path, name, tensor):
    save_w8a8(quantize_model(mixture("qwen3_moe")), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {f"{EXPERTS}.{name}": tensor}
    kept = {key: value.clone() for key, value in tensors.items() if value is not None}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"load_w8a8: .*{EXPERTS}.{name}"):
        load_w8a8(tmp_path)


def test_the_gradient_passes_through_a_mixture(torch_device):
    def gradient(model):
        ids = IDS.to(torch_device.device)
        embeds = model.get_input_embeddings()(ids).detach().requires_grad_()
        return torch.autograd.grad(model(inputs_embeds=embeds, labels=ids).loss, embeds)[0]

    model = mixture("qwen3_moe", torch_device.device)
    expected = gradient(model)
    assert relative_error(gradient(quantize_model(model)), expected) < 0.3
