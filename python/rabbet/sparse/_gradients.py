"""Ties results to their inputs in PyTorch's autograd graph. The backward passes are in C++."""

from typing import Any, TypeAlias

from rabbet import _C
from rabbet._core.arrays import Array
from rabbet._torch import hook as _torch_hook

Operand: TypeAlias = tuple[Any, Array, Array, Array]
"""A matrix as C++ takes it: grid, offsets, columns and values."""

Needed: TypeAlias = tuple[bool, ...]


def spread(computed: Any, present: Needed) -> list[Array | None]:
    """From what C++ returns, one array or a tuple of them, to a list with None for those absent."""
    arrays = iter(computed if isinstance(computed, tuple) else [computed])
    return [next(arrays) if there else None for there in present]


def assembled(blocks: Array, values: Array, plan: tuple[Array, Array, Array]) -> Array:
    shape = values.shape

    def backward(grad: Array, _needed: Needed) -> list[Array]:
        return [_C.sparse_assemble_backward(grad, plan).view(shape)]

    return _torch_hook.operators.with_backward(blocks, (values,), backward)


def transposed(blocks: Array, values: Array, offsets: Array, source: Array) -> Array:
    room = len(values)

    def backward(grad: Array, _needed: Needed, source: Array) -> list[Array]:
        return [_C.sparse_transpose_backward(grad, offsets, source, room)]

    return _torch_hook.operators.with_backward(blocks, (values,), backward, source)


def multiplied(product: Array, matrix: Operand, x: Array) -> Array:
    structure, values = matrix[:3], matrix[3]

    def backward(grad: Array, needed: Needed, values: Array, x: Array) -> list[Array | None]:
        return spread(_C.sparse_multiply_backward(grad, (*structure, values), x, *needed), needed)

    return _torch_hook.operators.with_backward(product, (values, x), backward, values, x)
