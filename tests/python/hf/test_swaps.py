"""What was attached to a module is still there after rabbet has replaced it, or rabbet objects."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from accelerate import cpu_offload, hooks
from torch import nn
from torch.nn.utils import parametrizations, prune

from rabbet import mhc
from rabbet.hf import load_w8a8, patch_mhc, quantize_model, save_w8a8, unpatch_mhc
from rabbet.nn import BinaryLinear, FrozenBinaryLinear, HyperConnection, Int8Linear, freeze_binary
from tiny_models import IDS, assert_equal, deepseek, glm, int8_names, logits, make, relative_error

pytestmark = pytest.mark.filterwarnings("error:rabbet")

SWAPS = pytest.mark.parametrize(
    ("kind", "swap", "result"),
    [(nn.Linear, quantize_model, Int8Linear), (BinaryLinear, freeze_binary, FrozenBinaryLinear)],
    ids=["quantize", "freeze"],
)


def test_every_kind_of_hook_is_kept_and_its_handle_removes_it():
    model, seen = nn.Sequential(nn.Linear(4, 4)), []
    kinds = ["forward_pre", "forward", "full_backward_pre", "full_backward"]
    kinds += ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"]
    handles = [
        getattr(model[0], f"register_{kind}_hook")(
            lambda module, *_, kind=kind: seen.append((kind, type(module))),
            **{"with_kwargs": True} if kind == "forward" else {},
        )
        for kind in kinds
    ]
    quantize_model(model)
    gc.collect()
    for expected in (kinds, []):
        model(torch.ones(4, requires_grad=True)).sum().backward()
        model.load_state_dict(model.state_dict())
        assert seen == [(kind, Int8Linear) for kind in expected]
        seen.clear()
        for handle in handles:
            handle.remove()


def test_the_float_layer_stays_usable_and_is_not_kept_alive():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(4)
    layer = model[0]
    layer.register_forward_hook(lambda _module, _inputs, y: -y)
    before, weight = layer(x).detach(), weakref.ref(layer.weight)
    quantize_model(model)
    assert_equal(layer(x), before)
    del layer
    assert weight() is None


@SWAPS
def test_attributes_and_extra_members_are_kept(kind, swap, result):
    model = nn.Sequential(kind(4, 4))
    model[0].note = "kept"
    model[0].register_buffer("steering", torch.ones(4), persistent=False)
    model[0].gain = nn.Parameter(torch.ones(1))
    (layer,) = swap(model)
    assert (type(layer), layer.note, layer.steering.sum()) == (result, "kept", 4)
    assert {"gain", "steering"} & layer.state_dict().keys() == {"gain"}


@SWAPS
def test_accelerates_hook_runs_the_new_layer(kind, swap, result):
    class Negate(hooks.ModelHook):
        def post_forward(self, module, output):
            return -output

    model, x = nn.Sequential(kind(4, 4)), torch.randn(3, 4)
    expected = swap(copy.deepcopy(model))(x)
    hooks.add_hook_to_module(model[0], Negate())
    hooked = swap(copy.deepcopy(model))
    assert type(hooked[0]) is result
    assert_equal(hooked(x), -expected)
    for unhooked in (hooked, model):
        hooks.remove_hook_from_module(unhooked[0])
        assert_equal(swap(unhooked)(x), expected)


@SWAPS
def test_a_layer_with_its_own_forward_stays(kind, swap, result):
    model, x = nn.Sequential(kind(4, 4), kind(4, 4)), torch.randn(3, 4)
    forward = model[0].forward
    model[0].forward = lambda x: -forward(x)
    with pytest.warns(UserWarning, match=f"{swap.__name__} leaves 0 unchanged") as caught:
        model = swap(model)
    assert caught[0].filename == __file__
    assert [type(layer) for layer in model] == [kind, result]
    assert_equal(model[0](x), -forward(x))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
    ],
    ids=["prune", "spectral_norm", "parametrization"],
)
@torch.no_grad()
def test_a_computed_weight_is_quantised_as_it_would_run(wrap):
    torch.manual_seed(0)
    model, other = (nn.Sequential(wrap(nn.Linear(16, 8))).eval() for _ in range(2))
    model.load_state_dict(other.state_dict())
    x = torch.randn(5, 16)
    assert relative_error(quantize_model(model)(x), other(x)) < 0.02
    assert list(model.state_dict()) == ["0.weight", "0.weight_scale", "0.bias"]


class Reader(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.read, self.called = kind(4, 4), kind(4, 4)
        self.stack = nn.ModuleList([kind(4, 4)])

    def forward(self, x):
        return self.called(x) * self.gain() + sum(layer.weight.sum() for layer in self.stack)

    def gain(self):
        return self.read.weight.abs().mean()

    def clamp(self):
        self.called.weight.data.clamp_(-1, 1)


def test_a_parent_that_reads_a_weight_is_noticed():
    with pytest.warns(UserWarning, match=r"skip=\('lm_head', 'read', 'stack.0'\)"):
        quantize_model(Reader(nn.Linear))
    with pytest.warns(UserWarning, match=r"skip=\('lm_head', 'linear1', 'linear2'\)"):
        quantize_model(nn.TransformerEncoderLayer(4, 2, 16))
    model, x = Reader(BinaryLinear), torch.randn(3, 4)
    with pytest.warns(UserWarning, match="freeze_binary leaves read, stack.0 unchanged"):
        frozen = freeze_binary(model)
    assert type(frozen.called) is FrozenBinaryLinear
    assert_equal(frozen(x), model(x))


def test_smoothing_avoids_hooks_that_change_values_and_ignores_those_that_look():
    watched, steered = make("llama"), make("llama")
    watched.model.layers[0].input_layernorm.register_forward_hook(lambda *_: None)
    assert_equal(*(logits(quantize_model(model, [IDS])) for model in (watched, make("llama"))))

    steered.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, args: args[0] + 1)
    before = logits(steered)
    with pytest.warns(UserWarning, match="leaves model.layers.0.post_attention_layernorm unch"):
        quantize_model(steered, [IDS])
    assert relative_error(logits(steered), before) < 0.03


def test_offloaded_layers(tmp_path):
    model = quantize_model(make("llama"))
    save_w8a8(model, tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": "disk"}
    loaded = load_w8a8(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert int8_names(loaded) == int8_names(model)
    assert_equal(logits(loaded), logits(model))

    with pytest.raises(ValueError, match=r"quantize_model: .* nothing offloaded"):
        quantize_model(cpu_offload(make("llama"), "cpu"))
    network, x = nn.Sequential(BinaryLinear(4, 4)), torch.randn(3, 4)
    expected = network(x)
    with pytest.warns(UserWarning, match="freeze_binary leaves 0 unchanged"):
        assert_equal(freeze_binary(cpu_offload(network, "cpu"))(x), expected)


def test_a_network_frozen_on_meta_loads_a_state_dict():
    def frozen():
        layers = BinaryLinear(12, 9), nn.BatchNorm1d(9), BinaryLinear(9, 3)
        return freeze_binary(nn.Sequential(*layers))

    with torch.device("meta"):
        empty = frozen()
    real, x = frozen(), torch.randn(5, 12)
    empty.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert_equal(empty(x), real(x))


@torch.no_grad()
def run_and_count_fused(model):
    """The logits, and how often `pre` or `head`, and `post`, were called."""
    with pytest.MonkeyPatch.context() as patch:
        calls = []
        for name in ("pre", "head", "post"):
            real = getattr(mhc, name)
            patch.setattr(mhc, name, lambda *a, f=real, **k: calls.append(f) or f(*a, **k))
        return model(torch.arange(9)[None]).logits, len(calls)


def test_patching_an_offloaded_model_takes_effect_and_is_undone(tmp_path):
    deepseek().save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    places |= dict.fromkeys(["model.layers", "model.hc_head", "lm_head"], "disk")
    model = transformers.DeepseekV4ForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    expected, _ = run_and_count_fused(model)
    assert patch_mhc(model) == 5
    torch.testing.assert_close(run_and_count_fused(model), (expected, 9), rtol=1e-4, atol=1e-4)
    assert unpatch_mhc(model) == 5
    assert_equal(run_and_count_fused(model), (expected, 0))


@pytest.mark.parametrize("build", [deepseek, glm])
def test_a_model_patched_on_meta_is_initialised_as_an_unpatched_one(build):
    with torch.device("meta"):
        plain, patched = build(), build()
    patch_mhc(patched)
    models = [plain, pickle.loads(pickle.dumps(patched)), copy.deepcopy(patched), patched]
    for model in models:
        for tensor in model.to_empty(device="cpu").state_dict().values():
            tensor.fill_(7)
        torch.manual_seed(0)
        model.init_weights()
        assert_equal(model.state_dict(), plain.state_dict())
    assert sum(isinstance(module, HyperConnection) for module in patched.modules()) == 4


def test_patching_a_part_on_meta_warns():
    with torch.device("meta"), pytest.warns(UserWarning, match="patch_mhc: model is only a part"):
        patch_mhc(deepseek().model.layers[0])


def test_a_patched_and_quantised_model_is_freed_without_the_collector():
    model = deepseek()
    patch_mhc(model)
    quantize_model(model)
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_what_patching_would_lose_is_left_and_named():
    def give_own_forward(module):
        forward = module.forward
        module.forward = lambda *args, **kwargs: forward(*args, **kwargs)

    model = deepseek().eval()
    first, second = model.model.layers
    expected, _ = run_and_count_fused(model)
    give_own_forward(first.attn_hc)
    first.ffn_hc.input_norm.register_forward_hook(lambda *_: None)
    second.__class__ = type("Sharded", (type(second),), {})
    with pytest.warns(UserWarning, match=r"leaves \S*attn_hc, \S*ffn_hc, model.layers.1 unchanged"):
        assert patch_mhc(model) == 3
    give_own_forward(second.attn_hc)
    with pytest.warns(UserWarning, match="unpatch_mhc leaves model.layers.1.attn_hc unchanged"):
        assert unpatch_mhc(model) == 2
    torch.testing.assert_close(run_and_count_fused(model), (expected, 1), rtol=1e-4, atol=1e-4)
