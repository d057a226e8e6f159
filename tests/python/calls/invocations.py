"""The public functions that the small calls reach, with their arguments, for a test to spoil."""

import dataclasses
import inspect
import sys
from collections.abc import Callable

import numpy as np
import torch

import rabbet

FAMILIES = (rabbet.mhc, rabbet.quant, rabbet.bits, rabbet.sparse, rabbet.foreach)
_EXPORTED = [getattr(family, name) for family in FAMILIES for name in family.__all__]
PUBLIC_FUNCTIONS = [
    *filter(inspect.isfunction, _EXPORTED),
    rabbet.sparse.AssemblyPlan.assemble,
    rabbet.sparse.BsrMatrix.__matmul__,
]
_BY_CODE = {inspect.unwrap(function).__code__: function for function in PUBLIC_FUNCTIONS}


def is_array(value):
    return hasattr(value, "__dlpack__") and not isinstance(value, np.generic | type)


def on_host(value):
    """Copies of every array and number that a result or an argument holds."""
    if isinstance(value, rabbet.sparse.BsrMatrix):
        return on_host([value.offsets, value.columns, value.values])
    if isinstance(value, rabbet.sparse.AssemblyPlan):
        return on_host([value.source_offsets, value.sources])
    if isinstance(value, list | tuple):
        return [array for item in value for array in on_host(item)]
    if isinstance(value, torch.Tensor):
        return [value.detach().cpu().numpy().copy()]
    if is_array(value):
        return [value.copy() if isinstance(value, np.ndarray) else value.get()]
    return [np.array(value)] if isinstance(value, int | float) else []


@dataclasses.dataclass(frozen=True)
class Invocation:
    function: Callable
    arguments: dict

    def arrays(self):
        """By name; the first of a list stands for the list."""
        firsts = {k: v[0] if isinstance(v, list) else v for k, v in self.arguments.items()}
        return {name: value for name, value in firsts.items() if is_array(value)}

    def replacing(self, **values):
        arguments = dict(self.arguments)
        for name, value in values.items():
            listed = isinstance(arguments[name], list) and name in self.arrays()
            arguments[name] = [value, *arguments[name][1:]] if listed else value
        return Invocation(self.function, arguments)

    def __call__(self):
        """The result, or for an update in place its first argument."""
        result = self.function(**self.arguments)
        return next(iter(self.arguments.values())) if result is None else result


def invocations(call, put=np.array):
    """What `call` does with arrays that `put` makes, leaving out calls within calls."""
    found, outermost = [], None

    def watch(frame, event, _result):
        nonlocal outermost
        if event == "return" and frame is outermost:
            outermost = None
        elif event == "call" and outermost is None and frame.f_code in _BY_CODE:
            outermost = frame
            found.append(Invocation(_BY_CODE[frame.f_code], dict(frame.f_locals)))

    arrays = [put(array) for array in call.arrays()]
    sys.setprofile(watch)
    try:
        call(*arrays)
    finally:
        sys.setprofile(None)
    return found
