"""The step of Muon's matrices, in waves of as many as the scratch memory holds.

In a wave, two passes of C++ write each matrix's direction to the scratch, PyTorch's products
orthogonalise the directions there, and a third pass applies them. Matrices of one kind lie side by
side, as a batch. Where they are sharded, nothing that decides a wave depends on the rank.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rabbet import _C
from rabbet.optim import _owners
from rabbet.optim._base import Group, Optimizer
from rabbet.optim._newton_schulz import Place, Rounds, full_precision, orthogonalize
from rabbet.optim._saved import State

if TYPE_CHECKING:
    from rabbet.foreach._shards import Cut

# A step may take 1 GiB, or three times the largest matrix in float32. These leave some of that for
# the norms' partial sums and for cuBLAS.
_SCRATCH_BYTES = 896 * 2**20
_BYTES_PER_ELEMENT_OF_LARGEST = 11
# Each batch starts at a multiple of this many elements, which cuBLAS's fastest kernels need.
_ALIGNMENT = 128


class Kind(NamedTuple):
    """What the matrices of a batch have in common."""

    device: torch.device
    shape: _owners.Shape
    """That of a whole matrix."""
    cuts: tuple["Cut", ...]
    rounds: Rounds

    @property
    def ranks(self) -> int:
        return math.prod(cut.ranks for cut in self.cuts)

    def room(self, count: int) -> int:
        return -(-_owners.room(count, self.shape, self.cuts) // _ALIGNMENT) * _ALIGNMENT

    def spare(self, count: int) -> int:
        return self.room(count) + -(-count // self.ranks) * self.rounds.extra_elements


class Stack(NamedTuple):
    """This rank's part of a parameter, or some of its matrices. C++ reads the first six fields."""

    number: int
    """The parameter's place among all the optimizer's."""
    param: Tensor
    grad: Tensor
    state: State
    first_position: int
    lr_factor: float
    group: Group
    matrices: int

    def part(self, start: int, stop: int) -> "Stack":
        return self._replace(
            param=self.param[start:stop],
            grad=self.grad[start:stop],
            state={k: v if k == "step" else v[start:stop] for k, v in self.state.items()},
            first_position=self.first_position + start * math.prod(self.param.shape[1:]),
            matrices=stop - start,
        )


@dataclasses.dataclass
class _Batch:
    kind: Kind
    stacks: list[Stack]
    count: int
    offset: int
    end: int


class _Wave:
    """Its scratch holds the batches, and then spare room that each set of rounds uses in turn.

    It is filled by `add`. Then `deal`, `read` and `run` are called, in that order.
    """

    def __init__(self) -> None:
        self.batches: list[_Batch] = []
        self._end = 0
        self._spares: dict[Rounds, int] = {}
        self._exchanges: dict[int, _owners.Exchange] = {}
        """By the offsets of their batches."""

    @property
    def elements(self) -> int:
        return self._end + max(self._spares.values(), default=0)

    def how_many_fit(self, kind: Kind, left: int, limit: int) -> int:
        def elements_with(count: int) -> int:
            spare = self._spares.get(kind.rounds, 0) + kind.spare(count)
            return self._end + kind.room(count) + max([spare, *self._spares.values()])

        if elements_with(left) <= limit:
            return left
        count = bisect.bisect_right(range(1, left), limit, key=elements_with)
        # The ranks get equal numbers, unless not even an empty wave has room for one each.
        return count - count % kind.ranks or (0 if self.batches else max(count, 1))

    def add(self, kind: Kind, stacks: list[Stack], count: int) -> None:
        """Batches with the same rounds must be added one after the other."""
        offset, self._end = self._end, self._end + kind.room(count)
        self._spares[kind.rounds] = self._spares.get(kind.rounds, 0) + kind.spare(count)
        self.batches.append(_Batch(kind, stacks, count, offset, self._end))

    def deal(self, workloads: _owners.Workloads) -> None:
        """Chooses the owners, of the costliest matrices first."""
        workloads.start_wave()
        for batch in sorted(self.batches, key=lambda batch: -_owners.cost(batch.kind.shape)):
            counts = workloads.deal(batch.count, batch.kind.shape)
            self._exchanges[batch.offset] = _owners.Exchange(
                batch.kind.shape, batch.kind.cuts, counts
            )

    def read(
        self, optimizer: Optimizer, scalars: tuple[Tensor | None, ...], scratch: Tensor
    ) -> int:
        """Hands the tensors to C++, and returns the bytes of workspace that the passes need."""
        by_group: dict[int, tuple[Group, list[tuple[Any, ...]]]] = {}
        for batch in self.batches:
            offset = batch.offset
            for stack in batch.stacks:
                _, rows = by_group.setdefault(id(stack.group), (stack.group, []))
                rows.append((*stack[:6], offset))
                offset += stack.param.numel()
        self._sums = scratch.new_empty(sum(x.count for x in self.batches), dtype=torch.float64)
        self._passes = _C.WavePasses(optimizer._OP, optimizer, self._sums, *scalars)
        for group, rows in by_group.values():
            self._passes.add(group, scratch, rows)
        return int(self._passes.workspace_bytes())

    def run(self, scratch: Tensor, workspace: Tensor) -> None:
        self._passes.measure(workspace)
        _owners.add_up(self._sums, self.batches[0].kind.cuts)
        self._passes.direct(workspace)
        spare = scratch[self._end :]
        for offset, exchange in self._exchanges.items():
            exchange.gather(scratch[offset:], spare)
        for rounds, members in itertools.groupby(self.batches, lambda batch: batch.kind.rounds):
            batches = list(members)
            start = batches[0].offset
            places = [
                Place(batch.offset - start, owned, *batch.kind.shape)
                for batch in batches
                if (owned := self._exchanges[batch.offset].owned)
            ]
            if places:
                orthogonalize(scratch[start : batches[-1].end], places, rounds, spare)
        for offset, exchange in self._exchanges.items():
            exchange.scatter(scratch[offset:], spare)
        self._passes.descend(workspace)


