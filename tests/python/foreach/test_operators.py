import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backends import FLOATS, LAYOUTS, assert_same_bits, dtype_name, round_to, unit_roundoff
from rabbet import foreach

SHAPES = [(), (0,), (1,), (7,), (3, 0, 2), (5, 9), (2, 3, 4, 5), (8192,), (8197,), (130, 257)]

# name: (the call, its float64 meaning). `s` has a number for each tensor.
OPERATORS = {
    "add number": (lambda x, a, b, s: foreach.add_(x, 0.5, alpha=3), lambda x, a, b, s: x + 1.5),
    "add numbers": (lambda x, a, b, s: foreach.add_(x, s), lambda x, a, b, s: x + s),
    "add list": (lambda x, a, b, s: foreach.add_(x, a, alpha=-2), lambda x, a, b, s: x - 2 * a),
    "sub numbers": (lambda x, a, b, s: foreach.sub_(x, s, alpha=2), lambda x, a, b, s: x - 2 * s),
    "sub list": (lambda x, a, b, s: foreach.sub_(x, a), lambda x, a, b, s: x - a),
    "mul numbers": (lambda x, a, b, s: foreach.mul_(x, s), lambda x, a, b, s: x * s),
    "mul list": (lambda x, a, b, s: foreach.mul_(x, a), lambda x, a, b, s: x * a),
    "div number": (lambda x, a, b, s: foreach.div_(x, 3), lambda x, a, b, s: x / 3),
    "div list": (lambda x, a, b, s: foreach.div_(x, a), lambda x, a, b, s: x / a),
    "lerp": (lambda x, a, b, s: foreach.lerp_(x, a, s), lambda x, a, b, s: x + s * (a - x)),
    "lerp list": (lambda x, a, b, s: foreach.lerp_(x, a, b), lambda x, a, b, s: x + b * (a - x)),
    "pow list": (lambda x, a, b, s: foreach.pow_(x, a), lambda x, a, b, s: x**a),
    "max numbers": (lambda x, a, b, s: foreach.maximum_(x, s), lambda x, a, b, s: np.maximum(x, s)),
    "exp": (lambda x, a, b, s: foreach.exp_(x), lambda x, a, b, s: np.exp(x)),
    "addcmul": (lambda x, a, b, s: foreach.addcmul_(x, a, b, s), lambda x, a, b, s: x + s * a * b),
    "addcdiv": (lambda x, a, b, s: foreach.addcdiv_(x, a, b), lambda x, a, b, s: x + a / b),
    "copy": (lambda x, a, b, s: foreach.copy_(x, a), lambda x, a, b, s: a),
    "zero": (lambda x, a, b, s: foreach.zero_(x), lambda x, a, b, s: 0 * x),
    "sqrt": (lambda x, a, b, s: foreach.sqrt_(x), lambda x, a, b, s: np.sqrt(x)),
    "clamp": (lambda x, a, b, s: foreach.clamp_(x, 1, 1.5), lambda x, a, b, s: np.clip(x, 1, 1.5)),
}


def check(backend, rng, name, specs):
    """Each spec is a shape, a dtype, and the layouts of the tensor and of its partners."""
    call, meaning = OPERATORS[name]
    values = [[round_to(rng.uniform(0.5, 2, spec[0]), spec[1]) for spec in specs] for _ in range(3)]
    lists = [
        [
            backend.lay_out(v, spec[2 if i == 0 else 3], spec[1])
            for v, spec in zip(vs, specs, strict=True)
        ]
        for i, vs in enumerate(values)
    ]
    scalars = rng.uniform(0, 1, len(specs)).tolist()
    assert call(*lists, scalars) is None
    for i, (_, dtype, *_) in enumerate(specs):
        expected = meaning(*(vs[i].astype(np.float64) for vs in values), scalars[i])
        # A few roundings of terms up to 6 in the computing type, then one to the tensor's own.
        computed = unit_roundoff("float64" if dtype == "float64" else "float32")
        actual = backend.get(lists[0][i])
        np.testing.assert_allclose(actual, expected, rtol=unit_roundoff(dtype), atol=16 * computed)
        assert_same_bits(backend.get(lists[1][i]), values[1][i])


@pytest.mark.parametrize("name", OPERATORS)
def test_a_list_of_every_shape_and_dtype(backend, rng, name):
    dtypes = list(filter(backend.holds, FLOATS))
    check(backend, rng, name, [(s, dtype, "dense", "dense") for s in SHAPES for dtype in dtypes])


