"""The operators that update a list of arrays in place."""

from __future__ import annotations

from rabbet import _C
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, Arrays, Number, Numbers, Real, Reals

__all__ = [
    "add_",
    "addcdiv_",
    "addcmul_",
    "clamp_",
    "clamp_max_",
    "clamp_min_",
    "copy_",
    "div_",
    "lerp_",
    "maximum_",
    "minimum_",
    "mul_",
    "pow_",
    "sub_",
    "zero_",
]


@operator(name="foreach_{}")
def add_(tensors: Arrays, other: Arrays | Array | Number | Numbers, *, alpha: Number = 1) -> None:
    """`tensor += alpha * other`. Also complex.

    `other` is a number, a list of numbers, a float array of one element, or a list of arrays.
    """
    _C.foreach_add_(tensors, other, alpha)


@operator(name="foreach_{}")
def sub_(tensors: Arrays, other: Arrays | Array | Number | Numbers, *, alpha: Number = 1) -> None:
    """`tensor -= alpha * other`, with `other` as for `add_`. Also complex."""
    _C.foreach_sub_(tensors, other, alpha)


@operator(name="foreach_{}")
def mul_(tensors: Arrays, other: Arrays | Array | Number | Numbers) -> None:
    """`tensor *= other`, with `other` as for `add_`. Also complex."""
    _C.foreach_mul_(tensors, other)


@operator(name="foreach_{}")
def div_(tensors: Arrays, other: Arrays | Array | Number | Numbers) -> None:
    """`tensor /= other`, with `other` as for `add_`."""
    _C.foreach_div_(tensors, other)


@operator(name="foreach_{}")
def pow_(tensors: Arrays, exponent: Arrays | Array | Real | Reals) -> None:
    """`tensor **= exponent`, with `exponent` as `other` is for `add_`."""
    _C.foreach_pow_(tensors, exponent)


@operator(name="foreach_{}")
def maximum_(tensors: Arrays, other: Arrays | Array | Real | Reals) -> None:
    """`tensor[...] = max(tensor, other)`, or NaN if either is, with `other` as for `add_`."""
    _C.foreach_maximum_(tensors, other)


@operator(name="foreach_{}")
def minimum_(tensors: Arrays, other: Arrays | Array | Real | Reals) -> None:
    """`tensor[...] = min(tensor, other)`, or NaN if either is, with `other` as for `add_`."""
    _C.foreach_minimum_(tensors, other)


@operator(name="foreach_{}")
def clamp_min_(tensors: Arrays, other: Arrays | Array | Real | Reals) -> None:
    """The same as `maximum_`."""
    _C.foreach_clamp_min_(tensors, other)


@operator(name="foreach_{}")
def clamp_max_(tensors: Arrays, other: Arrays | Array | Real | Reals) -> None:
    """The same as `minimum_`."""
    _C.foreach_clamp_max_(tensors, other)


@operator(name="foreach_{}")
def lerp_(tensors: Arrays, ends: Arrays, weight: Arrays | Real | Reals) -> None:
    """`tensor += weight * (end - tensor)`; `weight` is a number, or a list of numbers or arrays."""
    _C.foreach_lerp_(tensors, ends, weight)


@operator(name="foreach_{}", schema_defaults=False)
def addcmul_(tensors: Arrays, a: Arrays, b: Arrays, value: Real | Reals = 1) -> None:
    """`tensor += value * a * b`; `value` is a number or a list of them."""
    _C.foreach_addcmul_(tensors, a, b, value)


@operator(name="foreach_{}", schema_defaults=False)
def addcdiv_(tensors: Arrays, a: Arrays, b: Arrays, value: Real | Reals = 1) -> None:
    """`tensor += value * a / b`; `value` is a number or a list of them."""
    _C.foreach_addcdiv_(tensors, a, b, value)


@operator(name="foreach_{}")
def copy_(tensors: Arrays, sources: Arrays) -> None:
    """`tensor[...] = source`, converting between the real dtypes. Also complex."""
    _C.foreach_copy_(tensors, sources)


@operator(name="foreach_{}")
def zero_(tensors: Arrays) -> None:
    """`tensor[...] = 0`. Also complex."""
    _C.foreach_zero_(tensors)


@operator(name="foreach_{}")
def clamp_(tensors: Arrays, min: Real | None = None, max: Real | None = None) -> None:
    """Limit each element to [min, max], of which at least one is given. NaN stays NaN."""
    _C.foreach_clamp_(tensors, min, max)
