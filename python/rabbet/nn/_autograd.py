"""What the quantised layers share in order to work under autograd and `torch.func`.

Each has a `RowWise` function for reverse mode and `vmap`. Where such a function cannot give the
derivatives, the layer adds to its result a float expression whose value is zero and whose
derivatives are the layer's. That covers forward mode, for which a `jvp` rule would not do:
`torch.compile` cannot trace one, and PyTorch drops the outer tangents when two are nested.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rabbet._torch import private


def needs_autograd(*tensors: Tensor | None) -> bool:
    """False if a layer may simply run its kernels on these tensors."""
    if private.in_func_transform() or private.may_have_tangents() or private.in_jit_trace():
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def run(
    function: Any,
    kernels: Callable[..., Tensor],
    zeros: Callable[..., Tensor] | None,
    *arguments: Any,
) -> Tensor:
    """`kernels(*arguments)`, with its derivatives.

    Args:
        function: The `RowWise` function whose forward pass is `kernels`.
        zeros: Gives, from the same arguments, the zeros that have the layer's derivatives. `None`
            for a layer that has no derivatives.
    """
    # Inside a transform, Dynamo skips a function's backward pass, and functionalize refuses it.
    can_apply = not private.in_func_transform() or not (
        torch.compiler.is_dynamo_compiling() or private.is_functionalizing()
    )
    has_tangents = private.may_have_tangents()
    compute: Callable[..., Tensor] = function.apply if can_apply else kernels
    if can_apply and zeros is not None and not has_tangents:
        return compute(*arguments)
    out = compute(*map(detached, arguments))
    if zeros is None or not (has_tangents or torch.is_grad_enabled()):
        return out
    return out + zeros(*arguments).to(out.dtype)


def detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def zero_with_derivative(tensor: Tensor) -> Tensor:
    """Zeros whose derivative with respect to `tensor` is the identity."""
    return tensor - tensor.detach()


def keep(ctx: Any, *tensors: Tensor) -> None:
    """Save a layer's own tensors for the backward pass, where `kept` gives them back."""
    ctx.unsaved = ()
    # Autograd refuses to save the tensors of a layer that was made in inference mode.
    if not torch.compiler.is_compiling() and any(t.is_inference() for t in tensors):
        ctx.unsaved = tensors
    else:
        ctx.save_for_backward(*tensors)


def kept(ctx: Any) -> tuple[Tensor, ...]:
    tensors: tuple[Tensor, ...] = ctx.unsaved or ctx.saved_tensors
    return tensors


class RowWise(torch.autograd.Function):
    """A function that treats each row of its first argument, [..., features], separately."""

    def __init_subclass__(cls) -> None:
        # PyTorch asks for this on every call, and working it out takes longer than a small layer.
        vars(cls.forward)["__signature__"] = inspect.signature(cls.forward)

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[Any, ...], x: Tensor, *others: Any) -> Any:
        apply: Any = cls.apply
        if all(dim is None for dim in in_dims[1:]):
            return apply(x.movedim(in_dims[0], 0), *others), 0
        # Each member of an ensemble has its own weights, and so needs its own product.
        pairs = list(zip((x, *others), in_dims, strict=True))
        members = (
            [value if dim is None else value.select(dim, index) for value, dim in pairs]
            for index in range(info.batch_size)
        )
        return torch.stack([apply(*arguments) for arguments in members]), 0
