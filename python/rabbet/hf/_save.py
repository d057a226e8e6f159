"""Writes a quantised model to a folder.

`save_pretrained` alone would write 8-bit weights under a float model's config, and those load as
noise. No hook on a layer or a model reaches every caller, since the model that is saved may lie
around the part that was quantised. So this module wraps the method of `PreTrainedModel`, and the
wrapper passes on unchanged any model that has no 8-bit layer.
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
from transformers.core_model_loading import revert_weight_conversion

from rabbet._core.warn import warn
from rabbet.hf._experts import Experts
from rabbet.hf._files import Header, buffers_as_parameters, read_headers
from rabbet.hf._folder import replacing
from rabbet.hf._stored_layers import STORED_DTYPES, check_scale
from rabbet.hf._write_config import describe, leave_float
from rabbet.nn._schemes import BLOCK, Quantized
from rabbet.nn._stored import check_scales

_OP = "rabbet.hf.save_w8a8"
_EITHER_OP = f"{_OP} or save_pretrained"
_plain_save_pretrained = PreTrainedModel.save_pretrained


def save_w8a8(
    model: PreTrainedModel, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB"
) -> None:
    """Save a model with 8-bit layers, fused or not, in a layout that other libraries read too.

    That is the `"quant_method": "fp8"` layout for `"float8_block"`, and otherwise that of
    compressed-tensors.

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
    if not _quantized_layers(model):
        raise ValueError(
            f"{_OP}: model has no Int8Linear, Float8Linear or 8-bit experts; expected a model from "
            "quantize_model or load_w8a8."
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
    # If transformers itself has loaded adapters, it saves those alone.
    if getattr(self, "_hf_peft_config_loaded", False) or not _quantized_layers(self):
        return _plain_save_pretrained(self, save_directory, is_main_process, *args, **kwargs)
    _check_layers(_EITHER_OP, self)
    scheme = describe(self)
    given = args[0] if args else kwargs.pop("state_dict", None)
    # The config holds the scheme only meanwhile, since a float model may share the object.
    previous = vars(self.config).get("quantization_config")
    self.config.quantization_config = scheme
    try:
        with buffers_as_parameters(self):
            state = _as_stored(self, self.state_dict() if given is None else given, scheme)
            _plain_save_pretrained(
                self, save_directory, is_main_process, state, *args[1:], **kwargs
            )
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


def _quantized_layers(model: torch.nn.Module) -> dict[str, Quantized]:
    return {name: m for name, m in model.named_modules() if isinstance(m, Quantized)}


def _as_stored(model: Any, state: dict[str, Any], scheme: dict[str, Any]) -> dict[str, Any]:
    """Gives scales their layout's names, and splits the experts'.

    Depending on its release, transformers would leave those whole, or drop some of their axes.
    """
    state, suffix = dict(state), "_scale_inv" if scheme["quant_method"] == "fp8" else "_scale"
    for name, layer in _quantized_layers(model).items():
        for role, parts in layer._weights.items():
            key = f"{name}.{role}"
            if f"{key}_scale" not in state:
                continue
            scales = state.pop(f"{key}_scale")
            places = _places(model, key, len(scales), parts) if isinstance(layer, Experts) else {}
            if not places:
                state[key + suffix] = scales
                continue
            scales, input_scales = scales.cpu(), state.pop(f"{key}_input_scale", None)
            for stored, (expert, part) in places.items():
                state[stored + suffix] = scales[expert].chunk(parts)[part].clone()
                if input_scales is not None:
                    owner = stored.removesuffix(".weight")
                    state[f"{owner}.input_scale"] = input_scales[expert, None].clone()
    return state


def _places(model: Any, key: str, count: int, parts: int) -> dict[str, tuple[int, int]]:
    """The expert and part in each weight that transformers splits this tensor into, if it does."""
    numbers = torch.arange(count * parts, device="cpu").view(count, parts, 1)
    split = revert_weight_conversion(model, {key: numbers})
    if len(split) != count * parts or not all(name.endswith(".weight") for name in split):
        return {}
    return {name: divmod(int(number), parts) for name, number in split.items()}


def _check_layers(op: str, model: torch.nn.Module) -> None:
    """Refuse to write what `load_w8a8` would refuse to read."""
    for name, module in model.named_modules():
        if name.endswith(".base_layer"):
            raise ValueError(
                f"{op}: model has an adapter on {name.removesuffix('.base_layer')}; expected none. "
                "Save the adapter with peft, and the model after peft's unload()."
            )
        if isinstance(module, Quantized):
            check_scales(op, f"{name}.", module)


def _warn_if_transformers_misreads(model: torch.nn.Module, scheme: dict[str, Any]) -> None:
    layers = _quantized_layers(model).values()
    block_sizes = [
        size
        for layer in layers
        if layer.scheme == "float8_block"
        for role, parts in layer._weights.items()
        for size in (getattr(layer, role).shape[-2] // parts, getattr(layer, role).shape[-1])
    ]
    causes = {
        # A layer that replaced a Conv1D has kept its attribute `nf`.
        "8-bit Conv1D layers": any(hasattr(layer, "nf") for layer in layers),
        "float experts beside 8-bit layers": any(
            ".experts." in n for n in scheme.get("ignore", ())
        ),
        "int8 experts": any(isinstance(each, Experts) and each.scheme == "int8" for each in layers),
        "partial blocks of scales": any(size > BLOCK and size % BLOCK for size in block_sizes),
    }
    if found := [cause for cause, applies in causes.items() if applies]:
        warn(
            f"rabbet.hf: from_pretrained may misread this folder, which has {' and '.join(found)}; "
            "load it with rabbet.hf.load_w8a8."
        )


def _ignore_stored_names(model: torch.nn.Module, folder: Path, scheme: dict[str, Any]) -> None:
    """Add to the written config the names that only the written weights can tell."""
    headers = read_headers(_EITHER_OP, folder.glob("model*.safetensors"))
    floats = sorted(_stored_float_layers(model, headers))
    quantised = [key for key, header in headers.items() if header.dtype in STORED_DTYPES.values()]
    if scheme["quant_method"] == "fp8":
        # Layers that transformers joins as it saves may not end where a block does.
        for key in (key for key in quantised if f"{key}_scale_inv" in headers):
            check_scale(_EITHER_OP, headers, key, "float8_block", "_scale_inv")
    leave_float(scheme, floats, [*_quantized_layers(model), *quantised])
    config_file = folder / "config.json"
    config = json.loads(config_file.read_bytes()) | {"quantization_config": scheme}
    config_file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _stored_float_layers(model: torch.nn.Module, headers: dict[str, Header]) -> set[str]:
    """The float layers under their stored names, which are the ones that other readers go by.

    transformers renames and joins some layers as it saves them, and stores as layers what it holds
    as bare tensors: experts and their routers.
    """
    floats, stored_in_8_bits = set(), 0
    for key, header in headers.items():
        if header.dtype in STORED_DTYPES.values():
            stored_in_8_bits += math.prod(header.shape)
        elif key.endswith(".weight") and len(header.shape) == 2:
            floats.add(key.removesuffix(".weight"))
    layers = _quantized_layers(model).values()
    if stored_in_8_bits < sum(getattr(m, role).numel() for m in layers for role in m._weights):
        raise ValueError(
            f"{_EITHER_OP}: model has 8-bit and float layers that transformers joins in one "
            f"tensor, among {sorted({name.rpartition('.')[2] for name in floats})}; expected all "
            "or none of its parts in quantize_model's skip."
        )
    modules = model.named_modules(remove_duplicate=False)
    return floats - {name for name, m in modules if isinstance(m, torch.nn.Embedding | Quantized)}
