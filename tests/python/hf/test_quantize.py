import copy
import weakref

import pytest
import torch

from rabbet import quant
from rabbet.hf import load_w8a8, quantize_model, save_w8a8
from tiny_models import (
    ERRORS,
    IDS,
    SCHEMES,
    VOCABULARY,
    assert_equal,
    int8_names,
    logits,
    make,
    quantized_names,
    relative_error,
)

FAMILIES = ["gpt2", "llama"]
EVERY_LAYER = ("lm_head", "c_attn", "c_fc", "c_proj")
EVERY_LAYER += tuple(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))


def first_norm_and_readers(model):
    """The readers' weights come as [out_features, in_features] views."""
    if model.config.model_type == "gpt2":
        block = model.transformer.h[0]
        return block.ln_1, [block.attn.c_attn.weight.data.T]
    block = model.model.layers[0]
    attention = block.self_attn
    readers = (attention.q_proj, attention.k_proj, attention.v_proj)
    return block.input_layernorm, [reader.weight.data for reader in readers]


def test_gpt2_gets_eight_layers_and_keeps_its_tied_head(torch_device):
    model = make("gpt2", torch_device.device)
    assert quantize_model(model, skip=()) is model
    assert len(int8_names(model)) == 8
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.dtype == torch.float32
    assert model.transformer.h[0].mlp.c_fc.weight.shape == (128, 32)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_logits_stay_close(torch_device, family, dtype):
    model = make(family, torch_device.device).to(getattr(torch, dtype))
    before = logits(model)
    quantize_model(model, (batch for batch in [IDS, IDS[0].tolist(), IDS.int().numpy()]))
    assert logits(model).dtype == before.dtype
    # Each rounding to int8 costs about 0.5%, and bfloat16 about as much.
    assert 0 < relative_error(logits(model), before) < 0.03


@pytest.mark.parametrize(
    ("skip", "count"),
    [((), 15), (["down_proj"], 13), ("lm_head", 14), (["1.mlp.up_proj"], 14), (["proj"], 15)],
)
def test_skip_matches_whole_parts_at_the_end_of_a_name(skip, count):
    assert len(int8_names(quantize_model(make("llama"), skip=skip))) == count


def test_layers_that_do_more_than_a_product_stay_float():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    parts = [Doubling(4, 4), torch.nn.MultiheadAttention(4, 1), torch.nn.Linear(4, 4)]
    with pytest.warns(UserWarning, match=r"only 17% .* largest that stays float is 1\.in_proj"):
        assert int8_names(quantize_model(torch.nn.ModuleList(parts))) == ["2"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("alpha", [0, 0.3, 1])
def test_smoothing_follows_the_formula_and_keeps_the_function(torch_device, family, alpha):
    model = make(family, torch_device.device)
    norm, readers = first_norm_and_readers(model)
    seen = []
    with norm.register_forward_hook(lambda _module, _inputs, output: seen.append(output)):
        before = logits(model)
    factors = seen[0].abs().amax((0, 1)) ** alpha / torch.cat(readers).abs().amax(0) ** (1 - alpha)
    expected_gain = norm.weight / factors

    quantize_model(model.train(), IDS, alpha=alpha, skip=EVERY_LAYER)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(norm.weight, expected_gain)
    assert relative_error(logits(model.eval()), before) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_smoothing_dead_channels(torch_device, family):
    model = make(family, torch_device.device)
    norm, readers = first_norm_and_readers(model)
    for parameter in norm.parameters():
        parameter.data[[3, 7]] = 0
    for weight in readers:
        weight[:, [5, 7]] = 0
    before = logits(model)
    quantize_model(model, [IDS], skip=EVERY_LAYER)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert relative_error(logits(model), before) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_smoothing_tames_an_outlier_channel(torch_device, family):
    model = make(family, torch_device.device)
    norm, readers = first_norm_and_readers(model)
    norm.weight.data[3] *= 300
    for weight in readers:
        weight[:, 3] /= 300
    before = logits(model)
    plain = quantize_model(copy.deepcopy(model), skip=("lm_head", "k_proj"))
    smoothed = quantize_model(model, [IDS], skip=("lm_head", "k_proj"))
    assert relative_error(logits(smoothed), before) < relative_error(logits(plain), before) / 3


@pytest.mark.parametrize("family", ["gemma", "cohere"])
def test_blocks_that_only_look_like_llama_are_not_smoothed(family):
    with pytest.warns(UserWarning, match="without SmoothQuant"):
        model = quantize_model(make(family), [IDS])
    assert_equal(model.state_dict(), quantize_model(make(family)).state_dict())


def test_tied_and_int8_readers_are_not_smoothed():
    model = make("llama")
    first, second = model.model.layers
    second.mlp.up_proj.weight = first.mlp.up_proj.weight
    quantize_model(first.self_attn)
    before = logits(model)
    quantize_model(model, [IDS], skip=EVERY_LAYER)
    assert relative_error(logits(model), before) < 1e-5


def interrupted():
    yield IDS
    raise KeyboardInterrupt("stop")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "gpt2"}, TypeError, "model is a str"),
        ({"model": torch.nn.Linear(2, 2)}, TypeError, "from_float"),
        ({"model": torch.nn.LayerNorm(2, device="meta")}, ValueError, "weight on the meta device"),
        ({"alpha": 1.5}, ValueError, "alpha is 1.5"),
        ({"alpha": float("nan")}, ValueError, "alpha is nan"),
        ({"alpha": "half"}, TypeError, "alpha is 'half'"),
        ({"scheme": "int4"}, ValueError, "scheme is 'int4'"),
        ({"head": "yes"}, TypeError, "head is 'yes'"),
        ({"model": torch.nn.LayerNorm(2), "head": True}, ValueError, "gives no linear layer"),
        ({"skip": None}, TypeError, "skip is None"),
        ({"calibration": "text"}, TypeError, "calibration is a str"),
        ({"calibration": []}, ValueError, "calibration has no tokens"),
        ({"calibration": [IDS, "text"]}, TypeError, "batch 1 of calibration is a str"),
        ({"calibration": [{"input_ids": IDS}]}, TypeError, "is a dict"),
        ({"calibration": [IDS.float()]}, TypeError, "has dtype torch.float32"),
        ({"calibration": [IDS[None]]}, ValueError, r"has shape \(1, 3, 12\)"),
        ({"calibration": [IDS, [VOCABULARY]]}, ValueError, "expected 0 to 95"),
        ({"calibration": [[1] * 33]}, ValueError, "33 tokens a row; expected at most 32"),
        ({"calibration": interrupted}, KeyboardInterrupt, "stop"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(arguments, error, message):
    model = make("gpt2").train()
    if arguments.get("calibration") is interrupted:
        arguments = {"calibration": interrupted()}
    with pytest.raises(error, match=message):
        quantize_model(**{"model": model, **arguments})
    assert_equal(model.state_dict(), make("gpt2").state_dict())
    assert all(module.training for module in model.modules())
    assert not model.transformer.h[0].ln_1._forward_hooks


@pytest.mark.parametrize(
    ("block", "message"), [(0, "at transformer.h.1.ln_1"), (1, "in transformer.h.1.mlp.c_proj")]
)
def test_nan_is_reported_before_anything_changes(block, message):
    model = make("gpt2")
    model.transformer.h[block].mlp.c_proj.weight.data[0, 0] = torch.nan
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=f"NaN or infinity {message}"):
        quantize_model(model, [IDS])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3_text"])
