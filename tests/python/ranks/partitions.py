"""ZeroRedundancyOptimizer and FSDP1, which give a rank part of a model as plain tensors."""

import copy
import functools
import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

import rabbet
from optim_runs import assert_identical
from ranks.training import OPTIONS, batch

EXTRAS = {"max_grad_norm": 0.1, "ema_decay": 0.5}


def make_model(world):
    """Three parameters, so that ZeRO leaves one of four ranks with none."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 6), nn.Linear(6, 2, bias=False)).to(world.device)


def train(model, optimizer, world, steps, clip=lambda: None):
    """Every rank has the same batch, so the gradients are those of one process."""
    for step in steps:
        optimizer.zero_grad()
        model(batch(step, world.device)).square().mean().backward()
        clip()
        optimizer.step()
    return optimizer


def alone(world, steps):
    model = make_model(world)
    optimizer = rabbet.optim.AdamW(model.parameters(), **OPTIONS, **EXTRAS)
    return model, train(model, optimizer, world, range(steps))


def fsdp1(world, strategy, use_orig_params):
    return FullyShardedDataParallel(
        make_model(world),
        device_id=torch.device("cuda:0" if world.device == "cuda" else "cpu"),
        sharding_strategy=strategy if world.size > 1 else ShardingStrategy.NO_SHARD,
        use_orig_params=use_orig_params,
    )


def check_zero_clips_averages_and_resumes_as_one_process(world):
    def start(model):
        options = {name: np.float64(value) for name, value in (OPTIONS | EXTRAS).items()}
        return ZeroRedundancyOptimizer(model.parameters(), rabbet.optim.AdamW, **options)

    model = make_model(world)
    first = train(nn.parallel.DistributedDataParallel(model), start(model), world, range(2))
    for rank in range(world.size):
        first.consolidate_state_dict(rank)
        if rank == world.rank:
            torch.save(first.state_dict(), file := io.BytesIO())
    model = copy.deepcopy(model)
    zero = start(model)
    zero.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(model, zero, world, [2])

    reference, optimizer = alone(world, 3)
    assert optimizer.grad_norm > 2 * EXTRAS["max_grad_norm"]
    torch.testing.assert_close(zero.optim.grad_norm, optimizer.grad_norm)
    trained = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(trained, reference.state_dict())
    with zero.optim.ema_weights(), optimizer.ema_weights():
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert_identical(model.state_dict(), trained)

    model[0].bias.grad[0] = torch.inf
    zero.step()
    assert_identical(model.state_dict(), trained)


def check_only_sharding_by_fsdp1_warns_of_max_grad_norm(world):
    models = [(nn.parallel.DistributedDataParallel(make_model(world)), False)]
    for use_orig_params in (False, True):
        models.append((fsdp1(world, ShardingStrategy.NO_SHARD, use_orig_params), False))
        models.append((fsdp1(world, ShardingStrategy.FULL_SHARD, use_orig_params), world.size > 1))
    for model, is_sharded in models:
        optimizer = rabbet.optim.SGD(model.parameters(), max_grad_norm=1)
        with warnings.catch_warnings(record=True, action="always") as caught:
            train(model, optimizer, world, range(2))
        ours = [each for each in caught if str(each.message).startswith("rabbet.optim.SGD")]
        assert len(ours) == is_sharded
        assert all("clip_grad_norm_()" in str(each.message) for each in ours)

        for param in model.parameters():
            param.grad = torch.ones_like(param)
        with warnings.catch_warnings(record=True, action="always") as caught:
            rabbet.foreach.clip_grad_norm_(model.parameters(), 1)
        assert sum(str(each.message).startswith("rabbet.foreach") for each in caught) == is_sharded


def check_fsdp1_is_right_when_its_warnings_are_followed(world):
    if world.size == 1:
        return
    reference, optimizer = alone(world, 3)
    with optimizer.ema_weights():
        expected = [copy.deepcopy(reference.state_dict())]
    train(reference, optimizer, world, [3])
    expected.append(reference.state_dict())

    for use_orig_params in (False, True):
        model = fsdp1(world, ShardingStrategy.FULL_SHARD, use_orig_params)
        optimizer = rabbet.optim.AdamW(model.parameters(), **OPTIONS, ema_decay=0.5)
        clip = functools.partial(model.clip_grad_norm_, EXTRAS["max_grad_norm"])
        train(model, optimizer, world, range(3), clip)
        warned = pytest.warns(UserWarning, match="straight after a step")
        with warned as caught, optimizer.ema_weights():
            averages = model.state_dict()
        assert caught[0].filename == __file__
        train(model, optimizer, world, [3], clip)
        torch.testing.assert_close([averages, model.state_dict()], expected)