def _take(waiting: list[Stack], count: int) -> list[Stack]:
    """Takes `count` matrices off the end of the list, splitting a stack if need be."""
    taken = []
    while count:
        stack = waiting.pop()
        if stack.matrices > count:
            waiting.append(stack.part(count, stack.matrices))
            stack = stack.part(0, count)
        taken.append(stack)
        count -= stack.matrices
    return taken


def _fill_waves(kinds: dict[Kind, list[Stack]], dtype: torch.dtype) -> Iterator[_Wave]:
    """Packs kinds that are cut over the same ranks into waves, for a scratch of this dtype."""
    largest = max(math.prod(kind.shape) for kind in kinds)
    limit = max(_SCRATCH_BYTES, _BYTES_PER_ELEMENT_OF_LARGEST * largest) // dtype.itemsize
    wave = _Wave()
    for kind in sorted(kinds, key=lambda kind: (kind.rounds, kind.shape), reverse=True):
        waiting = [stack for stack in reversed(kinds[kind]) if stack.matrices]
        left = sum(stack.matrices for stack in waiting)
        while left:
            if count := wave.how_many_fit(kind, left, limit):
                wave.add(kind, _take(waiting, count), count)
                left -= count
            if left:
                yield wave
                wave = _Wave()
    if wave.batches:
        yield wave


class Waves:
    """The waves of one device. All memory is taken here, so that running them cannot lack any."""

    def __init__(
        self,
        optimizer: Optimizer,
        scalars: tuple[Tensor | None, ...],
        device: torch.device,
        kinds: dict[Kind, list[Stack]],
    ) -> None:
        on_gpu = device.type == "cuda"
        dtype = torch.float16 if on_gpu else torch.float32
        # Only ranks that share the same matrices are sure to make the same waves.
        by_ranks: dict[tuple[object, ...], dict[Kind, list[Stack]]] = {}
        for kind, stacks in kinds.items():
            by_ranks.setdefault(tuple(cut.group for cut in kind.cuts), {})[kind] = stacks
        self._waves = []
        for alike in by_ranks.values():
            workloads = _owners.Workloads(next(iter(alike)).cuts)
            for wave in _fill_waves(alike, dtype):
                wave.deal(workloads)
                self._waves.append(wave)

        elements = max((wave.elements for wave in self._waves), default=0)
        self._scratch = torch.empty(elements, dtype=dtype, device=device)
        needs = [wave.read(optimizer, scalars, self._scratch) for wave in self._waves]
        self._workspace = self._scratch.new_empty(max(needs, default=0), dtype=torch.uint8)
        if on_gpu:
            # cuBLAS takes its own memory when its handle for a stream is first asked for.
            with torch.cuda.device(device):
                torch.cuda.current_blas_handle()

    def run(self) -> None:
        with full_precision():
            for wave in self._waves:
                wave.run(self._scratch, self._workspace)
