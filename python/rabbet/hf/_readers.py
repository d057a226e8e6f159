"""Finds layers whose `weight` a model uses without calling the layer.

Once that weight is int8, such code fails, or computes without the scale. It is found in the
bytecode, since running a model needs inputs and can change it.
"""

import dis
import inspect
from collections.abc import Iterable

import torch

# Code that names one of these is written for integer weights too.
_GUARDS = {"int8", "is_floating_point"}
_HARMLESS = ("device", "shape")


def _weights_read_by(kind: type) -> set[str]:
    """Each `name` of a `name.weight` in the methods that run a module of transformers."""
    found: set[str] = set()
    if not kind.__module__.startswith("transformers.models."):
        return found
    for name, method in vars(kind).items():
        if not inspect.isfunction(method) or any(w in name for w in ("init", "reset", "resize")):
            continue
        words = [str(step.argval) for step in dis.get_instructions(inspect.unwrap(method))]
        if _GUARDS.isdisjoint(words):
            triples = zip(words, words[1:], words[2:], strict=False)
            found |= {a for a, b, c in triples if b == "weight" and c not in _HARMLESS}
    return found


def read_directly(model: torch.nn.Module, layers: Iterable[str]) -> list[str]:
    """The last parts of the names of those `layers` whose weight a module around them may read."""
    kinds = {name: type(module) for name, module in model.named_modules()}
    reads = {kind: _weights_read_by(kind) for kind in set(kinds.values())}
    found = set()
    for layer in layers:
        *owners, last = layer.split(".")
        around = (kinds[".".join(owners[:depth])] for depth in range(len(owners) + 1))
        if any(last in reads[kind] for kind in around):
            found.add(last)
    return sorted(found)
