"""Which float layers an Int8Linear can stand in for."""

import collections
from typing import TypeGuard

import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers.pytorch_utils import Conv1D

FloatLinear = torch.nn.Linear | Conv1D

_FALCON_LINEAR = ("transformers.models.falcon.modeling_falcon", "FalconLinear")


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
