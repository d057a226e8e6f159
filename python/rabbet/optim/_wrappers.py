"""What an optimizer has to know of the things that wrap it or its model. None of them tells it."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rabbet._core import arrays as _arrays
from rabbet._torch import private

T = TypeVar("T")

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


class Shared(Generic[T]):
    """An attribute that an optimizer has in common with Lightning's wrappers of it.

    Such a wrapper inherits from the optimizer's class, and passes on only the reads that fail. A
    class's default would thus hide the real value, and a write would stay on the wrapper. So the
    values are kept in one dict, which only the real optimizer has.
    """

    def __init__(self, *default: T) -> None:
        """Without a default, the attribute is missing until it is set."""
        self._default = default

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, _owner: type | None = None) -> T:
        values: dict[str, T] = getattr(optimizer, "_shared", {})
        if self._name in values:
            return values[self._name]
        if self._default:
            return self._default[0]
        if optimizer is None:
            return self  # type: ignore[return-value]
        raise AttributeError(self._name)

    def __set__(self, optimizer: Any, value: T) -> None:
        if not hasattr(optimizer, "_shared"):
            optimizer._shared = {}
        optimizer._shared[self._name] = value

    def __delete__(self, optimizer: Any) -> None:
        optimizer._shared.pop(self._name, None)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor itself."""
    if not _arrays.is_dtensor(tensor):
        return tensor
    from rabbet.foreach import _shards

    return _shards.local(tensor)


def enclosing_zero() -> Any:
    """The ZeroRedundancyOptimizer that is constructing its rank's optimizer just now, or None."""
    frame = inspect.currentframe() if _ZERO in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__") == _ZERO:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def owners_in_zero(zero: Any, params: list[Tensor], mine: Iterable[Tensor]) -> dict[Tensor, int]:
    """For those of `params` that some rank calls its own, that rank. Every rank must call this."""
    claimed = set(mine)
    claims = [zero.rank if param in claimed else -1 for param in params]
    ranks = torch.tensor(claims, device=params[0].device)
    dist.all_reduce(ranks, dist.ReduceOp.MAX, zero.process_group)
    return {param: rank for param, rank in zip(params, ranks.tolist(), strict=True) if rank >= 0}


def drop_fsdp2_gathered_weights() -> None:
    """Makes FSDP2 gather its shards anew at the next forward pass.

    It keeps the root module's weights gathered after a forward pass that has no backward pass.
    """
    if "torch.distributed.fsdp" in sys.modules:
        for module in private.fsdp2_modules():
            module.reshard()
