"""The products of a fused block, for any number of tokens and for a single one."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from rabbet import quant
from rabbet._torch import private
from rabbet.hf._joined import Joined, Layers
from rabbet.quant import _token

_ROLES = ("weight", "weight_scale", "bias")


def multiply(
    layers: Layers, joined: Joined | None, q: Tensor, scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """The layers' results side by side, from an input that is quantised already."""
    if joined is not None and joined.stands_for(layers):
        out: Tensor = quant.scaled_mm(q, joined.weight, scale, joined.scale, dtype, joined.bias)
        return out
    roles = [[getattr(layer, role) for layer in layers] for role in _ROLES]
    # An exported program must load without this module, which defines the operator.
    if torch.compiler.is_compiling() and not _is_exporting() and Joined.can_join(layers):
        return cast(Tensor, _operator(q, scale, dtype, *roles))
    return _multiply_each(q, scale, dtype, *roles)


def suits_one_launch(x: Tensor, layers: Iterable[Layers], gains: Iterable[Tensor]) -> bool:
    """Whether `project_token` takes this input of a block, with its products and its norms."""
    dtype = x.dtype
    if not (x.is_cuda and x.shape[:-1] == (1, 1) and dtype in (torch.bfloat16, torch.float16)):
        return False
    if x.shape[-1] > _token.LONGEST_WITH_GAIN or any(gain.dtype != dtype for gain in gains):
        return False
    for product in layers:
        length, has_bias = product[0].in_features, product[0].bias is not None
        if length > _token.LONGEST or length % _token.LENGTH_MULTIPLE != 0:
            return False
        for layer in product:
            bias = layer.bias
            if (None if bias is None else bias.dtype) != (dtype if has_bias else None):
                return False
            if layer.weight_scale.dtype != torch.float32:
                return False
    return not (torch.compiler.is_compiling() and _is_exporting())


def project_token(
    layers: Layers,
    x: Tensor,
    gain: Tensor | None = None,
    eps: float = 0.0,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """A norm, the quantiser, the layers, a gate and a residual, for one token in one launch."""
    out: Tensor = _token.project_token(
        x,
        [layer.weight for layer in layers],
        [layer.weight_scale for layer in layers],
        [] if layers[0].bias is None else [layer.bias for layer in layers],
        layers[0].scheme == "float8_block",
        gain,
        eps,
        activation,
        residual,
    )
    return out


@private.constant_when_traced
def _is_exporting() -> bool:
    """Traced directly, PyTorch 2.11's function says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def _multiply_each(q: Tensor, scale: Tensor, dtype: torch.dtype, *roles: Sequence[Any]) -> Tensor:
    """`roles` are the layers' weights, their scales and their biases."""
    outs: list[Tensor] = [
        quant.scaled_mm(q, weight.T, scale, weight_scale.T, dtype, bias)
        for weight, weight_scale, bias in zip(*roles, strict=True)
    ]
    return outs[0] if len(outs) == 1 else torch.cat(outs, -1)


def _multiply_joined(q: Tensor, scale: Tensor, dtype: torch.dtype, *roles: Sequence[Any]) -> Tensor:
    """`_multiply_each` as one product, if the weights still lie in one piece of memory.

    This is for compiled code, which can see addresses only inside an operator. A CUDA graph repeats
    the choice, but `torch.compile` records it again when one of its inputs has moved.
    """
    weights, scales, biases = roles
    if (weight := _in_one_piece(weights)) is None:
        return _multiply_each(q, scale, dtype, *roles)
    bias = None if biases[0] is None else _concatenated(biases)
    out: Tensor = quant.scaled_mm(q, weight.T, scale, _concatenated(scales).T, dtype, bias)
    return out


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    # Inductor copies each input of a CUDA graph that does not start at a multiple of 16 bytes.
    whole = _in_one_piece(parts)
    return torch.cat(list(parts)) if whole is None else whole


def _in_one_piece(parts: Sequence[Tensor]) -> Tensor | None:
    """The parts, one after another, as a view; None if they do not lie so."""
    first = parts[0]
    end, storage = first.data_ptr(), first.untyped_storage()
    for part in parts:
        if part.data_ptr() != end or part.dtype != first.dtype or not part.is_contiguous():
            return None
        end += part.nbytes
    # Tensors that were allocated one after another may be neighbours by chance.
    if end > storage.data_ptr() + storage.nbytes():
        return None
    flat = first.as_strided([(end - first.data_ptr()) // first.itemsize], [1])
    return flat.view(-1, *first.shape[1:])


_NAME = "_multiply_joined"
_library: Any = torch.library.Library("rabbet", "FRAGMENT")
_library.define(
    f"{_NAME}(Tensor q, Tensor scale, ScalarType dtype, Tensor[] weights, Tensor[] scales, "
    "Tensor?[] biases) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_library.impl(_NAME, _multiply_joined, "CompositeExplicitAutograd")
torch.library.register_fake(f"rabbet::{_NAME}", _multiply_each, lib=_library)
_operator = getattr(torch.ops.rabbet, _NAME).default
