"""The optimizers on DTensors, beside the same optimizers on the whole tensors."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import optim_runs
import rabbet
from optim_runs import FULL, assert_identical
from ranks import spread, whole

SHAPES = [(7, 3), (1, 5), (4,), (3,), (16, 600)]
RUNS = [
    ("Adam", torch.float32, "native"),
    ("AdamW", torch.bfloat16, "master"),
    ("AdamW", torch.float16, "stochastic"),
    ("SGD", torch.bfloat16, "stochastic"),
    ("Adagrad", torch.float32, "native"),
    ("Adagrad", torch.bfloat16, "master"),
]


def make(world, name, dtype, precision, *, sharded, **extras):
    params = optim_runs.make_params(world.device, dtype, SHAPES)
    if sharded:
        nested = _StridedShard(0, split_factor=world.grid.size(1)), Shard(0)
        places = [
            (world.line, Shard(0)),
            (world.line, Shard(0)),
            (world.grid, Replicate(), Replicate()),
            None,
            (world.grid, *nested),
        ]
        params = [
            param if place is None else spread(param.detach(), *place)
            for param, place in zip(params, places, strict=True)
        ]
    params = map(torch.nn.Parameter, params)
    return getattr(rabbet.optim, name)(
        params, **FULL[name], precision=precision, ema_decay=0.5, **extras
    )


def train(optimizer, steps, first=0):
    for step in range(first, first + steps):
        generator = torch.Generator().manual_seed(step)
        for param in optim_runs.params_of(optimizer):
            grad = (torch.randint(-127, 128, param.shape, generator=generator) / 64).to(param)
            is_spread = isinstance(param, DTensor)
            param.grad = spread(grad, param.device_mesh, *param.placements) if is_spread else grad
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def snapshot(optimizer):
    return [
        {name: whole(value) for name, value in {"param": param, **optimizer.state[param]}.items()}
        for param in optim_runs.params_of(optimizer)
    ]


def check_shards_get_the_bits_of_the_whole(world):
    for run in RUNS:
        ours, expected = (train(make(world, *run, sharded=x), 3) for x in (True, False))
        assert_identical(snapshot(ours), snapshot(expected))


def check_clipping_inside_the_step(world):
    ours, expected = (
        train(make(world, *RUNS[0], sharded=x, max_grad_norm=1), 3) for x in (True, False)
    )
    torch.testing.assert_close(ours.grad_norm, expected.grad_norm)
    torch.testing.assert_close(snapshot(ours), snapshot(expected))


def check_ema_weights(world):
    optimizer = train(make(world, *RUNS[1], sharded=True), 2)
    before = copy.deepcopy(snapshot(optimizer))
    with optimizer.ema_weights():
        for own in snapshot(optimizer):
            assert_identical(own["param"], own["ema"].bfloat16())
    assert_identical(snapshot(optimizer), before)


def check_a_checkpoint_from_a_world_of_another_size(world):
    def as_module(optimizer):
        return torch.nn.ParameterList(optim_runs.params_of(optimizer))

    def state_of(optimizer):
        module = as_module(optimizer)
        return {"model": module.state_dict(), "state": get_optimizer_state_dict(module, optimizer)}

    for number, run in enumerate(RUNS[1::2]):
        saved = train(make(world, *run, sharded=True), 2)
        dcp.save(state_of(saved), checkpoint_id=world.folder / f"{number}-{world.size}")
        expected = snapshot(train(make(world, *run, sharded=False), 4))
        for sharded in (True, False):
            resumed = make(world, *run, sharded=sharded)
            state = state_of(resumed)
            size = world.earlier_size or world.size
            dcp.load(state, checkpoint_id=world.folder / f"{number}-{size}")
            set_optimizer_state_dict(as_module(resumed), resumed, state["state"])
            assert_identical(snapshot(train(resumed, 2, first=2)), expected)


def check_a_checkpoint_of_torchs_optimizer_resumes_with_the_extras(world):
    def state_of(optimizer):
        module = torch.nn.ParameterList(optim_runs.params_of(optimizer))
        return module, get_optimizer_state_dict(module, optimizer)

    def new_params():
        return [torch.nn.Parameter(spread(torch.ones(7, 3), world.line, Shard(0)))]

    folder = world.folder / f"torch-{world.size}"
    original = train(torch.optim.AdamW(new_params(), lr=0.1), 2)
    module, state = state_of(original)
    dcp.save({"model": module.state_dict(), "state": state}, checkpoint_id=folder)

    loaded = whole(optim_runs.params_of(original)[0]).clone()
    (expected,) = snapshot(train(original, 1, first=2))

    resumed = rabbet.optim.AdamW(new_params(), ema_decay=0.5)
    module, state = state_of(resumed)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"model": module.state_dict(), "state": state}, checkpoint_id=folder, planner=planner)
    set_optimizer_state_dict(module, resumed, state)
    (actual,) = snapshot(train(resumed, 1, first=2))
    torch.testing.assert_close(actual.pop("ema"), (loaded + expected["param"]) / 2)
    torch.testing.assert_close(actual, expected, check_device=False)


def check_state_dicts_cross_between_whole_and_sharded(world):
    expected = snapshot(train(make(world, *RUNS[1], sharded=False), 3))
    for from_shards in (True, False):
        saved = train(make(world, *RUNS[1], sharded=from_shards), 2).state_dict()
        resumed = train(make(world, *RUNS[1], sharded=not from_shards), 2)
        resumed.state.clear()
        resumed.load_state_dict(saved)
        assert_identical(snapshot(train(resumed, 1, first=2)), expected)


def check_a_gradient_placed_unlike_its_parameter(world):
    values = torch.arange(15.0, device=world.device).view(5, 3)
    for grad in (
        values,
        spread(values, world.line, Shard(1)),
        spread(values, world.other_line, Replicate()),
    ):
        sharded = spread(torch.zeros(5, 3), world.line, Shard(0))
        for param in map(torch.nn.Parameter, (sharded, torch.zeros_like(values))):
            param.grad, version = grad, param._version
            rabbet.optim.SGD([param], lr=1).step()
            assert torch.equal(whole(param), -values)
            assert param._version > version


def check_what_does_not_fit_changes_nothing(world):
    optimizer = train(make(world, *RUNS[0], sharded=True), 1)
    params = optim_runs.params_of(optimizer)
    own = optimizer.state[params[1]]
    own["exp_avg"] = own["exp_avg"].redistribute(placements=[Replicate()])
    before = copy.deepcopy(snapshot(optimizer))
    with pytest.raises(ValueError, match=r"exp_avg of parameter 1 is placed as \(Replicate"):
        train(optimizer, 1)
    assert_identical(snapshot(optimizer), before)

    terms = DTensor.from_local(torch.ones(2, device=world.device), world.line, [Partial()])
    param = torch.nn.Parameter(terms)
    param.grad = terms.clone()
    with pytest.raises(ValueError, match="expected it sharded or replicated"):
        rabbet.optim.SGD([param]).step()


def check_grad_scaler_skips_on_every_rank(world):
    param = torch.nn.Parameter(spread(torch.ones(world.size), world.line, Shard(0)))
    optimizer = rabbet.optim.SGD([param], lr=0.25)
    scaler = torch.amp.GradScaler(world.device, init_scale=4)
    for last, expected in [(torch.inf, 1), (1, 0.75)]:
        grad = torch.tensor([1.0] * (world.size - 1) + [last], device=world.device)
        param.grad = spread(scaler.scale(grad), world.line, Shard(0))
        scaler.step(optimizer)
        scaler.update()
        assert whole(param).tolist() == [expected] * world.size
    assert scaler.get_scale() == 2
