"""Exact search among binary codes, and rescoring."""

from __future__ import annotations

from rabbet import _C
from rabbet._core import arrays
from rabbet._core.declaration import operator
from rabbet._core.parameters import Array, Size
from rabbet._core.results import Describe, with_last
from rabbet.bits._arguments import integer
from rabbet.bits._maps import map_of, without_read_ahead

__all__ = ["rescore", "search", "search_radius"]

_FIRST_PLACES = 2**18
"""How many pairs `search_radius` makes room for before it knows their number."""


def _is_tanimoto(function: str, metric: str) -> bool:
    if metric not in ("hamming", "tanimoto"):
        raise ValueError(
            f'rabbet.bits.{function}: metric is {metric!r}; expected "hamming" or "tanimoto".'
        )
    return metric == "tanimoto"


def search(
    queries: Array, codes: Array, k: Size, *, mask: Array | None = None, metric: str = "hamming"
) -> tuple[Array, Array]:
    """The `k` rows of `codes` nearest to each query, by Hamming or Tanimoto distance.

    The result is exact and the same on every device: nearest first, ties to the smaller id. The
    Q x N distances are never stored, and a memory map is searched in place.

    Args:
        queries: uint8 [Q, B], as `pack` gives, or [B] for one query. At most 2^24 bits.
        codes: uint8 [N, B]. Both may be int8 instead, as sentence-transformers' "binary" is.
        k: 1 to 2,048.
        mask: bool [N], or [Q, N] with a row for each query. Only the rows where it is true are
            searched.
        metric: "hamming", or "tanimoto" for `1 - |a and b| / |a or b|`, which is 0 for two empty
            codes. That takes uint8 codes of up to 16,384 bits, and ranks by the exact fractions.

    Returns:
        Distances, int32 or for Tanimoto float32 [Q, k], and ids, int64 [Q, k]; both are [k] for one
        query. Places that no row can fill have id -1, and distance 2^31 - 1 or infinity.
    """
    if _is_tanimoto("search", metric):
        return _search_tanimoto(queries, codes, k, mask)
    return _search(queries, codes, k, mask)


def _neighbors(dtype: str) -> dict[str, Describe]:
    return {
        "distances": lambda call: with_last(call.queries, call.k, dtype),
        "ids": lambda call: with_last(call.queries, call.k, "int64"),
    }


@operator(_neighbors("int32"), name="search", label="search")
def _search(
    queries: Array, codes: Array, k: Size, mask: Array | None = None
) -> tuple[Array, Array]:
    return _C.search(queries, codes, k, mask, False)


@operator(_neighbors("float32"), name="search_tanimoto", label="search")
def _search_tanimoto(
    queries: Array, codes: Array, k: Size, mask: Array | None = None
) -> tuple[Array, Array]:
    return _C.search(queries, codes, k, mask, True)


@operator(dict.fromkeys(["offsets", "distances", "ids"], lambda _call: None), traceable=False)
def search_radius(
    queries: Array,
    codes: Array,
    radius: float,
    *,
    mask: Array | None = None,
    metric: str = "hamming",
    limit: int = 2**27,
) -> tuple[Array, Array, Array]:
    """Every row of `codes` at a distance of at most `radius` from each query.

    The Q x N distances are never stored. On a GPU this waits for the number of pairs.

    Args:
        queries: As for `search`, and so are `codes`, `mask` and `metric`.
        radius: For Tanimoto it is rounded to float32, as the distances are: 0.3 takes in 3/10.
        limit: More pairs than this are a `ValueError` that gives their number.

    Returns:
        `(offsets, distances, ids)`. Query i's rows are `ids[offsets[i]:offsets[i + 1]]`, nearest
        first, ties to the smaller id. Offsets are int64 [Q + 1], and the others are as `search`
        gives them.
    """
    op = "rabbet.bits.search_radius"
    tanimoto = _is_tanimoto("search_radius", metric)
    limit = integer(op, "limit", limit, 0, 2**63 - 1)
    found = _C.search_radius(queries, codes, radius, mask, tanimoto, min(limit, _FIRST_PLACES))
    offsets, distances, ids = found
    count = int(offsets[-1])
    if count > limit:
        raise ValueError(
            f"{op}: {count} pairs are within the radius, but limit is {limit}; "
            "expected a smaller radius, fewer queries at a time, or a larger limit."
        )
    if count > len(ids):
        return _C.search_radius(queries, codes, radius, mask, tanimoto, count)
    return offsets, arrays.copy(distances[:count]), arrays.copy(ids[:count])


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
    if (mapping := map_of(vectors)) is None:
        return _C.rescore(queries, vectors, ids, k)
    with without_read_ahead(mapping):
        return _C.rescore(queries, vectors, ids, k)
