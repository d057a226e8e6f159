import concurrent.futures
import functools
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from backends import FLOATS, LAYOUTS, assert_same_bits, round_to
from rabbet import bits

METRICS = ("cosine", "dot", "l2")


def normal(rng, count, size):
    return rng.standard_normal((count, size), np.float32) + 0.5


def true_scores(queries, vectors, metric):
    """Greater is better, also under l2."""
    a, b = queries.astype(np.float64), vectors.astype(np.float64)
    if metric == "cosine":
        a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
    dots = a @ b.T
    return 2 * dots - (a * a).sum(1)[:, None] - (b * b).sum(1) if metric == "l2" else dots


def recall(ids, scores):
    best = np.argpartition(-scores, 10)[:, :10]
    return (ids[:, :, None] == best[:, None]).sum() / best.size


def filled(vectors, *, tags=None, sample=20, **options):
    index = bits.Index(vectors[:sample], **options)
    index.add(vectors, tags=tags)
    return index


def assert_same_results(found, expected, get=np.asarray):
    for actual, wanted in zip(found, expected, strict=True):
        assert_same_bits(get(actual), wanted)


@pytest.mark.parametrize("metric", METRICS)
def test_estimates_are_unbiased_and_as_close_as_one_bit_allows(backend, rng, metric):
    vectors, queries = normal(rng, 600, 128), normal(rng, 9, 128)
    index = filled(backend.put(vectors), metric=metric, sample=200)
    scores, ids = map(backend.get, index.search(backend.put(queries), 600))
    scores = -scores if metric == "l2" else scores
    assert (np.diff(scores) <= 0).all()
    assert (np.sort(ids) == np.arange(600)).all()
    errors = scores - np.take_along_axis(true_scores(queries, vectors, metric), ids, 1)
    # Signs leave sqrt(pi / 2 - 1) = 0.76 of the spread of the residuals' product, and the query's
    # levels raise that to 0.79.
    spread = np.sqrt(128) * {"cosine": 1 / 160, "dot": 1, "l2": 2}[metric]
    assert abs(errors.mean()) < 0.05 * spread
    assert errors.std() < 0.85 * spread


