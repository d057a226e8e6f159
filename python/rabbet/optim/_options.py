"""Options as Python's own types, since `torch.load(weights_only=True)` refuses any others."""

import numbers
from collections.abc import Collection, MutableSequence, Sequence
from typing import Any

import numpy as np


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | complex) or not isinstance(value, numbers.Number):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)  # type: ignore[arg-type]


def plain_group(group: dict[str, Any], options: Collection[str]) -> dict[str, Any]:
    """A copy in which NumPy's and config libraries' numbers are plain, as are lists of them.

    Only lists under the names in `options` are converted, as other keys may hold anything. Tensors
    and NumPy arrays stay, because their owner may change them in place.
    """

    def convert(name: str, value: Any) -> Any:
        if name in options and isinstance(value, Sequence) and not isinstance(value, str):
            kind = list if isinstance(value, MutableSequence) else tuple
            return kind(map(_plain, value))
        return _plain(value)

    return {name: convert(name, value) for name, value in group.items()}


def group_to_save(group: dict[str, Any], options: Collection[str]) -> dict[str, Any]:
    """As `plain_group`, and with the present values of NumPy arrays that hold options."""
    arrays = {
        name: value.item() if value.size == 1 else value.tolist()
        for name, value in group.items()
        if isinstance(value, np.ndarray) and (name in options or value.ndim == 0)
    }
    return plain_group(group | arrays, options)
