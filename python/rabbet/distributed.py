"""Search over codes that are spread across the ranks of a `torch.distributed` group.

The optimizers and `rabbet.foreach.clip_grad_norm_` need nothing from here: they take DDP's
parameters and DTensors as they are.
"""

import zlib as _zlib

import numpy as _np

from rabbet import bits as _bits
from rabbet._core import arrays as _arrays
from rabbet._core.arrays import Array as _Array
from rabbet._torch import hook as _torch_hook

_torch_hook.require_torch("rabbet.distributed")

import torch as _torch  # noqa: E402
import torch.distributed as _dist  # noqa: E402
from torch.utils.dlpack import from_dlpack as _from_dlpack  # noqa: E402

__all__ = ["search"]

_OP = "rabbet.distributed.search"

# What the ranks tell each other first. All but the first must be equal.
_FIELDS = (
    "whether it failed",
    "k",
    "the number of queries",
    "the checksum of the queries",
    "whether the results travel on a GPU",
)


def _gather(message: _torch.Tensor, group: _dist.ProcessGroup | None) -> _torch.Tensor:
    """Every rank's message, along a new first axis."""
    gathered = message.new_empty((_dist.get_world_size(group), *message.shape))
    _dist.all_gather(list(gathered), message, group)
    return gathered


def _carrier(wanted: _torch.device, group: _dist.ProcessGroup | None) -> _torch.device:
    """`wanted`, unless the group has no backend for it, as NCCL has none for the CPU."""
    if f"{wanted.type}:" in _dist.get_backend_config(group):
        return wanted
    if wanted.type != "cpu":
        return _torch.device("cpu")
    # The GPU that init_process_group was given, or else the current one, as PyTorch does.
    bound = (group or _dist.group.WORLD).bound_device_id  # type: ignore[union-attr]
    return bound or _torch.device("cuda", _torch.cuda.current_device())


def _exchange(
    fields: list[int], queries: _Array, group: _dist.ProcessGroup | None
) -> list[list[int]]:
    """The same kind of device carries these on every rank, wherever its queries are."""
    device = _carrier(_torch.device("cpu"), group)
    if device.type == "cuda" and _arrays.is_cupy(queries):
        device = _torch.device("cuda", queries.device.id)
    elif device.type == "cuda" and _arrays.is_tensor(queries) and queries.is_cuda:
        device = queries.device
    return _gather(_torch.tensor(fields, device=device), group).tolist()


def _check_agreement(calls: list[list[int]]) -> None:
    """Collectives of unequal sizes would hang or abort, and unequal queries merge silently."""
    for rank, (failed, *_) in enumerate(calls):
        if failed:
            raise ValueError(f"{_OP}: the search failed on rank {rank}, whose error says why.")
    for rank, call in enumerate(calls):
        for name, value, first in zip(_FIELDS, call, calls[0], strict=True):
            if value != first:
                raise ValueError(
                    f"{_OP}: {name} is {value} on rank {rank}, but {first} on rank 0; "
                    "expected the same on every rank."
                )


def _familiar(array: _Array) -> _Array:
    """A NumPy, PyTorch or CuPy array; any other producer may have nothing but `__dlpack__`."""
    is_familiar = isinstance(array, _np.ndarray | _torch.Tensor) or hasattr(array, "get")
    return array if is_familiar else _from_dlpack(array)


def search(
    queries: _Array,
    codes: _Array,
    k: int,
    *,
    group: _dist.ProcessGroup | None = None,
    mask: _Array | None = None,
) -> tuple[_Array, _Array]:
    """What `rabbet.bits.search` gives on all ranks' codes, joined in rank order.

    Every rank of the group calls this, and gets the same result. Only each rank's best `k` travel.
    The ranks first compare their arguments, so a mistake on one is an error on all; that waits for
    the device, and is left out while a CUDA graph is captured.

    Args:
        queries: uint8 or int8 [Q, B], or [B] for one query; the same on every rank.
        codes: This rank's rows, [N, B]. N may differ between ranks, and may be 0.
        k: 1 to 2,048; the same on every rank.
        group: The default group if `None`. Its backend need not match the arrays' device.
        mask: bool [N], for this rank's rows.

    Returns:
        Distances, int32 [Q, k], and ids, int64 [Q, k], of the kind of `queries` and on its device.
    """
    if not _dist.is_initialized():
        raise ValueError(f"{_OP}: there is no process group; call init_process_group first.")
    if _dist.get_rank(group) < 0:
        raise ValueError(f"{_OP}: rank {_dist.get_rank()} is not in group; expected a member.")
    compares = not (_torch.cuda.is_initialized() and _torch.cuda.is_current_stream_capturing())
    try:
        found = _bits.search(queries, codes, k, mask=mask)
        distances, ids = (x if _arrays.is_tensor(x) else _from_dlpack(x) for x in found)
        carrier = _carrier(ids.device, group)
        count = len(_familiar(codes))
        if compares:
            checksum = _zlib.crc32(_arrays.to_numpy(_familiar(queries)).tobytes())
    except Exception:
        if compares:
            _exchange([1] * len(_FIELDS), queries, group)
        raise
    if compares:
        k, on_gpu = ids.shape[-1], carrier.type != "cpu"
        _check_agreement(_exchange([0, k, ids.numel() // k, checksum, on_gpu], queries, group))

    message = _torch.cat([ids.new_full((1,), count), ids.ravel(), distances.ravel()])
    gathered = _gather(message.to(carrier), group).to(ids.device)
    counts = gathered[:, :1]
    all_ids, all_distances = gathered[:, 1 : 1 + ids.numel()], gathered[:, 1 + ids.numel() :]
    all_ids = _torch.where(all_ids < 0, all_ids, all_ids + (counts.cumsum(0) - counts))

    def by_query(candidates: _torch.Tensor) -> _torch.Tensor:
        return candidates.reshape(len(gathered), *ids.shape).movedim(0, -2).flatten(-2)

    # Candidates stand in rank order, so a stable sort leaves ties to the smaller id.
    nearest, order = by_query(all_distances.int()).sort(stable=True)
    return (
        _arrays.move_beside(nearest[..., :k].contiguous(), found[0]),
        _arrays.move_beside(by_query(all_ids).gather(-1, order[..., :k]), found[1]),
    )
