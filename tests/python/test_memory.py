"""Nothing is read where there is no memory, or freed or moved while a stream may need it."""

import os
import time
import weakref

import numpy as np
import pytest
import torch

import calls
import rabbet
from backends import gpu_path
from rabbet import _C, bits, foreach, sparse

BUSY = 200_000_000  # Cycles of the GPU's clock: about a tenth of a second.


@pytest.fixture(params=[2, 1, 0], ids=["fields", "functions", "Python"])
def _each_way(request):
    _C.use_torch_internals(request.param)
    yield
    _C.use_torch_internals(2)


@pytest.mark.usefixtures("_each_way")
@pytest.mark.parametrize("call", calls.EVERY, ids=lambda call: call.name)
def test_a_view_past_the_end_of_its_storage_is_refused(torch_device, call):
    # The other calls hand their arrays to PyTorch first, which would crash on them.
    places = [1] if "search" in call.name else [2] if call.name == "cg" else range(len(call.inputs))
    for place in places if call.name != "mul_" else [0, 1]:
        for kept in (0, -1):
            tensors = [torch_device.put(array).clone() for array in call.arrays()]
            storage = tensors[place].untyped_storage()
            storage.resize_(kept % storage.nbytes())
            with pytest.raises(ValueError, match=r"^rabbet\..* bytes of a storage that has"):
                call(*tensors)


@pytest.mark.usefixtures("_each_way")
def test_a_freed_parameter_is_not_stepped_and_an_empty_view_is_fine():
    param = torch.nn.Parameter(torch.ones(8))
    param.grad, empty, later = torch.ones(8), param.detach()[4:4], param.detach()[4:]
    param.untyped_storage().resize_(0)
    for use in (rabbet.optim.SGD([param]).step, lambda: foreach.zero_([later])):
        with pytest.raises(ValueError, match="as after FSDP has freed it"):
            use()
    assert foreach.norm([empty]).tolist() == [0]


def clutter(backend):
    """Takes and overwrites whatever small blocks have been freed on the current stream."""
    return [backend.put(np.zeros(size, np.float32)) for size in (64, 4096) for _ in range(20)]


def repeated_diagonal(backend):
    index = backend.put(np.arange(4096, dtype=np.int32) % 64)
    return sparse.from_triplets(index, index, backend.put(np.ones(4096, np.float32)), (64, 64))


def test_a_matrix_stays_where_it_is_under_another_stream(gpu):
    matrix, x, side = repeated_diagonal(gpu), torch.ones(64, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY)
        y = matrix @ x
    assert matrix.nnzb == 64
    clutter(gpu)
    side.synchronize()
    assert y.tolist() == [64] * 64


def test_a_count_is_not_read_before_another_stream_has_written_it(gpu):
    index, values = gpu.put(np.arange(4096) % 64), torch.ones(4096, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        sparse.from_triplets(index[:9], index[:9], values[:9], (64, 64))
        torch.cuda.synchronize()
        torch.cuda._sleep(BUSY)
        matrix = sparse.from_triplets(index, index, values, (64, 64))
    assert matrix.nnzb == 64
    assert side.query()


def test_a_matrix_on_one_stream_still_gives_up_its_spare_room(torch_device):
    values = repeated_diagonal(torch_device).values
    assert values.untyped_storage().nbytes() == values.nbytes


class Producer:
    """An array of a framework that knows nothing of the stream that rabbet will use."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_another_producers_array_is_held_until_the_stream_has_passed_it(gpu):
    cupy = pytest.importorskip("cupy")
    side = torch.cuda.Stream()
    with cupy.cuda.Stream.from_external(side):
        bits.pack(Producer(torch.ones(64, device="cuda")))
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY)
        x = torch.ones(64, device="cuda")
        packed, held = bits.pack(Producer(x)), weakref.ref(x.untyped_storage())
        del x
        assert held() is not None
        clutter(gpu)
        assert packed.tolist() == [255] * 8
    deadline = time.monotonic() + 5
    while held() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert held() is None


@pytest.mark.gpu
@pytest.mark.skipif(not gpu_path(), reason="no GPU")
def test_temporary_jax_arrays_last(monkeypatch, rng):
    monkeypatch.setitem(os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    codes = rng.integers(0, 256, (2_000_000, 32), np.uint8)
    on_gpu, base = jax.numpy.asarray(codes), jax.numpy.asarray(codes[:256])
    found = [bits.search(base ^ i, on_gpu, 5)[1] for i in range(20)]
    tensor = torch.from_numpy(codes).cuda()
    for i, ids in enumerate(found):
        assert ids.tolist() == bits.search(tensor[:256] ^ i, tensor, 5)[1].tolist()


@pytest.mark.parametrize("transform", ["jit", "vmap"])
def test_an_array_that_jax_traces_is_refused(transform):
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match=r"^rabbet.bits.pack: x is traced.*not supported"):
        jax.eval_shape(getattr(jax, transform)(bits.pack), jax.ShapeDtypeStruct((2, 8), "float32"))
