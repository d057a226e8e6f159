import signal
import time
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backends import assert_same_bits
from rabbet import bits

UNFILLED = 2**31 - 1


def random_codes(rng, count, width):
    return rng.integers(0, 256, (count, width), dtype=np.uint8)


def all_distances(queries, codes):
    """From the dot products of +1 and -1, which float32 holds exactly."""
    a, b = (np.unpackbits(x, axis=1).astype(np.float32) * 2 - 1 for x in (queries, codes))
    return (a.shape[1] - (a @ b.T).astype(np.int32)) // 2


def reference(queries, codes, k, mask=None):
    rows = np.arange(len(codes)) if mask is None else np.flatnonzero(mask)
    keys = all_distances(queries, codes[rows]).astype(np.int64) << 32 | rows
    spare = np.full((len(queries), k), UNFILLED << 32 | 0xFFFFFFFF)
    best = np.sort(np.partition(np.hstack([keys, spare]), k - 1)[:, :k])
    return (best >> 32).astype(np.int32), best.astype(np.int32).astype(np.int64)


def assert_exact(backend, queries, codes, k, mask=None):
    given_mask = None if mask is None else backend.put(mask)
    found = bits.search(backend.put(queries), backend.put(codes), k, mask=given_mask)
    for actual, expected in zip(found, reference(queries, codes, k, mask), strict=True):
        assert_same_bits(backend.get(actual), expected)


def search_lists(backend, query, codes, k, mask=None, dtype="uint8"):
    mask = None if mask is None else backend.put(mask)
    found = bits.search(backend.put(query, dtype), backend.put(codes, dtype), k, mask=mask)
    return [backend.get(x).tolist() for x in found]


def test_small_cases(backend):
    codes = [[3], [1], [2], [0], [4]]
    assert search_lists(backend, [[0]], codes, 3) == [[[0, 1, 1]], [[3, 1, 2]]]
    assert search_lists(backend, [0], codes, 7) == [
        [0, 1, 1, 1, 2, UNFILLED, UNFILLED],
        [3, 1, 2, 4, 0, -1, -1],
    ]
    mask = [True, False, True, True, True]
    assert search_lists(backend, [0], codes, 3, mask) == [[0, 1, 1], [3, 2, 4]]
    assert search_lists(backend, [-128], [[127], [-128]], 2, dtype="int8") == [[0, 8], [1, 0]]


@pytest.mark.parametrize(
    ("q", "n", "width", "k"),
    [
        pytest.param(0, 5, 16, 3, id="no-queries"),
        pytest.param(3, 0, 16, 3, id="no-codes"),
        pytest.param(3, 700, 0, 5, id="no-bits"),
        pytest.param(1, 70_001, 16, 10, id="one-query-many-workers"),
        pytest.param(7, 257, 97, 1, id="unaligned-rows"),
        pytest.param(65, 3000, 48, 100, id="two-warpgroups"),
        pytest.param(1100, 2500, 128, 4, id="many-groups"),
        pytest.param(20_000, 400, 4, 33, id="several-batches"),
        pytest.param(130, 1500, 208, 7, id="two-stages-a-tile"),
        pytest.param(70, 900, 1100, 9, id="tile-longer-than-the-ring"),
        pytest.param(3, 70, 9001, 5, id="queries-past-shared-memory"),
        pytest.param(2, 1000, 8, 2048, id="k-past-n"),
        pytest.param(3, 150_000, 8, 2048, id="largest-k"),
        pytest.param(40, 30_000, 1, 300, id="mostly-ties"),
    ],
)
def test_matches_reference(backend, rng, q, n, width, k):
    assert_exact(backend, random_codes(rng, q, width), random_codes(rng, n, width), k)


@pytest.mark.parametrize(
    ("q", "n", "width", "k"),
    [
        pytest.param(1, 300_001, 8, 10, id="short-rows-seeded-by-tiles"),
        pytest.param(2, 530_001, 4, 300, id="short-rows-in-place"),
        pytest.param(5, 9000, 12, 1, id="short-rows-in-words"),
        pytest.param(1, 5000, 64, 2048, id="short-rows-in-pieces"),
        pytest.param(2100, 16, 32, 1, id="few-codes"),
        pytest.param(2049, 3, 1, 4, id="few-codes-k-past-n"),
        pytest.param(2050, 700, 2, 32, id="few-codes-mostly-ties"),
        pytest.param(2063, 130, 97, 5, id="few-codes-partial-pieces"),
    ],
)
def test_few_queries_among_short_codes_and_many_among_few(torch_backend, rng, q, n, width, k):
    queries, codes = random_codes(rng, q, width), random_codes(rng, n, width)
    for mask in (None, rng.random(n) < 0.4):
        assert_exact(torch_backend, queries, codes, k, mask)


