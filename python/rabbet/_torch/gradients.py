"""Objections to a derivative that would otherwise be lost without a word."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rabbet._core.warn import warn
from rabbet._torch import private


def _levels(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what each transform of torch.func has wrapped in it."""
    yield tensor
    while (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
        yield (tensor := inner)


def needs_gradient(array: object) -> bool:
    """Whether autograd would record a call on this array."""
    if not isinstance(array, Tensor) or not torch.is_grad_enabled():
        return False
    if array.requires_grad:
        return True
    if not private.in_func_transform():
        return False
    if torch.compiler.is_dynamo_compiling():
        # Dynamo misses that grad has marked its inputs, but sees it in what is made from them.
        hidden = array.is_floating_point() and private.in_vmap_inside_grad()
        return hidden or array.view_as(array).requires_grad
    return any(level.requires_grad for level in _levels(array))


def has_tangent(array: object) -> bool:
    if not isinstance(array, Tensor) or not private.may_have_tangents():
        return False
    if not torch.compiler.is_dynamo_compiling() and len([*_levels(array)]) > 1:
        # A wrapper of vmap cannot be asked, so any wrapped float tensor is taken to have one.
        return array.is_floating_point() or array.is_complex()
    return forward_ad.unpack_dual(array).tangent is not None


def is_tracked(tensors: Sequence[Tensor]) -> bool:
    """Whether a derivative of any kind is being taken through one of these."""
    if private.may_have_tangents() or private.in_func_transform():
        return any(needs_gradient(tensor) or has_tangent(tensor) for tensor in tensors)
    return torch.is_grad_enabled() and True in [tensor.requires_grad for tensor in tensors]


def refuse_tangents(name: str, *arrays: Any) -> None:
    """A kernel would drop a tangent, which reads as a derivative of 0."""
    if private.may_have_tangents() and any(has_tangent(array) for array in arrays):
        raise NotImplementedError(f"{name}: there is no forward-mode derivative.")


def refuse_writes(name: str, argument: str, tensors: Iterable[Any]) -> None:
    """Autograd would go on with the derivative of the values that were overwritten."""
    for index, tensor in enumerate(tensors):
        if needs_gradient(tensor):
            raise RuntimeError(
                f"{name}: {argument}[{index}] requires grad, and writing to it has no gradient; "
                "call this under torch.no_grad()."
            )
        refuse_tangents(name, tensor)


def warn_if_needed(name: str, *arrays: Any) -> None:
    """For a float result that is given no derivative."""
    if is_tracked([array for array in arrays if isinstance(array, Tensor)]):
        warn_of_no_gradient(name)


def warn_of_no_tangent(name: str) -> None:
    warn(
        f"{name} has no forward-mode derivative, so its share of one will be missing. Call this "
        "function in place of its torch.ops operator: it can tell whether an input has a tangent."
    )


@private.constant_when_traced
def warn_of_no_gradient(name: str) -> bool:
    """Dynamo runs this as it traces, so the graph is not broken."""
    warn(
        f"{name} has no gradient, but an input requires one, so its share of a derivative will be "
        "missing. If that is meant, detach the input or call this under torch.no_grad()."
    )
    return True
