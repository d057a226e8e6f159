"""Lending the moving averages to a model, however its parameters are spread over the ranks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rabbet import foreach
from rabbet._core import arrays as _arrays
from rabbet._core.warn import warn
from rabbet._torch.fsdp import sharded_by_fsdp1
from rabbet.optim import _wrappers
from rabbet.optim._wrappers import local


@contextlib.contextmanager
def lent(op: str, emas: dict[Tensor, Tensor], zero: Any) -> Iterator[None]:
    """Copies each average into its parameter, and on leaving puts back what was there.

    `zero` is None, or the ZeroRedundancyOptimizer whose other ranks have the other averages.
    """
    under_fsdp1 = sharded_by_fsdp1(emas)
    if under_fsdp1:
        warn(
            f"{op}: FullyShardedDataParallel reuses the weights that it gathered for a forward "
            "pass with no backward pass, so such a pass before or inside ema_weights() mixes up "
            "the averaged and the trained weights. Enter it straight after a step, and only take "
            "the model's state_dict() there; or use fully_shard."
        )
    under_fsdp2 = any(map(_arrays.is_dtensor, emas))
    owners = {}
    if zero is not None:
        everything = [param for group in zero.param_groups for param in group["params"]]
        owners = _wrappers.owners_in_zero(zero, everything, emas)

    # A forward pass of FSDP1 may leave a parameter pointing at the gathered weights.
    targets = {p: p.detach() if under_fsdp1 else local(p) for p in owners or emas}
    with torch.no_grad():
        before = [target.clone() for target in targets.values()]
    try:
        with torch.no_grad():
            foreach.copy_([targets[param] for param in emas], [local(ema) for ema in emas.values()])
        for param, rank in owners.items():
            dist.broadcast(param.detach(), group=zero.process_group, group_src=rank)
        if under_fsdp2:
            _wrappers.drop_fsdp2_gathered_weights()
        yield
    finally:
        with torch.no_grad():
            foreach.copy_(list(targets.values()), before)
        if under_fsdp2:
            _wrappers.drop_fsdp2_gathered_weights()
