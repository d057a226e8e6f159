"""The shapes and dtypes of the results that the mHC operators share."""

from rabbet._core.parameters import Array
from rabbet._core.results import Result


def sums(like: Array, *shape: int) -> Result:
    """Gates have the dtype that sums are formed in."""
    return Result(shape, "float64" if like.dtype.itemsize == 8 else "float32")
