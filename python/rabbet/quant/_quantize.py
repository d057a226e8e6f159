"""The quantiser. It chooses among three operators, which differ in their results."""

from __future__ import annotations

from rabbet import _C
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, DTypeLike
from rabbet._core.results import Describe, Result, with_last

__all__ = ["quantize"]


def quantize(
    x: Array,
    scale: Array | float | None = None,
    zero_point: Array | int | None = None,
    *,
    symmetric: bool = True,
    dtype: DTypeLike = "int8",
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

    Returns:
        `(q, scale, zero_point)`. Computed ones are float32 and int32 [..., 1]; given ones come back
        as they are. `zero_point` is `None` when symmetric.
    """
    if (zero_point is not None) != (scale is not None and not symmetric):
        raise ValueError(
            "rabbet.quant.quantize: zero_point is "
            f"{'missing' if zero_point is None else 'given'}, with scale "
            f"{'missing' if scale is None else 'given'} and symmetric={symmetric}; expected it "
            "exactly when there is a scale and symmetric=False."
        )
    if scale is not None:
        return _quantize_static(x, scale, zero_point, dtype), scale, zero_point
    return (*_quantize(x, dtype), None) if symmetric else _quantize_asymmetric(x, dtype)


_Q: dict[str, Describe] = {"q": lambda call: Result(call.x.shape, call.dtype)}
_SCALE: dict[str, Describe] = {"scale": lambda call: with_last(call.x, 1, "float32")}


@operator(_Q | _SCALE, name="quantize", label="quantize")
def _quantize(x: Array, dtype: DTypeLike = "int8") -> tuple[Array, Array]:
    return _C.quantize(x, True, dtype)


@operator(
    _Q | _SCALE | {"zero_point": lambda call: with_last(call.x, 1, "int32")},
    name="quantize_asymmetric",
    label="quantize",
)
def _quantize_asymmetric(x: Array, dtype: DTypeLike = "int8") -> tuple[Array, Array, Array]:
    return _C.quantize(x, False, dtype)


@operator(_Q, name="quantize_static", label="quantize")
def _quantize_static(
    x: Array, scale: Array | float, zero_point: Array | int | None = None, dtype: DTypeLike = "int8"
) -> Array:
    return _C.quantize_static(x, scale, zero_point, dtype)
