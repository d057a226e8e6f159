"""The operators behind rabbet.bits."""

import torch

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
define(
    "matmul_packed(Tensor a, Tensor b, SymInt k, ScalarType out_dtype=int32) -> Tensor",
    lambda a, b, k, out_dtype=torch.int32: _C.matmul_packed(a, b, k, out_dtype, None),
    lambda a, b, _k, out_dtype=torch.int32: with_last(a, b.shape[0], out_dtype),
)
define(
    "hamming(Tensor a, Tensor b) -> Tensor",
    _C.hamming,
    lambda a, b: with_last(a, b.shape[0], torch.int32),
)
