"""search by Tanimoto and with a mask for each query, and search_radius."""

import numpy as np
import pytest

from backends import assert_same_bits
from rabbet import bits

METRICS = ("hamming", "tanimoto")


def fingerprints(rng, count, width):
    """Codes from empty to nearly full, most of them sparse."""
    density = rng.choice([0, 0.01, 0.05, 0.05, 0.5, 0.99], (count, 1)).astype(np.float32)
    return np.packbits(rng.random((count, 8 * width), np.float32) < density, axis=1)


def all_distances(queries, codes, metric, mask=None):
    """In float64, which tells all the fractions apart, with infinity where the mask is false."""
    a, b = (np.unpackbits(x, axis=1).astype(np.float32) for x in (queries, codes))
    common = (a @ b.T).astype(np.float64)
    either = a.sum(1)[:, None] + b.sum(1) - common
    distances = (either - common) / (np.maximum(either, 1) if metric == "tanimoto" else 1)
    return distances if mask is None else np.where(mask, distances, np.inf)


def in_dtype(distances, metric):
    if metric == "tanimoto":
        return distances.astype(np.float32)
    return np.minimum(distances, 2**31 - 1).astype(np.int32)


def assert_nearest(backend, queries, codes, k, metric, mask=None, layout="dense"):
    distances = all_distances(queries, codes, metric, mask)
    distances = np.hstack([distances, np.full((len(queries), k), np.inf)])
    ids = np.argsort(distances, kind="stable")[:, :k]
    nearest = np.take_along_axis(distances, ids, 1)
    given = None if mask is None else backend.lay_out(mask, layout)
    found = bits.search(backend.put(queries), backend.put(codes), k, mask=given, metric=metric)
    assert_same_bits(backend.get(found[0]), in_dtype(nearest, metric))
    assert_same_bits(backend.get(found[1]), np.where(np.isinf(nearest), -1, ids))


def assert_within(backend, queries, codes, radius, metric, mask=None):
    distances = all_distances(queries, codes, metric, mask)
    rows, ids = np.nonzero(distances.astype(np.float32) <= np.float32(radius))
    order = np.lexsort((distances[rows, ids], rows))
    given = None if mask is None else backend.put(mask)
    found = bits.search_radius(
        backend.put(queries), backend.put(codes), radius, mask=given, metric=metric
    )
    assert_same_bits(backend.get(found[0]), np.searchsorted(rows, np.arange(len(queries) + 1)))
    assert_same_bits(backend.get(found[1]), in_dtype(distances[rows, ids][order], metric))
    assert_same_bits(backend.get(found[2]), ids[order])


def as_lists(backend, arrays):
    return [backend.get(x).tolist() for x in arrays]


def test_tanimoto_by_hand(backend):
    query, codes = (backend.put(x, "uint8") for x in ([0b1100], [[0b1000], [0b1110], [0b0011]]))
    found = as_lists(backend, bits.search(query, codes, 4, metric="tanimoto"))
    assert found == [[np.float32(1 / 3), 0.5, 1, np.inf], [1, 0, 2, -1]]
    empty, codes = backend.put([0], "uint8"), backend.put([[1], [0]], "uint8")
    assert as_lists(backend, bits.search(empty, codes, 2, metric="tanimoto")) == [[0, 1], [1, 0]]


def test_fractions_that_round_alike_keep_their_order(backend):
    def ones(first, end):
        return np.packbits((np.arange(16384) >= first) & (np.arange(16384) < end))

    # The query has 5,461 bits; 5460/16381 and 5461/16384 of the unions are in common.
    query, codes = ones(0, 5461)[None], np.stack([ones(1, 16381), ones(0, 16384)])
    exact = all_distances(query, codes, "tanimoto")[0]
    assert exact[1] < exact[0]
    assert np.float32(exact[1]) == np.float32(exact[0])
    assert_nearest(backend, query, codes, 2, "tanimoto")


SHAPES = [
    pytest.param(0, 5, 16, 3, id="no-queries"),
    pytest.param(3, 0, 16, 3, id="no-codes"),
    pytest.param(3, 300, 0, 5, id="no-bits"),
    pytest.param(2, 40_001, 8, 10, id="many-workers"),
    pytest.param(7, 257, 97, 1, id="unaligned-rows"),
    pytest.param(65, 1500, 48, 100, id="two-warpgroups"),
    pytest.param(600, 300, 128, 4, id="many-groups"),
    pytest.param(130, 600, 272, 7, id="three-stages-a-tile"),
    pytest.param(40, 200, 111, 3, id="partial-pieces"),
    pytest.param(35, 200, 134, 3, id="partial-pieces-in-two-stages"),
    pytest.param(5, 300, 2048, 400, id="longest-rows"),
]


