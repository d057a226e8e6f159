"""Reading a sublayer's input from the streams, and writing its output back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rabbet import _C
from rabbet._core.arrays import is_tensor
from rabbet._core.declaration import Gradient, operator
from rabbet._core.parameters import Array
from rabbet._core.results import Describe, Result, like
from rabbet.mhc import _layer_backward as backward
from rabbet.mhc._gates import sums

__all__ = ["head", "post", "post_pre", "pre"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_UPDATE = ("f", "x", "post", "mix")
_PARAMETERS = ("weight", "bias", "scale")

_READING: dict[str, Describe] = {
    "u": lambda call: Result((*call.x.shape[:-2], call.x.shape[-1]), call.x.dtype),
    "post": lambda call: sums(call.x, *call.x.shape[:-1]),
    "mix": lambda call: sums(call.x, *call.x.shape[:-1], call.x.shape[-2]),
}
# The mixes and the norm's factor, which are all that a backward pass keeps beside the streams.
_SAVED: dict[str, Describe] = {
    "saved": lambda call: sums(call.x, *call.x.shape[:-2], call.weight.shape[0] + 1)
}


def _is_autocasting(f: Array, x: Array) -> bool:
    if not (is_tensor(f) and is_tensor(x)) or x.device.type == "meta":
        return False
    return sys.modules["torch"].is_autocast_enabled(x.device.type)


def _following_autocast(function: _Function) -> _Function:
    """Autocast gives a sublayer's output `f` its own dtype, whatever that of the streams."""

    @functools.wraps(function)
    def convert(f: Array, x: Array, *args: Any, **kwargs: Any) -> Any:
        if getattr(f, "dtype", None) is not getattr(x, "dtype", None) and _is_autocasting(f, x):
            f = f.to(x.dtype)
        return function(f, x, *args, **kwargs)

    return cast(_Function, convert)


@operator(
    _READING,
    name="mhc_{}",
    schema_defaults=False,
    gradient=Gradient(
        backward.pre_backward,
        of=("x", *_PARAMETERS),
        keeps=_SAVED,
        forward=lambda *arguments: _C.mhc_pre(*arguments, True),
        lends=("x", "mix"),
    ),
)
def pre(
    x: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    *,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Array, Array, Array]:
    """Read a sublayer's input from the streams, with the gates that will write its output back.

    Args:
        x: [..., n, C].
        weight: [2n + n*n, n*C], in float32 or x's dtype.
        bias: [2n + n*n], likewise.
        scale: [3], likewise.
        iters: Sinkhorn's rounds; at least 1.
        eps: At least 0.
        norm_eps: At least 0.

    Returns:
        `u` [..., C], `post` [..., n] and `mix` [..., n, n].
    """
    return _C.mhc_pre(x, weight, bias, scale, iters, eps, norm_eps, False)


@_following_autocast
@operator(
    {"out": like("x")},
    name="mhc_{}",
    gradient=Gradient(backward.post_backward, of=_UPDATE, borrows=("x", "mix")),
)
def post(f: Array, x: Array, post: Array, mix: Array) -> Array:
    """Mix the streams, and add a sublayer's output to them.

    Args:
        f: [..., C], in x's dtype. Under `torch.autocast` it is converted to that.
        x: [..., n, C].
        post: [..., n], from `pre`.
        mix: [..., n, n], from `pre`. It is applied transposed.

    Returns:
        The next `x`.
    """
    return _C.mhc_post(f, x, post, mix)


@_following_autocast
@operator(
    {"new_x": like("x"), **_READING},
    name="mhc_{}",
    schema_defaults=False,
    gradient=Gradient(
        backward.post_pre_backward,
        of=_UPDATE + _PARAMETERS,
        keeps=_SAVED,
        forward=lambda *arguments: _C.mhc_post_pre(*arguments, True),
        borrows=("x", "mix"),
    ),
)
def post_pre(
    f: Array,
    x: Array,
    post: Array,
    mix: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    *,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Array, Array, Array, Array]:
    """`post`, then `pre` of its rounded result, which is projected as it is written.

    Returns:
        The next `x`, and its `u`, `post` and `mix`.
    """
    return _C.mhc_post_pre(f, x, post, mix, weight, bias, scale, iters, eps, norm_eps, False)


@operator(
    {"out": _READING["u"]},
    name="mhc_{}",
    schema_defaults=False,
    gradient=Gradient(
        backward.head_backward,
        of=("x", *_PARAMETERS),
        keeps=_SAVED,
        forward=lambda *arguments: _C.mhc_head(*arguments, True),
    ),
)
def head(
    x: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    *,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> Array:
    """Fold the streams into one at the end of a model: `pre` without `post` and `mix`.

    Args:
        x: [..., n, C].
        weight: [n, n*C], in float32 or x's dtype.
        bias: [n], likewise.
        scale: [1], likewise.
        eps: At least 0.
        norm_eps: At least 0.

    Returns:
        `u` [..., C].
    """
    return _C.mhc_head(x, weight, bias, scale, eps, norm_eps, False)
