"""PyTorch modules built on rabbet's operators."""

from rabbet._torch import hook as _torch_hook

_torch_hook.require_torch("rabbet.nn")

from rabbet.nn._binary import BinaryLinear, FrozenBinaryLinear  # noqa: E402
from rabbet.nn._freeze import freeze_binary  # noqa: E402
from rabbet.nn._hyper import HyperConnection, HyperHead  # noqa: E402
from rabbet.nn._linear import Float8Linear, Int8Linear  # noqa: E402

__all__ = [
    "BinaryLinear",
    "Float8Linear",
    "FrozenBinaryLinear",
    "HyperConnection",
    "HyperHead",
    "Int8Linear",
    "freeze_binary",
]

# Pickles name a class by its module, and the private one is free to move.
for _module in (
    BinaryLinear,
    Float8Linear,
    FrozenBinaryLinear,
    HyperConnection,
    HyperHead,
    Int8Linear,
):
    _module.__module__ = __name__
