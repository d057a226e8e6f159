"""split_sinkhorn, pre, post, post_pre and head, and the gradients of those and of sinkhorn."""

import functools
import gc
import math
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import mhc_reference as reference
from backends import FLOATS, LAYOUTS, unit_roundoff
from rabbet import mhc

LAYER = ("pre", "post", "post_pre", "head")
FUNCTIONS = ("sinkhorn", "split_sinkhorn", *LAYER)
GATE_ERROR = {"float16": 2e-3, "bfloat16": 2e-3, "float32": 1e-4, "float64": 1e-8}


def arguments(name, device, batch=(5,), n=4, width=16, dtype="float32", narrow=False, spread=1.0):
    """Random arrays, with `scale * m` of about this spread. `narrow` parameters have x's dtype."""
    generator = torch.Generator(device).manual_seed(0)
    stored = getattr(torch, dtype)
    sums = torch.promote_types(stored, torch.float32)
    learned = stored if narrow else torch.float32

    def normal(dtype, *shape, deviation=1.0):
        return (torch.randn(shape, generator=generator, device=device) * deviation).to(dtype)

    rows, scales = (n, [0.75]) if name == "head" else (2 * n + n * n, [0.75, 1.0, -0.875])
    bias = normal(learned, rows)
    scale = torch.tensor(scales, dtype=learned, device=device)
    if name == "sinkhorn":
        return [normal(stored, *batch, n, n, deviation=spread)]
    if name == "split_sinkhorn":
        return [normal(stored, *batch, rows, deviation=spread), scale, bias]
    x = normal(stored, *batch, n, width, deviation=3)
    weight = normal(learned, rows, n * width, deviation=spread / math.sqrt(max(n * width, 1)))
    if name in ("pre", "head"):
        return [x, weight, bias, scale]
    update = [normal(stored, *batch, width), x, normal(sums, *batch, n), normal(sums, *batch, n, n)]
    return update if name == "post" else [*update, weight, bias, scale]


def listed(result):
    return list(result) if isinstance(result, tuple) else [result]


def with_gradients(function, arrays, grads=None):
    """The results, the gradients that were given to them, and those of the arrays."""
    leaves = [array.detach().requires_grad_() for array in arrays]
    results = listed(function(*leaves))
    if grads is None:
        generator = torch.Generator(results[0].device).manual_seed(1)
        grads = [torch.empty_like(result).normal_(generator=generator) for result in results]
    return [x.detach() for x in results], grads, torch.autograd.grad(results, leaves, grads)


