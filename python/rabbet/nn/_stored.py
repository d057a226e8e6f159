"""Checks on the stored tensors of a quantised layer, which PyTorch would load without a word."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rabbet.nn._schemes import Quantized, dequantize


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


def check_state(op: str, layer: Quantized, state: Mapping[str, Any], prefix: str) -> None:
    """All that an 8-bit layer asks of a state dict before it loads it."""
    for name in layer._weights:
        # PyTorch would round a float weight to the buffer's dtype, with no regard for the scales.
        weight, own = state.get(prefix + name), getattr(layer, name)
        if isinstance(weight, Tensor) and weight.dtype != own.dtype:
            raise TypeError(
                f"{op}: {prefix}{name} has dtype {weight.dtype}; expected "
                f"{str(own.dtype).removeprefix('torch.')}. Quantise a float layer with from_float."
            )
    tensors = incoming(layer, state, prefix)
    check_integers(op, prefix, layer, tensors)
    check_scales(op, prefix, layer, tensors)


def check_scales(
    op: str, prefix: str, layer: Quantized, tensors: Mapping[str, Tensor] | None = None
) -> None:
    """Refuse scales with which an 8-bit layer would give NaN, or silently lose some weights.

    Args:
        tensors: To check in place of the layer's own.
    """
    tensors = dict(layer.named_buffers(recurse=False)) if tensors is None else tensors
    real = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
    for name, parts in layer._weights.items():
        if f"{name}_scale" in real:
            scale = real[f"{name}_scale"].float()
            _check_weight_scale(op, f"{prefix}{name}_scale", real.get(name), scale, parts)
    for name, scale in real.items():
        if name.endswith("input_scale"):
            bad = scale[~((scale.float() > 0) & scale.float().isfinite())]
            if len(bad):
                raise ValueError(
                    f"{op}: {prefix}{name} is {bad[0].item()}; expected a finite number above 0."
                )


def _check_weight_scale(
    op: str, name: str, weight: Tensor | None, scale: Tensor, parts: int
) -> None:
    bad, zero = ~scale.isfinite(), scale == 0
    if bad.any():
        place = bad.nonzero()[0].tolist()
        value = scale[tuple(place)].item()
    elif weight is not None and zero.any():
        lost = dequantize(weight, zero.to(weight.device), torch.bfloat16, parts).nonzero()
        if len(lost) == 0:
            return
        place, value = lost[0].tolist(), 0.0
    else:
        return
    raise ValueError(
        f"{op}: {name} is {value} in row {place[-2]}; expected a finite float32, and 0 only for "
        "weights that are all 0."
    )
