"""Dtypes by name, whichever framework spells them."""

from rabbet import _C
from rabbet._core import arrays
from rabbet._core.arrays import DTypeLike

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64")


def dtype_name(dtype: DTypeLike) -> str:
    """From any spelling. It is empty for a dtype that rabbet does not know."""
    # Dynamo can trace this much, but not the cache behind dtype_code.
    if (name := str(dtype).removeprefix("torch.")) in FLOATS + INTEGERS:
        return name
    code = arrays.dtype_code(dtype)
    return str(_C.DTYPE_NAMES[code]) if code >= 0 else ""
