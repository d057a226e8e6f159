"""The operators behind rabbet.bits."""

import torch
from torch import Tensor

from rabbet import _C
from rabbet._torch_library.registry import define, with_last

define(
    'pack(Tensor x, int zero=-1, str bitorder="big") -> Tensor',
    lambda x, zero=-1, bitorder="big": _C.pack(x, zero, bitorder),
    lambda x, *_: with_last(x, (x.shape[-1] + 7) // 8, torch.uint8),
)
define(
    'unpack(Tensor packed, SymInt k, ScalarType dtype=int8, str bitorder="big") -> Tensor',
    lambda packed, k, dtype=torch.int8, bitorder="big": _C.unpack(packed, k, dtype, bitorder),
    lambda packed, k, dtype=torch.int8, *_: with_last(packed, k, dtype),
)
define(
    "matmul(Tensor a, Tensor b, int zero=-1) -> Tensor",
    lambda a, b, zero=-1: _C.matmul(a, b, zero),
    lambda a, b, *_: with_last(a, b.shape[-1], a.dtype),
)


def _fake_matmul_packed(
    a: Tensor,
    b: Tensor,
    _k: int,
    out_dtype: torch.dtype = torch.int32,
    _scale: Tensor | None = None,
    _bias: Tensor | None = None,
    threshold: Tensor | None = None,
    _flip: Tensor | None = None,
) -> Tensor:
    if threshold is None:
        return with_last(a, b.shape[0], out_dtype)
    return with_last(a, (b.shape[0] + 7) // 8, torch.uint8)


define(
    "matmul_packed(Tensor a, Tensor b, SymInt k, ScalarType out_dtype=int32, Tensor? scale=None,"
    " Tensor? bias=None, Tensor? threshold=None, Tensor? flip=None) -> Tensor",
    lambda a, b, k, out_dtype=torch.int32, scale=None, bias=None, threshold=None, flip=None: (
        _C.matmul_packed(a, b, k, out_dtype, scale, bias, threshold, flip, None)
    ),
    _fake_matmul_packed,
)
define(
    "hamming(Tensor a, Tensor b) -> Tensor",
    _C.hamming,
    lambda a, b: with_last(a, b.shape[0], torch.int32),
)
