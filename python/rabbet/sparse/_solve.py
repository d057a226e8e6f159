"""The conjugate gradient method."""

import warnings
from typing import Literal, NamedTuple

from rabbet import _C
from rabbet._core.arrays import Array
from rabbet._torch import hook as _torch_hook
from rabbet.sparse import _gradients
from rabbet.sparse._matrix import BsrMatrix

_OP = "rabbet.sparse.cg"
_DEFAULT_RTOL = 1e-6

# By the value of rabbet::sparse::CgStop.
_CAUSES = (
    None,
    "it reached maxiter",
    "it broke down, so A is not positive definite or an input is not finite",
    "more steps no longer help; try float64, or a larger rtol or atol",
)


class CgResult(NamedTuple):
    """What `cg` returns."""

    x: Array
    iterations: int
    residual: float
    """The true `|b - A x|`, worked out in float64."""
    converged: bool
    """Whether that is at most `max(rtol * |b|, atol)`."""


def _warn_unless_converged(solve: str, report: tuple[int, float, int, float]) -> None:
    iterations, residual, stop, b_norm = report
    if cause := _CAUSES[stop]:
        warnings.warn(
            f"{_OP}: {solve} did not converge in {iterations} steps, and leaves a residual of "
            f"{residual:.3g} for a right-hand side of {b_norm:.3g}: {cause}.",
            RuntimeWarning,
            stacklevel=3,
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
    does not, it goes on for as long as that helps. A solve that does not converge gives a
    `RuntimeWarning`. Gradients reach A's values, `b` and the fixed part of `x0`, by one more solve.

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
    operand = A._operand()
    x, report = _C.sparse_cg(operand, b, x0, fixed, (rtol, atol, maxiter, jacobi))
    _warn_unless_converged("the solve", report)
    iterations, residual, stop, b_norm = report

    structure, values = operand[:3], operand[3]
    if _torch_hook.needs_gradient(values, b, x0):
        # atol is in the units of b, which mean nothing to the adjoint system.
        share = min(float(atol) / b_norm, _DEFAULT_RTOL) if b_norm > 0 else _DEFAULT_RTOL
        options = (float(rtol) or share, 0.0, maxiter, jacobi)

        def backward(
            grad: Array, needed: _gradients.Needed, values: Array, x: Array, fixed: Array | None
        ) -> list[Array | None]:
            for_values, for_b, for_x0 = needed
            computed, report = _C.sparse_cg_backward(
                grad, (*structure, values), x, fixed, options, for_values, for_x0
            )
            _warn_unless_converged("the gradient's solve", report)
            grad_values, grad_b, grad_x0 = _gradients.spread(computed, (for_values, True, for_x0))
            return [grad_values, grad_b if for_b else None, grad_x0]

        x = _torch_hook.operators.with_backward(x, (values, b, x0), backward, values, x, fixed)
    return CgResult(x, iterations, residual, stop == 0)
