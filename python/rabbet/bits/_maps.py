"""Reading scattered rows of a memory map."""

import collections
import contextlib
import mmap
import threading
from collections.abc import Iterator

import numpy as np

from rabbet._core.arrays import Array

_readers: collections.Counter[mmap.mmap] = collections.Counter()
_lock = threading.Lock()


def map_of(array: Array) -> mmap.mmap | None:
    """The memory map that a NumPy array is a view of, if any."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, mmap.mmap) else None


@contextlib.contextmanager
def without_read_ahead(mapping: mmap.mmap | None) -> Iterator[None]:
    """The system otherwise reads megabytes around each page that is missing.

    The last thread to leave turns read-ahead on again, which a pass over the whole map needs.
    """
    if mapping is None:
        yield
        return
    with _lock:
        mapping.madvise(mmap.MADV_RANDOM)
        _readers[mapping] += 1
    try:
        yield
    finally:
        with _lock:
            _readers[mapping] -= 1
            if _readers[mapping] == 0:
                del _readers[mapping]
                mapping.madvise(mmap.MADV_NORMAL)
