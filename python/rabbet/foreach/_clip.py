"""Clipping gradients by their total norm."""

from __future__ import annotations

from rabbet._core.arrays import is_dtensor
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, Arrays
from rabbet._core.warn import warn
from rabbet._torch.hook import require_torch
from rabbet.foreach import _devices
from rabbet.foreach._norm import total_norm

__all__ = ["clip_grad_norm_"]


@operator(name="foreach_clip_", label="clip_grad_norm_")
def _clip_(tensors: Arrays, total_norm: Array, max_norm: float) -> None:
    _devices.clip(tensors, total_norm, max_norm)


def clip_grad_norm_(
    parameters: Array | Arrays,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Array:
    """Scale the gradients of PyTorch parameters down to a total norm of `max_norm`.

    A replacement for `torch.nn.utils.clip_grad_norm_`, for norms of order 1, 2 and inf. With
    DTensors, every rank calls it; the norm is that of the whole gradients, and a plain tensor.

    Args:
        parameters: A tensor or an iterable of them; those without a gradient are left out.
        max_norm: Gradients are multiplied by `min(1, max_norm / (norm + 1e-6))`.
        norm_type: The norm's order.
        error_if_nonfinite: Wait for the device, and raise `RuntimeError` with the gradients
            unchanged if the norm is NaN or infinite.

    Returns:
        The total norm before clipping, as `total_norm` gives it.
    """
    op = "rabbet.foreach.clip_grad_norm_"
    require_torch(op)
    import torch

    from rabbet._torch.fsdp import sharded_by_fsdp1

    listed = [parameters] if isinstance(parameters, torch.Tensor) else [*parameters]
    grads, all_plain = [], True
    for index, parameter in enumerate(listed):
        if not isinstance(parameter, torch.Tensor):
            raise TypeError(
                f"{op}: parameters[{index}] is of type {type(parameter).__name__}; "
                "expected a PyTorch tensor."
            )
        if (grad := parameter.grad) is not None:
            grads.append(grad)
            all_plain = all_plain and type(grad) is torch.Tensor
    if not grads:
        return torch.tensor(0.0)
    if not torch.compiler.is_dynamo_compiling() and sharded_by_fsdp1(listed):
        warn(
            f"{op}: FullyShardedDataParallel does not say which ranks share a parameter, so this "
            "clips by the norm of one rank's shards alone. Call the model's clip_grad_norm_()."
        )

    with torch.no_grad():
        if all_plain or not any(map(is_dtensor, grads)):
            total = total_norm(grads, float(norm_type))
        else:
            from rabbet.foreach import _shards

            total = _shards.Shards(op, norms=True).total_norm(grads, float(norm_type))
            # Scaling the terms of a Partial gradient scales their sum.
            grads = [_shards.local(grad) for grad in grads]
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                f"{op}: the total norm of order {norm_type} is non-finite ({total.item()}), so the "
                "gradients cannot be clipped; pass error_if_nonfinite=False to scale them anyway."
            )
        _clip_(grads, total, max_norm)
    return total
