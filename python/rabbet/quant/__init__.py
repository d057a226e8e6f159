"""The int8 and float8 matrix product with scales, and the quantiser that feeds it."""

from rabbet._core.publish import publish as _publish
from rabbet.quant._product import *
from rabbet.quant._quantize import *

_publish(globals())