def assert_within(actual, expected, absolute, what):
    """Apart from the one rounding to its dtype."""
    rounding = unit_roundoff(str(actual.dtype).removeprefix("torch."))
    torch.testing.assert_close(
        actual.double(), expected, rtol=rounding, atol=absolute, msg=lambda text: f"{what}: {text}"
    )


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def compare(name, arrays, dtype, **options):
    ours = functools.partial(getattr(mhc, name), **options)
    results, grads, gradients = with_gradients(ours, arrays)
    plain = [x.detach() for x in listed(ours(*arrays))]
    torch.testing.assert_close(plain, results, rtol=0, atol=0)
    assert [x.dtype for x in gradients] == [x.dtype for x in arrays]
    if max(array.numel() for array in arrays) < 2**20:
        # The reference is thousands of small steps, which a sanitized GPU takes seconds over.
        arrays, results, grads, gradients = (
            [x.cpu() for x in group] for group in (arrays, results, grads, gradients)
        )
    if name == "post_pre":
        options["rounded"] = results[0].double()
    exact, _, exact_gradients = with_gradients(
        functools.partial(getattr(reference, name), **options),
        [array.double() for array in arrays],
        [grad.double() for grad in grads],
    )

    summing = 1e-14 if dtype == "float64" else 1e-6
    gate = GATE_ERROR[dtype] if name in LAYER else min(GATE_ERROR[dtype], 2e-5)
    if name in LAYER:
        x = results[0] if name == "post_pre" else arrays[name == "post"]
        # An error in pre is multiplied by the streams.
        reading = [gate * largest(x.double().abs().sum(-2)), gate, gate]
        new_x = [summing * largest(exact[0])]
        errors = {"post": new_x, "post_pre": new_x + reading}.get(name, reading)
    else:
        errors = [gate] * 3
    for index, (actual, expected) in enumerate(zip(results, exact, strict=True)):
        assert_within(actual, expected, errors[index], f"{name} result {index}")

    # A gradient carries the gates' error, and in post_pre the rounding of the new x's gradient.
    relative = 10 * summing if name == "post" else 2 * gate
    relative += 2 * unit_roundoff(dtype) * (name == "post_pre")
    for index, (actual, expected) in enumerate(zip(gradients, exact_gradients, strict=True)):
        # The few numbers of the scale's gradient are sums whose terms mostly cancel.
        size = max(largest(expected), largest(exact_gradients[-2]) * 4 if actual.ndim == 1 else 1)
        assert_within(actual, expected, relative * size, f"{name} gradient {index}")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("tokens", "n", "width"),
    [
        pytest.param(1, 4, 7168, id="decoding"),
        pytest.param(37, 4, 1000, id="ragged-tile-and-slice"),
        pytest.param(19, 3, 136, id="fewer-streams"),
        pytest.param(70, 8, 264, id="most-streams"),
        pytest.param(7, 4, 33, id="odd-width"),
        pytest.param(18, 4, 268, id="half-pieces"),
        pytest.param(21, 7, 301, id="odd-length"),
        pytest.param(1100, 2, 8, id="several-groups"),
        pytest.param(710, 5, 65, id="several-groups-of-many-streams"),
    ],
)
def test_the_layer_and_its_gradients_match_float64(torch_backend, dtype, tokens, n, width):
    for name in LAYER:
        arrays = arguments(
            name, torch_backend.device, (tokens,), n, width, dtype, tokens % 10 in (7,), 4
        )
        compare(name, arrays, dtype)


@pytest.mark.large
@pytest.mark.parametrize(
    ("tokens", "n", "width", "dtype"),
    [
        pytest.param(1501, 4, 4096, "bfloat16", id="tuned"),
        pytest.param(2050, 4, 7168, "bfloat16", id="wide-slices"),
        pytest.param(650, 4, 7168, "float16", id="idle-multiprocessors"),
        pytest.param(330, 4, 5120, "float32", id="many-slices"),
        pytest.param(2500, 3, 1000, "bfloat16", id="ragged"),
        pytest.param(12_801, 4, 200, "bfloat16", id="one-slice"),
        pytest.param(40, 2, 40_000, "bfloat16", id="more-slices-than-multiprocessors"),
        pytest.param(1801, 8, 2048, "bfloat16", id="most-streams"),
        pytest.param(1030, 4, 4100, "bfloat16", id="half-pieces"),
        pytest.param(1300, 3, 2051, "float16", id="odd-length"),
        pytest.param(17_000, 5, 401, "float32", id="long-slices"),
        pytest.param(900, 6, 333, "float64", id="float64"),
    ],
)
def test_sizes_that_fill_a_gpu(gpu, tokens, n, width, dtype):
    for name in LAYER:
        compare(name, arguments(name, "cuda", (tokens,), n, width, dtype, spread=4), dtype)


