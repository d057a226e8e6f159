import copy
import json
import os
import pathlib
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from rabbet.hf import load_w8a8, quantize_model, save_w8a8
from tiny_models import IDS, assert_equal, int8_names, logits, make, relative_error

LAYER = "transformer.h.1.mlp.c_proj"


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def saved(tmp_path):
    save_w8a8(quantize_model(make("gpt2")), tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shard_size", ["5GB", 8000])
def test_reload_gives_the_same_model(torch_device, tmp_path, family, dtype, shard_size):
    model = make(family, torch_device.device, dtype)
    quantize_model(model, [IDS], skip=("lm_head", "0.mlp.c_fc", "k_proj"))
    model.generation_config.max_new_tokens = 3
    save_w8a8(model, tmp_path / "new" / "folder", max_shard_size=shard_size)
    loaded = load_w8a8(str(tmp_path / "new" / "folder")).to(torch_device.device)

    assert type(loaded) is type(model)
    assert not loaded.training
    assert_equal(loaded.state_dict(), model.state_dict())
    assert_equal(logits(loaded), logits(model))
    assert loaded.generate(IDS[:1].to(torch_device.device)).shape == (1, 15)
    assert logits(loaded.half()).dtype == torch.float16


def test_layout(saved):
    fields = {"num_bits": 8, "type": "int", "symmetric": True}
    assert json.loads((saved / "config.json").read_bytes())["quantization_config"] == {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": fields | {"strategy": "channel", "dynamic": False},
                "input_activations": fields | {"strategy": "token", "dynamic": True},
            }
        },
    }
    assert {
        name.removeprefix(LAYER): (tensor.dtype, tensor.shape)
        for name, tensor in load_file(saved / "model.safetensors").items()
        if name.startswith(LAYER)
    } == {
        ".weight": (torch.int8, (32, 128)),
        ".weight_scale": (torch.float32, (32, 1)),
        ".bias": (torch.float32, (32,)),
    }


def test_arguments_reach_from_pretrained(saved):
    model = load_w8a8(
        saved.parent,
        subfolder=saved.name,
        dtype=torch.float16,
        attn_implementation="eager",
        use_cache=False,
    )
    assert logits(model).dtype == torch.float16
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.lm_head.weight is model.transformer.wte.weight
    stored = load_file(saved / "model.safetensors")[f"{LAYER}.weight_scale"]
    assert_equal(model.get_submodule(LAYER).weight_scale, stored)


def test_a_hub_name_is_found_in_the_cache(tmp_path):
    commit, repository = "1" * 40, tmp_path / "models--someone--tiny"
    model = quantize_model(make("llama"))
    save_w8a8(model, repository / "snapshots" / commit, max_shard_size=8000)
    loaded = load_w8a8("someone/tiny", cache_dir=tmp_path, revision=commit, local_files_only=True)
    assert_equal(logits(loaded), logits(model))


def test_loading_makes_no_float_weights(saved, monkeypatch):
    made = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta:
                made.add((result.dtype, tuple(result.shape)))
            return result

    # A dispatch mode sees its own thread alone.
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    with Watch():
        load_w8a8(saved)
    assert {dtype for dtype, shape in made if shape in [(32, 128), (128, 32)]} == {torch.int8}


def test_saving_again_keeps_other_files_and_drops_stale_ones(saved):
    (saved / "tokenizer.json").write_text("{}")
    (saved / "adapter_model.safetensors").write_text("other")
    before = set(contents(saved))
    model = load_w8a8(saved)
    save_w8a8(model, saved, max_shard_size=8000)
    assert before - set(contents(saved)) == {"model.safetensors"}
    assert "model.safetensors.index.json" in contents(saved)
    save_w8a8(model, saved)
    assert set(contents(saved)) == before
    assert_equal(logits(load_w8a8(saved)), logits(model))


