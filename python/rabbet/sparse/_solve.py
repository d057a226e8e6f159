"""The iterative solvers."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from rabbet import _C
from rabbet._core import arrays
from rabbet._core.parameters import Array, Sizes
from rabbet._core.results import like
from rabbet._core.warn import warn
from rabbet.sparse._matrix import BsrMatrix, operand_of
from rabbet.sparse._multigrid import Multigrid
from rabbet.sparse._operators import gradient, private_operator

__all__ = ["CgResult", "bicgstab", "cg", "gmres"]

_DEFAULT_RTOL = 1e-6

Preconditioner: TypeAlias = (
    Literal["block_jacobi", "multigrid"] | Multigrid | Callable[[Array], Array] | None
)

_BREAKDOWNS = {
    "cg": "so A is not positive definite or an input is not finite",
    "bicgstab": "as this method can; try gmres, unless A is singular or an input is not finite",
    "gmres": "so A or the preconditioner is singular, or an input is not finite",
}


def _cause(method: str, stop: int, preconditioner: Any) -> str:
    """By the value of rabbet::sparse::CgStop."""
    breakdown = _BREAKDOWNS[method]
    if method == "cg" and callable(preconditioner):
        breakdown += ", or the preconditioner is not positive definite"
    return (
        "",
        "it reached maxiter",
        f"it broke down, {breakdown}",
        "more steps no longer help; try float64, or a larger rtol or atol"
        + ", or a larger restart" * (method == "gmres"),
        "A is not symmetric, which both the solve and its gradient need; use bicgstab or gmres",
        "penalties, or other very stiff equations, hide the rest; hold those unknowns with fixed=",
    )[stop]


class CgResult(NamedTuple):
    """What a solver returns. With several columns, the numbers are the largest of any."""

    x: Array
    iterations: int
    residual: float
    """The true `|b - A x|`, worked out in float64."""
    converged: bool
    """Whether that is at most `max(rtol * |b|, atol)`, and not merely because of penalties."""


class _Report(NamedTuple):
    iterations: int
    residual: float
    stop: int
    b_norm: float


def _warn_unless_converged(method: str, solve: str, report: _Report, preconditioner: Any) -> None:
    if report.stop != 0:
        warn(
            f"rabbet.sparse.{method}: {solve} did not converge in {report.iterations} steps, and "
            f"leaves a residual of {report.residual:.3g} for a right-hand side of "
            f"{report.b_norm:.3g}: {_cause(method, report.stop, preconditioner)}.",
            RuntimeWarning,
        )


def _declare(method: str) -> Callable[..., tuple[Array, Any]]:
    """The operator of one method. Its preconditioner is as C++ takes it, or "multigrid"."""

    @private_operator(
        dict.fromkeys(["grad_values", "grad_b", "grad_x0"], like("x")),
        name=f"_sparse_{method}_backward",
        label=method,
        is_backward=True,
        traceable=False,
    )
    def adjoint(
        grad_x: Array,
        x: Array,
        record: Any,
        grid: Sizes,
        offsets: Array,
        columns: Array,
        values: Array,
        fixed: Array | None,
        for_values: bool,
        for_x0: bool,
    ) -> tuple[Array | None, Array, Array | None]:
        (rtol, atol, *rest), b_norm = record.options, record.report.b_norm
        # atol is in the units of b, which mean nothing to the adjoint system.
        share = min(float(atol) / b_norm, _DEFAULT_RTOL) if b_norm > 0 else _DEFAULT_RTOL
        matrix, options = (grid, offsets, columns, values), (float(rtol) or share, 0.0, *rest)
        backward = getattr(_C, f"sparse_{method}_backward")
        grads, report = backward(grad_x, matrix, x, fixed, options, for_values, for_x0)
        _warn_unless_converged(method, "the gradient's solve", _Report(*report), options[-1])
        return (*grads,)

    @private_operator(
        {"x": like("b"), "record": lambda _call: None},
        name=f"_sparse_{method}",
        label=method,
        gradient=gradient(adjoint, of=("values", "b", "x0")),
        traceable=False,
    )
    def solve(
        b: Array,
        grid: Sizes,
        offsets: Array,
        columns: Array,
        values: Array | None,
        x0: Array | None,
        fixed: Array | None,
        options: Any,
    ) -> tuple[Array, Any]:
        matrix = grid, offsets, columns, values
        if isinstance(options[-1], str):
            options = (*options[:-1], _C.sparse_multigrid(matrix, fixed, None)[0])
        x, report = getattr(_C, f"sparse_{method}")(matrix, b, x0, fixed, options)
        return x, _Record(_Report(*report), options)

    return solve


@dataclasses.dataclass(frozen=True)
class _Record:
    """What a solve leaves for its gradient, besides arrays."""

    report: _Report
    options: tuple[Any, ...]
    """rtol, atol, maxiter, restart and the preconditioner."""


_OPERATORS = {method: _declare(method) for method in _BREAKDOWNS}


def _for_native_code(op: str, preconditioner: Preconditioner) -> Any:
    if isinstance(preconditioner, Multigrid):
        return preconditioner._hierarchy
    if callable(preconditioner):

        def precondition(r: Array) -> Array:
            # The solution does not depend on the preconditioner, so there is nothing to record.
            recording = sys.modules["torch"].no_grad() if arrays.is_tensor(r) else None
            with recording or contextlib.nullcontext():
                return preconditioner(r)

        return precondition
    if preconditioner is None:
        return False
    if not isinstance(preconditioner, str) or preconditioner not in ("block_jacobi", "multigrid"):
        raise ValueError(
            f'{op}: preconditioner is {preconditioner!r}; expected "block_jacobi", "multigrid", a '
            "Multigrid, a function or None."
        )
    return preconditioner if preconditioner == "multigrid" else True


def _solve(
    method: str,
    matrix: BsrMatrix,
    vectors: tuple[Array, Array | None, Array | None],
    limits: tuple[float, float, int | None, int],
    preconditioner: Preconditioner,
) -> CgResult:
    op = f"rabbet.sparse.{method}"
    b, x0, fixed = vectors
    operand = operand_of(op, "A", matrix)
    options = *limits, _for_native_code(op, preconditioner)
    x, record = _OPERATORS[method](b, *operand, x0, fixed, options)
    report = record.report
    _warn_unless_converged(method, "the solve", report, options[-1])
    return CgResult(x, report.iterations, report.residual, report.stop == 0)


def cg(
    A: BsrMatrix,  # noqa: N803
    b: Array,
    *,
    x0: Array | None = None,
    rtol: float = _DEFAULT_RTOL,
    atol: float = 0.0,
    maxiter: int | None = None,
    fixed: Array | None = None,
    preconditioner: Preconditioner = "block_jacobi",
) -> CgResult:
    """Solve `A x = b` by conjugate gradients, on the device of A. Waits for the end.

    It stops at the step where the recurrence meets `max(rtol * |b|, atol)`. If the true residual
    does not, or if penalties have inflated `|b|`, it goes on for as long as that helps. A solve
    that does not converge returns the best `x` that it reached, with a `RuntimeWarning` that names
    the cause. Gradients reach A's values, `b` and the fixed part of `x0`, by one more solve.

    Args:
        A: Symmetric positive definite, with square blocks of float32 or float64.
        b: [shape[0]] or [shape[0], r], of A's dtype. `x` is of its kind. Each column is solved for
            as if it were alone.
        x0: Where to start, shaped as `b`; zeros by default.
        rtol: The bound on the residual, as a share of `|b|`.
        atol: The bound, where it is the larger.
        maxiter: The most steps; ten times the size by default.
        fixed: bool [shape[0]]. These unknowns keep their value in `x0`, and `b` and the norms are
            those of the system that is left for the others.
        preconditioner: `"block_jacobi"`, under which a diagonal block that is missing or not
            positive definite counts as identity; `"multigrid"`, made for this solve; a `Multigrid`;
            `None`; or a function from a vector to a vector. That gets [shape[0]], of `b`'s kind and
            with zeros where `fixed`, and what it returns there is ignored.
    """
    return _solve("cg", A, (b, x0, fixed), (rtol, atol, maxiter, 1), preconditioner)


def bicgstab(
    A: BsrMatrix,  # noqa: N803
    b: Array,
    *,
    x0: Array | None = None,
    rtol: float = _DEFAULT_RTOL,
    atol: float = 0.0,
    maxiter: int | None = None,
    fixed: Array | None = None,
    preconditioner: Preconditioner = "block_jacobi",
) -> CgResult:
    """As `cg`, for an A that need not be symmetric, by stabilised biconjugate gradients.

    A step has two products, and its memory is fixed. The residual may rise on the way, and the
    method can break down where `gmres` does not. `"block_jacobi"` inverts any regular diagonal
    block. The gradient solves with the transpose of A, and the same preconditioner.
    """
    return _solve("bicgstab", A, (b, x0, fixed), (rtol, atol, maxiter, 1), preconditioner)


def gmres(
    A: BsrMatrix,  # noqa: N803
    b: Array,
    *,
    restart: int = 30,
    x0: Array | None = None,
    rtol: float = _DEFAULT_RTOL,
    atol: float = 0.0,
    maxiter: int | None = None,
    fixed: Array | None = None,
    preconditioner: Preconditioner = "block_jacobi",
) -> CgResult:
    """As `bicgstab`, by GMRES, whose residual never rises.

    It keeps a vector for each step, or two with multigrid or a function, and starts afresh after
    `restart` steps. `iterations` and `maxiter` count those steps. It goes on for as long as a
    restart lowers the residual by a thousandth.
    """
    return _solve("gmres", A, (b, x0, fixed), (rtol, atol, maxiter, restart), preconditioner)
