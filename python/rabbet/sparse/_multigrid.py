"""Multigrid, and the modes that it needs for elasticity."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from rabbet import _C
from rabbet._core import arrays, torch_link
from rabbet._core.dtypes import dtype_name
from rabbet._core.parameters import Array
from rabbet._core.results import like
from rabbet._core.warn import warn
from rabbet.sparse._matrix import BsrMatrix, Operand, operand_of
from rabbet.sparse._operators import gradient, private_operator

__all__ = ["Multigrid", "rigid_modes"]

_OP = "rabbet.sparse.Multigrid"


@private_operator(
    {"grad_r": like("grad_z")}, label="Multigrid.__call__", is_backward=True, traceable=False
)
def _cycle_backward(grad_z: Array, hierarchy: Any) -> Array:
    """A cycle is its own transpose."""
    return _C.sparse_cycle(hierarchy, grad_z)


@private_operator(
    {"z": like("r")},
    label="Multigrid.__call__",
    gradient=gradient(_cycle_backward, of=("r",)),
    traceable=False,
)
def _cycle(r: Array, hierarchy: Any) -> Array:
    return _C.sparse_cycle(hierarchy, r)


class Multigrid:
    """Algebraic multigrid by smoothed aggregation, to pass as a solver's `preconditioner`.

    With it, a solve's steps hardly grow as a mesh is refined. It is built on the device of A, waits
    for it, and keeps its own copy of what it needs. Every run gives the same bits.

    Args:
        A: Symmetric positive definite, with square blocks of float32 or float64.
        fixed: bool [shape[0]], as for `cg`. A solve must be given the same.
        modes: [shape[0], m] of A's dtype, with m up to 64: vectors that A nearly maps to zero. The
            default is a constant for each line of a block. Elasticity needs `rigid_modes`.
    """

    __slots__ = ("__weakref__", "_hierarchy", "_is_tracked", "_levels", "_recorded", "_witness")

    def __init__(
        self,
        A: BsrMatrix,  # noqa: N803
        *,
        fixed: Array | None = None,
        modes: Array | None = None,
    ) -> None:
        self._recorded: set[Any] = set()
        """The hierarchies that CUDA graphs have used, and may use again."""
        operand = operand_of(_OP, "A", A)
        self._adopt(operand, _C.sparse_multigrid(operand, fixed, modes))

    def _adopt(self, operand: Operand, built: tuple[Any, list[int]]) -> None:
        self._hierarchy, self._levels = built
        self._is_tracked = torch_link.needs_gradient(operand[3])
        self._witness = operand[1]
        """An array on the same device, by which to find its streams."""

    @property
    def levels(self) -> list[int]:
        """The size of each level in scalars, from `shape[0]` down."""
        return list(self._levels)

    def update(self, A: BsrMatrix) -> None:  # noqa: N803
        """Take new values on an equal structure, and keep `fixed`, `modes` and the aggregates.

        It waits for the device. If it fails, nothing has changed.
        """
        operand = operand_of(f"{_OP}.update", "A", A)
        # Another stream may still be using the levels that this frees.
        arrays.wait_for_device(self._witness)
        self._adopt(operand, _C.sparse_updated_multigrid(self._hierarchy, operand))

    def __call__(self, r: Array) -> Array:
        """One symmetric V-cycle, which roughly solves `A z = r`. It never waits.

        `r` is [shape[0]], of A's dtype. Where `fixed`, it is ignored and the result is 0. The cycle
        runs in float32, at any scale of A and `r`. Gradients reach `r`, but not A.
        """
        if self._is_tracked and sys.modules["torch"].is_grad_enabled():
            warn(
                f"{_OP}.__call__: the result has no gradient for A, which requires grad; call it "
                "or build the Multigrid under torch.no_grad(). A solve's gradient is whole anyway."
            )
        hierarchy = self._hierarchy
        z = _cycle(r, hierarchy)
        if arrays.stream_of(z) is None:
            self._recorded.add(hierarchy)
        return z

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{_OP}: it cannot be pickled or copied; keep A, and build it again.")

    def __repr__(self) -> str:
        return f"Multigrid(levels={self.levels})"


def rigid_modes(points: Array) -> Array:
    """The translations of a body, and then its rotations about its centre, for `Multigrid`.

    Args:
        points: The nodes' coordinates, [n, 2] or [n, 3] of float32 or float64.

    Returns:
        [2 n, 3] or [3 n, 6], of the same kind and dtype.
    """
    op = "rabbet.sparse.rigid_modes"
    points = arrays.own_kind(op, "points", points)
    if dtype_name(points.dtype) not in ("float32", "float64"):
        raise TypeError(f"{op}: points has dtype {points.dtype}; expected float32 or float64.")
    if points.ndim != 2 or points.shape[1] not in (2, 3):
        raise ValueError(
            f"{op}: points has shape {tuple(points.shape)}; expected (n, 2) or (n, 3)."
        )
    nodes, axes = points.shape
    with arrays.library_of(points) as library:
        # Far from the origin, a rotation would be a translation but for its last few digits. The
        # centre is that of the bounding box, which no order of summing can change.
        finite = library.where(library.isfinite(points), points, 0)
        centre = library.amin(finite, 0) / 2 + library.amax(finite, 0) / 2 if nodes else 0
        x, y, *rest = (points - centre).T
        zero, one = library.zeros_like(x), library.ones_like(x)
        if axes == 2:
            entries = [one, zero, -y, zero, one, x]
        else:
            z = rest[0]
            entries = [one, zero, zero, zero, z, -y]
            entries += [zero, one, zero, -z, zero, x]
            entries += [zero, zero, one, y, -x, zero]
        return library.stack(entries, 1).reshape(nodes * axes, len(entries) // axes)
