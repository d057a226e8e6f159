"""The operators that apply a function, against float64 over the whole range of each dtype."""

import math

import numpy as np
import pytest
import torch

import calls
from backends import FLOATS, assert_same_bits, round_to
from rabbet import foreach

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def by_torch(function):
    return lambda x: function(torch.from_numpy(x)).numpy()


EXACT = {
    "abs_": np.abs,
    "ceil_": np.ceil,
    "floor_": np.floor,
    "frac_": lambda x: x - np.trunc(x),
    "neg_": np.negative,
    "reciprocal_": np.reciprocal,
    "round_": np.rint,
    "sign_": lambda x: (x > 0) * 1.0 - (x < 0),
    "sqrt_": np.sqrt,
    "trunc_": np.trunc,
}
NEAR = {
    **{f"{name}_": getattr(np, f"arc{name[1:]}") for name in ("acos", "asin", "atan")},
    **{f"{name}_": getattr(np, name) for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{f"{name}_": getattr(np, name) for name in ("exp", "expm1", "log", "log10", "log1p", "log2")},
    "erf_": np.vectorize(math.erf),
    "erfc_": np.vectorize(math.erfc),
    "lgamma_": by_torch(torch.lgamma),
    "rsqrt_": lambda x: 1 / np.sqrt(x),
    "sigmoid_": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
}
ULPS = {**dict.fromkeys(EXACT, 0), **dict.fromkeys(NEAR, 4), "erfc_": 8, "lgamma_": 8}
SPECIAL = [0, 1, 2, 3, 0.5, 1.5, 2.5, 1e-45, 5e-324, 2**23 + 1, 2**52 + 1, 1e300, np.inf, np.nan]
SPECIAL = np.array([*SPECIAL, *np.negative(SPECIAL)])


def arguments(dtype, count=3000):
    """Every value of a 16-bit dtype. For the others, samples of each size and of hard places."""
    if dtype in ("float16", "bfloat16"):
        bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
        return bits.view(getattr(torch, dtype)).double().numpy()
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = np.log([float(info.max), float(info.tiny), float(info.smallest_subnormal)])
    sizes = [
        2 ** rng.uniform(info.minexp - info.nmant, info.maxexp, count),
        2 ** rng.uniform(-30, 30, count),
        *(rng.uniform(0, end, count) for end in (1, 4, 30)),
        1 + rng.choice([-1, 1], count) * 2 ** rng.uniform(-info.nmant, -1, count),
        np.pi / 2 * np.rint(2 ** rng.uniform(0, 25, count)),
        *(abs(edge) + rng.uniform(-1, 1, 100) for edge in edges),
        # The first is the float32 that is nearest to a multiple of pi / 2.
        [16367173 * 2.0**72, info.max, info.tiny],
    ]
    sizes = np.concatenate(sizes)
    return round_to([*sizes, *-sizes, *SPECIAL], dtype).astype(np.float64)


def places(values, dtype):
    """Each value's place among those of the dtype, counted from 0."""
    tensor = torch.from_numpy(np.abs(values)).to(getattr(torch, dtype))
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).long().numpy()
    return np.where(np.signbit(values), -bits, bits)


def assert_within(actual, exact, dtype, ulps, *inputs, absolute=0):
    expected = round_to(exact, dtype)
    # Computing in float32 leaves a 16-bit result at most one place from the nearest.
    allowed = min(ulps, 1) if "16" in dtype else ulps
    is_near = np.abs(places(actual, dtype) - places(expected, dtype)) <= allowed
    is_near &= np.signbit(actual) == np.signbit(expected)
    is_near |= np.abs(actual - exact) < absolute
    is_right = np.where(np.isnan(expected), np.isnan(actual), is_near & ~np.isnan(actual))
    assert is_right.all(), [each[~is_right][:5] for each in (*inputs, actual, expected)]


@pytest.mark.parametrize("name", ULPS)
def test_each_function_over_each_dtypes_whole_range(backend, name):
    for dtype in filter(backend.holds, FLOATS):
        x = arguments(dtype)
        tensor = backend.put(x, dtype)
        assert getattr(foreach, name)([tensor]) is None
        # Near its zeros among the negative numbers, lgamma is a difference of larger terms.
        absolute = (name == "lgamma_") * (1e-13 if dtype == "float64" else 1e-5)
        exact = (EXACT | NEAR)[name](x)
        assert_within(backend.get(tensor), exact, dtype, ULPS[name], x, absolute=absolute)


def test_the_float64_that_is_nearest_to_a_multiple_of_half_pi(backend):
    # The C library loses digits here, so the answer is from mpmath.
    x = backend.put([6381956970095103 * 2.0**797])
    foreach.cos_([x])
    assert_within(backend.get(x), np.array([-4.687165924254628e-19]), "float64", 1)


