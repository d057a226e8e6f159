"""The ways to build a BsrMatrix."""

import operator
from typing import Any

import numpy as np

from rabbet import _C
from rabbet._core.arrays import Array
from rabbet._torch import hook as _torch_hook
from rabbet.sparse import _gradients
from rabbet.sparse._matrix import BsrMatrix
from rabbet.sparse._storage import Buffer, Structure


def _mask_operand(op: str, mask: BsrMatrix | None) -> tuple[Any, ...] | None:
    if mask is None:
        return None
    if not isinstance(mask, BsrMatrix):
        raise TypeError(f"{op}: mask is of type {type(mask).__name__}; expected a BsrMatrix.")
    return mask._operand(with_values=False)


def _structure(op: str, grid: Any, parts: tuple[Array, ...], *, strict: bool) -> Structure:
    """From what C++ returns: offsets and columns first, and when strict the verdict last."""
    sizes = (operator.index(grid[0]), operator.index(grid[1]))
    if strict and (position := int(parts[-1])) >= 0:
        raise IndexError(f"{op}: triplet {position} lies past the grid {sizes}.")
    return Structure(sizes, parts[0], parts[1])


def from_triplets(
    rows: Array,
    cols: Array,
    values: Array | None,
    grid: tuple[int, int],
    *,
    count: int | Array | None = None,
    prune_zeros: bool = False,
    mask: BsrMatrix | None = None,
    strict: bool = False,
) -> BsrMatrix:
    """Sum (row, column, block) triplets, in any order and with repeats, into a matrix.

    Repeats are summed in input order, in float32 for 16-bit floats and otherwise in their own type,
    and every device and thread count gives the same bits. A triplet with a negative index, or one
    past the grid, is skipped.

    Args:
        rows: int32 or int64 [n], in blocks; n is below 2^31.
        cols: Likewise.
        values: [n] or [n, br, bc] of a float or signed integer dtype; `None` for a structure alone.
        grid: (block rows, block columns), each below 2^31.
        count: Only this many triplets are real. An int, or a one-element array that is read on the
            device, so that a CUDA graph follows it. Clamped to 0..n.
        prune_zeros: Skip triplets whose block is all zero. A sum that cancels is still stored.
        mask: A matrix of the same grid. Only triplets that fall on one of its blocks are kept.
        strict: Wait for the device, and raise `IndexError` for a real triplet past the grid.
    """
    op = "rabbet.sparse.from_triplets"
    tracked = _torch_hook.needs_gradient(values)
    parts = _C.sparse_from_triplets(
        rows, cols, values, grid, count, prune_zeros, _mask_operand(op, mask), strict, tracked
    )
    structure = _structure(op, grid, parts, strict=strict)
    blocks = None if values is None else parts[2]
    if tracked:
        blocks = _gradients.assembled(blocks, values, (parts[0], parts[3], parts[4]))
    return BsrMatrix._make(structure, blocks, pinned=structure.replayed)


