"""The operators behind rabbet.quant."""

import torch
from torch import Tensor

from rabbet import _C
from rabbet._torch_library.registry import define, with_last

define(
    "scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType out_dtype,"
    " Tensor? bias=None, Tensor? zero_point=None, Tensor? b_colsum=None) -> Tensor",
    lambda a, b, scale_a, scale_b, out_dtype, bias=None, zero_point=None, b_colsum=None: (
        _C.scaled_mm(a, b, scale_a, scale_b, out_dtype, bias, zero_point, b_colsum, None)
    ),
    lambda a, b, _scale_a, _scale_b, out_dtype, *_: with_last(a, b.shape[-1], out_dtype),
)
define(
    "int_mm(Tensor a, Tensor b) -> Tensor",
    lambda a, b: _C.int_mm(a, b, None),
    lambda a, b: with_last(a, b.shape[-1], torch.int32),
)


def _fake_quantize(x: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), with_last(x, 1, torch.float32)


define(
    "quantize(Tensor x, ScalarType dtype=int8) -> (Tensor, Tensor)",
    lambda x, dtype=torch.int8: _C.quantize(x, True, dtype),
    _fake_quantize,
)
define(
    "quantize_asymmetric(Tensor x, ScalarType dtype=int8) -> (Tensor, Tensor, Tensor)",
    lambda x, dtype=torch.int8: _C.quantize(x, False, dtype),
    lambda x, dtype=torch.int8: (*_fake_quantize(x, dtype), with_last(x, 1, torch.int32)),
)
define(
    "quantize_static(Tensor x, Tensor scale, Tensor? zero_point=None, ScalarType dtype=int8)"
    " -> Tensor",
    lambda x, scale, zero_point=None, dtype=torch.int8: _C.quantize_static(
        x, scale, zero_point, dtype
    ),
    lambda x, _scale, _zero_point=None, dtype=torch.int8: x.new_empty(x.shape, dtype=dtype),
)
