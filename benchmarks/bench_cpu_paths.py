"""The CPU's products on each instruction set, and small ones on many threads."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial

import torch

import rabbet
from bench_quant import Layer, random_float8, random_int8
from machine import Machine
from rabbet.bits import hamming
from rabbet.quant import grouped_scaled_mm, scaled_mm
from timing import Result, Timing, Work, wall

PATH_SHAPES = [(1, 4096, 4096), (32, 4096, 4096), (512, 4096, 4096)]
SMALL_SHAPES = [(1, 4096, 4096), (16, 1024, 1024), (16, 512, 4096), (128, 1024, 1024)]
MOST_THREADS = 16


@contextlib.contextmanager
def capped_at(isa: str) -> Iterator[None]:
    cuda_path = os.environ.get("RABBET_CUDA_PATH", "")
    before = rabbet.info()["cpu_isa"]
    rabbet._C.limit_paths(isa, cuda_path)
    try:
        yield
    finally:
        rabbet._C.limit_paths(before, cuda_path)


def measure_paths(machine: Machine, m: int, n: int, k: int) -> Iterator[Result]:
    """Each path that is slower than the one in use stands for a processor that has no better."""
    names = rabbet._C.ISA_NAMES
    timings: dict[str, Timing] = {}
    for isa in names[1 : names.index(rabbet.info()["cpu_isa"]) + 1]:
        with capped_at(isa):
            if rabbet.info()["cpu_isa"] == isa:
                layer = Layer(machine, m, n, k)
                timings[isa] = layer.time(layer.ours)
    if len(timings) < 2:
        return
    slowest = next(iter(timings))
    peers = {f"rabbet on {slowest}": timings.pop(slowest)}
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        peers["`torch._int_mm` on its best path"] = layer.time(partial(torch._int_mm, layer.a))
    for isa, timing in timings.items():
        yield Result(f"int8 on {isa}, {layer.name}", timing, peers)


def small_products(machine: Machine, m: int, n: int, k: int) -> dict[str, Work]:
    """The grouped product has up to four groups, each with its own N x K weights."""
    layer = Layer(machine, m, n, k)
    a, weight = random_float8(machine, m, k), random_float8(machine, n, k)
    codes = [random_int8(machine, rows, k // 8).view(torch.uint8) for rows in (m, n)]
    groups = min(m, 4)
    experts = random_int8(machine, groups * n, k).view(groups, n, k).mT
    scale_a, scale_b = layer.scales
    scales = scale_a, torch.rand(groups, n)
    offsets = torch.arange(1, groups + 1) * (m // groups)
    return {
        "int8": partial(layer.ours, layer.weight.T),
        "float8": partial(scaled_mm, a, weight.T, scale_a, scale_b, torch.float32),
        "1-bit": partial(hamming, *codes),
        "grouped int8": partial(
            grouped_scaled_mm, layer.a, experts, *scales, offsets, torch.float32
        ),
    }


def time_on(threads: int, work: Work) -> Timing:
    before = rabbet.info()["threads"]
    rabbet.set_num_threads(threads)
    try:
        return wall(work)
    finally:
        rabbet.set_num_threads(before)


def results(machine: Machine) -> Iterator[Result]:
    if machine.on_gpu:
        return
    for shape in PATH_SHAPES:
        yield from measure_paths(machine, *shape)
    threads = min(len(os.sched_getaffinity(0)), MOST_THREADS)
    for m, n, k in SMALL_SHAPES:
        for name, work in small_products(machine, m, n, k).items():
            peers = {"rabbet on one thread": time_on(1, work)}
            table = f"Small products on {threads} threads"
            yield Result(f"{name}, {m} x {n} x {k}", time_on(threads, work), peers, table=table)
