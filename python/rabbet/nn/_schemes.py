"""The three ways in which a layer holds 8-bit weights [..., N, K].

| scheme | weights | their scales | activations have a scale for each |
|---|---|---|---|
| `"int8"` | int8 | [..., N, 1] | token |
| `"float8"` | float8 | [..., N, 1] | token |
| `"float8_block"` | float8 | [..., ceil(N / 128), ceil(K / 128)] | 128 features of a token |

A weight's N rows may be several equal `parts`, such as a gate and an up projection. Checkpoints
store those apart, so the blocks start anew in each.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from rabbet import quant
from rabbet._torch import private

BLOCK = 128
DTYPES = {"int8": torch.int8, "float8": torch.float8_e4m3fn, "float8_block": torch.float8_e4m3fn}


def scale_shape(shape: Sequence[int], scheme: str, parts: int = 1) -> tuple[int, ...]:
    *stack, rows, columns = shape
    if scheme == "float8_block":
        return (*stack, parts * math.ceil(rows / parts / BLOCK), math.ceil(columns / BLOCK))
    return (*stack, rows, 1)


def input_block(scheme: str) -> tuple[int, int] | None:
    """The `block` with which the quantisers prepare a layer's input."""
    return (1, BLOCK) if scheme == "float8_block" else None


def quantize_weight(weight: Tensor, scheme: str, parts: int = 1) -> tuple[Tensor, Tensor]:
    block = (BLOCK, BLOCK) if scheme == "float8_block" else None
    split = _split(weight.detach().contiguous(), parts)
    q, scale, _ = quant.quantize(split, dtype=DTYPES[scheme], block=block)
    # Unlike a view, the detached tensors may later be written to in any grad mode.
    return q.flatten(-3, -2).detach(), scale.flatten(-3, -2).contiguous().detach()


def dequantize(weight: Tensor, scale: Tensor, dtype: torch.dtype, parts: int = 1) -> Tensor:
    """The weights that these stand for. The scales' shape tells whether they are for blocks."""
    rows, columns = weight.shape[-2:]
    if scale.shape[-2:] == (rows, 1):
        return _scaled(weight.to(dtype), scale)
    by_row = _split(scale, parts).repeat_interleave(BLOCK, -2)[..., : rows // parts, :]
    padded = torch.nn.functional.pad(weight.to(dtype), (0, -columns % BLOCK))
    scaled = _scaled(padded.unflatten(-1, (-1, BLOCK)), by_row.flatten(-3, -2)[..., None])
    return scaled.flatten(-2)[..., :columns]


def _split(matrix: Tensor, parts: int) -> Tensor:
    return torch.unflatten(matrix, -2, (parts, matrix.shape[-2] // parts))


def _scaled(own: Tensor, scale: Tensor) -> Tensor:
    if private.in_func_transform():
        # vmap may have given only the scales a batch axis, which rules out working in place.
        return (own * scale).to(own.dtype)
    return own.mul_(scale)


class Quantized(torch.nn.Module):
    """A module with 8-bit weights. Casts such as `.half()` leave those and their scales alone."""

    scheme: str
    _weights: ClassVar[Mapping[str, int]]
    """The name of each weight, and its `parts`. Its scales have that name with `_scale` added."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Every move and every cast of a module comes through here.
        fixed = {
            id(tensor)
            for name, tensor in self._buffers.items()
            if name in self._weights or name.endswith(("_scale", "_zero_point"))
        }

        def keep_dtype(tensor: Tensor) -> Tensor:
            if id(tensor) not in fixed:
                return fn(tensor)
            # An empty tensor shows what the cast would do, without a float copy of the weights.
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        super()._apply(keep_dtype, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        return self
