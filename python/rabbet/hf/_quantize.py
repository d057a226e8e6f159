"""Replaces a model's float linear layers with int8 ones."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from rabbet._core.warn import warn
from rabbet.hf._calibrate import output_peaks, watching_hooks
from rabbet.hf._layers import (
    FloatLinear,
    base_layers,
    is_plain_linear,
    tied_modules,
    weight_by_output,
)
from rabbet.hf._save import keep_wrapper_in_pickles
from rabbet.hf._smooth import Fold, find_folds
from rabbet.nn import Int8Linear, _swap
from rabbet.nn._int8_linear import MAX_IN_FEATURES
from rabbet.nn._readers import read_directly

_OP = "rabbet.hf.quantize_model"

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize_model(
    model: Model,
    calibration: Iterable[Any] | None = None,
    *,
    alpha: float = 0.5,
    skip: Iterable[str] = ("lm_head",),
) -> Model:
    """Replace each `torch.nn.Linear` and GPT-2 `Conv1D` with an `Int8Linear`, in place.

    A new layer takes over the old one's hooks and attributes. Layers with tied weights and peft's
    adapters stay float. So does, with a warning, a layer that has a `forward` set on the instance,
    or an adapter other than plain LoRA. After an error the model is as it was.

    Args:
        model: In memory, on any device.
        calibration: Batches of `input_ids`, [batch, tokens] or [tokens], read once. With them,
            Llama and GPT-2 blocks get SmoothQuant first; other blocks are left unsmoothed.
        alpha: From 0 to 1: how much of the activations' range moves into the weights.
        skip: Layers to leave float, by the last parts of their dotted names, such as `"down_proj"`
            or `"layers.0.mlp.down_proj"`.

    Returns:
        `model`.
    """
    _check_arguments(model, calibration, alpha)
    skip = _checked_skip(skip)
    layers = _choose_layers(model, skip)
    if readers := read_directly(model, layers, unchanged=("device", "shape")):
        read = sorted(set(map(_skip_entry, readers)))
        warn(
            f"{_OP}: {type(model).__name__} has code that reads the weight of {', '.join(read)} "
            "without calling the layer, and in int8 that fails or gives wrong results; expected "
            f"skip={(*skip, *read)}, unless that code never runs.",
        )

    with torch.no_grad():
        for layer in layers.values():
            _swap.refresh_weights(layer)
        folds = [] if calibration is None else _plan_smoothing(model, calibration, float(alpha))
        factors_by_reader = {reader: factors for fold, factors in folds for reader in fold.readers}
        replacements = {
            name: _quantize_layer(name, layer, factors_by_reader.pop(layer, None))
            for name, layer in tqdm(layers.items(), desc="Quantising", unit="layer")
        }

        # The model is first touched here, after all that can fail or takes long.
        for fold, factors in folds:
            for parameter in fold.norm.parameters():
                parameter.div_(factors)
        for skipped, factors in factors_by_reader.items():
            weight_by_output(skipped).mul_(factors)
        for name, replacement in replacements.items():
            _swap.hand_over(layers[name], replacement)
            model.set_submodule(name, replacement)
    keep_wrapper_in_pickles(model)
    return model


def _check_arguments(model: object, calibration: object, alpha: Any) -> None:
    if not isinstance(model, torch.nn.Module) or is_plain_linear(model):
        raise TypeError(
            f"{_OP}: model is a {type(model).__name__}; expected a torch.nn.Module that holds "
            "linear layers. For one layer, use rabbet.nn.Int8Linear.from_float."
        )
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(
                f"{_OP}: model has {name} on the meta device; expected a model in memory, with "
                "nothing offloaded."
            )
    iterable = isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    if calibration is not None and (not iterable or isinstance(calibration, str | Mapping)):
        raise TypeError(
            f"{_OP}: calibration is a {type(calibration).__name__}; expected an iterable of "
            "input_ids batches, or None."
        )
    if not isinstance(alpha, numbers.Real):
        raise TypeError(f"{_OP}: alpha is {alpha!r}; expected a number from 0 to 1.")
    if not 0 <= float(alpha) <= 1:
        raise ValueError(f"{_OP}: alpha is {alpha}; expected a number from 0 to 1.")


def _checked_skip(skip: Any) -> list[str]:
    entries = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(entry, str) for entry in entries):
        raise TypeError(f"{_OP}: skip is {skip!r}; expected layer names, such as ('lm_head',).")
    return entries


def _skip_entry(name: str) -> str:
    """The end of a layer's name: its last part, with the one before it if that is an index."""
    parts = name.split(".")
    return ".".join(parts[-2:] if parts[-1].isdigit() else parts[-1:])


def _choose_layers(model: torch.nn.Module, skip: list[str]) -> dict[str, FloatLinear]:
    tied = tied_modules(model)
    endings = tuple(f".{entry.removeprefix('.')}" for entry in skip)
    layers, kept = {}, []
    for name, module, adapter_allows in base_layers(model):
        # peft moves a layer one level down, and `skip` goes by the name that it had.
        names = (name, name.replace(".base_layer", ""))
        if module in tied or any(f".{each}".endswith(endings) for each in names):
            continue
        if not adapter_allows or _swap.has_own_forward(module):
            kept.append(name)
            continue
        weight = weight_by_output(module)
        if not weight.is_floating_point() or weight.element_size() == 1:
            raise TypeError(
                f"{_OP}: model has {name}.weight of dtype {weight.dtype}; expected float16, "
                "bfloat16, float32 or float64."
            )
        if weight.shape[1] > MAX_IN_FEATURES:
            raise ValueError(
                f"{_OP}: model has {weight.shape[1]} input features in {name}; expected at most "
                f"{MAX_IN_FEATURES}, or the layer in skip."
            )
        layers[name] = module
    _swap.warn_left_alone(
        _OP,
        kept,
        "a forward set on the instance, or an adapter other than plain LoRA, may need the float "
        "weight. Add it after quantising, merge the adapter first, or put the layer in skip",
    )
    return layers


def _plan_smoothing(
    model: torch.nn.Module, calibration: Iterable[Any], alpha: float
) -> list[tuple[Fold, Tensor]]:
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()  # type: ignore[operator]
    folds = find_folds(model) if isinstance(model, PreTrainedModel) else {}
    if not folds:
        warn(
            f"{_OP}: calibration is not used, as {type(model).__name__} is not a transformers "
            "model with float Llama or GPT-2 blocks. It is quantised without SmoothQuant.",
        )
        return []
    parts = [part for fold in folds.values() for part in (fold.norm, *fold.readers)]
    with watching_hooks(parts) as altered:
        peaks = output_peaks(model, {name: fold.norm for name, fold in folds.items()}, calibration)
    unsafe = [name for name, f in folds.items() if not altered.isdisjoint([f.norm, *f.readers])]
    _swap.warn_left_alone(
        _OP,
        unsafe,
        "SmoothQuant would change the values that a hook or a forward of its own works on, in the "
        "norm or in a layer that reads it. Those layers are quantised without it",
    )
    safe = {name: peak for name, peak in peaks.items() if name not in unsafe}
    return [(folds[name], folds[name].factors(peak, alpha)) for name, peak in safe.items()]


def _quantize_layer(name: str, layer: FloatLinear, factors: Tensor | None) -> Int8Linear:
    weight = weight_by_output(layer)
    result = Int8Linear._from_weight(weight if factors is None else weight * factors, layer.bias)
    if not result.weight_scale.isfinite().all():
        raise ValueError(
            f"{_OP}: model has NaN or infinity in {name}.weight; expected finite weights."
        )
    return result
