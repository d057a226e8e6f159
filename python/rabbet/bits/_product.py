"""Packing signs into bits, and the products of packed rows."""

from __future__ import annotations

from rabbet import _C
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, DTypeLike, Size
from rabbet._core.results import last_size, with_last

__all__ = ["hamming", "matmul", "matmul_packed", "pack", "unpack"]


@operator({"out": lambda call: with_last(call.x, (last_size(call.x) + 7) // 8, "uint8")})
def pack(x: Array, *, zero: int = -1, bitorder: str = "big") -> Array:
    """The signs of `x` as bits: by default, `numpy.packbits(x > 0, axis=-1)`.

    Args:
        x: [..., K]; bool, integer or float. NaN counts as -1.
        zero: The sign of 0 and -0.0: -1, or +1 to set a bit where `x >= 0`.
        bitorder: "big" as in sentence-transformers, or "little" as in faiss.

    Returns:
        uint8 [..., ceil(K / 8)]. Padding bits are 0.
    """
    return _C.pack(x, zero, bitorder)


@operator({"out": lambda call: with_last(call.packed, call.k, call.dtype)})
def unpack(packed: Array, k: Size, dtype: DTypeLike = "int8", *, bitorder: str = "big") -> Array:
    """+1 and -1 [..., k], of a signed integer or float dtype, from uint8 [..., ceil(k / 8)]."""
    return _C.unpack(packed, k, dtype, bitorder)


@operator({"out": lambda call: with_last(call.a, call.b.shape[1], call.a.dtype)})
def matmul(a: Array, b: Array, *, zero: int = -1) -> Array:
    """`sign(a) @ sign(b)`, with signs as `pack` takes them.

    Args:
        a: Float [..., M, K]. K is at most 2^24.
        b: Float [K, N], in either layout.
        zero: The sign of 0.

    Returns:
        [..., M, N] of `a`'s dtype: the exact sum, rounded once.
    """
    return _C.matmul(a, b, zero)


@operator(
    {
        "out": lambda call: (
            with_last(call.a, call.b.shape[0], call.out_dtype)
            if call.threshold is None
            else with_last(call.a, (call.b.shape[0] + 7) // 8, "uint8")
        )
    }
)
def matmul_packed(
    a: Array,
    b: Array,
    k: Size,
    *,
    out_dtype: DTypeLike = "int32",
    scale: Array | None = None,
    bias: Array | None = None,
    threshold: Array | None = None,
    flip: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The dot products of packed rows: `k - 2 * hamming(a, b)`.

    Padding bits are not masked, so any bit order works as long as both sides pad alike.

    Args:
        a: uint8 [..., M, B], with B = ceil(k / 8).
        b: uint8 [N, B].
        k: Bits in a row, at most 2^24.
        out_dtype: int32, int16 (for k <= 32,767) or a float dtype.
        scale: Float [N], for a float `out_dtype`: the result is then the float32
            `fma(scale, dot, bias)`, rounded.
        bias: Float [N], likewise.
        threshold: int32 [N]. The result is then the bits `(dot >= threshold) != flip`, laid out
            as by `pack`: a batch norm and a sign, ready for the next layer.
        flip: bool [N], beside `threshold`.
        out: Filled and returned.

    Returns:
        [..., M, N] of `out_dtype`; with `threshold`, uint8 [..., M, ceil(N / 8)].
    """
    return _C.matmul_packed(a, b, k, out_dtype, scale, bias, threshold, flip, out)


@operator({"out": lambda call: with_last(call.a, call.b.shape[0], "int32")})
def hamming(a: Array, b: Array) -> Array:
    """The bits in which rows differ: int32 [..., M, N] from uint8 [..., M, B] and [N, B]."""
    return _C.hamming(a, b)
