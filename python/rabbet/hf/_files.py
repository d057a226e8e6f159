"""What a checkpoint's files hold, and which layer of the model each stored name belongs to."""

import collections
import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import safetensors
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


@dataclasses.dataclass(frozen=True)
class Header:
    """A stored tensor that has not been read. `dtype` is as safetensors spells it: "I8", "F32"."""

    file: str
    key: str
    dtype: str
    shape: list[int]

    def read(self) -> Tensor:
        with safetensors.safe_open(self.file, framework="pt") as tensors:
            tensor: Tensor = tensors.get_tensor(self.key)
        return tensor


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


def stored_names(
    model: Any, names: Iterable[str], key_mapping: dict[str, str] | None
) -> dict[str, list[str]]:
    """For each layer of the model, those of `names` whose weight transformers would load into it.

    It renames the layers of some models as it loads them, and splits or joins others.
    """
    transforms = get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    parts = {source: c.target_patterns for c in converters for source in c.source_patterns}
    state = model.state_dict()
    found = collections.defaultdict(list)
    for name in names:
        key, source = rename_source_key(
            f"{name}.weight", renamings, converters, model.base_model_prefix, state
        )
        # A tensor that is split is renamed to its first part.
        keys = [key.replace(parts[source][0], part) for part in parts[source]] if source else [key]
        for key in keys:
            found[key.removesuffix(".weight")].append(name)
    return found
