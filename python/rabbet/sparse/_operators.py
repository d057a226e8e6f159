"""The operators behind BsrMatrix and AssemblyPlan, which take the objects' arrays one by one.

A matrix is `grid, offsets, columns, values`, and a plan is `offsets, source_offsets, sources`. The
kernels trust those index arrays, so the operators are private, in `torch.ops.rabbet` too.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from rabbet import _C
from rabbet._core import arrays
from rabbet._core.declaration import Gradient, operator
from rabbet._core.parameters import Array, Size, Sizes
from rabbet._core.results import Describe, Result, last_size

private_operator = functools.partial(operator, name="_sparse_{}")
# A NumPy matrix may be a constant in a product with a tensor.
gradient = functools.partial(Gradient, allows_constants=True, allows_create_graph=False)


def _indices(*shape: int) -> Result:
    return Result(shape, "int32")


def _blocks(values: Array, room: int) -> Result:
    """Room for blocks like those of `values`, which is [n] or [..., br, bc]."""
    return Result((room, *(values.shape[-2:] if values.ndim >= 3 else (1, 1))), values.dtype)


def _room(call: Any) -> int:
    """One of a matrix's two arrays may have been cut to its blocks, and the other not yet."""
    columns = call.columns.shape[0]
    return (
        columns
        if call.values is None
        else sys.modules["torch"].sym_min(columns, call.values.shape[0])
    )


def _mask(grid: Sizes | None, offsets: Array | None, columns: Array | None) -> Any:
    return None if grid is None else (grid, offsets, columns, None)


_STRUCTURE: dict[str, Describe] = {
    "offsets": lambda call: _indices(call.grid[0] + 1),
    "columns": lambda call: _indices(call.rows.shape[0]),
}
_FIRST_OUTSIDE: dict[str, Describe] = {
    "first_outside": lambda call: _indices() if call.strict else None
}


@private_operator(
    {"grad_values": lambda call: _blocks(call.grad_blocks, call.sources.shape[0])},
    label="AssemblyPlan.assemble",
    is_backward=True,
)
def assemble_backward(
    grad_blocks: Array, offsets: Array, source_offsets: Array, sources: Array
) -> Array:
    return _C.sparse_assemble_backward(grad_blocks, (offsets, source_offsets, sources))


@private_operator(
    {
        **_STRUCTURE,
        "blocks": lambda call: (
            None if call.values is None else _blocks(call.values, call.rows.shape[0])
        ),
        "source_offsets": lambda call: _indices(call.rows.shape[0] + 1) if call.with_map else None,
        "sources": lambda call: _indices(call.rows.shape[0]) if call.with_map else None,
        **_FIRST_OUTSIDE,
    },
    gradient=gradient(assemble_backward, of=("values",)),
)
def from_triplets(
    rows: Array,
    cols: Array,
    values: Array | None,
    grid: Sizes,
    count: Array | Size | None,
    prune_zeros: bool,
    mask_grid: Sizes | None,
    mask_offsets: Array | None,
    mask_columns: Array | None,
    strict: bool,
    with_map: bool,
) -> tuple[Array, Array, Array | None, Array | None, Array | None, Array | None]:
    """A gradient needs `with_map`."""
    mask = _mask(mask_grid, mask_offsets, mask_columns)
    return _C.sparse_from_triplets(
        rows, cols, values, grid, count, prune_zeros, mask, strict, with_map
    )


@private_operator(
    {
        **_STRUCTURE,
        "source_offsets": lambda call: _indices(call.rows.shape[0] + 1),
        "sources": lambda call: _indices(call.rows.shape[0]),
        **_FIRST_OUTSIDE,
    }
)
def plan(
    rows: Array,
    cols: Array,
    grid: Sizes,
    count: Array | Size | None,
    mask_grid: Sizes | None,
    mask_offsets: Array | None,
    mask_columns: Array | None,
    strict: bool,
) -> tuple[Array, Array, Array, Array, Array | None]:
    return _C.sparse_plan(
        rows, cols, grid, count, _mask(mask_grid, mask_offsets, mask_columns), strict
    )


@private_operator(
    {
        "offsets": lambda call: _indices(call.nodes + 1),
        "columns": lambda call: _indices(call.cells.numel() * last_size(call.cells)),
        "source_offsets": lambda call: _indices(call.cells.numel() * last_size(call.cells) + 1),
        "sources": lambda call: _indices(call.cells.numel() * last_size(call.cells)),
    }
)
def plan_elements(cells: Array, nodes: Size) -> tuple[Array, Array, Array, Array]:
    return _C.sparse_plan_elements(cells, nodes)


