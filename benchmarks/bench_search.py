import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import rabbet
from bench_portable import on_both_paths
from machine import Machine
from rabbet import bits
from timing import Result, Timing, wall

BYTES = 128
CHUNK_ROWS = 2**20


def random_codes(machine: Machine, rows: int, width: int = BYTES) -> Tensor:
    return torch.randint(256, (rows, width), dtype=torch.uint8, device=machine.device)


def check(queries: Tensor, codes: Tensor, k: int) -> None:
    """Checks the last query's neighbours against its distances to all the codes."""
    distances, ids = bits.search(queries, codes, k)
    keys = bits.hamming(queries[-1:], codes)[0].long() * len(codes)
    keys += torch.arange(len(codes), device=codes.device)
    assert torch.equal(distances[-1].long() * len(codes) + ids[-1], keys.topk(k, largest=False)[0])


def measure(
    machine: Machine,
    queries: Tensor,
    codes: Tensor,
    k: int = 10,
    note: str = "",
    peers: dict[str, Timing] | None = None,
) -> Result:
    check(queries, codes, k)
    shape = f"{len(queries):,} x {len(codes):,} x {8 * codes.shape[1]:,} bits"
    return Result(
        f"`search`, {shape}, k = {k:,}{note}",
        machine.time(lambda: bits.search(queries, codes, k)),
        peers or {},
        # The 1-bit instruction takes a byte where the int8 one takes an element.
        machine.floor(codes.nbytes, 2 * len(queries) * codes.nbytes),
    )


def off_hopper(machine: Machine, measure_once: Callable[[], Result]) -> Iterator[Result]:
    """The same work on the portable path, if that is not the machine's own."""
    if machine.name.endswith("hopper path"):
        result = on_both_paths(measure_once)
        yield dataclasses.replace(result, work=f"{result.work}, portable path")


def float_search(queries: Tensor, vectors: Tensor) -> Tensor:
    """The product and top-k of PyTorch on +1 and -1, a part of the vectors at a time."""
    parts = [(queries @ part.T).topk(10).values for part in vectors.split(CHUNK_ROWS)]
    return torch.cat(parts, 1).topk(10).values


def gpu_sweep(machine: Machine, queries: Tensor, codes: Tensor) -> Iterator[Result]:
    has_room = torch.cuda.mem_get_info()[0] > 24 * codes.nbytes
    vectors = bits.unpack(codes, 8 * BYTES, "float16") if has_room else None
    for count in (1, 4, 16, 64, 128, 256, 512, 1024):
        peers = {}
        if vectors is not None:
            signs = bits.unpack(queries[:count], 8 * BYTES, "float16")
            peers["float16 `mm` + `topk`"] = machine.time(
                functools.partial(float_search, signs, vectors)
            )
        result = measure(machine, queries[:count], codes, peers=peers)
        yield dataclasses.replace(result, point=("search_queries", count))
        if count in (1, 64, 1024):
            yield result


def with_faiss(machine: Machine, queries: Tensor, codes: Tensor, k: int = 10) -> Result:
    if importlib.util.find_spec("faiss") is None:
        return measure(machine, queries, codes, k)
    faiss = importlib.import_module("faiss")
    faiss.omp_set_num_threads(rabbet.info()["threads"])
    index = faiss.IndexBinaryFlat(8 * codes.shape[1])
    index.add(codes.numpy())
    assert (index.search(queries.numpy(), k)[0] == bits.search(queries, codes, k)[0].numpy()).all()
    peer = machine.time(lambda: index.search(queries.numpy(), k))
    return measure(machine, queries, codes, k, peers={"faiss `IndexBinaryFlat`": peer})


def ordered(machine: Machine, queries: Tensor, codes: Tensor) -> Iterator[Result]:
    """The worst case: all queries are alike, and the codes are sorted by distance from them."""
    nearest_first = bits.hamming(queries[:1], codes)[0].argsort()
    orders = {
        "sorted": nearest_first,
        "reversed": nearest_first.flip(0),
        "equal": torch.zeros_like(nearest_first),
    }
    for name, order in orders.items():
        arranged = codes[order]
        for count in (1, len(queries)):
            yield measure(machine, queries[:1].repeat(count, 1), arranged, note=f", {name} codes")


def rescoring(machine: Machine, count: int, rows: int) -> Result:
    vectors = torch.randn(rows, 384, device=machine.device)
    queries, ids = vectors[:count], torch.randint(rows, (count, 100), device=machine.device)

    def with_torch() -> Tensor:
        return (vectors[ids] @ queries[..., None])[..., 0].topk(10).values

    scores = bits.rescore(queries, vectors, ids, 10)[0]
    torch.testing.assert_close(scores, with_torch(), rtol=1e-4, atol=1e-4)
    return Result(
        f"`rescore`, {count:,} x 100 candidates x 384 float32, k = 10",
        machine.time(lambda: bits.rescore(queries, vectors, ids, 10)),
        {"gather + `bmm` + `topk`": machine.time(with_torch)},
        machine.floor(ids.numel() * vectors[0].nbytes),
    )


