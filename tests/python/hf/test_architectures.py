"""Models that transformers stores, or runs, otherwise than it does Llama and GPT-2."""

import json
import warnings

import pytest
import transformers

from rabbet.hf import load_w8a8, quantize_model, save_w8a8
from tiny_models import IDS, assert_equal, int8_names, logits, make, relative_error

EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
OPTIONS = {
    "qwen3_moe": EXPERTS,
    "mixtral": EXPERTS,
    "sarvam_moe": {"first_k_dense_replace": 2},
    "hrm_text": {"num_key_value_heads": 2},
}


def build(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    return make(family, **OPTIONS.get(family, {}))


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_moe",  # Experts are one tensor in memory, and a layer each in the file.
        "mixtral",  # The same, under other names.
        "hrm_text",  # Layers are joined in the file, in equal parts.
        "sarvam_moe",  # The same, in unequal parts.
        "falcon",  # Its layers are of its own class.
    ],
)
def test_a_model_quantises_and_reloads(tmp_path, family):
    model = build(family)
    before = logits(model)
    quantize_model(model)
    assert 0 < relative_error(logits(model), before) < 0.03
    save_w8a8(model, tmp_path)
    loaded = load_w8a8(tmp_path)
    assert int8_names(loaded) == int8_names(model)
    assert_equal(logits(loaded), logits(model))
    with pytest.raises(AttributeError, match="Parameter"):
        loaded.get_parameter(f"{int8_names(loaded)[0]}.weight")


@pytest.mark.parametrize(
    ("family", "block", "parts"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", "block_sparse_moe", ("w1", "w2", "w3")),
    ],
)
def test_float_experts_and_routers_are_ignored_by_their_stored_names(
    tmp_path, family, block, parts
):
    model = quantize_model(build(family), skip=("lm_head", "experts"))
    save_w8a8(model, tmp_path, max_shard_size=20000)
    ignore = json.loads((tmp_path / "config.json").read_bytes())["quantization_config"]["ignore"]
    names = ["gate", *(f"experts.{expert}.{part}" for expert in (0, 1) for part in parts)]
    expected = [f"model.layers.{layer}.{block}.{name}" for layer in (0, 1) for name in names]
    assert sorted(ignore) == sorted(["lm_head", *expected])


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_save_pretrained_warns_of_what_transformers_misreads(tmp_path, family):
    model = quantize_model(build(family))
    with pytest.warns(UserWarning, match=r"misread this folder.*load_w8a8"):
        model.save_pretrained(tmp_path)
    assert_equal(logits(load_w8a8(tmp_path)), logits(model))


def test_layers_that_are_stored_together_are_not_saved_half_quantised(tmp_path):
    model = quantize_model(build("hrm_text"), skip=("lm_head", "up_proj"))
    with pytest.raises(ValueError, match=r"joins in one tensor, among .*gate_up_proj"):
        save_w8a8(model, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_model_that_reads_weights_itself_gets_the_skip_that_it_needs():
    model = build("mamba")
    before = logits(model)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning, match=r"skip=\('lm_head', 'dt_proj', .*\)") as caught:
            quantize_model(model)
        assert int8_names(model) == []
        named = str(caught.value).partition("skip=")[2].split("'")[1::2]
        quantize_model(model, skip=named)
    assert 0 < relative_error(logits(model), before) < 0.03


def test_a_model_that_expects_int8_weights_gets_no_warning():
    sizes = {
        "vocab_size": 96,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 1,
        "num_heads": 2,
    }
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    with warnings.catch_warnings(action="error"):
        quantize_model(model)
    assert "encoder.block.0.layer.1.DenseReluDense.wo" in int8_names(model)
    assert model(IDS, decoder_input_ids=IDS).logits.isfinite().all()


@pytest.mark.parametrize("spelling", ["stored", "patterns", "in memory"])
def test_a_config_may_name_layers_as_they_are_stored(tmp_path, spelling):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(**sizes, num_attention_heads=2, image_size=32)
    config = transformers.LlavaConfig(vision_config=vision, text_config=make("llama").config)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    quantize_model(model.model.language_model)
    save_w8a8(model, tmp_path)

    fields = json.loads((tmp_path / "config.json").read_bytes())
    both = fields["quantization_config"]["ignore"]
    in_memory = [name for name in both if name in dict(model.named_modules())]
    fields["quantization_config"]["ignore"] = {
        "stored": sorted(set(both) - set(in_memory)),
        "patterns": ["re:vision_tower", "re:multi_modal_projector", "re:.*lm_head"],
        "in memory": in_memory,
    }[spelling]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    loaded = load_w8a8(tmp_path)
    assert int8_names(loaded) == int8_names(model)
    assert_equal(loaded.state_dict(), model.state_dict())
