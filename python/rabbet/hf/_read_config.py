"""Reads a `quantization_config`, in the layout of compressed-tensors or in the "fp8" one."""

import dataclasses
import json
import re
from collections.abc import Collection
from typing import Any

from transformers.quantizers.quantizers_utils import should_convert_module

from rabbet.nn._schemes import BLOCK

_OP = "rabbet.hf.load_w8a8"
_ROOT = "quantization_config"

# What compressed-tensors means by a field of `weights` or `input_activations` that is left out.
_DEFAULTS = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
_TYPES_BY_FORMAT = {
    "int-quantized": ("int",),
    "float-quantized": ("float",),
    "naive-quantized": ("int", "float"),
    "mixed-precision": ("int", "float"),
}


@dataclasses.dataclass(frozen=True)
class Form:
    """How a layer is quantised."""

    scheme: str
    static: bool = False
    """Whether its input has one stored scale, in place of new ones for each token."""
    symmetric: bool = True


# A group may be just a list of targets, under one of these names.
_PRESETS = {
    "W8A8": Form("int8"),
    "INT8": Form("int8"),
    "FP8": Form("float8", static=True),
    "FP8_DYNAMIC": Form("float8"),
    "FP8_BLOCK": Form("float8_block"),
}


class _Entries:
    """Names of modules, `re:` patterns and names of classes."""

    def __init__(self, entries: Collection[str]) -> None:
        self.names = {entry for entry in entries if not entry.startswith("re:")}
        self.patterns = sorted(set(entries) - self.names)

    def first_match(self, names: list[str], classes: set[str]) -> str | None:
        """In compressed-tensors' order: names, patterns, then classes, each kind sorted."""
        matches = [
            *sorted(self.names.intersection(names)),
            *(entry for entry in self.patterns if any(re.match(entry[3:], n) for n in names)),
            *sorted(self.names & classes),
        ]
        return matches[0] if matches else None


class CompressedTensors:
    """Which layers a config quantises, and how."""

    scale_suffix = "_scale"

    def __init__(self, forms: dict[str, Form], ignore: list[str]) -> None:
        self._forms, self._targets, self._ignore = forms, _Entries(forms), _Entries(ignore)
        self.layer_names = self._targets.names | self._ignore.names
        """The entries that may be names of layers."""

    def form(self, _model: Any, names: list[str], layer: object, is_float: bool) -> Form | None:
        """How the layer is quantised, or `None` if the config leaves it float.

        Args:
            names: Each name that the config may use for the layer: the model's, and stored ones.
            is_float: Whether its stored weight is float. That decides when the config quantises
                the layer under one name and not under another.
        """
        # Conv1D and experts are stored as a Linear is, and go by that name too.
        classes = {"Linear", *(base.__name__ for base in type(layer).__mro__)}
        chosen = [
            name
            for name in names
            if self._targets.first_match([name], classes)
            and not self._ignore.first_match([name], classes)
        ]
        target = self._targets.first_match(chosen, classes)
        if target is None or not chosen or (is_float and chosen != names):
            return None
        return self._forms[target]


class Float8Blocks:
    """The same for `"quant_method": "fp8"`, which lists only the layers that stay float."""

    scale_suffix = "_scale_inv"

    def __init__(self, floats: list[str] | None) -> None:
        self._floats = floats
        self.layer_names = set(floats or ())

    def form(self, model: Any, names: list[str], layer: object, is_float: bool) -> Form | None:
        if self._floats is None and layer is model.get_output_embeddings():
            return None
        if is_float:
            floats = [*(self._floats or ()), *(model._keep_in_fp32_modules or ())]
            is_converted = all(self._converts(name, floats) for name in names)
        else:
            is_converted = any(self._converts(name, self._floats or []) for name in names)
        return Form("float8_block") if is_converted else None

    @staticmethod
    def _converts(name: str, floats: list[str]) -> bool:
        # A model has more entries than `re` caches patterns for, and most can be told without one.
        likely = [entry for entry in floats if entry in name or not _is_plain_name(entry)]
        return bool(should_convert_module(name, likely))


def _is_plain_name(entry: str) -> bool:
    return entry.replace(".", "").replace("_", "").isalnum()


Layout = CompressedTensors | Float8Blocks


def find_config(config: Any) -> Any:
    """A model config's `quantization_config`, wherever older writers have put it."""
    _expect("config", vars(config), "expert_dtype", None, "fp8")
    found = getattr(config, _ROOT, None) or getattr(config, "compression_config", None)
    if isinstance(found, dict) and isinstance(found.get(_ROOT), dict):
        return found | found[_ROOT]
    return found


def read_layout(config: Any) -> Layout:
    """Raises a ValueError that names the field, for anything that rabbet does not compute."""
    _expect_object(_ROOT, config, "that of a W8A8 model")
    config = {"quant_method": "compressed-tensors"} | config
    _expect(_ROOT, config, "quant_method", "compressed-tensors", "fp8")
    _expect(_ROOT, config, "expert_dtype", None, "fp8")
    return (_read_fp8 if config["quant_method"] == "fp8" else _read_compressed_tensors)(config)


