"""CUDA graphs that hold collectives, and shards on a device that the group does not take."""

import numpy as np
import torch
from torch.distributed.fsdp import CPUOffloadPolicy

import optim_runs
from optim_runs import assert_identical
from ranks import training
from ranks.searches import CODES, QUERIES, assert_found, backends_of, reference, search
from ranks.steps import RUNS, make, snapshot, train


def check_a_graph_replays_a_step_with_its_all_reduce(world):
    optimizers = [train(make(world, *RUNS[0], sharded=True, max_grad_norm=1), 1) for _ in range(2)]
    for param in (p for optimizer in optimizers for p in optim_runs.params_of(optimizer)):
        param.grad = torch.ones_like(param)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        optimizers[0].step()
    for _ in range(2):
        graph.replay()
        optimizers[1].step()
    assert_identical(*map(snapshot, optimizers))


def check_a_graph_replays_a_search(world):
    backend = backends_of(world)[1]
    queries, codes = (
        backend.put(~QUERIES),
        backend.put(np.array_split(CODES, world.size)[world.rank]),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        found = search(queries, codes, 10)
    queries.bitwise_not_()
    graph.replay()
    assert_found(backend, found, reference(QUERIES, CODES, 10))


def check_fsdp2_with_shards_offloaded_to_the_cpu(world):
    def norms(**options):
        model = training.shard(training.Model(world.device), world.line, **options)
        return training.train(model, world.device, world.rank, world.size)[1]

    torch.testing.assert_close(
        norms(offload_policy=CPUOffloadPolicy()), norms(), check_device=False
    )
