"""Recognises FullyShardedDataParallel's shards, which look like whole parameters."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor

from rabbet._torch import private


def sharded_by_fsdp1(params: Iterable[Tensor]) -> bool:
    """Whether FullyShardedDataParallel has left this rank only a part of these parameters."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    managed = [param for param in params if private.is_managed_by_fsdp1(param)]
    # A flat parameter knows its whole size. With use_orig_params=True there is none among these,
    # but sharding leaves each parameter with one axis, where NO_SHARD keeps its shape.
    flat = [(param, size) for param in managed if (size := private.whole_size_in_fsdp1(param))]
    if flat:
        return any(param.numel() < size.numel() for param, size in flat)
    return bool(managed) and all(param.ndim == 1 for param in managed)