@pytest.mark.parametrize("failing_move", range(6))
def test_a_failed_move_is_undone(saved, monkeypatch, failing_move):
    before, replace, moves = contents(saved), pathlib.Path.replace, []

    def flaky(origin, target):
        moves.append(origin)
        if len(moves) == failing_move + 1:
            raise OSError("no rename")
        return replace(origin, target)

    monkeypatch.setattr(pathlib.Path, "replace", flaky)
    with pytest.raises(OSError, match="no rename"):
        save_w8a8(quantize_model(make("llama")), saved)
    assert contents(saved) == before


@pytest.mark.parametrize("subfolder", ["", "new/folder"])
def test_a_failed_write_leaves_nothing(saved, monkeypatch, subfolder):
    def disk_full(folder, **_):
        pathlib.Path(folder, "config.json").write_text("{")
        raise OSError("disk full")

    before, model = contents(saved), quantize_model(make("llama"))
    monkeypatch.setattr(model, "save_pretrained", disk_full)
    with pytest.raises(OSError, match="disk full"):
        save_w8a8(model, saved / subfolder)
    assert contents(saved) == before


def test_bad_arguments(saved):
    before, model = contents(saved), quantize_model(make("llama"))
    for call, error, message in [
        (lambda: save_w8a8(saved, model), TypeError, "expected a transformers.PreTrainedModel"),
        (lambda: save_w8a8(model, None), TypeError, "folder is None"),
        (lambda: save_w8a8(model, saved / "config.json"), ValueError, "is a file"),
        (lambda: save_w8a8(model, saved, max_shard_size="big"), ValueError, "max_shard_size is"),
        (lambda: save_w8a8(make("llama"), saved), ValueError, "no Int8Linear"),
        (lambda: load_w8a8(model), TypeError, "name_or_folder is a LlamaForCausalLM"),
        (lambda: load_w8a8(saved / "absent"), FileNotFoundError, "is not a folder"),
        (lambda: load_w8a8(saved, subfolder="absent"), FileNotFoundError, "no config.json"),
        (lambda: load_w8a8(saved, gguf_file="a.gguf"), TypeError, "gguf_file is given"),
        (lambda: load_w8a8(saved, architectures=["Nothing"]), ValueError, "architectures is"),
    ]:
        with pytest.raises(error, match=f"rabbet.hf.*{message}"):
            call()
    assert contents(saved) == before


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (f"{LAYER}.weight", None),
        (f"{LAYER}.weight_scale", None),
        (f"{LAYER}.bias", None),
        ("transformer.ln_f.weight", None),
        ("transformer.wte.weight", None),
        (f"{LAYER}.weight", torch.ones(32, 128)),
        (f"{LAYER}.weight", torch.ones(32, 128, dtype=torch.uint8)),
        (f"{LAYER}.weight", torch.ones(128, 32, dtype=torch.int8)),
        (f"{LAYER}.weight_scale", torch.ones(32, 2)),
        ("transformer.ln_f.weight", torch.ones(31)),
        ("transformer.wpe.weight", torch.ones(32, 32, dtype=torch.int8)),
        ("lm_head.weight_scale", torch.ones(96, 1)),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(saved, name, tensor):
    tensors = load_file(saved / "model.safetensors") | {name: tensor}
    kept = {key: value.clone() for key, value in tensors.items() if value is not None}
    save_file(kept, saved / "model.safetensors")
    with pytest.raises(ValueError, match=f"load_w8a8: .*{name}"):
        load_w8a8(saved)


@pytest.mark.parametrize("pattern", ["model-00002-*", "*.index.json", "config.json"])
@pytest.mark.parametrize("damage", ["cut", "empty", "gone"])
def test_a_damaged_file_is_named(tmp_path, pattern, damage):
    save_w8a8(quantize_model(make("llama")), tmp_path, max_shard_size=8000)
    assert len(int8_names(load_w8a8(tmp_path))) == 14
    (file,) = tmp_path.glob(pattern)
    data = file.read_bytes()
    file.unlink()
    if damage != "gone":
        file.write_bytes(data[:-10] if damage == "cut" else b"")
    no_weights = damage == "gone" and "index" in pattern
    with pytest.raises(
        (ValueError, OSError), match="model.safetensors" if no_weights else file.name
    ):
        load_w8a8(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0, 1e300, 1e-300])
