"""Checks a folder's 8-bit tensors by their headers, under the names that they have there.

transformers casts and merges tensors as it reads them, so afterwards it is too late to tell that a
weight had another dtype, or which expert was missing.
"""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rabbet.hf._files import Header, read_tensors
from rabbet.nn._schemes import scale_shape
from rabbet.nn._swap import some

STORED_DTYPES = {"int8": "I8", "float8": "F8_E4M3", "float8_block": "F8_E4M3"}

_OP = "rabbet.hf.load_w8a8"
_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.([^.]+)\.weight")


def lacking(op: str, names: Sequence[str]) -> ValueError:
    return ValueError(
        f"{op}: the weights lack {some(names)}; expected every tensor that config.json calls for."
    )


def check_dtype(weight: Header, scheme: str) -> None:
    if weight.dtype != STORED_DTYPES[scheme]:
        dtype = "int8" if scheme == "int8" else "float8_e4m3fn"
        raise ValueError(f"{_OP}: {weight.key} is not stored as {dtype}; expected {dtype}.")


def check_scale(op: str, headers: Mapping[str, Header], key: str, scheme: str, suffix: str) -> None:
    """The scales of one stored weight, whose name is the weight's with `suffix` added."""
    weight, scale = headers[key], headers.get(key + suffix)
    if scale is None:
        raise lacking(op, [key + suffix])
    if not scale.dtype.startswith(("F", "BF")):
        raise ValueError(f"{op}: {scale.key} has dtype {scale.dtype}; expected a float dtype.")
    if len(weight.shape) != 2:
        return
    expected, has_blocks = scale_shape(weight.shape, scheme), scheme == "float8_block"
    # Older releases of transformers drop the axes of length 1 from an expert's scales.
    accepted = [_squeezed(expected)] if has_blocks else [_squeezed(expected), []]
    if _squeezed(scale.shape) not in accepted:
        raise ValueError(
            f"{op}: {scale.key} has shape {tuple(scale.shape)}; expected {expected}"
            f"{'' if has_blocks else ' or one element'}, since {key} has {tuple(weight.shape)}."
        )


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def by_expert(keys: Sequence[str], count: int) -> list[list[str]]:
    """Each expert's stored weights, of those that make up one tensor; none if that is whole."""
    matches = [match for key in keys if (match := _ONE_EXPERT.fullmatch(key))]
    parts = sorted({(match[1], match[3]) for match in matches})
    table = [[f"{start}.{i}.{part}.weight" for start, part in parts] for i in range(count)]
    if missing := {key for row in table for key in row}.difference(keys):
        raise lacking(_OP, sorted(missing))
    return table if parts else []


def check_experts(
    headers: Mapping[str, Header], keys: Sequence[str], shape: Sequence[int], suffix: str
) -> None:
    """That experts which are stored one by one can be stacked into a tensor of this shape."""
    table = by_expert(keys, shape[0])
    for key in (key for row in table for key in row):
        weight, scale, first = headers[key], headers[key + suffix], headers[table[0][0] + suffix]
        expected = [shape[1] // len(table[0]), shape[2]]
        if weight.shape != expected:
            raise ValueError(
                f"{_OP}: {key} has shape {tuple(weight.shape)}; expected {tuple(expected)}."
            )
        if _squeezed(scale.shape) != _squeezed(first.shape):
            raise ValueError(
                f"{_OP}: {scale.key} has shape {tuple(scale.shape)}; expected that of "
                f"{first.key}, {tuple(first.shape)}."
            )


def read_input_scales(headers: Mapping[str, Header], keys: Sequence[str], count: int) -> Tensor:
    """Each expert's static scale, which transformers has no rule to stack."""
    table = by_expert(keys, count) or [list(keys)]
    names = [f"{key.removesuffix('.weight')}.input_scale" for row in table for key in row]
    if missing := [name for name in names if name not in headers]:
        raise lacking(_OP, missing)
    tensors = read_tensors([headers[name] for name in names])
    for name in names:
        if tensors[name].numel() != 1:
            raise ValueError(
                f"{_OP}: {name} has shape {tuple(tensors[name].shape)}; expected one element."
            )
    scales = torch.stack([tensors[name].float().reshape(()) for name in names]).view(count, -1)
    if len(differing := (scales[:, 1:] != scales[:, :1]).nonzero()):
        first = int(differing[0, 0]) * scales.shape[1]
        raise ValueError(
            f"{_OP}: {names[first]} and {names[first + 1]} differ; expected one scale for the "
            "input that both layers read."
        )
    return scales[:, 0].contiguous()
