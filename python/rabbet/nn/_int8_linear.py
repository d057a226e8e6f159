"""A linear layer with int8 weights and int8 activations."""

import numbers
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from rabbet import quant
from rabbet._torch import gradients, private
from rabbet.nn import _stored
from rabbet.nn._adapters import guard_merging
from rabbet.nn._autograd import RowWise, detached, needs_autograd, run, zero_with_derivative

_NAME = "rabbet.nn.Int8Linear"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"

MAX_IN_FEATURES = 131_071


def _linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    input_zero_point: Tensor | None,
    weight_sums: Tensor | None,
    symmetric: bool,
) -> Tensor:
    q, scale, zero_point = quant.quantize(
        x,
        input_scale,
        None if input_zero_point is None else input_zero_point.int(),
        symmetric=symmetric,
    )
    if input_scale is not None:
        # Rounding with a fixed scale hides NaN and infinity. Adding 0 times each row's sum turns
        # the scale of such a row into NaN, as a computed scale would be.
        scale = scale.add(x.sum(-1, keepdim=True, dtype=torch.float32), alpha=0)
    wide = x.dtype == torch.float64
    out: Tensor = quant.scaled_mm(
        q,
        weight.T,
        scale,
        weight_scale,
        torch.float32 if wide else x.dtype,
        bias,
        zero_point=zero_point,
        b_colsum=weight_sums,
    )
    return out.double() if wide else out


