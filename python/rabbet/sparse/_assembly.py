"""The ways to build a BsrMatrix."""

import operator
from typing import Any

from rabbet._core import arrays, torch_link
from rabbet._core.arrays import Array
from rabbet.sparse import _operators, _pickles
from rabbet.sparse._matrix import BsrMatrix, operand_of
from rabbet.sparse._storage import Buffer, Structure

__all__ = ["AssemblyPlan", "from_triplets", "plan", "plan_elements"]

_PICKLE_VERSION = 2


def _mask_operand(op: str, mask: BsrMatrix | None) -> tuple[Any, Array | None, Array | None]:
    return (None, None, None) if mask is None else operand_of(op, "mask", mask)[:3]


def _structure(
    op: str, grid: Any, offsets: Array, columns: Array, first_outside: Array | None
) -> Structure:
    sizes = (operator.index(grid[0]), operator.index(grid[1]))
    if first_outside is not None and (position := int(first_outside)) >= 0:
        raise IndexError(f"{op}: triplet {position} lies past the grid {sizes}.")
    return Structure(sizes, offsets, columns)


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
        rows: Integers [n], in blocks; n is below 2^31.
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
    with_map = torch_link.needs_gradient(values)
    offsets, columns, blocks, _, _, first_outside = _operators.from_triplets(
        rows,
        cols,
        values,
        grid,
        count,
        bool(prune_zeros),
        *_mask_operand(op, mask),
        bool(strict),
        with_map,
    )
    return BsrMatrix._make_whole(_structure(op, grid, offsets, columns, first_outside), blocks)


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
    ) -> "AssemblyPlan":
        self._structure = structure
        self._element_nodes = element_nodes
        self._source_offsets = Buffer(source_offsets, structure.columns.stream)
        self._sources = sources
        return self

    @property
    def source_offsets(self) -> Array:
        """int32 [nnzb + 1]. A copy, for which it waits for the device."""
        return self._source_offsets.copy(self._structure.count() + 1)

    @property
    def sources(self) -> Array:
        """int32 positions of the triplets that were not skipped. A copy, for which it waits."""
        count = self._structure.count()
        return arrays.copy(self._sources[: int(self._source_offsets.array[count])])

    def assemble(self, values: Array, *, out: BsrMatrix | None = None) -> BsrMatrix:
        """What `from_triplets` gives for these values, in one pass.

        Args:
            values: [n] or [n, br, bc]; from `plan_elements`, also [E, k, k] or [E, k, k, br, bc].
            out: A matrix from this plan, of the same dtype and block shape. It is overwritten and
                returned. Nothing is allocated, unless `values` needs a gradient.
        """
        op = "rabbet.sparse.AssemblyPlan.assemble"
        structure = self._structure
        stream = structure.stream()
        plan = structure.offsets, self._source_offsets.use(stream), self._sources
        if out is None:
            blocks = _operators.assemble(values, *plan, self._element_nodes, structure.room)
            return BsrMatrix._make(structure, blocks, stream)

        if not isinstance(out, BsrMatrix):
            raise TypeError(f"{op}: out is of type {type(out).__name__}; expected a BsrMatrix.")
        if out._structure is not structure or out._values is None:
            raise ValueError(f"{op}: out is {out}; expected a matrix that this plan assembled.")
        blocks = out._values.use(stream)
        if getattr(blocks, "grad_fn", None) is not None or torch_link.needs_gradient(values):
            # The memory stays, but the old values' place in the autograd graph does not.
            blocks = blocks.detach() if arrays.is_tensor(blocks) else blocks
        room = blocks.shape[0]
        out._values.array = _operators.assemble(values, *plan, self._element_nodes, room, blocks)
        return out

    def __getstate__(self) -> _pickles.State:
        structure = self._structure
        return {
            "version": _PICKLE_VERSION,
            "grid": structure.grid,
            "columns": structure.columns.copy(structure.count()),
            "offsets": arrays.copy(structure.offsets),
            "source_offsets": self.source_offsets,
            "sources": self.sources,
            "triplets": len(self._sources),
            "element_nodes": self._element_nodes,
        }

    def __setstate__(self, state: _pickles.State) -> None:
        reader = _pickles.Reader("AssemblyPlan", state, _PICKLE_VERSION)
        structure = reader.structure()
        source_offsets, sources, triplets = reader.summation_map(structure.room)
        nodes = reader.integer("element_nodes", state.get("element_nodes", 0))
        reader.require(triplets % max(nodes * nodes, 1) == 0, f"element_nodes is {nodes}")

        def adopt() -> None:
            # The kernels take the number of triplets from the length of the sources.
            self._fill(
                structure, arrays.copy(source_offsets), arrays.padded(sources, triplets), nodes
            )

        reader.finish(structure, adopt)
        if structure.pending_check:
            self._fill(structure, source_offsets, sources, nodes)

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
    offsets, columns, source_offsets, sources, first_outside = _operators.plan(
        rows, cols, grid, count, *_mask_operand(op, mask), bool(strict)
    )
    structure = _structure(op, grid, offsets, columns, first_outside)
    return object.__new__(AssemblyPlan)._fill(structure, source_offsets, sources)


def plan_elements(cells: Array, nodes: int) -> AssemblyPlan:
    """`plan` for a mesh: the triplets `(cells[e, i], cells[e, j])` in the order e, i, j.

    They are never stored. The plan's `assemble` takes the elements' matrices, as [E, k, k] or
    [E, k, k, br, bc].

    Args:
        cells: Integers [E, k], with k at least 1 and E * k * k below 2^31. A node that is negative,
            or not below `nodes`, is skipped.
        nodes: The grid is (nodes, nodes).
    """
    offsets, columns, source_offsets, sources = _operators.plan_elements(cells, nodes)
    structure = Structure((operator.index(nodes),) * 2, offsets, columns)
    return object.__new__(AssemblyPlan)._fill(
        structure, source_offsets, sources, arrays.shape_of(cells)[1]
    )
