"""Sizes past the limits, a lack of memory, and long use."""

import contextlib
import ctypes
import gc
import itertools
import os
import pathlib
import resource
import signal
import sys
import traceback

import numpy as np
import pytest
import torch

import calls
import rabbet
from backends import assert_same_bits
from calls.invocations import invocations

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*did not converge")
HUGE = 2**40


def assert_passes_in_a_capped_child(check):
    """With ten seconds, and one more GiB of address space."""
    if (child := os.fork()) == 0:
        try:
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
            resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**30,) * 2)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            check()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def enlarged(array, old):
    """With HUGE for `old` along the first axis that has it, and no more memory."""
    if old not in array.shape:
        return array
    axis = array.shape.index(old)
    shape = (*array.shape[:axis], HUGE, *array.shape[axis + 1 :])
    return np.broadcast_to(array.take([0], axis), shape)


# A norm has no limit and needs no memory: it would read 2^40 elements.
@pytest.mark.parametrize(
    "call", [c for c in calls.EVERY if "norm" not in c.name], ids=lambda call: call.name
)
def test_huge_sizes_are_refused_at_once(call):
    # It reads the candidates' rows alone, and so answers however many there are.
    refusal = contextlib.suppress if call.name == "rescore" else lambda *kinds: pytest.raises(kinds)

    def check():
        for invocation in invocations(call):
            arrays = invocation.arrays()
            for old in {length for array in arrays.values() for length in array.shape}:
                with refusal(ValueError, MemoryError):
                    invocation.replacing(**{k: enlarged(v, old) for k, v in arrays.items()})()
            integers = [k for k, v in invocation.arguments.items() if type(v) is int]
            for name, value in itertools.product(integers, [HUGE, 2**63, 2**70]):
                # Some are factors, for which any number will do.
                with contextlib.suppress(ValueError, MemoryError):
                    invocation.replacing(**{name: value})()

    assert_passes_in_a_capped_child(check)


def test_a_lack_of_memory_is_a_memory_error_and_the_next_call_works(framework):
    def check():
        codes = framework.put(np.zeros((2**20, 16), np.uint8))
        with pytest.raises(MemoryError):
            rabbet.bits.hamming(codes, codes)
        # This one lacks the workspace, and not the result.
        index = framework.put([0])
        with pytest.raises(MemoryError):
            rabbet.bits.search(spread(codes[0], 1), spread(codes[0], 2**30), 1)
        assert framework.get(rabbet.bits.hamming(codes[index], codes[:2])).tolist() == [[0, 0]]

    def spread(code, rows):
        shape = (rows, 1024)
        if framework.framework == "torch":
            return code[:1].expand(shape)
        return sys.modules[framework.framework].broadcast_to(code[:1], shape)

    if framework.on_gpu:
        check()
    else:
        assert_passes_in_a_capped_child(check)


def test_pytorch_code_that_waits_for_its_own_error_still_catches_it(torch_device):
    codes = torch_device.put(np.zeros((1, 16), np.uint8)).expand(2**24, 16)
    with pytest.raises(torch.OutOfMemoryError):
        rabbet.bits.hamming(codes, codes)


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def memory_in_use():
    """Bytes from malloc, Python's small blocks, and bytes on the GPU."""
    gc.collect()
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    mapped, small = (read().counts[field] for field in (4, 7))
    gpu = torch.cuda.memory_allocated()
    if cupy := torch.cuda.is_initialized() and sys.modules.get("cupy"):
        gpu += cupy.get_default_memory_pool().used_bytes()
    return np.array([mapped + small, sys.getallocatedblocks(), gpu])


@pytest.mark.large
def test_memory_does_not_grow_over_100_000_calls(framework, threads):
    threads(1)
    good = [each for call in calls.EVERY for each in invocations(call, framework.put)]
    bad = [each.replacing(**dict.fromkeys(list(each.arrays())[-1:], "text")) for each in good]
    arrays = [array for each in good for array in each.arrays().values()]

    def run(rounds):
        for _ in range(rounds):
            for each in good:
                each()
            for each in bad:
                with contextlib.suppress(TypeError):
                    each()
        return memory_in_use(), list(map(sys.getrefcount, arrays))

    rounds = 100_000 // len(good + bad) + 1
    (before, references), (after, references_after) = run(100), run(rounds)
    assert references_after == references
    # One smallest allocation for each call of one function would be past these.
    assert (after - before <= [24 * rounds, rounds // 2, 0]).all()


def test_every_call_works_in_a_forked_child():
    expected = [call(*call.arrays()) for call in calls.EVERY]

    def check():
        for call, results in zip(calls.EVERY, expected, strict=True):
            for ours, parents in zip(call(*call.arrays()), results, strict=True):
                assert_same_bits(ours, parents)

    assert_passes_in_a_capped_child(check)
