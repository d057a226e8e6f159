"""What a checkpoint's files hold, and which tensor of the model each stored name belongs to."""

import collections
import contextlib
import dataclasses
import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import safetensors
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

_WEIGHT_END = re.compile(r"(weight|gate_up_proj|down_proj)(\$?)$")


@dataclasses.dataclass(frozen=True)
class Header:
    """A stored tensor that has not been read. `dtype` is as safetensors spells it: "I8", "F32"."""

    file: str
    key: str
    dtype: str
    shape: list[int]


def read_tensors(headers: Iterable[Header]) -> dict[str, Tensor]:
    """Opens each file once, since that takes longer than reading a small tensor."""
    by_file = operator.attrgetter("file")
    found: dict[str, Tensor] = {}
    for file, group in itertools.groupby(sorted(headers, key=by_file), by_file):
        with safetensors.safe_open(file, framework="pt") as tensors:
            found |= {header.key: tensors.get_tensor(header.key) for header in group}
    return found


def read_headers(op: str, files: Iterable[str | os.PathLike[str]]) -> dict[str, Header]:
    headers = {}
    for file in map(str, files):
        try:
            with safetensors.safe_open(file, framework="pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    part = tensors.get_slice(key)
                    headers[key] = Header(file, key, part.get_dtype(), part.get_shape())
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{op}: {file} is cut off or damaged ({error}); expected a whole safetensors file."
            ) from error
    return headers


@contextlib.contextmanager
def buffers_as_parameters(model: Any) -> Iterator[None]:
    """To split or transpose a tensor, transformers looks it up with `get_parameter`.

    That method refuses buffers such as ours, and would not know a scale by its stored name.
    """

    def find(name: str) -> Any:
        return operator.attrgetter(name.replace("_scale_inv", "_scale"))(model)

    model.get_parameter = find
    try:
        yield
    finally:
        del model.get_parameter


class _ScalesAsMatrices(ConversionOps):
    """Gives each expert's scales two axes, without which they could not be stacked and joined."""

    def convert(self, input_dict: dict[str, Any], *_args: Any, **kwargs: Any) -> dict[str, Any]:
        columns = kwargs["model"].get_buffer(kwargs["full_layer_name"]).shape[-1]
        return {key: [t.reshape(-1, columns) for t in parts] for key, parts in input_dict.items()}


def with_scales(transforms: list[Any], suffix: str) -> list[Any]:
    """transformers' rules for loading, and before each one for a weight, the same for its scales.

    Args:
        suffix: What the files add to a weight's name to name its scales.
    """
    result: list[Any] = [] if suffix == "_scale" else [WeightRenaming(f"{suffix}$", "_scale")]
    for transform in transforms:
        sides = transform._original_source_patterns, transform._original_target_patterns
        if all(_WEIGHT_END.search(pattern) for side in sides for pattern in side):
            patterns: Any = [[_WEIGHT_END.sub(r"\1_scale\2", p) for p in side] for side in sides]
            if isinstance(transform, WeightConverter):
                stacks = isinstance(transform.operations[0], MergeModulelist)
                patterns.append([_ScalesAsMatrices()] * stacks + transform.operations)
            twin = type(transform)(*patterns)
            twin.scope_prefix = transform.scope_prefix
            twin.base_model_prefix = transform.base_model_prefix
            result.append(twin)
        result.append(transform)
    return result


def stored_keys(
    model: Any, keys: Iterable[str], key_mapping: dict[str, str] | None, suffix: str
) -> dict[str, list[str]]:
    """For each tensor of the model, those of `keys` that transformers would load into it.

    It renames the layers of some models as it loads them, and splits or joins others.
    """
    transforms = with_scales(get_model_conversion_mapping(model, key_mapping), suffix)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    parts = {source: c.target_patterns for c in converters for source in c.source_patterns}
    state = model.state_dict()
    found = collections.defaultdict(list)
    prefix = model.base_model_prefix
    for stored in keys:
        key, source = rename_source_key(stored, renamings, converters, prefix, state)
        if key not in state and stored in state:
            key, source = stored, None
        # A tensor that is split is renamed to its first part.
        for part in parts[source] if source else [""]:
            found[key.replace(parts[source][0], part) if source else key].append(stored)
    return found
