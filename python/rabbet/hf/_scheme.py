"""Reads and writes the `quantization_config` of the compressed-tensors layout."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any

import torch

from rabbet.hf._layers import FloatLinear
from rabbet.nn import Int8Linear

_OP = "rabbet.hf.load_w8a8"
_ROOT = "quantization_config"

# What the layout means by a field of `weights` or `input_activations` that is left out.
_DEFAULTS = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}


@dataclasses.dataclass(frozen=True)
class Activations:
    """How a layer quantises its input: with one stored scale, or with a new one for each token."""

    static: bool
    symmetric: bool


@dataclasses.dataclass(frozen=True)
class Scheme:
    """Which layers a config quantises, and how."""

    targets: dict[str, Activations]
    ignore: list[str]

    def activations(
        self, names: list[str], layer: FloatLinear, is_float: bool
    ) -> Activations | None:
        """How the layer quantises its input, or `None` if the config leaves the layer float.

        Args:
            names: Each name that the config may use for the layer: the model's, and stored ones.
            is_float: Whether its stored weight is float. That decides when the config quantises
                the layer under one name and not under another.
        """
        # Conv1D is stored as a Linear is, and goes by that name too.
        classes = {"Linear", *(base.__name__ for base in type(layer).__mro__)}

        def matches(entries: Iterable[str], names: list[str]) -> list[str]:
            """In compressed-tensors' order: names, patterns, then classes, each kind sorted."""
            entries = sorted(entries)
            patterns = (entry for entry in entries if entry.startswith("re:"))
            return [
                *(entry for entry in entries if entry in names),
                *(entry for entry in patterns if any(re.match(entry[3:], n) for n in names)),
                *(entry for entry in entries if entry in classes),
            ]

        chosen = [n for n in names if matches(self.targets, [n]) and not matches(self.ignore, [n])]
        if not chosen or (is_float and chosen != names):
            return None
        return self.targets[matches(self.targets, chosen)[0]]

    def layer_names(self) -> set[str]:
        """The entries that may be names of layers."""
        return {entry for entry in (*self.targets, *self.ignore) if not entry.startswith("re:")}


def read_scheme(config: Any) -> Scheme:
    """Raises a ValueError that names the field, for anything that Int8Linear does not compute."""
    _expect_object(_ROOT, config, "that of a compressed-tensors W8A8 model")
    _expect(_ROOT, config, "quant_method", "compressed-tensors")
    groups = config.get("config_groups")
    _expect_object(f"{_ROOT}.config_groups", groups, "one group or more")
    targets: dict[str, Activations] = {}
    for name, group in groups.items():
        path = f"{_ROOT}.config_groups.{name}"
        activations = _read_group(path, group)
        targets |= dict.fromkeys(_read_names(f"{path}.targets", group.get("targets")), activations)

    _expect(_ROOT, config, "format", "int-quantized")
    # Early writers of the layout called a finished int8 model frozen.
    _expect(_ROOT, config, "quantization_status", "compressed", "frozen")
    _expect(_ROOT, config, "kv_cache_scheme", None)
    _expect(_ROOT, config, "transform_config", None, {})
    sparsity = config.get("sparsity_config")
    if not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
        _expect(_ROOT, config, "sparsity_config", None, {})
    return Scheme(targets, _read_names(f"{_ROOT}.ignore", config.get("ignore") or []))


def _read_group(path: str, group: Any) -> Activations:
    _expect_object(path, group, "an object with targets, weights and input_activations")
    weights_path, inputs_path = f"{path}.weights", f"{path}.input_activations"

    weights = _read_int8(weights_path, group.get("weights"), "channel", "tensor")
    _expect(weights_path, weights, "symmetric", True)
    _expect(weights_path, weights, "dynamic", False)

    inputs = _read_int8(inputs_path, group.get("input_activations"), "token", "tensor")
    _expect(inputs_path, inputs, "symmetric", True, False)
    static = inputs["strategy"] == "tensor"
    if inputs["dynamic"] != (not static):
        raise _refusal(
            f"{inputs_path}.dynamic",
            inputs["dynamic"],
            f'{json.dumps(not static)} with strategy "{inputs["strategy"]}"',
        )

    _expect(path, group, "output_activations", None)
    _expect(path, group, "format", None, "int-quantized")
    return Activations(static, bool(inputs["symmetric"]))


def _read_int8(path: str, given: Any, *strategies: str) -> dict[str, Any]:
    _expect_object(path, given, "an 8-bit integer scheme")
    fields: dict[str, Any] = _DEFAULTS | given
    _expect(path, fields, "num_bits", 8)
    _expect(path, fields, "type", "int")
    _expect(path, fields, "strategy", *strategies)
    # -1 is the layout's other way to say that a group is a whole channel.
    _expect(path, fields, "group_size", None, -1)
    _expect(path, fields, "block_structure", None)
    return fields


def _read_names(path: str, entries: Any) -> list[str]:
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise _refusal(path, entries, "a list of module names, class names and re: patterns")
    for entry in entries:
        if entry.startswith("re:"):
            try:
                re.compile(entry[3:])
            except re.error as error:
                raise _refusal(path, entries, f"a valid pattern in {entry!r} ({error})") from error
    return entries


def _expect(path: str, fields: dict[str, Any], name: str, *accepted: object) -> None:
    if fields.get(name) not in accepted:
        raise _refusal(f"{path}.{name}", fields.get(name), " or ".join(map(json.dumps, accepted)))


def _expect_object(path: str, value: object, expected: str) -> None:
    if not isinstance(value, dict) or not value:
        raise _refusal(path, value, expected)


def _refusal(path: str, value: object, expected: str) -> ValueError:
    found = "missing or null" if value is None else json.dumps(value, default=repr)
    return ValueError(f"{_OP}: {path} is {found}; expected {expected}.")


def describe(model: torch.nn.Module) -> dict[str, Any]:
    """The `quantization_config` of the layers that the model has now."""
    ignore = []
    groups: dict[Activations, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Int8Linear):
            activations = Activations(module.input_scale is not None, module._symmetric)
            groups.setdefault(activations, []).append(name)
        elif isinstance(module, FloatLinear):
            ignore.append(name)
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "ignore": ignore,
        "config_groups": {
            f"group_{index}": {
                "targets": names if len(groups) > 1 else ["Linear"],
                "weights": _int8_fields("channel", symmetric=True),
                "input_activations": _int8_fields(
                    "tensor" if activations.static else "token", symmetric=activations.symmetric
                ),
            }
            for index, (activations, names) in enumerate(groups.items())
        },
    }


def _int8_fields(strategy: str, *, symmetric: bool) -> dict[str, Any]:
    return {
        "num_bits": 8,
        "type": "int",
        "symmetric": symmetric,
        "strategy": strategy,
        "dynamic": strategy == "token",
    }