@given(
    name=st.sampled_from(FUNCTIONS[1:]),
    batch=st.lists(st.integers(0, 6), max_size=2),
    n=st.integers(1, 8),
    width=st.integers(1, 80),
    dtype=st.sampled_from(FLOATS),
    narrow=st.booleans(),
    iters=st.integers(1, 25),
    eps=st.sampled_from([0, 1e-6, 0.1]),
    norm_eps=st.sampled_from([0, 1e-6, 2]),
)
def test_any_shape_and_options(
    torch_device, name, batch, n, width, dtype, narrow, iters, eps, norm_eps
):
    options = {
        "split_sinkhorn": {"n": n, "iters": iters, "eps": eps},
        "post": {},
        "head": {"eps": eps, "norm_eps": norm_eps},
    }.get(name, {"iters": iters, "eps": eps, "norm_eps": norm_eps})
    arrays = arguments(name, torch_device.device, batch, n, width, dtype, narrow)
    compare(name, arrays, dtype, **options)


@pytest.mark.parametrize("tokens", [0, 1, 7, 12_801])
def test_token_counts(torch_device, tokens):
    for name in FUNCTIONS:
        compare(name, arguments(name, torch_device.device, (tokens,), width=8), "float32")


@pytest.mark.parametrize("n", [1, 2, 4, 5, 8, 13, 17, 24, 25, 32, 33, 48, 49, 64])
def test_the_gradient_of_sinkhorn_at_every_size(torch_backend, n):
    for dtype, iters in zip(FLOATS, (1, 20, 45, 23), strict=True):
        logits = arguments(
            "sinkhorn", torch_backend.device, (3 if n > 8 else 35,), n, 0, dtype, spread=4
        )
        compare("sinkhorn", logits, dtype, iters=iters, floor=1e-3 * (n % 2))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradcheck(torch_device, name):
    arrays = arguments(name, torch_device.device, (2,), 3, 3, "float64", narrow=True)
    function = functools.partial(getattr(mhc, name), **{"n": 3} if name == "split_sinkhorn" else {})
    assert torch.autograd.gradcheck(function, [array.requires_grad_() for array in arrays])


def test_the_gradient_is_that_of_the_unconverged_iterate(torch_backend):
    logits = torch_backend.put([[8, 0], [0, 0]], "float32").requires_grad_()
    mhc.sinkhorn(logits)[0, 0].backward()
    assert logits.grad[0, 0].item() == pytest.approx(0.0039384, abs=2e-7)


@pytest.mark.parametrize("eps", [0, 1e-6])
def test_a_logit_of_minus_infinity_has_gradient_zero(torch_backend, eps):
    mixes, scale, bias = arguments("split_sinkhorn", torch_backend.device, (3,))
    logits = mixes[:, 8:].view(3, 4, 4)
    logits[0, 1] = logits[1, :, 2] = logits[2, 0, 0] = mixes[0, 0] = mixes[1, 5] = -math.inf
    for function, arrays in [
        (functools.partial(mhc.sinkhorn, eps=eps), [logits]),
        (functools.partial(mhc.split_sinkhorn, eps=eps), [mixes, scale.abs(), bias]),
    ]:
        _, _, gradients = with_gradients(function, arrays)
        assert all(gradient.isfinite().all() for gradient in gradients)
        assert (gradients[0][arrays[0].isinf()] == 0).all()
        assert gradients[0].abs().max() > 0.01


def test_mix_is_applied_transposed(backend):
    arrays = np.zeros(1), np.arange(1, 5)[:, None], np.ones(4), np.roll(np.eye(4), 1, axis=1)
    result = mhc.post(*(backend.put(array, "float32") for array in arrays))
    assert backend.get(result).ravel().tolist() == [4, 1, 2, 3]


def test_split_sinkhorn_without_tokens(framework):
    gates = mhc.split_sinkhorn(*(framework.put(np.ones(s), "float32") for s in [(0, 24), 3, 24]))
    assert [tuple(gate.shape) for gate in gates] == [(0, 4), (0, 4), (0, 4, 4)]


