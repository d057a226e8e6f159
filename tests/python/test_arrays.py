"""Arrays as users really have them give what clean ones do."""

import numpy as np
import pytest
import torch

import calls
import rabbet
from backends import LAYOUTS, assert_same_bits, dtype_name

every_call = pytest.mark.parametrize("call", calls.EVERY, ids=lambda call: call.name)


def assert_as_clean(call, actual):
    for result, expected in zip(actual, call(*call.arrays()), strict=True):
        # Sums of float64 may be formed in another order.
        np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-14)


@every_call
def test_every_layout(framework, call):
    expected = [framework.get(x) for x in call(*map(framework.put, call.arrays()))]
    for layout in LAYOUTS:
        views = [framework.lay_out(x, layout) for x in call.arrays()]
        for actual, clean in zip(call(*views), expected, strict=True):
            assert_same_bits(framework.get(actual), clean)
        for view, original in list(zip(views, call.arrays(), strict=True))[2 * call.mutates :]:
            assert_same_bits(framework.get(view), original)


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def misaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def in_a_record(array):
    records = np.zeros(array.shape, [("pad", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


@every_call
@pytest.mark.parametrize("disguise", [swapped, misaligned, in_a_record])
def test_numpy_arrays_that_dlpack_cannot_describe(call, disguise):
    assert_as_clean(call, call(*map(disguise, call.arrays())))


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("call", [c for c in calls.EVERY if not c.mutates], ids=lambda c: c.name)
def test_read_only_memory_maps_and_broadcasts(call, tmp_path):
    maps = []
    for index, array in enumerate(call.arrays()):
        np.save(tmp_path / f"{index}.npy", array)
        maps.append(np.load(tmp_path / f"{index}.npy", mmap_mode="r"))
    assert_as_clean(call, call(*maps))

    repeated = [np.broadcast_to(array[:1], array.shape) for array in call.arrays()]
    for actual, expected in zip(call(*repeated), call(*map(np.copy, repeated)), strict=True):
        assert_same_bits(actual, expected)


@every_call
def test_lazily_negated_tensors(call):
    tensors = [torch.from_numpy(x) for x in call.arrays()]
    lazy = [torch._neg_view(-x) if x.is_floating_point() else x for x in tensors]
    assert_as_clean(call, [x.resolve_neg() for x in call(*lazy)])


def test_lazily_conjugated_tensors():
    x, y = torch.tensor([1 + 2j]).conj(), torch.tensor([3 + 5j]).conj()
    rabbet.foreach.add_([x, x], [y, y], alpha=1j)
    assert x.item() == 1 - 2j + 2j * (3 - 5j)


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_other_producers_get_numpy_or_cupy(framework, wrap):
    if framework.on_gpu:
        pytest.importorskip("cupy")
    packed = rabbet.bits.pack(wrap(framework.lay_out([[1.0, -1.0, 1.0]], "sliced")))
    assert type(packed).__module__ == ("cupy" if framework.on_gpu else "numpy")
    assert packed.tolist() == [[160]]


def test_only_a_producer_that_says_so_is_written():
    array = torch.ones(2)  # NumPy's DLPack is older than 1.0 before NumPy 2.1.
    rabbet.foreach.mul_([Producer(array)], 3)
    with pytest.raises(ValueError, match="read-only"):
        rabbet.foreach.zero_([OldProducer(array)])
    assert array.tolist() == [3, 3]


def test_the_first_array_decides_the_kind():
    a, b = np.ones((1, 2), np.int8), torch.ones((2, 1), dtype=torch.int8)
    assert isinstance(rabbet.quant.int_mm(a, b), np.ndarray)
    assert isinstance(rabbet.quant.int_mm(b, a), torch.Tensor)


@pytest.mark.parametrize(
    "spelling", ["float16", "half", "torch.float16", "<f2", np.float16, np.dtype("f2"), torch.half]
)
def test_any_spelling_of_a_dtype(framework, spelling):
    assert dtype_name(rabbet.bits.unpack(framework.put([1], "uint8"), 8, spelling)) == "float16"


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        ([1.0], TypeError, "x is of type list; expected a NumPy, PyTorch or CuPy array"),
        (None, TypeError, "x is of type NoneType"),
        (np.array(["a"]), TypeError, "x has dtype <U1"),
        (np.array([object()]), TypeError, "x has dtype object"),
        (np.array([1], "datetime64[s]"), TypeError, "x has dtype datetime64"),
        (torch.ones(2).to(torch.float8_e5m2), TypeError, "x has dtype torch.float8_e5m2"),
        (torch.ones(2).to_sparse(), TypeError, "x is a tensor of layout torch.sparse_coo"),
        (np.ones((1,) * 17), ValueError, "x has 17 axes; expected at most 16"),
    ],
    ids=range(8),
)
def test_what_is_not_a_usable_array(array, error, message):
    with pytest.raises(error, match=f"^rabbet.bits.pack: {message}"):
        rabbet.bits.pack(array)


def test_arguments_on_two_devices(gpu):
    a = gpu.put(np.ones((2, 2)), "int8")
    with pytest.raises(ValueError, match="b is on cpu, but a is on cuda:0"):
        rabbet.quant.int_mm(a, a.cpu())
