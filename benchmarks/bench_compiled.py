"""`generate` with a static cache. transformers compiles both models for it, which takes minutes."""

from collections.abc import Iterator
from typing import Any

import torch

from bench_models import LLAMA, compare, generated_token, has_room, quantized, random_model
from machine import Machine
from timing import Result, Timing


def compiled_token(model: Any) -> Timing:
    torch.compiler.reset()
    return generated_token(model, cache_implementation="static")


@torch.no_grad()
def results(machine: Machine) -> Iterator[Result]:
    if has_room(machine):
        model = random_model(LLAMA, machine.device)
        work = "Llama-3-8B, int8: a token of `generate` with a static cache"
        yield compare(work, compiled_token, quantized(model, "int8"), model)
