"""BsrMatrix."""

from typing import Any, Literal, overload

from rabbet._core import arrays, torch_link
from rabbet._core.arrays import Array
from rabbet._torch.hook import require_torch
from rabbet.sparse import _operators, _pickles
from rabbet.sparse._storage import Buffer, Structure

__all__ = ["BsrMatrix"]

_PICKLE_VERSION = 1


class BsrMatrix:
    """A matrix in block compressed sparse rows, made by `from_triplets`, `from_scipy` or a plan.

    Building, transposing and multiplying never wait for the device, so at first the buffers have
    room for every triplet. The first read of `nnzb`, `columns` or `values` waits, and shrinks them
    to fit. A matrix that a second stream, a CUDA graph or compiled code on a GPU has used keeps its
    buffers where they are, and one built in a graph fetches its count at every read.

    With PyTorch, gradients flow through `values` and through every method that gives tensors.
    """

    __slots__ = ("__weakref__", "_structure", "_values")
    __array_ufunc__ = None  # Or `x @ A` would make an array of objects.

    _structure: Structure
    _values: Buffer | None

    def __init__(self) -> None:
        raise TypeError("rabbet.sparse.BsrMatrix: build one with from_triplets or from_scipy.")

    @classmethod
    def _make(cls, structure: Structure, values: Array | None, stream: int | None) -> "BsrMatrix":
        matrix = object.__new__(cls)
        matrix._structure = structure
        matrix._values = None if values is None else structure.new_values(values, stream)
        return matrix

    @classmethod
    def _make_whole(cls, structure: Structure, values: Array | None) -> "BsrMatrix":
        """For a structure that was made with the values."""
        return cls._make(structure, values, structure.columns.stream)

    def _operand(self) -> tuple[tuple[int, int], Array, Array, Array | None]:
        structure, values = self._structure, self._values
        stream = structure.stream()
        columns = structure.columns.use(stream)
        return (
            structure.grid,
            structure.offsets,
            columns,
            None if values is None else values.use(stream),
        )

    @property
    def grid(self) -> tuple[int, int]:
        """(block rows, block columns)."""
        return self._structure.grid

    @property
    def block_shape(self) -> tuple[int, int]:
        """(1, 1) for a structure alone."""
        if self._values is None:
            return (1, 1)
        _, rows, cols = self._values.array.shape
        return (rows, cols)

    @property
    def shape(self) -> tuple[int, int]:
        """In scalars, as in SciPy."""
        return (self.grid[0] * self.block_shape[0], self.grid[1] * self.block_shape[1])

    @property
    def dtype(self) -> Any:
        """That of `values`; `None` for a structure alone."""
        return None if self._values is None else self._values.array.dtype

    @property
    def offsets(self) -> Array:
        """int32 [block rows + 1]: row r holds blocks `offsets[r]` to `offsets[r + 1]`. A copy."""
        return arrays.copy(self._structure.offsets)

    @property
    def nnzb(self) -> int:
        """The number of stored blocks."""
        count = self._structure.count()
        if self._values is not None:
            self._values.shrink(count)
        return count

    @property
    def columns(self) -> Array:
        """int32 [nnzb]; sorted and unique within a row. A copy."""
        return self._structure.columns.copy(self.nnzb)

    @property
    def values(self) -> Array | None:
        """[nnzb, br, bc], in the matrix's own memory; `None` for a structure alone."""
        count = self.nnzb
        return None if self._values is None else self._values.read(count)

    @overload
    def transpose(self, return_source: Literal[False] = False) -> "BsrMatrix": ...
    @overload
    def transpose(self, return_source: Literal[True]) -> tuple["BsrMatrix", Array]: ...

    def transpose(self, return_source: bool = False) -> "BsrMatrix | tuple[BsrMatrix, Array]":
        """A new matrix, with the blocks transposed too.

        With `return_source`, waits for the device and returns `(matrix, source)`, where int32
        `source[i]` is the block of this matrix that block i came from.
        """
        operand = self._operand()
        with_source = bool(return_source) or torch_link.needs_gradient(operand[3])
        offsets, columns, values, source = _operators.transpose(*operand, with_source)
        matrix = BsrMatrix._make_whole(Structure(self.grid[::-1], offsets, columns), values)
        if source is None or not return_source:
            return matrix
        # The backward pass indexes with `source`, so the caller gets a copy.
        return matrix, arrays.copy(source[: matrix.nnzb])

    @property
    def T(self) -> "BsrMatrix":  # noqa: N802
        """`transpose()`."""
        return self.transpose()

    def __matmul__(self, x: Array) -> Array:
        """The product with `x` [shape[1]] or [shape[1], r], of this matrix's dtype.

        Dynamo cannot trace the sign `@`; under `torch.compile` write `A.__matmul__(x)`.
        """
        return _operators.multiply(x, *self._operand())

    def diagonal_blocks(self) -> Array:
        """[block rows, br, bc]: the block at (r, r), or zeros where there is none."""
        return _operators.diagonal_blocks(*self._operand())

    def to(self, device: Any) -> "BsrMatrix":
        """This matrix on "cpu", "cuda" or "cuda:N", or itself if it is there. Waits.

        Tensors stay tensors, and other arrays become NumPy or CuPy.
        """
        op = "rabbet.sparse.BsrMatrix.to"
        parts = self._parts()
        moved = [None if part is None else arrays.move_to(op, part, device) for part in parts]
        if all(new is old for new, old in zip(moved, parts, strict=True)):
            return self
        return BsrMatrix._make_whole(Structure(self.grid, moved[0], moved[1]), moved[2])

    def to_dense(self) -> Array:
        """An array of `shape`, of the kind of `values` and on its device."""
        return _operators.to_dense(*self._operand())

    def _parts(self) -> tuple[Array, Array, Array | None]:
        """The real part of each array, in the matrix's own memory."""
        values = self.values
        return self._structure.offsets, self._structure.columns.read(self.nnzb), values

    def _require_values(self, method: str) -> None:
        if self._values is None:
            raise ValueError(
                f"rabbet.sparse.BsrMatrix.{method}: the matrix is a structure alone; "
                "expected one built with values."
            )

    def to_scipy(self) -> Any:
        """A copy as a `scipy.sparse.bsr_array`; 16-bit floats become float32."""
        import scipy.sparse

        self._require_values("to_scipy")
        offsets, columns, values = map(arrays.to_numpy, self._parts())
        dtype = "float32" if values.dtype == "float16" else values.dtype
        return scipy.sparse.bsr_array((values, columns, offsets), self.shape, dtype, copy=True)

    def to_torch(self) -> Any:
        """A `torch.sparse_bsr_tensor` on the same device, which shares this matrix's values."""
        require_torch("rabbet.sparse.BsrMatrix.to_torch")
        import torch.utils.dlpack

        self._require_values("to_torch")
        offsets, columns, values = (
            part if isinstance(part, torch.Tensor) else torch.utils.dlpack.from_dlpack(part)
            for part in (self.offsets, self.columns, self.values)
        )
        return torch.sparse_bsr_tensor(
            offsets, columns, values, self.shape, device=values.device, check_invariants=False
        )

    def __getstate__(self) -> _pickles.State:
        values: Any = self.values
        if self._values is not None and values is not self._values.array:
            # PyTorch would store all of the buffer that this is a view of.
            values = arrays.copy(values)
        return {
            "version": _PICKLE_VERSION,
            "grid": self.grid,
            "offsets": self.offsets,
            "columns": self.columns,
            "values": values.detach() if arrays.is_tensor(values) else values,
        }

    def __setstate__(self, state: _pickles.State) -> None:
        reader = _pickles.Reader("BsrMatrix", state, _PICKLE_VERSION)
        structure, values = reader.structure(), None
        if state.get("values", "missing") is not None:
            values = reader.array("values", 3)
            fits = len(values) == structure.room and 0 not in values.shape[1:]
            reader.require(
                fits, f"values has shape {tuple(values.shape)} for {structure.room} blocks"
            )
        reader.finish(structure, lambda: None)
        self._structure = structure
        self._values = None if values is None else Buffer(values, structure.columns.stream)

    def __repr__(self) -> str:
        return f"BsrMatrix(grid={self.grid}, block_shape={self.block_shape}, dtype={self.dtype})"
