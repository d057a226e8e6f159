import signal
import time

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from hypothesis import given
from hypothesis import strategies as st

from backends import LAYOUTS, assert_same_bits
from rabbet import sparse
from systems import convection, free_sheet, held_by_penalties, matrix_of, random_system, tridiagonal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
both_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


def solve(backend, entries, b, side=1, dtype="float64", x0=None, fixed=None, **options):
    result = sparse.cg(
        matrix_of(backend, entries, side, dtype),
        backend.put(b, dtype),
        x0=None if x0 is None else backend.put(x0, dtype),
        fixed=None if fixed is None else backend.put(fixed, "bool"),
        **options,
    )
    return result._replace(x=backend.get(result.x))


def gradient_of_b(backend, entries, grad, side=1, dtype="float64", **options):
    b = backend.put(np.zeros(len(grad)), dtype).requires_grad_()
    x = sparse.cg(matrix_of(backend, entries, side, dtype), b, **options).x
    x.backward(backend.put(grad, dtype))
    return backend.get(b.grad)


@given(
    nodes=st.integers(0, 30),
    side=st.sampled_from([1, 2, 3, 4, 5, 6, 9, 17]),
    dtype=st.sampled_from(["float32", "float64"]),
    preconditioner=st.sampled_from(["block_jacobi", None]),
    share_fixed=st.sampled_from([0, 0.3, 1]),
    layout=st.sampled_from(LAYOUTS),
)
def test_agrees_with_a_dense_solve(
    backend, nodes, side, dtype, preconditioner, share_fixed, layout
):
    size = nodes * side
    rng = np.random.default_rng(size)
    dense, b = random_system(rng, size)
    x0, fixed = rng.integers(-4, 5, size) / 64, rng.random(size) < share_fixed
    rtol = 1e-5 if dtype == "float32" else 1e-12
    x, iterations, residual, converged = sparse.cg(
        matrix_of(backend, dense, side, dtype),
        backend.lay_out(b, layout, dtype),
        x0=backend.lay_out(x0, layout, dtype),
        fixed=backend.lay_out(fixed, layout) if share_fixed else None,
        rtol=rtol,
        preconditioner=preconditioner,
    )
    x, free = backend.get(x), ~fixed
    assert (type(iterations), type(residual), converged, x.dtype) == (int, float, True, dtype)
    assert (x[fixed] == x0[fixed]).all()
    reduced = (b - dense @ (x0 * fixed))[free]
    bound = rtol * np.linalg.norm(reduced)
    assert residual <= bound
    assert residual == pytest.approx(np.linalg.norm((b - dense @ x)[free]), abs=1e-13)
    # No eigenvalue is below 1.
    assert np.linalg.norm(x[free] - np.linalg.solve(dense[free][:, free], reduced)) <= bound


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float32", s) for s in (1, 2e-25, 1e35)] + [("float64", s) for s in (1e-305, 1e-160, 1e300)],
)
def test_the_size_of_b_does_not_matter(backend, dtype, scale):
    result = solve(backend, [[4, 1], [1, 3]], np.array([1, 2]) * scale, dtype=dtype)
    assert (result.converged, result.iterations) == (True, 2)
    np.testing.assert_allclose(result.x / scale, [1 / 11, 7 / 11], rtol=1e-6)


@both_dtypes
def test_scaling_by_a_power_of_two_changes_no_digit(framework, rng, dtype):
    dense, b = random_system(rng, 60)
    plain, scaled = (
        solve(framework, dense, b * s, 3, dtype, x0=b[::-1] * s, rtol=0, atol=1e-4 * s)
        for s in (1, 2.0**-80)
    )
    assert plain.iterations == scaled.iterations > 3
    assert_same_bits(scaled.x, plain.x * 2.0**-80)


@both_dtypes
def test_systems_that_take_one_step_or_none(backend, dtype):
    def outcome(*system, **options):
        x, iterations, _, converged = solve(backend, *system, dtype=dtype, **options)
        return x.round(5).tolist(), iterations, converged

    double = 2 * np.eye(2)
    assert outcome(double, [2, 6]) == ([1, 3], 1, True)
    assert outcome(double, [2, 6], x0=[1, 3], rtol=0) == ([1, 3], 0, True)
    assert outcome(double, [0, 0], x0=[1, 3]) == ([0, 0], 0, True)
    assert outcome([[2, 1], [1, 2]], [7, 3], x0=[3, 5], fixed=[1, 0]) == ([3, 0], 0, True)
    assert outcome([[2, 1], [1, 2]], [7, 4], fixed=[1, 0]) == ([0, 2], 1, True)
    blocks = scipy.linalg.block_diag([[2, 1], [1, 2]], [[5, -4], [-4, 5]])
    assert outcome(blocks, [3, 0, 9, 0], 2) == ([2, -1, 5, 4], 1, True)


