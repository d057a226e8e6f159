"""Search over codes, or indexes, that are spread across the ranks of a `torch.distributed` group.

The optimizers and `rabbet.foreach.clip_grad_norm_` need nothing from here: they take DDP's
parameters and DTensors as they are.
"""

import zlib as _zlib

from rabbet import bits as _bits
from rabbet._core import arrays as _arrays
from rabbet._core.arrays import Array as _Array
from rabbet._torch import hook as _torch_hook
from rabbet.bits import _arguments
from rabbet.bits._index_file import METRICS as _METRICS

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
    "the metric (0 for codes; cosine, dot and l2 from 1)",
    "the number of queries",
    "the checksum of the queries and their tags",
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


def _search_here(
    queries: _Array,
    codes: _Array | _bits.Index,
    k: int,
    mask: _Array | None,
    tags: _Array | None,
    candidates: int | None,
) -> tuple[_Array, _Array]:
    if isinstance(codes, _bits.Index):
        if mask is not None:
            raise ValueError(f"{_OP}: mask is given with an index; expected tags instead.")
        return codes.search(queries, k, tags=tags, candidates=candidates)
    if tags is not None or candidates is not None:
        raise ValueError(f"{_OP}: tags or candidates is given with codes; expected an index.")
    return _bits.search(queries, codes, k, mask=mask)


def search(
    queries: _Array,
    codes: _Array | _bits.Index,
    k: int,
    *,
    group: _dist.ProcessGroup | None = None,
    mask: _Array | None = None,
    tags: _Array | None = None,
    candidates: int | None = None,
) -> tuple[_Array, _Array]:
    """What `rabbet.bits.search` gives on all ranks' codes, joined in rank order.

    With an `Index` on each rank, it gives the best that their `search` finds, with the ids that
    the rows have there, and ties to the lower rank.

    Every rank of the group calls this, and gets the same result. Only each rank's best `k` travel.
    The ranks first compare their arguments, so a mistake on one is an error on all; that waits for
    the device, and is left out while a CUDA graph is captured.

    Args:
        queries: uint8 or int8 [Q, B], or [B] for one query; the same on every rank. For an
            index they are floats, as it takes them.
        codes: This rank's rows, [N, B], or its `Index`, fitted on the same sample as the others.
            N may differ between ranks, and may be 0.
        k: 1 to 2,048; the same on every rank.
        group: The default group if `None`. Its backend need not match the arrays' device.
        mask: With codes: bool [N] or [Q, N], for this rank's rows.
        tags: With an index: as its `search` takes them; the same on every rank.
        candidates: With an index: how many each rank ranks by their kept vectors.

    Returns:
        Distances, int32 [Q, k], and ids, int64 [Q, k], of the kind of `queries` and on its device.
        An index gives its float32 scores for the distances.
    """
    if not _dist.is_initialized():
        raise ValueError(f"{_OP}: there is no process group; call init_process_group first.")
    if _dist.get_rank(group) < 0:
        raise ValueError(f"{_OP}: rank {_dist.get_rank()} is not in group; expected a member.")
    compares = not (_torch.cuda.is_initialized() and _torch.cuda.is_current_stream_capturing())
    metric = codes.metric if isinstance(codes, _bits.Index) else None
    try:
        found = _search_here(queries, codes, k, mask, tags, candidates)
        distances, ids = (x if _arrays.is_tensor(x) else _from_dlpack(x) for x in found)
        carrier = _carrier(ids.device, group)
        # Ids count across the ranks' codes, while an index has its own.
        count = 0 if metric else len(_arrays.own_kind(_OP, "codes", codes))
        if compares:
            on_host = _arrays.to_numpy(_arrays.own_kind(_OP, "queries", queries))
            checksum = _zlib.crc32(on_host.tobytes())
            if tags is not None:
                checksum = _zlib.crc32(_arguments.integers(_OP, "tags", tags, "int32"), checksum)
    except Exception:
        if compares:
            _exchange([1] * len(_FIELDS), queries, group)
        raise
    if compares:
        k, on_gpu = ids.shape[-1], carrier.type != "cpu"
        kind = (None, *_METRICS).index(metric)
        _check_agreement(
            _exchange([0, k, kind, ids.numel() // k, checksum, on_gpu], queries, group)
        )

    message = _torch.cat(
        [ids.new_full((1,), count), ids.ravel(), distances.view(_torch.int32).ravel()]
    )
    gathered = _gather(message.to(carrier), group).to(ids.device)
    counts = gathered[:, :1]
    all_ids, all_distances = gathered[:, 1 : 1 + ids.numel()], gathered[:, 1 + ids.numel() :]
    all_ids = _torch.where(all_ids < 0, all_ids, all_ids + (counts.cumsum(0) - counts))

    def by_query(candidates: _torch.Tensor) -> _torch.Tensor:
        return candidates.reshape(len(gathered), *ids.shape).movedim(0, -2).flatten(-2)

    # Candidates stand in rank order, so a stable sort leaves ties to the smaller id.
    nearest, order = (
        by_query(all_distances.int())
        .view(distances.dtype)
        .sort(stable=True, descending=metric in ("cosine", "dot"))
    )
    return (
        _arrays.move_beside(nearest[..., :k].contiguous(), found[0]),
        _arrays.move_beside(by_query(all_ids).gather(-1, order[..., :k]), found[1]),
    )
