"""torch.ops.rabbet, tracing and autograd."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import calls
import rabbet

plain_calls = pytest.mark.parametrize("call", calls.PLAIN, ids=lambda call: call.name)


def tensors_for(backend, call):
    return [backend.put(array) for array in call.arrays()]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


class RecordOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "rabbet":
            self.seen.append((operator, args, kwargs))
        return operator(*args, **(kwargs or {}))


@plain_calls
def test_opcheck(torch_device, call):
    tensors = [x.abs() for x in tensors_for(torch_device, call)]
    with RecordOperators() as recorder:
        call(*tensors)
    ((operator, args, kwargs),) = recorder.seen
    assert set(torch.library.opcheck(operator, args, kwargs).values()) == {"SUCCESS"}


@plain_calls
def test_compiles_as_one_graph(torch_device, call):
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: call.function(*x), fullgraph=True, backend="aot_eager")
    actual = compiled(*tensors_for(torch_device, call))
    assert_identical(actual, call.function(*tensors_for(torch_device, call)))


def test_inductor_with_dynamic_shapes(torch_device):
    def layer(x, weight, state):
        q, scale, _ = rabbet.quant.quantize(x * 2)
        y = rabbet.quant.scaled_mm(q, weight.T, scale, 0.5, x.dtype)
        rabbet.foreach.add_([state], [2.0])
        return rabbet.mhc.sinkhorn(y.reshape(-1, 4, 4) / 64) + 1, rabbet.bits.pack(y)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    weight = torch.randint(-9, 9, (16, 32), dtype=torch.int8, device=torch_device.device)
    state = torch.zeros(3, device=torch_device.device)
    for rows in (3, 8):
        x = torch.randn(rows, 32, device=torch_device.device)
        assert_identical(compiled(x, weight, state), layer(x, weight, state))
    assert state.tolist() == [8, 8, 8]


@pytest.mark.filterwarnings("ignore:.*Dynamo")
def test_sparse_calls_give_the_same_under_compile(torch_device):
    tensors = tensors_for(torch_device, calls.SPARSE)
    compiled = torch.compile(calls.SPARSE.function, backend="aot_eager")
    assert_identical(compiled(*tensors), calls.SPARSE.function(*tensors))


@plain_calls
def test_tensors_without_memory_give_shapes(call):
    tensors = [torch.from_numpy(array) for array in call.arrays()]
    expected = [(x.shape, x.dtype) for x in call(*tensors)]
    assert [(x.shape, x.dtype) for x in call(*[x.to("meta") for x in tensors])] == expected
    with FakeTensorMode() as mode:
        assert [(x.shape, x.dtype) for x in call(*map(mode.from_tensor, tensors))] == expected


def test_a_fake_tensor_is_never_read():
    fake = FakeTensorMode().from_tensor(torch.ones(2))
    with pytest.raises(TypeError, match=r"other\[0\] is a .*FakeTensor, which has no memory"):
        rabbet.foreach.add_([np.ones(2, np.float32)], [fake])


def test_parameters_and_plain_subclasses_are_tensors():
    class Tagged(torch.Tensor):
        pass

    for x in (torch.nn.Parameter(torch.ones(8)), torch.ones(8).as_subclass(Tagged)):
        assert rabbet.bits.pack(x).tolist() == [255]


@pytest.mark.filterwarnings("ignore:rabbet.*has no gradient")
@pytest.mark.parametrize(
    "call",
    [c for c in calls.PLAIN if not (c.mutates or c.differentiable)],
    ids=lambda call: call.name,
)
def test_an_operator_without_a_gradient_detaches(call):
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in call.arrays()]
    assert not any(result.requires_grad for result in call(*tensors))
    with RecordOperators():
        assert not any(result.requires_grad for result in call(*tensors))


def sparse_matrix(values):
    return rabbet.sparse.from_triplets(torch.tensor([0, 0]), torch.tensor([0, 0]), values, (1, 1))


def test_writing_bumps_the_version():
    weight, saved = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    for write in (
        lambda: rabbet.foreach.zero_([saved]),
        lambda: rabbet.mhc.sinkhorn(saved, out=saved),
    ):
        loss = (weight * saved).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_mode_and_no_grad():
    weight = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        rabbet.foreach.mul_([weight], 2)
    with torch.inference_mode():
        x = torch.ones(2)
        rabbet.foreach.add_([x], [weight])
        assert sparse_matrix(x).values.item() == 6
