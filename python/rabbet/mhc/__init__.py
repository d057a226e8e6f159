"""Manifold-constrained hyper-connections (mHC): batched Sinkhorn, and the layer around it.

A token has n streams (1 to 8) of width C. `x` is [..., n, C], and `f` (a sublayer's output) and `u`
(its input) are [..., C], all of one float dtype. The gates `pre` and `post` [..., n] and `mix`
[..., n, n] are float32, or float64 for float64 streams; sums are formed in that type.

```
m     = (weight @ flatten(x)) * rsqrt(mean(x**2) + norm_eps)
pre   = sigmoid(scale[0] * m[:n] + bias[:n]) + eps
post  = 2 * sigmoid(scale[1] * m[n:2n] + bias[n:2n])
mix   = sinkhorn((scale[2] * m[2n:] + bias[2n:]).reshape(n, n), iters, eps)
u     = sum_j pre[j] * x[j]
x'[k] = post[k] * f + sum_j mix[j, k] * x[j]
```

With PyTorch, every function has a gradient for each of its arrays.
"""

from rabbet import _C
from rabbet._core.arrays import Array as _Array
from rabbet._torch import hook as _torch

__all__ = ["head", "post", "post_pre", "pre", "sinkhorn", "split_sinkhorn"]


def _is_recorded(*arrays: _Array) -> bool:
    """Whether PyTorch traces this call, or needs its gradient."""
    return any(_torch.needs_dispatcher(array, True) for array in arrays)


def _as_streams(f: _Array, x: _Array) -> _Array:
    """Autocast gives a sublayer's output its own dtype, whatever that of the streams."""
    if getattr(f, "dtype", None) is getattr(x, "dtype", None) or _torch.operators is None:
        return f
    torch = _torch.operators.torch
    tensors = isinstance(f, torch.Tensor) and isinstance(x, torch.Tensor)
    return f.to(x.dtype) if tensors and torch.is_autocast_enabled(x.device.type) else f


def sinkhorn(
    logits: _Array,
    iters: int = 20,
    eps: float = 1e-6,
    *,
    floor: float | None = None,
    out: _Array | None = None,
) -> _Array:
    """Make each matrix nearly doubly stochastic.

    ```
    P = softmax(logits, over each row) + floor
    P = P / (column sums + eps)
    repeat iters - 1 times:  P = P / (row sums + eps);  P = P / (column sums + eps)
    ```

    The defaults are DeepSeek-V4's; `floor=0, eps=1e-7` is the plain form. The result is the
    iterate, whether or not it has converged. A row or column whose sum and eps are both 0 stays 0,
    and a logit of -inf has softmax 0. The gradient is that of the unrolled rounds.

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
    if _torch.needs_dispatcher(logits, True):
        result = _torch.operators.call_mhc("sinkhorn", (logits,), iters, eps, floor)
        return _torch.operators.deliver("rabbet.mhc.sinkhorn", result, out)
    return _C.sinkhorn(logits, iters, eps, floor, out)


def split_sinkhorn(
    mixes: _Array, scale: _Array, bias: _Array, n: int = 4, iters: int = 20, eps: float = 1e-6
) -> tuple[_Array, _Array, _Array]:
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
    arrays = mixes, scale, bias
    if _is_recorded(*arrays):
        pre, post, mix = _torch.operators.call_mhc("split_sinkhorn", arrays, n, iters, eps)
    else:
        pre, post, mix = _C.split_sinkhorn(*arrays, n, iters, eps)
    return pre, post, mix


def pre(
    x: _Array,
    weight: _Array,
    bias: _Array,
    scale: _Array,
    *,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[_Array, _Array, _Array]:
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
    arrays = x, weight, bias, scale
    if _is_recorded(*arrays):
        u, gate, mix, _ = _torch.operators.call_mhc("mhc_pre", arrays, iters, eps, norm_eps)
    else:
        u, gate, mix = _C.mhc_pre(*arrays, iters, eps, norm_eps, False)
    return u, gate, mix


def post(f: _Array, x: _Array, post: _Array, mix: _Array) -> _Array:
    """Mix the streams, and add a sublayer's output to them.

    Args:
        f: [..., C], in x's dtype. Under `torch.autocast` it is converted to that.
        x: [..., n, C].
        post: [..., n], from `pre`.
        mix: [..., n, n], from `pre`. It is applied transposed.

    Returns:
        The next `x`.
    """
    arrays = _as_streams(f, x), x, post, mix
    if _is_recorded(*arrays):
        return _torch.operators.call_mhc("mhc_post", arrays)
    return _C.mhc_post(*arrays)


def post_pre(
    f: _Array,
    x: _Array,
    post: _Array,
    mix: _Array,
    weight: _Array,
    bias: _Array,
    scale: _Array,
    *,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[_Array, _Array, _Array, _Array]:
    """`post`, then `pre` of its rounded result, which is projected as it is written.

    Returns:
        The next `x`, and its `u`, `post` and `mix`.
    """
    arrays = _as_streams(f, x), x, post, mix, weight, bias, scale
    if _is_recorded(*arrays):
        x, u, post, mix, _ = _torch.operators.call_mhc("mhc_post_pre", arrays, iters, eps, norm_eps)
    else:
        x, u, post, mix = _C.mhc_post_pre(*arrays, iters, eps, norm_eps, False)
    return x, u, post, mix


def head(
    x: _Array,
    weight: _Array,
    bias: _Array,
    scale: _Array,
    *,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> _Array:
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
    arrays = x, weight, bias, scale
    if _is_recorded(*arrays):
        return _torch.operators.call_mhc("mhc_head", arrays, eps, norm_eps)[0]
    return _C.mhc_head(*arrays, eps, norm_eps, False)