@pytest.mark.parametrize(
    ("value", "dtype", "options", "post", "u"),
    [
        (1, "float32", {}, 1.462117, 2.924238),
        (0.001, "float32", {"norm_eps": 3e-6}, 1.244919, None),
        (0.001, "float32", {"norm_eps": 3e-6, "eps": 0.1}, 1.244919, None),
        (1, "bfloat16", {}, 1.462117, 2.921875),
    ],
)
def test_the_last_column_of_a_wide_weight(torch_backend, value, dtype, options, post, u):
    weight = np.zeros((24, 4 * 7168))
    weight[:, -1] = 1
    arrays = np.full((2, 4, 7168), value), weight, np.zeros(24), np.ones(3)
    results = mhc.pre(*(torch_backend.put(array, dtype) for array in arrays), **options)
    assert results[1].dtype == torch.float32
    np.testing.assert_allclose(torch_backend.get(results[1]), post, rtol=2e-6)
    if u is not None:
        np.testing.assert_allclose(torch_backend.get(results[0]), u, rtol=2e-6)


def test_streams_of_no_width(torch_device):
    arrays = arguments("post_pre", torch_device.device, width=0)
    (new_x, u, post, _), _, gradients = with_gradients(mhc.post_pre, arrays)
    assert (new_x.shape, u.shape) == ((5, 4, 0), (5, 0))
    torch.testing.assert_close(post, 2 * arrays[5][4:8].sigmoid().expand(5, 4))
    assert all(gradient.isfinite().all() for gradient in gradients)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("intruder", [math.nan, math.inf])
@pytest.mark.parametrize(("n", "odd"), [(4, 0), (7, 1)])
def test_a_token_does_not_depend_on_its_neighbours(torch_backend, intruder, n, odd):
    tokens, width = (1200, 2048) if torch_backend.on_gpu else (40, 24)
    arrays = arguments("post_pre", torch_backend.device, (tokens,), n, width + odd, "bfloat16")
    clean, _, clean_gradients = with_gradients(mhc.post_pre, arrays)
    arrays[1][21, 0, 0] = arrays[1][21, -1, -1] = intruder
    results, _, gradients = with_gradients(mhc.post_pre, arrays)
    others = torch.arange(tokens) != 21
    for actual, expected in zip(
        [*results, *gradients[:4]], [*clean, *clean_gradients[:4]], strict=True
    ):
        assert_identical(actual[others], expected[others])
        assert not actual[21].isfinite().all()


def test_runs_repeat_bit_for_bit_on_any_number_of_threads(torch_device, threads):
    tokens, width = (3000, 2048) if torch_device.on_gpu else (600, 200)
    arrays = arguments("post_pre", torch_device.device, (tokens,), 4, width, "bfloat16")
    first = with_gradients(mhc.post_pre, arrays)
    assert_identical(first[0][0], mhc.post(*arrays[:4]))
    for count in (1, 3):
        threads(count)
        assert_identical(with_gradients(mhc.post_pre, arrays), first)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("width", [16, 15])
def test_gradients_in_any_layout(torch_device, name, width):
    arrays = arguments(name, torch_device.device, width=width)
    _, grads, expected = with_gradients(getattr(mhc, name), arrays)
    for layout in LAYOUTS:
        views = [[torch_device.lay_out(x.cpu(), layout) for x in xs] for xs in (arrays, grads)]
        assert_identical(with_gradients(getattr(mhc, name), *views)[2], expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_input_alone_gets_its_gradient(name):
    arrays = arguments(name, "cpu")
    _, grads, expected = with_gradients(getattr(mhc, name), arrays)
    for index in range(len(arrays)):
        leaves = [array.detach().requires_grad_(i == index) for i, array in enumerate(arrays)]
        torch.autograd.backward(listed(getattr(mhc, name)(*leaves)), grads)
        assert_identical(leaves[index].grad, expected[index])


def model(x, weight, bias, scale):
    """Every function once."""
    u, post, mix = mhc.pre(x, weight, bias, scale)
    x, u, post, mix = mhc.post_pre(u @ weight[:16, :16], x, post, mix, weight, bias, scale)
    gate, _, other = mhc.split_sinkhorn(weight[:, :5].T, scale, bias)
    x = mhc.post(u @ weight[:16, :16], x, post * gate, mhc.sinkhorn(mix + other))
    return mhc.head(x, weight[:4], bias[:4], scale[:1])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: functools.partial(checkpoint, function, use_reentrant=False),
        functools.partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager"),
    ],
    ids=["checkpoint", "compile"],
)
def test_training_gives_the_same_when_wrapped(torch_device, wrap):
    arrays = arguments("pre", torch_device.device)
    torch.testing.assert_close(with_gradients(wrap(model), arrays), with_gradients(model, arrays))


