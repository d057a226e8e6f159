"""Norms and clipping over a list that may span devices; C++ takes one device at a time."""

from collections.abc import Sequence
from typing import Any

from rabbet import _C
from rabbet._core import arrays
from rabbet._core.arrays import Array


def _indices_by_device(tensors: Sequence[Array]) -> list[list[int]]:
    groups: dict[tuple[int, int], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault(tuple(tensor.__dlpack_device__()), []).append(index)
    return list(groups.values())


def norm(tensors: Any, ord: float, *, total: bool) -> Array:
    result = _C.foreach_norm(tensors, ord, total)
    if result is not NotImplemented:
        return result

    groups = _indices_by_device(tensors)
    parts = [_C.foreach_norm([tensors[i] for i in group], ord, False) for group in groups]
    moved = {
        index: part[place : place + 1]
        for group, part in zip(
            groups, [arrays.move_beside(part, parts[0]) for part in parts], strict=True
        )
        for place, index in enumerate(group)
    }
    # Each norm is its own norm, so one more call puts them in order, or together, in one dtype.
    norms = [moved[index] for index in range(len(tensors))]
    return _C.foreach_norm(norms, ord if total else 1, total)


def clip(grads: Any, total_norm: Array, max_norm: float) -> None:
    if _C.foreach_clip_(grads, total_norm, max_norm) is not NotImplemented:
        return
    for group in _indices_by_device(grads):
        beside = arrays.move_beside(total_norm, grads[group[0]])
        _C.foreach_clip_([grads[i] for i in group], beside, max_norm)
