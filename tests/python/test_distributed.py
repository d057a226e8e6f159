"""Starts the checks in ranks/. Each world is started once, and runs all of them."""

import os
import pathlib
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed import fake_pg

import backends
import rabbet

HERE = pathlib.Path(__file__).parent
needs_gpu = pytest.mark.skipif(not backends.gpu_path(), reason="no GPU")
ON_A_GPU = [pytest.mark.gpu, pytest.mark.large, needs_gpu]


def python(*arguments):
    path = os.pathsep.join([str(HERE), *sys.path])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize(
    ("backend", "device", "sizes"),
    [
        pytest.param("gloo", "cpu", (2, 4), id="gloo"),
        pytest.param("nccl", "cuda", (1,), id="nccl", marks=ON_A_GPU),
        # NCCL refuses two ranks on one GPU.
        pytest.param("gloo", "cuda", (2,), id="gloo-cuda", marks=ON_A_GPU),
    ],
)
def test_every_check_on_every_rank(tmp_path, backend, device, sizes):
    output = python("-m", "ranks", tmp_path, backend, device, *sizes)
    for size in sizes:
        assert f"passed on {size}: check_two_meshes" in output


def test_search_needs_a_process_group():
    codes = np.zeros((1, 1), np.uint8)
    with pytest.raises(ValueError, match="call init_process_group first"):
        rabbet.distributed.search(codes, codes, 1)


@pytest.mark.release
def test_the_example_under_torchrun(tmp_path):
    def run(processes, steps):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        return python(
            *("-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
            *("--master-addr=127.0.0.1", f"--master-port={port}"),
            HERE.parents[1] / "examples" / "distributed_train.py",
            *(tmp_path, f"--steps={steps}", "--device=cpu"),
        )

    first, second = run(2, 1), run(3, 20)
    assert "Resumed from step 1 on 3 processes" in second
    before, after = (float(re.search(r"loss ([\d.]+)", each)[1]) for each in (first, second))
    assert after < before - 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_later_shard_rounds_as_its_part_of_the_whole(torch_backend, dtype):
    """A group that sends nothing is enough for this, so it can run on every path."""
    dist.init_process_group("fake", store=fake_pg.FakeStore(), rank=1, world_size=2)
    try:
        mesh = dist.init_device_mesh(torch_backend.device, (2,))
        whole = torch.ones(6, 3001, dtype=dtype, device=torch_backend.device)
        # A view, so that the shard is not aligned.
        shard = DTensor.from_local(whole.clone()[3:], mesh, [Shard(0)])
        for param in (whole, shard):
            param.grad = torch.ones_like(param)
            rabbet.optim.SGD([param], lr=1e-4, precision="stochastic").step()
    finally:
        dist.destroy_process_group()
    assert whole[3:].unique().numel() == 2
    assert torch.equal(shard.to_local(), whole[3:])