def other_searches(machine: Machine, queries: Tensor, codes: Tensor) -> Iterator[Result]:
    """Beside the plain search of the same codes. A search within a radius waits for its count."""
    shape = f"{len(queries):,} x {len(codes):,} x {8 * codes.shape[1]:,} bits"
    plain = {"plain `search`": machine.time(lambda: bits.search(queries, codes, 10))}
    floor = machine.floor(codes.nbytes, 2 * len(queries) * codes.nbytes)
    by_tanimoto = machine.time(lambda: bits.search(queries, codes, 10, metric="tanimoto"))
    yield Result(f"`search`, {shape}, k = 10, Tanimoto", by_tanimoto, plain, floor)

    tags = torch.randint(100, (len(codes),), device=machine.device)
    mask = tags[: len(queries), None] == tags
    assert mask.gather(1, bits.search(queries, codes, 10, mask=mask)[1]).all()
    yield Result(
        f"`search`, {shape}, k = 10, a [Q, N] mask of 1%",
        machine.time(lambda: bits.search(queries, codes, 10, mask=mask)),
        plain,
        machine.floor(codes.nbytes + mask.nbytes),
    )

    radius = int(bits.search(queries, codes, 10)[0][:, -1].median())
    pairs = len(bits.search_radius(queries, codes, radius)[2])
    within = wall(lambda: bits.search_radius(queries, codes, radius))
    yield Result(f"`search_radius`, {shape}, {pairs // len(queries)} each", within, plain, floor)


def indexed(machine: Machine, count: int, rows: int) -> Iterator[Result]:
    """Timed as a caller sees it, with the wait for the device."""
    size = 1024 if machine.on_gpu else 384
    vectors = torch.randn(rows // 10, size, device=machine.device)
    tags = torch.randint(100, (len(vectors),), dtype=torch.int32, device=machine.device)
    index = bits.Index(vectors[:500])
    peer = None
    if not machine.on_gpu and importlib.util.find_spec("faiss"):
        faiss = importlib.import_module("faiss")
        peer = faiss.IndexRaBitQFastScan(size, faiss.METRIC_INNER_PRODUCT)
        peer.train(vectors.numpy())
    ids = torch.empty(0)

    def grow_to(total: int) -> None:
        nonlocal ids
        while len(index) < total:
            ids = index.add(vectors.normal_(), tags=tags)
            if peer:
                peer.add(vectors.numpy())

    def measure_search(some: int, *, tagged: bool = False) -> Result:
        queries = vectors[:some]
        search = functools.partial(index.search, queries, 10, tags=tags[:some] if tagged else None)
        assert torch.equal(search()[1][:, 0], ids[:some])
        peers = {}
        if peer and not tagged:
            peers["faiss RaBitQ FastScan"] = wall(
                functools.partial(peer.search, queries.numpy(), 10)
            )
        return Result(
            f"`Index.search`, {some:,} x {len(index):,} x {size:,}, k = 10{', 100 tags' * tagged}",
            wall(search),
            peers,
            # A query is four planes of bits.
            machine.floor(len(index) * (size / 8 + 8), some * len(index) * size),
        )

    # The smaller and the larger index show how the time grows with the rows.
    has_room = machine.on_gpu and torch.cuda.mem_get_info()[0] > 16 * rows * size / 8
    for total in (rows // 10, rows, 4 * rows) if has_room else (rows // 10, rows):
        grow_to(total)
        yield from map(measure_search, (1, 256))
        if total == rows:
            yield measure_search(256, tagged=True)
        if total == rows and machine.on_gpu:
            yield measure_search(count)
            for some in (1, count):
                yield from off_hopper(machine, functools.partial(measure_search, some))


def results(machine: Machine) -> Iterator[Result]:
    count, rows = (1024, 10**7) if machine.on_gpu else (256, 200_000)
    queries, codes = random_codes(machine, count), random_codes(machine, rows)
    if machine.on_gpu:
        yield from gpu_sweep(machine, queries, codes)
    run = measure if machine.on_gpu else with_faiss
    for some in (queries[:1], queries):
        if not machine.on_gpu:
            yield run(machine, some, codes)
        for k in (100, 2048):
            yield run(machine, some, codes, k)
        yield run(machine, some[:, :48].contiguous(), random_codes(machine, rows, 48))
    yield run(machine, queries[:1, :97].contiguous(), random_codes(machine, rows, 97))
    yield run(machine, random_codes(machine, 1, 8), random_codes(machine, rows, 8))
    for few in (16, 1024):
        yield run(machine, random_codes(machine, rows // 10, 32), random_codes(machine, few, 32), 1)
    for some in (queries[:1], queries):
        yield from off_hopper(machine, functools.partial(measure, machine, some, codes))
    yield from ordered(machine, queries, codes)
    yield from other_searches(machine, queries[:256], codes)
    for other_rows in (rows // 10, rows * 10):
        codes = random_codes(machine, other_rows)
        for some in (queries[:1], queries):
            yield measure(machine, some, codes)
    yield rescoring(machine, count, rows // 10)
    yield from indexed(machine, count, rows)
