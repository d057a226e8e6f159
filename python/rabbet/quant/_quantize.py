"""The quantisers. `quantize` chooses among four operators, which differ in their results."""

from __future__ import annotations

from rabbet import _C
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, DTypeLike, Sizes
from rabbet._core.results import Describe, Result, like, with_last

__all__ = ["gated_quantize", "quantize", "rms_norm_quantize"]


def quantize(
    x: Array,
    scale: Array | float | None = None,
    zero_point: Array | int | None = None,
    *,
    symmetric: bool = True,
    dtype: DTypeLike = "int8",
    block: Sizes | None = None,
) -> tuple[Array, Array, Array | None]:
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
        block: `(1, 128)` or `(128, 128)`, for float8 without a `scale`. Each block of that many
            rows and columns then gets its own scale, as a row otherwise does. Blocks at the edges
            are partial.

    Returns:
        `(q, scale, zero_point)`. Computed ones are float32 and int32 [..., 1]; given ones come back
        as they are. `zero_point` is `None` when symmetric. With `block=(r, c)`, the scales of
        [..., M, K] are [..., ceil(M / r), ceil(K / c)].
    """
    if block is not None and (scale is not None or not symmetric):
        raise ValueError(
            "rabbet.quant.quantize: block is given, with "
            f"{'symmetric=False' if scale is None else 'a scale'}; expected it only for scales "
            "that are computed and symmetric."
        )
    if (zero_point is not None) != (scale is not None and not symmetric):
        raise ValueError(
            "rabbet.quant.quantize: zero_point is "
            f"{'missing' if zero_point is None else 'given'}, with scale "
            f"{'missing' if scale is None else 'given'} and symmetric={symmetric}; expected it "
            "exactly when there is a scale and symmetric=False."
        )
    if scale is not None:
        return _quantize_static(x, scale, zero_point, dtype), scale, zero_point
    if block is not None:
        return *_quantize_blocks(x, block, dtype), None
    return (*_quantize(x, dtype), None) if symmetric else _quantize_asymmetric(x, dtype)


_Q: dict[str, Describe] = {"q": lambda call: Result(call.x.shape, call.dtype)}
_SCALE: dict[str, Describe] = {"scale": lambda call: with_last(call.x, 1, "float32")}


@operator(_Q | _SCALE, name="quantize", label="quantize")
def _quantize(x: Array, dtype: DTypeLike = "int8") -> tuple[Array, Array]:
    return _C.quantize(x, True, dtype, None)


@operator(
    _Q | _SCALE | {"zero_point": lambda call: with_last(call.x, 1, "int32")},
    name="quantize_asymmetric",
    label="quantize",
)
def _quantize_asymmetric(x: Array, dtype: DTypeLike = "int8") -> tuple[Array, Array, Array]:
    return _C.quantize(x, False, dtype, None)


@operator(_Q, name="quantize_static", label="quantize")
def _quantize_static(
    x: Array, scale: Array | float, zero_point: Array | int | None = None, dtype: DTypeLike = "int8"
) -> Array:
    return _C.quantize_static(x, scale, zero_point, dtype)


def _quantized(argument: str) -> dict[str, Describe]:
    """`q` and `scale` for values shaped like this argument, in a call with `dtype` and `block`."""

    def scales(x: Array, block: Sizes | None) -> Result:
        if block is None:
            return with_last(x, 1, "float32")
        sides = [1] * x.ndim + list(block)
        counts = [(x.shape[axis] + sides[axis] - 1) // sides[axis] for axis in range(-x.ndim, 0)]
        return Result(counts, "float32")

    return {
        "q": lambda call: Result(getattr(call, argument).shape, call.dtype),
        "scale": lambda call: scales(getattr(call, argument), call.block),
    }


@operator(_quantized("x"), name="quantize_blocks", label="quantize")
def _quantize_blocks(x: Array, block: Sizes, dtype: DTypeLike) -> tuple[Array, Array]:
    return _C.quantize(x, True, dtype, block)


@operator(_quantized("x") | {"total": lambda c: None if c.residual is None else like("x")(c)})
def rms_norm_quantize(
    x: Array,
    weight: Array,
    eps: float = 1e-6,
    *,
    residual: Array | None = None,
    dtype: DTypeLike = "int8",
    block: Sizes | None = None,
) -> tuple[Array, Array, Array | None]:
    """Add a residual, normalise each row by its root mean square, and quantise it, in one pass.

    ```
    total = x + residual                                # in x's dtype; x without a residual
    y = total * rsqrt(mean(total**2) + eps) * weight    # in float32, and never stored
    q, scale, _ = quantize(y, dtype=dtype, block=block)
    ```

    Unless the squares leave float32's range, `scale` is within 1e-5 (relative) of that of an exact
    `y`, and `q` within one step. The last bits depend on the device and on the number of rows.

    Args:
        x: [..., K] of any float dtype.
        weight: [K] of any float dtype.
        eps: 0 or more.
        residual: Of the shape and dtype of `x`.
        dtype: int8, or (PyTorch only) float8_e4m3fn.
        block: `None` for a scale for each row, or with float8 `(1, 128)`.

    Returns:
        `(q, scale, total)`. `scale` is float32 [..., 1], or with `block` [..., ceil(K / 128)].
        `total` is `None` without a residual.
    """
    return _C.rms_norm_quantize(x, weight, eps, residual, dtype, block)


@operator(_quantized("gate"))
def gated_quantize(
    gate: Array,
    up: Array,
    *,
    activation: str = "silu",
    dtype: DTypeLike = "int8",
    block: Sizes | None = None,
) -> tuple[Array, Array]:
    """Quantise `y = activation(gate) * up` in one pass. `y` is float32, and is never stored.

    Unless all its gates lie far below zero, a scale is within 1e-5 (relative) of that of an exact
    `y`, and `q` within one step. The last bits depend on the device.

    Args:
        gate: [..., K] of any float dtype.
        up: Of the shape and dtype of `gate`. The two halves of one [..., 2K] array need no copy.
        activation: `"silu"`, `"gelu"`, or `"gelu_tanh"` for GELU's approximation by tanh.
        dtype: int8, or (PyTorch only) float8_e4m3fn.
        block: `None` for a scale for each row, or with float8 `(1, 128)`.

    Returns:
        `(q, scale)`. `scale` is float32 [..., 1], or with `block` [..., ceil(K / 128)].
    """
    return _C.gated_quantize(gate, up, activation, dtype, block)
