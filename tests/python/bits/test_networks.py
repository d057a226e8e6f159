import copy
import io
import itertools

import pytest
import torch
from torch import nn

from backends import FLOATS
from rabbet.nn import BinaryLinear, FrozenBinaryLinear, freeze_binary


@pytest.fixture
def device(torch_device):
    torch.manual_seed(0)
    return torch_device.device


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def straight_sign(values):
    clipped = torch.where(values.abs() <= 1, values, 0)
    return torch.where(values > 0, 1.0, -1.0) + (clipped - clipped.detach())


def edgy(shape, device):
    """Values on both sides of 0 and of the estimator's limits, and on them."""
    choices = torch.tensor([-1.5, -1, -0.25, -0.0, 0, 0.25, 1, 1.5, torch.nan, torch.inf])
    return choices[torch.randint(len(choices), shape)].to(device)


def test_parameters_are_those_of_linear():
    torch.manual_seed(0)
    linear = nn.Linear(20, 3, dtype=torch.float64)
    torch.manual_seed(0)
    layer = BinaryLinear(20, 3, bias=True, dtype=torch.float64)
    torch.testing.assert_close(layer.state_dict(), linear.state_dict())
    assert list(BinaryLinear(20, 3).state_dict()) == ["weight"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(37,), (0, 37), (5, 37), (2, 3, 37), (4, 0)], ids=str)
def test_both_passes_match_the_estimator(device, dtype, shape):
    dtype = getattr(torch, dtype)
    layer = BinaryLinear(shape[-1], 9, bias=True, device=device, dtype=dtype)
    layer.load_state_dict({"weight": edgy((9, shape[-1]), device), "bias": torch.arange(9) / 2})
    inputs = [edgy(shape, device).to(dtype).requires_grad_(), *layer.parameters()]
    x, weight, bias = wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = straight_sign(x) @ straight_sign(weight).T + bias
    # Small integers keep every sum exact in each dtype.
    grad = torch.randint_like(expected, -3, 4)

    y = layer(inputs[0])
    assert_identical(y, expected.to(dtype))
    assert_identical(
        torch.autograd.grad(y.relu_(), inputs, grad.to(dtype)),
        [g.to(dtype) for g in torch.autograd.grad(expected.relu(), wide, grad)],
    )


def test_autocast_keeps_the_signs_of_small_weights(device):
    layer = BinaryLinear(8, 2, bias=True, device=device)
    layer.load_state_dict({"weight": torch.full((2, 8), 1e-30), "bias": torch.ones(2)})
    with torch.autocast(device, torch.float16):
        y = layer(torch.ones(3, 8, device=device, dtype=torch.float16))
    y.sum().backward()
    assert (y.dtype, y.unique().tolist()) == (torch.float16, [9])
    assert (layer.weight.grad.dtype, layer.weight.grad.unique().tolist()) == (torch.float32, [3])


def network(device, dtype=torch.float32, widths=(37, 70, 21, 5)):
    """Its norms have weights of each sign and of 0, and change sign at or beside a possible sum."""
    model = nn.Sequential()
    for index, (k, n) in enumerate(itertools.pairwise(widths)):
        layer, norm = BinaryLinear(k, n, bias=index > 0), nn.BatchNorm1d(n)
        with torch.no_grad():
            norm.weight.normal_().mul_(torch.arange(n) % 5 != 0)
            norm.running_var.uniform_(0.1, 50)
            norm.running_mean.normal_(0, 3).round_()
            crossing = 2 * torch.randint(-2, 3, (n,)) + k % 2 + (layer.bias if index > 0 else 0)
            scale = norm.weight / (norm.running_var + norm.eps).sqrt()
            norm.bias.copy_((norm.running_mean - crossing) * scale)
            norm.bias[::10] = 0.5
        model.extend([layer, norm])
    return model.to(device, dtype)


def kinds(model):
    return [type(module) for module in model]


