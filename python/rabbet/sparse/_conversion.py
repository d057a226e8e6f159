"""BsrMatrix from the matrices of other libraries, and from a diagonal."""

import operator
import sys
from typing import Any

import numpy as np

from rabbet._core import arrays
from rabbet._core.arrays import Array
from rabbet._core.dtypes import FLOATS, INTEGERS, dtype_name
from rabbet.sparse._assembly import from_triplets, plan
from rabbet.sparse._matrix import BsrMatrix

__all__ = ["from_diagonal", "from_scipy", "from_torch"]


def _check_dtype(op: str, name: str, dtype: Any) -> None:
    if dtype_name(dtype) not in FLOATS + INTEGERS:
        raise TypeError(
            f"{op}: {name} has dtype {dtype}; expected a float or signed integer dtype."
        )


def _labels(offsets: Array, count: int) -> Array:
    """For each of `count` items, which of the lists that `offsets` bounds it is in."""
    with arrays.library_of(offsets) as library:
        return library.searchsorted(offsets, arrays.count_beside(count, offsets), side="right") - 1


def from_diagonal(blocks: Array) -> BsrMatrix:
    """The block diagonal matrix of a copy of `blocks`, on the grid (n, n).

    Args:
        blocks: [n] or [n, br, bc] of a float or signed integer dtype.
    """
    op = "rabbet.sparse.from_diagonal"
    blocks = arrays.own_kind(op, "blocks", blocks)
    _check_dtype(op, "blocks", blocks.dtype)
    if blocks.ndim not in (1, 3) or 0 in blocks.shape[1:] or len(blocks) >= 2**31:
        raise ValueError(
            f"{op}: blocks has shape {tuple(blocks.shape)}; expected (n,) or (n, br, bc), with n "
            "below 2^31, and br and bc at least 1."
        )
    index = arrays.count_beside(len(blocks), blocks)
    return from_triplets(index, index, blocks, (len(blocks), len(blocks)))


def from_scipy(matrix: Any, block_shape: tuple[int, int] | None = None) -> BsrMatrix:
    """A copy of a SciPy matrix in NumPy arrays, or of a cupyx one on its GPU. Stored zeros stay.

    Args:
        matrix: A 2-D sparse array or matrix of any format.
        block_shape: Must divide the shape. Defaults to a BSR matrix's own, otherwise (1, 1).
    """
    op = "rabbet.sparse.from_scipy"
    libraries = map(sys.modules.get, ["scipy.sparse", "cupyx.scipy.sparse"])
    if not any(library and library.issparse(matrix) for library in libraries):
        raise TypeError(
            f"{op}: matrix is of type {type(matrix).__name__}; expected a SciPy sparse array."
        )
    _check_dtype(op, "matrix", matrix.dtype)
    if len(matrix.shape) != 2:
        raise ValueError(f"{op}: matrix has shape {matrix.shape}; expected two axes.")
    own_blocks = matrix.blocksize if matrix.format == "bsr" else (1, 1)
    block_shape = own_blocks if block_shape is None else block_shape
    if np.shape(block_shape) != (2,) or any(
        side < 1 or size % side for size, side in zip(matrix.shape, block_shape, strict=True)
    ):
        raise ValueError(
            f"{op}: block_shape is {block_shape}; expected two sizes that divide {matrix.shape}."
        )

    height, width = map(operator.index, block_shape)
    grid = (matrix.shape[0] // height, matrix.shape[1] // width)
    if matrix.format == "bsr" and (height, width) == own_blocks:
        count = matrix.indptr[-1]
        rows = _labels(matrix.indptr, count)
        return from_triplets(rows, matrix.indices[:count], matrix.data[:count], grid)
    entries = matrix.tocoo()
    if (height, width) == (1, 1):
        return from_triplets(entries.row, entries.col, entries.data, grid)

    # The values are themselves a matrix, with a row for each block and a column for each place in
    # it. Assembling that one takes memory for the entries, not for a whole block for each.
    with arrays.library_of(entries.data) as library:
        blocks = plan(entries.row // height, entries.col // width, grid)
        count = blocks._structure.count()
        block_of = library.empty(len(entries.data), np.int32)
        block_of[blocks.sources] = _labels(blocks.source_offsets, len(block_of))
        place = entries.row % height * width + entries.col % width
    values = from_triplets(block_of, place, entries.data, (count, height * width)).to_dense()
    return BsrMatrix._make_whole(blocks._structure, values.reshape(count, height, width))


def from_torch(tensor: Any) -> BsrMatrix:
    """A copy of a sparse tensor, on its device and with its blocks. Gradients flow back to it.

    Args:
        tensor: Of layout COO, CSR or BSR, with two axes.
    """
    op = "rabbet.sparse.from_torch"
    layout = str(tensor.layout) if arrays.is_tensor(tensor) else None
    if layout not in ("torch.sparse_coo", "torch.sparse_csr", "torch.sparse_bsr"):
        found = f"has layout {layout}" if layout else f"is of type {type(tensor).__name__}"
        raise TypeError(
            f"{op}: tensor {found}; expected a sparse COO, CSR or BSR tensor, such as "
            "to_sparse_csr() gives."
        )
    _check_dtype(op, "tensor", tensor.dtype)
    if tensor.ndim != 2 or tensor.sparse_dim() != 2:
        raise ValueError(
            f"{op}: tensor has shape {tuple(tensor.shape)}, with {tensor.sparse_dim()} sparse "
            "axes; expected two axes, both sparse."
        )
    if layout == "torch.sparse_coo":
        tensor = tensor.coalesce()
        rows, cols = tensor.indices()
    else:
        cols = tensor.col_indices()
        rows = _labels(tensor.crow_indices(), len(cols))
    values = tensor.values()
    height, width = values.shape[1:] or (1, 1)
    return from_triplets(rows, cols, values, (tensor.shape[0] // height, tensor.shape[1] // width))
