"""Every public function on awkward and wrong input gives the right answer or a clear error.

The contracts in calls/ say which input must be refused. Every back end must also agree with NumPy
arrays on the baseline path, on the answer or on the error. The families' own tests compare the
answers with references, and test_arrays.py has the layouts.
"""

import itertools
import math

import numpy as np
import pytest
import torch

import calls
from backends import assert_same_bits
from calls.invocations import PUBLIC_FUNCTIONS, invocations, on_host

pytestmark = pytest.mark.filterwarnings("ignore:.*did not converge", "ignore:invalid value")
every_call = pytest.mark.parametrize("call", calls.EVERY, ids=lambda call: call.name)

ARRAY_FAULTS = {
    "an axis fewer": lambda x: x[0, ...] if x.ndim else x,
    "an axis more": lambda x: x[None],
    "no axes": lambda x: x.ravel()[0, ...],
    "a short first axis": lambda x: x[1:] if x.ndim else x,
    "a short last axis": lambda x: x[..., 1:] if x.ndim else x,
    "no elements": lambda x: x.ravel()[:0],
    "NaN": lambda x: x * x.dtype.type(np.nan) if x.dtype.kind == "f" else x,
    "negated": lambda x: ~x if x.dtype.kind in "bu" else -x,
    **{
        dtype: lambda x, dtype=dtype: abs(x).astype(dtype)
        for dtype in ("bool", "int8", "uint8", "int64", "float16", "float64", "complex64")
    },
}
NOT_ARRAYS = [None, "text", [], (1, 2), -1, 0, 0.5, math.nan, 1j, -(2**70), object()]


def outcome(invocation):
    """The arrays that came of it, or the class of an error that is clear and changed nothing."""
    before = on_host(list(invocation.arguments.values()))
    try:
        return on_host(invocation())
    except (TypeError, ValueError) as error:
        refusal = error
    assert str(refusal).startswith("rabbet."), refusal
    for now, then in zip(on_host(list(invocation.arguments.values())), before, strict=True):
        np.testing.assert_array_equal(now, then)
    return type(refusal)


def assert_agree(actual, expected):
    if isinstance(expected, type) or isinstance(actual, type):
        assert actual is expected
        return
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind in "fc":
            # The loosest of the families: float16 results, and tensor cores' TF32.
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=5e-3, atol=5e-3 * scale + 1e-4)
        elif ours.ndim:  # Not a count of steps.
            np.testing.assert_array_equal(ours, theirs)


def compare(backend, call, changes):
    """`changes(invocation)` gives labels, and NumPy arrays or other values by argument name."""
    for index, clean in enumerate(invocations(call)):
        contract = calls.CONTRACTS[clean.function.__name__]
        assert contract.allows(clean.arguments)
        for label, values in changes(clean):

            def run(put, index=index, values=values):
                placed = {k: put(v) if isinstance(v, np.ndarray) else v for k, v in values.items()}
                return outcome(invocations(call, put)[index].replacing(**placed))

            try:
                actual = run(backend.put)
                must_accept = contract.allows(clean.replacing(**values).arguments)
                assert (actual not in (TypeError, ValueError)) == must_accept
                with backend.on_the_baseline():
                    assert_agree(actual, run(np.array))
            except Exception as error:
                error.add_note(f"{clean.function.__name__} with {label}")
                raise


def test_the_table_reaches_every_public_function():
    table = [*calls.EVERY, *calls.foreach.ALIKE]
    reached = {each.function for call in table for each in invocations(call)}
    # These take other libraries' matrices or tensors with gradients, and have their own tests.
    assert {f.__name__ for f in set(PUBLIC_FUNCTIONS) - reached} == {
        "from_scipy",
        "from_torch",
        "clip_grad_norm_",
    }


@every_call
def test_wrong_arrays(framework, call):
    def changes(invocation):
        for name, array in invocation.arrays().items():
            for fault, spoil in ARRAY_FAULTS.items():
                yield f"{name}: {fault}", {name: np.asarray(spoil(array))}

    compare(framework, call, changes)


@every_call
def test_wrong_kinds_and_values(framework, call):
    def changes(invocation):
        for name, value in itertools.product(invocation.arguments, NOT_ARRAYS):
            if name != "self":
                yield f"{name} = {value!r}", {name: value}

    compare(framework, call, changes)


@every_call
@pytest.mark.parametrize("size", [0, 1])
def test_each_size_made_empty_or_one(backend, call, size):
    def changes(invocation):
        arrays = invocation.arrays()
        for old in {length for array in arrays.values() for length in array.shape}:
            cut = {
                name: array[(*(slice(size if n == old else None) for n in array.shape), ...)]
                for name, array in arrays.items()
            }
            yield f"{size} for {old}", cut

    compare(backend, call, changes)


@every_call
def test_one_argument_on_another_device(gpu, call):
    for index, clean in enumerate(invocations(call, gpu.put)):
        expected = outcome(invocations(call, gpu.put)[index])
        for name in clean.arrays():
            fresh = invocations(call, gpu.put)[index]
            actual = outcome(fresh.replacing(**{name: fresh.arrays()[name].cpu()}))
            if actual is not ValueError:
                assert_agree(actual, expected)


def float_inputs_with_the_results_rows():
    for call in calls.PLAIN:
        rows = call(*call.arrays())[0].shape[:1]
        for index, array in enumerate(call.arrays()):
            if array.dtype.kind == "f" and array.shape[:1] == rows:
                yield pytest.param(call, index, id=f"{call.name}-{index}")


@pytest.mark.parametrize(("call", "index"), [*float_inputs_with_the_results_rows()])
def test_nan_stays_in_its_row(backend, call, index):
    clean = [backend.get(x) for x in call(*map(backend.put, call.arrays()))]
    arrays = call.arrays()
    arrays[index][(1, *[0] * (arrays[index].ndim - 1))] = np.nan
    for actual, expected in zip(call(*map(backend.put, arrays)), clean, strict=True):
        assert_same_bits(np.delete(backend.get(actual), 1, 0), np.delete(expected, 1, 0))


def takes_out(call):
    return "out" in invocations(call)[0].arguments


@pytest.mark.parametrize("call", [*filter(takes_out, calls.PLAIN)], ids=lambda c: c.name)
@pytest.mark.parametrize("shift", [0, 16])
def test_out_may_overlap_any_input(torch_backend, call, shift):
    (invocation,) = invocations(call, torch_backend.put)
    expected = invocation()

    def within(memory, start, like):
        return memory[start : start + like.nbytes].view(like.dtype).view(like.shape)

    for name, array in invocation.arrays().items():
        memory = array.new_zeros(array.nbytes + expected.nbytes + shift, dtype=torch.uint8)
        out = within(memory, shift, expected)
        moved = within(memory, 0, array).copy_(array)
        assert invocation.replacing(**{name: moved}, out=out)() is out
        assert torch.equal(out, expected), name
