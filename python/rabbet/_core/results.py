"""The shapes and dtypes of an operator's results, for tensors that have no memory.

C++ works these out too, but only from plain numbers. Here a size may be symbolic.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from rabbet._core.arrays import Array, DTypeLike


class Result(NamedTuple):
    shape: Sequence[int]
    dtype: DTypeLike


Describe: TypeAlias = Callable[[Any], Result | None]
"""From a call, whose attributes are its arguments, to one result; None for one that is absent."""


def like(argument: str) -> Describe:
    """A result with the shape and dtype of this argument."""
    return lambda call: Result(getattr(call, argument).shape, getattr(call, argument).dtype)


def gradients_of(*arguments: str) -> dict[str, Describe]:
    """The results of a backward operator."""
    return {f"grad_{argument}": like(argument) for argument in arguments}


def last_size(array: Array, back: int = 0) -> int:
    """The size of the last axis, or 1 without one; `back` counts further from the end."""
    return array.shape[-1 - back] if array.ndim > back else 1


def with_last(array: Array, size: int, dtype: DTypeLike) -> Result:
    """The array's shape with its last axis replaced."""
    return Result((*array.shape[:-1], size), dtype)
