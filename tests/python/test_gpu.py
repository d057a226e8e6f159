"""Streams, graphs and memory."""

import concurrent.futures

import numpy as np
import pytest
import torch

import calls
import rabbet
from backends import assert_same_bits, gpu_path

every_call = pytest.mark.parametrize("call", calls.NEVER_WAITING, ids=lambda call: call.name)


def assert_all_same(backend, actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(backend.get(ours), backend.get(theirs))


@every_call
@pytest.mark.parametrize("layout", ["dense", "sliced"])
def test_a_graph_replays_on_new_data(gpu, call, layout):
    buffers = [gpu.lay_out(array, layout) for array in call.arrays()]
    call(*buffers)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(*buffers)
    for seed in (1, 2):
        for buffer, array in zip(buffers, call.arrays(seed), strict=True):
            buffer.copy_(gpu.put(array))
        graph.replay()
        assert_all_same(gpu, results, call(*map(gpu.put, call.arrays(seed))))


@pytest.mark.gpu
@pytest.mark.skipif(not gpu_path(), reason="no GPU")
@every_call
def test_a_cupy_graph_replays_on_new_data(call):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        buffers = [cupy.array(array) for array in call.arrays()]
        call(*buffers)
        stream.begin_capture()
        results = call(*buffers)
        graph = stream.end_capture()
        for buffer, array in zip(buffers, call.arrays(1), strict=True):
            buffer.set(array)
        graph.launch(stream)
        actual = [result.get() for result in results]
        for ours, theirs in zip(actual, call(*map(cupy.array, call.arrays(1))), strict=True):
            assert_same_bits(ours, theirs.get())


@every_call
def test_work_goes_to_the_current_stream_and_does_not_wait(gpu, call):
    tensors = [gpu.put(array) for array in call.arrays()]
    expected = call(*[x.clone() for x in tensors])
    late = [torch.zeros_like(x) for x in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        call(*[x.clone() for x in tensors])  # Allocating on a new stream may wait.
        torch.cuda._sleep(50_000_000)
        slept = torch.cuda.current_stream().record_event()
        for target, source in zip(late, tensors, strict=True):
            target.copy_(source)
        actual = call(*late)
        assert not slept.query()
        assert_all_same(gpu, actual, expected)


@pytest.mark.parametrize("torch_first", [True, False])
def test_arrays_of_two_frameworks_on_two_streams_stay_in_order(gpu, torch_first):
    cupy = pytest.importorskip("cupy")
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    with torch.cuda.stream(streams[0]), cupy.cuda.Stream.from_external(streams[1]):
        arrays = [torch.zeros(9, device="cuda"), cupy.zeros(9, "float32")]
        order = 1 if torch_first else -1
        (target, source), (runs, other) = arrays[::order], streams[::order]
        # The source is written late, and then the call is late and the source soon written again.
        for value, late in [(1, runs), (2, other), (3, runs)]:
            with torch.cuda.stream(late):
                torch.cuda._sleep(50_000_000)
            source[:] = value
            rabbet.foreach.add_([target], [source])
            source[:] = 100
            torch.cuda.synchronize()
        assert target.tolist() == [6] * 9


def test_a_new_thread_needs_no_set_up(gpu):
    a = gpu.put(np.ones((16, 16)), "int8")
    out = torch.empty((16, 16), dtype=torch.int32, device="cuda")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(rabbet.quant.int_mm, a, a.T, out=out).result()
    assert (out == 16).all()


def test_a_graph_follows_the_count_on_the_device(gpu):
    index, values, count = gpu.put([0, 1, 2]), gpu.put([1.0, 2.0, 3.0]), gpu.put([0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        matrix = rabbet.sparse.from_triplets(index, index, values, (3, 3), count=count)
        transposed = matrix.T
    for real in (1, 3, 2):
        count.fill_(real)
        graph.replay()
        assert (matrix.nnzb, transposed.nnzb) == (real, real)
        assert transposed.values.ravel().tolist() == [1, 2, 3][:real]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_solve_cannot_be_captured(gpu):
    index, b = gpu.put([0, 1]), gpu.put([1.0, 2.0])
    matrix = rabbet.sparse.from_triplets(index, index, b, (2, 2))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="captured"):
        rabbet.sparse.cg(matrix, b)


def test_a_matrix_used_in_a_graph_keeps_its_buffers(gpu):
    index, values = gpu.put([0, 0, 1, 1]), gpu.put([1.0, 2.0, 3.0, 4.0])
    plan = rabbet.sparse.plan(index, index, (2, 2))
    matrix, x = plan.assemble(values), gpu.put([1.0, 10.0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = plan.assemble(values, out=matrix) @ x
    assert (matrix.nnzb, plan.source_offsets.tolist()) == (2, [0, 2, 4])
    clutter = [torch.full((4,), 9, device="cuda") for _ in range(20)]
    values *= 2
    graph.replay()
    assert (y.tolist(), matrix.values.ravel().tolist()) == ([6, 140], [6, 14])
    assert all((tensor == 9).all() for tensor in clutter)


def test_a_replayed_step_counts_on_and_reads_lr_anew(gpu):
    def run(captured):
        param = torch.linspace(-1, 1, 10_000, device="cuda").requires_grad_()
        param.grad, lr = param.detach().cos(), torch.tensor(0.1, device="cuda")
        optimizer = rabbet.optim.AdamW([param], lr=lr)
        step = optimizer.step
        step()
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                rabbet.foreach.clip_grad_norm_(param, 1e9)
                step()
            step = graph.replay
        for _ in range(3):
            lr *= 0.5
            step()
        return param, optimizer.state[param]["step"]

    assert_all_same(gpu, run(captured=True), run(captured=False))


def test_fast_layouts_allocate_nothing(gpu):
    x, logits = torch.ones(3, 10**5, device="cuda"), torch.zeros(1000, 4, 4, device="cuda")
    plan = rabbet.sparse.plan(gpu.put([0, 0, 1]), gpu.put([0, 0, 1]), (2, 2))
    values, a = x[0, :3], torch.ones(64, 64, dtype=torch.int8, device="cuda")
    matrix, out = plan.assemble(values), rabbet.quant.int_mm(a, a.T)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    rabbet.mhc.sinkhorn(logits, out=logits)
    rabbet.foreach.addcmul_([x[0, 1:], x.T], [x[1, 1:], x.T], [x[2, 1:], x.T])
    rabbet.quant.int_mm(a, a.T, out=out)
    plan.assemble(values, out=matrix)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
