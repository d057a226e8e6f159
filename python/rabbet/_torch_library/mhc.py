"""The operators behind rabbet.mhc."""

from rabbet import _C
from rabbet._torch_library.registry import define, ops

define(
    "sinkhorn(Tensor logits, int iters=20, float eps=1e-06, float? floor=None) -> Tensor",
    lambda logits, iters=20, eps=1e-6, floor=None: _C.sinkhorn(logits, iters, eps, floor, None),
    lambda logits, *_: logits.new_empty(logits.shape),
    lambda ctx, grad: (
        ops._missing_gradient(grad, "rabbet.mhc.sinkhorn"),
        *[None] * (len(ctx.needs_input_grad) - 1),
    ),
)
