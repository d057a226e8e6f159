"""Linear layers whose weights and inputs are signs: one to train, and one to serve."""

import math
from typing import Any

import torch
from torch import Tensor

from rabbet import bits
from rabbet._torch import gradients, private
from rabbet.nn import _stored
from rabbet.nn._autograd import RowWise, needs_autograd, run, zero_with_derivative
from rabbet.nn._checks import check_features, check_float

_MAX_IN_FEATURES = 2**24


def _check_input(name: str, x: Tensor, in_features: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: x is of type {type(x).__name__}; expected a tensor.")
    check_float(name, "x", x.dtype)
    # Packing would hide a width that is wrong by less than a byte.
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(f"{name}: x has shape {tuple(x.shape)}; expected (..., {in_features}).")


def add_bias(sums: Tensor, bias: Tensor | None) -> Tensor:
    return sums if bias is None else sums.add_(bias)


def _linear(x: Tensor, weight: Tensor, k: int, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The product of packed operands, rounded to `dtype`, with the bias added after that."""
    if x.dim() == 1:
        return _linear(x[None], weight, k, bias, dtype)[0].clone()
    if bias is not None and bias.dtype == dtype == torch.float32:
        # float32 holds every sum, so adding inside the product rounds no differently.
        y: Tensor = bits.matmul_packed(x, weight, k, out_dtype=dtype, bias=bias)
        return y
    return add_bias(bits.matmul_packed(x, weight, k, out_dtype=dtype), bias)


def _signs(values: Tensor, dtype: torch.dtype) -> Tensor:
    one = torch.ones((), dtype=dtype, device=values.device)
    return torch.where(values > 0, one, -one)


def _differentiable_signs(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The signs, with the estimator's derivative: 1 where the magnitude is at most 1, else 0."""
    passed = torch.where(values.abs() <= 1, values, 0)
    return _signs(values, dtype) + zero_with_derivative(passed).to(dtype)


def _binary_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _linear(bits.pack(x), bits.pack(weight), weight.shape[1], bias, x.dtype)


def _zeros_with_derivatives(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # float32 holds every sum, and so keeps this copy of the result finite.
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        sums = _differentiable_signs(x, wide) @ _differentiable_signs(weight, wide).T
    return zero_with_derivative(sums if bias is None else sums + bias)


class _StraightThrough(RowWise):
    forward = staticmethod(_binary_linear)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = math.prod(x.shape[:-1])
        grad_rows = grad.reshape(rows, weight.shape[0])
        grad_x = grad_weight = grad_bias = None
        # Grad mode is on here only if this gradient may be differentiated in turn.
        signs = _differentiable_signs if torch.is_grad_enabled() else _signs
        if ctx.needs_input_grad[0]:
            grad_x = torch.where(x.abs() <= 1, grad @ signs(weight, grad.dtype), 0)
        if ctx.needs_input_grad[1]:
            x_signs = signs(x, grad.dtype).reshape(rows, weight.shape[1])
            grad_weight = torch.where(weight.abs() <= 1, grad_rows.T @ x_signs, 0)
        if ctx.needs_input_grad[2]:
            grad_bias = grad_rows.sum(0)
        return grad_x, grad_weight, grad_bias


def _frozen_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    threshold: Tensor | None,
    flip: Tensor | None,
    k: int,
    dtype: torch.dtype,
) -> Tensor:
    packed = bits.pack(x) if x.is_floating_point() else x
    if threshold is None:
        return _linear(packed, weight, k, bias, dtype)
    signs: Tensor = bits.matmul_packed(packed, weight, k, threshold=threshold, flip=flip)
    return signs


class _Frozen(RowWise):
    """`_frozen_linear` for `vmap`. Its arguments are detached, so it has no backward pass."""

    forward = staticmethod(_frozen_linear)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)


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
        check_features("rabbet.nn.BinaryLinear", in_features, out_features, _MAX_IN_FEATURES)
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
        arguments = x, self.weight, self.bias
        if needs_autograd(*arguments):
            return run(_StraightThrough, _binary_linear, _zeros_with_derivatives, *arguments)
        return _binary_linear(*arguments)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


class FrozenBinaryLinear(torch.nn.Module):
    """A `BinaryLinear` for inference, as `freeze_binary` makes it.

    It gives no gradient, and warns if its input asks for one.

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
        # This empty tensor records the module's float dtype, through .to(dtype) too.
        self.register_buffer("_like", layer.weight.new_empty(0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        op = "rabbet.nn.FrozenBinaryLinear"
        if not self.takes_bits:
            _check_input(op, x, self.in_features)
        elif x.is_floating_point():
            raise TypeError(f"{op}: x has dtype {x.dtype}; expected the previous layer's uint8.")
        # With a third axis, BatchNorm1d would have normalised along the second.
        if self.threshold is not None and x.dim() != 2:
            raise ValueError(
                f"{op}: x has shape {tuple(x.shape)}; expected (batch, {self.in_features}), since "
                "a batch norm is folded into this layer."
            )
        bias, dtype = self.bias, self._like.dtype if self.takes_bits else x.dtype
        arguments = x, self.weight, bias, self.threshold, self.flip, self.in_features, dtype
        if needs_autograd(x, bias):
            gradients.refuse_tangents(op, x, bias)
            gradients.warn_if_needed(op, x, bias)
            # TorchScript cannot save a graph that calls back into Python.
            if not private.in_jit_trace():
                return run(_Frozen, _frozen_linear, None, *arguments)
        return _frozen_linear(*arguments)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        op = "rabbet.nn.FrozenBinaryLinear.load_state_dict"
        tensors = _stored.incoming(self, state_dict, prefix)
        _stored.check_integers(op, prefix, self, tensors)
        if (weight := tensors.get("weight")) is not None and not weight.is_meta:
            # The product counts the spare bits of each row's last byte too.
            used = bits.pack(torch.ones(self.in_features, device=weight.device))[-1:]
            if (weight[:, -1:].to(torch.uint8) & ~used).any():
                raise ValueError(
                    f"{op}: {prefix}weight has bits set past its {self.in_features} features; "
                    "expected the weight of a layer with as many."
                )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"takes_bits={self.takes_bits}, gives_bits={self.threshold is not None}"
        )
