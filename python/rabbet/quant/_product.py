"""The 8-bit matrix products."""

from __future__ import annotations

from rabbet import _C
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, DTypeLike
from rabbet._core.results import with_last

__all__ = ["grouped_scaled_mm", "int_mm", "scaled_mm"]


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

    Float8 may instead have a scale for each block of 128, which is known by the shapes: `scale_a`
    [..., M, ceil(K / 128)] together with `scale_b` [ceil(K / 128), ceil(N / 128)], in any strides.
    For an [N, K] weight that is `weight.T` and `weight_scale.T`. Then, in float32,

    ```
    out = bias[n] + sum_j scale_a[m, j] * scale_b[j, n // 128] * (a[m, block j] @ b[block j, n])
    ```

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


@operator({"out": lambda call: with_last(call.a, call.b.shape[2], call.out_dtype)})
def grouped_scaled_mm(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    offsets: Array,
    out_dtype: DTypeLike,
    bias: Array | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """Multiply each group of rows by its own matrix, as a mixture of experts does, in one call.

    A group's rows are `scaled_mm` of its rows of `a` with its own `b`, `scale_b` and `bias`; for
    int8, bit for bit. Groups have any size, 0 included, and need no padding. Rows after the last
    group are zeros.

    Args:
        a: int8 or float8 [M, K], its rows sorted by group. K is at most 131,071.
        b: [G, K, N] of `a`'s dtype, with 1 to 4,096 groups. `weights.mT` of [G, N, K] weights is
            the fast layout; others are copied.
        scale_a: [M] or [M, 1]; or, for float8 with block scales, [M, ceil(K / 128)].
        scale_b: [G, N], [G, 1, N] or [G, N, 1]; or, with block scales,
            [G, ceil(K / 128), ceil(N / 128)].
        offsets: int32 or int64 [G], where each group's rows end, as in `torch._grouped_mm`. They
            are read on the device, so a replayed graph follows a new routing. Each is clamped to
            lie between the one before it (or 0) and M.
        out_dtype: float16, bfloat16 (PyTorch only) or float32.
        bias: [G, N].
        out: Of `out_dtype`; filled and returned.

    Returns:
        [M, N].
    """
    return _C.grouped_scaled_mm(a, b, scale_a, scale_b, offsets, out_dtype, bias, out)


@operator({"out": lambda call: with_last(call.a, call.b.shape[1], "int32")})
def int_mm(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """The exact int32 product [..., M, N] of int8 `a` [..., M, K] and `b` [K, N].

    K is at most 131,071. `weight.T` of an [N, K] weight is the fast layout for `b`.
    """
    return _C.int_mm(a, b, out)
