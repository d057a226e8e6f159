"""No operator assumes that it has the whole GPU.

A collective on another stream holds a few SMs for as long as its peers take, and a green context
gives a process only some of them. The results keep their bits in both cases.
"""

import contextlib
import functools
import time

import numpy as np
import pytest
import torch

import calls
from rabbet import bits, foreach, mhc, quant, sparse

HELD_SMS = 5
HOLDER = r"""
extern "C" __global__ void hold(volatile int* flags) {
  if (threadIdx.x == 0) {
    flags[2 + blockIdx.x] = 1;
    __threadfence_system();
    const long long start = clock64();
    while (flags[0] == 0 && clock64() - start < 20000000000LL) __nanosleep(10000);
    flags[1] = 1;
    __threadfence_system();
  }
  __syncthreads();
}
"""


@functools.cache
def holder():
    """The kernel, the shared memory with which a block of it fills an SM, and its stream."""
    cupy = pytest.importorskip("cupy")
    kernel = cupy.RawKernel(HOLDER, "hold")
    shared_bytes = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
    kernel.max_dynamic_shared_size_bytes = shared_bytes
    return kernel, shared_bytes, cupy.cuda.Stream(non_blocking=True)


@contextlib.contextmanager
def holding_some_sms():
    """Fails if the body's work waits for those SMs: the holder ends by itself after ten seconds.

    Loading a kernel or allocating memory may wait for the whole GPU, so warm up beforehand.
    """
    kernel, shared_bytes, stream = holder()
    flags = torch.zeros(2 + HELD_SMS, dtype=torch.int32).pin_memory()
    release, ended, started = flags[:1], flags[1:2], flags[2:]
    torch.cuda.synchronize()
    address = np.uint64(flags.data_ptr())
    kernel((HELD_SMS,), (1024,), (address,), shared_mem=shared_bytes, stream=stream)
    try:
        while not (started.all() or ended):
            time.sleep(0.001)
        yield
        torch.cuda.current_stream().synchronize()
        assert not ended, "the work waited for the SMs that another stream held"
    finally:
        release.fill_(1)
        stream.synchronize()


@functools.cache
def green_context(sms):
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    if not green_contexts.SUPPORTED:
        pytest.skip("this PyTorch has no green contexts")
    if torch.cuda.get_device_properties().multi_processor_count <= sms:
        pytest.skip(f"needs more than {sms} SMs")
    return green_contexts.GreenContext.create(sms, torch.cuda.current_device())


@contextlib.contextmanager
def only(sms):
    context = green_context(sms)
    torch.cuda.synchronize()
    context.set_context()
    try:
        yield
        torch.cuda.current_stream().synchronize()
    finally:
        context.pop_context()


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda")


def integers(high, *shape, dtype=torch.int32):
    return torch.randint(high, shape, dtype=dtype, device="cuda")


def layer(name, tokens=8192, n=4, width=4096, dtype=torch.bfloat16, trains=False):
    x, rows = normal(tokens, n, width, dtype=dtype), 2 * n + n * n
    update = [normal(tokens, width, dtype=dtype), x, normal(tokens, n), normal(tokens, n, n)]
    parameters = [normal(rows, n * width) / 100, normal(rows), normal(3)]
    arrays = {"pre": [x, *parameters], "post_pre": update + parameters}[name]
    if not trains:
        return lambda: getattr(mhc, name)(*arrays)
    grads = [torch.randn_like(result) for result in getattr(mhc, name)(*arrays)]
    leaves = [array.requires_grad_() for array in arrays]
    return lambda: torch.autograd.grad(getattr(mhc, name)(*leaves), leaves, grads)


def product(rows):
    a, b = (integers(127, size, 4096, dtype=torch.int8) for size in (rows, 4096))
    return lambda: [quant.int_mm(a, b.T)]


def search():
    queries, codes = (integers(256, size, 128, dtype=torch.uint8) for size in (256, 10**6))
    return lambda: bits.search(queries, codes, 10)


def assembly():
    """The first row is so long that many blocks sort it together."""
    size, count = 10**5, 4 * 10**6
    rows, cols = integers(size, 2, count)
    rows[::16] = 0
    values, x = normal(count), normal(size)
    return lambda: [sparse.from_triplets(rows, cols, values, (size, size)).T @ x]


def solve():
    index = torch.arange(10**6, device="cuda")
    diagonal, b = normal(10**6).abs() + 1, normal(10**6)
    matrix = sparse.from_triplets(index, index, diagonal, (10**6, 10**6))
    return lambda: [sparse.cg(matrix, b, preconditioner=None).x]


def norm():
    tensors = list(normal(100, 300_000))
    return lambda: [foreach.total_norm(tensors)]


FILLING = {
    "pre": lambda: layer("pre"),
    "post_pre": lambda: layer("post_pre"),
    "pre_backward": lambda: layer("pre", trains=True),
    "product": lambda: product(4096),
    "product_of_few_rows": lambda: product(16),
    "search": search,
    "assembly": assembly,
    "solve": solve,
    "norm": norm,
}
"""Makers of calls that are large enough to use every SM."""


@pytest.fixture
def filling(gpu):
    torch.manual_seed(0)
    yield lambda name: FILLING[name]()
    torch.cuda.empty_cache()


def assert_the_same_with(restriction, work):
    expected = [result.clone() for result in work()]
    for result in work():
        result.fill_(1)  # The next call gets this memory again, and must write all of it.
    del result
    with restriction:
        actual = work()
    for ours, theirs in zip(actual, expected, strict=True):
        assert torch.equal(ours.flatten().view(torch.uint8), theirs.flatten().view(torch.uint8))


either_restriction = pytest.mark.parametrize(
    "restricted", [holding_some_sms, functools.partial(only, 64)], ids=["held", "green"]
)


@either_restriction
@pytest.mark.parametrize("call", calls.EVERY, ids=lambda call: call.name)
def test_every_call_runs_on_part_of_the_gpu(gpu, call, restricted):
    tensors = [gpu.put(array) for array in call.arrays()]
    assert_the_same_with(restricted(), lambda: call(*[x.clone() for x in tensors]))


@pytest.mark.large
@either_restriction
@pytest.mark.parametrize("name", FILLING)
def test_a_call_that_fills_the_gpu_runs_on_part_of_it(filling, name, restricted):
    assert_the_same_with(restricted(), filling(name))


@pytest.mark.parametrize(
    ("tokens", "n", "width", "dtype"),
    [(1001, 4, 4096, torch.bfloat16), (777, 3, 4100, torch.float32)],
)
def test_post_pre_runs_where_blocks_that_share_a_token_do_not_fit(gpu, tokens, n, width, dtype):
    assert_the_same_with(only(8), layer("post_pre", tokens, n, width, dtype))


def best_milliseconds(work):
    """The least of many times, which leaves out the turns that other processes get on the GPU."""
    times = []
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(1_000_000)  # Meanwhile the host queues all of the work.
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times)


@pytest.mark.large
@pytest.mark.parametrize("name", ["pre", "post_pre", "pre_backward", "assembly", "norm"])
def test_a_few_held_sms_at_most_double_the_time(filling, name):
    work = filling(name)
    idle = best_milliseconds(work)
    with holding_some_sms():
        beside = best_milliseconds(work)
    assert beside < 2 * idle
