"""bicgstab and gmres, and what all three solvers take: several columns, and a preconditioner."""

import signal
import warnings

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
import torch

from backends import assert_same_bits
from rabbet import sparse
from systems import convection, held_by_penalties, matrix_of, random_system, tridiagonal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
unsymmetric = pytest.mark.parametrize("solver", [sparse.bicgstab, sparse.gmres])
every_solver = pytest.mark.parametrize("solver", [sparse.cg, sparse.bicgstab, sparse.gmres])


def solve(solver, backend, entries, b, side=1, dtype="float64", **options):
    result = solver(matrix_of(backend, entries, side, dtype), backend.put(b, dtype), **options)
    return result._replace(x=backend.get(result.x))


def upwind(side):
    """Convection and diffusion on a square grid, at a cell Peclet number of 1."""
    line = scipy.sparse.diags_array([-2.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line).tocsc()


def unsymmetric_system(rng, size):
    dense, b = random_system(rng, size)
    return dense - np.triu(dense, 1) / 2, b


@unsymmetric
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("preconditioner", ["block_jacobi", None])
def test_agrees_with_a_dense_solve(framework, rng, solver, dtype, rtol, preconditioner):
    for nodes, side, share in [
        (0, 1, 0),
        (1, 1, 0),
        (300, 1, 0.3),
        (9, 3, 0.3),
        (4, 9, 0),
        (3, 2, 1),
    ]:
        dense, b = unsymmetric_system(rng, nodes * side)
        x0, fixed = rng.integers(-4, 5, len(b)) / 64, rng.random(len(b)) < share
        given = {"x0": framework.lay_out(x0, "sliced", dtype), "fixed": framework.put(fixed)}
        options = {"rtol": rtol, "preconditioner": preconditioner, **given}
        x, _, residual, converged = solve(solver, framework, dense, b, side, dtype, **options)
        assert converged
        assert (x[fixed] == x0[fixed]).all()
        assert residual <= rtol * np.linalg.norm((b - dense @ (x0 * fixed))[~fixed])
        assert residual == pytest.approx(np.linalg.norm((b - dense @ x)[~fixed]), abs=1e-13)


@unsymmetric
def test_convection_and_diffusion(framework, solver):
    entries, b = upwind(64), np.ones(64 * 64)
    result, again = (solve(solver, framework, entries, b, rtol=1e-10) for _ in range(2))
    np.testing.assert_allclose(result.x, scipy.sparse.linalg.spsolve(entries, b), rtol=1e-7)
    assert_same_bits(result.x, again.x)


def test_strong_convection_in_one_dimension(framework):
    entries, b = convection(200), np.ones(200)
    result = solve(sparse.gmres, framework, entries, b, rtol=1e-8, restart=200)
    assert np.linalg.norm(b - entries @ result.x) <= 1e-8 * np.linalg.norm(b)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = solve(sparse.bicgstab, framework, entries, b, rtol=1e-8)
    met = np.linalg.norm(b - entries @ result.x) <= 1e-8 * np.linalg.norm(b)
    assert result.converged == met == (not caught)


@pytest.mark.filterwarnings("ignore:rabbet.sparse.bicgstab.*broke down")
def test_a_swap(framework):
    assert solve(sparse.gmres, framework, [[0, 1], [1, 0]], [1, 0]).x.tolist() == [0, 1]
    result = solve(sparse.bicgstab, framework, [[0, 1], [1, 0]], [1, 0])
    assert np.isfinite(result.x).all()
    assert result.converged == np.allclose(result.x, [0, 1], atol=1e-6)


def test_gmres_takes_scipys_steps_through_slow_restarts(framework):
    entries, b, steps = tridiagonal(60), np.ones(60), []
    counting = {"callback": steps.append, "callback_type": "pr_norm"}
    scipy.sparse.linalg.gmres(entries, b, rtol=0.2, restart=2, **counting)
    result = solve(sparse.gmres, framework, entries, b, rtol=0.2, restart=2, maxiter=5000)
    assert result.iterations == pytest.approx(len(steps), abs=2)
    assert result.iterations > 300


def test_a_matrix_from_chemical_engineering(framework, data_folder):
    entries, b = scipy.io.mmread(data_folder / "west0067.mtx"), np.ones(67)
    result = solve(sparse.gmres, framework, entries, b, rtol=1e-10, restart=67)
    np.testing.assert_allclose(result.x, np.linalg.solve(entries.toarray(), b), atol=1e-7)


@unsymmetric
def test_block_jacobi_inverts_any_regular_block(framework, rng, solver):
    blocks = rng.normal(size=(20, 3, 3)) * (1 - np.eye(3))
    result = solve(solver, framework, scipy.sparse.block_diag(blocks), np.ones(60), side=3)
    assert result.iterations == 1


@unsymmetric
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1e35), ("float64", 1e-300)])
def test_the_size_of_b_does_not_matter(framework, solver, dtype, scale):
    result = solve(solver, framework, [[4, 1], [2, 3]], np.array([6, 8]) * scale, dtype=dtype)
    np.testing.assert_allclose(result.x / scale, [1, 2], rtol=1e-5)


