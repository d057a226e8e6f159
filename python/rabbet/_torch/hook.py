"""Connects rabbet to PyTorch once both are imported, in either order, without importing it.

An operator reads the three names below from here at each call.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_OLDEST_TORCH = "2.10"

operators: Any = None
"""rabbet._torch_ops, once PyTorch is there."""

needs_dispatcher: Callable[..., bool] = lambda _first, _differentiable=False: False  # noqa: E731
"""Whether a call whose first array is this one must go through torch.ops."""

needs_gradient: Callable[..., bool] = lambda *_arrays: False  # noqa: E731
"""Whether autograd is recording, and one of these arrays is a tensor that requires grad."""


def _connect() -> None:
    global operators, needs_dispatcher, needs_gradient
    # An older PyTorch must still import; its tensors then count as plain DLPack producers.
    if operators is None and sys.modules["torch"].__version__ >= _OLDEST_TORCH:
        operators = importlib.import_module("rabbet._torch_ops")
        needs_dispatcher = operators.needs_dispatcher
        needs_gradient = operators.needs_gradient


def require_torch(user: str) -> None:
    """Import PyTorch, or raise an ImportError that says who needs it."""
    needs = f"{user} needs PyTorch {_OLDEST_TORCH} or later"
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"{needs}: pip install torch") from error
    _connect()
    if operators is None:
        raise ImportError(f"{needs}, but {torch.__version__} is installed.")


class _TorchFinder(importlib.abc.MetaPathFinder):
    """Finds torch as the other finders would, and connects after it has been executed."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _ConnectingLoader(spec.loader)
        return spec


class _ConnectingLoader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _connect()


def install() -> None:
    if sys.modules.get("torch") is not None:
        _connect()
    else:
        sys.meta_path.insert(0, _TorchFinder())
