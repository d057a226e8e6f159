import dataclasses
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    function: Callable
    """From arrays to one array or a tuple of them."""
    inputs: tuple
    """A shape and a dtype for each array."""
    mutates: bool = False
    differentiable: bool = False

    def arrays(self, seed=0):
        rng = np.random.default_rng(seed)
        return [
            (
                rng.uniform(0.5, 2, shape) * rng.choice([1, 1, -1], shape)
                if "float" in dtype
                else rng.integers(0, 20, shape)
            ).astype(dtype)
            for shape, dtype in self.inputs
        ]

    def __call__(self, *arrays):
        result = self.function(*arrays)
        return list(result) if isinstance(result, tuple | list) else [result]


FLOAT = ((6, 40), "float32")
