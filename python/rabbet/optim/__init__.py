"""Optimizers that replace those of `torch.optim`, with few passes over memory a step.

They take torch's arguments and give its numbers up to rounding, and state dicts cross in both
directions. Where torch's has `foreach`, `fused` or `capturable`, they are accepted and ignored.
`differentiable=True` is a `ValueError`; a sparse gradient, or one not of its parameter's dtype, is
a `TypeError`.

After one plain step has made the state, `step()` can be captured in a CUDA graph, and a replay
reads an `lr` that is a tensor on the GPU anew. `torch.amp.GradScaler` works without a wait.

Each also takes these, for all of its groups together:

    max_grad_norm: Clip by the 2-norm of all gradients, inside the step; `.grad` stays as it is.
        The norm is left in `grad_norm`, and a step whose norm is not finite is skipped.
    ema_decay: Keep a moving average of each parameter in `state[p]["ema"]`. See `ema_weights()`.
    precision: For 16-bit parameters, which are always computed in float32. "native" keeps 16-bit
        state and rounds to nearest; "master" keeps float32 state and master weights; "stochastic"
        keeps 16-bit state, and rounds it and the parameter at random, without bias.
    seed: For "stochastic". PyTorch's generators are not used.
"""

from rabbet._torch import hook as _torch_hook

_torch_hook.require_torch("rabbet.optim")

from rabbet.optim._adagrad import Adagrad  # noqa: E402
from rabbet.optim._adam import Adam, AdamW  # noqa: E402
from rabbet.optim._muon import Muon  # noqa: E402
from rabbet.optim._sgd import SGD  # noqa: E402

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Muon"]
