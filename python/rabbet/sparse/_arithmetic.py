"""The operators behind a BsrMatrix's sums, multiples and products. See `_operators`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from rabbet import _C
from rabbet._core import arrays
from rabbet._core.parameters import Array, Real, Sizes
from rabbet._core.results import Result, gradients_of
from rabbet.sparse._operators import assemble_backward, gradient, private_operator


def _shortest(*buffers: Array) -> int:
    """Any of a matrix's arrays may have been cut to its blocks, and the others not yet."""
    smaller: Callable[[int, int], int] = sys.modules["torch"].sym_min
    return functools.reduce(smaller, [buffer.shape[0] for buffer in buffers])


def _blocks(call: Any, room: int) -> Result:
    return Result((room, *call.values.shape[1:]), call.values.dtype)


def _padded(blocks: Array, shape: Sizes) -> Array:
    """With zeros for the spare blocks of an array of this shape."""
    spare = shape[0] - blocks.shape[0]
    return sys.modules["torch"].nn.functional.pad(blocks, (0, 0, 0, 0, 0, spare))


def _room_of_sum(call: Any) -> int:
    return _shortest(call.columns, call.values) + _shortest(call.other_columns, call.other)


def _add_backward(
    grad_new_values: Array,
    new_offsets: Array,
    source_offsets: Array,
    sources: Array,
    columns: Array,
    subtracts: bool,
    values_shape: Sizes,
    other_shape: Sizes,
) -> tuple[Array, Array]:
    both = assemble_backward(grad_new_values, new_offsets, source_offsets, sources)
    room = sys.modules["torch"].sym_min(columns.shape[0], values_shape[0])
    for_other = -both[room:] if subtracts else both[room:]
    return _padded(both[:room], values_shape), _padded(for_other, other_shape)


@private_operator(
    {
        "new_offsets": lambda call: Result(call.offsets.shape, "int32"),
        "new_columns": lambda call: Result((_room_of_sum(call),), "int32"),
        "new_values": lambda call: _blocks(call, _room_of_sum(call)),
        "source_offsets": lambda call: Result((_room_of_sum(call) + 1,), "int32"),
        "sources": lambda call: Result((_room_of_sum(call),), "int32"),
    },
    label="BsrMatrix.__add__",
    gradient=gradient(_add_backward, of=("values", "other")),
)
def add(
    grid: Sizes,
    offsets: Array,
    columns: Array,
    values: Array | None,
    other_grid: Sizes,
    other_offsets: Array,
    other_columns: Array,
    other: Array | None,
    subtracts: bool,
) -> tuple[Array, Array, Array, Array, Array]:
    second = other_grid, other_offsets, other_columns, other
    return _C.sparse_add((grid, offsets, columns, values), second, subtracts)


def _add_values_backward(
    grad_out: Array, subtracts: bool, values_shape: Sizes, other_shape: Sizes
) -> tuple[Array, Array]:
    for_other = -grad_out if subtracts else grad_out
    return _padded(grad_out, values_shape), _padded(for_other, other_shape)


@private_operator(
    {"out": lambda call: _blocks(call, _shortest(call.columns, call.values, call.other))},
    label="BsrMatrix.__add__",
    gradient=gradient(_add_values_backward, of=("values", "other")),
)
def add_values(
    grid: Sizes, offsets: Array, columns: Array, values: Array, other: Array, subtracts: bool
) -> Array:
    """For two matrices of one structure."""
    return _C.sparse_add_values((grid, offsets, columns, values), other, subtracts)


def _scale_backward(
    grad_out: Array,
    grid: Sizes,
    offsets: Array,
    columns: Array,
    values: Array,
    factor: Array | None,
    number: Real,
    divides: bool,
    for_factor: bool,
) -> tuple[Array, Array | None]:
    torch = sys.modules["torch"]
    grad = scale(grid, offsets, columns, grad_out, factor, number, divides)
    if factor is None or not for_factor:
        return _padded(grad, values.shape), None
    # The spare blocks of `values` are not initialised.
    room = grad_out.shape[0]
    count = arrays.move_beside(offsets, grad_out)[-1]
    is_real = (torch.arange(room, device=grad_out.device) < count)[:, None, None]
    wide = torch.promote_types(values.dtype, torch.float32)
    total = (grad_out.to(wide) * values[:room]).where(is_real, 0).sum(dtype=factor.dtype)
    return _padded(grad, values.shape), -total / factor / factor if divides else total


@private_operator(
    {"out": lambda call: _blocks(call, _shortest(call.columns, call.values))},
    label="BsrMatrix.__mul__",
    gradient=gradient(_scale_backward, of=("values", "factor")),
)
def scale(
    grid: Sizes,
    offsets: Array,
    columns: Array,
    values: Array | None,
    factor: Array | None,
    number: Real,
    divides: bool,
) -> Array:
    """By `factor`, or without one by `number`."""
    alpha = number if factor is None else factor
    return _C.sparse_scale((grid, offsets, columns, values), alpha, divides)


@private_operator(
    gradients_of("values", "other"), label="BsrMatrix.__matmul__", is_backward=True, traceable=False
)
def product_backward(
    grad_new_values: Array,
    new_offsets: Array,
    new_columns: Array,
    grid: Sizes,
    offsets: Array,
    columns: Array,
    values: Array,
    other_grid: Sizes,
    other_offsets: Array,
    other_columns: Array,
    other: Array,
    for_values: bool,
    for_other: bool,
) -> tuple[Array | None, Array | None]:
    return _C.sparse_product_backward(
        ((grid[0], other_grid[1]), new_offsets, new_columns, grad_new_values),
        (grid, offsets, columns, values),
        (other_grid, other_offsets, other_columns, other),
        for_values,
        for_other,
    )


@private_operator(
    dict.fromkeys(["new_offsets", "new_columns", "new_values"], lambda _call: None),
    label="BsrMatrix.__matmul__",
    gradient=gradient(product_backward, of=("values", "other")),
    traceable=False,
)
def product(
    grid: Sizes,
    offsets: Array,
    columns: Array,
    values: Array | None,
    other_grid: Sizes,
    other_offsets: Array,
    other_columns: Array,
    other: Array | None,
) -> tuple[Array, Array, Array]:
    factors = (grid, offsets, columns, values), (other_grid, other_offsets, other_columns, other)
    new_offsets, count = _C.sparse_count_product(*factors)
    new_columns, new_values = _C.sparse_product(*factors, new_offsets, count)
    return new_offsets, new_columns, new_values
