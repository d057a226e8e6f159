"""Muon on sharded matrices, beside one process."""

import math
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import optim_runs
from rabbet.optim import Muon, _waves
from ranks import assert_same_on_every_rank, spread, whole
from ranks.steps import snapshot, train


def assert_alike(actual, expected, world):
    """Ranks multiply batches of other sizes, whose products may round otherwise."""
    most = 2e-3 if world.device == "cuda" else 1e-5
    torch.testing.assert_close(actual, expected, rtol=most, atol=most)


def placed(world):
    """Shapes and their places: uneven, empty on some ranks, and cut in every way."""
    line, grid = world.line, world.grid
    nested = _StridedShard(0, split_factor=grid.size(1)), Shard(0)
    return [
        *[((5, 12), (line, Shard(0)))] * 3,
        ((12, 5), (line, Shard(0))),
        ((1, 9), (line, Shard(0))),
        ((6, 7), (line, Shard(1))),
        ((5, 12), None),
        ((3, 8, 6), (line, Shard(0))),
        ((7, 9, 6), (line, Shard(1))),
        ((5, 9, 6), (grid, Shard(1), Shard(0))),
        *[((16, 10), (grid, *nested))] * 5,
        ((7, 11), (grid, Shard(0), Shard(1))),
        ((7, 11), (grid, Replicate(), Shard(0))),
        ((7,), (line, Shard(0))),
    ]


def make(world, *, sharded, dtype=torch.float32, **options):
    shapes, places = zip(*placed(world), strict=True)
    *matrices, bias = (
        nn.Parameter(spread(param.detach(), *place) if sharded and place else param)
        for param, place in zip(
            optim_runs.make_params(world.device, dtype, shapes), places, strict=True
        )
    )
    return Muon([{"params": matrices}, {"params": [bias], "use_muon": False}], lr=0.1, **options)


def check_muon_on_every_placement(world):
    extras = {"max_grad_norm": 1, "ema_decay": 0.5}
    expected = snapshot(train(make(world, sharded=False, **extras), 3))
    for scratch_bytes in (_waves._SCRATCH_BYTES, 0):
        with mock.patch.object(_waves, "_SCRATCH_BYTES", scratch_bytes):
            actual = snapshot(train(make(world, sharded=True, **extras), 3))
        assert_alike(actual, expected, world)
        for own in actual:
            assert_same_on_every_rank(own["param"])


def check_muons_shards_round_as_the_whole_does(world):
    options = {"dtype": torch.bfloat16, "precision": "stochastic", "ns_steps": 0}
    actual, expected = (
        snapshot(train(make(world, sharded=x, **options), 2)) for x in (True, False)
    )
    for (_, place), own, twin in zip(placed(world), actual, expected, strict=True):
        if place is not None and place[1:] == (Shard(0),):
            optim_runs.assert_identical(own, twin)


def check_muon_shares_the_work_evenly(world):
    """No two of these matrices have one shape, and still each rank gets two."""
    shapes = [(16, 32 + extra) for extra in range(2 * world.size)]
    params = [nn.Parameter(spread(torch.ones(shape), world.line, Shard(0))) for shape in shapes]
    with mock.patch.object(_waves, "orthogonalize", wraps=_waves.orthogonalize) as seen:
        train(Muon(params), 1)
    mine = [place[1:] for call in seen.call_args_list for place in call.args[1]]
    assert len(mine) == 2
    total = torch.tensor(sum(map(math.prod, mine)), device=world.device)
    dist.all_reduce(total)
    assert total == sum(map(math.prod, shapes))


def model_and_muon(world, *, sharded, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 12)).to(world.device)
    if sharded:
        fully_shard(model, mesh=world.line, **options)
    weights, biases = ([getattr(model[i], name) for i in (0, 2)] for name in ("weight", "bias"))
    groups = [{"params": weights}, {"params": biases, "use_muon": False, "eps": 1e-3}]
    return model, Muon(groups, lr=0.02, max_grad_norm=0.1, ema_decay=0.5)


def fit(model, optimizer, steps, device, part=0, parts=1):
    for step in steps:
        inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(inputs[part::parts].to(device)).square().mean().backward()
        optimizer.step()
    return [whole(param) for param in model.parameters()]


def check_muon_under_fsdp2_resumes_from_a_checkpoint(world):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    mine = world.device, world.rank, world.size
    original, resumed = (model_and_muon(world, sharded=True) for _ in range(2))
    fit(*original, range(2), *mine)
    folder = world.folder / f"muon-{world.size}"
    dcp.save(state_of(*original), checkpoint_id=folder)
    state = state_of(*resumed)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    unbroken = fit(*original, range(2, 4), *mine)
    assert_alike(
        unbroken, fit(*model_and_muon(world, sharded=False), range(4), world.device), world
    )
    fit(*resumed, range(2, 4), *mine)
    optim_runs.assert_identical(snapshot(resumed[1]), snapshot(original[1]))


def check_muon_with_shards_offloaded_to_the_cpu(world):
    if world.device == "cpu" or world.size == 1:
        return
    model, optimizer = model_and_muon(world, sharded=True, offload_policy=CPUOffloadPolicy())
    actual = fit(model, optimizer, range(2), world.device, world.rank, world.size)
    expected = fit(*model_and_muon(world, sharded=False), range(2), world.device)
    assert_alike([each.to(world.device) for each in actual], expected, world)


def check_muon_under_zero(world):
    model, plain = model_and_muon(world, sharded=False)
    groups = [{"params": plain.param_groups[0]["params"]}, plain.param_groups[1]]
    zero = ZeroRedundancyOptimizer(groups, Muon, lr=0.02, max_grad_norm=0.1)
    expected = fit(*model_and_muon(world, sharded=False), range(3), world.device)
    assert_alike(fit(model, zero, range(3), world.device), expected, world)
