"""Sharded matrices: which rank orthogonalises each, and moving them to that rank and back.

Each mesh dimension that shards a matrix is a cut of its rows or of its columns. Gathering undoes
the cuts from the last to the first. Each takes one all-to-all, after which a rank has larger pieces
of fewer matrices.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
from torch import Tensor

from rabbet.optim._newton_schulz import Place

if TYPE_CHECKING:
    from rabbet.foreach._shards import Cut

Shape = tuple[int, int]
Counts = npt.NDArray[np.int64]
"""A number for each rank, with an axis for each cut, from the last cut to the first."""


def _cut_shape(shape: Shape, axis: int, length: int) -> Shape:
    return (length, shape[1]) if axis == -2 else (shape[0], length)


def pieces(shape: Shape, cuts: tuple["Cut", ...], *, largest: bool = False) -> list[Shape]:
    """The shape of a matrix, and of this rank's piece after each cut; or of the largest piece."""
    shapes = [shape]
    for cut in cuts:
        length = cut.length(shapes[-1][cut.axis], 0 if largest else cut.rank)
        shapes.append(_cut_shape(shapes[-1], cut.axis, length))
    return shapes


def room(count: int, shape: Shape, cuts: tuple["Cut", ...]) -> int:
    """The most elements that any rank holds of `count` matrices, at any stage of gathering."""
    held, most = -(-count // math.prod(cut.ranks for cut in cuts)), 0
    for piece, ranks in zip(
        pieces(shape, cuts, largest=True), [*(cut.ranks for cut in cuts), 1], strict=True
    ):
        most = max(most, min(held, count) * math.prod(piece))
        held *= ranks
    return most


def cost(shape: Shape) -> int:
    """The work of orthogonalising a matrix is roughly in proportion to this."""
    return min(shape) * math.prod(shape)


class Workloads:
    """Deals out matrices. Every rank keeps the same books, so nothing has to be sent."""

    def __init__(self, cuts: tuple["Cut", ...]) -> None:
        self._grid = [cut.ranks for cut in reversed(cuts)]
        self._in_step = np.zeros(math.prod(self._grid))
        self._in_wave = np.zeros_like(self._in_step)

    def start_wave(self) -> None:
        """The ranks wait for each other at the end of a wave, so each wave must be even."""
        self._in_wave.fill(0)

    def deal(self, count: int, shape: Shape) -> Counts:
        each, left_over = divmod(count, len(self._in_step))
        counts = np.full(len(self._in_step), each)
        counts[np.lexsort((self._in_step, self._in_wave))[:left_over]] += 1
        work = counts * float(cost(shape))
        self._in_wave += work
        self._in_step += work
        return counts.reshape(self._grid)


def add_up(sums: Tensor, cuts: tuple["Cut", ...]) -> None:
    """Turns each shard's sum into that of its whole matrix."""
    for cut in cuts:
        message = sums.to(cut.carrier(sums.device))
        dist.all_reduce(message, group=cut.group)
        sums.copy_(message)


class _Stage(NamedTuple):
    """One cut's part of an exchange, as this rank sees it."""

    cut: "Cut"
    joined: Place
    """The pieces as they are without this cut, of the matrices that come to this rank."""
    sent: list[int]
    """The elements that go to each rank when gathering."""

    def views(self, home: Tensor, spare: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each rank, its part of the joined pieces in `home`, and its message in `spare`."""
        joined, axis, offset = self.joined.within(home), self.cut.axis, 0
        lengths = [self.cut.length(joined.shape[axis], rank) for rank in range(self.cut.ranks)]
        for part in joined.split(lengths, axis):
            yield part, Place(offset, *part.shape).within(spare)
            offset += part.numel()


def _all_to_all(cut: "Cut", to: Tensor, arriving: list[int], of: Tensor, sent: list[int]) -> None:
    carrier, to = cut.carrier(to.device), to[: sum(arriving)]
    landing = to if carrier == to.device else torch.empty_like(to, device=carrier)
    dist.all_to_all_single(landing, of[: sum(sent)].to(carrier), arriving, sent, cut.group)
    to.copy_(landing)


class Exchange:
    """Moves matrices of one shape. They start at the front of `home`, and `spare` is as long."""

    def __init__(self, shape: Shape, cuts: tuple["Cut", ...], counts: Counts) -> None:
        shapes = pieces(shape, cuts)
        self._stages = []
        for cut, joined, piece in reversed(list(zip(cuts, shapes, shapes[1:], strict=False))):
            shares = counts.reshape(cut.ranks, -1).sum(1).tolist()
            sent = [share * math.prod(piece) for share in shares]
            self._stages.append(_Stage(cut, Place(0, shares[cut.rank], *joined), sent))
            counts = counts[cut.rank]
        self.owned = int(counts)
        """How many whole matrices this rank has after gathering."""

    def gather(self, home: Tensor, spare: Tensor) -> None:
        for stage in self._stages:
            views = list(stage.views(home, spare))
            _all_to_all(stage.cut, spare, [part.numel() for part, _ in views], home, stage.sent)
            for part, message in views:
                part.copy_(message)

    def scatter(self, home: Tensor, spare: Tensor) -> None:
        for stage in reversed(self._stages):
            views = list(stage.views(home, spare))
            for part, message in views:
                message.copy_(part)
            _all_to_all(stage.cut, home, stage.sent, spare, [part.numel() for part, _ in views])
