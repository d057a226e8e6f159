"""What src/python/torch.cpp asks of PyTorch through Python, by its public functions."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version as increment_version

from rabbet._torch import private as private


class OutOfMemoryError(MemoryError, torch.OutOfMemoryError):
    """What NumPy and CuPy raise, and also what code that searches for a batch size waits for."""


def raise_if_out_of_memory(error: BaseException, on_gpu: bool) -> None:
    """`error` came of making an empty tensor. On the CPU that fails for one reason alone."""
    if isinstance(error, torch.OutOfMemoryError if on_gpu else RuntimeError):
        raise OutOfMemoryError(*error.args) from None


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, gpu: int) -> Tensor:
    """On the GPU with this index, or on the CPU for -1."""
    device = torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def probe() -> Tensor:
    """A tensor with memory, whatever mode or default device the importer has set."""
    return torch.frombuffer(bytearray(24), dtype=torch.uint8)


def storage_of(tensor: Tensor) -> tuple[int, int]:
    """Its address and its size in bytes."""
    storage = tensor.untyped_storage()
    try:
        return storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        # PyTorch refuses to give the null address of a ZeroTensor's storage.
        return 0, storage.nbytes()


def owns_memory(tensor: Tensor) -> bool:
    """False for a subclass that stands for a tensor, such as a FakeTensor or a DTensor."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def describe(tensor: Tensor) -> str:
    return f"a tensor of layout {tensor.layout} and dtype {tensor.dtype} on {tensor.device}"
