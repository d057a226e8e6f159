"""Elementwise operators and norms over lists of arrays, hundreds of arrays to a launch.

They mean what `torch._foreach_*` means. Arrays are float16, bfloat16 (both computed in float32 and
rounded once), float32 or float64, and complex where a function says so. A list may mix dtypes and
devices; partners at one index share shape, device and dtype, but need not share strides.

Everything is checked before anything changes. An array that appears twice is updated twice, and
may be its own partner. There is no autograd: in grad mode, updating a tensor that requires grad is
a `RuntimeError`.
"""

from collections.abc import Iterable as _Iterable
from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from rabbet import _C
from rabbet._core import arrays as _arrays
from rabbet._core.arrays import Array as _Array
from rabbet._torch import hook as _torch
from rabbet.foreach import _norm as _norms

__all__ = [
    "add_",
    "addcdiv_",
    "addcmul_",
    "clamp_",
    "clip_grad_norm_",
    "copy_",
    "div_",
    "lerp_",
    "mul_",
    "norm",
    "sqrt_",
    "sub_",
    "total_norm",
    "zero_",
]

_Arrays = _Iterable[_Array]
_Numbers = float | _Sequence[float]
_Other = complex | _Sequence[complex] | _Array | _Sequence[_Array]


def _listed(arrays: _Any) -> _Any:
    """An iterator as a list. What is not a collection of arrays is left for C++ to refuse."""
    if isinstance(arrays, list | tuple) or hasattr(arrays, "__dlpack__"):
        return arrays
    return list(arrays) if isinstance(arrays, _Iterable) else arrays


def _is_traced(tensors: _Any) -> bool:
    return (
        isinstance(tensors, list | tuple)
        and len(tensors) > 0
        and _torch.needs_dispatcher(tensors[0])
    )


def _update(
    name: str, tensors: _Arrays, *arguments: _Any, overloaded_on: int | None = None
) -> None:
    tensors = _listed(tensors)
    if not _is_traced(tensors):
        getattr(_C, name)(tensors, *arguments)
        return
    overload = "default"
    if overloaded_on is not None:
        overload = _torch.operators.overload_for(arguments[overloaded_on])
    getattr(getattr(_torch.operators.ops, name), overload)(tensors, *arguments)


def add_(tensors: _Arrays, other: _Other, *, alpha: complex = 1) -> None:
    """`tensor += alpha * other`. Also complex.

    `other` is a number, a list of numbers, a 0-d float array, or a list of arrays.
    """
    _update("foreach_add_", tensors, _listed(other), alpha, overloaded_on=0)


def sub_(tensors: _Arrays, other: _Other, *, alpha: complex = 1) -> None:
    """`tensor -= alpha * other`, with `other` as for `add_`. Also complex."""
    _update("foreach_sub_", tensors, _listed(other), alpha, overloaded_on=0)


def mul_(tensors: _Arrays, other: _Other) -> None:
    """`tensor *= other`, with `other` as for `add_`. Also complex."""
    _update("foreach_mul_", tensors, _listed(other), overloaded_on=0)


def div_(tensors: _Arrays, other: _Other) -> None:
    """`tensor /= other`, with `other` as for `add_`."""
    _update("foreach_div_", tensors, _listed(other), overloaded_on=0)


def lerp_(tensors: _Arrays, ends: _Arrays, weight: _Numbers) -> None:
    """`tensor += weight * (end - tensor)`; `weight` is a number or a list of them."""
    _update("foreach_lerp_", tensors, _listed(ends), weight, overloaded_on=1)


def addcmul_(tensors: _Arrays, a: _Arrays, b: _Arrays, value: _Numbers = 1) -> None:
    """`tensor += value * a * b`; `value` is a number or a list of them."""
    _update("foreach_addcmul_", tensors, _listed(a), _listed(b), value, overloaded_on=2)


