"""The way from the public functions into torch.ops.rabbet.

Eager calls that need neither autograd nor tracing go straight to C++: the dispatcher would cost
more than a small kernel does.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rabbet import _C
from rabbet._core import arrays as _arrays
from rabbet._mhc_autograd import call as call_mhc  # noqa: F401
from rabbet._torch_library import ops as ops

_DTYPES = [getattr(torch, name) for name in _C.DTYPE_NAMES]
_NAMED_DTYPES = dict(zip(_C.DTYPE_NAMES, _DTYPES, strict=True))

_is_compiling = torch.compiler.is_dynamo_compiling


def needs_dispatcher(first: object, differentiable: bool = False) -> bool:
    return isinstance(first, Tensor) and (
        _is_compiling()
        or _C.needs_dispatcher(first, differentiable)
        or (differentiable and forward_ad._current_level >= 0)
    )


def _empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: str
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _allocator(device: str) -> Any:
    """From a shape, strides and a dtype to a tensor on the current device of that kind."""
    # What Inductor's generated code allocates with: a third of torch.empty's time, but not public.
    fast = getattr(torch._C._dynamo.guards, f"_empty_strided_{device}", None)
    return fast or functools.partial(_empty, device=device)


_C.register_torch(torch, _allocator("cpu"), _allocator("cuda"))


def as_dtype(op: str, name: str, dtype: _arrays.DTypeLike) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    named = isinstance(dtype, str) and dtype in _NAMED_DTYPES
    found = _NAMED_DTYPES[dtype] if named else _spelled_dtype(dtype)
    if found is None:
        raise TypeError(f"{op}: {name} is {dtype!r}; expected a dtype or the name of one.")
    return found  # type: ignore[no-any-return]


def _spelled_dtype(dtype: _arrays.DTypeLike) -> Any:
    code = _arrays.dtype_code(dtype)
    return None if code < 0 else _DTYPES[code]


# What torch.compiler.assume_constant_result does, without its import of the whole compiler.
_spelled_dtype._dynamo_marked_constant = True  # type: ignore[attr-defined]


def as_tensor(value: Any, dtype_name: str, like: Tensor) -> Tensor | None:
    """A schema has one type for each argument, so a number becomes a tensor."""
    if value is None or isinstance(value, Tensor):
        return value
    return torch.full((), value, dtype=_NAMED_DTYPES[dtype_name], device=like.device)


def deliver(op: str, result: Tensor, out: Tensor | None) -> Tensor:
    """The result, in `out` when there is one."""
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise TypeError(f"{op}: out has dtype {out.dtype}; expected {result.dtype}.")
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"{op}: out has shape {tuple(out.shape)} on {out.device}; "
            f"expected {tuple(result.shape)} on {result.device}."
        )
    return out.copy_(result)


def overload_for(other: Any) -> str:
    """The overload of a list operator that takes this `other`, `weight` or `value`."""
    if isinstance(other, Tensor):
        return "Tensor"
    if not isinstance(other, list | tuple):
        return "Scalar"
    return "List" if other and isinstance(other[0], Tensor) else "ScalarList"


def refuse_tangents(op: str, arrays: tuple[Any, ...]) -> None:
    """An operator would drop a tangent, which reads as a derivative of 0."""
    if forward_ad._current_level >= 0 and any(
        isinstance(array, Tensor) and forward_ad.unpack_dual(array).tangent is not None
        for array in arrays
    ):
        raise NotImplementedError(f"{op}: there is no forward-mode derivative.")


def needs_gradient(*arrays: Any) -> bool:
    refuse_tangents("rabbet.sparse", arrays)
    # Faster than any() of a generator, on the path of every sparse call.
    for array in arrays:
        if isinstance(array, Tensor) and array.requires_grad:
            return torch.is_grad_enabled()
    return False


class _Computed(torch.autograd.Function):
    """Gives a backward pass to a result that has already been computed."""

    @staticmethod
    def forward(
        ctx: Any, backward: Callable[..., Any], kept: tuple[Any, ...], *_inputs: Any
    ) -> Any:
        result, *saved = kept
        ctx.compute = backward
        ctx.others = [None if isinstance(array, Tensor) else array for array in saved]
        ctx.save_for_backward(*(array if isinstance(array, Tensor) else None for array in saved))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "rabbet.sparse: there are no second derivatives; expected create_graph=False."
            )
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        saved = [other if tensor is None else tensor for tensor, other in pairs]
        return None, None, *ctx.compute(grads[0], ctx.needs_input_grad[2:], *saved)


def with_backward(
    result: Any, inputs: tuple[Any, ...], backward: Callable[..., Any], *saved: Any
) -> Any:
    """`result` as a function of `inputs`, for an operator that takes or returns objects.

    `backward(grad, needed, *saved)` returns a gradient or None for each input. Autograd refuses
    to call it if a tensor among `saved` has been overwritten.
    """
    if not isinstance(result, Tensor):
        return result
    attach: Any = _Computed.apply
    return attach(backward, (result, *saved), *inputs)
