"""Defines each declared operator in `torch.ops.rabbet`: its kernel, its fake and its gradient."""

import contextlib
import functools
import traceback
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rabbet import _C
from rabbet._core import arrays
from rabbet._core.declaration import Operator
from rabbet._torch import autograd, gradients, private

_DTYPES = {name: getattr(torch, name) for name in _C.DTYPE_NAMES}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_library: Any = torch.library.Library("rabbet", "DEF")


def register(operator: Operator) -> None:
    if not operator.traceable:
        return
    for schema in operator.schemas():
        name = schema.partition("(")[0]
        _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
        _library.impl(name, functools.partial(_kernel, operator), "CompositeExplicitAutograd")
        fake = functools.partial(_fake, operator)
        torch.library.register_fake(f"rabbet::{name}", fake, lib=_library)
        if operator.is_differentiable:
            torch.library.register_autograd(
                f"rabbet::{name}",
                functools.partial(autograd.backward, operator),
                setup_context=functools.partial(autograd.keep, operator),
                lib=_library,
            )
        else:
            # The result is made outside autograd, and so does not require grad.
            _library.impl(name, torch.library.fallthrough_kernel, "Autograd")


def as_dtype(dtype: arrays.DTypeLike) -> torch.dtype | None:
    """The PyTorch dtype that any spelling names, or None."""
    if isinstance(dtype, torch.dtype):
        return dtype
    return _DTYPES[dtype] if isinstance(dtype, str) and dtype in _DTYPES else _spelled_dtype(dtype)


@private.constant_when_traced
def _spelled_dtype(dtype: arrays.DTypeLike) -> torch.dtype | None:
    code = arrays.dtype_code(dtype)
    return None if code < 0 else _DTYPES[_C.DTYPE_NAMES[code]]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for items in lists for item in items if isinstance(item, Tensor)]


def has_floats(result: Any) -> bool:
    """Whether a result, or one in a tuple, is of a kind that could have had a gradient."""
    if isinstance(result, tuple):
        return any(has_floats(each) for each in result)
    if isinstance(result, Tensor):
        return result.is_floating_point() or result.is_complex()
    return result is not None and result.dtype.kind in "fc"


def _with_defaults(operator: Operator, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The dispatcher leaves out last arguments that have their defaults."""
    return (*values, *(parameter.default for parameter in operator.parameters[len(values) :]))


def _kernel(operator: Operator, *values: Any) -> Any:
    result = operator.run_keeping(*_with_defaults(operator, values))
    # Only a program that calls torch.ops.rabbet itself can get here with a derivative to lose.
    may_lose = _C.torch_needs(*values) & (_C.NEEDS_GRADIENT | _C.NEEDS_TANGENTS)
    if may_lose and (operator.mutates or has_floats(result)):
        gradients.warn_if_needed(operator.label, *tensors_in(values))
        # torch.func.jvp has taken the tangents off by now, so any input may have had one.
        if may_lose & _C.NEEDS_TANGENTS and not _came_by_a_public_function():
            gradients.warn_of_no_tangent(operator.label)
    return result


def _came_by_a_public_function() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "rabbet._torch.routes" in modules


class _UnknownSizeError(Exception):
    """A size depends on the data, so the arguments can be checked only when the call runs."""


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return arrays.Outline(_outline(tuple(value.shape)), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    if not isinstance(value, _SYMBOLIC):
        return value
    if (example := private.example_value(value)) is None:
        raise _UnknownSizeError
    return example


def check(operator: Operator, values: tuple[Any, ...]) -> None:
    """Raise what the real call would for these shapes, dtypes and options, by C++'s own checks."""
    with contextlib.suppress(_UnknownSizeError):
        operator.run(_outline(values))


def _fake(operator: Operator, *values: Any) -> Any:
    values = _with_defaults(operator, values)
    check(operator, values)
    tensors = tensors_in(values)
    # PyTorch comes here if any tensor is on meta, and a real result would be left unwritten.
    if any(tensor.device.type == "meta" for tensor in tensors):
        for tensor in values[0] if operator.mutates else tensors[:1]:
            if tensor.device.type != "meta":
                raise ValueError(
                    f"{operator.label}: an argument is on meta, but {operator.names[0]} is on "
                    f"{tensor.device}; expected one device."
                )
    call = types.SimpleNamespace(**dict(zip(operator.names, values, strict=True)))
    described = [describe(call) for describe in operator.all_results.values()]
    results = [r and tensors[0].new_empty(r.shape, dtype=as_dtype(r.dtype)) for r in described]
    return tuple(results) if len(results) > 1 else results[0] if results else None