def addcdiv_(tensors: _Arrays, a: _Arrays, b: _Arrays, value: _Numbers = 1) -> None:
    """`tensor += value * a / b`; `value` is a number or a list of them."""
    _update("foreach_addcdiv_", tensors, _listed(a), _listed(b), value, overloaded_on=2)


def copy_(tensors: _Arrays, sources: _Arrays) -> None:
    """`tensor[...] = source`, converting between the real dtypes. Also complex."""
    _update("foreach_copy_", tensors, _listed(sources))


def zero_(tensors: _Arrays) -> None:
    """`tensor[...] = 0`. Also complex."""
    _update("foreach_zero_", tensors)


def sqrt_(tensors: _Arrays) -> None:
    """`tensor[...] = sqrt(tensor)`."""
    _update("foreach_sqrt_", tensors)


def clamp_(tensors: _Arrays, min: float | None = None, max: float | None = None) -> None:
    """Limit each element to [min, max], of which at least one is given. NaN stays NaN."""
    _update("foreach_clamp_", tensors, min, max)


def norm(tensors: _Arrays, ord: float = 2) -> _Array:
    """The norm of order 1, 2 or inf of each array, summed in float64. Also complex.

    Returns:
        One array [len(tensors)] on the first array's device: float32, or float64 if any array is
        float64 or complex128. An empty array has norm 0.
    """
    tensors = _listed(tensors)
    if _is_traced(tensors):
        return _torch.operators.ops.foreach_norm(tensors, ord)
    return _norms.norm(tensors, ord, total=False)


def total_norm(tensors: _Arrays, ord: float = 2) -> _Array:
    """The norm of all the arrays' elements together, as a 0-d array typed as `norm`'s result."""
    tensors = _listed(tensors)
    if _is_traced(tensors):
        return _torch.operators.ops.foreach_total_norm(tensors, ord)
    return _norms.norm(tensors, ord, total=True)


def clip_grad_norm_(
    parameters: _Array | _Arrays,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> _Array:
    """Scale the gradients of PyTorch parameters down to a total norm of `max_norm`.

    A replacement for `torch.nn.utils.clip_grad_norm_`, for norms of order 1, 2 and inf. With
    DTensors, every rank calls it; the norm is that of the whole gradients, and a plain tensor.

    Args:
        parameters: A tensor or an iterable of them; those without a gradient are left out.
        max_norm: Gradients are multiplied by `min(1, max_norm / (norm + 1e-6))`.
        norm_type: The norm's order.
        error_if_nonfinite: Wait for the device, and raise `RuntimeError` with the gradients
            unchanged if the norm is NaN or infinite.

    Returns:
        The total norm before clipping, as `total_norm` gives it.
    """
    op = "rabbet.foreach.clip_grad_norm_"
    if _torch.operators is None:
        _torch.require_torch(op)
    import torch

    grads, all_plain = [], True
    for index, parameter in enumerate(
        [parameters] if isinstance(parameters, torch.Tensor) else parameters
    ):
        if not isinstance(parameter, torch.Tensor):
            raise TypeError(
                f"{op}: parameters[{index}] is of type {type(parameter).__name__}; "
                "expected a PyTorch tensor."
            )
        if (grad := parameter.grad) is not None:
            grads.append(grad)
            all_plain = all_plain and type(grad) is torch.Tensor
    if not grads:
        return torch.tensor(0.0)

    with torch.no_grad():
        if all_plain or not any(map(_arrays.is_dtensor, grads)):
            total = total_norm(grads, float(norm_type))
        else:
            from rabbet.foreach import _shards

            total = _shards.Shards(op, norms=True).total_norm(grads, float(norm_type))
            # Scaling the terms of a Partial gradient scales their sum.
            grads = [_shards.local(grad) for grad in grads]
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                f"{op}: the total norm of order {norm_type} is non-finite ({total.item()}), so the "
                "gradients cannot be clipped; pass error_if_nonfinite=False to scale them anyway."
            )
        clip = _torch.operators.ops.foreach_clip_ if _is_traced(grads) else _norms.clip
        clip(grads, total, max_norm)
    return total
