"""Muon, in wall time. bench_foreach.py reports these rows among its own."""

from collections.abc import Iterator

import torch

import rabbet
from machine import Machine
from timing import Result, wall

Shapes = list[tuple[int, ...]]

_GPT2: Shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12
_LLAMA_ATTENTION: Shapes = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
_LLAMA: Shapes = [*_LLAMA_ATTENTION, (8192, 2048), (8192, 2048), (2048, 8192)] * 16
GPU_MODELS: dict[str, Shapes] = {
    "GPT-2's 48 matrices": _GPT2,
    "a 1B Llama's 112 matrices": _LLAMA,
    "a stack of 64 experts, 1536 x 2048": [(64, 1536, 2048)],
}
CPU_MODELS: dict[str, Shapes] = {"8 of 64 x 256": [(64, 256)] * 8}


def step(machine: Machine, name: str, shapes: Shapes) -> Result:
    """torch's Muon takes no stack, so it gets the matrices one by one."""

    def matrices(stacks: list[torch.Tensor]) -> list[torch.Tensor]:
        return [matrix for stack in stacks for matrix in stack.view(-1, *stack.shape[-2:])]

    grads = [torch.randn(shape, device=machine.device) for shape in shapes]
    params = [torch.zeros_like(grad) for grad in grads]
    twins = [torch.zeros_like(grad) for grad in matrices(grads)]
    for param, grad in zip([*params, *twins], [*grads, *matrices(grads)], strict=True):
        param.grad = grad
    ours = rabbet.optim.Muon(params)
    theirs = torch.optim.Muon(twins)
    ours.step()
    theirs.step()
    # Nearly all of the difference is the error of torch's rounds in bfloat16.
    pairs = zip(matrices(params), twins, strict=True)
    differences = torch.stack([(param - twin).norm() / twin.norm() for param, twin in pairs])
    assert differences.max() < 0.05, differences
    peers = {"`torch.optim.Muon`": wall(theirs.step)}
    return Result(f"`Muon`, {name}", wall(ours.step), peers)


def results(machine: Machine) -> Iterator[Result]:
    for name, shapes in (GPU_MODELS if machine.on_gpu else CPU_MODELS).items():
        yield step(machine, name, shapes)