@given(
    name=st.sampled_from(sorted(OPERATORS)),
    specs=st.lists(
        st.tuples(
            st.sampled_from(SHAPES),
            st.sampled_from(["float16", "float32", "float64"]),
            st.sampled_from(LAYOUTS),
            st.sampled_from(LAYOUTS),
        ),
        max_size=5,
    ),
)
def test_partners_of_any_layouts(backend, name, specs):
    check(backend, np.random.default_rng(0), name, specs)


def test_nothing_is_written_outside_a_tensor(backend):
    for size in (1, 5, 8192, 8195):
        out, check_guards = backend.guarded((size,), "float16")
        foreach.zero_([out])
        foreach.add_([out], 2)
        check_guards()
        assert (backend.get(out) == 2).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_alignment_of_ends_and_chunks(framework, dtype):
    sizes = [1, 2, 9, 4096, 4097, 8191, 8192, 8193, 8199, 16_386]
    cuts = [(start, size, (start * size) % 5) for start in range(8) for size in sizes]
    source = np.arange(16_400) % 61
    memory = framework.put(np.zeros((len(cuts), 16_400)), dtype)
    other = framework.put(source, dtype)
    expected = np.zeros(memory.shape, dtype)
    for row, (start, size, shift) in enumerate(cuts):
        expected[row, start : start + size] = source[shift : shift + size]
    tensors = [memory[row, start : start + size] for row, (start, size, _) in enumerate(cuts)]
    foreach.add_(tensors, [other[shift : shift + size] for _, size, shift in cuts])
    assert_same_bits(framework.get(memory), expected)
    assert_same_bits(framework.get(foreach.norm(tensors, 1)), expected.sum(1, np.float32))


@pytest.mark.parametrize(("dtype", "part"), [("complex64", "float32"), ("complex128", "float64")])
def test_complex_numbers_aligned_only_as_their_parts(framework, dtype, part):
    if framework.framework == "torch":
        pytest.skip("PyTorch cannot make such a view")
    z = framework.put([0, 3, 4, 6, 8], part)[1:].view(dtype)
    foreach.mul_([z], [z])
    assert framework.get(z).tolist() == [-7 + 24j, -28 + 96j]
    assert framework.get(foreach.norm([z], 1)).tolist() == [125]


@pytest.mark.parametrize("period", [1, 2, 3])
def test_empty_tensors_anywhere_in_a_list_of_several_launches(framework, period):
    memory = framework.put(np.zeros(2500), "float32")
    tensors = [memory[i : i + (i % period != 0 or period == 1)] for i in range(2500)]
    foreach.add_([memory[:0], *tensors, memory[:0]], [0, *range(2500), 0])
    expected = np.float32([i * len(tensor) for i, tensor in enumerate(tensors)])
    assert_same_bits(framework.get(memory), expected)
    assert_same_bits(framework.get(foreach.norm(tensors)), expected)


@pytest.mark.parametrize("layout", ["dense", "sliced"])
def test_a_repeated_tensor_is_updated_twice_and_may_be_its_own_partner(backend, layout):
    x, y = (backend.lay_out(np.ones(50_000, np.float32), layout) for _ in range(2))
    foreach.add_([x, y, x, x], [x, y, x, x])
    assert (backend.get(x) == 8).all()
    assert (backend.get(y) == 2).all()


def test_other_may_be_a_0d_array_of_any_float_dtype(backend):
    x = backend.put([1, 2], "float32")
    for dtype in filter(backend.holds, FLOATS):
        two = backend.put(2, dtype)
        foreach.mul_([x], two)
        foreach.add_([x], two, alpha=3)
        foreach.div_([x], two)
        foreach.sub_([x], two, alpha=1.5)
        assert backend.get(x).tolist() == [1, 2]


def test_copy_converts_between_all_real_dtypes(backend, rng):
    values = [*rng.normal(size=99), np.nan, np.inf, -0.0, 1e-7, 7e4, 65_519.9]
    for source in filter(backend.holds, FLOATS):
        for target in filter(backend.holds, FLOATS):
            out = backend.put(np.ones(len(values)), target)
            foreach.copy_([out], [backend.put(values, source)])
            assert_same_bits(backend.get(out), round_to(round_to(values, source), target))


