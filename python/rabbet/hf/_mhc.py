"""Runs the hyper-connections of transformers' models on rabbet.

A module is patched by changing its class. It stays the same object, so its parameters, hooks,
training flag and checkpointing function need no moving, and whoever refers to it still does.
"""

import importlib
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from rabbet._core.warn import warn
from rabbet.hf import _mhc_init
from rabbet.nn import HyperConnection, HyperHead, _swap
from rabbet.nn._hyper import _MAX_STREAMS

_CONNECTIONS = ("DeepseekV4HyperConnection", "Glm5NextTextHyperConnection")
_HEADS = ("DeepseekV4HyperHead", "HYV4HyperHead")
_LAYERS = ("DeepseekV4DecoderLayer", "Glm5NextTextDecoderLayer")


def _is_one_of(kind: type, names: tuple[str, ...]) -> bool:
    """False for a subclass, or a namesake in a model's own code: either may compute otherwise."""
    return kind.__name__ in names and kind.__module__.startswith("transformers.models.")


def _is_patched(module: nn.Module) -> bool:
    return "_before_patch_mhc" in vars(module)


def _is_patched_class(kind: type) -> bool:
    return kind in (HyperConnection, HyperHead) or kind.__module__ == "rabbet.hf._mhc_layers"


def _can_patch(module: Any) -> bool:
    if not _is_one_of(type(module), _CONNECTIONS + _HEADS + _LAYERS):
        return False
    # The fused operators do the norm's work without calling it.
    norm = getattr(module, "input_norm", None)
    if norm is not None and (_swap.has_forward_hooks(norm) or _swap.has_own_forward(norm)):
        return False
    return not _swap.has_own_forward(module)


def _check_is_module(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"rabbet.hf.{op}: model is of type {type(model).__name__}; expected a torch.nn.Module."
        )


def _become(module: Any, kind: type[nn.Module], **attributes: float) -> None:
    added = attributes.keys() - vars(module).keys()
    vars(module).update(attributes, _before_patch_mhc=(type(module), sorted(added)))
    _swap.change_class(module, kind)


def _sizes(module: Any, weight: nn.Parameter) -> dict[str, float]:
    n, norm = module.hc_mult, module.input_norm
    # The name of the norm's epsilon depends on the version of transformers.
    eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    return {"hidden_size": weight.shape[1] // n, "n": n, "norm_eps": eps}


def patch_mhc(model: nn.Module) -> int:
    """Run a model's hyper-connections on rabbet's fused operators, in place.

    Each `DeepseekV4HyperConnection` and `Glm5NextTextHyperConnection` becomes a
    `rabbet.nn.HyperConnection`, and each `DeepseekV4HyperHead` and `HYV4HyperHead` a
    `rabbet.nn.HyperHead`. Their decoder layers write the streams with `rabbet.mhc.post`.
    Parameter objects, state-dict keys, hooks, a device map, `init_weights`, gradient checkpointing
    and other models stay as they were. A module that cannot be patched is named in a warning.

    Returns:
        The number of connections and heads newly replaced.
    """
    _check_is_module("patch_mhc", model)
    modules: dict[str, Any] = dict(model.named_modules())
    candidates = {
        name: module
        for name, module in modules.items()
        if not _is_patched(module)
        and any(_is_one_of(base, _CONNECTIONS + _HEADS + _LAYERS) for base in type(module).__mro__)
    }
    usable = {name: module for name, module in candidates.items() if _can_patch(module)}
    found = {name: m for name, m in usable.items() if not _is_one_of(type(m), _LAYERS)}
    for name, module in found.items():
        if module.hc_mult > _MAX_STREAMS:
            raise ValueError(
                f"rabbet.hf.patch_mhc: {name or 'model'} has {module.hc_mult} streams; "
                f"expected at most {_MAX_STREAMS}."
            )
    fused = {*found.values(), *filter(_is_patched, modules.values())}
    # That module imports transformers' models, which takes seconds unless one is in use already.
    layers = {
        layer: getattr(importlib.import_module("rabbet.hf._mhc_layers"), type(layer).__name__)
        for name, layer in usable.items()
        if name not in found
        # A wrapper, such as activation checkpointing's, may lie around a connection.
        and all(fused.intersection(part.modules()) for part in (layer.attn_hc, layer.ffn_hc))
    }
    owners = [module for module in modules.values() if isinstance(module, PreTrainedModel)]
    _swap.warn_left_alone(
        "rabbet.hf.patch_mhc",
        candidates.keys() - usable.keys(),
        "rabbet cannot replace a subclass, a forward set on the instance, or hooks on input_norm. "
        "Patch before adding those, and before fully_shard",
    )
    owned = {module for owner in owners for module in owner.modules()}
    if any(m not in owned and next(m.parameters()).is_meta for m in found.values()):
        warn(
            "rabbet.hf.patch_mhc: model is only a part of a transformers model, whose init_weights "
            "will pass over the patched modules; expected the whole model, or a call of their "
            "reset_parameters.",
        )

    for module in found.values():
        if _is_one_of(type(module), _HEADS):
            _become(module, HyperHead, **_sizes(module, module.hc_fn))
        else:
            options = {"iters": module.hc_sinkhorn_iters, "eps": module.hc_eps}
            _become(module, HyperConnection, **_sizes(module, module.fn), **options)
    for module, kind in layers.items():
        _become(module, kind)
    for owner in owners:
        if any(map(_is_patched, owner.modules())):
            _mhc_init.install(owner)
    return len(found)


def unpatch_mhc(model: nn.Module) -> int:
    """Undo `patch_mhc`, in place.

    Returns:
        The number of connections and heads restored.
    """
    _check_is_module("unpatch_mhc", model)
    patched = {name: module for name, module in model.named_modules() if _is_patched(module)}
    stuck = [
        name
        for name, module in patched.items()
        if _swap.has_own_forward(module) or not _is_patched_class(type(module))
    ]
    _swap.warn_left_alone(
        "rabbet.hf.unpatch_mhc",
        stuck,
        "a forward set on the instance, or a new class such as fully_shard's, was put on top of "
        "the patch. Remove that first",
    )
    restored = 0
    for module in (module for name, module in patched.items() if name not in stuck):
        restored += isinstance(module, HyperConnection | HyperHead)
        kind, added = vars(module).pop("_before_patch_mhc")
        _swap.change_class(module, kind)
        for name in added:
            delattr(module, name)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not any(map(_is_patched, module.modules())):
            _mhc_init.remove(module)
    return restored
