"""Writes a quantised model to a folder, all of it or nothing."""

import contextlib
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import safetensors
import torch
from transformers import PreTrainedModel

from rabbet.hf._scheme import describe
from rabbet.nn import Int8Linear

_OP = "rabbet.hf.save_w8a8"
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")


def save_w8a8(
    model: PreTrainedModel, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB"
) -> None:
    """Save a model with `Int8Linear` layers in the compressed-tensors W8A8 layout.

    The configs and safetensors weights of a model already in the folder are replaced; other files,
    such as a tokenizer's, stay. After an error the folder is as it was.

    Args:
        model: From `quantize_model` or `load_w8a8`.
        folder: Made if it is missing.
        max_shard_size: The most that goes in one file: bytes, or a size such as `"500MB"`.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"{_OP}: model is a {type(model).__name__}; expected a transformers.PreTrainedModel."
        )
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"{_OP}: folder is {folder!r}; expected a path.")
    if folder == "":
        raise ValueError(f"{_OP}: folder is empty; expected a path, such as '.'.")
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{_OP}: folder '{folder}' is a file; expected a folder or a new path.")
    if not re.fullmatch(r"[1-9]\d*|\d+(\.\d+)? ?[KMGT]B", str(max_shard_size), re.IGNORECASE):
        raise ValueError(
            f"{_OP}: max_shard_size is {max_shard_size!r}; expected a positive number of bytes, "
            "or a size such as '500MB'."
        )
    if str(max_shard_size).isdigit():
        max_shard_size = int(max_shard_size)
    quantization_config = describe(model)
    if not quantization_config["config_groups"]:
        raise ValueError(
            f"{_OP}: model has no Int8Linear layer; expected one from quantize_model or load_w8a8."
        )

    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # Inside the folder, so that the files get to their places by renaming.
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            model.save_pretrained(scratch, max_shard_size=max_shard_size)
            ignore = quantization_config["ignore"]
            ignore += sorted(_stored_float_layers(model, scratch).difference(ignore))
            config_file = Path(scratch, "config.json")
            config = json.loads(config_file.read_bytes())
            config["quantization_config"] = quantization_config
            config_file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            _move_in(Path(scratch), folder)
    except BaseException:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def _headers(folder: str) -> Iterator[tuple[str, str, list[int]]]:
    """The name, dtype and shape of each stored tensor."""
    for file in Path(folder).glob("*.safetensors"):
        with safetensors.safe_open(file, framework="pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                header = tensors.get_slice(key)
                yield key, header.get_dtype(), header.get_shape()


def _stored_float_layers(model: torch.nn.Module, folder: str) -> set[str]:
    """By the names that other readers go by.

    transformers renames and joins some layers as it saves them, and stores as layers what it holds
    as bare tensors: experts and their routers.
    """
    floats, int8_stored = set(), 0
    for key, dtype, shape in _headers(folder):
        if dtype == "I8":
            int8_stored += math.prod(shape)
        elif key.endswith(".weight") and len(shape) == 2:
            floats.add(key.removesuffix(".weight"))
    if int8_stored < sum(m.weight.numel() for m in model.modules() if isinstance(m, Int8Linear)):
        raise ValueError(
            f"{_OP}: model has int8 and float layers that transformers joins in one tensor, among "
            f"{sorted({name.rpartition('.')[2] for name in floats})}; expected all or none of its "
            "parts in quantize_model's skip."
        )
    modules = model.named_modules(remove_duplicate=False)
    return floats - {name for name, m in modules if isinstance(m, torch.nn.Embedding | Int8Linear)}


def _move_in(source: Path, folder: Path) -> None:
    incoming = sorted(path.name for path in source.iterdir())
    outgoing = sorted(
        path.name
        for path in folder.iterdir()
        if not path.is_dir() and (path.name in incoming or _WEIGHT_FILE.fullmatch(path.name))
    )
    # Apart from `source`, so that the old files outlive even a failure to put them back.
    previous = Path(tempfile.mkdtemp(prefix=".previous-", dir=folder))
    moves = [(folder / name, previous / name) for name in outgoing]
    moves += [(source / name, folder / name) for name in incoming]
    started = []
    try:
        for origin, target in moves:
            started.append((origin, target))
            origin.replace(target)
    except BaseException:
        for origin, target in reversed(started):
            if not os.path.lexists(origin):
                target.replace(origin)
        previous.rmdir()
        raise
    shutil.rmtree(previous)
