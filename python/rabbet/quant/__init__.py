"""The int8 and float8 matrix product with scales, and the quantiser that feeds it."""

from rabbet import _C
from rabbet._core.arrays import Array as _Array
from rabbet._core.arrays import DTypeLike as _DTypeLike
from rabbet._torch import hook as _torch

__all__ = ["int_mm", "quantize", "scaled_mm"]


def scaled_mm(
    a: _Array,
    b: _Array,
    scale_a: _Array | float,
    scale_b: _Array | float,
    out_dtype: _DTypeLike,
    bias: _Array | None = None,
    *,
    zero_point: _Array | int | None = None,
    b_colsum: _Array | None = None,
    out: _Array | None = None,
) -> _Array:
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
    if _torch.needs_dispatcher(a):
        op, torch_ops = "rabbet.quant.scaled_mm", _torch.operators
        result = torch_ops.ops.scaled_mm(
            a,
            b,
            torch_ops.as_tensor(scale_a, "float32", a),
            torch_ops.as_tensor(scale_b, "float32", a),
            torch_ops.as_dtype(op, "out_dtype", out_dtype),
            bias,
            torch_ops.as_tensor(zero_point, "int32", a),
            b_colsum,
        )
        return torch_ops.deliver(op, result, out)
    return _C.scaled_mm(a, b, scale_a, scale_b, out_dtype, bias, zero_point, b_colsum, out)


def int_mm(a: _Array, b: _Array, *, out: _Array | None = None) -> _Array:
    """The exact int32 product [..., M, N] of int8 `a` [..., M, K] and `b` [K, N].

    K is at most 131,071. `weight.T` of an [N, K] weight is the fast layout for `b`.
    """
    if _torch.needs_dispatcher(a):
        result = _torch.operators.ops.int_mm(a, b)
        return _torch.operators.deliver("rabbet.quant.int_mm", result, out)
    return _C.int_mm(a, b, out)


def quantize(
    x: _Array,
    scale: _Array | float | None = None,
    zero_point: _Array | int | None = None,
    *,
    symmetric: bool = True,
    dtype: _DTypeLike = "int8",
) -> tuple[_Array, _Array, _Array | None]:
    """Quantise each row of `x`: `q = clamp(rint(x / scale) + zero_point, -128, 127)`.

    Without a `scale`, each row gets its own:

    ```
    symmetric:   scale = max|x| / 127
    asymmetric:  scale = (hi - lo) / 255,  zero_point = rint(-128 - lo / scale)
                 where lo = min(min x, 0) and hi = max(max x, 0)
    ```

    All of it is float32 with true division and ties to even, and the same bits on every device.
    A computed scale is at least 2^-126. A row with NaN or infinity gets a NaN scale and zeros.

    Args:
        x: [..., K] of any float dtype.
        scale: A number, one element, or one for each row: [...] or [..., 1].
        zero_point: int32, in any form that `scale` takes. Given exactly when `scale` is and
            `symmetric` is false.
        symmetric: Whether zero maps to 0.
        dtype: int8, or (PyTorch only, symmetric) float8_e4m3fn, for which `scale = max|x| / 448`
            and `q` saturates.

    Returns:
        `(q, scale, zero_point)`. Computed ones are float32 and int32 [..., 1]; given ones come back
        as they are. `zero_point` is `None` when symmetric.
    """
    op = "rabbet.quant.quantize"
    if (zero_point is not None) != (scale is not None and not symmetric):
        raise ValueError(
            f"{op}: zero_point is {'missing' if zero_point is None else 'given'}, with scale "
            f"{'missing' if scale is None else 'given'} and symmetric={symmetric}; expected it "
            "exactly when there is a scale and symmetric=False."
        )
    if _torch.needs_dispatcher(x):
        torch_ops = _torch.operators
        dtype = torch_ops.as_dtype(op, "dtype", dtype)
        if scale is not None:
            scales = torch_ops.as_tensor(scale, "float32", x)
            zero_points = torch_ops.as_tensor(zero_point, "int32", x)
            return torch_ops.ops.quantize_static(x, scales, zero_points, dtype), scale, zero_point
        fit = torch_ops.ops.quantize if symmetric else torch_ops.ops.quantize_asymmetric
        fitted = fit(x, dtype)
    elif scale is not None:
        return _C.quantize_static(x, scale, zero_point, dtype), scale, zero_point
    else:
        fitted = _C.quantize(x, symmetric, dtype)
    return fitted[0], fitted[1], None if symmetric else fitted[2]
