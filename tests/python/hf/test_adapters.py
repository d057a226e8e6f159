"""peft's adapters on int8 layers, added before or after quantising."""

import copy

import peft
import pytest
import torch

from rabbet.hf import load_w8a8, quantize_model, save_w8a8
from rabbet.nn import Float8Linear, Int8Linear
from tiny_models import ERRORS, IDS, assert_equal, int8_names, logits, make, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type", "error:rabbet")


def with_lora(model, **options):
    config = peft.LoraConfig(**{"r": 4, "target_modules": ".*_proj"} | options)
    config._register_custom_module(
        dict.fromkeys([Int8Linear, Float8Linear], peft.tuners.lora.Linear)
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize(
    ("scheme", "checkpointing"), [("int8", False), ("int8", True), ("float8_block", False)]
)
def test_lora_trains_on_an_8_bit_base(torch_device, scheme, checkpointing):
    base = quantize_model(make("llama", torch_device.device), scheme=scheme)
    if checkpointing:
        base.gradient_checkpointing_enable()
    model, ids = with_lora(base).train(), IDS.to(torch_device.device)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(30):
        optimizer.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    moved = [bool(p.grad.any()) for name, p in model.named_parameters() if "lora_B" in name]
    assert moved == [True] * 14
    assert losses[-1] < losses[0] - 0.3


def test_an_adapter_is_not_rounded_to_float8():
    bases = make("llama"), quantize_model(make("llama"), scheme="float8")
    assert_equal(*(peft.get_peft_model_state_dict(with_lora(base)) for base in bases))


def test_prompt_tuning_leaves_the_prompts_encoder_float():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = quantize_model(peft.get_peft_model(make("llama"), config))
    assert len(int8_names(model)) == 14
    model(IDS, labels=IDS).loss.backward()
    assert all(parameter.grad.any() for parameter in model.prompt_encoder.parameters())


@pytest.mark.parametrize("calibration", [None, [IDS]], ids=["plain", "smoothed"])
def test_quantising_keeps_an_unmerged_lora(calibration):
    targets = ["q_proj", "down_proj", "lm_head"]
    model = with_lora(make("llama"), target_modules=targets, init_lora_weights=False)
    before, trained = logits(model), [p for p in model.parameters() if p.requires_grad]
    quantize_model(model, calibration)
    assert len(int8_names(model)) == 14
    assert 0 < relative_error(logits(model), before) < 0.03
    model(IDS, labels=IDS).loss.backward()
    assert all(parameter.grad.any() for parameter in trained)


@pytest.mark.parametrize("scheme", ["int8", "float8"])
def test_dora_sees_the_dequantised_weight(scheme):
    options = {"use_dora": True, "init_lora_weights": False}
    model = with_lora(make("llama"), **options)
    on_8_bits = with_lora(quantize_model(make("llama"), scheme=scheme), **options)
    assert relative_error(logits(on_8_bits), logits(model)) < ERRORS[scheme]


def test_other_adapters_keep_their_float_layers():
    model = peft.get_peft_model(make("llama"), peft.OFTConfig(target_modules=["q_proj"], r=0))
    before = logits(model)
    with pytest.warns(UserWarning, match="quantize_model leaves .*q_proj.base_layer unchanged"):
        quantize_model(model)
    assert len(int8_names(model)) == 12
    assert relative_error(logits(model), before) < 0.03


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_into_8_bits_is_refused(safe_merge):
    first = with_lora(quantize_model(make("llama"), scheme="float8"), init_lora_weights=False)
    second = quantize_model(with_lora(make("llama"), init_lora_weights=False))
    for model in (first, copy.deepcopy(second)):
        before = logits(model)
        with pytest.raises(TypeError, match=r"8Linear: an adapter cannot be merged"):
            model.merge_and_unload(safe_merge=safe_merge)
        assert_equal(logits(model), before)


def test_a_merged_adapter_stays_merged():
    model = with_lora(make("llama"), init_lora_weights=False)
    expected = logits(quantize_model(copy.deepcopy(model).merge_and_unload()))
    model.merge_adapter()
    assert_equal(logits(quantize_model(model)), expected)
    with pytest.raises(TypeError, match="cannot be taken out of"):
        model.unmerge_adapter()


def test_the_adapter_and_the_base_are_saved_separately(tmp_path):
    model = with_lora(quantize_model(make("llama")), init_lora_weights=False)
    before = logits(model)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="save_w8a8: model has an adapter on"):
        save_w8a8(model.get_base_model(), tmp_path / "base")
    save_w8a8(model.unload(), tmp_path / "base")
    again = with_lora(load_w8a8(tmp_path / "base"))
    again.load_adapter(tmp_path / "adapter", "default", torch_device="cpu")
    assert_equal(logits(again), before)
