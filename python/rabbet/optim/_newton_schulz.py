"""Muon's rounds of X = p(X X^T) X, with p(R) = a + b R + c R^2, by PyTorch's batched products.

X is taken to be wide, so that its Gram matrix R is the smaller of the two. After a round the Gram
matrix is p(R) R p(R), which needs no product with X. So for a long X, several rounds run on R
alone, and X is then multiplied once by the product of their polynomials.

Rounding gives a singular R small negative eigenvalues, which those rounds would blow up. R is
therefore made anew from X after two rounds, and then after every three. That is enough in float16,
but not in bfloat16.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# With less than these, the products of single bands would leave much of a GPU idle.
_BAND_ROWS = 1024
_LEAST_ROWS_FOR_BANDS = 12 * 1024


class Rounds(NamedTuple):
    """What matrices must have in common to share the products of their Gram matrices."""

    side: int
    """The shorter side."""
    is_long: bool
    """Whether the other is at least twice that. Rounds on R then pay, and two Rs fit in an X."""
    coefficients: tuple[float, ...]
    steps: int

    @property
    def extra_elements(self) -> int:
        """The scratch that each matrix needs, besides room for a second copy of itself."""
        return (2 if self.is_long else 1) * self.side**2

    def runs(self) -> list[int]:
        """The numbers of rounds from one product with X to the next."""
        first, later = (2, 3) if self.is_long else (1, 1)
        ends = [*range(first, self.steps, later), self.steps] if self.steps else []
        return [end - start for start, end in zip([0, *ends], ends, strict=False)]


class Place(NamedTuple):
    """Where some row-major matrices of one shape lie in a vector."""

    offset: int
    matrices: int
    rows: int
    columns: int

    def within(self, vector: Tensor) -> Tensor:
        start, size = int(vector.storage_offset()) + self.offset, self.rows * self.columns
        return vector.as_strided(self[1:], (size, self.columns, 1), start)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Suspends the two settings that would make PyTorch's products too coarse for the rounds."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as later:
        for owner, name, coarse, fine in (
            (backends.cuda.matmul, "allow_fp16_accumulation", True, False),
            (backends.mkldnn.matmul, "fp32_precision", "bf16", "ieee"),
        ):
            if getattr(owner, name) == coarse:
                setattr(owner, name, fine)
                later.callback(setattr, owner, name, coarse)
        yield


class _Squares(NamedTuple):
    """A square matrix for each X."""

    whole: Tensor
    parts: Sequence[Tensor]
    """Those of each place."""


class _Side(NamedTuple):
    """Views of a vector that holds in turn the matrices and their Gram matrices."""

    stacks: list[Tensor]
    turned: list[Tensor]
    gram: _Squares


def _is_tall(stack: Tensor) -> bool:
    return stack.shape[1] > stack.shape[2]


def _gram(wide: Tensor, turned: Tensor, out: Tensor) -> None:
    """The result is symmetric, so in a large batch its lower part is copied and not multiplied."""
    count, side, _ = out.shape
    if side < 2 * _BAND_ROWS or count * side < _LEAST_ROWS_FOR_BANDS:
        torch.bmm(wide, turned, out=out)
        return
    for start in range(0, side, _BAND_ROWS):
        band, rest = slice(start, start + _BAND_ROWS), slice(start + _BAND_ROWS, None)
        torch.bmm(wide[:, band], turned[..., start:], out=out[:, band, start:])
        out[:, rest, band].copy_(out[:, band, rest].mT)


def _polynomial(gram: Tensor, rounds: Rounds, out: Tensor) -> None:
    a, b, c = rounds.coefficients
    torch.baddbmm(gram, gram, gram.mT, beta=b, alpha=c, out=out)
    # Added here, `a` spares each later product a copy of the matrix that it would be added to.
    out.diagonal(0, 1, 2).add_(a)


def orthogonalize(home: Tensor, places: Sequence[Place], rounds: Rounds, spare: Tensor) -> None:
    """Runs the rounds on the matrices at these places of `home`, whose norms are at most 1.

    `spare` has the length of `home`, and `extra_elements` more for each matrix. Nothing is
    allocated. The matrices go back and forth between the two vectors, and the one that they have
    left holds the Gram matrices and their polynomials meanwhile.
    """
    counts = [place.matrices for place in places]
    squares = Place(0, sum(counts), rounds.side, rounds.side)
    size = math.prod(squares[1:])

    def squares_at(vector: Tensor, start: int) -> _Squares:
        whole = squares._replace(offset=start).within(vector)
        return _Squares(whole, whole.split_with_sizes(counts))

    def side(vector: Tensor) -> _Side:
        stacks = [place.within(vector) for place in places]
        return _Side(stacks, [stack.mT for stack in stacks], squares_at(vector, 0))

    # Each view is made once, since for small matrices the host's time is the limit.
    here, there = side(home), side(spare)
    product = squares_at(spare, len(home))
    free = squares_at(spare, len(home) + size) if rounds.is_long else product
    runs = rounds.runs()
    for number, run in enumerate(runs):
        gram = there.gram.whole
        for stack, turned, out in zip(here.stacks, here.turned, there.gram.parts, strict=True):
            _gram(*((turned, stack) if _is_tall(stack) else (stack, turned)), out)
        _polynomial(gram, rounds, product.whole)
        latest = product.whole
        for _ in range(run - 1):
            torch.bmm(latest, gram, out=free.whole)
            torch.bmm(free.whole, latest.mT, out=gram)
            latest = squares._replace(offset=size).within(home if number % 2 else spare)
            _polynomial(gram, rounds, latest)
            torch.bmm(latest, product.whole, out=free.whole)
            product, free = free, product
        for stack, factor, out in zip(here.stacks, product.parts, there.stacks, strict=True):
            torch.bmm(*((stack, factor.mT) if _is_tall(stack) else (factor, stack)), out=out)
        here, there = there, here
    if len(runs) % 2:
        home.copy_(spare[: len(home)])
