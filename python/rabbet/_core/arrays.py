"""What each array framework does its own way. The C++ caster calls back into this module."""

import functools
import re
import sys
from typing import Any, TypeAlias

import numpy as np

from rabbet import _C

Array: TypeAlias = Any
"""A NumPy array, a PyTorch tensor, a CuPy array or any other DLPack producer."""

DTypeLike: TypeAlias = Any
"""A torch dtype, a NumPy dtype, or a name such as "bfloat16"."""

_DLPACK_GPUS = (2, 13)
_LEGACY_DEFAULT_STREAM = 1

_CODES = {name: code for code, name in enumerate(_C.DTYPE_NAMES)}
_TORCH_ONLY = ("bfloat16", "float8_e4m3fn")
_NUMPY_DTYPES = [None if name in _TORCH_ONLY else np.dtype(name) for name in _C.DTYPE_NAMES]


def is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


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


def export_dlpack(array: Array) -> object:
    """A capsule whose data is ready for work on the stream that the operator will use."""
    kind, index = array.__dlpack_device__()
    stream = (cupy_stream(index) or _LEGACY_DEFAULT_STREAM) if kind in _DLPACK_GPUS else None
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        # The protocol's way to reach a producer that predates max_version.
        return array.__dlpack__(stream=stream)


def holds_data(tensor: Array) -> bool:
    """False for a subclass that stands for a tensor, such as a FakeTensor or a DTensor."""
    return type(tensor).__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__


def dtensor_type() -> Any:
    """DTensor, or None while nothing has imported it, and so there are none."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(array: object) -> bool:
    kind = dtensor_type()
    return kind is not None and isinstance(array, kind)


def describe_tensor(tensor: Array) -> str:
    return f"a tensor of layout {tensor.layout} and dtype {tensor.dtype} on {tensor.device}"


def describable_copy(array: Array) -> Array:
    """The same values without lazy negation or conjugation, foreign byte order or odd strides."""
    if is_tensor(array):
        return array.detach().resolve_conj().resolve_neg()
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


def leading_rows(array: Array, length: int, *, copy: bool) -> Array:
    """array[:length], which keeps its place in the autograd graph even under no_grad."""
    if not is_tensor(array):
        return array[:length].copy() if copy else array[:length]
    with sys.modules["torch"].inference_mode(array.is_inference()):
        return array[:length].clone() if copy else array[:length]


_C.register_frameworks(sys.modules[__name__])
