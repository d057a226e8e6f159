"""Under reverse mode, forward mode and torch.func, every function is right or objects by name."""

import functools
import io
import warnings
import weakref

import pytest
import torch
from torch.autograd import forward_ad

import calls
from rabbet import bits, foreach, mhc, quant, sparse

# PyTorch says that vmap runs an operator without a batching rule in a loop.
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

WITH_FLOATS = [c for c in calls.EVERY if any("float" in dtype for _, dtype in c.inputs)]


def as_function_of_one_number(call):
    """Scales every float input, and sums the float results with weights."""

    def function(t):
        arrays = [torch.tensor(x) for x in call.arrays()]
        scaled = [x * t.to(x.dtype) if x.is_floating_point() else x for x in arrays]
        floats = [y.double() for y in call(*scaled) if y.is_floating_point()]
        return sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in floats) + 0 * t

    return function


def by_backward(function, t):
    return torch.autograd.grad(function(t.requires_grad_()), t)[0]


def by_dual(function, t):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(t, torch.ones_like(t)))).tangent


MODES = {
    "backward": by_backward,
    "dual": by_dual,
    "grad": lambda function, t: torch.func.grad(function)(t),
    "jvp": lambda function, t: torch.func.jvp(function, (t,), (torch.ones_like(t),))[1],
    "grad of vmap": lambda f, t: torch.func.grad(lambda t: torch.func.vmap(f)(t[None]).sum())(t),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("call", WITH_FLOATS, ids=lambda call: call.name)
def test_a_derivative_is_right_or_rabbet_objects(call, mode):
    function, one = as_function_of_one_number(call), torch.tensor(1.0, dtype=torch.float64)
    must_work = (call.differentiable or call not in calls.PLAIN) and mode in ("backward", "grad")
    must_work |= call.differentiable and mode == "grad of vmap"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "rabbet")
        try:
            actual = MODES[mode](function, one.clone())
        except (RuntimeError, TypeError, UserWarning) as objection:
            actual = objection
    if isinstance(actual, Exception):
        assert not must_work, actual
        assert "rabbet" in str(actual)
    else:
        expected = (function(one + 1e-2) - function(one - 1e-2)) / 2e-2
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("call", [c for c in calls.PLAIN if c.differentiable], ids=lambda c: c.name)
def test_vmap_gives_each_call_and_its_gradient(call):
    batch = [
        torch.stack(each)
        for each in zip(*[map(torch.tensor, call.arrays(s)) for s in (0, 1)], strict=True)
    ]
    both = torch.func.grad_and_value(lambda *x: sum(y.square().sum() for y in call(*x)))
    one_by_one = [both(*(x[i] for x in batch)) for i in (0, 1)]
    expected = tuple(torch.stack(each) for each in zip(*one_by_one, strict=True))
    torch.testing.assert_close(torch.func.vmap(both)(*batch), expected)


LOSING = {
    "foreach.norm": lambda w: foreach.norm([w]),
    "foreach.add_": lambda w: foreach.add_([x := torch.ones(2, 2)], [w]) or x,
    "quant.quantize": lambda w: quant.quantize(w)[1],
    "quant.scaled_mm": lambda w: quant.scaled_mm(*[torch.eye(2).char()] * 2, 1, 1, w.dtype, w[0]),
    "bits.rescore": lambda w: bits.rescore(w[0], torch.eye(2), torch.arange(2), 1)[0],
}


@pytest.mark.parametrize("name", LOSING)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_lost_gradient_warns_and_says_how_to_stop_it(name, compiled):
    function, weight = LOSING[name], torch.nn.Parameter(torch.ones(2, 2))
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match=f"^rabbet.{name} has no gradient.*no_grad") as caught:
        result = function(weight)
    assert compiled or [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "rabbet")
        assert (function(weight.detach()).numpy() == result.numpy()).all()
        with torch.no_grad():
            function(weight)


@pytest.mark.filterwarnings("error")
def test_integer_results_have_no_gradient_to_lose():
    assert bits.pack(torch.ones(8, requires_grad=True)).tolist() == [255]


def test_the_pytorch_operators_warn_too():
    with pytest.warns(UserWarning, match="^rabbet.foreach.norm has no gradient"):
        torch.ops.rabbet.foreach_norm([torch.ones(2, requires_grad=True)])
    x = torch.ones(2, 2)
    with pytest.warns(UserWarning, match="^rabbet.mhc.sinkhorn has no forward-mode derivative"):
        torch.func.jvp(torch.ops.rabbet.sinkhorn, (x,), (x,))


def test_a_traced_write_to_a_tracked_tensor_is_refused():
    def doubled(x):
        foreach.mul_([y := x + 0], 2)
        return y.sum()

    with pytest.raises(RuntimeError, match=r"mul_: tensors\[0\] requires grad"):
        torch.compile(doubled, backend="aot_eager")(torch.ones(2, requires_grad=True))


def test_a_compiled_transform_is_right_or_warns():
    x, compiled = torch.rand(4, 4), functools.partial(torch.compile, backend="aot_eager")
    gradient = torch.func.grad(lambda x: mhc.sinkhorn(x).square().sum())
    torch.testing.assert_close(compiled(gradient)(x), gradient(x))
    with pytest.warns(UserWarning, match="^rabbet.foreach.norm has no gradient"):
        compiled(torch.func.grad(lambda x: foreach.norm([x]).sum() + x.sum()), fullgraph=True)(x)


def test_a_result_that_is_no_tensor_warns():
    matrix = sparse.from_triplets(*[torch.arange(2)] * 2, torch.ones(2, requires_grad=True), (2, 2))
    with pytest.warns(UserWarning, match="__matmul__ on arrays that are not all tensors"):
        assert (matrix @ torch.ones(2).numpy()).tolist() == [1, 1]


def test_an_out_that_is_no_tensor_warns():
    out = torch.zeros(2, 2).numpy()
    with pytest.warns(UserWarning, match="^rabbet.mhc.sinkhorn has no gradient"):
        mhc.sinkhorn(torch.zeros(2, 2, requires_grad=True), eps=0, out=out)
    assert out.tolist() == [[0.5, 0.5], [0.5, 0.5]]


def test_a_zero_tensor_is_zeros(torch_device):
    index, x = torch_device.put([0, 1]), torch_device.put([1.0, -2.0]).requires_grad_()
    torch.sgn(sparse.from_triplets(index, index, x, (2, 2)) @ x).sum().backward()
    assert x.grad.tolist() == [0, 0]
    zeros = torch._efficientzerotensor(4, device=x.device)
    ones = torch.ones(3, device=x.device)
    foreach.add_([ones], [zeros[1:]])
    assert (ones.tolist(), foreach.norm([zeros]).tolist()) == ([1, 1, 1], [0])


def test_the_gates_of_a_training_step_are_saved_alone_and_keep_nothing_alive():
    def saved_bytes(tensor):
        torch.save(tensor, file := io.BytesIO())
        return file.tell()

    x = torch.ones(64, 4, 256, requires_grad=True)
    _, _, mix = mhc.pre(x, torch.ones(24, 1024), torch.ones(24), torch.ones(3))
    assert saved_bytes(mix) == saved_bytes(mix.detach().requires_grad_())
    streams = weakref.ref(x)
    del x, mix, _
    assert streams() is None
