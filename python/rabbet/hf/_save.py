"""Writes a quantised model to a folder.

`save_pretrained` alone would write int8 weights under a float model's config, and those load as
noise. No hook on a layer or a model reaches every caller, since the model that is saved may lie
around the part that was quantised. So this module wraps the method of `PreTrainedModel`, and the
wrapper passes on unchanged any model that has no int8 layer.
"""

import functools
import json
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from rabbet._core.warn import warn
from rabbet.hf._files import Header, read_headers
from rabbet.hf._folder import replacing
from rabbet.hf._scheme import describe
from rabbet.nn import Int8Linear
from rabbet.nn._stored import check_scales

_OP = "rabbet.hf.save_w8a8"
_EITHER_OP = f"{_OP} or save_pretrained"
_plain_save_pretrained = PreTrainedModel.save_pretrained


def save_w8a8(
    model: PreTrainedModel, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB"
) -> None:
    """Save a model with `Int8Linear` layers in the compressed-tensors W8A8 layout.

    The configs and safetensors weights of a model already in the folder are replaced; other files,
    such as a tokenizer's, stay. After an error the folder is as it was. If the process is killed,
    `load_w8a8` finds the old model or the new one, and the next save removes what was left.

    Args:
        model: From `quantize_model` or `load_w8a8`.
        folder: Made if it is missing.
        max_shard_size: The most that goes in one file: bytes, or a size such as `"500MB"`.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"{_OP}: model is a {type(model).__name__}; expected a transformers.PreTrainedModel."
        )
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"{_OP}: folder is {folder!r}; expected a path.")
    if folder == "":
        raise ValueError(f"{_OP}: folder is empty; expected a path, such as '.'.")
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{_OP}: folder '{folder}' is a file; expected a folder or a new path.")
    if not re.fullmatch(r"[1-9]\d*|\d+(\.\d+)? ?[KMGT]B", str(max_shard_size), re.IGNORECASE):
        raise ValueError(
            f"{_OP}: max_shard_size is {max_shard_size!r}; expected a positive number of bytes, "
            "or a size such as '500MB'."
        )
    if str(max_shard_size).isdigit():
        max_shard_size = int(max_shard_size)
    if not _int8_layers(model):
        raise ValueError(
            f"{_OP}: model has no Int8Linear layer; expected one from quantize_model or load_w8a8."
        )

    _check_layers(_OP, model)

    with replacing(folder) as scratch:
        model.save_pretrained(scratch, max_shard_size=max_shard_size, _for_load_w8a8=True)


def keep_wrapper_in_pickles(model: torch.nn.Module) -> None:
    """Make a pickle of the model import this module, so that it is saved right there too."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["_rabbet_save"] = save_w8a8


@functools.wraps(_plain_save_pretrained)
def _save_pretrained(
    self: Any, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any
) -> Any:
    for_load_w8a8 = kwargs.pop("_for_load_w8a8", False)
    save = functools.partial(
        _plain_save_pretrained, self, save_directory, is_main_process, *args, **kwargs
    )
    # If transformers itself has loaded adapters, it saves those alone.
    if getattr(self, "_hf_peft_config_loaded", False) or not _int8_layers(self):
        return save()
    _check_layers(_EITHER_OP, self)
    scheme = describe(self)
    # The config holds the scheme only meanwhile, since a float model may share the object.
    previous = vars(self.config).get("quantization_config")
    self.config.quantization_config = scheme
    try:
        save()
    finally:
        del self.config.quantization_config
        if previous is not None:
            self.config.quantization_config = previous
    if self.should_save_on_this_rank(is_main_process):
        _ignore_stored_names(self, Path(save_directory), scheme)
    if not for_load_w8a8:
        _warn_if_transformers_misreads(self, scheme)
    return None


PreTrainedModel.save_pretrained = _save_pretrained  # type: ignore[method-assign]


def _int8_layers(model: torch.nn.Module) -> dict[str, Int8Linear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, Int8Linear)}


def _check_layers(op: str, model: torch.nn.Module) -> None:
    """Refuse to write what `load_w8a8` would refuse to read."""
    for name, module in model.named_modules():
        if name.endswith(".base_layer"):
            raise ValueError(
                f"{op}: model has an adapter on {name.removesuffix('.base_layer')}; expected none. "
                "Save the adapter with peft, and the model after peft's unload()."
            )
        if isinstance(module, Int8Linear):
            check_scales(op, f"{name}.", dict(module.named_buffers(recurse=False)))


def _warn_if_transformers_misreads(model: torch.nn.Module, scheme: dict[str, Any]) -> None:
    # A layer that replaced a Conv1D has kept its attribute `nf`.
    has_conv1d = any(hasattr(layer, "nf") for layer in _int8_layers(model).values())
    if has_conv1d or any(".experts." in name for name in scheme["ignore"]):
        warn(
            "rabbet.hf: from_pretrained may misread this folder, which has "
            f"{'int8 Conv1D layers' if has_conv1d else 'float experts beside int8 layers'}; load "
            "it with rabbet.hf.load_w8a8."
        )


def _ignore_stored_names(model: torch.nn.Module, folder: Path, scheme: dict[str, Any]) -> None:
    """Add to the written config the names that only the written weights can tell."""
    headers = read_headers(_EITHER_OP, folder.glob("model*.safetensors"))
    scheme["ignore"] += sorted(_stored_float_layers(model, headers).difference(scheme["ignore"]))
    config_file = folder / "config.json"
    config = json.loads(config_file.read_bytes()) | {"quantization_config": scheme}
    config_file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _stored_float_layers(model: torch.nn.Module, headers: dict[str, Header]) -> set[str]:
    """The float layers under their stored names, which are the ones that other readers go by.

    transformers renames and joins some layers as it saves them, and stores as layers what it holds
    as bare tensors: experts and their routers.
    """
    floats, int8_stored = set(), 0
    for key, header in headers.items():
        if header.dtype == "I8":
            int8_stored += math.prod(header.shape)
        elif key.endswith(".weight") and len(header.shape) == 2:
            floats.add(key.removesuffix(".weight"))
    if int8_stored < sum(layer.weight.numel() for layer in _int8_layers(model).values()):
        raise ValueError(
            f"{_EITHER_OP}: model has int8 and float layers that transformers joins in one tensor, "
            f"among {sorted({name.rpartition('.')[2] for name in floats})}; expected all or none "
            "of its parts in quantize_model's skip."
        )
    modules = model.named_modules(remove_duplicate=False)
    return floats - {name for name, m in modules if isinstance(m, torch.nn.Embedding | Int8Linear)}