@pytest.mark.parametrize("dtype", FLOATS)
def test_frozen_outputs_equal_eval_outputs(torch_backend, dtype):
    torch.manual_seed(0)
    model = network(torch_backend.device, getattr(torch, dtype))
    before = copy.deepcopy(model.state_dict())
    frozen = freeze_binary(model)
    assert model.training
    assert_identical(model.state_dict(), before)
    assert kinds(frozen) == [FrozenBinaryLinear, nn.Identity] * 2 + [
        FrozenBinaryLinear,
        nn.BatchNorm1d,
    ]
    for rows in (0, 1, 500):
        x = torch.randn(rows, 37).to(model[0].weight)
        assert not frozen(x).requires_grad
        assert_identical(frozen(x), model.eval()(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("k", [1, 8, 601])
def test_thresholds_agree_with_the_norm_on_every_sum(device, dtype, k):
    model = network(device, dtype, (k, 200, 1)).eval()
    with torch.no_grad():
        model[1].running_mean[-4:] = torch.tensor([-k - 1, -k + 0.5, k - 0.5, k + 1])
    layer = freeze_binary(model)[0]
    sums = torch.arange(-k, k + 1, device=device)[:, None].repeat(1, 200)
    assert_identical((sums >= layer.threshold) != layer.flip, model[1](sums.to(dtype)) > 0)


class Doubled(BinaryLinear):
    def forward(self, x):
        return 2 * super().forward(x)


class Summed(nn.Sequential):
    def forward(self, x):
        return sum(module(x) for module in self)


def hooked(module):
    module.register_forward_hook(lambda _module, _inputs, y: -y)
    return module


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda a, b: nn.Sequential(a, nn.BatchNorm1d(8, track_running_stats=False), b), (9, 8)),
        (lambda a, b: nn.Sequential(a, nn.BatchNorm1d(3), b), (9, 3, 8)),
        (lambda a, b: nn.Sequential(a, hooked(nn.BatchNorm1d(8)), b), (9, 8)),
        (lambda a, b: nn.Sequential(hooked(a), nn.BatchNorm1d(8), b), (9, 8)),
        (lambda a, _: nn.Sequential(a, nn.BatchNorm1d(8), Doubled(8, 8)), (9, 8)),
        (lambda a, b: Summed(a, nn.BatchNorm1d(8), b), (9, 8)),
    ],
    ids=["no-statistics", "other-axis", "hooked-norm", "hooked-layer", "own-forward", "no-chain"],
)
@pytest.mark.filterwarnings("ignore:rabbet.nn.freeze_binary leaves")
def test_what_cannot_be_folded_stays(device, build, shape):
    model = build(BinaryLinear(8, 8), BinaryLinear(8, 8, bias=True)).to(device).eval()
    frozen, x = freeze_binary(model), torch.randn(shape, device=device)
    assert type(frozen[1]) is nn.BatchNorm1d
    assert FrozenBinaryLinear in kinds(frozen)
    assert_identical(frozen(x), model(x))


def test_nested_shared_and_lone_layers(device):
    layer, norm = network(device, widths=(16, 16))
    inner = nn.Sequential(layer, norm, layer)
    model = nn.Sequential(layer, nn.Dropout(), inner, norm, inner, nn.Linear(16, 2, device=device))
    frozen, x = freeze_binary(model), torch.randn(50, 16, device=device)
    assert not any(isinstance(module, BinaryLinear) for module in frozen.modules())
    assert_identical(frozen(x), model.eval()(x))
    assert_identical(freeze_binary(frozen)(x), frozen(x))
    lone = freeze_binary(layer)
    assert (lone.weight.shape, lone.weight.dtype) == ((16, 2), torch.uint8)
    assert_identical(lone(x.view(5, 10, 16).half()), layer(x.view(5, 10, 16).half()))


def test_a_frozen_model_is_saved_loaded_and_converted(device):
    frozen, x = freeze_binary(network(device)), torch.randn(30, 37, device=device)
    other = freeze_binary(network(device))
    other.load_state_dict(frozen.state_dict())
    assert_identical(other(x), frozen(x))
    file = io.BytesIO()
    torch.save(frozen, file)
    assert b"rabbet.nn._" not in file.getvalue()
    file.seek(0)
    assert_identical(torch.load(file, weights_only=False)(x), frozen(x))
    assert frozen.double()(x.double()).dtype == torch.float64


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weight", lambda weight: weight | 255, "bits set past its 37 features"),
        ("weight", lambda weight: weight / 255, "values that torch.uint8 cannot hold"),
        ("threshold", lambda threshold: threshold + 0.5, "values that torch.int32 cannot hold"),
    ],
)
def test_a_damaged_frozen_state_is_refused(device, name, damage, message):
    layer = freeze_binary(network(device))[0]
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=f"load_state_dict: {name} has {message}"):
        layer.load_state_dict(before | {name: damage(before[name])})
    assert_identical(layer.state_dict(), before)


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
def test_compiles_as_one_graph(device):
    model, x = network(device).eval(), torch.randn(30, 37, device=device)
    results = []
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        y = run(x)
        results.append([y, *torch.autograd.grad(y.sum(), model.parameters())])
    torch.testing.assert_close(*results)
    frozen = freeze_binary(model)
    torch.testing.assert_close(torch.compile(frozen, fullgraph=True, backend="aot_eager")(x), y)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: BinaryLinear(-1, 2), ValueError, "BinaryLinear: in_features is -1"),
        (lambda: BinaryLinear(2, 2.0), TypeError, "BinaryLinear: out_features is 2.0"),
        (lambda: BinaryLinear(2**24 + 1, 2**20), ValueError, "at most 16777216"),
        (lambda: BinaryLinear(10, 2)(torch.ones(3, 9)), ValueError, r"expected \(..., 10\)"),
        (lambda: BinaryLinear(2, 2)(torch.ones(2).int()), TypeError, "x has dtype torch.int32"),
        (lambda: BinaryLinear(2, 2)([1.0, 1.0]), TypeError, "x is of type list"),
        (lambda: freeze_binary({}), TypeError, "freeze_binary: model is of type dict"),
        (lambda: freeze_binary(network("cpu"))(torch.ones(3, 38)), ValueError, r"\(..., 37\)"),
        (lambda: freeze_binary(network("cpu"))(torch.ones(2, 70, 37)), ValueError, "is folded"),
    ],
    ids=range(9),
)
def test_errors(action, error, message):
    with pytest.raises(error, match=message):
        action()
