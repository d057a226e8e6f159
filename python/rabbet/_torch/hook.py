"""Connects rabbet to PyTorch once both are imported, in either order, without importing it."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from rabbet._core.warn import warn

_OLDEST_TORCH = "2.10"

_is_connected = False
_failure: Exception | None = None


def _connect() -> None:
    """This runs inside another package's import, which must succeed whatever PyTorch this is.

    While rabbet is not connected, tensors count as plain DLPack producers.
    """
    global _is_connected, _failure
    version = sys.modules["torch"].__version__
    if _is_connected or _failure or version < _OLDEST_TORCH:
        return
    try:
        importlib.import_module("rabbet._torch.connection").connect()
        _is_connected = True
    except Exception as error:
        _failure = error
        # Under `-W error` the warning would itself end the import.
        with contextlib.suppress(RuntimeWarning):
            warn(
                f"rabbet cannot work with PyTorch {version} ({error!r}). Its functions return "
                "NumPy or CuPy arrays for tensors, and its modules and optimizers cannot be "
                "imported; upgrade rabbet, or use an earlier PyTorch.",
                RuntimeWarning,
            )


def require_torch(user: str) -> None:
    """Import PyTorch, or raise an ImportError that says who needs it."""
    if _is_connected:
        return
    needs = f"{user} needs PyTorch {_OLDEST_TORCH} or later"
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"{needs}: pip install torch") from error
    _connect()
    if _failure:
        raise ImportError(f"{user} cannot work with PyTorch {torch.__version__}.") from _failure
    if not _is_connected:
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
