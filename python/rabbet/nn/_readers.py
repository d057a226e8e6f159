"""Finds layers whose `weight` a model uses without calling the layer.

Once that weight is quantised, such code fails, or computes with the raw integers. It is found in
the bytecode, since running a model needs inputs and can change it.
"""

import dis
import inspect
import types
from collections.abc import Collection, Iterable, Iterator

from torch import nn

# Code that names one of these is written for integer weights too.
_GUARDS = {"int8", "is_floating_point"}
# Stands for a layer that the code reaches through an index or a loop, and so does not name.
_ANY_ITEM = "*"
_CONTAINERS = nn.ModuleList | nn.ModuleDict | nn.Sequential


def read_directly(model: nn.Module, layers: Iterable[str], unchanged: Collection[str]) -> list[str]:
    """Those of the named `layers` whose weight a module around them may read.

    Args:
        unchanged: The attributes of a weight, such as `"device"`, that stay right when it is
            quantised. Reading only these does not count.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    reads = {kind: _weights_read_by(kind, unchanged) for kind in set(map(type, modules.values()))}
    found = []
    for layer in layers:
        *path, last = layer.split(".")
        around = [modules[".".join(path[:depth])] for depth in range(len(path) + 1)]
        is_item = isinstance(around[-1], _CONTAINERS)
        if any(last in reads[type(module)] for module in around) or (
            is_item and any(_ANY_ITEM in reads[type(module)] for module in around[-2:])
        ):
            found.append(layer)
    return found


def _weights_read_by(kind: type, unchanged: Collection[str]) -> set[str]:
    """Each `name` of a `name.weight` in the methods that run a module of this class."""
    found: set[str] = set()
    for steps in _running_code(kind):
        words = [str(step.argval) for step in steps]
        if _GUARDS.isdisjoint(words):
            found |= {
                str(owner.argval) if owner.opname == "LOAD_ATTR" else _ANY_ITEM
                for owner, word, following in zip(steps, words[1:], words[2:], strict=False)
                if word == "weight" and following not in unchanged and not _is_self(owner)
            }
    return found


def _is_self(step: dis.Instruction) -> bool:
    # From Python 3.13, one instruction can load two variables.
    return bool((step.argval[-1] if isinstance(step.argval, tuple) else step.argval) == "self")


def _running_code(kind: type) -> Iterator[list[dis.Instruction]]:
    """The instructions of `forward`, and of each method or property that it leads to."""
    # peft's wrappers are judged by their kind, where the layers are chosen.
    bases = [b for b in kind.__mro__ if b is not nn.Module and not b.__module__.startswith("peft.")]
    pending = ["forward"]
    for base in bases:
        # The modules of transformers call each other's methods too, and not only `forward`.
        if base.__module__.startswith("transformers.models."):
            pending += [
                n for n in vars(base) if not any(w in n for w in ("init", "reset", "resize"))
            ]
    seen = set()
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        for base in bases:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                for code in _with_nested(inspect.unwrap(function).__code__):
                    pending += code.co_names
                    yield [s for s in dis.get_instructions(code) if s.opname != "EXTENDED_ARG"]


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of its comprehensions, lambdas and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
