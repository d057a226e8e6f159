"""The 8-bit matrix products."""

from __future__ import annotations

from rabbet import _C
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, DTypeLike
from rabbet._core.results import with_last

__all__ = ["int_mm", "scaled_mm"]


@operator({"out": lambda call: with_last(call.a, call.b.shape[1], call.out_dtype)})
def scaled_mm(
    a: Array,
    b: Array,
    scale_a: Array | float,
    scale_b: Array | float,
    out_dtype: DTypeLike,
    bias: Array | None = None,
    *,
    zero_point: Array | int | None = None,
    b_colsum: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Multiply int8 matrices, then scale, add a bias and round, with the same bits everywhere.

    ```
    acc = sum_k (a[m, k] - zero_point[m]) * b[k, n]    # exact, in int32
    t   = scale_b[n] * float32(acc)                    # rounded to float32
    out = out_dtype(fma(scale_a[m], t, bias[n]))       # in float32, then rounded to nearest even
    ```

    The first six arguments are those of vLLM's `cutlass_scaled_mm`. With float8_e4m3fn operands
    there is no zero point, and `acc` is a float32 sum whose last bits vary with device and M.

    Args:
        a: int8 or float8 [..., M, K]. K is at most 131,071, or 65,535 with a zero point.
        b: [K, N] of `a`'s dtype. `weight.T` of an [N, K] weight is the fast layout; others are
            copied.
        scale_a: A number, one element, or one for each row: [..., M] or [..., M, 1]. Scales and
            the bias may have any float dtype, and are converted to float32.
        scale_b: A number, one element, or one for each column: [N], [1, N] or [N, 1].
        out_dtype: float16, bfloat16 (PyTorch only) or float32.
        bias: [N].
        zero_point: Of `a`: int32 from -128 to 127, in any form that `scale_a` takes.
        b_colsum: int32 [N], the sum of each column of `b`. Saves a pass over `b` when there is a
            zero point.
        out: Of `out_dtype`; filled and returned.

    Returns:
        [..., M, N].
    """
    return _C.scaled_mm(a, b, scale_a, scale_b, out_dtype, bias, zero_point, b_colsum, out)


@operator({"out": lambda call: with_last(call.a, call.b.shape[1], "int32")})
def int_mm(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """The exact int32 product [..., M, N] of int8 `a` [..., M, K] and `b` [K, N].

    K is at most 131,071. `weight.T` of an [N, K] weight is the fast layout for `b`.
    """
    return _C.int_mm(a, b, out)