def _dequantize(weight: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Tensor:
    if private.in_func_transform():
        # vmap may have given only the scales a batch axis, which rules out working in place.
        return (weight.to(dtype) * weight_scale).to(dtype)
    return weight.to(dtype).mul_(weight_scale)


class _StraightThrough(RowWise):
    """`_linear`, with the gradients that it would have if the input were not rounded."""

    forward = staticmethod(_linear)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        weights = inputs[1:3]
        ctx.unsaved = ()
        # Autograd refuses to save the tensors of a layer that was made in inference mode.
        if not torch.compiler.is_compiling() and any(t.is_inference() for t in weights):
            ctx.unsaved = weights
        else:
            ctx.save_for_backward(*weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, weight_scale = ctx.unsaved or ctx.saved_tensors
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ _dequantize(weight, weight_scale, grad.dtype)
        if ctx.needs_input_grad[3]:
            grad_bias = grad.flatten(0, -2).sum(0)
        return grad_x, None, None, grad_bias, None, None, None, None


def _zeros_with_derivatives(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, *_others: Any
) -> Tensor:
    zeros = zero_with_derivative(x) @ _dequantize(weight, weight_scale, x.dtype).T
    return zeros if bias is None else zeros + zero_with_derivative(bias)


def _differentiable(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    *others: Any,
) -> Tensor:
    gradients.refuse_tangents(f"{_NAME}, as a function of its scales", weight_scale, input_scale)
    gradients.warn_if_needed(f"{_NAME}, as a function of its scales,", weight_scale, input_scale)
    weight_scale, input_scale = weight_scale.detach(), detached(input_scale)
    arguments = x, weight, weight_scale, bias, input_scale, *others
    if private.in_jit_trace():
        # TorchScript cannot save a graph that calls back into Python.
        gradients.warn_if_needed(f"{_NAME}, under torch.jit.trace,", x, bias)
        return _linear(*map(detached, arguments))
    return run(_StraightThrough, _linear, _zeros_with_derivatives, *arguments)


def _version(tensor: Tensor) -> object:
    """A count of the writes to a tensor, which PyTorch does not keep in inference mode."""
    return None if tensor.is_inference() else private.version_of(tensor)


class Int8Linear(torch.nn.Module):
    """`x @ weight.T + bias`, with the product computed in int8.

    Each token of the input [..., in_features] is quantised as it comes. The result has the input's
    dtype; a float64 one is computed in float32. A call never waits for the device.

    The input's gradient is `grad @ dequantize()`, as if the input were not rounded, so what comes
    before the layer or beside it can be trained. The weight and the scales get none.

    A new layer holds zeros: fill it with `load_state_dict`, or make one with `from_float`.
    `.to(dtype)`, `.half()` and the like convert the bias alone.

    Attributes:
        weight: int8 [out_features, in_features]. `in_features` is at most 131,071.
        weight_scale: float32 [out_features, 1].
        bias: float [out_features], or `None`.
        input_scale: float32 [1] if the layer was loaded with static activations, else `None`.
        input_zero_point: int8 [1] if those are asymmetric too, else `None`.
    """

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    input_scale: Tensor | None
    input_zero_point: Tensor | None

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, numbers.Integral):
                raise TypeError(f"{_NAME}: {name} is {size!r}; expected an int.")
            if size < 0:
                raise ValueError(f"{_NAME}: {name} is {size}; expected 0 or more.")
        if in_features > MAX_IN_FEATURES:
            raise ValueError(
                f"{_NAME}: in_features is {in_features}; expected at most {MAX_IN_FEATURES}."
            )
        super().__init__()
        self.in_features = int(in_features)
        self.out_features = int(out_features)
        self._symmetric = True
        self.register_buffer("weight", torch.zeros(out_features, in_features, dtype=torch.int8))
        self.register_buffer("weight_scale", torch.ones(out_features, 1, dtype=torch.float32))
        self.register_buffer("bias", torch.zeros(out_features) if bias else None)
        self.register_buffer("input_scale", None)
        self.register_buffer("input_zero_point", None)

    @classmethod
    def from_float(cls, linear: torch.nn.Linear) -> Self:
        """A layer with `quantize(linear.weight)` and a copy of the bias, on the same device."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(
                f"{_NAME}.from_float: linear is a {type(linear).__name__}; expected a "
                "torch.nn.Linear."
            )
        if linear.weight.dtype not in _FLOATS:
            raise TypeError(
                f"{_NAME}.from_float: linear has dtype {linear.weight.dtype}; expected "
                f"{_FLOAT_NAMES}."
            )
        return cls._from_weight(linear.weight, linear.bias).train(linear.training)

    @classmethod
    def _from_weight(cls, weight: Tensor, bias: Tensor | None) -> Self:
        with torch.device("meta"):
            layer = cls(weight.shape[1], weight.shape[0], bias is not None)
        layer.weight, layer.weight_scale, _ = quant.quantize(weight.detach().contiguous())
        layer.bias = None if bias is None else bias.detach().clone()
        return layer

    def dequantize(self) -> Tensor:
        """The float32 weight that the layer stands for, [out_features, in_features]."""
        return _dequantize(self.weight, self.weight_scale.detach(), torch.float32)

    @property
    def W_q(self) -> Tensor:  # noqa: N802
        """`weight`, under the name that tells peft to call `dequantize`, as DoRA needs."""
        return self.weight

    def _sum_weights(self) -> None:
        """Keep the sums that a zero point needs, which saves each call a pass over the weights.

        They are kept on the weight tensor, so that they are never used with another one.
        """
        if not self._symmetric:
            sums = self.weight.sum(1, dtype=torch.int32)
            vars(self.weight)["_rabbet_sums"] = sums, _version(self.weight)

    def _weight_sums_if_current(self) -> Tensor | None:
        sums, version = getattr(self.weight, "_rabbet_sums", (None, None))
        return sums if torch.compiler.is_compiling() or version == _version(self.weight) else None

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"{_NAME}: x is a {type(x).__name__}; expected a torch.Tensor.")
        if x.dtype not in _FLOATS:
            raise TypeError(f"{_NAME}: x has dtype {x.dtype}; expected {_FLOAT_NAMES}.")
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(
                f"{_NAME}: x has shape {tuple(x.shape)}; expected (..., {self.in_features})."
            )
        weight, weight_scale, bias = self.weight, self.weight_scale, self.bias
        if x.device != weight.device:
            raise ValueError(f"{_NAME}: x is on {x.device}; expected the layer's {weight.device}.")
        rows, input_scale = x[None] if x.ndim == 1 else x, self.input_scale
        sums = None if self._symmetric else self._weight_sums_if_current()
        others = self.input_zero_point, sums, self._symmetric
        if needs_autograd(x, weight_scale, bias, input_scale):
            out = _differentiable(rows, weight, weight_scale, bias, input_scale, *others)
        else:
            out = _linear(rows, weight, weight_scale, bias, input_scale, *others)
        return out[0] if x.ndim == 1 else out

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Every move and every cast of a module comes through here.
        bias = self.bias

        def keep_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if tensor is bias or result.dtype == tensor.dtype:
                return result
            return tensor.to(result.device)

        super()._apply(keep_dtype, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        self._sum_weights()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call, unused-ignore]
        # In its old format, torch.load fills the tensors only after this call.
        vars(self.weight).pop("_rabbet_sums", None)
        if not private.is_loading_old_format():
            self._sum_weights()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # PyTorch would truncate a float weight to integers without a word.
        weight = state_dict.get(f"{prefix}weight")
        if isinstance(weight, Tensor) and weight.dtype != torch.int8:
            raise TypeError(
                f"{_NAME}.load_state_dict: {prefix}weight has dtype {weight.dtype}; expected "
                "int8. Quantise a float layer with from_float."
            )
        tensors = _stored.incoming(self, state_dict, prefix)
        _stored.check_integers(f"{_NAME}.load_state_dict", prefix, self, tensors)
        _stored.check_scales(f"{_NAME}.load_state_dict", prefix, tensors)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._sum_weights()


guard_merging(Int8Linear)