@pytest.mark.parametrize("side", [3, 12, 40])
def test_block_jacobi_inverts_what_is_free_of_each_block(backend, rng, side):
    factors = rng.normal(size=(5, side, 2 * side))
    dense = scipy.linalg.block_diag(*factors @ factors.swapaxes(1, 2))
    fixed = rng.random(5 * side) < 0.3
    assert solve(backend, dense, np.ones(5 * side), side, fixed=fixed, rtol=1e-10).iterations == 1


@pytest.mark.parametrize("block", [[[0, 0], [0, 0]], [[1, 1], [1, 1]], [[1, 2], [2, 1]]])
def test_an_unused_node_counts_as_identity(backend, block):
    dense = scipy.linalg.block_diag([[2, 1], [1, 2]], block)
    on_the_block = np.array(block) @ [1, 1]
    result = solve(backend, dense, [3, 0, *on_the_block], 2)
    np.testing.assert_allclose(result.x, [2, -1, *np.sign(on_the_block)], atol=1e-12)


@pytest.mark.parametrize("rtol", [1e-1, 1e-4, 1e-9])
def test_stops_at_the_step_that_meets_the_bound(framework, rng, rtol):
    system = tridiagonal(3000, 2.05), rng.normal(size=3000)
    result = solve(framework, *system, rtol=rtol)
    with pytest.warns(RuntimeWarning, match="did not converge in .* reached maxiter"):
        short = solve(framework, *system, rtol=rtol, maxiter=result.iterations - 1)
    assert (short.iterations, short.converged) == (result.iterations - 1, False)
    assert result.residual <= rtol * np.linalg.norm(system[1]) < short.residual


def test_goes_on_when_only_the_recurrence_has_converged(framework):
    # The first correction is as large as x0, and so is rounded to a residual of about 1e3.
    system = tridiagonal(200, 3.0), np.ones(200)
    result = solve(framework, *system, dtype="float32", x0=1e9 * np.cos(np.arange(200)))
    assert result.converged
    assert np.linalg.norm(system[1] - system[0] @ result.x) <= 1e-6 * np.sqrt(200)


def test_says_when_rounding_keeps_it_from_the_bound(framework):
    matrix, b = tridiagonal(1000), np.full(1000, 0.1, np.float32)
    with pytest.warns(RuntimeWarning, match="no longer help") as caught:
        result = solve(framework, matrix, b, dtype="float32")
    assert caught[0].filename == __file__
    assert not result.converged
    assert result.iterations < 10_000
    assert result.residual == pytest.approx(np.linalg.norm(b - matrix @ result.x))
    place = np.arange(1, 1001)
    np.testing.assert_allclose(result.x, 0.05 * place * (1001 - place), rtol=1e-4)


@pytest.mark.parametrize(
    ("dense", "b"),
    [
        ([[1, 0], [0, -1]], [1, 1]),
        ([[0, 0], [0, 0]], [1, 1]),
        ([[1, 0], [0, np.nan]], [1, 1]),
        ([[1, 0], [0, 1]], [1, np.nan]),
        ([[1, 0], [0, 1]], [1, np.inf]),
    ],
)
def test_breakdown_stops_it(backend, dense, b):
    with pytest.warns(RuntimeWarning, match="broke down"):
        result = solve(backend, dense, b)
    assert (result.x.tolist(), result.iterations, result.converged) == ([0, 0], 0, False)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("dtype", "rtol", "reached"), [("float32", 1e-8, 1e-6), ("float64", 1e-18, 1e-13)]
)
def test_returns_the_best_that_it_reached(framework, seed, dtype, rtol, reached):
    rng = np.random.default_rng(seed)
    matrix, b = free_sheet(rng).astype(dtype), rng.normal(size=900)
    b = (b - b.mean()).astype(dtype)

    def failed(**options):
        with pytest.warns(RuntimeWarning, match="did not converge"):
            result = solve(framework, matrix, b, dtype=dtype, rtol=rtol, **options)
        residual = np.linalg.norm(b - matrix.astype(float) @ result.x)
        assert result.residual == pytest.approx(residual, rel=0.1)
        return result

    best = failed()
    assert best.residual < reached * np.linalg.norm(b)
    # Rounding errors pile up within one run, and there may be no steps left for a second.
    assert failed(maxiter=350).residual < 10 * reached * np.linalg.norm(b)
    assert failed(x0=best.x, maxiter=100).residual <= 2 * best.residual


