"""Grouped products: the layers of mixtures of experts, with each token routed at random."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from machine import Machine
from rabbet.quant import grouped_scaled_mm
from timing import L2_BYTES, Result, in_graph, wall

# Experts, N, K and experts for each token: two layers of Qwen3-30B-A3B, and one of Mixtral 8x7B.
EXPERT_LAYERS = [(128, 1536, 2048, 8), (128, 2048, 768, 8), (8, 28672, 4096, 2)]
TOKENS = [1, 32, 512, 4096]


def route(machine: Machine, tokens: int, experts: int, top: int, *, skewed: bool) -> Tensor:
    """The offsets. With `skewed`, expert 0 also takes about half of all the rows."""
    chosen = torch.rand(tokens, experts, device=machine.device).topk(top).indices.flatten()
    if skewed:
        chosen[::2] = 0
    return torch.bincount(chosen, minlength=experts).cumsum(0).int()


class Experts:
    """A layer's weights: int8 with a scale for each column, or float8 with block scales."""

    def __init__(self, machine: Machine, experts: int, n: int, k: int, *, by_block: bool) -> None:
        self.machine, self.by_block = machine, by_block
        self.dtype = torch.bfloat16 if machine.on_gpu else torch.float32
        self.weights = self.random(experts, n, k)
        self.unquantized = self.weights.to(self.dtype)
        shape = (experts, n // 128, k // 128) if by_block else (experts, n, 1)
        self.scales = torch.rand(shape, device=machine.device) / 100

    def random(self, *shape: int) -> Tensor:
        if self.by_block:
            values = torch.randn(shape, dtype=torch.bfloat16, device=self.machine.device)
            return values.to(torch.float8_e4m3fn)
        return torch.randint(-128, 128, shape, dtype=torch.int8, device=self.machine.device)

    def check_last_row(self, a: Tensor, scale_a: Tensor, offsets: Tensor, out: Tensor) -> None:
        expert = int((offsets < len(a)).sum())
        scale_a, scale_b = scale_a[-1], self.scales[expert]
        if self.by_block:
            scale_a = scale_a.repeat_interleave(128)
            scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
        expected = (self.weights[expert].float() * scale_b) @ (a[-1].float() * scale_a)
        assert (out[-1] - expected).norm() <= 4e-3 * expected.norm()

    def measure(self, tokens: int, top: int, *, skewed: bool = False) -> Result:
        machine, (experts, n, k), m = self.machine, self.weights.shape, tokens * top
        a = self.random(m, k)
        scale_a = torch.rand(m, k // 128 if self.by_block else 1, device=machine.device) / 100
        # Few tokens choose few experts, so several routings take turns, to keep L2 cold.
        turns = 3 * L2_BYTES // (min(m, experts) * n * k) + 1 if machine.on_gpu else 1
        routings = [route(machine, tokens, experts, top, skewed=skewed) for _ in range(turns)]
        ours = partial(grouped_scaled_mm, a, self.weights.mT, scale_a, self.scales.mT)
        self.check_last_row(a, scale_a, routings[0], ours(routings[0], self.dtype))

        name = f"{experts} of {n} x {k}, {m} rows" + ", half to one expert" * skewed
        x, weights = a.to(self.dtype), self.unquantized.mT
        spans = list(pairwise([0, *routings[0].tolist()]))
        if not machine.on_gpu:
            loop = wall(lambda: [x[i:j] @ w for (i, j), w in zip(spans, weights, strict=True)])
            timing = wall(partial(ours, routings[0], self.dtype))
            return Result(f"grouped int8, {name}", timing, {"a loop of float32 products": loop})
        timing = in_graph([partial(ours, offsets, self.dtype) for offsets in routings])
        peer = in_graph([partial(torch._grouped_mm, x, weights, offsets) for offsets in routings])
        used = sum(end > first for first, end in spans)
        floor = machine.floor(used * n * k + m * k + 2 * m * n, 2 * m * n * k)
        return Result(name, timing, {"`torch._grouped_mm` in bfloat16": peer}, floor)


def results(machine: Machine) -> Iterator[Result]:
    if not machine.on_gpu:
        yield Experts(machine, 16, 1536, 2048, by_block=False).measure(32, 2)
        return
    # Only on Hopper can PyTorch's grouped product be captured in a graph.
    if torch.cuda.get_device_capability()[0] != 9:
        return
    for kind, by_block in [("int8", False), ("block float8", True)]:
        for experts, n, k, top in EXPERT_LAYERS:
            layer = Experts(machine, experts, n, k, by_block=by_block)
            cases = [(tokens, False) for tokens in TOKENS] + [(512, True)]
            for tokens, skewed in cases:
                result = layer.measure(tokens, top, skewed=skewed)
                yield replace(result, work=f"{kind}, {result.work}", table=f"grouped {kind}")