@unsymmetric
def test_penalties_do_not_hide_the_rest(framework, solver):
    options = {"restart": 60} if solver is sparse.gmres else {}
    result = solve(solver, framework, *held_by_penalties(1e12), **options)
    np.testing.assert_allclose(result.x, np.linspace(0, 1, 51), atol=1e-3)


@unsymmetric
@pytest.mark.parametrize(
    ("entries", "b", "options", "cause"),
    [
        (upwind(16), np.ones(256), {"maxiter": 3}, "in 3 steps.*it reached maxiter"),
        (upwind(16), np.ones(256), {"dtype": "float32", "rtol": 1e-12}, "no longer help"),
        ([[1, 0], [0, 0]], [0, 1], {}, "broke down"),
        ([[1, np.nan], [0, 1]], [1, 1], {}, "broke down"),
    ],
)
def test_a_failure_names_its_cause(framework, solver, entries, b, options, cause):
    with pytest.warns(RuntimeWarning, match=f"rabbet.sparse.{solver.__name__}: .*{cause}"):
        result = solve(solver, framework, entries, b, **options)
    assert not result.converged
    assert np.isfinite(result.x).all()
    assert not result.residual > np.linalg.norm(b)


@every_solver
def test_each_column_is_solved_as_if_alone(framework, rng, solver):
    matrix = matrix_of(framework, tridiagonal(40, 2.2), side=2)
    b, x0 = rng.normal(size=(2, 40, 3)) * [1, 0, 1e-20]
    fixed = framework.put(np.arange(40) < 3)
    together = solver(matrix, framework.lay_out(b, "transposed"), x0=framework.put(x0), fixed=fixed)
    alone = [
        solver(matrix, framework.put(b[:, i]), x0=framework.put(x0[:, i]), fixed=fixed)
        for i in range(3)
    ]
    assert_same_bits(framework.get(together.x), np.stack([framework.get(r.x) for r in alone], 1))
    assert together[1:] == (*(max(r[i] for r in alone) for i in (1, 2)), True)
    assert solver(matrix, framework.put(b[:, :0])).x.shape == (40, 0)
    with pytest.warns(RuntimeWarning, match="maxiter"):
        assert not solver(matrix, framework.put(b[:, :2]), maxiter=1).converged


@every_solver
def test_a_callers_preconditioner(framework, solver):
    entries, fixed = tridiagonal(50).toarray(), np.arange(50) < 2
    inverse = np.linalg.inv(entries[2:, 2:])

    def precondition(r):
        on_host = framework.get(r)
        assert not on_host[fixed].any()
        r[...] = 7
        return framework.lay_out([np.nan, np.inf, *(inverse @ on_host[2:])], "sliced")

    options = {"fixed": framework.put(fixed), "preconditioner": precondition}
    result = solve(solver, framework, entries, np.ones(50), **options)
    assert result.iterations == 1
    np.testing.assert_allclose(result.x, [0, 0, *inverse.sum(1)])

    plain, same = (
        solve(solver, framework, tridiagonal(50, 2.5), np.ones(50), preconditioner=choice)
        for choice in (None, lambda r: r)
    )
    assert same.iterations == plain.iterations


@every_solver
def test_a_wrong_preconditioner(framework, solver):
    def using(preconditioner):
        solve(solver, framework, tridiagonal(5), np.ones(5), preconditioner=preconditioner)

    with pytest.raises(ValueError, match=r"the preconditioner's result has shape \(4,\)"):
        using(lambda r: r[1:])
    with pytest.raises(TypeError, match="the preconditioner's result is of type NoneType"):
        using(lambda _: None)
    with pytest.raises(ZeroDivisionError):
        using(lambda _: 1 / 0)
    with pytest.warns(RuntimeWarning, match="broke down"):
        using(lambda r: 0 * r)


@every_solver
@pytest.mark.parametrize("columns", [(), (2,)])
def test_gradients(torch_device, rng, solver, columns):
    dense, _ = unsymmetric_system(rng, 4)
    index, fixed = (
        torch_device.put(np.indices((2, 2)).reshape(2, 4)),
        torch_device.put([0, 1, 0, 0]),
    )

    def solution(entries, b, x0):
        entries = entries + entries.T if solver is sparse.cg else entries
        blocks = entries.view(2, 2, 2, 2).transpose(1, 2).reshape(4, 2, 2)
        matrix = sparse.from_triplets(*index, blocks, (2, 2))
        return solver(matrix, b, x0=x0, fixed=fixed == 1, rtol=1e-13).x

    inputs = dense + rng.random((4, 4)), *rng.normal(size=(2, 4, *columns))
    tensors = [torch_device.put(array).requires_grad_() for array in inputs]
    assert torch.autograd.gradcheck(solution, tensors)


@unsymmetric
def test_ctrl_c_stops_a_solve(solver):
    matrix = sparse.from_scipy(tridiagonal(10**5))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            solver(matrix, np.cos(np.arange(10**5) ** 2.0), rtol=0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
