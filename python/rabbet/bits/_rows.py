"""The rows of an index: arrays that grow and shrink, and the way from an id to its row."""

import contextlib
import sys
from collections.abc import Iterable, Iterator

import numpy as np

from rabbet._core import arrays
from rabbet._core.arrays import Array

_CHUNK_BYTES = 2**24


class _Lookup:
    """Finds rows by id, on the host, in a tenth of the memory that a dict would take.

    It has a few runs of sorted ids, each over twice as long as the next. So an id is merged into a
    longer run only a logarithmic number of times. A removed id's row is -1 until its run is merged.
    """

    def __init__(self) -> None:
        self._runs: list[tuple[Array, Array]] = []

    def add(self, ids: Array, rows: Array) -> None:
        while self._runs and len(self._runs[-1][0]) <= 2 * len(ids):
            old_ids, old_rows = self._runs.pop()
            ids = np.concatenate([old_ids[old_rows >= 0], ids])
            rows = np.concatenate([old_rows[old_rows >= 0], rows])
        if len(ids):
            order = np.argsort(ids, kind="stable")
            self._runs.append((ids[order], rows[order].astype(np.int32)))

    def find(self, ids: Array, *, forget: bool) -> Array:
        """The row of each id, or -1."""
        found = np.full(len(ids), -1)
        for run_ids, run_rows in self._runs:
            places = np.minimum(np.searchsorted(run_ids, ids), len(run_ids) - 1)
            hits = (run_ids[places] == ids) & (run_rows[places] >= 0)
            found[hits] = run_rows[places[hits]]
            if forget:
                run_rows[places[hits]] = -1
        return found


def _empty_like(array: Array, rows: int) -> Array:
    shape = (rows, *array.shape[1:])
    if not arrays.is_tensor(array):
        return np.empty_like(array, shape=shape, order="C")
    # A tensor made in inference mode could not be written outside it.
    with sys.modules["torch"].inference_mode(False):
        return array.new_empty(shape)


def joined(chunks: Iterable[Array], dtype: str, shape: tuple[int, ...], like: Array) -> Array:
    """NumPy arrays one after another in a new array, of the kind of `like` and on its device."""
    with like.device if arrays.is_cupy(like) else contextlib.nullcontext():
        whole = _empty_like(arrays.move_beside(np.empty((0, *shape[1:]), dtype), like), shape[0])
        first = 0
        for chunk in chunks:
            # PyTorch warns of a NumPy array that it may not write, such as part of a mapped file.
            whole[first : first + len(chunk)] = arrays.move_beside(
                np.require(chunk, None, "W"), like
            )
            first += len(chunk)
    return whole


class Rows:
    """Columns of one length, in the order in which the rows were added, on one device.

    They are `codes`, `factors`, `ids`, `tags` and perhaps `kept`. A removed row keeps its place for
    a while, with NaN factors, which no search finds. `ids` ends in an extra -1, the id of row -1.
    """

    def __init__(self, columns: dict[str, Array], *, mapped: bool = False) -> None:
        self.columns = dict(columns)
        self.count = len(columns["codes"])
        self.removed = 0
        self.mapped = mapped
        """If so, the codes and kept vectors are a file's, and never move into memory."""
        self._lookup: _Lookup | None = None
        self._filled: dict[str, Array] = {}
        self.columns["ids"] = _empty_like(columns["ids"], self.count + 1)
        self.columns["ids"][:-1] = columns["ids"]
        self.columns["ids"][-1] = -1

    def __getitem__(self, name: str) -> Array:
        # Slicing a tensor takes microseconds, during which a search's GPU would have nothing to do.
        if name not in self._filled:
            self._filled[name] = self.columns[name][: self.count]
        return self._filled[name]

    def append(self, columns: dict[str, Array], ids: Array) -> None:
        """`ids` are the column of that name again, on the host."""
        end = self.count + len(ids)
        if end > len(self.columns["codes"]):
            self._move(slice(self.count), self.count, max(end, self.count * 3 // 2))
        for name, column in columns.items():
            self.columns[name][self.count : end] = column
        if self._lookup is not None:
            self._lookup.add(ids, np.arange(self.count, end))
        self.count, self._filled = end, {}

    def has(self, ids: Array) -> Array:
        return self._find(ids, forget=False) >= 0

    def remove(self, ids: Array) -> int:
        """`ids` are distinct, and on the host."""
        rows = self._find(ids, forget=True)
        rows = rows[rows >= 0]
        factors = self.columns["factors"]
        factors[arrays.move_beside(rows, factors)] = np.nan
        self.removed += len(rows)
        if 4 * self.removed > self.count and not self.mapped:
            live = np.flatnonzero(self._is_live(slice(self.count)))
            self._move(arrays.move_beside(live, factors), len(live), len(live))
            self.count, self.removed, self._lookup = len(live), 0, None
        return len(rows)

    def chunks(self, name: str) -> Iterator[Array]:
        """A column without the removed rows, in NumPy arrays of a bounded size."""
        column = self[name]
        step = max(_CHUNK_BYTES // max(column[:1].nbytes, 1), 1)
        for first in range(0, self.count, step):
            chunk = arrays.to_numpy(column[first : first + step])
            yield chunk[self._is_live(slice(first, first + step))] if self.removed else chunk

    def _is_live(self, rows: slice) -> Array:
        return ~np.isnan(arrays.to_numpy(self["factors"][rows, 0]))

    def _move(self, rows: Array | slice, count: int, capacity: int) -> None:
        """Put these rows at the start of new columns. Nothing changes if memory runs out."""
        moved = {}
        for name, column in self.columns.items():
            moved[name] = _empty_like(column, capacity + (name == "ids"))
            moved[name][:count] = column[rows]
        moved["ids"][-1] = -1
        self.columns, self._filled = moved, {}

    def _find(self, ids: Array, *, forget: bool) -> Array:
        # An index that only counts its ids on, and removes none, never pays for a lookup.
        if self._lookup is None:
            lookup = _Lookup()
            lookup.add(arrays.to_numpy(self["ids"]), np.arange(self.count))
            self._lookup = lookup
        return self._lookup.find(ids, forget=forget)