@pytest.mark.parametrize(
    ("q", "n", "size", "k"),
    [
        pytest.param(1, 9000, 3, 10, id="one-query"),
        pytest.param(33, 700, 384, 100, id="two-warpgroups"),
        pytest.param(150, 300, 640, 1, id="many-groups"),
        pytest.param(3, 70, 2100, 80, id="three-stages-a-tile"),
    ],
)
def test_the_best_are_the_first_of_all_rows_on_every_path(backend, rng, q, n, size, k):
    """The reference ranks every row, in parts that fit in k, and so has no bound to get wrong."""
    vectors, queries = normal(rng, n, size), normal(rng, q, size)
    vectors[n // 2 :] = vectors[: n - n // 2]
    tags, wanted = rng.integers(-1, 2, n), rng.integers(-1, 3, q)
    with backend.on_the_baseline():
        parts = filled(vectors, tags=np.arange(n) // 2048)
        found = [parts.search(queries, 2048, tags=[i] * q) for i in range(-(-n // 2048))]
    scores, ids = (np.hstack(each) for each in zip(*found, strict=True))

    def best(scores):
        order = np.argsort(-scores, kind="stable")[:, :k]
        top = np.take_along_axis(scores, order, 1)
        return top, np.where(np.isinf(top), -1, np.take_along_axis(ids, order, 1))

    index = filled(backend.put(vectors), tags=backend.put(tags))
    assert_same_results(index.search(backend.put(queries), k), best(scores), backend.get)
    assert_same_results(
        index.search(backend.put(queries), k, tags=backend.put(wanted, "int32")),
        best(np.where(tags[ids] == wanted[:, None], scores, -np.inf)),
        backend.get,
    )


@pytest.mark.parametrize(
    ("q", "n", "size"), [(700, 150_000, 128), (9, 150_000, 640), (40, 600, 8200)]
)
@pytest.mark.large
def test_a_gpu_gives_what_the_cpu_does(gpu, rng, q, n, size):
    vectors, queries = normal(rng, n, size), normal(rng, q, size)
    index = filled(gpu.put(vectors), metric="l2", tags=np.arange(n) % 7)
    index.remove(np.arange(0, n, 5))
    on_cpu = index.to("cpu")
    for tags in (None, np.arange(q) % 7):
        expected = on_cpu.search(queries, 10, tags=tags)
        assert_same_results(index.search(gpu.put(queries), 10, tags=tags), expected, gpu.get)
    assert_same_results(
        on_cpu.to("cuda").search(gpu.put(queries), 10, tags=tags), expected, gpu.get
    )


@pytest.mark.parametrize("keep", FLOATS)
@pytest.mark.parametrize("metric", METRICS)
def test_scores_are_exact_for_the_kept_vectors(framework, rng, metric, keep):
    vectors, queries = normal(rng, 90, 50), normal(rng, 4, 50)
    index = filled(framework.put(vectors), metric=metric, keep=keep)
    scores, ids = map(framework.get, index.search(framework.put(queries), 92))
    if metric == "cosine":
        vectors, queries = (
            x / np.linalg.norm(x.astype("f8"), axis=1, keepdims=True) for x in (vectors, queries)
        )
    exact = true_scores(queries, round_to(vectors, keep), "l2" if metric == "l2" else "dot")
    scores = -scores if metric == "l2" else scores
    np.testing.assert_allclose(scores[:, :90], -np.sort(-exact), rtol=1e-5, atol=2e-5)
    np.testing.assert_allclose(
        np.take_along_axis(exact, ids[:, :90], 1), scores[:, :90], 1e-5, 2e-5
    )
    assert (ids[:, 90:] == -1).all()
    assert (scores[:, 90:] == -np.inf).all()


@pytest.mark.parametrize(
    ("name", "least", "least_by_dot"), [("minilm", 0.75, 0.75), ("e5_small", 0.64, 0.63)]
)
def test_recall_on_real_embeddings(data_folder, name, least, least_by_dot):
    embeddings = np.load(data_folder / f"{name}.npy")
    queries, vectors = embeddings[:500], embeddings[500:]
    exact = true_scores(queries, vectors, "cosine")
    index = filled(vectors, sample=None, keep="float16")
    assert recall(index.search(queries, 10, candidates=10)[1], exact) >= least
    assert recall(index.search(queries, 10)[1], exact) >= 0.985
    index, exact = filled(vectors, sample=None, metric="dot"), true_scores(queries, vectors, "dot")
    for scale in (0.01, 100):
        assert recall(index.search(scale * queries.astype("f4"), 10)[1], exact) >= least_by_dot


@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_recall_with_lengths_that_differ_a_hundredfold(rng, metric):
    vectors = rng.standard_normal((2100, 100)) * 100 ** rng.random((2100, 1))
    queries, vectors = vectors[:100], vectors[100:]
    ids = filled(vectors, sample=None, metric=metric, keep="float32").search(
        queries, 10, candidates=400
    )[1]
    assert recall(ids, true_scores(queries, vectors, metric)) >= 0.95


@pytest.mark.parametrize("keep", [None, "float32"])
@pytest.mark.parametrize("metric", METRICS)
def test_degenerate_vectors_get_finite_scores(framework, metric, keep):
    vectors = framework.put([[1, 2, 3], [0, 0, 0], [-1, 5, 1e-30]], "float32")
    for sample in (vectors[:1], vectors[1:2]):
        index = bits.Index(sample, metric=metric, keep=keep)
        index.add(vectors)
        assert np.isfinite(framework.get(index.search(vectors, 3)[0])).all()


def test_nothing_to_find(framework, rng):
    vectors = framework.put(normal(rng, 5, 8))
    for metric, keep, worst in [("dot", None, -np.inf), ("l2", "float16", np.inf)]:
        index = bits.Index(vectors, metric=metric, keep=keep)
        nothing = np.full((5, 2), worst, np.float32), np.full((5, 2), -1)
        assert len(index) == index.remove([3]) == len(index.add(vectors[:0])) == 0
        assert_same_results(index.search(vectors, 2), nothing, framework.get)
        index.add(vectors)
        assert_same_results(index.search(vectors, 2, tags=[1] * 5), nothing, framework.get)
        assert index.search(vectors[:0], 2)[1].shape == (0, 2)
        assert framework.get(index.search(vectors[3], 1, tags=[0])[1]).tolist() == [3]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_dtype(framework, rng, layout):
    values = round_to(normal(rng, 40, 37), "float16")
    expected = filled(values.astype("f4")).search(values.astype("f4"), 5)
    for dtype in ("float16", "float64"):
        vectors = framework.lay_out(values, layout, dtype)
        assert_same_results(filled(vectors).search(vectors, 5), expected, framework.get)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("keep", [None, "bfloat16"])
def test_any_history_equals_adding_the_survivors(framework, rng, tmp_path, keep, mmap):
    vectors, queries = normal(rng, 900, 16), normal(rng, 5, 16)
    index, rows, put = bits.Index(framework.put(vectors[:9]), keep=keep), {}, framework.put
    for step, first in enumerate(range(0, 900, 100)):
        free = np.setdiff1d(np.arange(1000), list(rows))
        given = None if step % 3 == 0 else rng.choice(free, 100, replace=False)
        ids = index.add(put(vectors[first : first + 100]), given, tags=np.arange(100) % 2).tolist()
        rows |= dict(zip(ids, range(first, first + 100), strict=True))
        gone = rng.choice(list(rows), len(rows) // (2 if step % 2 else 9), replace=False)
        assert index.remove(put([*gone, gone[0], 10**9])) == len(gone)
        rows = {key: row for key, row in rows.items() if key not in gone}
        if step in (3, 6):
            index.save(tmp_path / "index")
            index = bits.Index.load(tmp_path / "index", mmap=mmap).to(framework.device)
        fresh, alive = bits.Index(vectors[:9], keep=keep), np.array(list(rows.values()))
        fresh.add(vectors[alive], list(rows), tags=alive % 2)
        assert len(index) == len(rows)
        for tags in (None, [0, 1, 0, 1, 1]):
            scores, ids = map(framework.get, index.search(put(queries), 12, tags=tags))
            expected = fresh.search(queries, 12, tags=tags)
            # A GPU sums the kept vectors' products in another order.
            np.testing.assert_allclose(scores, expected[0], atol=1e-6 if keep else 0, rtol=0)
            assert_same_bits(ids, expected[1])


def test_ids_count_on_from_the_largest_ever(rng, tmp_path):
    vectors = normal(rng, 2, 4)
    index = bits.Index(vectors)
    assert index.add(vectors, [2**62, 5]).tolist() == [2**62, 5]
    index.remove([2**62])
    index.save(tmp_path / "index")
    assert bits.Index.load(tmp_path / "index").add(vectors[0]).tolist() == [2**62 + 1]
    index.add(vectors[0], [2**63 - 1])
    with pytest.raises(ValueError, match="no ids are left"):
        index.add(vectors)


def test_removed_rows_give_their_memory_back(rng):
    index = filled(normal(rng, 4000, 128), keep="float32")
    fixed = bits.Index(normal(rng, 1, 128)).nbytes
    assert index.nbytes - fixed == 4000 * (16 + 20 + 512)
    for first in range(0, 3600, 100):
        index.remove(range(first, first + 100))
    assert index.nbytes - fixed <= 400 * (16 + 20 + 512) * 4 / 3


def test_an_id_may_be_a_numpy_scalar(rng):
    index = filled(normal(rng, 3, 6))
    index.remove(np.int64(1))
    assert len(index) == 2


def peak_bytes(work, on_gpu):
    """The most memory that `work` has at one time, beyond what was there before it."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_the_peak_memory_of_an_add_is_that_of_its_batch(framework, rng):
    if framework.framework != ("torch" if framework.on_gpu else "numpy"):
        pytest.skip("this framework does not report its peak memory")
    batch = framework.put(normal(rng, 100, 128))
    peaks = []
    for rows in (1000, 50_000):
        index = filled(framework.put(normal(rng, rows, 128)), keep="float16")
        index.add(batch)  # This makes room for half as many rows again.
        peaks.append(peak_bytes(functools.partial(index.add, batch), framework.on_gpu))
    # Even one byte for each row of the larger index would show.
    assert batch.nbytes < peaks[1] < min(peaks[0] + 10_000, 4 * batch.nbytes)


def test_a_large_add_is_coded_in_parts(rng):
    vectors = normal(rng, 80_000, 128)
    index = bits.Index(vectors[:9])
    assert peak_bytes(lambda: index.add(vectors), False) < vectors.nbytes / 3


def test_a_refused_add_changes_nothing(framework, rng):
    good = normal(rng, 2, 6)
    index = filled(framework.put(good), metric="dot", keep="float16")
    for vectors, options, error, message in [
        (good, {"ids": [7, 7]}, ValueError, "id 7 comes twice"),
        (good, {"ids": [9, 1]}, ValueError, "id 1 is in the index"),
        (good, {"ids": [9, -1]}, ValueError, "id -1 is negative"),
        (good, {"ids": [9]}, ValueError, r"ids has shape \(1,\)"),
        (good, {"ids": [8.0, 9.5]}, TypeError, "ids has dtype float64"),
        (good, {"tags": [0, 2**31]}, ValueError, "tags has 2147483648"),
        (good * [[1], [np.nan]], {}, ValueError, "row 1 of vectors has a NaN"),
        (good * 1e6, {}, ValueError, "row 0 .* overflows float16"),
        (good[:, :5], {}, ValueError, r"expected \(N, 6\)"),
        (good.astype(np.int32), {}, TypeError, "vectors has dtype int32"),
    ]:
        with pytest.raises(error, match=f"rabbet.bits.Index.add: .*{message}"):
            index.add(framework.put(vectors), **options)
        assert len(index) == 2
    assert index.add(framework.put(good)).tolist() == [2, 3]


def test_other_errors(rng):
    good = normal(rng, 2, 6)
    index, kept = filled(good, metric="l2"), filled(good, keep="float32")
    for call, error, message in [
        (lambda: bits.Index(good, metric="ip"), ValueError, "metric is 'ip'"),
        (lambda: bits.Index(good, keep="int8"), TypeError, "keep is int8"),
        (lambda: bits.Index(good.tolist()), TypeError, "sample is of type list"),
        (lambda: bits.Index(good > 0), TypeError, "sample has dtype bool"),
        (lambda: bits.Index(good[:0]), ValueError, "at least one row"),
        (lambda: bits.Index(np.ones((1, 16385))), ValueError, "1 to 16384"),
        (lambda: bits.Index(good * np.inf), ValueError, "sample has a NaN, an infinity"),
        (lambda: index.add(good * 1e20), ValueError, r"longer than 2\^56"),
        (lambda: index.search(good * np.nan, 1), ValueError, "row 0 of queries has a NaN"),
        (lambda: index.search(good[:, 1:], 1), ValueError, r"queries has shape \(2, 5\)"),
        (lambda: index.search(good, 2049), ValueError, "k is 2049"),
        (lambda: index.search(good, 1, tags=[0]), ValueError, r"tags has shape \(1,\)"),
        (lambda: index.search(good, 1, candidates=5), ValueError, "made with keep"),
        (lambda: kept.search(good, 9, candidates=5), ValueError, "candidates is 5; expected 9"),
        (lambda: index.to("tpu"), ValueError, "device is 'tpu'"),
        (lambda: pickle.dumps(index), TypeError, "use its save and load"),
    ]:
        with pytest.raises(error, match=f"rabbet.bits.Index.*{message}"):
            call()


def test_autograd_and_inference_mode(torch_device, rng):
    vectors = torch_device.put(normal(rng, 9, 6))
    with torch.inference_mode():
        index = filled(vectors)
    index.add(vectors.requires_grad_())
    assert index.remove([0]) == 1
    with pytest.warns(UserWarning, match="rabbet.bits.Index.search"):
        assert index.search(vectors, 1)[1][0].item() == 9


def test_a_search_can_be_captured(gpu, rng):
    vectors = gpu.put(normal(rng, 500, 64))
    index, queries = filled(vectors, keep="float16"), vectors[:3].clone()
    tags, graph = gpu.put([0, 0, 0], "int32"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ids = index.search(queries, 1, tags=tags)[1]
    queries.copy_(vectors[7:10])
    graph.replay()
    assert ids.tolist() == [[7], [8], [9]]


def test_other_threads_see_all_of_a_change_or_none(torch_device, rng):
    vectors = torch_device.put(normal(rng, 50, 8))
    index = filled(vectors)

    def change():
        for _ in range(40):
            index.remove(index.add(vectors))

    def count():
        return {int((index.search(vectors[0], 200)[1] >= 0).sum()) for _ in range(40)}

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        changes, *counts = (pool.submit(job) for job in (change, count, count))
    changes.result()
    assert counts[0].result() | counts[1].result() <= {50, 100}
