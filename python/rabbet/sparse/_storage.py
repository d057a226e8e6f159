"""Arrays whose true length is known only on the device, until someone asks for it."""

from collections.abc import Callable

from rabbet._core import arrays
from rabbet._core.arrays import Array


class Buffer:
    """An array with spare room at its end, which it gives up when that is safe.

    Giving it up means a copy, after which the old memory is handed out again in the order of the
    stream that it was made on. So a buffer is pinned, and stays where it is, once another stream or
    a CUDA graph has used it.
    """

    __slots__ = ("array", "pinned", "stream")

    def __init__(self, array: Array, stream: int | None) -> None:
        """`stream`, here and below, is what `arrays.stream_of` gives."""
        self.array = array
        self.stream = stream
        self.pinned = stream is None

    def use(self, stream: int | None) -> Array:
        if stream is None or stream != self.stream:
            self.pinned = True
        return self.array

    def shrink(self, length: int) -> None:
        if len(self.array) <= length:
            return
        self.use(arrays.stream_of(self.array))
        if not self.pinned:
            self.array = arrays.leading_rows(self.array, length, copied=True)
            # Another stream may use the matrix next, and its caller knows of no copy to wait for.
            arrays.wait_for_stream(self.array)

    def read(self, length: int) -> Array:
        """The real part, in the buffer's own memory."""
        self.shrink(length)
        if len(self.array) == length:
            return self.array
        return arrays.leading_rows(self.array, length, copied=False)

    def copy(self, length: int) -> Array:
        """The real part, for a caller who must not be able to change the buffer."""
        return arrays.copy(self.read(length))


class Structure:
    """Where a matrix's blocks are. A plan shares its structure with the matrices that it makes."""

    __slots__ = ("_count", "columns", "grid", "offsets", "pending_check", "replayed", "room")

    def __init__(self, grid: tuple[int, int], offsets: Array, columns: Array) -> None:
        self.grid = grid
        self.offsets = offsets
        self.columns = Buffer(columns, arrays.stream_of(offsets))
        self.replayed = self.columns.pinned
        """Built in a graph, so each replay may change the count."""
        self.room: int = columns.shape[0]
        """How many blocks there can be, as far as is known without waiting."""
        self.pending_check: Callable[[], None] | None = None
        """Of a pickle whose arrays could not be read yet when it was loaded."""
        self._count: int | None = None

    def stream(self) -> int | None:
        """That of the call which is about to use this structure."""
        if self.pending_check is not None:
            self.pending_check()
            self.pending_check = None
        return arrays.stream_of(self.offsets)

    def count(self) -> int:
        """The number of blocks. Waits for the device the first time."""
        if self._count is None or self.replayed:
            if self.stream() != self.columns.stream and not self.replayed:
                # The count is kept and trusted, so it must not be read before it has been written.
                arrays.wait_for_device(self.offsets)
            self._count = int(self.offsets[-1])
            self.room = self.room if self.replayed else self._count
            self.columns.shrink(self._count)
        return self._count

    def new_values(self, array: Array, stream: int | None) -> Buffer:
        """A buffer for blocks on this structure, which a replay of its graph may need all of."""
        return Buffer(array, None if self.replayed else stream)
