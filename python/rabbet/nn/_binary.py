"""Linear layers whose weights and inputs are signs: one to train, and one to serve."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from rabbet import bits

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_IN_FEATURES = 2**24


def _check_input(name: str, x: Tensor, in_features: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: x is of type {type(x).__name__}; expected a tensor.")
    if x.dtype not in _FLOATS:
        raise TypeError(
            f"{name}: x has dtype {x.dtype}; expected float16, bfloat16, float32 or float64."
        )
    # Packing would hide a width that is wrong by less than a byte.
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(f"{name}: x has shape {tuple(x.shape)}; expected (..., {in_features}).")


def add_bias(sums: Tensor, bias: Tensor | None) -> Tensor:
    return sums if bias is None else sums.add_(bias)


def _linear(x: Tensor, weight: Tensor, k: int, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """From packed operands: the sums rounded to `dtype`, and then `add_bias`."""
    if x.dim() == 1:
        return _linear(x[None], weight, k, bias, dtype)[0].clone()
    if bias is not None and bias.dtype == dtype == torch.float32:
        # float32 holds every sum, so adding inside the product rounds no differently.
        y: Tensor = bits.matmul_packed(x, weight, k, out_dtype=dtype, bias=bias)
        return y
    return add_bias(bits.matmul_packed(x, weight, k, out_dtype=dtype), bias)


def _signs(values: Tensor, dtype: torch.dtype) -> Tensor:
    signs: Tensor = bits.unpack(bits.pack(values), values.shape[-1], dtype)
    return signs


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _linear(bits.pack(x), bits.pack(weight), weight.shape[1], bias, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = math.prod(x.shape[:-1])
        grad_rows = grad.reshape(rows, weight.shape[0])
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = torch.where(x.abs() <= 1, grad @ _signs(weight, grad.dtype), 0)
        if ctx.needs_input_grad[1]:
            x_signs = _signs(x, grad.dtype).reshape(rows, weight.shape[1])
            grad_weight = torch.where(weight.abs() <= 1, grad_rows.T @ x_signs, 0)
        if ctx.needs_input_grad[2]:
            grad_bias = grad_rows.sum(0)
        return grad_x, grad_weight, grad_bias


class BinaryLinear(torch.nn.Module):
    """`sign(x) @ sign(weight).T + bias`, computed on bits. The sign of 0 and of NaN is -1.

    It trains by the straight-through estimator: a gradient passes through the sign of each element
    of `x` and `weight` whose magnitude is at most 1. The input is float [..., in_features], and the
    result has its dtype, under autocast too.

    Attributes:
        weight: The float latent weights, [out_features, in_features], initialised as `nn.Linear`'s.
        bias: [out_features], or `None`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        op = "rabbet.nn.BinaryLinear"
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, numbers.Integral):
                raise TypeError(f"{op}: {name} is {size!r}; expected an int.")
            if size < 0:
                raise ValueError(f"{op}: {name} is {size}; expected 0 or more.")
        if in_features > _MAX_IN_FEATURES:
            raise ValueError(
                f"{op}: in_features is {in_features}; expected at most {_MAX_IN_FEATURES}."
            )
        super().__init__()
        self.in_features = int(in_features)
        self.out_features = int(out_features)
        weight = torch.empty(out_features, in_features, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.bias: torch.nn.Parameter | None
        self.register_parameter(
            "bias", torch.nn.Parameter(weight.new_empty(out_features)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(self.in_features, 1))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        _check_input("rabbet.nn.BinaryLinear", x, self.in_features)
        apply: Any = _StraightThrough.apply
        y: Tensor = apply(x, self.weight, self.bias)
        return y

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


class FrozenBinaryLinear(torch.nn.Module):
    """A `BinaryLinear` for inference, as `freeze_binary` makes it.

    Attributes:
        weight: The packed signs, uint8 [out_features, ceil(in_features / 8)].
        bias: [out_features], or `None`.
        threshold: int32 [out_features] if a norm is folded in, else `None`. The layer then gives
            the next one's packed input, `(sum >= threshold) != flip`, with the bias folded in too.
        flip: bool [out_features], with `threshold`.
        takes_bits: Whether the input is such a layer's result. With no float input to follow, the
            result has the module's own dtype.
    """

    weight: Tensor
    bias: Tensor | None
    threshold: Tensor | None
    flip: Tensor | None
    _like: Tensor

    def __init__(self, layer: BinaryLinear) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.takes_bits = False
        self.register_buffer("weight", bits.pack(layer.weight.detach()))
        self.register_buffer("bias", None if layer.bias is None else layer.bias.detach())
        self.register_buffer("threshold", None)
        self.register_buffer("flip", None)
        # Empty, and there to follow .to(dtype).
        self.register_buffer("_like", layer.weight.new_empty(0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        op = "rabbet.nn.FrozenBinaryLinear"
        if not self.takes_bits:
            _check_input(op, x, self.in_features)
        packed = x if self.takes_bits else bits.pack(x)
        if self.threshold is None:
            dtype = self._like.dtype if self.takes_bits else x.dtype
            return _linear(packed, self.weight, self.in_features, self.bias, dtype)
        # With a third axis, BatchNorm1d would have normalised along the second.
        if x.dim() != 2:
            raise ValueError(
                f"{op}: x has shape {tuple(x.shape)}; expected (batch, {self.in_features}), since "
                "a batch norm is folded into this layer."
            )
        signs: Tensor = bits.matmul_packed(
            packed, self.weight, self.in_features, threshold=self.threshold, flip=self.flip
        )
        return signs

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"takes_bits={self.takes_bits}, gives_bits={self.threshold is not None}"
        )
