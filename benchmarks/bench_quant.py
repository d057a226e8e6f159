from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

import bench_experts
import bench_quantizers
from machine import Machine
from rabbet.quant import scaled_mm
from timing import L2_BYTES, Result, Timing, Work, in_graph, in_turns, wall

# M, N and K: the linear layers of an 8B Llama at decode and prefill, and two cubes.
LLAMA_SHAPES = [
    (1, 4096, 4096),
    (16, 6144, 4096),
    (16, 28672, 4096),
    (16, 4096, 14336),
    (128, 6144, 4096),
    (128, 28672, 4096),
    (128, 4096, 14336),
    (512, 6144, 4096),
    (4096, 6144, 4096),
    (4096, 28672, 4096),
    (4096, 4096, 14336),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
]
# Layers of Qwen2.5 (0.5B, 7B) and Gemma 2 (2B, 9B), at odd numbers of rows.
OTHER_SHAPES = [
    (17, 896, 4864),
    (33, 4608, 3584),
    (65, 37888, 3584),
    (77, 3584, 18944),
    (200, 18432, 2304),
    (257, 2304, 9216),
    (777, 9728, 896),
    (1000, 8192, 3584),
    (1531, 3584, 14336),
    (3001, 28672, 3584),
]
UNALIGNED_SHAPES = [(m, n, 3420) for m in (1, 128, 512, 4096) for n in (1280, 13656)]
UNALIGNED_SHAPES += [(m, 1280, 3421) for m in (1, 512, 4096)]
PLOTTED_ROWS = [1, 4, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096]
CPU_SHAPES = [(1, 4096, 4096), (512, 4096, 4096)]


def random_int8(machine: Machine, rows: int, k: int) -> torch.Tensor:
    return torch.randint(-128, 128, (rows, k), dtype=torch.int8, device=machine.device)


def random_float8(machine: Machine, rows: int, k: int) -> torch.Tensor:
    return torch.randn(rows, k, device=machine.device).to(torch.float8_e4m3fn)


