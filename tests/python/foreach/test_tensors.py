"""Tensors are read alike through PyTorch's C++ functions, and through Python without them."""

import pytest
import torch

from rabbet import _C, foreach


@pytest.fixture(params=[True, False], ids=["direct", "through Python"], autouse=True)
def _way(request):
    if _C.use_torch_internals(request.param) != request.param:
        assert torch.__version__ >= "2.17", "a version that has had the functions now lacks one"
        pytest.skip("this PyTorch has renamed a function, so long lists take the slower way")
    yield
    _C.use_torch_internals(True)


def test_what_cannot_be_written_is_refused():
    with pytest.raises(TypeError, match=r"tensors\[1\] is a tensor of layout torch.sparse_coo"):
        foreach.zero_([torch.ones(1), torch.ones(1).to_sparse()])
    weight = torch.ones(2, requires_grad=True)
    for tracked in (weight, weight[1:], weight * 2):
        with pytest.raises(RuntimeError, match="requires grad"):
            foreach.zero_([tracked])


def test_a_lazy_clone_is_separated_before_it_is_written():
    original = torch.ones(2)
    foreach.zero_([torch._lazy_clone(original)])
    assert original.tolist() == [1, 1]


def test_lazy_tensors_are_seen(torch_device):
    real, z = torch_device.put([1.0]), torch_device.put([1 + 2j])
    negated, conjugated = torch._neg_view(real), z.conj()
    foreach.add_([negated, conjugated], [3, 3j])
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
