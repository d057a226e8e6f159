"""The experts of one layer of a mixture, in 8 bits. Pickles name this module."""

import itertools
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

from rabbet import quant
from rabbet._torch import gradients
from rabbet.nn import _stored
from rabbet.nn._autograd import RowWise, keep, kept, needs_autograd, run, zero_with_derivative
from rabbet.nn._schemes import (
    BLOCK,
    DTYPES,
    Quantized,
    dequantize,
    input_block,
    quantize_weight,
    scale_shape,
)

_NAME = "rabbet.hf's experts"

ACTIVATIONS: dict[type, str] = {
    torch.nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
"""What `gated_quantize` calls each of the activations that it computes."""


def is_plain_experts(module: torch.nn.Module) -> bool:
    """Whether the module is known to compute `down_proj` of a gate of `gate_up_proj`, and no more.

    transformers' decorator for experts sets these flags, and its own grouped products go by them.
    """
    flags = vars(module)
    extras = "has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel"
    return (
        hasattr(type(module).forward, "__wrapped__")
        and all(flags.get(flag) for flag in ("has_gate", "is_concatenated"))
        and not any(flags.get(flag) for flag in extras)
        and all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in Experts._weights)
    )


def _multiply(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    offsets: Tensor,
    dtype: torch.dtype,
    scheme: str,
    parts: int,
) -> Tensor:
    if dtype == torch.float64:
        arguments = q, scale, weight, weight_scale, offsets
        return _multiply(*arguments, torch.float32, scheme, parts).double()
    pairs = [(weight, weight_scale)]
    if scheme == "float8_block" and parts > 1 and weight.shape[1] // parts % BLOCK:
        pairs = list(zip(weight.chunk(parts, 1), weight_scale.chunk(parts, 1), strict=True))
    outs: list[Tensor] = [
        quant.grouped_scaled_mm(q, part.mT, scale, scales.mT, offsets, dtype)
        for part, scales in pairs
    ]
    return outs[0] if len(outs) == 1 else torch.cat(outs, -1)


def _grouped_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    offsets: Tensor,
    input_scale: Tensor | None,
    scheme: str,
    parts: int,
) -> Tensor:
    """Rows that are sorted by expert, each times its expert's weights."""
    q, scale, _ = quant.quantize(x, input_scale, dtype=weight.dtype, block=input_block(scheme))
    if input_scale is not None:
        # As in a linear layer, a row with NaN or infinity gets a NaN scale.
        scale = scale.add(x.sum(-1, keepdim=True, dtype=torch.float32), alpha=0)
    return _multiply(q, scale, weight, weight_scale, offsets, x.dtype, scheme, parts)


def _in_floats(
    rows: Tensor, weight: Tensor, scale: Tensor, offsets: Tensor, parts: int, *, transposed: bool
) -> Tensor:
    """The same product or its transpose, one dequantised expert at a time. Waits for the device."""
    width = weight.shape[2 if transposed else 1]
    ends = [0, *offsets.tolist()]

    def products() -> Iterator[Tensor]:
        for expert, (start, end) in enumerate(itertools.pairwise(ends)):
            if end > start:
                matrix = dequantize(weight[expert], scale[expert], rows.dtype, parts)
                yield rows[start:end] @ (matrix if transposed else matrix.T)

    return torch.cat([*products(), rows.new_zeros(len(rows) - ends[-1], width)])


