"""PyTorch modules built on rabbet's operators."""

from rabbet import _torch_hook

_torch_hook.require_torch("rabbet.nn")

from rabbet.nn._hyper import HyperConnection, HyperHead  # noqa: E402
from rabbet.nn._int8_linear import Int8Linear  # noqa: E402

__all__ = ["HyperConnection", "HyperHead", "Int8Linear"]

# Pickles name a class by its module, and the private one is free to move.
for _module in (HyperConnection, HyperHead, Int8Linear):
    _module.__module__ = __name__
