"""Vectors of +1 and -1 packed into bits, their matrix product, and search by Hamming distance."""

from rabbet import _C
from rabbet._core.arrays import Array as _Array
from rabbet._core.arrays import DTypeLike as _DTypeLike
from rabbet._torch import hook as _torch
from rabbet.bits._search import rescore, search

__all__ = ["hamming", "matmul", "matmul_packed", "pack", "rescore", "search", "unpack"]


def pack(x: _Array, *, zero: int = -1, bitorder: str = "big") -> _Array:
    """The signs of `x` as bits: by default, `numpy.packbits(x > 0, axis=-1)`.

    Args:
        x: [..., K]; bool, integer or float. NaN counts as -1.
        zero: The sign of 0 and -0.0: -1, or +1 to set a bit where `x >= 0`.
        bitorder: "big" as in sentence-transformers, or "little" as in faiss.

    Returns:
        uint8 [..., ceil(K / 8)]. Padding bits are 0.
    """
    if _torch.needs_dispatcher(x):
        return _torch.operators.ops.pack(x, zero, bitorder)
    return _C.pack(x, zero, bitorder)


def unpack(packed: _Array, k: int, dtype: _DTypeLike = "int8", *, bitorder: str = "big") -> _Array:
    """+1 and -1 [..., k], of a signed integer or float dtype, from uint8 [..., ceil(k / 8)]."""
    if _torch.needs_dispatcher(packed):
        dtype = _torch.operators.as_dtype("rabbet.bits.unpack", "dtype", dtype)
        return _torch.operators.ops.unpack(packed, k, dtype, bitorder)
    return _C.unpack(packed, k, dtype, bitorder)


def matmul(a: _Array, b: _Array, *, zero: int = -1) -> _Array:
    """`sign(a) @ sign(b)`, with signs as `pack` takes them.

    Args:
        a: Float [..., M, K]. K is at most 2^24.
        b: Float [K, N], in either layout.
        zero: The sign of 0.

    Returns:
        [..., M, N] of `a`'s dtype: the exact sum, rounded once.
    """
    if _torch.needs_dispatcher(a):
        return _torch.operators.ops.matmul(a, b, zero)
    return _C.matmul(a, b, zero)


def matmul_packed(
    a: _Array,
    b: _Array,
    k: int,
    *,
    out_dtype: _DTypeLike = "int32",
    scale: _Array | None = None,
    bias: _Array | None = None,
    threshold: _Array | None = None,
    flip: _Array | None = None,
    out: _Array | None = None,
) -> _Array:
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
    if _torch.needs_dispatcher(a):
        op, torch_ops = "rabbet.bits.matmul_packed", _torch.operators
        dtype = torch_ops.as_dtype(op, "out_dtype", out_dtype)
        result = torch_ops.ops.matmul_packed(a, b, k, dtype, scale, bias, threshold, flip)
        return torch_ops.deliver(op, result, out)
    return _C.matmul_packed(a, b, k, out_dtype, scale, bias, threshold, flip, out)


def hamming(a: _Array, b: _Array) -> _Array:
    """The bits in which rows differ: int32 [..., M, N] from uint8 [..., M, B] and [N, B]."""
    if _torch.needs_dispatcher(a):
        return _torch.operators.ops.hamming(a, b)
    return _C.hamming(a, b)
