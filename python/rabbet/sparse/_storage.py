"""Arrays whose true length is known only on the device, until someone asks for it."""

from typing import Any

from rabbet import _C
from rabbet._core import arrays as _arrays
from rabbet._core.arrays import Array

_PICKLE_VERSION = 1


class Buffer:
    """An array with spare room at its end, which it gives up unless a CUDA graph refers to it."""

    __slots__ = ("array", "pinned")

    def __init__(self, array: Array, *, pinned: bool = False) -> None:
        self.array = array
        self.pinned = pinned

    def use(self, *, capturing: bool) -> Array:
        self.pinned |= capturing
        return self.array

    def shrink(self, length: int) -> None:
        if not self.pinned and len(self.array) > length and not _C.is_capturing(self.array):
            self.array = _arrays.leading_rows(self.array, length, copy=True)

    def read(self, length: int) -> Array:
        self.shrink(length)
        if len(self.array) == length:
            return self.array
        return _arrays.leading_rows(self.array, length, copy=False)


class Structure:
    """Where a matrix's blocks are. A plan shares its structure with the matrices that it makes."""

    __slots__ = ("_count", "columns", "grid", "offsets", "replayed", "room")

    def __init__(self, grid: tuple[int, int], offsets: Array, columns: Array) -> None:
        self.grid = grid
        self.offsets = offsets
        self.replayed = _C.is_capturing(offsets)
        """Built in a graph, so each replay may change the count."""
        self.columns = Buffer(columns, pinned=self.replayed)
        self.room: int = columns.shape[0]
        """How many blocks there can be, as far as is known without waiting."""
        self._count: int | None = None

    def count(self) -> int:
        """The number of blocks. Waits for the device the first time."""
        if self._count is None or self.replayed:
            self._count = int(self.offsets[-1])
            self.room = self.room if self.replayed else self._count
            self.columns.shrink(self._count)
        return self._count

    def to_state(self) -> dict[str, Any]:
        return {
            "version": _PICKLE_VERSION,
            "grid": self.grid,
            "offsets": self.offsets,
            "columns": self.columns.read(self.count()),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Structure":
        if state["version"] > _PICKLE_VERSION:
            raise ValueError(
                f"rabbet.sparse: this pickle has format {state['version']}, from a later rabbet; "
                f"expected at most {_PICKLE_VERSION}."
            )
        return cls(state["grid"], state["offsets"], state["columns"])