@pytest.mark.parametrize("name", ULPS)
def test_special_values_give_what_they_do_in_torch(name):
    ours, theirs = torch.tensor(SPECIAL), torch.tensor(SPECIAL)
    getattr(foreach, name)([ours])
    getattr(torch, f"_foreach_{name}")([theirs])
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_every_operator_that_torch_has_is_here():
    theirs = {name[9:] for name in dir(torch) if name.startswith("_foreach_") and name[-1] == "_"}
    assert theirs <= set(foreach.__all__)


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_over_the_whole_range(torch_backend, rng, dtype):
    base = rng.permutation(arguments(dtype))[:30_000]
    # These exponents give results of every size, from below the least to above the greatest.
    reach = 1.2 * math.log2(torch.finfo(getattr(torch, dtype)).max)
    exponent = rng.uniform(-reach, reach, base.size) / np.log2(np.abs(base))
    exponent[::2] = np.rint(exponent[::2])
    pairs = np.hstack([[base, exponent], np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))])
    x, y = round_to(pairs, dtype).astype(np.float64)
    tensor = torch_backend.put(x, dtype)
    foreach.pow_([tensor], [torch_backend.put(y, dtype)])
    assert_within(torch_backend.get(tensor), np.power(x, y), dtype, 4, x, y)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_tensor_may_have_its_own_power(backend, dtype):
    x, exponents = arguments(dtype, 100), [0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.75, np.inf, np.nan]
    tensors = [backend.put(x, dtype) for _ in exponents]
    foreach.pow_(tensors, exponents)
    roots = {0.5: np.sqrt(x), -0.5: 1 / np.sqrt(x)}
    for tensor, exponent in zip(tensors, exponents, strict=True):
        exact = roots.get(exponent, np.power(x, np.full_like(x, exponent)))
        assert_within(backend.get(tensor), exact, dtype, 4, x)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("maximum_", np.maximum),
        ("clamp_min_", np.maximum),
        ("minimum_", np.minimum),
        ("clamp_max_", np.minimum),
    ],
)
def test_extremes_of_special_values(backend, name, meaning):
    for dtype in filter(backend.holds, FLOATS):
        x, y = round_to(np.meshgrid(SPECIAL, SPECIAL), dtype)
        by_list, by_numbers = backend.put(x, dtype), backend.put(x, dtype)
        getattr(foreach, name)([by_list], [backend.put(y, dtype)])
        getattr(foreach, name)(list(by_numbers), y[:, 0].tolist())
        for result in (by_list, by_numbers):
            np.testing.assert_array_equal(backend.get(result), meaning(x, y))


@pytest.mark.parametrize(
    ("call", "given", "expected"),
    [
        (foreach.round_, [0.5, 1.5, -2.5], [0, 2, -2]),
        (lambda x: foreach.maximum_(x, np.nan), [1], [np.nan]),
        (lambda x: foreach.maximum_(x, 1), [np.nan], [np.nan]),
        (lambda x: foreach.pow_(x, 3), [-2], [-8]),
        (lambda x: foreach.pow_(x, 0), [0], [1]),
        (lambda x: foreach.pow_(x, [x[0] * 0 + 3]), [-2], [-8]),
        (lambda x: foreach.pow_(x, x), [0], [1]),
        (lambda x: foreach.minimum_(x, x[0][:1] * 2), [1, 3], [1, 2]),
        (foreach.log2_, [1, 8, 2**-10], [0, 3, -10]),
        (foreach.log10_, [1, 10, 1000], [0, 1, 3]),
    ],
    ids=range(10),
)
def test_known_values(backend, call, given, expected):
    for dtype in filter(backend.holds, FLOATS):
        tensor = backend.put(given, dtype)
        call([tensor])
        assert_same_bits(backend.get(tensor), round_to(expected, dtype))


@pytest.mark.parametrize("call", calls.foreach.ALIKE, ids=lambda call: call.name)
def test_the_operators_that_share_a_call_are_in_torch_ops(torch_device, call):
    direct, dispatched = ([*map(torch_device.put, call.arrays())] for _ in range(2))
    call(*direct)
    lists = [dispatched[i : i + 2] for i in range(0, len(dispatched), 2)]
    getattr(torch.ops.rabbet, f"foreach_{call.name}")(*lists)
    torch.testing.assert_close(dispatched, direct, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(TypeError, match=rf"^rabbet.foreach.{call.name}: tensors\[0\] has dtype"):
        call(*[tensor.int().to("meta") for tensor in direct])
