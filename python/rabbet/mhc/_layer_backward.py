"""The backward operators of the mHC layer. `Gradient` fills their parameters by name."""

from __future__ import annotations

from rabbet import _C
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array
from rabbet._core.results import gradients_of


@operator(
    gradients_of("x", "weight", "bias", "scale"), name="mhc_{}", label="pre", is_backward=True
)
def pre_backward(
    grad_u: Array,
    grad_post: Array,
    grad_mix: Array,
    saved: Array,
    x: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    iters: int,
    eps: float,
    norm_eps: float,
    other_grad_x: Array | None = None,
) -> tuple[Array, Array, Array, Array]:
    return _C.mhc_pre_backward(
        grad_u,
        grad_post,
        grad_mix,
        saved,
        x,
        weight,
        bias,
        scale,
        iters,
        eps,
        norm_eps,
        other_grad_x,
    )


@operator(gradients_of("f", "x", "post", "mix"), name="mhc_{}", label="post", is_backward=True)
def post_backward(
    grad_out: Array, f: Array, x: Array, post: Array, mix: Array
) -> tuple[Array, Array, Array, Array]:
    return _C.mhc_post_backward(grad_out, f, x, post, mix)


@operator(
    gradients_of("f", "x", "post", "mix", "weight", "bias", "scale"),
    name="mhc_{}",
    label="post_pre",
    is_backward=True,
)
def post_pre_backward(
    grad_new_x: Array,
    grad_u: Array,
    grad_post: Array,
    grad_mix: Array,
    new_x: Array,
    saved: Array,
    f: Array,
    x: Array,
    post: Array,
    mix: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    iters: int,
    eps: float,
    norm_eps: float,
) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
    return _C.mhc_post_pre_backward(
        grad_new_x,
        grad_u,
        grad_post,
        grad_mix,
        new_x,
        saved,
        f,
        x,
        post,
        mix,
        weight,
        bias,
        scale,
        iters,
        eps,
        norm_eps,
    )


@operator(
    gradients_of("x", "weight", "bias", "scale"), name="mhc_{}", label="head", is_backward=True
)
def head_backward(
    grad_out: Array,
    saved: Array,
    x: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    eps: float,
    norm_eps: float,
) -> tuple[Array, Array, Array, Array]:
    return _C.mhc_head_backward(grad_out, saved, x, weight, bias, scale, eps, norm_eps)
