"""Folders as another writer of the layout makes them, with no help from save_w8a8."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file

from rabbet.hf import load_w8a8, save_w8a8
from tiny_models import assert_equal, int8_names, logits, make

LAYER = "model.layers.1.mlp.down_proj"
GROUP = "config_groups.group_0"


def group(weights="channel", inputs="token", symmetric=True, targets=("Linear",)):
    int8 = {"num_bits": 8, "type": "int", "group_size": None, "observer": "minmax"}
    return {
        "targets": list(targets),
        "weights": int8 | {"strategy": weights, "symmetric": True, "dynamic": False},
        "input_activations": int8
        | {"strategy": inputs, "symmetric": symmetric, "dynamic": inputs == "token"},
        "output_activations": None,
    }


def scheme(*groups, ignore=("lm_head",)):
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "ignore": list(ignore),
        "config_groups": {f"group_{index}": each for index, each in enumerate(groups)},
    }


def write(folder, config, stored_as, scale_dtype=torch.float32):
    """`stored_as` gives the group of a layer's name, or None to leave it float."""
    model = make("llama")
    tensors = model.state_dict()
    for name in [key.removesuffix(".weight") for key in tensors if "_proj" in key]:
        if (layer_group := stored_as(name)) is None:
            continue
        weight, inputs = tensors[f"{name}.weight"], layer_group["input_activations"]
        by_channel = layer_group["weights"]["strategy"] == "channel"
        peak = weight.abs().amax(1, keepdim=True) if by_channel else weight.abs().max()
        tensors[f"{name}.weight"] = (weight / peak * 127).round().to(torch.int8)
        tensors[f"{name}.weight_scale"] = (peak / 127).to(scale_dtype)
        if not inputs["dynamic"]:
            tensors[f"{name}.input_scale"] = torch.tensor([1 / 64], dtype=scale_dtype)
            if not inputs["symmetric"]:
                tensors[f"{name}.input_zero_point"] = torch.tensor([-28], dtype=torch.int8)
    save_file(tensors, folder / "model.safetensors")
    fields = {"architectures": ["LlamaForCausalLM"], "quantization_config": config}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | fields))
    return tensors


def rounded_input(x, inputs, symmetric):
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    if inputs == "tensor":
        scale, zero = 1 / 64, 0 if symmetric else -28
    elif symmetric:
        scale, zero = torch.maximum(-low, high) / 127, 0
    else:
        scale = (high - low) / 255
        zero = (-128 - low / scale).round()
    return (((x / scale).round() + zero).clamp(-128, 127) - zero).double() * scale


@pytest.mark.parametrize(
    ("weights", "scale_dtype"),
    [("channel", torch.bfloat16), ("channel", torch.float64), ("tensor", torch.float16)],
    ids=str,
)
@pytest.mark.parametrize("inputs", ["token", "tensor"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_accepted_schemes(torch_device, tmp_path, weights, scale_dtype, inputs, symmetric):
    only = group(weights, inputs, symmetric)
    tensors = write(tmp_path, scheme(only), lambda _: only, scale_dtype)
    model = load_w8a8(tmp_path).to(torch_device.device)
    layer, x = model.get_submodule(LAYER), torch.randn(5, 48) + 0.5
    weight = tensors[f"{LAYER}.weight"].double() * tensors[f"{LAYER}.weight_scale"].double()
    expected = rounded_input(x, inputs, symmetric) @ weight.T

    x = x.to(torch_device.device)
    # The sum is exact, and three float32 roundings follow.
    torch.testing.assert_close(layer(x).cpu().double(), expected, rtol=2e-7, atol=1e-12)
    assert layer.weight_scale.dtype == torch.float32
    torch.compiler.reset()
    assert_equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))

    broken = x.clone()
    broken[1, 0], broken[3, 5] = torch.nan, torch.inf
    assert layer(broken).isnan().all(1).tolist() == [False, True, False, True, False]

    save_w8a8(model, tmp_path / "again")
    assert_equal(logits(load_w8a8(tmp_path / "again").to(torch_device.device)), logits(model))

    before = layer(x)
    layer.load_state_dict(layer.state_dict() | {"weight": -layer.weight})
    assert_equal(layer(x), -before)


@pytest.mark.parametrize(
    ("targets", "ignore"),
    [
        (["Linear"], ["lm_head", "re:.*self_attn.*"]),
        (["re:.*mlp"], ["re:mlp"]),
        ([f"model.layers.{i}.mlp.{n}_proj" for i in (0, 1) for n in ("gate", "up", "down")], []),
    ],
)
def test_only_the_mlp_loads_as_int8(tmp_path, targets, ignore):
    only = group(targets=targets)
    write(tmp_path, scheme(only, ignore=ignore), lambda name: only if "mlp" in name else None)
    assert [name.split(".")[3] for name in int8_names(load_w8a8(tmp_path))] == ["mlp"] * 6


