"""What each array framework does its own way. The C++ caster calls back into this module."""

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from rabbet import _C
from rabbet._core import torch_link

Array: TypeAlias = Any
"""A NumPy array, a PyTorch tensor, a CuPy array or any other DLPack producer."""

DTypeLike: TypeAlias = Any
"""A torch dtype, a NumPy dtype, or a name such as "bfloat16"."""

_DLPACK_GPUS = (2, 13)
_LEGACY_DEFAULT_STREAM = 1

_CODES = {name: code for code, name in enumerate(_C.DTYPE_NAMES)}
_TORCH_ONLY = ("bfloat16", "float8_e4m3fn")
_NUMPY_DTYPES = [None if name in _TORCH_ONLY else np.dtype(name) for name in _C.DTYPE_NAMES]


@dataclasses.dataclass(frozen=True)
class Outline:
    """Stands for a tensor without memory. C++ checks a call on outlines, and does not run it."""

    shape: tuple[int, ...]
    dtype: DTypeLike


def is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_cupy(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def is_numpy_scalar(value: object) -> bool:
    return isinstance(value, np.generic)


def dtype_code(dtype: DTypeLike) -> int:
    """The value of rabbet::DType, or -1."""
    try:
        return _cached_dtype_code(dtype)
    except TypeError:
        return -1


@functools.lru_cache(maxsize=256, typed=True)
def _cached_dtype_code(dtype: DTypeLike) -> int:
    name = str(dtype).removeprefix("torch.")
    if name not in _CODES and dtype is not None:
        name = np.dtype(dtype).name
    return _CODES.get(name, -1)


@functools.cache
def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "rabbet needs CuPy for a GPU array that is not a PyTorch tensor."
        ) from error
    return cupy


def numpy_empty(shape: tuple[int, ...], code: int) -> Array:
    return np.empty(shape, _NUMPY_DTYPES[code])


def cupy_empty(shape: tuple[int, ...], code: int) -> Array:
    return _cupy().ndarray(shape, _NUMPY_DTYPES[code])


def cupy_stream(gpu: int) -> int:
    return int(_cupy().cuda.get_current_stream(gpu).ptr)


def shape_of(array: Array) -> tuple[int, ...]:
    """Also for a producer that has nothing but `__dlpack__`."""
    return tuple(array.shape) if is_tensor(array) else _C.shape_of(array)


def stream_of(array: Array) -> int | None:
    """The handle of the stream that work on this array would go to, or 0 off the GPU.

    It is None when the work would be recorded instead, and so may run again on any stream.
    """
    if torch_link.is_compiling() and is_tensor(array):
        return None if array.is_cuda else 0
    return _C.stream_of(array)


def wait_for_stream(array: Array) -> None:
    """Wait for the current stream of the array's GPU, if it is on one."""
    if is_cupy(array):
        _cupy().cuda.get_current_stream(array.device.id).synchronize()
    elif is_tensor(array) and array.is_cuda:
        sys.modules["torch"].cuda.current_stream(array.device).synchronize()


def wait_for_device(array: Array) -> None:
    """The same for every stream."""
    if is_cupy(array):
        array.device.synchronize()
    elif is_tensor(array) and array.is_cuda:
        sys.modules["torch"].cuda.synchronize(array.device)


def refuse_if_traced(op: str, name: str, value: object) -> None:
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: {name} is traced by JAX, as under jax.jit, jax.grad or jax.vmap, and traced "
            "arrays are not supported; expected one with memory. Call rabbet outside the "
            "transformation, or through jax.pure_callback."
        )


def export_dlpack(op: str, name: str, array: Array) -> object:
    """A capsule whose data is ready for work on the stream that the operator will use."""
    refuse_if_traced(op, name, array)
    kind, index = array.__dlpack_device__()
    stream = (cupy_stream(index) or _LEGACY_DEFAULT_STREAM) if kind in _DLPACK_GPUS else None
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        # The protocol's way to reach a producer that predates max_version.
        return array.__dlpack__(stream=stream)


def from_dlpack(array: Array) -> Array:
    """Any producer's array as NumPy's, or on a GPU as CuPy's."""
    return (_cupy() if array.__dlpack_device__()[0] in _DLPACK_GPUS else np).from_dlpack(array)


