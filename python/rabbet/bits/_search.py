"""Exact search by Hamming distance, and rescoring."""

from __future__ import annotations

from rabbet import _C
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, Size
from rabbet._core.results import with_last

__all__ = ["rescore", "search"]


@operator(
    {
        "distances": lambda call: with_last(call.queries, call.k, "int32"),
        "ids": lambda call: with_last(call.queries, call.k, "int64"),
    }
)
def search(
    queries: Array, codes: Array, k: Size, *, mask: Array | None = None
) -> tuple[Array, Array]:
    """The `k` rows of `codes` nearest to each query, by Hamming distance.

    The result is exact and the same on every device: nearest first, ties to the smaller id. The
    Q x N distances are never stored, and a memory map is searched in place.

    Args:
        queries: uint8 [Q, B], as `pack` gives, or [B] for one query. At most 2^24 bits.
        codes: uint8 [N, B]. Both may be int8 instead, as sentence-transformers' "binary" is.
        k: 1 to 2,048.
        mask: bool [N]; only the rows where it is true are searched.

    Returns:
        Distances, int32 [Q, k], and ids, int64 [Q, k]; both are [k] for one query. Places that no
        row can fill have distance 2^31 - 1 and id -1.
    """
    return _C.search(queries, codes, k, mask)


@operator(
    {
        "scores": lambda call: with_last(call.queries, call.k, "float32"),
        "ids": lambda call: with_last(call.queries, call.k, "int64"),
    }
)
def rescore(queries: Array, vectors: Array, ids: Array, k: Size) -> tuple[Array, Array]:
    """The `k` candidates whose vectors have the largest float32 dot product with each query.

    Best first, ties to the smaller id, NaN last. The scores carry no gradient.

    Args:
        queries: Float [Q, D], or [D] for one query.
        vectors: Float or int8 [N, D]. Only the candidates' rows are read, as from a memory map.
        ids: The candidates: int64 [Q, c], or [c]. One outside 0 to N - 1, such as -1, is skipped.
        k: At least 1.

    Returns:
        Scores, float32 [Q, k], and ids, int64 [Q, k]; both are [k] for one query. Spare places come
        last, with score -inf and id -1.
    """
    return _C.rescore(queries, vectors, ids, k)
