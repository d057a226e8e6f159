"""Gives quantised decoder blocks a forward pass with merged products, and takes it back."""

import importlib
from typing import Any

import torch

from rabbet._core.warn import warn
from rabbet.nn import _swap


def fuse_model(model: torch.nn.Module) -> int:
    """Fuse the quantised Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE blocks of a model, in place.

    A fused block runs q, k and v as one product, and gate and up as another, with the norms and
    the activation inside the quantisers. Its layers, weights and `state_dict()` stay its own, and
    no weight is held twice. A block is left alone if its projections or norms have hooks, adapters
    or static scales, or are not all of one scheme. A fused one runs unfused while it has those, and
    outside `torch.no_grad()` and inference mode, so that every gradient is kept.

    Returns:
        The number of blocks newly fused. A warning says so if the model has none that is fused.
    """
    layers = _fused_layers("fuse_model", model)
    count, has_fused = 0, False
    for block in list(model.modules()):
        kind = layers.BY_ORIGINAL.get(type(block))
        if kind and not _swap.has_own_forward(block) and kind.projections_of(block, kind):
            _swap.change_class(block, kind)
            count += 1
        if isinstance(block, layers.FusedBlock):
            block.join()
            has_fused = True
    if not has_fused:
        warn(
            f"rabbet.hf.fuse_model: {type(model).__name__} has no block to fuse; expected Llama, "
            "Mistral, Qwen2, Qwen3 or Qwen3-MoE blocks whose projections are all quantised in one "
            "scheme, without hooks, adapters or static scales."
        )
    return count


def unfuse_model(model: torch.nn.Module) -> int:
    """Undo `fuse_model`, in place.

    Returns:
        The number of blocks restored.
    """
    layers = _fused_layers("unfuse_model", model)
    originals = {kind: original for original, kind in layers.BY_ORIGINAL.items()}
    blocks = {name: m for name, m in model.named_modules() if isinstance(m, layers.FusedBlock)}
    stuck = [n for n, m in blocks.items() if type(m) not in originals or _swap.has_own_forward(m)]
    _swap.warn_left_alone(
        "rabbet.hf.unfuse_model",
        stuck,
        "a forward set on the instance, or a new class, was put on top of the fused one. Remove "
        "that first",
    )
    for block in (block for name, block in blocks.items() if name not in stuck):
        _swap.change_class(block, originals[type(block)])
        for joined in vars(block).pop("_joined").values():
            joined.separate()
    return len(blocks) - len(stuck)


def _fused_layers(op: str, model: object) -> Any:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"rabbet.hf.{op}: model is a {type(model).__name__}; expected a torch.nn.Module."
        )
    # That module imports transformers' models, which takes seconds unless one is in use already.
    return importlib.import_module("rabbet.hf._fused_layers")
