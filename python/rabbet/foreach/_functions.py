"""The operators that replace each element with a function of it."""

from __future__ import annotations

from rabbet import _C
from rabbet._core.declaration import operator
from rabbet._core.parameters import Arrays

__all__ = [
    "abs_",
    "acos_",
    "asin_",
    "atan_",
    "ceil_",
    "cos_",
    "cosh_",
    "erf_",
    "erfc_",
    "exp_",
    "expm1_",
    "floor_",
    "frac_",
    "lgamma_",
    "log1p_",
    "log2_",
    "log10_",
    "log_",
    "neg_",
    "reciprocal_",
    "round_",
    "rsqrt_",
    "sigmoid_",
    "sign_",
    "sin_",
    "sinh_",
    "sqrt_",
    "tan_",
    "tanh_",
    "trunc_",
]


@operator(name="foreach_{}")
def abs_(tensors: Arrays) -> None:
    """`tensor[...] = abs(tensor)`."""
    _C.foreach_abs_(tensors)


@operator(name="foreach_{}")
def acos_(tensors: Arrays) -> None:
    """`tensor[...] = acos(tensor)`."""
    _C.foreach_acos_(tensors)


@operator(name="foreach_{}")
def asin_(tensors: Arrays) -> None:
    """`tensor[...] = asin(tensor)`."""
    _C.foreach_asin_(tensors)


@operator(name="foreach_{}")
def atan_(tensors: Arrays) -> None:
    """`tensor[...] = atan(tensor)`."""
    _C.foreach_atan_(tensors)


@operator(name="foreach_{}")
def ceil_(tensors: Arrays) -> None:
    """`tensor[...] = ceil(tensor)`."""
    _C.foreach_ceil_(tensors)


@operator(name="foreach_{}")
def cos_(tensors: Arrays) -> None:
    """`tensor[...] = cos(tensor)`."""
    _C.foreach_cos_(tensors)


@operator(name="foreach_{}")
def cosh_(tensors: Arrays) -> None:
    """`tensor[...] = cosh(tensor)`."""
    _C.foreach_cosh_(tensors)


@operator(name="foreach_{}")
def erf_(tensors: Arrays) -> None:
    """`tensor[...] = erf(tensor)`."""
    _C.foreach_erf_(tensors)


@operator(name="foreach_{}")
def erfc_(tensors: Arrays) -> None:
    """`tensor[...] = 1 - erf(tensor)`."""
    _C.foreach_erfc_(tensors)


@operator(name="foreach_{}")
def exp_(tensors: Arrays) -> None:
    """`tensor[...] = exp(tensor)`."""
    _C.foreach_exp_(tensors)


@operator(name="foreach_{}")
def expm1_(tensors: Arrays) -> None:
    """`tensor[...] = exp(tensor) - 1`."""
    _C.foreach_expm1_(tensors)


@operator(name="foreach_{}")
def floor_(tensors: Arrays) -> None:
    """`tensor[...] = floor(tensor)`."""
    _C.foreach_floor_(tensors)


@operator(name="foreach_{}")
def frac_(tensors: Arrays) -> None:
    """`tensor[...] = tensor - trunc(tensor)`."""
    _C.foreach_frac_(tensors)


@operator(name="foreach_{}")
def lgamma_(tensors: Arrays) -> None:
    """`tensor[...] = log(abs(gamma(tensor)))`."""
    _C.foreach_lgamma_(tensors)


@operator(name="foreach_{}")
def log_(tensors: Arrays) -> None:
    """`tensor[...] = log(tensor)`."""
    _C.foreach_log_(tensors)


@operator(name="foreach_{}")
def log10_(tensors: Arrays) -> None:
    """`tensor[...] = log10(tensor)`."""
    _C.foreach_log10_(tensors)


@operator(name="foreach_{}")
def log1p_(tensors: Arrays) -> None:
    """`tensor[...] = log(1 + tensor)`."""
    _C.foreach_log1p_(tensors)


@operator(name="foreach_{}")
def log2_(tensors: Arrays) -> None:
    """`tensor[...] = log2(tensor)`."""
    _C.foreach_log2_(tensors)


@operator(name="foreach_{}")
def neg_(tensors: Arrays) -> None:
    """`tensor[...] = -tensor`."""
    _C.foreach_neg_(tensors)


@operator(name="foreach_{}")
def reciprocal_(tensors: Arrays) -> None:
    """`tensor[...] = 1 / tensor`."""
    _C.foreach_reciprocal_(tensors)


@operator(name="foreach_{}")
def round_(tensors: Arrays) -> None:
    """`tensor[...] = round(tensor)`, with ties to even."""
    _C.foreach_round_(tensors)


@operator(name="foreach_{}")
def rsqrt_(tensors: Arrays) -> None:
    """`tensor[...] = 1 / sqrt(tensor)`."""
    _C.foreach_rsqrt_(tensors)


@operator(name="foreach_{}")
def sigmoid_(tensors: Arrays) -> None:
    """`tensor[...] = 1 / (1 + exp(-tensor))`."""
    _C.foreach_sigmoid_(tensors)


@operator(name="foreach_{}")
def sign_(tensors: Arrays) -> None:
    """`tensor[...] = sign(tensor)`, which is 0 for NaN."""
    _C.foreach_sign_(tensors)


@operator(name="foreach_{}")
def sin_(tensors: Arrays) -> None:
    """`tensor[...] = sin(tensor)`."""
    _C.foreach_sin_(tensors)


@operator(name="foreach_{}")
def sinh_(tensors: Arrays) -> None:
    """`tensor[...] = sinh(tensor)`."""
    _C.foreach_sinh_(tensors)


@operator(name="foreach_{}")
def sqrt_(tensors: Arrays) -> None:
    """`tensor[...] = sqrt(tensor)`."""
    _C.foreach_sqrt_(tensors)


@operator(name="foreach_{}")
def tan_(tensors: Arrays) -> None:
    """`tensor[...] = tan(tensor)`."""
    _C.foreach_tan_(tensors)


@operator(name="foreach_{}")
def tanh_(tensors: Arrays) -> None:
    """`tensor[...] = tanh(tensor)`."""
    _C.foreach_tanh_(tensors)


@operator(name="foreach_{}")
def trunc_(tensors: Arrays) -> None:
    """`tensor[...] = trunc(tensor)`."""
    _C.foreach_trunc_(tensors)