def _read_fp8(config: dict[str, Any]) -> Float8Blocks:
    defaults = {"weight_block_size": [BLOCK, BLOCK], "activation_scheme": "dynamic"}
    config = _lowered(defaults | config, "activation_scheme")
    _expect(_ROOT, config, "weight_block_size", [BLOCK, BLOCK], (BLOCK, BLOCK))
    _expect(_ROOT, config, "activation_scheme", "dynamic")
    _expect(_ROOT, config, "fmt", None, "e4m3")
    _expect(_ROOT, config, "scale_fmt", None, "float", "ue8m0")
    _expect(_ROOT, config, "modules_to_convert", None, [])
    for field in ("modules_to_not_convert", "ignored_layers"):
        if config.get(field) is not None:
            return Float8Blocks(_read_names(f"{_ROOT}.{field}", config[field], mark=""))
    return Float8Blocks(None)


def _read_compressed_tensors(config: dict[str, Any]) -> CompressedTensors:
    groups = config.get("config_groups")
    _expect_object(f"{_ROOT}.config_groups", groups, "one group or more")
    forms: dict[str, Form] = {}
    for name, group in config["config_groups"].items():
        path = f"{_ROOT}.config_groups.{name}"
        if isinstance(group, list) and name.upper() in _PRESETS:
            forms |= dict.fromkeys(_read_names(path, group), _PRESETS[name.upper()])
        else:
            form = _read_group(path, group, str(config.get("format")))
            forms |= dict.fromkeys(_read_names(f"{path}.targets", group.get("targets")), form)

    _expect(_ROOT, config, "format", *_TYPES_BY_FORMAT)
    # Early writers of the layout called a finished model frozen.
    _expect(_ROOT, config, "quantization_status", "compressed", "frozen")
    _expect(_ROOT, config, "kv_cache_scheme", None)
    _expect(_ROOT, config, "transform_config", None, {})
    _expect(_ROOT, config, "moe_sparsity_config", None, {})
    sparsity = config.get("sparsity_config")
    if not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
        _expect(_ROOT, config, "sparsity_config", None, {})
    return CompressedTensors(forms, _read_names(f"{_ROOT}.ignore", config.get("ignore") or []))


def _read_group(path: str, group: Any, overall_format: str) -> Form:
    _expect_object(
        path, group, f"an object with weights, or a preset's name: {', '.join(_PRESETS)}"
    )
    weights_path, inputs_path = f"{path}.weights", f"{path}.input_activations"

    types = _TYPES_BY_FORMAT.get(overall_format, ("int", "float"))
    weights = _read_fields(weights_path, group.get("weights"), *types)
    is_int = weights["type"] == "int"
    _expect(weights_path, weights, "strategy", "channel", "tensor", *([] if is_int else ["block"]))
    has_blocks = weights["strategy"] == "block"
    # -1 is the layout's other way to say that a group is a whole channel.
    _expect(weights_path, weights, "group_size", None, -1)
    blocks = ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}") if has_blocks else (None,)
    _expect(weights_path, weights, "block_structure", *blocks)
    _expect(weights_path, weights, "symmetric", True)
    _expect(weights_path, weights, "dynamic", False)

    inputs = _read_fields(inputs_path, group.get("input_activations"), weights["type"])
    _expect(inputs_path, inputs, "strategy", *(["group"] if has_blocks else ["token", "tensor"]))
    _expect(inputs_path, inputs, "group_size", *([BLOCK] if has_blocks else [None, -1]))
    _expect(inputs_path, inputs, "block_structure", None)
    _expect(inputs_path, inputs, "symmetric", True, *([False] if is_int else []))
    static = inputs["strategy"] == "tensor"
    if inputs["dynamic"] != (not static):
        raise _refusal(
            f"{inputs_path}.dynamic",
            inputs["dynamic"],
            f'{json.dumps(not static)} with strategy "{inputs["strategy"]}"',
        )

    _expect(path, group, "output_activations", None)
    _expect(path, group, "format", None, f"{weights['type']}-quantized", "naive-quantized")
    scheme = "int8" if is_int else "float8_block" if has_blocks else "float8"
    return Form(scheme, static, bool(inputs["symmetric"]))


def _read_fields(path: str, given: Any, *types: str) -> dict[str, Any]:
    _expect_object(path, given, "an 8-bit scheme")
    fields = _lowered(_DEFAULTS | given, "type", "strategy")
    _expect(path, fields, "num_bits", 8)
    _expect(path, fields, "type", *types)
    if fields.get("strategy") is None:
        size = fields.get("group_size")
        fields["strategy"] = "tensor" if size is None else "channel" if size == -1 else "group"
    return fields


def _lowered(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return fields | {n: fields[n].lower() for n in names if isinstance(fields.get(n), str)}


def _read_names(path: str, entries: Any, mark: str = "re:") -> list[str]:
    """`mark` is what the entries that are patterns start with."""
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise _refusal(path, entries, "a list of names and patterns")
    for entry in entries:
        if entry.startswith(mark):
            try:
                re.compile(entry.removeprefix(mark))
            except re.error as error:
                raise _refusal(path, entries, f"a valid pattern in {entry!r} ({error})") from error
    return entries


def _expect(path: str, fields: dict[str, Any], name: str, *accepted: object) -> None:
    if fields.get(name) not in accepted:
        spellings = dict.fromkeys(map(json.dumps, accepted))
        raise _refusal(f"{path}.{name}", fields.get(name), " or ".join(spellings))


def _expect_object(path: str, value: object, expected: str) -> None:
    if not isinstance(value, dict) or not value:
        raise _refusal(path, value, expected)


def _refusal(path: str, value: object, expected: str) -> ValueError:
    found = "missing or null" if value is None else json.dumps(value, default=repr)
    return ValueError(f"{_OP}: {path} is {found}; expected {expected}.")
