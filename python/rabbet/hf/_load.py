"""Loads a model with 8-bit weights and activations, from a folder or the hub."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from rabbet.hf import _plugin
from rabbet.hf._folder import unfinished_save
from rabbet.hf._read_config import find_config

_OP = "rabbet.hf.load_w8a8"

# Both the config and the weights are looked up with these.
_LOCATION_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_REFUSED_ARGUMENTS = ("gguf_file", "output_loading_info", "quantization_config", "state_dict")


def load_w8a8(name_or_folder: str | os.PathLike[str], **from_pretrained_arguments: Any) -> Any:
    """Load an int8 or float8 model, with `Int8Linear` or `Float8Linear` layers and 8-bit experts.

    No float weights are allocated for those. It reads what `save_w8a8` and llm-compressor write:
    symmetric weights by channel or by tensor, with activations that are dynamic by token or static
    by tensor; and float8 in blocks of 128, also with `"quant_method": "fp8"`. Any other scheme, a
    missing or misshapen tensor, an unusable scale and a cut-off file are a `ValueError` that names
    it.

    Args:
        name_or_folder: A folder, or a model's name on the Hugging Face hub.
        from_pretrained_arguments: For transformers: `dtype`, `device_map`, `revision` and so on.

    Returns:
        A model of the class in the config's `architectures`, in evaluation mode.
    """
    arguments = from_pretrained_arguments
    location = {name: arguments.pop(name) for name in _LOCATION_ARGUMENTS if name in arguments}
    source = _checked_source(name_or_folder)
    for name in _REFUSED_ARGUMENTS:
        if arguments.pop(name, None):
            raise TypeError(f"{_OP}: {name} is given; expected a call without it.")
    old_spelling = arguments.pop("torch_dtype", None)
    dtype = arguments.pop("dtype", None) or old_spelling or "auto"

    subfolder = Path(location.get("subfolder") or "")
    if unfinished := unfinished_save(source / subfolder):
        location["subfolder"] = str(subfolder / unfinished)

    config = copy.deepcopy(arguments.pop("config", None) or source)
    if not isinstance(config, transformers.PreTrainedConfig):
        _check_has_config(Path(config), location.get("subfolder", ""))
        config, arguments = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, **location, **arguments
        )
    config.quantization_config = _plugin.request(find_config(config), arguments.get("key_mapping"))
    vars(config).pop("compression_config", None)
    if dtype == "auto":
        # Left to itself, transformers would go by the first float tensor, which may be a scale.
        dtype = config.dtype or torch.float32

    model_class = _model_class(config.architectures)
    arguments |= {"use_safetensors": True, "output_loading_info": True}
    try:
        model, report = model_class.from_pretrained(
            source, config=config, dtype=dtype, **location, **arguments
        )
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        if isinstance(error, KeyError) and error.args not in (("weight_map",), ("metadata",)):
            raise
        raise ValueError(
            f"{_OP}: model.safetensors.index.json of '{source}' is cut off or damaged ({error}); "
            "expected UTF-8 JSON with metadata and weight_map."
        ) from error
    model.hf_quantizer.finish(model, report["missing_keys"], report["unexpected_keys"])
    return model


def _checked_source(name_or_folder: object) -> str:
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(
            f"{_OP}: name_or_folder is a {type(name_or_folder).__name__}; expected a path or a "
            "name on the hub."
        )
    path = Path(name_or_folder)
    is_local = not isinstance(name_or_folder, str) or path.is_absolute() or path.is_file()
    if is_local and not path.is_dir():
        raise FileNotFoundError(
            f"{_OP}: name_or_folder '{path}' is not a folder; expected a folder or a name on the "
            "hub."
        )
    return str(os.fspath(name_or_folder))


def _check_has_config(path: Path, subfolder: str) -> None:
    if path.is_dir() and not (path / subfolder / "config.json").is_file():
        raise FileNotFoundError(
            f"{_OP}: '{path / subfolder}' has no config.json; expected a saved model's folder."
        )


def _model_class(architectures: object) -> Any:
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(
            f"{_OP}: architectures is {architectures!r}; expected a model class of transformers "
            f"{transformers.__version__}, such as ['LlamaForCausalLM']."
        )
    return found
