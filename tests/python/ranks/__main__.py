"""python -m ranks FOLDER BACKEND DEVICE SIZE...: runs every check in a world of each size.

PyTorch takes longer to import than the checks take to run, so the ranks are forked after it.
"""

import datetime
import pathlib
import sys

import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed import _functional_collectives

import rabbet
from ranks import World, muon, nccl_only, norms, partitions, searches, steps, training


def checks(backend):
    modules = [norms, steps, muon, searches, training, partitions]
    modules += [nccl_only] if backend == "nccl" else []
    return [check for x in modules for name, check in vars(x).items() if name.startswith("check_")]


def gather_without_coalescing(tensor, gather_dim, group):
    """DTensor's own all-gather crashes when gloo carries CUDA tensors (PyTorch 2.11)."""
    mesh, mesh_dim = group
    parts = [torch.empty_like(tensor) for _ in range(mesh.size(mesh_dim))]
    dist.all_gather(parts, tensor, mesh.get_group(mesh_dim))
    return torch.cat(parts, gather_dim)


def run_rank(rank, size, earlier_size, folder, backend, device):
    torch.set_num_threads(1)
    rabbet.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
        if backend == "gloo":
            _functional_collectives.all_gather_tensor = gather_without_coalescing
    store = dist.FileStore(str(folder / f"store-{size}"), size)
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    world = World(rank, size, device, folder, earlier_size)
    for check in checks(backend):
        check(world)
        if rank == 0:
            print(f"passed on {size}: {check.__name__}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main(folder, backend, device, *sizes):
    earlier_size = None
    for size in map(int, sizes):
        arguments = size, earlier_size, pathlib.Path(folder), backend, device
        torch.multiprocessing.start_processes(run_rank, arguments, size, start_method="fork")
        earlier_size = size


main(*sys.argv[1:])
