"""DTensors, as the local shards that the kernels take, and one norm over all ranks' shards.

Importing DTensor is slow, so this module is loaded only once one has been met.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from rabbet._torch import private
from rabbet.foreach import _devices


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, in the tensor's own memory. A plain tensor is its own shard."""
    shard = private.local_shard(tensor) if isinstance(tensor, DTensor) else tensor
    return shard if type(shard) is Tensor else private.after_its_collective(shard)


def placed_like(tensor: Tensor, param: Tensor) -> Tensor:
    """The same values, spread over the ranks as `param` is. A plain tensor counts as replicated."""
    if not isinstance(param, DTensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    mesh = param.device_mesh
    if isinstance(tensor, DTensor) and tensor.device_mesh == mesh:
        spread = tensor
    else:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        # from_local() would move it to the current GPU, which need not be the parameter's.
        if param.device.type == mesh.device_type:
            whole = whole.to(param.device)
        spread = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if spread.placements == param.placements:
        return spread
    return spread.redistribute(placements=param.placements)


def _has_layout(tensor: Tensor, layout: tuple[tuple[Placement, ...], DeviceMesh]) -> bool:
    return isinstance(tensor, DTensor) and (tensor.placements, tensor.device_mesh) == layout


def _is_sharded(placement: Placement) -> bool:
    # is_shard() is false for FSDP2's shard of a tensor-parallel shard.
    return not (placement.is_replicate() or placement.is_partial())


class Cut(NamedTuple):
    """One dimension of a mesh along which a tensor is sharded."""

    axis: int
    """The tensor's axis that is cut, counted from -1 for the last."""
    ranks: int
    rank: int
    group: dist.ProcessGroup
    device_type: str
    """The kind of device that the group sends from. With offloading, the shards are elsewhere."""

    def length(self, whole: int, rank: int) -> int:
        """The part of an axis that a rank gets. As in torch.chunk, the last may get less."""
        most = -(-whole // self.ranks)
        return max(0, min(most, whole - rank * most))

    def carrier(self, device: torch.device) -> torch.device:
        """Where a tensor on `device` must be to be sent."""
        if device.type == self.device_type:
            return device
        return self.group.bound_device_id or torch.device(self.device_type)


def cuts(tensor: Any) -> list[Cut]:
    """The cuts that lead from a whole DTensor to this rank's shard, in the order they were made."""
    mesh, placements = tensor.device_mesh, tensor.placements
    ranks = mesh.get_coordinate() or ()
    sharded = [dim for dim in range(len(ranks)) if _is_sharded(placements[dim])]
    # FSDP2 cuts what tensor parallelism has left, although its axis of the mesh comes first.
    sharded.sort(key=lambda dim: type(placements[dim]) is not Shard)
    return [
        Cut(
            placements[dim].dim % tensor.ndim - tensor.ndim,
            mesh.size(dim),
            ranks[dim],
            mesh.get_group(dim),
            mesh.device_type,
        )
        for dim in sharded
    ]


def _first_position(param: DTensor) -> int:
    """The place of the shard's first element in the whole tensor, in row-major order."""
    sizes, starts = list(param.shape), [0] * param.ndim
    for cut in cuts(param):
        starts[cut.axis] += cut.rank * cut.length(sizes[cut.axis], 0)
        sizes[cut.axis] = cut.length(sizes[cut.axis], cut.rank)
    return sum(start * math.prod(param.shape[dim + 1 :]) for dim, start in enumerate(starts))


def _describe(tensor: object) -> str:
    if isinstance(tensor, DTensor):
        return f"placed as {tensor.placements} on {tensor.device_mesh}"
    return f"a {type(tensor).__name__}"


@dataclasses.dataclass(frozen=True)
class _Spread:
    """The groups over which a tensor is sharded. Along the rest of its mesh it is replicated.

    The norms of all tensors with one spread are summed first, and cross the ranks as one number.
    """

    groups: tuple[dist.ProcessGroup, ...] = ()
    device_type: str = "cpu"
    """The kind of device that the groups send from. With offloading, the shards are elsewhere."""


class Shards:
    """The DTensors of one call. Every rank must show it the same ones, in the same order."""

    def __init__(self, op: str, *, norms: bool, positions: bool = False) -> None:
        """Spreads are worked out only for `norms`, and first positions only for `positions`."""
        self._op = op
        self._wants_norms = norms
        self._wants_positions = positions
        self._spreads = {_Spread(): 0}
        self._known: dict[tuple[DeviceMesh, tuple[Placement, ...]], int] = {}

    def of_parameter(
        self, index: int, param: Tensor, grad: Tensor, state: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor], int, int]:
        """What a step needs of one parameter.

        Returns:
            This rank's shards of the parameter, of its gradient and of its state;
            the number of its `_Spread`; and the position of the shard in the whole tensor.
        """
        if not isinstance(param, DTensor):
            return param, local(placed_like(grad, param)), state, 0, 0
        # A DTensor's attributes are slow to read, and a model has thousands.
        layout = param.placements, param.device_mesh
        if any(placement.is_partial() for placement in layout[0]):
            raise ValueError(
                f"{self._op}: params[{index}] is {_describe(param)}; "
                "expected it sharded or replicated."
            )
        shards = {}
        for key, value in state.items():
            if key == "step":
                shards[key] = value
            elif _has_layout(value, layout):
                shards[key] = local(value)
            else:
                raise ValueError(
                    f"{self._op}: {key} of parameter {index} is {_describe(value)}; "
                    f"expected it {_describe(param)}, as the parameter is."
                )
        return (
            local(param),
            local(grad if _has_layout(grad, layout) else placed_like(grad, param)),
            shards,
            self._spread_of(index, param) if self._wants_norms else 0,
            _first_position(param) if self._wants_positions else 0,
        )

    def _spread_of(self, index: int, tensor: DTensor) -> int:
        """The number of the tensor's `_Spread`: 0 if it is replicated, and otherwise as met."""
        mesh, placements = key = tensor.device_mesh, tuple(tensor.placements)
        if (known := self._known.get(key)) is not None:
            return known
        if mesh.get_coordinate() is None:
            raise ValueError(
                f"{self._op}: gradient {index} is on {mesh}, so rank {dist.get_rank()} cannot "
                "learn its norm; expected a mesh that includes this rank."
            )
        groups = tuple(mesh.get_group(i) for i, p in enumerate(placements) if _is_sharded(p))
        spread = _Spread(groups, mesh.device_type) if groups else _Spread()
        self._known[key] = self._spreads.setdefault(spread, len(self._spreads))
        return self._known[key]

    def total_norm(self, grads: Sequence[Tensor], ord: float) -> Tensor:
        """The norm of all ranks' gradients together, with each element counted once."""
        shards: dict[int, list[Tensor]] = {}
        for index, grad in enumerate(grads):
            spread = 0
            if isinstance(grad, DTensor):
                reduced = tuple(Replicate() if p.is_partial() else p for p in grad.placements)
                if reduced != grad.placements:
                    grad = grad.redistribute(placements=reduced)
                spread = self._spread_of(index, grad)
            shards.setdefault(spread, []).append(local(grad))
        norms = [_devices.norm(each, ord, total=True) for each in shards.values()]
        return self.combine_norms(norms, list(shards), ord)

    def combine_norms(self, norms: list[Tensor], spreads: list[int], ord: float = 2) -> Tensor:
        """The norm over all ranks, given this rank's norms and the number of each one's spread."""
        by_number = list(self._spreads)
        described = [by_number[number] for number in spreads]
        device = norms[0].device
        parts = [norm.to(device, torch.float64) for norm in norms]
        if ord == 2:
            parts = [part.square() for part in parts]

        # Groups are met in the same order on every rank, and each carries all of its parts at once.
        groups = {group: each.device_type for each in described for group in each.groups}
        for group, device_type in groups.items():
            places = [place for place, each in enumerate(described) if group in each.groups]
            # With offloading no norm is on a GPU, and the group may know which one is this rank's.
            carriers = (norms[p].device for p in places if norms[p].device.type == device_type)
            carrier = next(carriers, group.bound_device_id or device_type)
            message = torch.stack([parts[place] for place in places]).to(carrier)
            if ord == math.inf:
                # A backend's maximum of floats may drop a NaN. Read as integers with the sign bit
                # cleared, norms keep their order and a NaN is the largest. A GPU's abs() would not
                # clear a NaN's sign.
                magnitudes = message.view(torch.int64).bitwise_and_(2**63 - 1)
                dist.all_reduce(magnitudes, dist.ReduceOp.MAX, group)
            else:
                dist.all_reduce(message, dist.ReduceOp.SUM, group)
            for place, part in zip(places, message.to(device), strict=True):
                parts[place] = part

        total = torch.stack(parts).amax() if ord == math.inf else torch.stack(parts).sum()
        dtype = functools.reduce(torch.promote_types, (norm.dtype for norm in norms))
        return (total.sqrt() if ord == 2 else total).to(dtype)
