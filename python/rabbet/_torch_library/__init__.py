"""The definitions of torch.ops.rabbet.

The fake implementations give shapes only: arguments are checked once, in C++, when the operator
runs.
"""

from rabbet._torch_library import bits, foreach, mhc, quant, search  # noqa: F401
from rabbet._torch_library.registry import ops as ops
