"""Five operator families for NumPy, PyTorch and CuPy, on CPU SIMD and NVIDIA GPUs.

`mhc`, `quant`, `bits`, `sparse` and `foreach` need NumPy alone. `nn`, `optim` and `distributed`
need PyTorch, and `hf` needs transformers too; these load on first use.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from rabbet import _C, bits, foreach, mhc, quant, sparse
from rabbet._core.runtime import info, set_num_threads
from rabbet._torch import hook as _torch_hook

if TYPE_CHECKING:
    from rabbet import distributed as distributed
    from rabbet import hf as hf
    from rabbet import nn as nn
    from rabbet import optim as optim

__all__ = ["bits", "foreach", "info", "mhc", "quant", "set_num_threads", "sparse"]
__version__: str = _C.version()

_NEED_TORCH = ("distributed", "hf", "nn", "optim")


def __getattr__(name: str) -> ModuleType:
    if name in _NEED_TORCH:
        return importlib.import_module(f"rabbet.{name}")
    raise AttributeError(f"module 'rabbet' has no attribute {name!r}")


# Pickles of the first release name functions by the private modules in which they stood then.
sys.modules["rabbet._search"] = bits
sys.modules["rabbet._runtime"] = sys.modules[__name__]
vars(sys.modules["rabbet.sparse._assembly"])["from_scipy"] = sparse.from_scipy

_torch_hook.install()