def layer(x, weight, bias, scale, between=lambda x, mix: (x, mix)):
    u, post, mix = mhc.pre(x, weight, bias, scale)
    x, mix = between(x, mix)
    return mhc.post(u, x, post, mix)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("n", "width"), [(4, 200), (5, 33)])
def test_pre_adds_the_other_gradient_of_x_as_autograd_would(torch_backend, dtype, n, width):
    arrays = arguments("pre", torch_backend.device, (37,), n, width, dtype)
    apart = functools.partial(layer, between=lambda x, mix: (x, mix.clone()))
    assert_identical(with_gradients(layer, arrays), with_gradients(apart, arrays))


def test_a_layer_makes_no_pass_to_add_gradients():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with_gradients(layer, arguments("pre", "cpu"))
    calls = {event.key for event in profile.key_averages()}
    assert "rabbet::mhc_pre_backward" in calls
    assert not calls & {"aten::add", "aten::add_", "aten::zeros", "aten::new_zeros"}


def with_new_data(x, mix):
    x.data = 2 * x.data
    return x, mix


@pytest.mark.parametrize(
    "between",
    [
        lambda x, mix: (2 * x, mix),
        lambda x, mix: (x.detach(), mix),
        lambda x, mix: (x, mix.detach()),
        lambda x, mix: (x, mix.mul_(2)),
        lambda x, mix: (mhc.post(x[:, 0], x, mix[:, 0], mix), mix),
        with_new_data,
    ],
    ids=["other-x", "detached-x", "detached-mix", "changed-mix", "used-twice", "new-data"],
)
def test_post_takes_whatever_it_is_given_after_pre(between):
    arrays = arguments("pre", "cpu")
    apart = functools.partial(layer, between=lambda x, mix: between(x, mix.clone()))
    together = functools.partial(layer, between=between)
    torch.testing.assert_close(with_gradients(together, arrays), with_gradients(apart, arrays))


def test_post_reads_streams_that_changed_after_pre():
    x, *parameters = arguments("pre", "cpu")
    x = x.requires_grad_().clone()
    u, post, mix = mhc.pre(x, *parameters)
    assert_identical(mhc.post(u, x.mul_(2), post, mix), mhc.post(u, x.clone(), post, mix))


def test_the_gates_do_not_keep_the_streams_after_the_backward_pass():
    leaf, *parameters = arguments("pre", "cpu")
    x = leaf.requires_grad_().clone()
    u, post, mix = mhc.pre(x, *parameters)
    mhc.post(u, x, post, mix).sum().backward()
    streams = weakref.ref(x)
    del x
    assert streams() is None


