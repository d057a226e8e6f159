"""Linear layers with 8-bit weights and 8-bit activations."""

from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor

from rabbet import quant
from rabbet._torch import gradients, private
from rabbet.nn import _stored
from rabbet.nn._adapters import guard_merging
from rabbet.nn._autograd import (
    RowWise,
    detached,
    keep,
    kept,
    needs_autograd,
    run,
    zero_with_derivative,
)
from rabbet.nn._checks import check_features, check_float
from rabbet.nn._schemes import (
    DTYPES,
    Quantized,
    dequantize,
    input_block,
    quantize_weight,
    scale_shape,
)

MAX_IN_FEATURES = 131_071


def _linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    input_zero_point: Tensor | None,
    symmetric: bool,
    scheme: str,
) -> Tensor:
    block = input_block(scheme)
    q, scale, zero_point = quant.quantize(
        x,
        input_scale,
        None if input_zero_point is None else input_zero_point.int(),
        symmetric=symmetric,
        dtype=weight.dtype,
        block=block,
    )
    if input_scale is not None:
        # Rounding with a fixed scale hides NaN and infinity. Adding 0 times each row's sum turns
        # the scale of such a row into NaN, as a computed scale would be.
        scale = scale.add(x.sum(-1, keepdim=True, dtype=torch.float32), alpha=0)
    wide = x.dtype == torch.float64
    # The sums of the weights that a zero point needs are made anew in each call. Kept ones would go
    # stale, since PyTorch counts no writes through `.data` or in inference mode.
    out: Tensor = quant.scaled_mm(
        q,
        weight.T,
        scale,
        weight_scale if block is None else weight_scale.T,
        torch.float32 if wide else x.dtype,
        bias,
        zero_point=zero_point,
    )
    return out.double() if wide else out


