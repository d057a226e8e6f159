"""BsrMatrix."""

from typing import Any, Literal, overload

from rabbet import _C
from rabbet._core import arrays as _arrays
from rabbet._core.arrays import Array
from rabbet._torch import hook as _torch_hook
from rabbet.sparse import _gradients
from rabbet.sparse._storage import Buffer, Structure


class BsrMatrix:
    """A matrix in block compressed sparse rows, made by `from_triplets`, `from_scipy` or a plan.

    Building, transposing and multiplying never wait for the device, so at first the buffers have
    room for every triplet. The first read of `nnzb`, `columns` or `values` waits, and shrinks them
    to fit. A matrix built or used while a CUDA graph is captured keeps its buffers where they are,
    and one built there fetches its count at every read.

    With PyTorch, gradients flow through `values`, `transpose`, `@` and `to`.
    """

    __slots__ = ("__weakref__", "_structure", "_values")
    __array_ufunc__ = None  # Or `x @ A` would make an array of objects.

    _structure: Structure
    _values: Buffer | None

    def __init__(self) -> None:
        raise TypeError("rabbet.sparse.BsrMatrix: build one with from_triplets or from_scipy.")

    @classmethod
    def _make(cls, structure: Structure, values: Array | None, *, pinned: bool) -> "BsrMatrix":
        matrix = cls.__new__(cls)
        matrix._structure = structure
        matrix._values = None if values is None else Buffer(values, pinned=pinned)
        return matrix

    def _operand(self, *, with_values: bool = True) -> tuple[Any, Array, Array, Array | None]:
        structure = self._structure
        capturing = _C.is_capturing(structure.offsets)
        values = self._values if with_values else None
        return (
            structure.grid,
            structure.offsets,
            structure.columns.use(capturing=capturing),
            None if values is None else values.use(capturing=capturing),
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
        """int32 [block rows + 1]: row r holds blocks `offsets[r]` to `offsets[r + 1]`."""
        return self._structure.offsets

    @property
    def nnzb(self) -> int:
        """The number of stored blocks."""
        count = self._structure.count()
        if self._values is not None:
            self._values.shrink(count)
        return count

    @property
    def columns(self) -> Array:
        """int32 [nnzb]; sorted and unique within a row."""
        return self._structure.columns.read(self.nnzb)

    @property
    def values(self) -> Array | None:
        """[nnzb, br, bc]; `None` for a structure alone."""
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
        tracked = _torch_hook.needs_gradient(operand[3])
        offsets, columns, *rest = _C.sparse_transpose(operand, return_source or tracked)
        structure = Structure(self.grid[::-1], offsets, columns)
        values = None if self._values is None else rest[0]
        if tracked:
            values = _gradients.transposed(values, operand[3], offsets, rest[-1])
        matrix = BsrMatrix._make(structure, values, pinned=structure.replayed)
        return (matrix, Buffer(rest[-1]).read(matrix.nnzb)) if return_source else matrix

    @property
    def T(self) -> "BsrMatrix":  # noqa: N802
        """`transpose()`."""
        return self.transpose()

    def __matmul__(self, x: Array) -> Array:
        """The product with `x` [shape[1]] or [shape[1], r], of this matrix's dtype."""
        operand = self._operand()
        result = _C.sparse_multiply(operand, x)
        if _torch_hook.needs_gradient(operand[3], x):
            return _gradients.multiplied(result, operand, x)
        return result

    def diagonal_blocks(self) -> Array:
        """[block rows, br, bc]: the block at (r, r), or zeros where there is none."""
        return _C.sparse_diagonal_blocks(self._operand())

    def to(self, device: Any) -> "BsrMatrix":
        """This matrix on "cpu", "cuda" or "cuda:N", or itself if it is there. Waits.

        Tensors stay tensors, and other arrays become NumPy or CuPy.
        """
        op = "rabbet.sparse.BsrMatrix.to"
        parts = (self.offsets, self.columns, self.values)
        moved = [None if part is None else _arrays.move_to(op, part, device) for part in parts]
        if all(new is old for new, old in zip(moved, parts, strict=True)):
            return self
        return BsrMatrix._make(Structure(self.grid, moved[0], moved[1]), moved[2], pinned=False)

    def to_dense(self) -> Array:
        """An array of `shape`, of the kind of `values` and on its device."""
        return _C.sparse_to_dense(self._operand())

    def _parts(self, method: str) -> tuple[Array, Array, Array]:
        if self._values is None:
            raise ValueError(
                f"rabbet.sparse.BsrMatrix.{method}: the matrix is a structure alone; "
                "expected one built with values."
            )
        return self.offsets, self.columns, self.values

    def to_scipy(self) -> Any:
        """A copy as a `scipy.sparse.bsr_array`; 16-bit floats become float32."""
        import scipy.sparse

        offsets, columns, values = map(_arrays.to_numpy, self._parts("to_scipy"))
        dtype = "float32" if values.dtype == "float16" else values.dtype
        return scipy.sparse.bsr_array((values, columns, offsets), self.shape, dtype, copy=True)

    def to_torch(self) -> Any:
        """A `torch.sparse_bsr_tensor` on the same device, which shares this matrix's memory."""
        _torch_hook.require_torch("rabbet.sparse.BsrMatrix.to_torch")
        import torch.utils.dlpack

        offsets, columns, values = (
            part if isinstance(part, torch.Tensor) else torch.utils.dlpack.from_dlpack(part)
            for part in self._parts("to_torch")
        )
        return torch.sparse_bsr_tensor(
            offsets, columns, values, self.shape, device=values.device, check_invariants=False
        )

    def __getstate__(self) -> dict[str, Any]:
        values = self.values
        if values is not None and _arrays.is_tensor(values):
            values = values.detach()
        return self._structure.to_state() | {"values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._structure = Structure.from_state(state)
        self._values = None if state["values"] is None else Buffer(state["values"])

    def __repr__(self) -> str:
        return f"BsrMatrix(grid={self.grid}, block_shape={self.block_shape}, dtype={self.dtype})"
