"""Runs the hyper-connections of transformers' models on rabbet.

A module is patched by changing its class. It stays the same object, so its parameters, hooks,
training flag and checkpointing function need no moving, and whoever refers to it still does.
"""

import importlib
from typing import Any

from torch import nn

from rabbet.nn import HyperConnection, HyperHead
from rabbet.nn._hyper import _MAX_STREAMS

_CONNECTIONS = ("DeepseekV4HyperConnection", "Glm5NextTextHyperConnection")
_HEADS = ("DeepseekV4HyperHead", "HYV4HyperHead")
_LAYERS = ("DeepseekV4DecoderLayer", "Glm5NextTextDecoderLayer")


def _is_one_of(module: nn.Module, names: tuple[str, ...]) -> bool:
    """Not for a subclass, or a namesake from a model's own code: either may compute otherwise."""
    kind = type(module)
    return kind.__name__ in names and kind.__module__.startswith("transformers.models.")


def _check_is_module(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"rabbet.hf.{op}: model is of type {type(model).__name__}; expected a torch.nn.Module."
        )


def _become(module: Any, kind: type[nn.Module], **attributes: float) -> None:
    added = attributes.keys() - vars(module).keys()
    vars(module).update(attributes, _before_patch_mhc=(type(module), sorted(added)))
    module.__class__ = kind


def _sizes(module: Any, weight: nn.Parameter) -> dict[str, float]:
    n, norm = module.hc_mult, module.input_norm
    # The name depends on the version of transformers.
    eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    return {"hidden_size": weight.shape[1] // n, "n": n, "norm_eps": eps}


def patch_mhc(model: nn.Module) -> int:
    """Run a model's hyper-connections on rabbet's fused operators, in place.

    Each `DeepseekV4HyperConnection` and `Glm5NextTextHyperConnection` becomes a
    `rabbet.nn.HyperConnection`, and each `DeepseekV4HyperHead` and `HYV4HyperHead` a
    `rabbet.nn.HyperHead`. Their decoder layers write the streams with `rabbet.mhc.post`.
    Parameter objects, state-dict keys, gradient checkpointing and other models stay as they were.

    Returns:
        The number of connections and heads newly replaced.
    """
    _check_is_module("patch_mhc", model)
    modules: dict[str, Any] = dict(model.named_modules())
    found = {name: m for name, m in modules.items() if _is_one_of(m, _CONNECTIONS + _HEADS)}
    for name, module in found.items():
        if module.hc_mult > _MAX_STREAMS:
            raise ValueError(
                f"rabbet.hf.patch_mhc: {name or 'model'} has {module.hc_mult} streams; "
                f"expected at most {_MAX_STREAMS}."
            )
    # Importing these takes seconds, unless the model is already theirs.
    layers = {
        module: getattr(importlib.import_module("rabbet.hf._mhc_layers"), type(module).__name__)
        for module in modules.values()
        if _is_one_of(module, _LAYERS) and {module.attn_hc, module.ffn_hc} <= {*found.values()}
    }

    for module in found.values():
        if _is_one_of(module, _HEADS):
            _become(module, HyperHead, **_sizes(module, module.hc_fn))
        else:
            options = {"iters": module.hc_sinkhorn_iters, "eps": module.hc_eps}
            _become(module, HyperConnection, **_sizes(module, module.fn), **options)
    for module, kind in layers.items():
        _become(module, kind)
    return len(found)


def unpatch_mhc(model: nn.Module) -> int:
    """Undo `patch_mhc`, in place.

    Returns:
        The number of connections and heads restored.
    """
    _check_is_module("unpatch_mhc", model)
    restored = 0
    for module in model.modules():
        if "_before_patch_mhc" not in vars(module):
            continue
        restored += isinstance(module, HyperConnection | HyperHead)
        module.__class__, added = vars(module).pop("_before_patch_mhc")
        for name in added:
            delattr(module, name)
    return restored
