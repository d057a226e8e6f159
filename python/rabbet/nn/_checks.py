"""The sizes and inputs that a linear layer accepts."""

import numbers

import torch

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_float(op: str, name: str, dtype: torch.dtype) -> None:
    if dtype not in _FLOATS:
        raise TypeError(
            f"{op}: {name} has dtype {dtype}; expected float16, bfloat16, float32 or float64."
        )


def check_features(op: str, in_features: int, out_features: int, max_in_features: int) -> None:
    for name, size in (("in_features", in_features), ("out_features", out_features)):
        if not isinstance(size, numbers.Integral):
            raise TypeError(f"{op}: {name} is {size!r}; expected an int.")
        if size < 0:
            raise ValueError(f"{op}: {name} is {size}; expected 0 or more.")
    if in_features > max_in_features:
        raise ValueError(f"{op}: in_features is {in_features}; expected at most {max_in_features}.")
