"""BsrMatrix."""

import numbers
from typing import Any, Literal, TypeAlias, overload

from rabbet._core import arrays, torch_link
from rabbet._core.arrays import Array, DTypeLike
from rabbet._core.dtypes import FLOATS, INTEGERS, dtype_name
from rabbet._torch.hook import require_torch
from rabbet.sparse import _arithmetic, _operators, _pickles
from rabbet.sparse._storage import Buffer, Structure

__all__ = ["BsrMatrix"]

_PICKLE_VERSION = 1

Operand: TypeAlias = tuple[tuple[int, int], Array, Array, Array | None]
"""A matrix as the operators take it: grid, offsets, columns and values."""


def operand_of(op: str, name: str, matrix: "BsrMatrix") -> Operand:
    if not isinstance(matrix, BsrMatrix):
        raise TypeError(f"{op}: {name} is of type {type(matrix).__name__}; expected a BsrMatrix.")
    return matrix._operand()


def _factor(op: str, alpha: Any, values: Array) -> tuple[Array | None, float]:
    """`alpha` as an array beside the values, or else as a number."""
    is_float = dtype_name(values.dtype) in FLOATS
    if not isinstance(alpha, numbers.Real):
        if getattr(alpha, "ndim", None) != 0:
            raise TypeError(
                f"{op}: alpha is of type {type(alpha).__name__}, and is not a real scalar; "
                "expected a number or a 0-d array. The matrix product is `@`."
            )
        name = dtype_name(alpha.dtype)
        if name.removeprefix("u") not in (INTEGERS + FLOATS if is_float else INTEGERS):
            raise TypeError(
                f"{op}: alpha has dtype {alpha.dtype}, but the matrix has {values.dtype}; "
                f"expected {'a float or ' * is_float}an integer dtype."
            )
        on_gpu = arrays.is_cupy(alpha) or getattr(alpha, "is_cuda", False)
        if on_gpu or (arrays.is_tensor(alpha) and arrays.is_tensor(values)):
            wide = arrays.cast(alpha, "float64" if is_float else "int64")
            return arrays.move_beside(wide, values) if arrays.is_tensor(values) else wide, 0
        if torch_link.needs_gradient(alpha):
            raise TypeError(f"{op}: alpha requires grad; expected a matrix of tensors for that.")
        alpha = alpha.item()
    if is_float or not isinstance(alpha, numbers.Integral):
        return None, float(alpha)
    # Integers wrap, so only the low 64 bits count.
    return None, (int(alpha) + 2**63) % 2**64 - 2**63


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

    def _operand(self) -> Operand:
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

    def __matmul__(self, x: "Array | BsrMatrix") -> "Array | BsrMatrix":
        """The product with `x` [shape[1]] or [shape[1], r], or with a matrix, of this one's dtype.

        The product of two matrices has every block that their structures allow. It waits once for
        their number, and sums its terms in the order of the inner index.

        Dynamo cannot trace the sign `@`; under `torch.compile` write `A.matvec(x)`.
        """
        if not isinstance(x, BsrMatrix):
            return _operators.multiply(x, *self._operand())
        offsets, columns, values = _arithmetic.product(*self._operand(), *x._operand())
        structure = Structure((self.grid[0], x.grid[1]), offsets, columns)
        return BsrMatrix._make_whole(structure, values)

    def matvec(self, x: "Array | BsrMatrix") -> "Array | BsrMatrix":
        """`self @ x`. With this and `rmatvec`, SciPy takes a NumPy matrix as a linear operator."""
        return self.__matmul__(x)

    def rmatvec(self, x: "Array | BsrMatrix") -> "Array | BsrMatrix":
        """`self.T @ x`. It transposes at each call, so keep `self.T` for many."""
        return self.transpose().__matmul__(x)

    def _with_values(self, values: Array | None) -> "BsrMatrix":
        return BsrMatrix._make(self._structure, values, self._structure.stream())

    def _add(self, other: "BsrMatrix", *, subtracts: bool) -> "BsrMatrix":
        op = f"rabbet.sparse.BsrMatrix.{'__sub__' if subtracts else '__add__'}"
        first, second = self._operand(), operand_of(op, "the other operand", other)
        if other._structure is self._structure and first[3] is not None and second[3] is not None:
            return self._with_values(_arithmetic.add_values(*first, second[3], subtracts))
        offsets, columns, values, _, _ = _arithmetic.add(*first, *second, subtracts)
        return BsrMatrix._make_whole(Structure(self.grid, offsets, columns), values)

    def __add__(self, other: "BsrMatrix") -> "BsrMatrix":
        """The sum with a matrix of the same grid, block shape and dtype, on both their blocks.

        Matrices of one plan are summed in one pass, and the result shares their structure.
        """
        return self._add(other, subtracts=False)

    def __sub__(self, other: "BsrMatrix") -> "BsrMatrix":
        """The difference, likewise. A block that cancels stays stored."""
        return self._add(other, subtracts=True)

    def _scale(self, alpha: Any, *, divides: bool) -> "BsrMatrix":
        method = "__truediv__" if divides else "__mul__"
        self._require_values(method)
        operand = self._operand()
        factor = _factor(f"rabbet.sparse.BsrMatrix.{method}", alpha, operand[3])
        return self._with_values(_arithmetic.scale(*operand, *factor, divides))

    def __mul__(self, alpha: "float | Array") -> "BsrMatrix":
        """The multiple by a number or a 0-d array. An integer matrix takes only integers."""
        return self._scale(alpha, divides=False)

    __rmul__ = __mul__

    def __truediv__(self, alpha: "float | Array") -> "BsrMatrix":
        """The quotient by a number or a 0-d array, for a matrix of floats."""
        return self._scale(alpha, divides=True)

    def __neg__(self) -> "BsrMatrix":
        """`-1 * self`."""
        return self._scale(-1, divides=False)

    def copy(self) -> "BsrMatrix":
        """A matrix with values of its own. It shares the structure, which nothing can change."""
        values = self._operand()[3]
        return self._with_values(None if values is None else arrays.copy(values))

    def astype(self, dtype: DTypeLike) -> "BsrMatrix":
        """`copy()` with a float or signed integer dtype, converted as the values' library does."""
        self._require_values("astype")
        values: Any = self._operand()[3]
        name = dtype_name(dtype)
        if name not in FLOATS + INTEGERS or (name == "bfloat16" and not arrays.is_tensor(values)):
            raise TypeError(
                f"rabbet.sparse.BsrMatrix.astype: dtype is {dtype!r}; expected a float or signed "
                "integer dtype, and bfloat16 only for tensors."
            )
        if not arrays.is_tensor(values) and not arrays.is_cupy(values):
            # NumPy would warn of what it finds in the spare blocks.
            values = self.values
        return self._with_values(arrays.cast(values, name))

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