@given(
    q=st.integers(1, 140),
    n=st.integers(1, 3000),
    width=st.integers(1, 70) | st.sampled_from([96, 128, 129, 256, 300]),
    k=st.integers(1, 20) | st.integers(1, 2048),
    distinct=st.sampled_from([1, 3, 50, 3000]),
    kept=st.sampled_from([None, 0.0, 0.02, 0.7]),
)
def test_any_shape_mask_and_duplicates(torch_backend, q, n, width, k, distinct, kept):
    rng = np.random.default_rng([q, n])
    codes = random_codes(rng, distinct, width)[rng.integers(0, distinct, n)]
    mask = None if kept is None else rng.random(n) < kept
    assert_exact(torch_backend, random_codes(rng, q, width), codes, k, mask)


def arranged(codes, query, order):
    if order == "equal":
        return np.tile(codes[0], (len(codes), 1))
    by_distance = np.argsort(all_distances(query[None], codes)[0], kind="stable")
    return codes[by_distance[::-1] if order == "reversed" else by_distance]


@pytest.mark.parametrize("order", ["sorted", "reversed", "equal"])
@pytest.mark.parametrize(("alike", "k"), [(17, 10), (17, 700), (1, 10)])
def test_orders_that_fill_the_lists(torch_backend, rng, order, alike, k):
    queries = random_codes(rng, 2, 16)[[0] * alike + [1]]
    assert_exact(
        torch_backend, queries, arranged(random_codes(rng, 60_000, 16), queries[0], order), k
    )


@pytest.mark.parametrize("q", [2, 20])
def test_a_mask_that_hides_the_sample(torch_backend, rng, q):
    rows = np.arange(100_000)
    queries, codes = random_codes(rng, q, 16), random_codes(rng, len(rows), 16)
    assert_exact(torch_backend, queries, codes, 30, (rows > 70_100) & (rows < 70_900))


def test_the_longest_rows(torch_backend):
    codes = np.zeros((3, 2**21), np.uint8)
    codes[0], codes[2, -1] = 255, 1
    assert search_lists(torch_backend, codes[1], codes, 3) == [[0, 1, 2**24], [1, 2, 0]]


@pytest.mark.parametrize("width", [16, 1024])
def test_the_largest_distances(torch_backend, width):
    codes = np.repeat(np.array([[255], [0]], np.uint8), width, 1)
    assert search_lists(torch_backend, codes, codes, 2) == [[[0, 8 * width]] * 2, [[0, 1], [1, 0]]]


