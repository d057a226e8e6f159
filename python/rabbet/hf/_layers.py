"""Which float layers an 8-bit one can stand in for."""

import collections
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers.pytorch_utils import Conv1D

FloatLinear = torch.nn.Linear | Conv1D

_FALCON_LINEAR = ("transformers.models.falcon.modeling_falcon", "FalconLinear")
_LORA_LINEAR = ("peft.tuners.lora.layer", "Linear")


def is_plain_linear(module: torch.nn.Module) -> TypeGuard[FloatLinear]:
    """Whether the module is known to compute a product plus a bias, and no more."""
    # MultiheadAttention marks with this class a layer whose weight it reads without calling it.
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return False
    kind = type(module)
    # Falcon's own class differs only in rounding the product before it adds the bias.
    if (kind.__module__, kind.__name__) == _FALCON_LINEAR:
        return True
    return kind.forward in (torch.nn.Linear.forward, Conv1D.forward)


def weight_by_output(layer: FloatLinear) -> torch.Tensor:
    """The weight as an [out_features, in_features] view."""
    weight = layer.weight.detach()
    return weight.T if isinstance(layer, Conv1D) else weight


def _is_from_peft(module: torch.nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def base_layers(model: torch.nn.Module) -> Iterator[tuple[str, FloatLinear, bool]]:
    """The model's own plain linear layers, without those that belong to peft's adapters.

    Each comes with its name, and with whether its adapter, if it has one, can do without the float
    weight. That is known only of plain LoRA, and of any LoRA that is merged already.
    """
    modules: dict[str, Any] = dict(model.named_modules())
    for name, module in modules.items():
        if not is_plain_linear(module):
            continue
        parts = name.split(".")
        path = [(modules[".".join(parts[:depth])], part) for depth, part in enumerate(parts)]
        adapters = [(owner, part) for owner, part in path if _is_from_peft(owner)]
        if all(part in ("base_model", "model", "base_layer") for _, part in adapters):
            wrappers = [owner for owner, part in adapters if part == "base_layer"]
            yield name, module, all(map(_only_calls_its_base, wrappers))


def _only_calls_its_base(adapter: Any) -> bool:
    is_lora = (type(adapter).__module__, type(adapter).__name__) == _LORA_LINEAR
    return is_lora and (adapter.merged or not adapter.lora_variant)


def routers(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The modules that choose among experts, where a small error changes the whole result."""
    return {
        module
        for block in model.modules()
        if isinstance(getattr(block, "experts", None), torch.nn.Module)
        for name, child in block.named_children()
        if name in ("gate", "router")
        for module in child.modules()
    }


def tied_modules(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The modules with a parameter that the model holds under more than one name."""
    uses = collections.Counter(
        id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)
    )
    return {
        module
        for module in model.modules()
        if any(
            uses[id(parameter)] > 1
            for name, parameter in module.named_parameters(recurse=False)
            if name == "weight" or not is_plain_linear(module)
        )
    }
