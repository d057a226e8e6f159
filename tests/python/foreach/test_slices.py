"""Tensors with gaps between their rows, which the engine steps over."""

import numpy as np
import pytest
import torch

import rabbet
from backends import assert_same_bits, round_to
from rabbet import foreach

# A matrix's shape, and the slice of it. Rows are shorter and longer than a pack and than a chunk.
CUTS = [
    ((300, 128), np.s_[:, :64]),
    ((300, 128), np.s_[:, 8:56]),
    ((300, 128), np.s_[:, 1:65]),
    ((300, 131), np.s_[:, :64]),
    ((2000, 16), np.s_[:, 3:12]),
    ((9000, 3), np.s_[:, 1]),
    ((40, 1032), np.s_[::3, :1000]),
    ((3, 32_776), np.s_[:, :32_768]),
    ((3, 40_016), np.s_[:, 8:40_008]),
    ((3, 40_016), np.s_[:, 1:32_770]),
    ((5, 6, 40), np.s_[:, :, :24]),
    ((5, 6, 40), np.s_[:, 2:5]),
    ((5, 6, 40), np.s_[:, 2:5, :24]),
]


def matrices(backend, rng, dtype, cuts=CUTS):
    values = [round_to(rng.integers(-9, 9, shape), dtype) for shape, _ in cuts]
    wholes = [backend.put(each, dtype) for each in values]
    return values, wholes, [whole[cut] for whole, (_, cut) in zip(wholes, cuts, strict=True)]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_slices_are_updated_and_their_gaps_are_not(backend, rng, dtype):
    values, wholes, tensors = matrices(backend, rng, dtype)
    others, _, partners = matrices(backend, rng, dtype)
    dense = [backend.put(np.ascontiguousarray(backend.get(each))) for each in partners]
    foreach.add_(tensors, partners, alpha=2)
    foreach.mul_(tensors, dense)
    foreach.sub_(dense, tensors)
    if dtype != "complex64":
        foreach.abs_(tensors)
        foreach.minimum_(tensors, partners)
    for (_, cut), x, y, whole, difference in zip(CUTS, values, others, wholes, dense, strict=True):
        product = (x[cut] + 2 * y[cut]) * y[cut]
        x[cut] = product if dtype == "complex64" else np.minimum(abs(product), y[cut])
        np.testing.assert_array_equal(backend.get(whole), x)
        np.testing.assert_array_equal(backend.get(difference), y[cut] - product)


def test_more_slices_than_a_launch_holds(framework, rng):
    cuts = [((5, 64 + i % 2), np.s_[:, : 8 + i % 40]) for i in range(120)]
    values, wholes, tensors = matrices(framework, rng, "float32", cuts)
    foreach.add_(tensors, [*range(120)])
    for i, ((_, cut), expected, whole) in enumerate(zip(cuts, values, wholes, strict=True)):
        expected[cut] += i
        assert_same_bits(framework.get(whole), expected)


def test_a_partner_may_repeat_one_row(torch_backend):
    x, row = torch_backend.put(np.zeros((700, 24))), torch_backend.put(np.arange(24.0))
    foreach.add_([x], [row.expand(700, 24)])
    assert (x == row).all()


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_norms_have_the_bits_of_dense_tensors(backend, rng, dtype):
    tensors = [backend.put(rng.normal(size=shape), dtype)[cut] for shape, cut in CUTS]
    dense = [backend.put(np.ascontiguousarray(backend.get(each))) for each in tensors]
    assert_same_bits(backend.get(foreach.norm(tensors)), backend.get(foreach.norm(dense)))


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("float32", "native"), ("bfloat16", "stochastic"), ("float16", "master")],
)
def test_an_optimizer_steps_slices_as_it_does_dense_tensors(torch_backend, rng, dtype, precision):
    sliced, grads = (matrices(torch_backend, rng, dtype)[2] for _ in range(2))
    dense = [each.contiguous() for each in sliced]
    for params, lay_out in ((sliced, torch.detach), (dense, torch.Tensor.contiguous)):
        for param, grad in zip(params, grads, strict=True):
            param.grad = lay_out(grad)
        optimizer = rabbet.optim.AdamW(params, 0.1, precision=precision, max_grad_norm=99, seed=1)
        optimizer.step()
        optimizer.step()
    torch.testing.assert_close(sliced, dense, rtol=0, atol=0)