def test_the_gradient_is_the_best_that_its_solve_reached(torch_device, rng):
    matrix, grad = free_sheet(rng).astype("float32"), rng.normal(size=900)
    grad -= grad.mean()
    with pytest.warns(RuntimeWarning, match="the gradient's solve did not converge"):
        adjoint = gradient_of_b(torch_device, matrix, grad, dtype="float32", rtol=1e-8)
    assert np.linalg.norm(grad - matrix.astype(float) @ adjoint) < 1e-6 * np.linalg.norm(grad)


def test_a_breakdown_returns_nothing_worse_than_the_start(framework):
    with pytest.warns(RuntimeWarning, match="broke down"):
        result = solve(framework, np.diag([1, -0.9]), [1, 1], preconditioner=None)
    assert (result.x.tolist(), result.iterations) == ([0, 0], 1)


def test_a_sound_solve_that_is_cut_short_returns_its_last_step(framework):
    """The residual of a smooth load rises at first, though every step lowers the error."""
    matrix, b = tridiagonal(1000).tocsr(), np.ones(1000)
    x = np.zeros(1000)
    for _ in range(2):
        expected = scipy.sparse.linalg.cg(matrix, b, x0=x, maxiter=20)[0]
        with pytest.warns(RuntimeWarning, match="reached maxiter"):
            x, _, residual, _ = solve(framework, matrix, b, x0=x, maxiter=20)
        assert residual > np.linalg.norm(b)
        np.testing.assert_allclose(x, expected, rtol=1e-8)


@both_dtypes
@pytest.mark.parametrize("penalty", [1e5, 1e8, 1e12])
@pytest.mark.parametrize("preconditioner", ["block_jacobi", None])
def test_penalties_do_not_hide_the_other_equations(framework, dtype, penalty, preconditioner):
    for x0 in (None, np.eye(51)[-1]):
        system = held_by_penalties(penalty)
        result = solve(framework, *system, dtype=dtype, x0=x0, preconditioner=preconditioner)
        assert result.converged
        # rtol times the condition number of the springs alone.
        np.testing.assert_allclose(result.x, np.linspace(0, 1, 51), atol=1e-3)


def test_penalties_that_leave_it_unsolved_are_named(framework):
    with pytest.warns(RuntimeWarning, match="penalties.*fixed="):
        result = solve(framework, *held_by_penalties(1e12), maxiter=5)
    assert (result.iterations, result.converged) == (5, False)
    assert solve(framework, *held_by_penalties(1e12), atol=2).iterations == 1


@both_dtypes
@pytest.mark.parametrize(("side", "maxiter"), [(1, None), (2, None), (1, 50)])
def test_asymmetry_is_named_and_ends_the_solve(framework, rng, dtype, side, maxiter):
    for b in (np.ones(2000), rng.normal(size=2000)):
        with pytest.warns(RuntimeWarning, match="A is not symmetric"):
            result = solve(framework, convection(2000), b, side, dtype, maxiter=maxiter)
        assert result.iterations < 1000
        assert result.residual <= 1.001 * np.linalg.norm(b)


@pytest.mark.parametrize("kind", ["rounding", "slight", "fixed", "identity"])
def test_asymmetry_that_does_no_harm_does_not_end_a_slow_solve(framework, kind):
    matrix = convection(1000, {"rounding": 1e-7, "slight": 1e-4}.get(kind, 0)).tolil()
    b, first = np.ones(1000), np.arange(1000) == 0
    if kind in ("fixed", "identity"):
        matrix[0, :2], b[0] = [1, 0], 0
    assert solve(framework, matrix, b, fixed=first if kind == "fixed" else None).iterations > 400


