"""Lists and optimizers, in wall time, since with many tensors the host is much of the cost."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

import bench_muon
import rabbet
from machine import Machine
from rabbet import foreach
from timing import Result, wall

Shapes = list[tuple[int, ...]]
Tensors = list[torch.Tensor]

_GPT2_BLOCK: Shapes = [
    *[(768,)] * 6,
    *[(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)],
]
_GPT2: Shapes = [(50257, 768), (1024, 768), *_GPT2_BLOCK * 12, (768,), (768,)]
_BILLION: Shapes = [*[(2048, 2048)] * 4, *[(5568, 2048)] * 3, (2048,), (2048,)] * 20
GPU_MODELS: dict[str, Shapes] = {
    "GPT-2, 148 tensors": _GPT2,
    "LoRA, 448 of 16 x 4096": [(16, 4096)] * 448,
    "10,000 of 1,000": [(1000,)] * 10_000,
}
CPU_MODELS: dict[str, Shapes] = {"2,000 of 1,000": [(1000,)] * 2000, "16 of 2^21": [(2**21,)] * 16}


class Model:
    """Two copies of the same parameters, which share their gradients."""

    def __init__(
        self, machine: Machine, shapes: Shapes, dtype: torch.dtype = torch.float32, offset: int = 0
    ) -> None:
        def random(shape: tuple[int, ...], skip: int = 0) -> torch.Tensor:
            size = torch.Size(shape).numel() + skip
            values = torch.randn(size, dtype=dtype, device=machine.device)
            return values[skip:].view(shape).detach()

        self.machine = machine
        self.ours: Tensors = [torch.nn.Parameter(random(shape)) for shape in shapes]
        self.theirs: Tensors = [torch.nn.Parameter(param.detach().clone()) for param in self.ours]
        self.grads = [random(shape, offset) for shape in shapes]
        for param, twin, grad in zip(self.ours, self.theirs, self.grads, strict=True):
            param.grad = twin.grad = grad
        self.nbytes = sum(param.nbytes for param in self.ours)

    def check(self) -> None:
        """Compares both ends of the first 500 tensors."""
        ours, theirs = (
            torch.cat([end for x in copy[:500] for end in (x.ravel()[:999], x.ravel()[-999:])])
            for copy in (self.ours, self.theirs)
        )
        torch.testing.assert_close(ours, theirs)

    def step(
        self,
        label: str,
        name: str = "AdamW",
        *,
        passes: int = 7,
        options: dict[str, Any] | None = None,
        **extras: Any,
    ) -> Result:
        """`passes` is the bytes that a step must move, in multiples of the parameters' size."""
        torch._foreach_copy_(self.theirs, self.ours)
        ours = getattr(rabbet.optim, name)(self.ours, **(options or {}), **extras)
        # PyTorch 2.11 fuses Adagrad only on the CPU.
        form = "foreach" if name == "Adagrad" else "fused"
        theirs = getattr(torch.optim, name)(self.theirs, **(options or {}), **{form: True})
        clips = "max_grad_norm" in extras

        def torch_step() -> None:
            if clips:
                torch.nn.utils.clip_grad_norm_(self.theirs, extras["max_grad_norm"])
            theirs.step()

        ours.step()
        torch_step()
        self.check()
        peer = f"`clip_grad_norm_` + torch {form}" if clips else f"torch {form}"
        floor = self.machine.floor(passes * self.nbytes)
        return Result(label, wall(ours.step), {peer: wall(torch_step)}, floor)

    def lists(self, name: str) -> Iterator[Result]:
        torch._foreach_copy_(self.theirs, self.ours)
        foreach.add_(self.ours, self.grads)
        torch._foreach_add_(self.theirs, self.grads)
        self.check()
        exact_norms = torch.stack([param.double().norm() for param in self.ours[:500]]).float()
        torch.testing.assert_close(foreach.norm(self.ours)[:500], exact_norms)
        yield Result(
            f"`add_`, {name}",
            wall(lambda: foreach.add_(self.ours, self.grads)),
            {"`torch._foreach_add_`": wall(lambda: torch._foreach_add_(self.theirs, self.grads))},
            self.machine.floor(3 * self.nbytes),
        )
        yield Result(
            f"`norm`, {name}",
            wall(lambda: foreach.norm(self.ours)),
            {"`torch._foreach_norm`": wall(lambda: torch._foreach_norm(self.theirs))},
            self.machine.floor(self.nbytes),
        )


