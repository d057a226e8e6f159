"""Float8 folders in both layouts, as other writers make them and as other readers find them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from rabbet.hf import load_w8a8, quantize_model, save_w8a8
from tiny_models import (
    ERRORS,
    IDS,
    assert_equal,
    logits,
    make,
    mixture,
    quantized_names,
    relative_error,
)

LAYER = "model.layers.1.mlp.down_proj"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
PARTIAL = {"hidden_size": 192, "intermediate_size": 320}


def compressed(groups, **fields):
    common = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    layout = {"format": "float-quantized", "ignore": ["lm_head"], "config_groups": groups}
    return common | layout | fields


def group(weights, inputs):
    both = {"weights": {"type": "float"} | weights, "input_activations": {"type": "FLOAT"} | inputs}
    return {"group_0": {"targets": ["Linear"], **both}}


def rounded(weight, strategy, scale_dtype):
    """The float8 weight, its scales, and the weight that they stand for."""
    rows, columns = {"block": (128, 128), "channel": (1, 9999), "tensor": (9999, 9999)}[strategy]
    blocks = [band.split(columns, 1) for band in weight.split(rows)]
    peaks = torch.tensor([[block.abs().max() for block in band] for band in blocks])
    scale = (peaks / 448).log2().ceil().exp2().to(scale_dtype)
    each = scale.float()[torch.arange(len(weight)) // rows][
        :, torch.arange(weight.shape[1]) // columns
    ]
    q = (weight / each).to(torch.float8_e4m3fn)
    return q, scale.squeeze() if strategy == "tensor" else scale, q.float() * each


def write(folder, model, config, strategy, scale_dtype=torch.float32, key="quantization_config"):
    """Returns the float model that the folder stands for."""
    for name, parameter in model.named_parameters():
        if "_proj" in name and parameter.ndim > 1:
            # Blocks of unlike sizes show a scale that goes to the wrong one.
            parameter.data[..., 128:] *= 4
            parameter.data[..., 128:256, :] /= 8
    model.save_pretrained(folder)
    floats = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in floats.items()}
    suffix = "_scale_inv" if config.get("quant_method") == "fp8" else "_scale"
    for name in [n for n in floats if n.endswith("_proj.weight") or ".experts." in n]:
        tensors[name], tensors[name + suffix], floats[name] = rounded(
            floats[name], strategy, scale_dtype
        )
        if strategy == "tensor":
            scale = 0.02 if "down" in name else 0.03
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor(scale)
    save_file({name: tensor.clone() for name, tensor in floats.items()}, folder / "floats")
    (folder / "floats").replace(folder / "model.safetensors")
    dequantised = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, **{key: config})
    return dequantised


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | fields))


def assert_same_weights(model, floats, error=4e-3):
    """By default, within what a reader loses by multiplying in 16 bits."""
    for name in quantized_names(model):
        layer, expected = model.get_submodule(name), floats.get_submodule(name)
        if hasattr(layer, "dequantize"):
            assert relative_error(layer.dequantize().cpu(), expected.weight) < error
        else:
            x, index = torch.randn(4, model.config.hidden_size), torch.arange(4)[:, None]
            inputs = [each.to(model.device) for each in (x, index, torch.ones(4, 1))]
            with torch.no_grad():
                assert (
                    relative_error(layer(*inputs).cpu(), expected(x, index, torch.ones(4, 1))) < 0.1
                )


def read_as_floats(folder):
    """By transformers' own loader."""
    stored = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    if stored["quant_method"] == "fp8":
        reader = transformers.FineGrainedFP8Config(**stored | {"dequantize": True})
    else:
        pytest.importorskip("compressed_tensors")
        reader = transformers.CompressedTensorsConfig(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=reader)


BLOCKS = group(
    {"strategy": "block", "block_structure": "128x128"}, {"group_size": 128, "dynamic": True}
)
FOLDERS = {
    "fp8": (FP8, "block"),
    "fp8, e8m0": (FP8 | {"scale_fmt": "ue8m0"}, "block", torch.float8_e8m0fnu),
    "blocks": (compressed(BLOCKS), "block", torch.bfloat16),
    "preset": (compressed({"FP8_DYNAMIC": ["Linear"]}), "channel"),
    "static": (compressed(group({}, {}), format="naive-quantized"), "tensor"),
    "older key": (
        compressed(group({"group_size": -1}, {"strategy": "token", "dynamic": True})),
        "channel",
        torch.float16,
        "compression_config",
    ),
}


