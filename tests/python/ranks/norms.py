"""The global norm, in clip_grad_norm_ and inside a step."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard

import rabbet
from rabbet.foreach import clip_grad_norm_
from ranks import assert_same_on_every_rank, spread, whole


def with_grads(*grads):
    params = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


def norm_in_step(params):
    optimizer = rabbet.optim.SGD(params, lr=1, max_grad_norm=1)
    optimizer.step()
    return optimizer.grad_norm


def every_placement(world):
    """Pairs of whole values and the same spread out. Some shards are uneven, and some empty."""
    generator = torch.Generator().manual_seed(0)
    grid = world.grid
    for shape, mesh, *placements in [
        ((7, 3), grid, Shard(0), Shard(1)),
        ((5,), None),
        ((1, 9), grid, Shard(0), Shard(0)),
        ((6, 5), grid, Replicate(), Shard(1)),
        ((4,), grid, Replicate(), Replicate()),
        ((0, 2), grid, Shard(0), Replicate()),
        ((3, 2), grid["data"], Shard(0)),
        ((9000,), grid["tensor"], Shard(0)),
    ]:
        values = torch.randn(shape, generator=generator).to(world.device)
        yield values, values.clone() if mesh is None else spread(values, mesh, *placements)


def check_two_meshes(world):
    for measure in (lambda params: clip_grad_norm_(params, 1), norm_in_step):
        sharded = spread([3.0, 4.0], world.line, Shard(0))
        norm = measure(with_grads(sharded, spread([12.0], world.other_line, Replicate())))
        assert (type(norm), norm.shape, norm.dtype) == (torch.Tensor, (), torch.float32)
        assert norm.item() == 13


def check_each_element_counts_once(world):
    for order in (1, 2, math.inf):
        values, grads = zip(*every_placement(world), strict=True)
        expected = torch.cat([x.ravel() for x in values]).double().norm(order).float()
        norm = clip_grad_norm_(with_grads(*grads), 0.5, order)
        assert_same_on_every_rank(norm)
        torch.testing.assert_close(norm, expected)
        torch.testing.assert_close(list(map(whole, grads)), [x * 0.5 / expected for x in values])


def check_one_all_reduce_for_each_mesh_dimension(world):
    for measure in (lambda params: clip_grad_norm_(params, 1), norm_in_step):
        params = with_grads(*(grad for _, grad in every_placement(world)))
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
            mock.patch.object(DTensor, "redistribute", side_effect=AssertionError),
        ):
            measure(params)
        assert 1 <= all_reduce.call_count <= world.grid.ndim


def check_a_partial_gradient_is_reduced_first(world):
    total = torch.tensor([3.0, 4.0], device=world.device)
    # The terms are large, and cancel.
    term = total / world.size + 8 * (2 * world.rank - (world.size - 1))
    for placement in (Replicate(), Shard(0)):
        param = torch.nn.Parameter(spread([0.0, 0.0], world.line, placement))
        param.grad = DTensor.from_local(term.clone(), world.line, [Partial()])
        assert norm_in_step([param]).item() == 5
        torch.testing.assert_close(whole(param), -total / 5)
        assert torch.equal(param.grad.to_local(), term)
        assert clip_grad_norm_(param, 1).item() == 5
        torch.testing.assert_close(whole(param.grad), total / 5)


def check_wide_and_narrow_dtypes(world):
    for value, dtype in [(40_000, torch.float16), (1e20, torch.float32), (1e100, torch.float64)]:
        grad = spread(torch.full((4,), value, dtype=dtype), world.line, Shard(0))
        norm = clip_grad_norm_(with_grads(grad), 1)
        assert norm.dtype == torch.promote_types(dtype, torch.float32)
        assert norm.item() == pytest.approx(2 * value)
        assert whole(grad).tolist() == pytest.approx([0.5] * 4)


def check_a_nan_on_one_rank_reaches_all(world):
    for place in (0, -1):
        values = torch.ones(world.size)
        values[place] = -math.nan
        params = with_grads(spread(values, world.line, Shard(0)))
        for order in (1, 2, math.inf):
            with pytest.raises(RuntimeError, match=r"non-finite \(nan\)"):
                clip_grad_norm_(params, 1, order, error_if_nonfinite=True)
        assert norm_in_step(params).isnan()
        assert not whole(params[0]).any()


def check_a_rank_outside_the_mesh(world):
    mesh = DeviceMesh(world.device, [0])
    param = torch.nn.Parameter(spread([0.0, 0.0], mesh, Shard(0)))
    # Outside the mesh, detaching moves the empty shard to the CPU, as Parameter has done.
    param.grad = spread([3.0, 4.0], mesh, Shard(0)).detach()
    rabbet.optim.SGD([param], lr=1).step()
    assert param.to_local().tolist() == ([-3, -4] if world.rank == 0 else [])
    if world.rank == 0:
        assert clip_grad_norm_(param, 1).item() == 5
    else:
        with pytest.raises(ValueError, match="expected a mesh that includes this rank"):
            clip_grad_norm_(param, 1)
