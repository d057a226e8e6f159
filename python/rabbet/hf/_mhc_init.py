"""Lets transformers initialise patched modules, which it recognises by their original classes."""

import functools
import weakref
from typing import Any

from torch import nn


class InitWeights:
    """Stands in for `_init_weights` on one model. Pickles of a patched model name this class.

    It refers to the model weakly, so that deleting a model still frees its memory at once.
    """

    def __init__(self, model: Any, own: Any) -> None:
        self._model = weakref.ref(model)
        self.own = own

    def __call__(self, module: Any) -> None:
        model: Any = self._model()
        init_weights = self.own or functools.partial(type(model)._init_weights, model)
        kind = type(module)
        if "_before_patch_mhc" in vars(module):
            module.__class__ = module._before_patch_mhc[0]
        try:
            init_weights(module)
        finally:
            module.__class__ = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return InitWeights, (self._model(), self.own)


def install(model: nn.Module) -> None:
    own = vars(model).get("_init_weights")
    if not isinstance(own, InitWeights):
        vars(model)["_init_weights"] = InitWeights(model, own)


def remove(model: nn.Module) -> None:
    installed = vars(model).get("_init_weights")
    if isinstance(installed, InitWeights):
        del vars(model)["_init_weights"]
        if installed.own:
            vars(model)["_init_weights"] = installed.own
