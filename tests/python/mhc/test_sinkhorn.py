import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends import FLOATS, LAYOUTS, assert_same_bits, dtype_name, round_to, unit_roundoff
from rabbet.mhc import sinkhorn


def reference(logits, iters=20, eps=1e-6, floor=None):
    def divide(p, sums):
        return np.divide(p, sums, out=np.zeros_like(p), where=sums != 0)

    logits = logits.astype(np.float64)
    top = logits.max(-1, keepdims=True)
    p = np.exp(logits - np.where(top == -np.inf, 0, top))
    p = divide(p, p.sum(-1, keepdims=True)) + (eps if floor is None else floor)
    p = divide(p, p.sum(-2, keepdims=True) + eps)
    for _ in range(iters - 1):
        p = divide(p, p.sum(-1, keepdims=True) + eps)
        p = divide(p, p.sum(-2, keepdims=True) + eps)
    return p


def assert_close(actual, expected, dtype):
    # The promised accuracy, plus the one rounding to a 16-bit result.
    atol = 1e-8 if dtype == "float64" else 2e-5
    np.testing.assert_allclose(actual, expected, rtol=unit_roundoff(dtype), atol=atol)


def run(backend, logits, *args, dtype="float32", **kwargs):
    return backend.get(sinkhorn(backend.put(logits, dtype), *args, **kwargs))


def zeros_with(n, index, value):
    logits = np.zeros((n, n))
    logits[index] = value
    return logits


@pytest.mark.parametrize(
    ("logits", "options", "index", "expected"),
    [
        (np.zeros((4, 4)), {}, ..., 0.24999975),
        (zeros_with(4, (0, 0), 120), {}, (0, 0), 0.9638287),
        (zeros_with(4, (0, 0), 120), {}, (1, 1), 0.3333241),
        (zeros_with(4, (..., 3), [-20, -40, -40, -40]), {}, (0, 3), 0.2500963),
        (np.zeros((2, 2)), {"iters": 1, "eps": 0.1}, ..., 0.4615385),
        (np.zeros((2, 2)), {"iters": 1, "eps": 0.1, "floor": 0}, ..., 0.4545455),
        (zeros_with(4, (..., 3), -np.inf), {"eps": 0}, ..., [0.25, 0.25, 0.25, 0]),
        (zeros_with(2, (0, 0), 8), {}, (0, 0), 0.9715041),
    ],
)
def test_known_values(backend, logits, options, index, expected):
    actual = run(backend, logits, **options)[index]
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=2e-6)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64])
def test_every_size_and_dtype(backend, rng, n):
    for dtype in filter(backend.holds, FLOATS):
        logits = round_to(rng.normal(0, 16, (37, n, n)), dtype)
        result = sinkhorn(backend.put(logits, dtype))
        assert dtype_name(result) == dtype
        assert_close(backend.get(result), reference(logits), dtype)


@pytest.mark.parametrize("count", [0, 1, 7, 12_801])
@pytest.mark.parametrize("n", [3, 4, 6])
def test_writes_each_matrix_and_nothing_else(backend, rng, count, n):
    logits = round_to(rng.normal(size=(count, n, n)), "float32")
    out, check_guards = backend.guarded(logits.shape, "float32")
    assert sinkhorn(backend.put(logits), out=out) is out
    check_guards()
    assert_close(backend.get(out), reference(logits), "float32")


@given(
    n=st.integers(1, 64),
    batch=st.lists(st.integers(0, 5), max_size=2),
    iters=st.integers(1, 30),
    eps=st.sampled_from([0, 1e-7, 1e-6, 0.1, 3, 1e20]),
    floor=st.sampled_from([None, 0, 1e-3]),
    masked=st.sampled_from([0, 0.5, 0.95]),
    seed=st.integers(0, 99),
)
def test_matches_float64(backend, n, batch, iters, eps, floor, masked, seed):
    rng = np.random.default_rng(seed)
    logits = round_to(rng.normal(0, 4, (*batch, n, n)), "float32")
    logits[rng.random(logits.shape) < masked] = -np.inf
    actual = run(backend, logits, iters, eps, floor=floor)
    assert_close(actual, reference(logits, iters, eps, floor), "float32")


@pytest.mark.parametrize("n", [4, 64])
@pytest.mark.parametrize("eps", [0, 1e-6])
def test_many_rounds_of_a_pattern_that_cannot_converge(backend, n, eps):
    logits = np.full((2, n, n), -np.inf)
    logits[:, 0] = logits[:, :, 0] = 0
    logits[1, 0, 1:] = -60
    for iters in (2, 5, 12, 300):
        actual = run(backend, logits, iters, eps, floor=0)
        assert_close(actual, reference(logits, iters, eps, 0), "float32")


@pytest.mark.parametrize("n", [4, 7, 20, 64])
@pytest.mark.parametrize("intruder", [1e4, np.nan, np.inf])
def test_a_matrix_does_not_depend_on_its_neighbours(backend, rng, n, intruder):
    logits = rng.normal(size=(35, n, n))
    clean = run(backend, logits)
    assert_same_bits(run(backend, logits[33]), clean[33])
    logits[5, 1, 2] = intruder
    result = run(backend, logits)
    assert_same_bits(np.delete(result, 5, 0), np.delete(clean, 5, 0))
    assert np.isfinite(result[5]).all() if np.isfinite(intruder) else np.isnan(result[5]).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_bits_in_and_out_of_place(backend, rng, layout):
    logits = round_to(rng.normal(size=(3, 11, 4, 4)), "float32")
    expected = run(backend, logits)
    view = backend.lay_out(logits, layout)
    assert_same_bits(backend.get(sinkhorn(view)), expected)
    assert_same_bits(backend.get(view), logits)
    assert_same_bits(backend.get(sinkhorn(view, out=view)), expected)


def test_out_may_overlap_the_input(backend, rng):
    logits = round_to(rng.normal(size=(300, 4, 4)), "float32")
    memory = backend.put(logits)
    sinkhorn(memory[:-1], out=memory[1:])
    assert_same_bits(backend.get(memory)[1:], run(backend, logits[:-1]))


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "error", "message"),
    [
        ((4,), "float32", {}, ValueError, r"logits has shape \(4,\); expected \(..., n, n\)"),
        ((3, 4), "float32", {}, ValueError, r"logits has shape \(3, 4\)"),
        ((0, 0), "float32", {}, ValueError, "n from 1 to 64"),
        ((65, 65), "float32", {}, ValueError, "n from 1 to 64"),
        ((4, 4), "int32", {}, TypeError, "logits has dtype int32; expected float16, bfloat16"),
        ((4, 4), "float32", {"iters": 0}, ValueError, "iters is 0; expected 1 to"),
        ((4, 4), "float32", {"iters": 2.5}, TypeError, "iters is of type float"),
        ((4, 4), "float32", {"eps": -1}, ValueError, "eps is -1"),
        ((4, 4), "float32", {"eps": np.nan}, ValueError, "eps is nan"),
        ((4, 4), "float32", {"floor": -1}, ValueError, "floor is -1"),
        ((2, 2), "float32", {}, ValueError, r"out has shape \(4, 4\); expected \(2, 2\)"),
        ((4, 4), "float64", {}, TypeError, "out has dtype float32; expected float64"),
    ],
)
def test_bad_input_writes_nothing(framework, shape, dtype, options, error, message):
    out = framework.put(np.full((4, 4), 7), "float32")
    with pytest.raises(error, match=f"^rabbet.mhc.sinkhorn: .*{message}"):
        sinkhorn(framework.put(np.zeros(shape), dtype), **options, out=out)
    assert (framework.get(out) == 7).all()
