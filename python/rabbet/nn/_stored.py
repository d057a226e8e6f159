"""Checks on the stored tensors of a quantised layer, which PyTorch would load without a word."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def incoming(layer: torch.nn.Module, state: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
    """The layer's buffers as they would be after loading `state`, but in their stored dtypes.

    A tensor of the wrong shape is left out, since PyTorch reports that itself.
    """
    pairs = (
        (name, own, state.get(prefix + name, own))
        for name, own in layer.named_buffers(recurse=False)
    )
    return {name: new for name, own, new in pairs if getattr(new, "shape", None) == own.shape}


def check_integers(
    op: str, prefix: str, layer: torch.nn.Module, tensors: Mapping[str, Tensor]
) -> None:
    """Refuse values that would be truncated on their way into an integer buffer."""
    for name, tensor in tensors.items():
        dtype = getattr(layer, name).dtype
        if dtype.is_floating_point or tensor.dtype == dtype or tensor.is_meta:
            continue
        if not torch.equal(tensor.to(dtype).double(), tensor.double()):
            raise ValueError(
                f"{op}: {prefix}{name} has values that {dtype} cannot hold; expected a tensor of "
                "that dtype."
            )


def check_scales(op: str, prefix: str, tensors: Mapping[str, Tensor]) -> None:
    """Refuse scales with which an 8-bit layer would give NaN, or silently lose a row of weights."""
    real = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
    if "weight_scale" in real:
        scale = real["weight_scale"].float().flatten()
        bad, zero = ~scale.isfinite(), scale == 0
        if "weight" in real and zero.any():
            bad |= zero & (real["weight"] != 0).any(1).to(scale.device)
        if bad.any():
            row = int(bad.nonzero()[0])
            raise ValueError(
                f"{op}: {prefix}weight_scale is {scale[row].item()} in row {row}; expected a "
                "finite float32, and 0 only for a row of weights that are all 0."
            )
    if "input_scale" in real and not 0 < real["input_scale"].float().item() < torch.inf:
        raise ValueError(
            f"{op}: {prefix}input_scale is {real['input_scale'].item()}; expected a finite "
            "number above 0."
        )