def test_every_float16_survives_a_trip_through_float32(backend):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide, back = backend.put(np.zeros(2**16), "float32"), backend.put(np.zeros(2**16), "float16")
    foreach.copy_([wide], [backend.put(every)])
    assert_same_bits(backend.get(wide), every.astype(np.float32))
    ties = (every.astype(np.float32).view(np.uint32) + 0x1000).view(np.float32)
    foreach.copy_([back], [backend.put(ties)])
    assert_same_bits(backend.get(back), round_to(ties, "float16"))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex(backend, rng, dtype):
    x, y = (rng.integers(-9, 9, (2, 301)).T @ [1, 1j] for _ in range(2))
    tensor, other = backend.put(x, dtype), backend.lay_out(y, "offset", dtype)
    foreach.add_([tensor], [other], alpha=2j)
    foreach.sub_([tensor], [other])
    foreach.mul_([tensor], [other])
    foreach.mul_([tensor], 1 - 1j)
    foreach.add_([tensor], 3)
    expected = (x + 2j * y - y) * y * (1 - 1j) + 3
    assert (backend.get(tensor) == expected).all()
    for order in (1, 2, np.inf):
        actual = backend.get(foreach.norm([tensor], order))
        assert actual.dtype == np.dtype(dtype).type().real.dtype
        np.testing.assert_allclose(actual, [np.linalg.norm(expected, order)], rtol=1e-7)
    foreach.copy_([other], [tensor])
    foreach.zero_([tensor])
    assert (backend.get(other) == expected).all()
    assert not backend.get(tensor).any()


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ({"min": 0}, [0, 1, np.nan]),
        ({"max": 0}, [-1, 0, np.nan]),
        ({"min": 3, "max": 2}, [2, 2, np.nan]),
        ({"min": np.nan}, [np.nan] * 3),
    ],
)
def test_clamp_follows_torch_at_the_edges(backend, bounds, expected):
    x = backend.put([-1, 1, np.nan] * 20, "float32")
    foreach.clamp_([x], **bounds)
    assert_same_bits(backend.get(x), np.float32(expected * 20))


@pytest.mark.parametrize("order", [1, 2, np.inf])
@pytest.mark.parametrize("layout", ["dense", "offset", "sliced"])
def test_norms(backend, rng, order, layout):
    for dtypes in (["float16", "bfloat16", "float32"], ["float32", "float64"]):
        specs = [(shape, dtype) for shape in SHAPES for dtype in filter(backend.holds, dtypes)]
        values = [round_to(rng.normal(size=shape), dtype) for shape, dtype in specs]
        tensors = [backend.lay_out(v, layout, d) for v, (_, d) in zip(values, specs, strict=True)]
        expected = [np.linalg.norm(np.append(v.astype(np.float64), 0), order) for v in values]
        each, total = foreach.norm(tensors, order), foreach.total_norm(iter(tensors), order)
        assert (dtype_name(each), dtype_name(total), total.shape) == (dtypes[-1], dtypes[-1], ())
        rtol = 1e-12 if dtypes[-1] == "float64" else 1e-7
        np.testing.assert_allclose(backend.get(each), expected, rtol=rtol)
        np.testing.assert_allclose(backend.get(total), np.linalg.norm(expected, order), rtol=rtol)


def test_known_norms(backend):
    def norms(*lists, order=2):
        return backend.get(foreach.norm([backend.put(x, "float32") for x in lists], order))

    assert norms([3, 4], [], [], [5, 12]).tolist() == [5, 0, 0, 13]
    np.testing.assert_allclose(norms(np.full(2**24, 0.1)), [409.6], rtol=1e-7)
    np.testing.assert_allclose(norms([1e30] * 4, [1e-30] * 4), [2e30, 2e-30], rtol=1e-7)
    for order in (1, 2, np.inf):
        actual = norms([1, np.nan, *range(99)], [2], [np.inf], order=order)
        assert_same_bits(actual, np.float32([np.nan, 2, np.inf]))


def test_empty_lists():
    foreach.add_([], 1)
    foreach.mul_([], [])
    assert foreach.norm([]).shape == (0,)
    assert foreach.total_norm([], np.inf) == 0
    assert foreach.clip_grad_norm_([torch.ones(1, requires_grad=True)], 1) == 0


def with_grads(backend, *grads, dtype="float32"):
    params = [backend.put(grad, dtype).requires_grad_() for grad in grads]
    for param in params:
        param.grad = param.detach().clone()
    return params


@pytest.mark.parametrize(("value", "dtype"), [(40_000, "float16"), (1e20, "float32")])
def test_clipping_does_not_overflow(torch_backend, value, dtype):
    params = with_grads(torch_backend, [value] * 3, [value], dtype=dtype)
    assert foreach.clip_grad_norm_(params, 1).item() == pytest.approx(2 * value)
    assert torch.cat([param.grad for param in params]).tolist() == pytest.approx([0.5] * 4)


