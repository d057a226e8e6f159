"""The norms of a list of arrays."""

from __future__ import annotations

from typing import Any

from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, Arrays
from rabbet._core.results import Result
from rabbet.foreach import _devices

__all__ = ["norm", "total_norm"]


def _dtype(call: Any) -> str:
    is_wide = any(tensor.dtype.to_real().itemsize == 8 for tensor in call.tensors)
    return "float64" if is_wide else "float32"


@operator({"out": lambda call: Result((len(call.tensors),), _dtype(call))}, name="foreach_{}")
def norm(tensors: Arrays, ord: float = 2) -> Array:
    """The norm of order 1, 2 or inf of each array, summed in float64. Also complex.

    Returns:
        One array [len(tensors)] on the first array's device: float32, or float64 if any array is
        float64 or complex128. An empty array has norm 0.
    """
    return _devices.norm(tensors, ord, total=False)


@operator({"out": lambda call: Result((), _dtype(call))}, name="foreach_{}")
def total_norm(tensors: Arrays, ord: float = 2) -> Array:
    """The norm of all the arrays' elements together, as a 0-d array typed as `norm`'s result."""
    return _devices.norm(tensors, ord, total=True)