@pytest.mark.parametrize("form", FOLDERS)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_folder_loads_and_saves_again(torch_device, tmp_path, family, form):
    floats = write(
        tmp_path, (make if family == "llama" else mixture)(family, **PARTIAL), *FOLDERS[form]
    )
    model = load_w8a8(tmp_path).to(torch_device.device)
    assert len(quantized_names(model)) == (14 if family == "llama" else 10)
    assert any("input_scale" in name for name in model.state_dict()) == (form == "static")
    assert_same_weights(model, floats)
    if family == "llama":
        assert relative_error(logits(model).cpu(), logits(floats)) < ERRORS["float8"]
    save_w8a8(model, tmp_path / "again")
    assert_equal(load_w8a8(tmp_path / "again").state_dict(), model.cpu().state_dict())


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"modules_to_not_convert": ["lm_head", "model.layers.0", "down_proj"]}, 6),
        ({"ignored_layers": ["lm_head", r"model\.layers\.0\..*", "mlp.down_proj"]}, 6),
    ],
)
def test_layers_are_left_float_as_transformers_matches_them(tmp_path, fields, count):
    model = make("llama")
    quantize_model(model.model.layers[1], scheme="float8_block", skip=["down_proj"])
    save_w8a8(model, tmp_path)
    edit_config(tmp_path, quantization_config=FP8 | fields)
    assert len(quantized_names(load_w8a8(tmp_path))) == count


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantization_config": FP8 | {"weight_block_size": [64, 64]}}, "weight_block_size is"),
        ({"quantization_config": FP8 | {"weight_block_size": None}}, "weight_block_size is"),
        ({"quantization_config": FP8 | {"activation_scheme": "static"}}, "activation_scheme is"),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, "fmt is"),
        ({"quantization_config": FP8 | {"ignored_layers": ["("]}}, "ignored_layers is"),
        ({"quantization_config": FP8 | {"modules_to_not_convert": []}}, "lm_head.weight is not"),
        ({"quantization_config": compressed({"NVFP4": ["Linear"]})}, "NVFP4 is"),
        ({"quantization_config": compressed(group({"num_bits": 4}, {}))}, "num_bits is 4"),
        ({"expert_dtype": "fp4"}, 'expert_dtype is "fp4"'),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, fields, message):
    save_w8a8(quantize_model(make("llama"), scheme="float8_block"), tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(ValueError, match=f"load_w8a8: .*{message}"):
        load_w8a8(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (f"{LAYER}.weight", None),
        (f"{LAYER}.weight", torch.ones(192, 320)),
        (f"{LAYER}.weight", torch.ones(192, 320).to(torch.float8_e5m2)),
        (f"{LAYER}.weight_scale_inv", None),
        (f"{LAYER}.weight_scale_inv", torch.ones(3, 2)),
        (f"{LAYER}.weight_scale_inv", torch.ones(2, 3, dtype=torch.uint8)),
        (f"{LAYER}.weight_scale_inv", torch.eye(2, 3)),
        ("lm_head.weight", torch.ones(96, 192).to(torch.float8_e4m3fn)),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(tmp_path, name, tensor):
    save_w8a8(quantize_model(make("llama", **PARTIAL), scheme="float8_block"), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {name: tensor}
    kept = {key: value.clone() for key, value in tensors.items() if value is not None}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"load_w8a8: .*{name.removesuffix('_inv')}"):
        load_w8a8(tmp_path)


def test_loading_makes_no_float_experts(tmp_path, monkeypatch):
    made = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta:
                made.add((result.dtype, result.shape[-2:]))
            return result

    model = mixture("qwen3_moe", moe_intermediate_size=40)
    save_w8a8(quantize_model(model, scheme="float8_block"), tmp_path)
    # A dispatch mode sees its own thread alone.
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    with Watch():
        load_w8a8(tmp_path)
    dtypes = {dtype for dtype, shape in made if shape in [(40, 32), (80, 32), (32, 40)]}
    assert {dtype.itemsize for dtype in dtypes} == {1}


def test_mixed_schemes_survive_a_save(tmp_path):
    model = mixture("qwen3_moe")
    quantize_model(model.model.layers[0], scheme="float8_block")
    quantize_model(model.model.layers[1].self_attn, scheme="float8")
    save_w8a8(quantize_model(model), tmp_path)
    assert_equal(logits(load_w8a8(tmp_path)), logits(model))


@pytest.mark.parametrize("scheme", ["float8", "float8_block"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.filterwarnings("error:rabbet")
def test_transformers_reads_the_same_weights(tmp_path, scheme, family):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128}
    model = (make if family == "llama" else mixture)(family, **sizes)
    quantize_model(model, scheme=scheme, head=True).save_pretrained(tmp_path)
    assert_same_weights(model, read_as_floats(tmp_path))


def test_a_folder_that_transformers_wrote(tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 128}
    floats = mixture("qwen3_moe", **sizes)
    floats.save_pretrained(tmp_path / "float")
    # It asks for a GPU, which only running the model needs.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=transformers.FineGrainedFP8Config()
    ).save_pretrained(tmp_path / "fp8")
    model = load_w8a8(tmp_path / "fp8")
    assert len(quantized_names(model)) == 10
    # Rounding to float8 costs 2.6%. transformers 5.17 rounds twice, first without a scale.
    assert_same_weights(model, floats, error=0.05)


@pytest.mark.parametrize("scheme", ["float8", "float8_block"])
def test_experts_scales_may_lack_their_axes_of_one_as_transformers_saves_them(tmp_path, scheme):
    model = quantize_model(mixture("qwen3_moe", hidden_size=256), scheme=scheme)
    save_w8a8(model, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    squeezed = {k: (t.squeeze() if ".experts." in k else t).clone() for k, t in tensors.items()}
    save_file(squeezed, tmp_path / "model.safetensors")
    assert_equal(load_w8a8(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK"])
def test_a_folder_that_compressed_tensors_wrote(tmp_path, preset):
    library = pytest.importorskip("compressed_tensors")
    model = make("llama", hidden_size=256, intermediate_size=128, head_dim=128)
    expected = logits(model)
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            strategy = "block" if preset == "FP8_BLOCK" else "channel"
            layer.weight_scale.data = rounded(layer.weight.data, strategy, torch.float32)[1]
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    loaded = load_w8a8(tmp_path)
    assert len(quantized_names(loaded)) == 14
    assert relative_error(loaded(IDS).logits, expected) < ERRORS["float8"]