class _StraightThrough(RowWise):
    """`_linear`, with the gradients that it would have if the input were not rounded."""

    forward = staticmethod(_linear)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        keep(ctx, *inputs[1:3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, weight_scale = kept(ctx)
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ dequantize(weight, weight_scale, grad.dtype)
        if ctx.needs_input_grad[3]:
            grad_bias = grad.flatten(0, -2).sum(0)
        return grad_x, None, None, grad_bias, None, None, None, None


def _zeros_with_derivatives(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, *_others: Any
) -> Tensor:
    zeros = zero_with_derivative(x) @ dequantize(weight, weight_scale, x.dtype).T
    return zeros if bias is None else zeros + zero_with_derivative(bias)


def _differentiable(
    name: str,
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    *others: Any,
) -> Tensor:
    gradients.refuse_tangents(f"{name}, as a function of its scales", weight_scale, input_scale)
    gradients.warn_if_needed(f"{name}, as a function of its scales,", weight_scale, input_scale)
    weight_scale, input_scale = weight_scale.detach(), detached(input_scale)
    arguments = x, weight, weight_scale, bias, input_scale, *others
    if private.in_jit_trace():
        # TorchScript cannot save a graph that calls back into Python.
        gradients.warn_if_needed(f"{name}, under torch.jit.trace,", x, bias)
        return _linear(*map(detached, arguments))
    return run(_StraightThrough, _linear, _zeros_with_derivatives, *arguments)


class QuantizedLinear(Quantized):
    """All of `Int8Linear` and `Float8Linear` but the choice of a scheme."""

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    input_scale: Tensor | None
    input_zero_point: Tensor | None
    _weights = MappingProxyType({"weight": 1})
    _name: str
    """In messages."""

    def __init__(self, in_features: int, out_features: int, bias: bool) -> None:
        check_features(self._name, in_features, out_features, MAX_IN_FEATURES)
        super().__init__()
        self.in_features = int(in_features)
        self.out_features = int(out_features)
        self._symmetric = True
        shape = self.out_features, self.in_features
        scales = torch.ones(scale_shape(shape, self.scheme), dtype=torch.float32)
        self.register_buffer("weight", torch.zeros(shape, dtype=DTYPES[self.scheme]))
        self.register_buffer("weight_scale", scales)
        self.register_buffer("bias", torch.zeros(out_features) if bias else None)
        self.register_buffer("input_scale", None)
        self.register_buffer("input_zero_point", None)

    @classmethod
    def _from_float(cls, linear: torch.nn.Linear, **options: Any) -> Self:
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(
                f"{cls._name}.from_float: linear is a {type(linear).__name__}; expected a "
                "torch.nn.Linear."
            )
        check_float(f"{cls._name}.from_float", "linear", linear.weight.dtype)
        with torch.device("meta"):
            layer = cls(linear.weight.shape[1], linear.weight.shape[0], bias=False, **options)
        return layer._fill(linear.weight, linear.bias).train(linear.training)

    def _fill(self, weight: Tensor, bias: Tensor | None) -> Self:
        self.weight, self.weight_scale = quantize_weight(weight, self.scheme)
        self.bias = None if bias is None else bias.detach().clone()
        return self

    def dequantize(self) -> Tensor:
        """The float32 weight that the layer stands for, [out_features, in_features]."""
        return dequantize(self.weight, self.weight_scale.detach(), torch.float32)

    @property
    def W_q(self) -> Tensor:  # noqa: N802
        """`weight`, under the name that tells peft to call `dequantize`, as DoRA needs."""
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"{self._name}: x is a {type(x).__name__}; expected a torch.Tensor.")
        check_float(self._name, "x", x.dtype)
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(
                f"{self._name}: x has shape {tuple(x.shape)}; expected (..., {self.in_features})."
            )
        weight, weight_scale, bias = self.weight, self.weight_scale, self.bias
        if x.device != weight.device:
            raise ValueError(
                f"{self._name}: x is on {x.device}; expected the layer's {weight.device}."
            )
        rows, input_scale = x[None] if x.ndim == 1 else x, self.input_scale
        others = self.input_zero_point, self._symmetric, self.scheme
        if needs_autograd(x, weight_scale, bias, input_scale):
            out = _differentiable(
                self._name, rows, weight, weight_scale, bias, input_scale, *others
            )
        else:
            out = _linear(rows, weight, weight_scale, bias, input_scale, *others)
        return out[0] if x.ndim == 1 else out

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        _stored.check_state(f"{self._name}.load_state_dict", self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Int8Linear(QuantizedLinear):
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

    scheme = "int8"
    _name = "rabbet.nn.Int8Linear"

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)

    @classmethod
    def from_float(cls, linear: torch.nn.Linear) -> Self:
        """A layer with `quantize(linear.weight)` and a copy of the bias, on the same device."""
        return cls._from_float(linear)


class Float8Linear(QuantizedLinear):
    """`Int8Linear`'s counterpart in float8_e4m3fn, with the same inputs, gradients and casts.

    Args:
        block: Whether the weight has a scale for each block of 128 x 128, and the input one for
            each 128 features of a token. Otherwise each output channel and each token has one.

    Attributes:
        weight: float8_e4m3fn [out_features, in_features]. `in_features` is at most 131,071.
        weight_scale: float32 [out_features, 1], or with blocks
            [ceil(out_features / 128), ceil(in_features / 128)].
        bias: float [out_features], or `None`.
        input_scale: float32 [1] if the layer was loaded with static activations, else `None`.
    """

    # peft gives an adapter this dtype. Without it, it would round the adapter to the weight's.
    compute_dtype = torch.float32
    _name = "rabbet.nn.Float8Linear"

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, block: bool = False
    ) -> None:
        if block not in (True, False):
            raise TypeError(f"{self._name}: block is {block!r}; expected True or False.")
        self.scheme = "float8_block" if block else "float8"
        super().__init__(in_features, out_features, bias)

    @classmethod
    def from_float(cls, linear: torch.nn.Linear, *, block: bool = False) -> Self:
        """A layer with the quantised weight and a copy of the bias, on the same device."""
        return cls._from_float(linear, block=block)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, block={self.scheme == 'float8_block'}"


def empty_linear(in_features: int, out_features: int, bias: bool, scheme: str) -> QuantizedLinear:
    """A layer of the scheme's class, on the meta device."""
    with torch.device("meta"):
        if scheme == "int8":
            return Int8Linear(in_features, out_features, bias)
        return Float8Linear(in_features, out_features, bias, block=scheme == "float8_block")


guard_merging(Int8Linear, Float8Linear)
