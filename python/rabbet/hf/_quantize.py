"""Replaces a model's float linear layers and experts with 8-bit ones."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from rabbet._core.warn import warn
from rabbet.hf._calibrate import output_peaks, watching_hooks
from rabbet.hf._experts import Experts, is_plain_experts
from rabbet.hf._head import find_head, untie_head
from rabbet.hf._layers import base_layers, is_plain_linear, routers, tied_modules, weight_by_output
from rabbet.hf._save import keep_wrapper_in_pickles
from rabbet.hf._smooth import Fold, find_folds
from rabbet.nn import _swap
from rabbet.nn._linear import MAX_IN_FEATURES, empty_linear
from rabbet.nn._readers import read_directly
from rabbet.nn._schemes import DTYPES, Quantized

_OP = "rabbet.hf.quantize_model"

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize_model(
    model: Model,
    calibration: Iterable[Any] | None = None,
    *,
    alpha: float = 0.5,
    skip: Iterable[str] = ("lm_head",),
    scheme: str = "int8",
    head: bool = False,
) -> Model:
    """Give each `torch.nn.Linear`, GPT-2 `Conv1D` and set of experts 8-bit weights, in place.

    A new layer takes over the old one's hooks and attributes. Layers with tied weights, routers and
    peft's adapters stay float. So does, with a warning, a layer that has a `forward` set on the
    instance, or an adapter other than plain LoRA. A bad argument, a weight that is not finite or a
    failed calibration leaves the model as it was. Each float weight is dropped as it is replaced.

    Args:
        model: In memory, on any device.
        calibration: Batches of `input_ids`, [batch, tokens] or [tokens], read once. With them,
            Llama, Mistral, Qwen2, Qwen3, Phi-3, Gemma 2 and 3 and GPT-2 blocks get SmoothQuant
            first; other blocks are left unsmoothed.
        alpha: From 0 to 1: how much of the activations' range moves into the weights.
        skip: Layers to leave float, by the last parts of their dotted names, such as `"down_proj"`,
            `"layers.0.mlp.down_proj"` or `"experts"`.
        scheme: `"int8"` or `"float8"`, with a scale for each output channel and each token; or
            `"float8_block"`, with one for each 128 x 128 weights and each 128 features of a token.
        head: Whether the output layer gets 8-bit weights of its own, even if it is tied or in
            `skip`. The embedding stays float, and the model's config unties the two.

    Returns:
        `model`.
    """
    _check_arguments(model, calibration, alpha)
    if not isinstance(scheme, str) or scheme not in DTYPES:
        raise ValueError(f"{_OP}: scheme is {scheme!r}; expected {' or '.join(map(repr, DTYPES))}.")
    if head not in (True, False):
        raise TypeError(f"{_OP}: head is {head!r}; expected True or False.")
    skip = _checked_skip(skip)
    head_name = find_head(model) if head else None
    layers = _choose_layers(model, skip, head_name)
    if readers := read_directly(model, layers, unchanged=("device", "shape")):
        read = sorted(set(map(_skip_entry, readers)))
        warn(
            f"{_OP}: {type(model).__name__} has code that reads the weight of {', '.join(read)} "
            "without calling the layer, and in 8 bits that fails or gives wrong results; expected "
            f"skip={(*skip, *read)}, unless that code never runs.",
        )
    _warn_if_most_stays_float(model, layers, skip)

    with torch.no_grad():
        for name in layers:
            _swap.refresh_weights(layers[name])
        folds = [] if calibration is None else _plan_smoothing(model, calibration, float(alpha))
        for name in layers:
            _check_finite(name, layers[name])

        # The model is first touched here, after all that bad input can make fail. Each step leaves
        # a model that works, and drops the last references to the float layers that it replaces.
        keep_wrapper_in_pickles(model)
        with tqdm(total=len(layers), desc="Quantising", unit="layer") as progress:
            while folds:
                progress.update(_replace_smoothed(model, layers, scheme, *folds.pop()))
            for name in list(layers):
                _replace(model, name, _quantize_layer(layers.pop(name), scheme))
                if name == head_name:
                    untie_head(model)
                progress.update()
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


def _is_skipped(name: str, skip: list[str]) -> bool:
    endings = tuple(f".{entry.removeprefix('.')}" for entry in skip)
    # peft moves a layer one level down, and `skip` goes by the name that it had.
    return any(f".{each}".endswith(endings) for each in (name, name.replace(".base_layer", "")))


def _float_weights(layer: Any) -> dict[str, Tensor]:
    """Each as [..., out_features, in_features]."""
    if is_plain_linear(layer):
        return {"weight": weight_by_output(layer)}
    return {name: getattr(layer, name) for name in Experts._weights}


def _choose_layers(model: torch.nn.Module, skip: list[str], head: str | None) -> dict[str, Any]:
    stay_float = tied_modules(model) | routers(model)
    experts = [
        (name, module, not name.endswith(".base_layer"))
        for name, module in model.named_modules()
        if name and is_plain_experts(module)
    ]
    layers, kept = {}, []
    for name, module, adapter_allows in (*base_layers(model), *experts):
        if name != head and (module in stay_float or _is_skipped(name, skip)):
            continue
        if not adapter_allows or _swap.has_own_forward(module):
            kept.append(name)
            continue
        for role, weight in _float_weights(module).items():
            if not weight.is_floating_point() or weight.element_size() == 1:
                raise TypeError(
                    f"{_OP}: model has {name}.{role} of dtype {weight.dtype}; expected float16, "
                    "bfloat16, float32 or float64."
                )
            if weight.shape[-1] > MAX_IN_FEATURES:
                raise ValueError(
                    f"{_OP}: model has {weight.shape[-1]} input features in {name}; expected at "
                    f"most {MAX_IN_FEATURES}, or the layer in skip."
                )
        layers[name] = module
    _swap.warn_left_alone(
        _OP,
        kept,
        "a forward set on the instance, or an adapter other than plain LoRA, may need the float "
        "weight. Add it after quantising, merge the adapter first, or put the layer in skip",
    )
    return layers


def _warn_if_most_stays_float(
    model: torch.nn.Module, layers: Mapping[str, Any], skip: list[str]
) -> None:
    quantised = sum(w.numel() for layer in layers.values() for w in _float_weights(layer).values())
    left_out = set()
    for name, module in model.named_modules():
        if isinstance(module, Quantized):
            quantised += sum(getattr(module, role).numel() for role in module._weights)
        if name in layers or isinstance(module, torch.nn.Embedding) or _is_skipped(name, skip):
            left_out.update(module.parameters(recurse=name in layers))
    left = {n: p.numel() for n, p in model.named_parameters() if p.ndim > 1 and p not in left_out}
    if quantised < sum(left.values()):
        warn(
            f"{_OP}: only {quantised / (quantised + sum(left.values())):.0%} of the matrix weights "
            f"outside embeddings and skip are quantised. The largest that stays float is "
            f"{max(left, key=left.__getitem__)}."
        )


def _plan_smoothing(
    model: torch.nn.Module, calibration: Iterable[Any], alpha: float
) -> list[tuple[Fold, Tensor]]:
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()  # type: ignore[operator]
    folds = find_folds(model) if isinstance(model, PreTrainedModel) else {}
    if not folds:
        warn(
            f"{_OP}: calibration is not used, as {type(model).__name__} is not a transformers "
            "model with float Llama, Mistral, Qwen2, Qwen3, Phi-3, Gemma 2 or 3 or GPT-2 blocks. "
            "It is quantised without SmoothQuant.",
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


def _check_finite(name: str, layer: Any) -> None:
    for role, weight in _float_weights(layer).items():
        if weight.numel() and not torch.stack(weight.aminmax()).float().isfinite().all():
            raise ValueError(
                f"{_OP}: model has NaN or infinity in {name}.{role}; expected finite weights."
            )


def _replace_smoothed(
    model: torch.nn.Module, layers: dict[str, Any], scheme: str, fold: Fold, factors: Tensor
) -> int:
    """Takes the fold's readers out of `layers`, and returns how many there were."""
    names = {layer: name for name, layer in layers.items() if layer in fold.readers}
    replacements = {
        name: _quantize_layer(layers.pop(name), scheme, factors) for name in names.values()
    }
    fold.divide_norm(factors)
    for reader in fold.readers:
        if reader in names:
            _replace(model, names[reader], replacements[names[reader]])
        else:
            weight_by_output(reader).mul_(factors)
    return len(names)


def _quantize_layer(layer: Any, scheme: str, factors: Tensor | None = None) -> Quantized:
    if not is_plain_linear(layer):
        return Experts.from_float(layer, scheme)
    weight = weight_by_output(layer)
    result = empty_linear(weight.shape[1], weight.shape[0], False, scheme)
    return result._fill(weight if factors is None else weight * factors, layer.bias)


def _replace(model: torch.nn.Module, name: str, replacement: Quantized) -> None:
    _swap.hand_over(model.get_submodule(name), replacement)
    model.set_submodule(name, replacement)