@pytest.mark.parametrize("max_norm", [0.5, 1e9])
@pytest.mark.parametrize("order", [1, 2.0, "inf"])
def test_clipping_matches_torch(torch_backend, rng, max_norm, order):
    grads = rng.normal(size=9000), rng.normal(size=(3, 5))
    ours, theirs = with_grads(torch_backend, *grads), with_grads(torch_backend, *grads)
    expected = torch.nn.utils.clip_grad_norm_(theirs, max_norm, order)
    torch.testing.assert_close(foreach.clip_grad_norm_(iter(ours), max_norm, order), expected)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


def test_clipping_can_refuse_a_norm_that_is_not_finite(torch_device):
    (param,) = with_grads(torch_device, [1, np.inf])
    with pytest.raises(RuntimeError, match="non-finite"):
        foreach.clip_grad_norm_(param, 1, error_if_nonfinite=True)
    assert param.grad.tolist() == [1, np.inf]


def test_a_list_may_span_devices(gpu):
    tensors = [
        gpu.put([3.0, 4.0], "float32"),
        torch.tensor([12.0]).double(),
        gpu.put([0.0], "float16"),
    ]
    foreach.mul_(tensors, [2, 2, 5])
    assert gpu.get(foreach.norm(tensors)).tolist() == [10, 24, 0]
    assert foreach.total_norm(tensors[1:] + tensors[:1]).item() == 26
    params = [tensor.clone().requires_grad_() for tensor in tensors]
    for param, tensor in zip(params, tensors, strict=True):
        param.grad = tensor
    foreach.clip_grad_norm_(params, 13)
    assert [*tensors[0].tolist(), tensors[1].item()] == pytest.approx([3, 4, 12])
    with pytest.raises(ValueError, match=r"other\[1\] is on cuda:0, but tensors\[1\] is on cpu"):
        foreach.add_(tensors, [tensor.cuda() for tensor in tensors])


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: foreach.add_([x, np.ones(2, int)], 1), TypeError, r"tensors\[1\] has dtype int"),
        (lambda x: foreach.add_([x, 3.0], 1), TypeError, r"tensors\[1\] is of type float"),
        (lambda x: foreach.add_(x, 1), TypeError, "tensors is of type .*; expected a list"),
        (lambda x: foreach.add_([x, x], [x]), ValueError, "other has length 1, but tensors"),
        (lambda x: foreach.add_([x], [1, 2]), ValueError, "other has length 2, but tensors"),
        (lambda x: foreach.add_([x, x], [x, x[:1]]), ValueError, r"other\[1\] has shape \(1,\)"),
        (lambda x: foreach.add_([x, x], [x, x.astype("f4")]), TypeError, r"other\[1\] has dtype"),
        (lambda x: foreach.add_([x], x), ValueError, "other has shape .*; expected one element"),
        (lambda x: foreach.add_([x], None), TypeError, "other is of type NoneType"),
        (lambda x: foreach.mul_([x], 1j), TypeError, "other is the complex number"),
        (lambda x: foreach.div_([x, x * 1j], 2), TypeError, r"tensors\[1\] has dtype complex128"),
        (lambda x: foreach.addcmul_([x], [x], [x], [x]), TypeError, r"value\[0\] is an array"),
        (lambda x: foreach.lerp_([x], [x], [x[:1]]), ValueError, r"weight\[0\] has shape"),
        (lambda x: foreach.pow_([x], 1j), TypeError, "exponent is the complex number"),
        (lambda x: foreach.copy_([x], [x * 1j]), TypeError, r"sources\[0\] has dtype complex128"),
        (lambda x: foreach.clamp_([x]), ValueError, "neither min nor max"),
        (lambda x: foreach.norm([x], 3), ValueError, "ord is 3; expected 1, 2 or inf"),
        (lambda x: foreach.zero_([x, read_only(x + 1)]), ValueError, r"tensors\[1\] is read-only"),
        (lambda x: foreach.zero_([x, torch.ones(1).expand(2)]), ValueError, ".*overlaps itself"),
        (lambda x: foreach.zero_([x, torch.ones(1).requires_grad_()]), RuntimeError, ".*no_grad"),
        (lambda x: foreach.clip_grad_norm_([x], 1), TypeError, r"parameters\[0\] is of type"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    x = np.array([4.0, 9.0])
    with pytest.raises(error, match=rf"^rabbet.foreach.\w+: {message}"):
        call(x)
    assert x.tolist() == [4, 9]