def cold_copies(m: int, weight: torch.Tensor) -> list[torch.Tensor]:
    """With few rows a model finds its weights cold: enough copies to flush L2 between uses."""
    return [weight.clone() for _ in range(3 * L2_BYTES // weight.nbytes + 1 if m <= 512 else 1)]


class Layer:
    """Operands whose product has been checked."""

    def __init__(self, machine: Machine, m: int, n: int, k: int, *, float8: bool = False) -> None:
        make = random_float8 if float8 else random_int8
        self.machine, self.name = machine, f"{m} x {n} x {k}"
        self.a, self.weight = make(machine, m, k), make(machine, n, k)
        self.scales = [torch.rand(size, device=machine.device) / 100 for size in [(m, 1), (1, n)]]
        self.dtype = torch.bfloat16 if machine.on_gpu else torch.float32
        self.floor = machine.floor((m + n) * k + m * n * self.dtype.itemsize, 2 * m * n * k)

        exact = (self.a[-64:].double() @ self.weight.double().T).float()
        expected = (exact * self.scales[1] * self.scales[0][-64:]).to(self.dtype).float()
        error = (self.ours(self.weight.T)[-64:] - expected).norm() / expected.norm()
        assert error <= (4e-3 if float8 else 0)

    def ours(self, b: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = scaled_mm(self.a, b, self.scales[0], self.scales[1], self.dtype)
        return out

    def works(
        self, product: Callable[[torch.Tensor], object], dtype: torch.dtype | None = None
    ) -> list[Work]:
        weight = self.weight.to(dtype or self.weight.dtype)
        copies = cold_copies(len(self.a), weight) if self.machine.on_gpu else [weight]
        return [partial(product, copy.T) for copy in copies]

    def time(
        self, product: Callable[[torch.Tensor], object], dtype: torch.dtype | None = None
    ) -> Timing:
        works = self.works(product, dtype)
        return in_graph(works) if self.machine.on_gpu else wall(*works)

    def beside(self, kind: str, peers: dict[str, list[Work]]) -> Result:
        name, ours = f"{kind}, {self.name}", self.works(self.ours)
        if self.machine.on_gpu:
            return in_turns(name, ours, peers, self.floor)
        return Result(name, wall(*ours), {peer: wall(*peers[peer]) for peer in peers}, self.floor)


def measure_int8(machine: Machine, m: int, n: int, k: int) -> Result:
    layer = Layer(machine, m, n, k)
    in_floats = layer.works(partial(torch.mm, layer.a.to(layer.dtype)), layer.dtype)
    peers = {str(layer.dtype).removeprefix("torch."): in_floats}
    # Without AVX-512 it is a plain loop that takes seconds. On a GPU it refuses 16 rows or fewer.
    if machine.on_gpu or torch.backends.cpu.get_cpu_capability() == "AVX512":
        a = random_int8(machine, 17, k) if machine.on_gpu and m <= 16 else layer.a
        peers["`torch._int_mm`"] = layer.works(partial(torch._int_mm, a))
    return layer.beside("int8", peers)


def measure_float8(machine: Machine, m: int, n: int, k: int) -> Result:
    layer = Layer(machine, m, n, k, float8=True)
    scale_a, scale_b = layer.scales
    # Its kernel for one scale a tensor is another, often faster, and does less.
    peers = {
        f"`torch._scaled_mm` {form}": layer.works(
            partial(torch._scaled_mm, layer.a, scale_a=left, scale_b=right, out_dtype=layer.dtype)
        )
        for form, left, right in [
            ("by row", scale_a, scale_b),
            ("by tensor", scale_a[0, 0], scale_b[0, 0]),
        ]
    }
    return layer.beside("float8", peers)


def measure_block_float8(machine: Machine, m: int, n: int, k: int) -> Result:
    a, weight = random_float8(machine, m, k), random_float8(machine, n, k)
    scale_a, scale = (torch.rand(rows, k // 128, device=machine.device) for rows in (m, n // 128))
    ours = partial(scaled_mm, a, scale_a=scale_a, scale_b=scale.T, out_dtype=torch.bfloat16)
    whole_scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    last_row = a[-1].float() * scale_a[-1].repeat_interleave(128)
    expected = (weight.float() * whole_scale) @ last_row
    assert (ours(weight.T)[-1] - expected).norm() <= 4e-3 * expected.norm()

    # PyTorch wants a multiple of four rows, and their scales in column-major order.
    rows = m + -m % 4
    theirs = partial(
        torch._scaled_mm,
        random_float8(machine, rows, k),
        scale_a=torch.rand(k // 128, rows, device=machine.device).T,
        scale_b=scale.T,
        out_dtype=torch.bfloat16,
    )
    copies = cold_copies(m, weight)
    works, peer = ([partial(f, copy.T) for copy in copies] for f in (ours, theirs))
    floor = machine.floor((m + n) * k + 2 * m * n, 2 * m * n * k)
    return in_turns(f"block float8, {m} x {n} x {k}", works, {"`torch._scaled_mm`": peer}, floor)


def measure_unaligned(machine: Machine, m: int, n: int, k: int) -> Result:
    layer, neighbour = Layer(machine, m, n, k), Layer(machine, m, n, k + -k % 16)
    return layer.beside("int8", {f"rabbet at K = {k + -k % 16}": neighbour.works(neighbour.ours)})


def results(machine: Machine) -> Iterator[Result]:
    yield from bench_quantizers.results(machine)
    yield from bench_experts.results(machine)
    if not machine.on_gpu:
        yield from (measure_int8(machine, *shape) for shape in CPU_SHAPES)
        return
    # A full warpgroup of rows with a long K, where reading a competes most with reading b.
    yield measure_int8(machine, 64, 4096, 14336)
    tables = {
        "int8, layers of an 8B Llama": (measure_int8, LLAMA_SHAPES),
        "int8, layers of Qwen2.5 and Gemma 2": (measure_int8, OTHER_SHAPES),
        "int8, rows that are not a multiple of 16 bytes": (measure_unaligned, UNALIGNED_SHAPES),
    }
    if torch.cuda.get_device_capability() >= (8, 9):
        tables["float8, layers of an 8B Llama"] = measure_float8, LLAMA_SHAPES
    if torch.cuda.get_device_capability()[0] == 9:
        tables["block float8, layers of an 8B Llama"] = measure_block_float8, LLAMA_SHAPES
    for table, (measure, shapes) in tables.items():
        yield from (replace(measure(machine, *shape), table=table) for shape in shapes)
    for m in PLOTTED_ROWS:
        yield replace(measure_int8(machine, m, 6144, 4096), point=("int8_rows", m))