def test_other_families_are_smoothed(family):
    model = make(family)
    before, state = logits(model), copy.deepcopy(model.state_dict())
    quantize_model(model, [IDS], skip=(*EVERY_LAYER, "qkv_proj", "gate_up_proj"))
    changed = [name for name, new in model.state_dict().items() if not new.equal(state[name])]
    assert sum("layernorm" in name for name in changed) == 4
    assert relative_error(logits(model), before) < 1e-5


def test_smoothing_makes_up_for_the_rounding_of_a_gain_stored_less_one():
    model = make("gemma2", dtype=torch.bfloat16)
    norm, (reader, *_) = first_norm_and_readers(model)
    norm.weight.data[3] = 400
    before = (1 + norm.weight.float()) * reader
    quantize_model(model, [IDS], alpha=0.9, skip=EVERY_LAYER)
    # One rounding to bfloat16, of the reader's weight.
    torch.testing.assert_close((1 + norm.weight.float()) * reader, before, rtol=2**-8, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_tied_head_gets_weights_of_its_own(torch_device, tmp_path, family, scheme):
    model = make(family, torch_device.device, tie_word_embeddings=True)
    before, embedding, config = logits(model), model.lm_head.weight.detach().clone(), model.config
    quantize_model(model, [IDS], scheme=scheme, head=True)
    model.tie_weights()
    assert "lm_head" in quantized_names(model)
    assert 0 < relative_error(logits(model), before) < ERRORS[scheme]
    assert (model.config.tie_word_embeddings, config.tie_word_embeddings) == (False, True)
    save_w8a8(model, tmp_path)
    loaded = load_w8a8(tmp_path).to(torch_device.device)
    assert_equal(logits(loaded), logits(model))
    assert_equal(loaded.get_input_embeddings().weight, embedding)


@pytest.mark.parametrize("calibration", [None, [IDS]], ids=["plain", "smoothed"])
def test_float_weights_are_dropped_as_they_are_replaced(monkeypatch, calibration):
    model, quantize, alive = make("llama"), quant.quantize, []
    weights = [weakref.ref(p) for name, p in model.named_parameters() if "_proj" in name]

    def counting(*args, **kwargs):
        alive.append(sum(weight() is not None for weight in weights))
        return quantize(*args, **kwargs)

    monkeypatch.setattr(quant, "quantize", counting)
    quantize_model(model, calibration)
    # The layers that read one norm, three at most, are replaced together.
    assert max(done + count for done, count in enumerate(alive)) <= len(weights) + 2
    assert len(alive) == len(weights)
