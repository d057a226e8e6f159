"""An index's file: arrays in NumPy's .npy format, one after another at multiples of 64 bytes.

The first is a `Header` as JSON in uint8, and the last has the CRC-32 of each other's elements.
`Header.layout` lists those between. docs/search.md has what they mean.
"""

import contextlib
import dataclasses
import json
import math
import os
import secrets
import shutil
import tokenize
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from rabbet._core.arrays import Array
from rabbet.bits._fit import MOST_ELEMENTS, code_bits, widths

METRICS = ("cosine", "dot", "l2")
"""In the order of IndexMetric in C++."""
KEPT_AS = {"float16": "<f2", "bfloat16": "<i2", "float32": "<f4", "float64": "<f8"}
"""NumPy has no bfloat16, so an index holds its bits as integers."""

_FORMAT = "rabbet.bits.Index"
_VERSION = 1
_ALIGNMENT = 64
_MAPPED = ("codes", "kept")


@dataclasses.dataclass(frozen=True)
class Header:
    metric: str
    keep: str | None
    size: int
    width: int
    rows: int
    next_id: int

    def layout(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each array's dtype and shape, in the file's order."""
        bits = code_bits(self.size)
        return {
            "mean": ("<f4", (self.size,)),
            "rotation": ("<f4", (bits // self.width, self.width, self.width)),
            "codes": ("|u1", (self.rows, bits // 8)),
            "factors": ("<f4", (self.rows, 2)),
            "ids": ("<i8", (self.rows,)),
            "tags": ("<i4", (self.rows,)),
            **({"kept": (KEPT_AS[self.keep], (self.rows, self.size))} if self.keep else {}),
        }


def write(
    path: str | os.PathLike[str], header: Header, chunks: Mapping[str, Iterable[Array]]
) -> None:
    """A new file takes the old one's place when it is whole. Maps of the old one stay valid."""
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    text = json.dumps({"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(header)})
    try:
        with partial.open("xb") as file:
            sums = [_write_array(file, "|u1", (len(text),), [np.frombuffer(text.encode(), "u1")])]
            sums += [
                _write_array(file, *form, chunks[name]) for name, form in header.layout().items()
            ]
            _write_array(file, "<u4", (len(sums),), [np.array(sums)])
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        # The caller knows nothing of the partial file.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _write_array(
    file: BinaryIO, dtype: str, shape: tuple[int, ...], chunks: Iterable[Array]
) -> int:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    npy.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    checksum = 0
    for chunk in chunks:
        data = np.ascontiguousarray(chunk, dtype).reshape(-1).data
        file.write(data)
        checksum = zlib.crc32(data, checksum)
    return checksum


def read(path: str | os.PathLike[str], *, mmap: bool) -> tuple[Header, dict[str, Array]]:
    """Mapped arrays are not read, and so not checked against their checksums."""
    with Path(path).open("rb") as file:
        try:
            return _read(file, mmap=mmap)
        # NumPy reads an array's header as a Python literal, and passes on what that raises.
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            raise ValueError(
                f"{_FORMAT}.load: cannot read {os.fspath(path)!r}: {str(error).rstrip('.')}. "
                "Expected a whole file as Index.save wrote it."
            ) from error


def _read(file: BinaryIO, *, mmap: bool) -> tuple[Header, dict[str, Array]]:
    text = _read_array(file, "the header", "|u1", None)
    header = _parse_header(text.tobytes())
    found = {"the header": text}
    for name, form in header.layout().items():
        found[name] = _read_array(file, name, *form, mmap=mmap and name in _MAPPED)
    sums = _read_array(file, "the checksums", "<u4", (len(found),))
    if file.read(1):
        raise ValueError("it goes on after its last array")
    for (name, array), checksum in zip(found.items(), sums, strict=True):
        if not isinstance(array, np.memmap) and zlib.crc32(array.reshape(-1).data) != checksum:
            raise ValueError(f"the checksum of {name} is wrong")
    del found["the header"]
    return header, found


def _parse_header(text: bytes) -> Header:
    fields = json.loads(text)
    if not isinstance(fields, dict) or fields.pop("format", None) != _FORMAT:
        raise ValueError("it is not an index")
    if (version := fields.pop("version", None)) != _VERSION:
        raise ValueError(f"it has format version {version}, and this rabbet reads {_VERSION}")
    header = Header(**fields)
    numbers = (header.size, header.width, header.rows, header.next_id)
    if not (
        header.metric in METRICS
        and header.keep in (None, *KEPT_AS)
        and all(type(number) is int and number >= 0 for number in numbers)
        and 1 <= header.size <= MOST_ELEMENTS
        and header.width in widths(header.size)
    ):
        raise ValueError(f"its header is inconsistent: {fields}")
    return header


def _read_array(
    file: BinaryIO, name: str, dtype: str, shape: tuple[int, ...] | None, *, mmap: bool = False
) -> Array:
    """Any `shape` will do if it is None."""
    file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
    npy.read_magic(file)
    its_shape, transposed, its_dtype = npy.read_array_header_1_0(file)
    if transposed or its_dtype != dtype or shape not in (None, its_shape):
        raise ValueError(f"it has {its_dtype} {its_shape} in place of {name}")
    start = file.tell()
    end = start + math.prod(its_shape) * its_dtype.itemsize
    if not start <= end <= os.fstat(file.fileno()).st_size:
        raise ValueError(f"it ends within {name}")
    if mmap and end > start:
        array: Array = np.memmap(file, dtype, "r", start, its_shape)
        file.seek(end)
        return array
    return np.fromfile(file, dtype, math.prod(its_shape)).reshape(its_shape)
