"""The conjugate gradient method."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from rabbet import _C
from rabbet._core.parameters import Array, Sizes
from rabbet._core.results import like
from rabbet._core.warn import warn
from rabbet.sparse._matrix import BsrMatrix
from rabbet.sparse._operators import gradient, private_operator

__all__ = ["CgResult", "cg"]

_OP = "rabbet.sparse.cg"
_DEFAULT_RTOL = 1e-6

# By the value of rabbet::sparse::CgStop.
_CAUSES = (
    None,
    "it reached maxiter",
    "it broke down, so A is not positive definite or an input is not finite",
    "more steps no longer help; try float64, or a larger rtol or atol",
    "A is not symmetric, which both the solve and its gradient need",
    "penalties, or other very stiff equations, hide the rest; hold those unknowns with fixed=",
)


class CgResult(NamedTuple):
    """What `cg` returns."""

    x: Array
    iterations: int
    residual: float
    """The true `|b - A x|`, worked out in float64."""
    converged: bool
    """Whether that is at most `max(rtol * |b|, atol)`, and not merely because of penalties."""


def _warn_unless_converged(solve: str, report: tuple[int, float, int, float]) -> None:
    iterations, residual, stop, b_norm = report
    if cause := _CAUSES[stop]:
        warn(
            f"{_OP}: {solve} did not converge in {iterations} steps, and leaves a residual of "
            f"{residual:.3g} for a right-hand side of {b_norm:.3g}: {cause}.",
            RuntimeWarning,
        )


@private_operator(
    dict.fromkeys(["grad_values", "grad_b", "grad_x0"], like("x")),
    label="cg",
    is_backward=True,
    traceable=False,
)
def _adjoint(
    grad_x: Array,
    x: Array,
    grid: Sizes,
    offsets: Array,
    columns: Array,
    values: Array,
    fixed: Array | None,
    rtol: float,
    maxiter: int | None,
    jacobi: bool,
    for_values: bool,
    for_x0: bool,
) -> tuple[Array | None, Array, Array | None]:
    matrix, options = (grid, offsets, columns, values), (rtol, 0.0, maxiter, jacobi)
    grads, report = _C.sparse_cg_backward(grad_x, matrix, x, fixed, options, for_values, for_x0)
    _warn_unless_converged("the gradient's solve", report)
    return grads


def _solve_backward(
    grad_x: Array,
    x: Array,
    report: Any,
    grid: Sizes,
    offsets: Array,
    columns: Array,
    values: Array,
    fixed: Array | None,
    rtol: float,
    atol: float,
    maxiter: int | None,
    jacobi: bool,
    for_values: bool,
    for_x0: bool,
) -> tuple[Array | None, Array, Array | None]:
    # atol is in the units of b, which mean nothing to the adjoint system.
    b_norm = report[3]
    share = min(float(atol) / b_norm, _DEFAULT_RTOL) if b_norm > 0 else _DEFAULT_RTOL
    options = float(rtol) or share, maxiter, jacobi
    return _adjoint(grad_x, x, grid, offsets, columns, values, fixed, *options, for_values, for_x0)


@private_operator(
    {"x": like("b"), "report": lambda _call: None},
    label="cg",
    gradient=gradient(_solve_backward, of=("values", "b", "x0")),
    traceable=False,
)
def _solve(
    b: Array,
    grid: Sizes,
    offsets: Array,
    columns: Array,
    values: Array | None,
    x0: Array | None,
    fixed: Array | None,
    rtol: float,
    atol: float,
    maxiter: int | None,
    jacobi: bool,
) -> tuple[Array, Any]:
    return _C.sparse_cg(
        (grid, offsets, columns, values), b, x0, fixed, (rtol, atol, maxiter, jacobi)
    )


def cg(
    A: BsrMatrix,  # noqa: N803
    b: Array,
    *,
    x0: Array | None = None,
    rtol: float = _DEFAULT_RTOL,
    atol: float = 0.0,
    maxiter: int | None = None,
    fixed: Array | None = None,
    preconditioner: Literal["block_jacobi"] | None = "block_jacobi",
) -> CgResult:
    """Solve `A x = b` by conjugate gradients, on the device of A. Waits for the end.

    It stops at the step where the recurrence meets `max(rtol * |b|, atol)`. If the true residual
    does not, or if penalties have inflated `|b|`, it goes on for as long as that helps. A solve
    that does not converge returns the best `x` that it reached, with a `RuntimeWarning` that names
    the cause. Gradients reach A's values, `b` and the fixed part of `x0`, by one more solve.

    Args:
        A: Symmetric positive definite, with square blocks of float32 or float64.
        b: [shape[0]], of A's dtype. `x` is of its kind.
        x0: Where to start; zeros by default.
        rtol: The bound on the residual, as a share of `|b|`.
        atol: The bound, where it is the larger.
        maxiter: The most steps; ten times the size by default.
        fixed: bool [shape[0]]. These unknowns keep their value in `x0`, and `b` and the norms are
            those of the system that is left for the others.
        preconditioner: `"block_jacobi"` or `None`. A diagonal block that is missing or not
            positive definite counts as identity.
    """
    if not isinstance(A, BsrMatrix):
        raise TypeError(f"{_OP}: A is of type {type(A).__name__}; expected a BsrMatrix.")
    jacobi = isinstance(preconditioner, str) and preconditioner == "block_jacobi"
    if not jacobi and preconditioner is not None:
        raise ValueError(
            f'{_OP}: preconditioner is {preconditioner!r}; expected "block_jacobi" or None.'
        )
    x, report = _solve(b, *A._operand(), x0, fixed, rtol, atol, maxiter, jacobi)
    _warn_unless_converged("the solve", report)
    iterations, residual, stop, _ = report
    return CgResult(x, iterations, residual, stop == 0)