def _assembled(call: Any) -> Result:
    k = call.element_nodes
    scalars = k > 0 and tuple(call.values.shape) == (call.sources.shape[0] // k // k, k, k)
    return (
        Result((call.room, 1, 1), call.values.dtype) if scalars else _blocks(call.values, call.room)
    )


@private_operator(
    {"blocks": _assembled},
    label="AssemblyPlan.assemble",
    gradient=gradient(assemble_backward, of=("values",)),
)
def assemble(
    values: Array,
    offsets: Array,
    source_offsets: Array,
    sources: Array,
    element_nodes: int,
    room: Size,
    out: Array | None = None,
) -> Array:
    return _C.sparse_assemble(values, (offsets, source_offsets, sources), element_nodes, room, out)


@private_operator(
    {"grad_values": lambda call: Result(call.values_shape, call.grad_new_values.dtype)},
    label="BsrMatrix.transpose",
    is_backward=True,
)
def transpose_backward(
    grad_new_values: Array, new_offsets: Array, source: Array, values_shape: Sizes
) -> Array:
    return _C.sparse_transpose_backward(grad_new_values, new_offsets, source, values_shape[0])


@private_operator(
    {
        "new_offsets": lambda call: _indices(call.grid[1] + 1),
        "new_columns": lambda call: _indices(_room(call)),
        "new_values": lambda call: (
            None
            if call.values is None
            else Result((_room(call), *call.values.shape[:0:-1]), call.values.dtype)
        ),
        "source": lambda call: _indices(_room(call)) if call.with_source else None,
    },
    label="BsrMatrix.transpose",
    gradient=gradient(transpose_backward, of=("values",)),
)
def transpose(
    grid: Sizes, offsets: Array, columns: Array, values: Array | None, with_source: bool
) -> tuple[Array, Array, Array | None, Array | None]:
    """A gradient needs `with_source`."""
    return _C.sparse_transpose((grid, offsets, columns, values), with_source)


@private_operator(
    {
        "grad_values": lambda call: (
            Result(call.values.shape, call.values.dtype) if call.for_values else None
        ),
        "grad_x": lambda call: Result(call.x.shape, call.x.dtype) if call.for_x else None,
    },
    label="BsrMatrix.__matmul__",
    is_backward=True,
)
def multiply_backward(
    grad_out: Array,
    x: Array,
    grid: Sizes,
    offsets: Array,
    columns: Array,
    values: Array,
    for_values: bool,
    for_x: bool,
) -> tuple[Array | None, Array | None]:
    return _C.sparse_multiply_backward(
        grad_out, (grid, offsets, columns, values), x, for_values, for_x
    )


@private_operator(
    {
        "out": lambda call: Result(
            (call.grid[0] * call.values.shape[1], *call.x.shape[1:]), call.x.dtype
        )
    },
    label="BsrMatrix.__matmul__",
    gradient=gradient(multiply_backward, of=("values", "x")),
)
def multiply(x: Array, grid: Sizes, offsets: Array, columns: Array, values: Array | None) -> Array:
    return _C.sparse_multiply((grid, offsets, columns, values), x)


def _places(like: Array, offsets: Array, columns: Array, room: int) -> tuple[Array, Array, Array]:
    """The row and the column of each of `room` blocks, and whether it is real, with no wait.

    A spare block is given row and column 0, since its own column is not initialised.
    """
    torch = sys.modules["torch"]
    offsets, columns = (arrays.move_beside(array, like) for array in (offsets, columns))
    index = torch.arange(room, dtype=torch.int32, device=like.device)
    is_real = index < offsets[-1]
    rows = torch.searchsorted(offsets, index, right=True) - 1
    columns = torch.nn.functional.pad(columns, (0, room - columns.shape[0]))
    return rows.where(is_real, 0), columns.where(is_real, 0), is_real


def _to_dense_backward(
    grad_out: Array, grid: Sizes, offsets: Array, columns: Array, values_shape: Sizes
) -> Array:
    if grad_out.numel() == 0:
        return grad_out.new_zeros(values_shape)
    room, height, width = values_shape
    rows, cols, is_real = _places(grad_out, offsets, columns, room)
    blocks = grad_out.reshape(grid[0], height, grid[1], width)[rows, :, cols, :]
    return blocks.where(is_real[:, None, None], 0)


@private_operator(
    {
        "out": lambda call: Result(
            (call.grid[0] * call.values.shape[1], call.grid[1] * call.values.shape[2]),
            call.values.dtype,
        )
    },
    label="BsrMatrix.to_dense",
    gradient=gradient(_to_dense_backward, of=("values",)),
)
def to_dense(grid: Sizes, offsets: Array, columns: Array, values: Array | None) -> Array:
    return _C.sparse_to_dense((grid, offsets, columns, values))


def _diagonal_blocks_backward(
    grad_out: Array, offsets: Array, columns: Array, values_shape: Sizes
) -> Array:
    if grad_out.numel() == 0:
        return grad_out.new_zeros(values_shape)
    rows, cols, is_real = _places(grad_out, offsets, columns, values_shape[0])
    return grad_out[rows].where((is_real & (rows == cols))[:, None, None], 0)


@private_operator(
    {"out": lambda call: _blocks(call.values, call.grid[0])},
    label="BsrMatrix.diagonal_blocks",
    gradient=gradient(_diagonal_blocks_backward, of=("values",)),
)
def diagonal_blocks(grid: Sizes, offsets: Array, columns: Array, values: Array | None) -> Array:
    return _C.sparse_diagonal_blocks((grid, offsets, columns, values))
