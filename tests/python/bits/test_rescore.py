import tracemalloc

import numpy as np
import pytest

from backends import FLOATS, assert_same_bits, round_to
from rabbet import bits

INF, NAN = float("inf"), float("nan")


def rescore_lists(backend, query, vectors, ids, k):
    arrays = (
        backend.put(query, "float32"),
        backend.put(vectors, "float32"),
        backend.put(ids, "int64"),
    )
    return [backend.get(x).tolist() for x in bits.rescore(*arrays, k)]


def reference(queries, vectors, ids, k):
    scores, ranked = np.full((len(ids), k), -INF, np.float32), np.full((len(ids), k), -1)
    for q, candidates in enumerate(ids):
        rows = candidates[(candidates >= 0) & (candidates < len(vectors))]
        dots = vectors[rows].astype(np.float64) @ queries[q].astype(np.float64)
        best = np.lexsort((rows, -dots))[:k]
        scores[q, : len(best)], ranked[q, : len(best)] = dots[best], rows[best]
    return scores, ranked


def test_minus_one_is_not_the_last_row(backend):
    assert rescore_lists(backend, [1], [[1], [3], [9]], [0, -1, 1], 3) == [[3, 1, -INF], [1, 0, -1]]


def test_the_order_of_special_values(backend):
    vectors = [[NAN], [-INF], [0.0], [-1e-30], [INF], [-NAN], [-2e30], [0.0]]
    ids = [2**63 - 1, 7, 6, 5, 4, 8, 3, 2, 1, 0, -(2**63), 4]
    scores, ranked = rescore_lists(backend, [2.0**-100], vectors, ids, 14)
    # Row 3's product underflows to -0.0, which ties with 0.0.
    assert ranked == [4, 4, 2, 3, 7, 6, 1, 0, 5, -1, -1, -1, -1, -1]
    second_least = float(np.float32(-2e30)) * 2.0**-100
    np.testing.assert_equal(scores, [INF, INF, 0, 0, 0, second_least, -INF, NAN, NAN] + [-INF] * 5)


@pytest.mark.parametrize(
    ("q", "n", "d", "c", "k"),
    [
        pytest.param(0, 5, 4, 3, 2, id="no-queries"),
        pytest.param(2, 0, 4, 3, 2, id="no-vectors"),
        pytest.param(2, 5, 4, 0, 2, id="no-candidates"),
        pytest.param(2, 9, 0, 6, 4, id="no-elements"),
        pytest.param(9, 300, 1111, 41, 10, id="ragged-rows"),
        pytest.param(900, 40, 13, 30, 30, id="short-rows-and-repeated-ids"),
        pytest.param(3, 50, 33, 20, 3000, id="k-past-c"),
        pytest.param(6, 4000, 3, 3072, 3072, id="fills-shared-memory"),
        pytest.param(3, 4000, 3, 7001, 2500, id="past-shared-memory"),
    ],
)
def test_small_integers_are_exact(backend, rng, q, n, d, c, k):
    queries, vectors = rng.integers(-3, 4, (q, d)), rng.integers(-128, 128, (n, d))
    ids = rng.integers(-2, n + 2, (q, c))
    found = bits.rescore(
        backend.put(queries, "float32"), backend.put(vectors, "int8"), backend.put(ids), k
    )
    for actual, expected in zip(found, reference(queries, vectors, ids, k), strict=True):
        assert_same_bits(backend.get(actual), expected)


@pytest.mark.parametrize("query_dtype", FLOATS)
def test_every_pair_of_dtypes(torch_backend, rng, query_dtype):
    queries = round_to(rng.standard_normal((4, 600)), query_dtype)
    ids = np.stack([rng.permutation(30)[:12] for _ in queries])
    for dtype in (*FLOATS, "int8"):
        vectors = round_to(20 * rng.standard_normal((30, 600)), dtype)
        arrays = torch_backend.put(queries, query_dtype), torch_backend.put(vectors, dtype)
        scores, ranked = map(torch_backend.get, bits.rescore(*arrays, torch_backend.put(ids), 5))
        expected = reference(queries, vectors, ids, 5)
        assert_same_bits(ranked, expected[1])
        # Each of the terms, whose sizes sum to about 8,000, passes through a few dozen roundings.
        np.testing.assert_allclose(scores, expected[0], rtol=0, atol=8000 * 40 * 2.0**-24)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_memory_map_is_not_copied(rng, tmp_path, order):
    vectors = rng.integers(-9, 9, (5000, 64)).astype(np.float16, order=order)
    queries, ids = np.ones((3, 64), np.float32), rng.integers(0, 5000, (3, 20))
    np.save(tmp_path / "vectors.npy", vectors)
    mapped = np.load(tmp_path / "vectors.npy", mmap_mode="r")
    tracemalloc.start()
    found = bits.rescore(queries, mapped, ids, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < vectors.nbytes / 20
    np.testing.assert_equal(found, reference(queries, vectors, ids, 5))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"queries": np.zeros((2, 4), np.int8)}, TypeError, "queries has dtype int8"),
        ({"vectors": np.zeros((5, 4), np.uint8)}, TypeError, "vectors has dtype uint8"),
        ({"ids": np.zeros((2, 3), np.int32)}, TypeError, "ids has dtype int32; expected int64"),
        ({"vectors": np.zeros((5, 3))}, ValueError, r"vectors has shape \(5, 3\).*\(N, 4\)"),
        ({"ids": np.zeros((3, 3), np.int64)}, ValueError, r"ids has shape \(3, 3\), but queries"),
        ({"ids": np.zeros(2, np.int64)}, ValueError, r"ids has shape \(2,\), but queries"),
        ({"queries": np.zeros((1, 2, 4))}, ValueError, r"queries has shape \(1, 2, 4\)"),
        ({"k": 0}, ValueError, "k is 0"),
        ({"k": 2**40}, ValueError, "k is 1099511627776"),
    ],
    ids=range(9),
)
def test_errors(change, error, message):
    arguments = {
        "queries": np.zeros((2, 4)),
        "vectors": np.zeros((5, 4)),
        "ids": np.zeros((2, 3), np.int64),
        "k": 2,
    }
    with pytest.raises(error, match=f"^rabbet.bits.rescore: {message}"):
        bits.rescore(**arguments | change)