@pytest.mark.parametrize(("q", "n", "width", "k"), SHAPES)
def test_nearest_match_reference(backend, rng, q, n, width, k):
    queries, codes = fingerprints(rng, q, width), fingerprints(rng, n, width)
    each = rng.random((q, n)) < rng.choice([0, 0.02, 0.7], (q, 1))
    assert_nearest(backend, queries, codes, k, "tanimoto")
    assert_nearest(backend, queries, codes, k, "tanimoto", rng.random(n) < 0.3)
    assert_nearest(backend, queries, codes, k, "tanimoto", each, "offset")
    assert_nearest(backend, queries, codes, k, "hamming", each)


@pytest.mark.parametrize(("q", "n", "width", "k"), SHAPES)
def test_matches_within_a_radius_match_reference(backend, rng, q, n, width, k):
    queries, codes = fingerprints(rng, q, width), fingerprints(rng, n, width)
    assert_within(backend, queries, codes, width / 2, "hamming")
    assert_within(backend, queries, codes, k, "hamming", rng.random(n) < 0.3)
    assert_within(backend, queries, codes, 0.95, "tanimoto", rng.random((q, n)) < 0.5)


@pytest.mark.large
def test_many_queries_in_many_rows(gpu, rng):
    """Each block takes several steps over several tiles, and the queries come in batches."""
    for q, n in [(1024, 300_000), (70_000, 300)]:
        queries, codes = (rng.integers(0, 256, (count, 16), np.uint8) for count in (q, n))
        some = rng.choice(q, 12)
        row_tags, query_tags = rng.integers(0, 5, n), rng.integers(0, 5, q)
        on_gpu = gpu.put(queries), gpu.put(codes)
        mask = gpu.put(query_tags)[:, None] == gpu.put(row_tags)
        exact = all_distances(queries[some], codes, "tanimoto", query_tags[some, None] == row_tags)
        order = np.argsort(exact, kind="stable")
        ids = bits.search(*on_gpu, 9, mask=mask, metric="tanimoto")[1]
        assert_same_bits(gpu.get(ids)[some], order[:, :9])
        offsets, _, ids = map(
            gpu.get, bits.search_radius(*on_gpu, 0.5, mask=mask, metric="tanimoto")
        )
        for query, row, nearest in zip(some, exact, order, strict=True):
            assert_same_bits(
                ids[offsets[query] : offsets[query + 1]], nearest[: (row <= 0.5).sum()]
            )


@pytest.mark.parametrize("metric", METRICS)
def test_radius_among_duplicates(backend, metric):
    codes = backend.put([[5], [7], [5], [0], [5]], "uint8")
    found = bits.search_radius(backend.put([[5], [64], [0]], "uint8"), codes, 0, metric=metric)
    assert as_lists(backend, found) == [[0, 3, 3, 4], [0, 0, 0, 0], [0, 2, 4, 3]]
    query = backend.put([64], "uint8")
    for radius, count in [(-1, 0), (0.5, 0), (np.inf, 5)]:
        offsets = bits.search_radius(query, codes, radius, metric=metric)[0]
        assert backend.get(offsets).tolist() == [0, count]


def test_a_radius_is_rounded_as_the_distances_are(backend):
    query, codes = backend.put([255, 3], "uint8"), backend.put([[127, 0]], "uint8")
    for radius, ids in [(0.3, [0]), (float(np.nextafter(np.float32(0.3), np.float32(0))), [])]:
        found = bits.search_radius(query, codes, radius, metric="tanimoto")
        assert backend.get(found[2]).tolist() == ids


def test_more_pairs_than_the_first_guess_and_than_the_limit(framework, rng):
    queries, codes = (rng.integers(0, 256, (count, 2), np.uint8) for count in (30, 10_000))
    assert_within(framework, queries, codes, 12, "hamming")
    with pytest.raises(ValueError, match=r"search_radius: 300000 pairs .* limit is 299999"):
        bits.search_radius(framework.put(queries), framework.put(codes), 16, limit=299_999)


def test_errors():
    codes = np.zeros((4, 8), np.uint8)
    wide = np.zeros((1, 2049), np.uint8)
    for function in (bits.search, bits.search_radius):
        with pytest.raises(ValueError, match="metric is 'jaccard'"):
            function(codes, codes, 1, metric="jaccard")
        with pytest.raises(TypeError, match="expected uint8 under the Tanimoto"):
            function(codes.view(np.int8), codes.view(np.int8), 1, metric="tanimoto")
        with pytest.raises(ValueError, match="16384 bits under the Tanimoto"):
            function(wide, wide, 1, metric="tanimoto")
        with pytest.raises(ValueError, match=r"mask has shape \(3, 4\)"):
            function(codes, codes, 1, mask=np.ones((3, 4), bool))
    with pytest.raises(ValueError, match="radius is NaN"):
        bits.search_radius(codes, codes, np.nan)
    with pytest.raises(ValueError, match="limit is -1"):
        bits.search_radius(codes, codes, 1, limit=-1)