def update(machine: Machine, name: str, label: str, tensors: Tensors, *others: Tensors) -> Result:
    """One in-place operator, whose `others` are lists of partners."""
    ours, theirs = getattr(foreach, name), getattr(torch, f"_foreach_{name}")
    expected = [tensor.clone() for tensor in tensors]
    ours(tensors, *others)
    theirs(expected, *others)
    torch.testing.assert_close(tensors[:8], expected[:8])
    return Result(
        f"`{name}`, {label}",
        wall(lambda: ours(tensors, *others)),
        {f"`torch._foreach_{name}`": wall(lambda: theirs(tensors, *others))},
        machine.floor((2 + len(others)) * sum(tensor.nbytes for tensor in tensors)),
    )


def functions_and_slices(machine: Machine) -> Iterator[Result]:
    def random(shapes: Shapes) -> Tensors:
        return [torch.randn(shape, device=machine.device) for shape in shapes]

    name, shapes = ("GPT-2", _GPT2) if machine.on_gpu else ("16 of 2^21", CPU_MODELS["16 of 2^21"])
    yield update(machine, "maximum_", name, random(shapes), random(shapes))
    yield update(machine, "tanh_", name, random(shapes))
    if machine.on_gpu:
        # Repeating this overflows, which changes nothing in a GPU's speed.
        yield update(machine, "exp_", name, random(shapes))
    for count, rows in ((32, 1024), (256, 64)):
        halves = ([x[:, :512] for x in random([(rows, 1024)] * count)] for _ in range(2))
        yield update(machine, "add_", f"half the columns of {count} of {rows:,} x 1,024", *halves)


def large_models(machine: Machine) -> Iterator[Result]:
    yield Model(machine, _BILLION).step("`AdamW`, 1B float32")
    model = Model(machine, _BILLION, torch.bfloat16)
    yield model.step("`AdamW`, 1B bfloat16")
    # torch has neither of these, so its time is that of the plain step.
    yield model.step("the same, stochastic", precision="stochastic")
    yield model.step("the same, with masters", passes=15, precision="master")
    del model

    model = Model(machine, _GPT2)
    yield model.step("`AdamW` with an EMA, GPT-2", passes=9, ema_decay=0.999)
    yield model.step("`SGD` with momentum, GPT-2", "SGD", passes=5, options={"momentum": 0.9})
    yield model.step("`Adagrad`, GPT-2", "Adagrad", passes=5)
    for dtype in ("float32", "bfloat16"):
        model = Model(machine, _GPT2, getattr(torch, dtype), offset=1)
        yield model.step(f"`AdamW`, GPT-2 in {dtype}, unaligned gradients")


@torch.no_grad()
def results(machine: Machine) -> Iterator[Result]:
    for name, shapes in (GPU_MODELS if machine.on_gpu else CPU_MODELS).items():
        model = Model(machine, shapes)
        yield model.step(f"`AdamW`, {name}")
        yield model.step(f"`AdamW` with `max_grad_norm`, {name}", passes=8, max_grad_norm=1.0)
        yield from model.lists(name)
    yield from bench_muon.results(machine)
    yield from functions_and_slices(machine)
    if machine.on_gpu:
        yield from large_models(machine)
        for count in (2, 8, 32, 128, 512, 2048, 8192):
            model = Model(machine, [(2**25 // count,)] * count)
            result = model.step(f"2^25 elements in {count:,} tensors", passes=8, max_grad_norm=1.0)
            yield dataclasses.replace(result, point=("optim_sizes", count))