def test_rounding_and_fixed_rows_are_not_blamed_for_a_breakdown(framework):
    dense = [[1, 0, 0], [5, 1, 2], [5, 2 + 1e-6, 1]]
    with pytest.warns(RuntimeWarning, match="broke down"):
        solve(framework, dense, [0, 1, -1], fixed=[1, 0, 0])


@pytest.mark.parametrize("side", [1, 2, 3])
def test_a_gradient_that_needs_the_transpose_warns(torch_device, rng, side):
    """Such a solve converges, but its gradient would be that of another matrix."""
    symmetric, grad = random_system(rng, 60)
    gradient_of_b(torch_device, symmetric, grad, side)
    for row, column in [(0, 1), (59, 0), (17, 43), (59, 58)]:
        dense = symmetric.copy()
        dense[row, column] += 0.01
        with pytest.warns(RuntimeWarning, match="gradient.*A is not symmetric"):
            gradient_of_b(torch_device, dense, grad, side)


@pytest.mark.parametrize("name", ["1138_bus", "bcsstk13", "Erdos971", "west0067", "west0479"])
def test_public_matrices(torch_device, data_folder, name):
    entries = scipy.io.mmread(data_folder / f"{name}.mtx", spmatrix=False)
    b = entries @ np.cos(np.arange(entries.shape[0]))
    if name in ("1138_bus", "bcsstk13"):
        result = solve(torch_device, entries, b, rtol=1e-9)
    else:
        with pytest.warns(RuntimeWarning, match="did not converge"):
            result = solve(torch_device, entries, b, rtol=1e-9)
    residual = np.linalg.norm(b - entries @ result.x)
    assert result.converged == (residual <= 1e-9 * np.linalg.norm(b))
    assert result.residual == pytest.approx(residual, rel=1e-5)


def test_every_run_and_thread_count_gives_the_same_bits(torch_device, rng, threads):
    system = tridiagonal(600_000, 4.0), rng.normal(size=600_000), 2, "float32"
    results = []
    for count in (1, 3):
        threads(count)
        results.append(solve(torch_device, *system))
    assert results[0][1:] == results[1][1:]
    assert_same_bits(results[0].x, results[1].x)


def test_a_signal_stops_a_long_solve(torch_device):
    matrix = matrix_of(torch_device, tridiagonal(300_000))
    b = torch_device.put(np.ones(300_000))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.monotonic()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            sparse.cg(matrix, b)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert time.monotonic() - start < 5  # The whole solve takes minutes on a CPU.


EYE = sparse.from_scipy(scipy.sparse.eye_array(2))
ONES = np.ones(2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"A": np.eye(2)}, TypeError, "A is of type ndarray"),
        ({"A": sparse.from_scipy(scipy.sparse.eye_array(2, 3))}, ValueError, r"grid \(2, 3\)"),
        ({"A": sparse.from_scipy(scipy.sparse.eye_array(2, 4), (1, 2))}, ValueError, "square"),
        ({"A": sparse.from_scipy(scipy.sparse.eye_array(2, dtype=int))}, TypeError, "int64"),
        ({"A": sparse.from_triplets(*np.eye(2, dtype=int), None, (2, 2))}, ValueError, "alone"),
        ({"b": np.ones(2, np.float32)}, TypeError, "b has dtype float32; expected float64"),
        ({"b": np.ones((1, 2))}, ValueError, r"b has shape \(1, 2\).*expected \(2,\) or"),
        ({"x0": np.ones(3)}, ValueError, r"x0 has shape \(3,\)"),
        ({"fixed": np.array([0, 1])}, TypeError, "fixed has dtype int64; expected bool"),
        ({"fixed": np.array([True])}, ValueError, r"fixed has shape \(1,\)"),
        ({"rtol": -1}, ValueError, "rtol is -1"),
        ({"atol": np.nan}, ValueError, "atol is nan"),
        ({"rtol": "tight"}, TypeError, "rtol is of type str"),
        ({"maxiter": -1}, ValueError, "maxiter is -1"),
        ({"maxiter": 1.5}, TypeError, "maxiter is of type float"),
        ({"preconditioner": "ilu"}, ValueError, "preconditioner is 'ilu'"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=f"^rabbet.sparse.cg: .*{message}"):
        sparse.cg(**{"A": EYE, "b": ONES} | changes)
