"""Block-sparse (BSR) matrices, assembled from unordered triplets with repeats, and solved with."""

from rabbet.sparse._assembly import AssemblyPlan, from_scipy, from_triplets, plan, plan_elements
from rabbet.sparse._matrix import BsrMatrix
from rabbet.sparse._solve import CgResult, cg

__all__ = [
    "AssemblyPlan",
    "BsrMatrix",
    "CgResult",
    "cg",
    "from_scipy",
    "from_triplets",
    "plan",
    "plan_elements",
]

# Pickles name a class by its module, which must be one that will always exist.
AssemblyPlan.__module__ = BsrMatrix.__module__ = CgResult.__module__ = __name__
