"""One token through 8-bit layers in one launch, for `rabbet.hf`'s fused blocks on a GPU."""

from __future__ import annotations

from typing import Any

from rabbet import _C
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, Arrays
from rabbet._core.results import Result, with_last

# As in src/ops/quant/token/token.h.
LENGTH_MULTIPLE = 16
LONGEST = 32768
LONGEST_WITH_GAIN = LONGEST // 2


def _result(call: Any) -> Result:
    rows = sum(weight.shape[0] for weight in call.weights)
    return with_last(call.x, rows if call.activation is None else rows // 2, call.x.dtype)


@operator({"out": _result}, name="_{}")
def project_token(
    x: Array,
    weights: Arrays,
    scales: Arrays,
    biases: Arrays,
    has_block_scales: bool,
    gain: Array | None,
    eps: float,
    activation: str | None,
    residual: Array | None,
) -> Array:
    """src/ops/quant/token/token.h has the contract. `biases` may be empty."""
    return _C.project_token(
        x, weights, scales, biases, has_block_scales, gain, eps, activation, residual
    )
