"""Tensors are read alike from their fields, through PyTorch's C++ functions, and through Python."""

import pytest
import torch

from rabbet import _C, foreach, optim


@pytest.fixture(params=[2, 1, 0], ids=["fields", "functions", "Python"], autouse=True)
def _way(request):
    if _C.use_torch_internals(request.param) != request.param:
        assert torch.__version__ >= "2.17", "a version that has allowed this way no longer does"
        pytest.skip("this PyTorch differs inside, so long lists take a slower way")
    yield
    _C.use_torch_internals(2)


def test_what_cannot_be_written_is_refused():
    with pytest.raises(TypeError, match=r"tensors\[1\] is a tensor of layout torch.sparse_coo"):
        foreach.zero_([torch.ones(1), torch.ones(1).to_sparse()])
    weight = torch.ones(2, requires_grad=True)
    for tracked in (weight, weight[1:], weight * 2):
        with pytest.raises(RuntimeError, match="requires grad"):
            foreach.zero_([tracked])


def test_a_lazy_clone_is_separated_before_it_is_written():
    original = torch.ones(2)
    foreach.zero_([torch.ones(2), torch._lazy_clone(original)])
    assert original.tolist() == [1, 1]


def test_lazy_tensors_are_seen(torch_device):
    real, z = torch_device.put([1.0]), torch_device.put([1 + 2j])
    negated, conjugated = torch._neg_view(real), z.conj()
    foreach.add_([real.clone(), z.clone(), negated, conjugated], [0, 0, 3, 3j])
    assert (real.item(), z.item()) == (-2, 1 - 1j)


def test_exactly_the_written_tensors_are_bumped(torch_device):
    tensors, others = ([torch_device.put([1.0]) for _ in range(50)] for _ in range(2))
    base = torch_device.put([1.0, 1.0])
    with torch.inference_mode():
        without_counter = tensors[0].clone()
        foreach.add_([*tensors, base[1:], without_counter], [*others, *others[:2]])
    with pytest.raises(ValueError, match="shape"):
        foreach.add_(tensors, [*others[1:], base])
    assert {x._version for x in (*tensors, base)} == {1}
    assert {x._version for x in others} == {0}


def test_tensors_of_many_kinds_and_ranks(torch_device, threads):
    threads(3)
    memory = torch.zeros(5000, 80, dtype=torch.uint8, device=torch_device.device)
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    tensors = [
        row.view(dtypes[i % 4])[i % 3 :][:2].view(*[1] * (i % 7), 2) for i, row in enumerate(memory)
    ]
    foreach.add_(tensors, 1)
    assert all(tensor.eq(1).all() for tensor in tensors)
    assert sum(memory[i::4].view(dtype).count_nonzero() for i, dtype in enumerate(dtypes)) == 10_000


def replace_the_state(param, state):
    state["momentum_buffer"] = torch.full_like(param, 8)


def negate_the_gradient(param, _state):
    param.grad = torch._neg_view(param.grad)


CHANGES = {
    "a new gradient": lambda param, _: setattr(param, "grad", torch.full_like(param, 3)),
    "no gradient": lambda param, _: setattr(param, "grad", None),
    "a gradient from backward": lambda p, _: (setattr(p, "grad", None), (5 * p).sum().backward()),
    "a gradient's new memory": lambda param, _: param.grad.set_(torch.full_like(param, 3)),
    "a gradient's new offset": lambda p, _: p.grad.set_(torch.arange(9.0).to(p.device)[5:]),
    "a gradient's new strides": lambda param, _: param.grad.as_strided_((4,), (0,)),
    "a negated gradient": negate_the_gradient,
    "a parameter's new memory": lambda param, _: setattr(param, "data", torch.full_like(param, 7)),
    "a moved storage": lambda param, _: param.untyped_storage().resize_(2**16),
    "new state": replace_the_state,
}
FAULTS = {
    "a resized gradient": lambda param, _: param.grad.resize_(3),
    "a gradient's new dtype": lambda param, _: setattr(param.grad, "data", param.grad.double()),
    "a freed gradient": lambda param, _: param.grad.untyped_storage().resize_(0),
    "a resized parameter": lambda param, _: setattr(param, "data", param.new_ones(2, 2)),
    "resized state": lambda _, state: state["momentum_buffer"].resize_(5),
    "shortened state": lambda _, state: state["momentum_buffer"].untyped_storage().resize_(15),
}


def changed_between_steps(backend, kind, change):
    params = [backend.put([1, 2, 3, 4], "float32").clone().requires_grad_() for _ in range(40)]
    for param in params:
        param.grad = param.detach() * 2
    optimizer = kind(params, lr=0.5, momentum=0.5)
    optimizer.step()
    optimizer.step()
    change(params[21], optimizer.state[params[21]])
    return params, optimizer


@pytest.mark.parametrize("change", CHANGES)
def test_a_step_sees_what_has_changed_since_the_last(torch_device, change):
    (ours, optimizer), (theirs, peer) = (
        changed_between_steps(torch_device, kind, CHANGES[change])
        for kind in (optim.SGD, torch.optim.SGD)
    )
    optimizer.step()
    peer.step()
    assert torch.equal(torch.stack(ours), torch.stack(theirs))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_step_refuses_what_no_longer_fits(torch_device, fault):
    params, optimizer = changed_between_steps(torch_device, optim.SGD, FAULTS[fault])
    before = params[0].tolist()
    with pytest.raises((TypeError, ValueError), match=r"^rabbet.optim.SGD: \w+\[21\]"):
        optimizer.step()
    assert params[0].tolist() == before


def test_a_step_on_a_list_that_threads_read(torch_device, threads):
    threads(3)
    ours, theirs = (torch.zeros(4500, 6, device=torch_device.device) for _ in range(2))
    shapes = [(6,), (2, 3), (1, 3, 2)]
    for memory, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        params = [row.view(shapes[i % 3]) for i, row in enumerate(memory)]
        optimizer = kind(params, lr=0.5, momentum=0.5)
        for step in range(3):
            for i, param in enumerate(params):
                param.grad = torch.full_like(param, i) if (i + step) % 7 else None
            optimizer.step()
        if kind is optim.SGD:
            params[4400].grad.resize_(6, 1)
            with pytest.raises(ValueError, match=r"grads\[4400\] has shape \(6, 1\)"):
                optimizer.step()
    assert torch.equal(ours, theirs)
