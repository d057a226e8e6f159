"""Reading what the caller gives an index, from any framework."""

import operator
from typing import Any

import numpy as np

from rabbet._core import arrays
from rabbet._core.arrays import Array, DTypeLike
from rabbet._core.dtypes import FLOATS, dtype_name


def device_of(array: Any) -> str:
    """As `move_to` spells it. Whatever is not an array counts as on the CPU."""
    if arrays.is_tensor(array):
        return str(array.device)
    return f"cuda:{array.device.id}" if arrays.is_cupy(array) else "cpu"


def float_name(op: str, subject: str, dtype: DTypeLike) -> str:
    name = dtype_name(dtype)
    if name not in FLOATS:
        raise TypeError(f"{op}: {subject} {dtype}; expected float16, bfloat16, float32 or float64.")
    return name


def result_kind(op: str, argument: Array, device: str) -> Array:
    """An array of the kind that results have for this argument, which is on `device`."""
    if isinstance(argument, np.ndarray) or arrays.is_tensor(argument) or arrays.is_cupy(argument):
        return argument
    return arrays.move_to(op, np.empty(0), device)


def integer(op: str, name: str, value: Any, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} is {value!r}; expected an integer.") from None
    if not least <= number <= most:
        raise ValueError(f"{op}: {name} is {number}; expected {least} to {most}.")
    return number


def integers(op: str, name: str, values: Any, dtype: str, count: int | None = None) -> Array:
    """An array or a sequence as a new NumPy vector, with `count` elements if that is given."""
    if hasattr(values, "__dlpack__") and not arrays.is_numpy_scalar(values):
        values = arrays.to_numpy(arrays.own_kind(op, name, values))
    found = np.atleast_1d(list(values) if isinstance(values, set | frozenset) else values)
    if found.size and found.dtype.kind not in "iu":
        raise TypeError(
            f"{op}: {name} has dtype {found.dtype}; expected integers that fit {dtype}."
        )
    if count is not None and found.shape != (count,):
        raise ValueError(f"{op}: {name} has shape {found.shape}; expected ({count},).")
    limits = np.iinfo(dtype)
    for extreme in (int(found.min()), int(found.max())) if found.size else ():
        if not limits.min <= extreme <= limits.max:
            raise ValueError(f"{op}: {name} has {extreme}; expected integers that fit {dtype}.")
    return found.astype(dtype).ravel()
