"""Writes the `quantization_config` of a model's 8-bit layers."""

from typing import Any

import torch
from transformers.quantizers.quantizers_utils import should_convert_module

from rabbet.hf._experts import Experts, is_plain_experts
from rabbet.hf._layers import FloatLinear
from rabbet.hf._read_config import Form
from rabbet.nn._linear import QuantizedLinear
from rabbet.nn._schemes import BLOCK


def describe(model: torch.nn.Module) -> dict[str, Any]:
    """In the "fp8" layout if every layer has block scales, and otherwise compressed-tensors'."""
    floats = []
    groups: dict[Form, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedLinear):
            form = Form(module.scheme, module.input_scale is not None, module._symmetric)
            groups.setdefault(form, []).append(name)
        elif isinstance(module, Experts):
            form = Form(module.scheme, module.down_proj_input_scale is not None)
            groups.setdefault(form, []).append(name)
        elif isinstance(module, FloatLinear):
            floats.append(name)
    if list(groups) == [Form("float8_block")]:
        floats += [name for name, module in model.named_modules() if is_plain_experts(module)]
        config = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": [],
        }
        leave_float(config, floats, groups[Form("float8_block")])
        return config

    formats = {_format(form) for form in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": next(iter(formats)) if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": floats,
        "config_groups": {
            f"group_{index}": {"targets": names if len(groups) > 1 else ["Linear"]}
            | ({"format": _format(form)} if len(formats) > 1 else {})
            | _group(form)
            for index, (form, names) in enumerate(groups.items())
        },
    }


def leave_float(config: dict[str, Any], names: list[str], quantised: list[str]) -> None:
    """Add names to the config's list of float layers, in a way that matches none of `quantised`."""
    if config["quant_method"] == "fp8":
        listed = config["modules_to_not_convert"]
        # transformers takes an entry for a prefix, so that a router `gate` would cover `gate_proj`.
        names = [
            name
            if all(should_convert_module(q, [name]) for q in quantised if name in q)
            else f"{name}$"
            for name in names
        ]
    else:
        listed = config["ignore"]
    known = set(listed)
    listed += [name for name in names if name not in known]


def _format(form: Form) -> str:
    return "int-quantized" if form.scheme == "int8" else "float-quantized"


def _group(form: Form) -> dict[str, Any]:
    common = {"num_bits": 8, "type": "int" if form.scheme == "int8" else "float"}
    weights = common | {"symmetric": True, "strategy": "channel", "dynamic": False}
    inputs = common | {
        "symmetric": form.symmetric,
        "strategy": "tensor" if form.static else "token",
        "dynamic": not form.static,
    }
    if form.scheme == "float8_block":
        weights |= {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
        inputs |= {"strategy": "group", "group_size": BLOCK}
    return {"weights": weights, "input_activations": inputs}
