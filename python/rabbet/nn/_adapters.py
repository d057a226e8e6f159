"""Keeps peft from merging an adapter into 8-bit weights.

peft adds the adapter to `base_layer.weight`. On integers that fails, or with `safe_merge=True`
rounds the whole adapter to zero. A layer cannot see who wraps it, so PyTorch's hook for new
submodules finds the wrapper, whether it is made before or after the layer is quantised.
"""

import functools
from typing import Any, NoReturn

from torch import nn


def guard_merging(*kinds: type[nn.Module]) -> None:
    """Make `merge` raise in every adapter that has a layer of these classes as its base."""

    def on_new_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "base_layer" and isinstance(child, kinds) and hasattr(parent, "merge"):
            kind = next(kind.__name__ for kind in kinds if isinstance(child, kind))
            vars(parent)["merge"] = functools.partial(refuse, kind, "merged into")
            if getattr(parent, "merged_adapters", None):
                vars(parent)["unmerge"] = functools.partial(refuse, kind, "taken out of")

    nn.modules.module.register_module_module_registration_hook(on_new_submodule)


def refuse(kind: str, action: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise TypeError(
        f"rabbet.nn.{kind}: an adapter cannot be {action} 8-bit weights; expected it to stay "
        "beside them. To merge it, load it onto the float model, merge there, and then quantise."
    )