class _StraightThrough(RowWise):
    """`_grouped_linear`, with the gradient that it would have if the input were not rounded."""

    forward = staticmethod(_grouped_linear)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        keep(ctx, *inputs[1:4])
        ctx.parts = inputs[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale, offsets = kept(ctx)
        return _in_floats(grad, weight, scale, offsets, ctx.parts, transposed=True), *[None] * 6


def _zeros_with_derivatives(
    x: Tensor, weight: Tensor, scale: Tensor, offsets: Tensor, *others: Any
) -> Tensor:
    return _in_floats(zero_with_derivative(x), weight, scale, offsets, others[-1], transposed=False)


class Experts(Quantized):
    """Stands in for a module of which `is_plain_experts` holds, and takes over its attributes.

    Attributes:
        gate_up_proj: [experts, 2 * intermediate, hidden], with `gate_up_proj_scale`.
        down_proj: [experts, hidden, intermediate], with `down_proj_scale`.
        gate_up_proj_input_scale: float32 [experts] if activations are static, and otherwise
            `None`. So is `down_proj_input_scale`.
    """

    gate_up_proj: Tensor
    gate_up_proj_scale: Tensor
    gate_up_proj_input_scale: Tensor | None
    down_proj: Tensor
    down_proj_scale: Tensor
    down_proj_input_scale: Tensor | None
    _weights = MappingProxyType({"gate_up_proj": 2, "down_proj": 1})

    def __init__(self, original: Any, scheme: str) -> None:
        """With tensors of the right shapes on the meta device."""
        super().__init__()
        self.scheme = scheme
        self._original_class: Any = type(original)
        self._has_plain_gate = self._original_class._apply_gate is _default_apply_gate
        for name, parts in self._weights.items():
            shape = getattr(original, name).shape
            scales = scale_shape(shape, scheme, parts)
            with torch.device("meta"):
                self.register_buffer(name, torch.empty(shape, dtype=DTYPES[scheme]))
                self.register_buffer(f"{name}_scale", torch.empty(scales, dtype=torch.float32))
            self.register_buffer(f"{name}_input_scale", None)

    @classmethod
    def from_float(cls, original: torch.nn.Module, scheme: str) -> Self:
        experts = cls(original, scheme)
        for name, parts in cls._weights.items():
            weight, scale = quantize_weight(getattr(original, name), scheme, parts)
            setattr(experts, name, weight)
            setattr(experts, f"{name}_scale", scale)
        return experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, hidden] from the same, and each token's experts and their weights, [tokens, k].

        The shapes do not depend on the routing, so that a captured graph serves for any.
        """
        count, top_k = len(self.gate_up_proj), top_k_index.shape[-1]
        # A GPU's sort takes a pass for every few bits of its keys.
        chosen, order = top_k_index.flatten().short().sort(stable=True)
        numbers = torch.arange(max(count, len(order)), device=order.device)
        offsets = torch.searchsorted(chosen, numbers[:count], right=True)
        tokens = order // top_k

        activation = ACTIVATIONS.get(type(self._modules.get("act_fn")))
        scales = self.gate_up_proj_scale, self.down_proj_scale
        is_plain = self._has_plain_gate and self.gate_up_proj_input_scale is None
        if is_plain and activation and not needs_autograd(hidden_states, *scales):
            rows = self._run_fused(hidden_states, tokens, offsets, activation)
        else:
            rows = self._linear("gate_up_proj", hidden_states[tokens], chosen, offsets)
            rows = self._original_class._apply_gate(self, rows)
            rows = self._linear("down_proj", rows, chosen, offsets)

        places = torch.empty_like(order).scatter_(0, order, numbers[: len(order)])
        by_token = torch.unflatten(rows.index_select(0, places), 0, top_k_index.shape)
        return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _run_fused(self, x: Tensor, tokens: Tensor, offsets: Tensor, activation: str) -> Tensor:
        """Quantises each token once, however many experts it goes to."""
        dtype, block = DTYPES[self.scheme], input_block(self.scheme)
        q, scale, _ = quant.quantize(x, dtype=dtype, block=block)
        q, scale = q.index_select(0, tokens), scale.index_select(0, tokens)
        common = offsets, x.dtype, self.scheme
        both = _multiply(q, scale, self.gate_up_proj, self.gate_up_proj_scale, *common, 2)
        gate, up = both.chunk(2, -1)
        q, scale = quant.gated_quantize(gate, up, activation=activation, dtype=dtype, block=block)
        return _multiply(q, scale, self.down_proj, self.down_proj_scale, *common, 1)

    def _linear(self, name: str, x: Tensor, chosen: Tensor, offsets: Tensor) -> Tensor:
        scale, input_scale = getattr(self, f"{name}_scale"), getattr(self, f"{name}_input_scale")
        gradients.refuse_tangents(f"{_NAME}, as a function of their scales", scale, input_scale)
        gradients.warn_if_needed(f"A scale of {_NAME}", scale, input_scale)
        if input_scale is not None:
            input_scale = input_scale.detach()[chosen.long().clamp(max=len(input_scale) - 1), None]
        arguments = x, getattr(self, name), scale.detach(), offsets, input_scale
        options = self.scheme, self._weights[name]
        if not needs_autograd(x):
            return _grouped_linear(*arguments, *options)
        return run(_StraightThrough, _grouped_linear, _zeros_with_derivatives, *arguments, *options)

    def extra_repr(self) -> str:
        count, hidden, intermediate = self.down_proj.shape
        return f"{count} of {hidden} x {intermediate}, scheme={self.scheme!r}"

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        _stored.check_state(f"load_state_dict of {_NAME}", self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
