"""Block-sparse (BSR) matrices, assembled from unordered triplets with repeats, and solved with."""

from rabbet._core.publish import publish as _publish
from rabbet.sparse._assembly import *
from rabbet.sparse._conversion import *
from rabbet.sparse._matrix import *
from rabbet.sparse._multigrid import *
from rabbet.sparse._solve import *

_publish(globals())
