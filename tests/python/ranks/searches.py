"""rabbet.distributed.search"""

import importlib.util

import numpy as np
import pytest
import torch.distributed as dist

import rabbet
from backends import Backend

search = rabbet.distributed.search

# Codes of two bytes, so that most distances are tied, within ranks and across them.
CODES = np.random.default_rng(0).integers(0, 256, (300, 2), np.uint8)
QUERIES = np.random.default_rng(1).integers(0, 256, (5, 2), np.uint8)
MASK = np.random.default_rng(2).random(len(CODES)) < 0.5


def reference(queries, codes, k, mask=True):
    distances = np.unpackbits(queries[..., None, :] ^ codes, axis=-1).sum(-1, dtype=np.int32)
    spare = np.full((*queries.shape[:-1], k), 2**31 - 1, np.int32)
    distances = np.concatenate([np.where(mask, distances, 2**31 - 1), spare], -1)
    ids = np.argsort(distances, kind="stable")[..., :k]
    nearest = np.take_along_axis(distances, ids, -1)
    return nearest, np.where(nearest == 2**31 - 1, -1, ids)


def backends_of(world):
    found = [Backend("numpy", "cpu", ""), Backend("torch", world.device, "")]
    if world.device == "cuda" and importlib.util.find_spec("cupy"):
        found.append(Backend("cupy", "cuda", ""))
    return found


def assert_found(backend, found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(backend.get(actual), wanted, strict=True)


def check_every_rank_gets_the_search_of_all_codes(world):
    # The second and third leave the first and the last rank without codes.
    for cuts in ([70, 73, 200], [0, 0, 299], [300, 300, 300]):
        mine = slice(*[0, *cuts[: world.size - 1], 300][world.rank :][:2])
        for backend in backends_of(world):
            codes, mask = backend.put(CODES[mine]), backend.put(MASK[mine])
            for queries, k in [(QUERIES, 10), (QUERIES, 310), (QUERIES[0], 1), (QUERIES[:0], 3)]:
                found = search(backend.put(queries), codes, k)
                assert_found(backend, found, reference(queries, CODES, k))
            found = search(backend.put(QUERIES), codes, 200, mask=mask)
            assert_found(backend, found, reference(QUERIES, CODES, 200, MASK))


def check_no_codes_anywhere(world):
    assert_found(
        backends_of(world)[0], search(QUERIES, CODES[:0], 2), reference(QUERIES, CODES[:0], 2)
    )


def check_a_group_of_some_ranks(world):
    members = list(range(world.size - 1, -1, -2))[::-1]
    group = dist.new_group(members)
    if world.rank not in members:
        with pytest.raises(ValueError, match=f"rank {world.rank} is not in group"):
            search(QUERIES, CODES, 4, group=group)
        return
    codes = np.array_split(CODES, len(members))[members.index(world.rank)]
    found = search(QUERIES[::-1], codes, 20, group=group)
    assert_found(backends_of(world)[0], found, reference(QUERIES[::-1], CODES, 20))


def check_a_mistake_on_one_rank_is_an_error_on_all(world):
    is_last = world.rank == world.size - 1
    with pytest.raises(
        TypeError if is_last else ValueError, match="dtype" if is_last else "failed"
    ):
        search(QUERIES, CODES.astype(np.float32) if is_last else CODES, 4)
    if world.size == 1:
        return
    for queries, k, message in [
        (QUERIES, 5, f"k is 5 on rank {world.size - 1}, but 4 on rank 0"),
        (QUERIES[:2], 4, "the number of queries is 2"),
        (~QUERIES, 4, "the checksum of the queries"),
    ]:
        with pytest.raises(ValueError, match=message):
            search(queries, CODES, k) if is_last else search(QUERIES, CODES, 4)


def check_indexes_give_the_best_of_them_all(world):
    rng = np.random.default_rng(3)
    # Each vector comes three times, so that there are ties across the ranks.
    vectors = np.tile(rng.standard_normal((30, 8), np.float32), (3, 1))
    queries, ids, tags = vectors[:4] + 0.1, rng.permutation(90), np.arange(90) % 2
    mine = np.array_split(np.arange(90), world.size)[world.rank]
    for metric, keep in [("cosine", None), ("l2", None), ("dot", "float32")]:
        for backend in backends_of(world):
            sample, asked = backend.put(vectors[:9]), backend.put(queries)
            whole, part = (rabbet.bits.Index(sample, metric=metric, keep=keep) for _ in range(2))
            whole.add(backend.put(vectors), ids, tags=tags)
            part.add(backend.put(vectors[mine]), ids[mine], tags=tags[mine])
            for k, wanted in [(7, None), (50, [0, 1, 1, 2])]:
                expected = map(backend.get, whole.search(asked, k, tags=wanted))
                assert_found(backend, search(asked, part, k, tags=wanted), expected)
    if world.size > 1:
        index = rabbet.bits.Index(vectors[:9], metric="l2" if world.rank else "dot")
        with pytest.raises(ValueError, match="the metric"):
            search(queries, index, 1)
