"""Elementwise operators and norms over lists of arrays, hundreds of arrays to a launch.

They mean what `torch._foreach_*` means. Arrays are float16, bfloat16 (both computed in float32 and
rounded once), float32 or float64, and complex where a function says so. A list may mix dtypes and
devices; partners at one index share shape, device and dtype, but need not share strides.

Everything is checked before anything changes. An array that appears twice is updated twice, and
may be its own partner. There is no autograd: in grad mode, updating a tensor that requires grad is
a `RuntimeError`, and reading one gives a warning.
"""

from rabbet._core.publish import publish as _publish
from rabbet.foreach._clip import *
from rabbet.foreach._elementwise import *
from rabbet.foreach._functions import *
from rabbet.foreach._norm import *

_publish(globals())
