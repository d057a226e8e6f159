"""A GPT-2's weights as NumPy arrays, from the hub, from a folder, or made up."""

import contextlib
import dataclasses
import json
import operator
import pathlib

import numpy as np

from rabbet._core.arrays import Array
from rabbet._demo.errors import DemoError

EMBEDDINGS = "wte.weight"
MLP = ("h.0.mlp.c_fc.weight", "h.0.mlp.c_fc.bias")

_OTHERWISE = "Pass --synthetic to run without a download, or --model FOLDER."


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    tensors: dict[str, Array]
    """The weights in float32, by their names without the prefix "transformer."."""
    words: dict[int, str]
    """The text of each token, by its id. It is empty when the model has no vocabulary file."""


def synthetic_model() -> Model:
    rng = np.random.default_rng(0)
    shapes = {EMBEDDINGS: (16_384, 768), MLP[0]: (768, 3072), MLP[1]: (3072,)}
    shapes |= {f"h.{layer}.attn.c_proj.weight": (768, 768) for layer in range(6)}
    shapes |= {f"h.{layer}.ln_1.weight": (768,) for layer in range(6)}
    tensors = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return Model("synthetic weights", tensors, {})


def _download(name: str) -> pathlib.Path:
    import huggingface_hub

    try:
        weights = huggingface_hub.hf_hub_download(name, "model.safetensors")
        if huggingface_hub.try_to_load_from_cache(name, "vocab.json") is None:
            with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
                huggingface_hub.hf_hub_download(name, "vocab.json")
    except Exception as error:  # The hub's client raises those of several HTTP libraries.
        raise DemoError(
            f"{name} is not a folder, and the Hugging Face hub could not be reached or has no such "
            f"model with a model.safetensors ({type(error).__name__}). {_OTHERWISE}"
        ) from error
    return pathlib.Path(weights).parent


def _read_tensors(file: pathlib.Path) -> dict[str, Array]:
    import safetensors

    try:
        stored = safetensors.deserialize(file.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise DemoError(f"{file} is not a readable safetensors file: {error}") from error
    tensors = {}
    for name, entry in stored:
        if entry["dtype"] == "BF16":  # NumPy lacks it, but it is the upper half of a float32.
            values = (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif entry["dtype"] in ("F16", "F32", "F64"):
            values = np.frombuffer(entry["data"], f"<f{int(entry['dtype'][1:]) // 8}")
        else:
            continue
        shaped = values.astype(np.float32, copy=False).reshape(entry["shape"])
        tensors[name.removeprefix("transformer.")] = shaped
    return tensors


def _read_words(file: pathlib.Path) -> dict[int, str]:
    if not file.exists():
        return {}
    try:
        # GPT-2's vocabulary writes a leading space as U+0120.
        ids = json.loads(file.read_bytes())
        return {operator.index(i): word.replace("\u0120", " ") for word, i in ids.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise DemoError(f"{file} is not a JSON object of token ids: {error}") from error


def load_model(name: str) -> Model:
    try:
        folder = pathlib.Path(name).expanduser()
        folder = folder if folder.is_dir() else _download(name)
        files = sorted(folder.glob("*.safetensors"))
        tensors = {key: array for file in files for key, array in _read_tensors(file).items()}
    except ImportError as error:
        raise DemoError(
            f"reading a model needs {error.name}: pip install 'rabbet[demo]', or pass --synthetic."
        ) from error
    if not files:
        raise DemoError(f"{folder} holds no .safetensors file.")
    for needed in (EMBEDDINGS, *MLP):
        if needed not in tensors:
            raise DemoError(f"{name} is not a GPT-2: it has no float tensor {needed}.")
    # Older checkpoints store each layer's causal mask, which is not a weight.
    masks = (".attn.bias", ".attn.masked_bias")
    weights = {key: array for key, array in sorted(tensors.items()) if not key.endswith(masks)}
    return Model(name, weights, _read_words(folder / "vocab.json"))
