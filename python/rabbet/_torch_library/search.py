"""The operators behind rabbet.bits.search and rescore."""

import torch

from rabbet import _C
from rabbet._torch_library.registry import define, with_last

define(
    "search(Tensor queries, Tensor codes, SymInt k, Tensor? mask=None) -> (Tensor, Tensor)",
    lambda queries, codes, k, mask=None: _C.search(queries, codes, k, mask),
    lambda queries, _codes, k, *_: (
        with_last(queries, k, torch.int32),
        with_last(queries, k, torch.int64),
    ),
)
define(
    "rescore(Tensor queries, Tensor vectors, Tensor ids, SymInt k) -> (Tensor, Tensor)",
    _C.rescore,
    lambda queries, _vectors, _ids, k: (
        with_last(queries, k, torch.float32),
        with_last(queries, k, torch.int64),
    ),
)
