"""Vectors of +1 and -1 packed into bits, their matrix product, and nearest-neighbour search."""

from rabbet._core.publish import publish as _publish
from rabbet.bits._index import *
from rabbet.bits._product import *
from rabbet.bits._search import *

_publish(globals())
