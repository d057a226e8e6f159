"""Hugging Face models: quantise them to 8 bits, fuse their blocks, and save and load them."""

from rabbet._torch import hook as _torch_hook

_torch_hook.require_torch("rabbet.hf")

try:
    import transformers as _transformers  # noqa: F401
except ImportError as _error:
    raise ImportError("rabbet.hf needs transformers: pip install 'rabbet[hf]'") from _error

from rabbet.hf._fuse import fuse_model, unfuse_model  # noqa: E402
from rabbet.hf._load import load_w8a8  # noqa: E402
from rabbet.hf._mhc import patch_mhc, unpatch_mhc  # noqa: E402
from rabbet.hf._quantize import quantize_model  # noqa: E402
from rabbet.hf._save import save_w8a8  # noqa: E402

__all__ = [
    "fuse_model",
    "load_w8a8",
    "patch_mhc",
    "quantize_model",
    "save_w8a8",
    "unfuse_model",
    "unpatch_mhc",
]