def test_a_million_equal_codes_are_not_slow(framework, rng):
    def seconds(codes):
        query, codes = framework.put(codes[0]), framework.put(codes)
        times = []
        for _ in range(5):
            start = time.perf_counter()
            ids = framework.get(bits.search(query, codes, 10)[1])
            times.append(time.perf_counter() - start)
        return min(times), ids

    codes = random_codes(rng, 10**6, 16)
    equal, ids = seconds(arranged(codes, codes[0], "equal"))
    assert ids.tolist() == list(range(10))
    # The allowance is for a busy machine. The benchmark has the real ratio.
    assert equal < 3 * seconds(codes)[0] + 0.02


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("q", [1, 450])
def test_any_number_of_threads(rng, threads, count, q):
    threads(count)
    queries, codes = random_codes(rng, q, 8), random_codes(rng, 100_000 // q + 2000, 8)
    np.testing.assert_equal(bits.search(queries, codes, 6), reference(queries, codes, 6))


@pytest.mark.parametrize("width", [48, 96, 128])
def test_distances_equal_faiss(rng, width):
    faiss = pytest.importorskip("faiss")
    queries, codes = random_codes(rng, 50, width), random_codes(rng, 5000, width)
    index = faiss.IndexBinaryFlat(8 * width)
    index.add(codes)
    assert_same_bits(bits.search(queries, codes, 20)[0], index.search(queries, 20)[0])


def test_the_codes_of_a_faiss_index_and_its_spare_places(rng):
    faiss = pytest.importorskip("faiss")
    vectors, codes = rng.integers(-1, 2, (5, 64)).astype(np.float32), np.empty((5, 8), np.uint8)
    faiss.real_to_binary(vectors.size, faiss.swig_ptr(vectors), faiss.swig_ptr(codes))
    index = faiss.IndexBinaryFlat(64)
    index.add(codes)
    queries = bits.pack(vectors, bitorder="little")
    distances, ids = bits.search(queries, index.reconstruct_n(0, index.ntotal), 7)
    expected_distances, expected_ids = index.search(codes, 7)
    assert_same_bits(distances, expected_distances)
    assert_same_bits(np.sort(ids), np.sort(expected_ids))


def test_int8_codes_give_the_same(backend, rng):
    queries, codes = random_codes(rng, 5, 20), random_codes(rng, 600, 20)
    signed = [backend.put(x.astype(np.int16) - 128, "int8") for x in (queries, codes)]
    found = [backend.get(x) for x in bits.search(*signed, 8)]
    np.testing.assert_equal(found, list(reference(queries, codes, 8)))


def test_a_memory_map_is_searched_in_place(rng, tmp_path, threads):
    threads(2)
    queries, codes = random_codes(rng, 30, 97), random_codes(rng, 20_000, 97)
    np.save(tmp_path / "codes.npy", codes)
    mapped = np.load(tmp_path / "codes.npy", mmap_mode="r")
    tracemalloc.start()
    found = bits.search(queries, mapped, 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < codes.nbytes / 20
    np.testing.assert_equal(found, reference(queries, codes, 10))


def long_search(mask=None):
    codes = np.zeros((2**23, 256), np.uint8)  # Pages that are only read take no memory.
    return bits.search(codes[:2048], codes, 1, mask=mask)


def long_rescore():
    vectors = np.zeros((1, 2**18), np.float32)
    return bits.rescore(vectors, vectors, np.zeros((1, 2**21), np.int64), 1)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "work",
    [long_search, lambda: long_search(np.arange(2**23) > 2**22), long_rescore],
    ids=["search", "masked", "rescore"],
)
def test_ctrl_c_stops_a_long_call_on_the_cpu(rng, threads, count, work):
    threads(count)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.perf_counter()
    signal.setitimer(signal.ITIMER_REAL, 0.15)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert time.perf_counter() - start < 3
    queries, codes = random_codes(rng, 9, 8), random_codes(rng, 20_000, 8)
    np.testing.assert_equal(bits.search(queries, codes, 6), reference(queries, codes, 6))


@pytest.mark.parametrize(
    ("q", "width", "k"),
    [(1024, 128, 10), (900, 208, 3), (300, 48, 200), (64, 48, 10), (40, 16, 30)],
)
def test_many_tiles_for_each_block(gpu, q, width, k):
    n = 600_000
    generator = torch.Generator("cuda").manual_seed(0)
    queries, codes = (
        torch.randint(256, (rows, width), generator=generator, dtype=torch.uint8, device="cuda")
        for rows in (q, n)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    distances, ids = bits.search(queries, codes, k)
    assert torch.cuda.max_memory_allocated() - before < q * n

    shifts = torch.arange(8, dtype=torch.uint8, device="cuda")
    a, b = ((x[..., None] >> shifts & 1).flatten(1).half() * 2 - 1 for x in (queries, codes))
    for rows in torch.arange(q).split(128):
        keys = (8 * width - (a[rows] @ b.T).long()) // 2 * n + torch.arange(n, device="cuda")
        assert torch.equal(distances[rows].long() * n + ids[rows], keys.topk(k, largest=False)[0])


@pytest.mark.parametrize(("q", "width"), [(1, 1), (1, 97), (3, 8), (17, 48), (32, 130)])
def test_unaligned_codes_are_searched_in_place_for_few_queries(gpu, rng, q, width):
    n = 2**19 + 66
    queries, codes = random_codes(rng, q, width), random_codes(rng, n, width)
    codes[-1] = queries[0]
    shifted = gpu.put(np.append(np.uint8(255), codes))[1:].reshape(n, width)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = bits.search(gpu.put(queries), shifted, 10)
    assert torch.cuda.max_memory_allocated() - before < n * max(width, 16)
    for actual, expected in zip(found, bits.search(queries, codes, 10), strict=True):
        assert_same_bits(gpu.get(actual), expected)


def zeros(shape, dtype="uint8"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"queries": zeros((2, 4), "float32")}, TypeError, "queries has dtype float32.*bits.pack"),
        ({"codes": zeros((5, 4), "float16")}, TypeError, "codes has dtype float16.*bits.pack"),
        (
            {"codes": zeros((5, 4), "int8")},
            TypeError,
            "queries has dtype uint8, but.*offset of 128",
        ),
        ({"codes": zeros((5, 4), "int32")}, TypeError, "codes has dtype int32; expected .*uint8"),
        ({"codes": zeros((5, 3))}, ValueError, r"codes has shape \(5, 3\).*expected \(N, 4\)"),
        ({"codes": zeros(4)}, ValueError, r"codes has shape \(4,\)"),
        ({"queries": zeros((1, 2, 4))}, ValueError, r"queries has shape \(1, 2, 4\)"),
        ({"queries": zeros(())}, ValueError, r"queries has shape \(\)"),
        ({"k": 0}, ValueError, "k is 0; expected 1 to 2048"),
        ({"k": 2049}, ValueError, "k is 2049; expected 1 to 2048"),
        ({"k": 2.0}, TypeError, "k is"),
        ({"mask": zeros(5)}, TypeError, "mask has dtype uint8; expected bool"),
        ({"mask": zeros(4, bool)}, ValueError, r"mask has shape \(4,\); expected \(5,\)"),
        (
            {"queries": zeros(2**21 + 1), "codes": zeros((0, 2**21 + 1))},
            ValueError,
            "the queries have 2097153 bytes; expected at most",
        ),
        (
            {"codes": np.broadcast_to(zeros(4), (2**39, 4))},
            ValueError,
            "codes has 549755813888 rows",
        ),
    ],
    ids=range(15),
)
def test_errors(change, error, message):
    with pytest.raises(error, match=f"^rabbet.bits.search: {message}"):
        bits.search(**{"queries": zeros((2, 4)), "codes": zeros((5, 4)), "k": 3} | change)
