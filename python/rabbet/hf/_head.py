"""Finds a model's output layer, and unties it from the embedding once it has weights of its own."""

import copy
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rabbet.hf._layers import is_plain_linear
from rabbet.nn._linear import QuantizedLinear

_OP = "rabbet.hf.quantize_model"


def find_head(model: Any) -> str:
    """The output layer's name. Raises if it cannot be given 8-bit weights that would load again."""
    outer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    head = getattr(outer, "base_layer", outer)
    if not (isinstance(head, QuantizedLinear) or (head is not None and is_plain_linear(head))):
        raise ValueError(
            f"{_OP}: head is True, but get_output_embeddings() of {type(model).__name__} gives no "
            "linear layer; expected a language model with its head, or head=False."
        )
    for owner in _owners(model):
        tied = _tied_to(owner, outer)
        if tied and (others := sorted(owner.all_tied_weights_keys.keys() - tied)):
            raise ValueError(
                f"{_OP}: head is True, but the config of {type(owner).__name__} cannot untie the "
                f"head without {others[0]}; expected head=False."
            )
    return next(str(name) for name, module in model.named_modules() if module is head)


def untie_head(model: Any) -> None:
    head = model.get_output_embeddings()
    around = [owner for owner in _owners(model) if _tied_to(owner, head)]
    if not around:
        return
    # A model that is still tied may share the config object, so this one gets a copy.
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)
    for owner in around:
        owner.all_tied_weights_keys = {}
        for config in (owner.config, owner.config.get_text_config()):
            config.tie_word_embeddings = False


def _owners(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _tied_to(owner: Any, head: object) -> set[str]:
    """The owner's entries for weights that it ties to the head's."""
    own = {f"{name}.weight" for name, module in owner.named_modules() if module is head}
    pairs = getattr(owner, "all_tied_weights_keys", {}).items()
    return {target for target, source in pairs if target in own or source in own}
