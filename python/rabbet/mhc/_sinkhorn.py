"""Batched Sinkhorn, alone and as the last of a token's three gates."""

from __future__ import annotations

from rabbet import _C
from rabbet._core.declaration import Gradient, operator
from rabbet._core.parameters import Array
from rabbet._core.results import gradients_of, like
from rabbet.mhc._gates import sums

__all__ = ["sinkhorn", "split_sinkhorn"]


@operator(gradients_of("logits"), name="sinkhorn_backward", label="sinkhorn", is_backward=True)
def _sinkhorn_backward(
    grad_out: Array, logits: Array, iters: int, eps: float, floor: float | None
) -> Array:
    return _C.sinkhorn_backward(grad_out, logits, iters, eps, floor)


@operator({"out": like("logits")}, gradient=Gradient(_sinkhorn_backward, of=("logits",)))
def sinkhorn(
    logits: Array,
    iters: int = 20,
    eps: float = 1e-6,
    *,
    floor: float | None = None,
    out: Array | None = None,
) -> Array:
    """Make each matrix nearly doubly stochastic.

    ```
    P = softmax(logits, over each row) + floor
    P = P / (column sums + eps)
    repeat iters - 1 times:  P = P / (row sums + eps);  P = P / (column sums + eps)
    ```

    The defaults are DeepSeek-V4's; `floor=0` gives the textbook iteration, started from each row's
    softmax. The result is the iterate, whether or not it has converged. A row or column whose sum
    and eps are both 0 stays 0, and a logit of -inf has softmax 0. The gradient is that of the
    unrolled rounds.

    Args:
        logits: [..., n, n] with 1 <= n <= 64; float16, bfloat16 (both computed in float32),
            float32 or float64.
        iters: At least 1.
        eps: At least 0.
        floor: At least 0; `eps` when not given.
        out: Filled and returned. It may be `logits`.

    Returns:
        An array of the shape and dtype of `logits`.
    """
    return _C.sinkhorn(logits, iters, eps, floor, out)


@operator(
    gradients_of("mixes", "scale", "bias"),
    name="split_sinkhorn_backward",
    label="split_sinkhorn",
    is_backward=True,
)
def _split_sinkhorn_backward(
    grad_pre: Array,
    grad_post: Array,
    grad_mix: Array,
    mixes: Array,
    scale: Array,
    bias: Array,
    n: int,
    iters: int,
    eps: float,
) -> tuple[Array, Array, Array]:
    return _C.split_sinkhorn_backward(
        grad_pre, grad_post, grad_mix, mixes, scale, bias, n, iters, eps
    )


@operator(
    {
        "pre": lambda call: sums(call.mixes, *call.mixes.shape[:-1], call.n),
        "post": lambda call: sums(call.mixes, *call.mixes.shape[:-1], call.n),
        "mix": lambda call: sums(call.mixes, *call.mixes.shape[:-1], call.n, call.n),
    },
    gradient=Gradient(_split_sinkhorn_backward, of=("mixes", "scale", "bias")),
    schema_defaults=False,
)
def split_sinkhorn(
    mixes: Array, scale: Array, bias: Array, n: int = 4, iters: int = 20, eps: float = 1e-6
) -> tuple[Array, Array, Array]:
    """Turn each token's mixes `m` into its gates.

    Args:
        mixes: [..., 2n + n*n], of any float dtype.
        scale: [3], in float32 or the dtype of `mixes`.
        bias: [2n + n*n], likewise.
        n: 1 to 8.
        iters: Sinkhorn's rounds; at least 1.
        eps: At least 0.

    Returns:
        `pre` and `post` [..., n], and `mix` [..., n, n].
    """
    return _C.split_sinkhorn(mixes, scale, bias, n, iters, eps)
