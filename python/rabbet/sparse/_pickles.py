"""The checks of a pickled matrix or plan. The kernels trust their indices, so none may be wrong."""

import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet._core import arrays
from rabbet._core.arrays import Array
from rabbet.sparse._storage import Structure

State = dict[str, Any]

_MOST = 2**31 - 1


class Reader:
    """Reads one pickle's state. Whatever does not fit is a ValueError."""

    def __init__(self, kind: str, state: State, newest_version: int) -> None:
        self._kind, self._state = kind, state
        self._checks: list[Callable[[], object]] = []
        self.require(isinstance(state, dict), "its state is not a dict")
        self.version = self.integer("version", state.get("version"))
        if self.version > newest_version:
            raise ValueError(
                f"rabbet.sparse: this pickle has format {self.version}, from a later rabbet; "
                f"expected at most {newest_version}."
            )

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise ValueError(
                f"rabbet.sparse.{self._kind}: this pickle is damaged: {otherwise}; expected one "
                "that rabbet wrote, whole."
            )

    def integer(self, name: str, value: Any) -> int:
        fits = isinstance(value, numbers.Integral) and 0 <= int(value) <= _MOST
        self.require(fits, f"{name} is {value!r}, which is no integer from 0 to 2^31 - 1")
        return int(value)

    def array(self, name: str, ndim: int) -> Array:
        array: Any = self._state.get(name)
        is_array = isinstance(array, np.ndarray) or arrays.is_tensor(array) or arrays.is_cupy(array)
        self.require(is_array and array.ndim == ndim, f"{name} is not an array with {ndim} axes")
        return array

    def indices(self, name: str, length: int | None = None) -> Array:
        array = self.array(name, 1)
        self.require(
            arrays.dtype_code(array.dtype) == arrays.dtype_code("int32"),
            f"{name} has dtype {array.dtype}",
        )
        self.require(
            length in (None, len(array)), f"{name} has {len(array)} elements, not {length}"
        )
        return array

    def structure(self) -> Structure:
        grid: Any = self._state.get("grid")
        self.require(isinstance(grid, tuple | list) and len(grid) == 2, f"grid is {grid!r}")
        rows, cols = (self.integer("a side of grid", side) for side in grid)
        offsets, columns = self.indices("offsets", rows + 1), self.indices("columns")
        self._checks.append(
            lambda: self._check_lists("offsets", offsets, "columns", columns, cols, whole=True)
        )
        return Structure((rows, cols), offsets, columns)

    def summation_map(self, blocks: int) -> tuple[Array, Array, int]:
        """A plan's `source_offsets` and `sources`, and its number of triplets."""
        starts, sources = self.indices("source_offsets", blocks + 1), self.indices("sources")
        # Version 1 kept a place for every triplet, with nothing real in those of the skipped ones.
        whole = self.version > 1
        count = self.integer("triplets", self._state.get("triplets")) if whole else len(sources)
        self.require(len(sources) <= count, "there are more sources than triplets")

        def check() -> None:
            real = self._check_lists(
                "source_offsets", starts, "sources", sources, count, whole=whole
            )
            self.require((np.diff(arrays.to_numpy(starts)) > 0).all(), "a block has no source")
            self.require(np.diff(np.sort(real)).all(), "a source is used twice")

        self._checks.append(check)
        return starts, sources, count

    def finish(self, structure: Structure, adopt: Callable[[], None]) -> None:
        """Check what the index arrays hold, and then call `adopt`, which copies them.

        The copies are needed because the same pickle may hold these arrays under other names too.
        """

        def check() -> None:
            if not getattr(structure.offsets, "is_meta", False):
                for each in self._checks:
                    each()
            structure.offsets = arrays.copy(structure.offsets)
            structure.columns.array = arrays.copy(structure.columns.array)
            adopt()

        private = sys.modules.get("rabbet._torch.private")
        if private and arrays.is_tensor(structure.offsets) and private.is_loading_old_format():
            structure.pending_check = check
        else:
            check()

    def _check_lists(
        self, starts_name: str, starts: Array, name: str, items: Array, bound: int, *, whole: bool
    ) -> Any:
        """`starts` must cut `items` into ascending lists below `bound`. Returns the items."""
        starts, items = arrays.to_numpy(starts), arrays.to_numpy(items)
        ascend = starts[0] == 0 and (starts[1:] >= starts[:-1]).all()
        self.require(ascend, f"{starts_name} does not ascend from 0")
        fits = starts[-1] == len(items) if whole else starts[-1] <= len(items)
        self.require(fits, f"{name} has {len(items)} elements, not {starts[-1]}")
        items = items[: starts[-1]]
        self.require(
            ((items >= 0) & (items < bound)).all(), f"{name} has an index outside 0 to {bound - 1}"
        )
        falls = np.flatnonzero(items[1:] <= items[:-1]) + 1
        self.require(np.isin(falls, starts).all(), f"{name} is not sorted and unique in each list")
        return items