class AssemblyPlan:
    """Triplet positions, sorted once by `plan` or `plan_elements` for many sets of values.

    Block i is the sum of the triplets `sources[source_offsets[i]:source_offsets[i + 1]]`.
    """

    __slots__ = ("__weakref__", "_element_nodes", "_source_offsets", "_sources", "_structure")

    _structure: Structure
    _source_offsets: Buffer
    _sources: Array
    _element_nodes: int
    """0 unless it is from `plan_elements`."""

    def __init__(self) -> None:
        raise TypeError("rabbet.sparse.AssemblyPlan: build one with rabbet.sparse.plan.")

    def _fill(
        self, structure: Structure, source_offsets: Array, sources: Array, element_nodes: int = 0
    ) -> None:
        self._structure = structure
        self._element_nodes = element_nodes
        self._source_offsets = Buffer(source_offsets, pinned=structure.replayed)
        self._sources = sources

    @property
    def source_offsets(self) -> Array:
        """int32 [nnzb + 1]. Waits for the device."""
        return self._source_offsets.read(self._structure.count() + 1)

    @property
    def sources(self) -> Array:
        """int32 positions of the triplets that were not skipped. Waits for the device."""
        return self._sources[: int(self.source_offsets[-1])]

    def assemble(self, values: Array, *, out: BsrMatrix | None = None) -> BsrMatrix:
        """What `from_triplets` gives for these values, in one pass.

        Args:
            values: [n] or [n, br, bc]; from `plan_elements`, also [E, k, k] or [E, k, k, br, bc].
            out: A matrix from this plan, of the same dtype and block shape. It is overwritten and
                returned, nothing is allocated, and there is no gradient.
        """
        op = "rabbet.sparse.AssemblyPlan.assemble"
        structure = self._structure
        capturing = _C.is_capturing(structure.offsets)
        source_offsets = self._source_offsets.use(capturing=capturing)
        arrays = (structure.offsets, source_offsets, self._sources)
        operands = (values, arrays, self._element_nodes, structure.room)
        if out is None:
            blocks = _C.sparse_assemble(*operands, None)
            if _torch_hook.needs_gradient(values):
                blocks = _gradients.assembled(blocks, values, arrays)
            return BsrMatrix._make(structure, blocks, pinned=capturing or structure.replayed)

        if not isinstance(out, BsrMatrix):
            raise TypeError(f"{op}: out is of type {type(out).__name__}; expected a BsrMatrix.")
        if out._structure is not structure or out._values is None:
            raise ValueError(f"{op}: out is {out}; expected a matrix that this plan assembled.")
        _C.sparse_assemble(*operands, out._values.use(capturing=capturing))
        return out

    def __getstate__(self) -> dict[str, Any]:
        own = {"source_offsets": self.source_offsets, "sources": self._sources}
        return self._structure.to_state() | own | {"element_nodes": self._element_nodes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fill(
            Structure.from_state(state),
            state["source_offsets"],
            state["sources"],
            state.get("element_nodes", 0),
        )

    def __repr__(self) -> str:
        return f"AssemblyPlan(grid={self._structure.grid}, triplets={len(self._sources)})"


def plan(
    rows: Array,
    cols: Array,
    grid: tuple[int, int],
    *,
    count: int | Array | None = None,
    mask: BsrMatrix | None = None,
    strict: bool = False,
) -> AssemblyPlan:
    """Sort triplet positions once, for many assemblies. The arguments are `from_triplets`'s."""
    op = "rabbet.sparse.plan"
    parts = _C.sparse_plan(rows, cols, grid, count, _mask_operand(op, mask), strict)
    made = AssemblyPlan.__new__(AssemblyPlan)
    made._fill(_structure(op, grid, parts, strict=strict), parts[2], parts[3])
    return made


def plan_elements(cells: Array, nodes: int) -> AssemblyPlan:
    """`plan` for a mesh: the triplets `(cells[e, i], cells[e, j])` in the order e, i, j.

    They are never stored. The plan's `assemble` takes the elements' matrices, as [E, k, k] or
    [E, k, k, br, bc].

    Args:
        cells: int32 or int64 [E, k], with E * k * k below 2^31. A node that is negative, or not
            below `nodes`, is skipped.
        nodes: The grid is (nodes, nodes).
    """
    (offsets, columns, source_offsets, sources), element_nodes = _C.sparse_plan_elements(
        cells, nodes
    )
    structure = Structure((operator.index(nodes),) * 2, offsets, columns)
    made = AssemblyPlan.__new__(AssemblyPlan)
    made._fill(structure, source_offsets, sources, element_nodes)
    return made


def from_scipy(matrix: Any, block_shape: tuple[int, int] | None = None) -> BsrMatrix:
    """The entries of `matrix.tocoo()`, stored zeros included, in NumPy arrays.

    Args:
        matrix: A 2-D SciPy sparse array or matrix of any format.
        block_shape: Must divide the shape. Defaults to a BSR matrix's own, otherwise (1, 1).
    """
    import scipy.sparse

    op = "rabbet.sparse.from_scipy"
    if not scipy.sparse.issparse(matrix):
        raise TypeError(
            f"{op}: matrix is of type {type(matrix).__name__}; expected a SciPy sparse array."
        )
    if matrix.dtype.kind not in "if" or matrix.dtype.itemsize > 8:
        raise TypeError(
            f"{op}: matrix has dtype {matrix.dtype}; expected a float or signed integer dtype."
        )
    if len(matrix.shape) != 2:
        raise ValueError(f"{op}: matrix has shape {matrix.shape}; expected two axes.")
    if block_shape is None:
        block_shape = matrix.blocksize if matrix.format == "bsr" else (1, 1)
    if np.shape(block_shape) != (2,) or any(
        side < 1 or size % side for size, side in zip(matrix.shape, block_shape, strict=True)
    ):
        raise ValueError(
            f"{op}: block_shape is {block_shape}; expected two sizes that divide {matrix.shape}."
        )

    entries = matrix.tocoo()
    height, width = map(operator.index, block_shape)
    grid = (matrix.shape[0] // height, matrix.shape[1] // width)
    if (height, width) == (1, 1):
        return from_triplets(entries.row, entries.col, entries.data, grid)

    # The values are themselves a matrix, with a row for each block and a column for each place in
    # it. Assembling that one takes memory for the entries, not for a whole block for each.
    blocks = plan(entries.row // height, entries.col // width, grid)
    count = blocks._structure.count()
    block_of = np.empty(len(entries.data), np.int32)
    block_of[blocks.sources] = np.repeat(np.arange(count), np.diff(blocks.source_offsets))
    place = entries.row % height * width + entries.col % width
    values = from_triplets(block_of, place, entries.data, (count, height * width)).to_dense()
    return BsrMatrix._make(blocks._structure, values.reshape(count, height, width), pinned=False)
