"""The products on the portable path, which every GPU but Hopper gets, beside Hopper's own."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

import bench_quant
from bench_experts import EXPERT_LAYERS, Experts
from bench_quant import LLAMA_SHAPES, Layer, cold_copies
from machine import Machine
from rabbet import _C, bits
from timing import Result, in_graph

FLOAT8_SHAPES = [(16, 6144, 4096), (128, 6144, 4096), (4096, 4096, 4096)]
ROW_MAJOR_SHAPES = [(2, 4096, 4096), (512, 4096, 4096)]


@contextlib.contextmanager
def portable_path() -> Iterator[None]:
    _C.limit_paths("", "portable")
    try:
        yield
    finally:
        _C.limit_paths("", "")


def on_both_paths(measure: Callable[[], Result], table: str = "") -> Result:
    on_hopper = measure().ours
    with portable_path():
        result = measure()
    return replace(result, peers=result.peers | {"the Hopper path": on_hopper}, table=table)


def measure_float8(machine: Machine, m: int, n: int, k: int) -> Result:
    layer = Layer(machine, m, n, k, float8=True)
    peers = {"bfloat16": layer.time(partial(torch.mm, layer.a.to(layer.dtype)), layer.dtype)}
    return Result(f"float8, {layer.name}", layer.time(layer.ours), peers, layer.floor)


def measure_row_major(machine: Machine, m: int, n: int, k: int) -> Result:
    layer = Layer(machine, m, n, k)
    b = layer.weight.T.contiguous()
    assert torch.equal(layer.ours(b), layer.ours(layer.weight.T))
    ours = in_graph([partial(layer.ours, copy) for copy in cold_copies(m, b)])
    peers = {"rabbet with `weight.T`": layer.time(layer.ours)}
    return Result(f"int8 with row-major `b`, {layer.name}", ours, peers, layer.floor)


def measure_bits(machine: Machine, size: int, *, bits_out: bool) -> Result:
    a, b = torch.randint(0, 256, (2, size, size // 8), dtype=torch.uint8, device=machine.device)
    signs_a, signs_b = (bits.unpack(codes, size, dtype=torch.bfloat16) for codes in (a, b))
    expected = signs_a[:64].float() @ signs_b.float().T
    threshold = torch.zeros(size, dtype=torch.int32, device=machine.device) if bits_out else None
    ours = partial(bits.matmul_packed, a, b, size, threshold=threshold)
    assert torch.equal(ours()[:64], bits.pack(expected >= 0) if bits_out else expected.int())
    return Result(
        f"`matmul_packed`, {size}^3, {'bits' if bits_out else 'int32'} out",
        in_graph(ours),
        {"bfloat16": in_graph(partial(torch.mm, signs_a, signs_b.T))},
        machine.floor(2 * a.nbytes + ours().nbytes, 2 * size**3 / 8),
    )


def results(machine: Machine) -> Iterator[Result]:
    # On any other GPU, the other families measure the portable path.
    if not machine.name.endswith("hopper path"):
        return
    for shape in LLAMA_SHAPES:
        measure = partial(bench_quant.measure_int8, machine, *shape)
        yield on_both_paths(measure, "int8 on the portable path, layers of an 8B Llama")
    for measure_shape, shapes in [
        (measure_float8, FLOAT8_SHAPES),
        (bench_quant.measure_block_float8, FLOAT8_SHAPES),
        (measure_row_major, ROW_MAJOR_SHAPES),
    ]:
        yield from (on_both_paths(partial(measure_shape, machine, *shape)) for shape in shapes)
    experts, n, k, top = EXPERT_LAYERS[0]
    for kind, by_block in [("int8", False), ("block float8", True)]:
        layer = Experts(machine, experts, n, k, by_block=by_block)
        for tokens in (1, 32, 4096):
            result = on_both_paths(partial(layer.measure, tokens, top))
            yield replace(result, work=f"grouped {kind}, {result.work}")
    for bits_out in (False, True):
        yield on_both_paths(partial(measure_bits, machine, 8192, bits_out=bits_out))
