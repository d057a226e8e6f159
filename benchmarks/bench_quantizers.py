"""The quantisers, alone and fused with a norm or an activation. All inputs are bfloat16."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from machine import Machine
from rabbet.quant import gated_quantize, quantize, rms_norm_quantize
from timing import Result

Quantizer = Callable[[Tensor], tuple[Tensor | None, ...]]

FLOAT8 = torch.float8_e4m3fn


def eager_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float()
    scale = wide.abs().amax(-1, keepdim=True) / wide.new_full((), 127)
    return (wide / scale).round().to(torch.int8), scale


def eager_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float().unflatten(-1, (-1, 128))
    scale = wide.abs().amax(-1, keepdim=True) / wide.new_full((), 448)
    return (wide / scale).to(FLOAT8).flatten(-2), scale[..., 0]


def eager_norm(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float()
    return eager_quantize(wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight)


def eager_gated(both: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = both.float().chunk(2, -1)
    return eager_quantize(torch.nn.functional.silu(gate) * up)


def measure(
    machine: Machine,
    name: str,
    shape: tuple[int, int],
    ours: Quantizer,
    theirs: Callable[[Tensor], tuple[Tensor, Tensor]],
    *,
    compares: bool = True,
) -> Result:
    x = torch.randn(shape, dtype=torch.bfloat16, device=machine.device)
    (q, scale, *_), (expected_q, expected_scale) = ours(x), theirs(x)
    assert q is not None
    torch.testing.assert_close(scale, expected_scale, rtol=1e-5, atol=0)
    # A fused quantiser may round a value that is next to a tie the other way.
    steps = 0 if theirs in (eager_quantize, eager_blocks) else 1
    torch.testing.assert_close(q.float(), expected_q.float(), rtol=0, atol=steps)
    return Result(
        f"{name}, {q.shape[0]} x {q.shape[1]} bfloat16",
        machine.time(partial(ours, x)),
        machine.time_pytorch(theirs, x) if compares else {},
        machine.floor(x.nbytes + q.nbytes + expected_scale.nbytes),
    )


def results(machine: Machine) -> Iterator[Result]:
    many = 8192 if machine.on_gpu else 512
    yield measure(machine, "`quantize`", (many, 4096), quantize, eager_quantize)
    blocks = partial(quantize, dtype=FLOAT8, block=(1, 128))
    yield measure(machine, "`quantize` to float8 by 1 x 128", (many, 4096), blocks, eager_blocks)

    weight = torch.rand(4096, dtype=torch.bfloat16, device=machine.device)
    norms = partial(rms_norm_quantize, weight=weight), partial(eager_norm, weight=weight)
    for rows in [many, 16] if machine.on_gpu else [many]:
        yield measure(machine, "`rms_norm_quantize`", (rows, 4096), *norms)
        yield measure(
            machine,
            "`gated_quantize`",
            (rows, 2 * 14336),
            lambda both: gated_quantize(*both.chunk(2, -1)),
            eager_gated,
        )
    if machine.on_gpu:
        for length in (2**25, 128, 8):
            shape = (2**25 // length, length)
            yield measure(machine, "`quantize`", shape, quantize, eager_quantize, compares=False)