def dtensor_type() -> Any:
    """DTensor, or None while nothing has imported it, and so there are none."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(array: object) -> bool:
    kind = dtensor_type()
    return kind is not None and isinstance(array, kind)


def describable_copy(array: Array) -> Array:
    """The same values in memory of their own, with nothing lazy and in the native byte order."""
    if is_tensor(array):
        return array.detach().clone()
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")


def overlaps_itself(array: Array) -> bool:
    strides = array.stride() if is_tensor(array) else array.strides
    return 0 not in array.shape and any(
        stride == 0 and size > 1 for stride, size in zip(strides, array.shape, strict=True)
    )


def write_back(array: Array, copy: Array) -> None:
    (array.detach() if is_tensor(array) else array)[...] = copy


def to_numpy(array: Array) -> Array:
    """On the host, with bfloat16 as float32. May share memory with `array`."""
    if is_tensor(array):
        tensor = array.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    return array if isinstance(array, np.ndarray) else array.get()


def move_beside(array: Array, like: Array) -> Array:
    """One of rabbet's results, as the kind of another and on its device."""
    if is_tensor(like):
        return sys.modules["torch"].as_tensor(array, device=like.device)
    if isinstance(like, np.ndarray):
        return to_numpy(array)
    with like.device:
        return _cupy().asarray(to_numpy(array) if is_tensor(array) else array)


def move_to(op: str, array: Array, device: Any) -> Array:
    """A tensor stays a tensor; any other array becomes NumPy or CuPy. No copy if it is there."""
    named = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device))
    if named is None:
        raise ValueError(f'{op}: device is {device!r}; expected "cpu", "cuda" or "cuda:N".')
    if named[1] == "cuda":
        gpus = len(_C.devices()) - 1
        if int(named[2] or 0) >= gpus:
            cause = f"rabbet finds {gpus} GPUs" if gpus else _C.gpu_problem()
            raise ValueError(f"{op}: device is {device!r}, but {cause}.")
    if is_tensor(array):
        return array.to(named[0])
    if named[1] == "cpu":
        return to_numpy(array)
    with _cupy().cuda.Device(named[2] and int(named[2])):
        return _cupy().asarray(array)


def own_kind(op: str, name: str, array: Array) -> Array:
    """The array itself, or for another producer's, a NumPy or CuPy view of it."""
    if is_tensor(array) or is_cupy(array):
        return array
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    refuse_if_traced(op, name, array)
    if not hasattr(array, "__dlpack__") or is_numpy_scalar(array):
        raise TypeError(
            f"{op}: {name} is of type {type(array).__name__}; expected a NumPy, PyTorch or CuPy "
            "array, or another with __dlpack__."
        )
    return from_dlpack(array)


@contextlib.contextmanager
def library_of(array: Array) -> Iterator[Any]:
    """torch, cupy or numpy. Meanwhile CuPy works on the array's GPU."""
    if is_cupy(array):
        with array.device:
            yield _cupy()
    else:
        yield sys.modules["torch"] if is_tensor(array) else np


def count_beside(count: int, like: Array) -> Array:
    """0 to count - 1, as the kind of another array and on its device."""
    with library_of(like) as library:
        return library.arange(count, **({"device": like.device} if is_tensor(like) else {}))


def cast(array: Array, dtype: str) -> Array:
    """A copy with the dtype of this name."""
    with library_of(array) as library:
        if is_tensor(array):
            return array.to(getattr(library, dtype), copy=True)
        return array.astype(dtype)


def copy(array: Array) -> Array:
    """One of rabbet's results again, on its device."""
    with library_of(array):
        return array.clone() if is_tensor(array) else array.copy()


def padded(array: Array, length: int) -> Array:
    """A copy of a vector, with zeros after it up to this length."""
    with library_of(array) as library:
        pad = library.nn.functional.pad if is_tensor(array) else library.pad
        return pad(array, (0, length - len(array)))


def leading_rows(array: Array, length: int, *, copied: bool) -> Array:
    """array[:length], which keeps its place in the autograd graph even under no_grad."""
    recording = (
        sys.modules["torch"].inference_mode(array.is_inference()) if is_tensor(array) else None
    )
    with recording or contextlib.nullcontext():
        return copy(array[:length]) if copied else array[:length]


_C.register_arrays(sys.modules[__name__])