@pytest.mark.parametrize("index", range(3))
def test_each_result_of_pre_alone_gives_a_gradient(index):
    arrays = arguments("pre", "cpu")
    _, grads, actual = with_gradients(lambda *x: mhc.pre(*x)[index], arrays)
    expected = with_gradients(lambda *x: reference.pre(*x)[index], arrays, grads)[2]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_autocast_leaves_the_streams_their_dtype(torch_device):
    arrays = arguments("pre", torch_device.device)
    expected = with_gradients(model, arrays)
    actual = with_gradients(torch.autocast(torch_device.device, torch.bfloat16)(model), arrays)
    for ours, exact in zip([*actual[0], *actual[2]], [*expected[0], *expected[2]], strict=True):
        assert ours.dtype == torch.float32
        assert 0 < (ours - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_opcheck_with_gradients(name):
    options = {"sinkhorn": (), "split_sinkhorn": (4, 3, 0.1), "post": (), "head": (0.1, 0.2)}
    operator = getattr(torch.ops.rabbet, f"mhc_{name}" if name in LAYER else name)
    leaves = [array.requires_grad_() for array in arguments(name, "cpu")]
    report = torch.library.opcheck(operator, (*leaves, *options.get(name, (3, 0.1, 0.2))))
    assert set(report.values()) == {"SUCCESS"}


def test_a_second_derivative_is_an_error():
    x, *parameters = arguments("head", "cpu")
    loss = mhc.head(x.requires_grad_(), *parameters).sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"rabbet.mhc.head: there is no second"):
        gradient.sum().backward()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_forward_mode_derivative_is_an_error(name):
    function, arrays = getattr(mhc, name), tuple(arguments(name, "cpu"))
    message = f"rabbet.mhc.{name}: there is no forward-mode"
    with pytest.raises(NotImplementedError, match=message):
        torch.func.jvp(function, arrays, arrays)
    expected = function(*arrays)
    with forward_ad.dual_level():
        assert_identical(function(*arrays), expected)
        with pytest.raises(NotImplementedError, match=message):
            function(*arrays[:-1], forward_ad.make_dual(arrays[-1], arrays[-1]))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_peak_memory_on_the_cpu_is_the_arrays_and_a_tenth(name):
    leaves = [x.requires_grad_() for x in arguments(name, "cpu", (512,), 4, 256, "bfloat16")]
    gc.collect()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        results = listed(getattr(mhc, name)(*leaves))
        torch.autograd.backward(results, [torch.ones_like(result) for result in results])
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    added = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()
    peak = added + sum(x.nbytes for x in leaves)
    assert 1 <= peak / (2 * sum(x.nbytes for x in leaves + results)) <= 1.1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_peak_memory_is_the_arrays_and_a_tenth(gpu, name):
    tokens = 2048 if name in LAYER else 100_000
    leaves = [x.requires_grad_() for x in arguments(name, "cuda", (tokens,), 4, 4096, "bfloat16")]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"] - sum(
        x.nbytes for x in leaves
    )
    results = listed(getattr(mhc, name)(*leaves))
    torch.autograd.backward(results, [torch.ones_like(result) for result in results])
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert peak <= 1.1 * 2 * sum(x.nbytes for x in leaves + results)


def test_training_replays_in_a_graph(gpu):
    arrays = arguments("post_pre", "cuda", (1200,), 4, 2048, "bfloat16")
    _, grads, _ = with_gradients(mhc.post_pre, arrays)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(mhc.post_pre, arrays, grads)
    for _ in range(2):
        arrays[1].normal_()
        graph.replay()
        assert_identical(captured, with_gradients(mhc.post_pre, arrays, grads))


def test_streams_that_each_want_the_whole_gpu(gpu):
    arrays = arguments("pre", "cuda", (2000,), 4, 4096, "bfloat16")
    expected = mhc.pre(*arrays)
    torch.cuda.synchronize()
    results = []
    for index in range(12):
        with torch.cuda.stream(torch.cuda.Stream(priority=-(index % 2))):
            results.append(mhc.pre(*arrays))
    torch.cuda.synchronize()
    assert_identical(results, [expected] * len(results))


