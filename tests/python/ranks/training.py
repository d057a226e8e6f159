"""The mHC and binary modules under each parallelism, beside one process with torch.optim."""

import pathlib
import runpy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rabbet
from rabbet._torch import private
from ranks import whole

EXAMPLE = pathlib.Path(__file__).parents[3] / "examples" / "distributed_train.py"
STEPS = 3
OPTIONS = {"lr": 0.01, "eps": 1e-3}  # So large an eps does not magnify a gradient's rounding.


class Model(nn.Module):
    """Its head's scale has one element, so all ranks but one have an empty shard."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.binary = rabbet.nn.BinaryLinear(10, 32, bias=True)
        self.connection = rabbet.nn.HyperConnection(8)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.head = rabbet.nn.HyperHead(8)
        self.to(device)

    def forward(self, inputs):
        x = self.binary(inputs).view(-1, 4, 8) / 4
        post, mix, u = self.connection(x)
        return self.head(rabbet.mhc.post(self.down(self.up(u).tanh()), x, post, mix))


def batch(step, device, part=0, parts=1):
    inputs = torch.randn(8, 10, generator=torch.Generator().manual_seed(step))
    return inputs[part::parts].to(device)


def train(model, device, part=0, parts=1, *, clip=None, **extras):
    kind = torch.optim.AdamW if clip is nn.utils.clip_grad_norm_ else rabbet.optim.AdamW
    optimizer = kind(
        model.parameters(), **OPTIONS, **extras, **({} if clip else {"max_grad_norm": 0.5})
    )
    norms = []
    for step in range(STEPS):
        optimizer.zero_grad()
        model(batch(step, device, part, parts)).float().square().mean().backward()
        norm = clip and clip(model.parameters(), 0.5)
        optimizer.step()
        norms.append(norm if clip else optimizer.grad_norm)
    return optimizer, norms


def assert_trains_as_one_process(wrap, world, part, parts):
    def run(model, *arguments, clip):
        _, norms = train(model, world.device, *arguments, clip=clip)
        return norms, [whole(param) for param in model.parameters()]

    expected = run(Model(world.device), clip=nn.utils.clip_grad_norm_)
    assert min(expected[0]) > 0.5
    for clip in (None, rabbet.foreach.clip_grad_norm_):
        actual = run(wrap(Model(world.device)), part, parts, clip=clip)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def shard(model, mesh, **options):
    for module in (model.binary, model.connection, model.head, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def split(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def check_ddp(world):
    def wrap(model):
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    assert_trains_as_one_process(wrap, world, world.rank, world.size)


def check_fsdp2(world):
    assert_trains_as_one_process(lambda x: shard(x, world.line), world, world.rank, world.size)


def check_fsdp2_with_replicas(world):
    assert_trains_as_one_process(lambda x: shard(x, world.grid), world, world.rank, world.size)


def check_tensor_parallel(world):
    assert_trains_as_one_process(lambda model: split(model, world.line), world, 0, 1)


def check_fsdp2_and_tensor_parallel(world):
    data, tensor = world.grid["data"], world.grid["tensor"]
    assert_trains_as_one_process(
        lambda model: shard(split(model, tensor), data), world, data.get_local_rank(), data.size()
    )


def check_fsdp2_in_bfloat16(world):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model = shard(Model(world.device), world.line, mp_policy=policy)
    _, norms = train(model, world.device, world.rank, world.size)
    _, expected = train(Model(world.device), world.device)
    # Each of about ten layers and their gradients rounds by 2^-8.
    torch.testing.assert_close(norms, expected, rtol=0.04, atol=0)


def check_fsdp2_evaluates_the_ema_weights(world):
    outputs = []
    for model in (shard(Model(world.device), world.line), Model(world.device)):
        optimizer, _ = train(model, world.device, ema_decay=0.9)
        with torch.no_grad():
            # Each of these forward passes leaves the root module gathered.
            model(batch(9, world.device))
            with optimizer.ema_weights():
                averaged = model(batch(9, world.device))
            outputs.append((averaged, model(batch(9, world.device))))
    assert not torch.allclose(*outputs[0], atol=1e-3)
    torch.testing.assert_close(*outputs)


def check_fsdp2_modules_are_found_without_torchs_registry(world):
    model = shard(Model(world.device), world.line)
    with mock.patch.object(private, "_find", return_value=None):
        assert {model, model.head} <= set(private.fsdp2_modules())


def check_the_example_resumes_on_another_number_of_processes(world):
    example = runpy.run_path(str(EXAMPLE))

    def run(folder, steps):
        given = [str(world.folder / folder), f"--steps={steps}", f"--device={world.device}"]
        return example["train"](example["parse_arguments"](given))

    unbroken = run(f"unbroken-{world.size}", 6)
    assert unbroken[-1] < unbroken[0] - 0.5
    # The first world takes three steps, and the second takes the rest.
    steps, expected = (6, unbroken[3:]) if world.earlier_size else (3, unbroken[:3])
    assert run("example", steps) == pytest.approx(expected, abs=1e-4)
