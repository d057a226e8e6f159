"""PyTorch's failures to allocate, as the MemoryError that NumPy and CuPy raise."""

import torch


class OutOfMemoryError(MemoryError, torch.OutOfMemoryError):
    """Also PyTorch's class, which code that searches for a batch size waits for."""


def raise_if_that(error: BaseException, on_gpu: bool) -> None:
    """`error` came of making an empty tensor. On the CPU that fails for one reason alone."""
    if isinstance(error, torch.OutOfMemoryError if on_gpu else RuntimeError):
        raise OutOfMemoryError(*error.args) from None