def test_the_most_specific_group_wins_and_survives_a_save(tmp_path):
    general, special = group(), group(inputs="tensor", symmetric=False, targets=[LAYER])
    write(tmp_path, scheme(general, special), lambda name: special if name == LAYER else general)
    model = load_w8a8(tmp_path)
    assert [name for name in model.state_dict() if "input_scale" in name] == [
        f"{LAYER}.input_scale"
    ]
    save_w8a8(model, tmp_path)
    assert_equal(logits(load_w8a8(tmp_path)), logits(model))


def test_static_activations_need_their_scales(tmp_path):
    write(tmp_path, scheme(group(inputs="tensor")), lambda _: group())
    with pytest.raises(ValueError, match=r"lack model.layers.0.mlp.down_proj.input_scale"):
        load_w8a8(tmp_path)


def test_a_float_model_is_refused(tmp_path):
    make("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantization_config is missing"):
        load_w8a8(tmp_path)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("quant_method", "gptq"),
        ("format", "pack-quantized"),
        ("quantization_status", "calibration"),
        ("kv_cache_scheme", {"num_bits": 8}),
        ("sparsity_config", {"format": "sparse-24-bitmask"}),
        ("transform_config", {"config_groups": {}}),
        ("ignore", "lm_head"),
        ("ignore", ["re:("]),
        ("config_groups", {}),
        (GROUP, ["Linear"]),
        (f"{GROUP}.targets", None),
        (f"{GROUP}.format", "float-quantized"),
        (f"{GROUP}.weights", None),
        (f"{GROUP}.weights.num_bits", 4),
        (f"{GROUP}.weights.type", "float"),
        (f"{GROUP}.weights.strategy", "group"),
        (f"{GROUP}.weights.group_size", 128),
        (f"{GROUP}.weights.block_structure", [128, 128]),
        (f"{GROUP}.weights.symmetric", False),
        (f"{GROUP}.weights.dynamic", True),
        (f"{GROUP}.input_activations", None),
        (f"{GROUP}.input_activations.num_bits", 16),
        (f"{GROUP}.input_activations.type", "float"),
        (f"{GROUP}.input_activations.strategy", "group"),
        (f"{GROUP}.input_activations.symmetric", "no"),
        (f"{GROUP}.input_activations.dynamic", False),
        (f"{GROUP}.output_activations", {"num_bits": 8}),
    ],
)
def test_refused_schemes_name_the_field(tmp_path, field, value):
    config = parent = scheme(group())
    *path, last = field.split(".")
    for key in path:
        parent = parent[key]
    parent[last] = value
    write(tmp_path, config, lambda _: group())
    with pytest.raises(ValueError, match=f"load_w8a8: quantization_config.{field} is .*expected"):
        load_w8a8(tmp_path)


@pytest.mark.parametrize("step", [1, -1])
def test_overlapping_patterns_are_sorted_as_compressed_tensors_does(tmp_path, step):
    wide, narrow = group(targets=["re:.*proj"]), group(inputs="tensor", targets=["re:.*down_proj"])
    write(tmp_path, scheme(*[wide, narrow][::step]), lambda n: narrow if "down" in n else wide)
    static = [name for name in load_w8a8(tmp_path).state_dict() if "input_scale" in name]
    assert static == [f"model.layers.{i}.mlp.down_proj.input_scale" for i in (0, 1)]


@pytest.mark.parametrize("role", ["weight_zero_point", "input_zero_point"])
def test_a_zero_point_that_the_scheme_lacks_must_be_zero(tmp_path, role):
    only = group(inputs="tensor")
    tensors = write(tmp_path, scheme(only), lambda _: only)
    expected = logits(load_w8a8(tmp_path))
    zero_point = tensors[f"{LAYER}.{role}"] = torch.zeros(1, dtype=torch.int8)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_equal(logits(load_w8a8(tmp_path)), expected)
    zero_point += 3
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"load_w8a8: {LAYER}.{role} is not 0"):
        load_w8a8(tmp_path)


def test_an_asymmetric_layer_follows_its_weight_however_that_changes(tmp_path):
    only = group(inputs="tensor", symmetric=False)
    write(tmp_path, scheme(only), lambda _: only)
    layer, x = load_w8a8(tmp_path).get_submodule(LAYER), torch.randn(5, 48)
    before = layer(x)
    assert_equal(torch.func.functional_call(layer, {"weight": -layer.weight}, x), -before)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_equal(compiled(x), before)
    layer.weight.data.neg_()
    assert_equal(layer(x), -before)
    assert_equal(compiled(x), -before)
    with torch.inference_mode():
        served = copy.deepcopy(layer)
        served.weight.neg_()
        assert_equal(served(x), before)
    for zipped in (True, False):
        torch.save(layer, tmp_path / "layer.pt", _use_new_zipfile_serialization=zipped)
        assert_equal(torch.load(tmp_path / "layer.pt", weights_only=False)(x), -before)
    for name, value in [("input_scale", 0.0), ("input_zero_point", 200)]:
        with pytest.raises(ValueError, match=f"Int8Linear.load_state_dict: {name}"):
            layer.load_state_dict(layer.state_dict() | {name: torch.tensor([value])})