def test_an_unusable_scale_is_named(saved, value):
    tensors = load_file(saved / "model.safetensors")
    scale = tensors[f"{LAYER}.weight_scale"] = tensors[f"{LAYER}.weight_scale"].double()
    scale[3] = value
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, saved / "model.safetensors")
    with pytest.raises(ValueError, match=f"load_w8a8: {LAYER}.weight_scale is .* in row 3"):
        load_w8a8(saved)


def test_a_zero_scale_is_saved_and_loaded_only_for_a_row_of_zeros(saved):
    model = load_w8a8(saved)
    model.get_submodule(LAYER).weight_scale[3] = 0
    with pytest.raises(ValueError, match=f"save_w8a8: {LAYER}.weight_scale is 0.0 in row 3"):
        save_w8a8(model, saved)
    model.get_submodule(LAYER).weight[3] = 0
    save_w8a8(model, saved)
    assert_equal(logits(load_w8a8(saved)), logits(model))


def killed_saves(model, folder, copies, **options):
    """Copies of the folder as a kill would leave it, before each change of a name in it."""
    states, busy = [], []

    def after_a_copy(function):
        def call(*args, **kwargs):
            if not busy:
                busy.append(True)
                states.append(shutil.copytree(folder, copies / str(len(states))))
                busy.clear()
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "link", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        save_w8a8(model, folder, **options)
    return states


def test_a_killed_save_leaves_a_whole_model_and_the_next_leaves_nothing_else(tmp_path):
    models = [
        quantize_model(make("llama", num_hidden_layers=1, rms_norm_eps=e)) for e in (0.1, 0.2, 0.3)
    ]
    for index, model in enumerate(models):
        model.model.norm.weight.data.fill_(index + 1)
    expected = [logits(model) for model in models]

    def found(state):
        actual = logits(load_w8a8(state))
        return [torch.equal(actual, each) for each in expected].index(True)

    save_w8a8(models[0], tmp_path / "model")
    states = killed_saves(models[1], tmp_path / "model", tmp_path / "once", max_shard_size=25000)
    versions = [found(state) for state in states]
    assert versions == sorted(versions)
    assert set(versions) == {0, 1}

    torn = next(state for state in states if not (state / "config.json").exists())
    again = killed_saves(models[2], torn, tmp_path / "twice")
    assert {found(state) for state in again} == {1, 2}
    for state in states:
        (state / ".saving-0ld_name").mkdir()
        save_w8a8(models[2], state)
        assert set(contents(state)) == {
            "config.json",
            "generation_config.json",
            "model.safetensors",
        }


def test_saving_needs_no_hard_links(saved, monkeypatch):
    def refuse(*_):
        raise PermissionError("no links")

    monkeypatch.setattr(os, "link", refuse)
    model = quantize_model(make("llama"))
    save_w8a8(model, saved)
    assert_equal(logits(load_w8a8(saved)), logits(model))


@pytest.mark.filterwarnings("error:rabbet")
def test_save_pretrained_writes_the_same_folder(tmp_path):
    model = quantize_model(make("llama"))
    save_w8a8(model, tmp_path / "ours")
    copy.deepcopy(model).save_pretrained(save_directory=tmp_path / "theirs")
    assert contents(tmp_path / "theirs") == contents(tmp_path / "ours")
    assert not hasattr(model.config, "quantization_config")

    quantize_model(load_w8a8(tmp_path / "ours"), skip=()).save_pretrained(tmp_path / "head")
    assert len(int8_names(load_w8a8(tmp_path / "head"))) == 15


def test_transformers_reads_what_save_pretrained_wrote(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = quantize_model(make("llama"))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(logits(loaded), logits(model)) < 0.03


def test_save_pretrained_of_a_model_around_the_quantised_part(tmp_path):
    model = make("llama")
    quantize_model(model.model.layers[1])
    model.save_pretrained(tmp_path)
    assert_equal(logits(load_w8a8(tmp_path)), logits(model))