@pytest.mark.large
def test_streams_of_more_than_two_billion_values(gpu):
    few = arguments("post_pre", "cuda", (16,), 4, 4096, "bfloat16")
    copies = 2**31 // few[1].numel() + 1

    def repeated(tensors):
        return [x.repeat(copies, *[1] * (x.ndim - 1)) for x in tensors]

    results, grads, gradients = with_gradients(mhc.post_pre, few)
    many = with_gradients(mhc.post_pre, [*repeated(few[:4]), *few[4:]], repeated(grads))
    for actual, expected in zip([*many[0], *many[2][:4]], [*results, *gradients[:4]], strict=True):
        assert_within(actual[-16:], expected.double(), 0.01 * largest(expected), "last tokens")
    assert_within(
        many[2][4] / copies, gradients[4].double(), 0.01 * largest(gradients[4]), "weight"
    )


@pytest.mark.parametrize(
    ("name", "index", "shape", "dtype", "error", "message"),
    [
        ("pre", 0, (16,), "float32", ValueError, r"x has shape \(16,\); expected \(..., n, C\)"),
        ("pre", 0, (5, 9, 16), "float32", ValueError, "n from 1 to 8"),
        ("pre", 0, (5, 0, 16), "float32", ValueError, "n from 1 to 8"),
        ("pre", 0, (5, 4, 16), "int32", TypeError, "x has dtype int32; expected float16"),
        ("pre", 1, (64, 24), "float32", ValueError, r"weight has shape .*; expected \(24, 64\)"),
        ("pre", 1, (24, 64), "float16", TypeError, "weight has dtype float16; expected float32"),
        ("pre", 2, (4,), "float32", ValueError, r"bias has shape \(4,\); expected \(24,\)"),
        ("pre", 3, (1,), "float32", ValueError, r"scale has shape \(1,\); expected \(3,\)"),
        ("head", 1, (24, 64), "float32", ValueError, r"expected \(4, 64\)"),
        ("head", 3, (3,), "float32", ValueError, r"scale has shape \(3,\); expected \(1,\)"),
        ("post", 0, (5, 15), "float32", ValueError, r"f has shape \(5, 15\); expected \(5, 16\)"),
        ("post", 0, (5, 16), "float16", TypeError, "f has dtype float16; expected float32"),
        ("post", 2, (4,), "float32", ValueError, r"post has shape \(4,\); expected \(5, 4\)"),
        ("post_pre", 3, (5, 16), "float32", ValueError, r"mix has .*; expected \(5, 4, 4\)"),
        ("post_pre", 3, (5, 4, 4), "float64", TypeError, "mix has dtype float64"),
        ("split_sinkhorn", 0, (5, 15), "float32", ValueError, r"n is 4; expected \(..., 24\)"),
        ("split_sinkhorn", 1, (24,), "float32", ValueError, r"scale has shape \(24,\)"),
    ],
)
def test_a_wrong_array(name, index, shape, dtype, error, message):
    arrays = [array.numpy() for array in arguments(name, "cpu")]
    arrays[index] = np.zeros(shape, dtype)
    with pytest.raises(error, match=f"^rabbet.mhc.{name}: .*{message}"):
        getattr(mhc, name)(*arrays)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("pre", "iters", 0),
        ("post_pre", "eps", -1),
        ("head", "norm_eps", math.nan),
        ("split_sinkhorn", "n", 9),
        ("split_sinkhorn", "n", 2**40),
    ],
)
def test_a_wrong_option(name, option, value):
    with pytest.raises(ValueError, match=f"^rabbet.mhc.{name}: {option} is {value}; expected"):
        getattr(mhc, name)(*arguments(name, "cpu"), **{option: value})


@pytest.mark.parametrize("name", ["sinkhorn", "split_sinkhorn", "pre", "post_pre"])
def test_training_has_the_same_errors(name):
    function = getattr(mhc, name)
    leaves = [array.requires_grad_() for array in arguments(name, "cpu")]
    with pytest.raises(TypeError, match=f"^rabbet.mhc.{name}: iters is"):
        function(*leaves, iters=2.5)
    if len(leaves) > 1:
        with pytest.raises(TypeError, match=f"^rabbet.mhc.{name}: .* ndarray; expected a tensor"):
            function(*leaves[:-1], leaves[-1].detach().numpy())
