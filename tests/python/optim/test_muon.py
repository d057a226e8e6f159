"""Muon against the same rounds in float64, and against torch's."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import rabbet
from optim_runs import (
    assert_identical,
    make_params,
    params_of,
    set_grads,
    snapshot,
    three_steps,
    through_a_file,
    train,
)
from rabbet.optim import Muon, _newton_schulz, _waves

# Tall, wide, square and thin; long enough for rounds on the Gram matrix, and not.
MATRICES = [(40, 16), (16, 40), (16, 16), (24, 16), (1, 33), (7, 1), (40, 16), (67, 141)]
WITH_STACKS = [*MATRICES, (5, 16, 40), (0, 4), (0, 3, 4)]
OTHERS = [(), (9,), (11, 3), (2, 3, 4, 5)]
TORCH_HAS_SPECTRAL = "spectral_unclamped" in torch.optim.Muon.__doc__

every_precision = pytest.mark.parametrize("precision", ["native", "master", "stochastic"])


class Exact(torch.optim.Optimizer):
    """Muon as its formulas read, for matrices of float64."""

    def __init__(self, params, **options):
        super().__init__(params, torch.optim.Muon([torch.ones(1, 1)]).defaults | options)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        lr, momentum, (a, b, c) = float(group["lr"]), group["momentum"], group["ns_coefficients"]
        for param in (param for param in group["params"] if param.grad is not None):
            buffer = self.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
            buffer.lerp_(param.grad, 1 - momentum)
            x = param.grad.lerp(buffer, momentum) if group["nesterov"] else buffer
            u, values, vh = torch.linalg.svd(x / x.norm().clamp(min=group["eps"]), False)
            for _ in range(group["ns_steps"]):
                values = a * values + b * values**3 + c * values**5
            rows, columns = param.shape
            factor = {
                "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
                "spectral_unclamped": math.sqrt(rows / columns),
            }.get(group["adjust_lr_fn"], math.sqrt(max(1, rows / columns)))
            param.mul_(1 - lr * group["weight_decay"]).sub_(u * values @ vh, alpha=lr * factor)


def bound(device):
    """The share of its norm by which an update may be off: float16's rounds, or float32's."""
    return 0.05 if device == "cuda" else 1e-3


def error(actual, expected, start=0):
    actual, expected = (x.detach().double().cpu() for x in (actual, expected))
    return ((actual - expected).norm() / (expected - start).norm()).item()


def assert_moved_alike(actual, expected, starts, most):
    starts = [start.detach().double().cpu() for start in starts]
    errors = [error(*each) for each in zip(actual, expected, starts, strict=True)]
    assert max(errors) <= most, errors
    assert not any(map(math.isnan, errors))


def matrices(device, dtype=torch.float32):
    """In any dtype, these start from the same values."""
    return [param.detach().to(dtype) for param in make_params(device, shapes=MATRICES)]


def with_adamw(device, dtype=torch.float32):
    return [
        {"params": make_params(device, dtype, WITH_STACKS)},
        {"params": make_params(device, dtype, OTHERS), "use_muon": False, "lr": 0.01},
    ]


def cloned_groups(optimizer):
    return [
        {"params": [param.detach().clone() for param in group["params"]]}
        | {"use_muon": group.get("use_muon", True)}
        for group in optimizer.param_groups
    ]


def assert_agrees(device, options, steps):
    """With float64 as the bound allows, and so with torch to within torch's own error."""
    ours, exact = (
        Muon(matrices(device), **options),
        Exact(matrices("cpu", torch.float64), **options),
    )
    starts = matrices("cpu")
    assert_moved_alike(train(ours, steps), train(exact, steps), starts, bound(device))
    torch.testing.assert_close(
        snapshot(ours)[1], snapshot(exact)[1], check_device=False, check_dtype=False
    )
    if TORCH_HAS_SPECTRAL or options.get("adjust_lr_fn") != "spectral_unclamped":
        theirs = torch.optim.Muon(matrices("cpu"), **options)
        assert_moved_alike(params_of(ours), train(theirs, steps), starts, 0.05)


@pytest.mark.parametrize("adjust", [None, "original", "match_rms_adamw", "spectral_unclamped"])
@pytest.mark.parametrize("nesterov", [True, False])
def test_matches_float64_and_torch(torch_backend, adjust, nesterov):
    options = {"lr": 0.02, "momentum": 0.7, "nesterov": nesterov, "adjust_lr_fn": adjust}
    assert_agrees(torch_backend.device, options, 5)


@pytest.mark.parametrize(
    "options",
    [{"momentum": 0}, {"eps": 1e4}, *({"ns_steps": steps} for steps in (0, 1, 2, 3, 4))],
    ids=str,
)
def test_other_options(torch_device, options):
    assert_agrees(torch_device.device, {"lr": 0.1} | options, 3)


def test_pytorchs_own_inputs(torch_device, torch_inputs):
    for given in torch_inputs["Muon"].optim_inputs_func("cuda", torch.float32):
        assert_agrees(torch_device.device, given.kwargs, 7)


@pytest.mark.filterwarnings("error")
def test_pytorchs_own_bad_inputs(torch_inputs):
    for bad in torch_inputs["Muon"].optim_error_inputs_func("cpu", torch.float32):
        given = bad.optimizer_error_input
        params = matrices("cpu") if given.params is None else given.params
        if "2D" in bad.error_regex:
            Muon(params).step()  # Three axes are a stack here.
            continue
        # torch waits for the step to refuse a complex parameter, with a RuntimeError.
        with pytest.raises(TypeError if "complex" in bad.error_regex else bad.error_type):
            Muon(params, **given.kwargs)


def first_updates(grads, device):
    """The update of rabbet, of torch and of float64 for each gradient."""
    for kind, where, dtype in (
        (Muon, device, torch.float32),
        (torch.optim.Muon, device, torch.float32),
        (Exact, "cpu", torch.float64),
    ):
        params = [torch.zeros(grad.shape, dtype=dtype, device=where) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.to(param)
        kind(params, lr=1).step()
        yield params


def assert_within_the_bound(grads, device):
    for ours, theirs, exact in zip(*first_updates(grads, device), strict=True):
        assert error(ours, exact) <= max(bound(device), 1.5 * error(theirs, exact))


@pytest.mark.parametrize("decay", [0.5, 1, 2, math.inf])
def test_gradients_whose_singular_values_fall_steeply(torch_device, decay):
    generator, grads = torch.Generator().manual_seed(0), []
    for shape in [(2, 4), (8, 32), (64, 64), (256, 64), (96, 200)]:
        u, values, vh = torch.linalg.svd(torch.randn(shape, generator=generator), False)
        grads.append(u * torch.arange(1.0, len(values) + 1) ** -decay @ vh)
    assert_within_the_bound(grads, torch_device.device)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_size_of_a_gradient_does_not_matter(torch_backend, size):
    def run(scale):
        params = [torch.zeros_like(param) for param in matrices(torch_backend.device)]
        for param, grad in zip(params, matrices(torch_backend.device), strict=True):
            param.grad = grad * scale
        Muon(params, eps=0).step()
        return params

    for actual, expected in zip(run(size), run(1), strict=True):
        assert error(actual, expected) <= bound(torch_backend.device)


def test_settings_for_coarser_products_are_not_followed(torch_device):
    def run():
        return train(Muon(make_params(torch_device.device, shapes=[(128, 512)] * 2)), 2)

    expected = run()
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = gpu.allow_fp16_accumulation, cpu.fp32_precision
    gpu.allow_fp16_accumulation, cpu.fp32_precision = coarse = True, "bf16"
    try:
        with torch.autocast(torch_device.device, torch.bfloat16):
            assert_identical(run(), expected)
        assert (gpu.allow_fp16_accumulation, cpu.fp32_precision) == coarse
    finally:
        gpu.allow_fp16_accumulation, cpu.fp32_precision = before


@pytest.mark.parametrize("eps", [1e-7, 0])
def test_stacked_experts_are_stepped_as_if_alone(torch_backend, eps):
    stack, grad = (x.detach() for x in make_params(torch_backend.device, shapes=[(4, 32, 16)] * 2))
    start, experts = stack.clone(), [expert.clone() for expert in stack]
    stack.grad = grad * torch.tensor([1, 0, 1e-3, 1e3]).to(grad)[:, None, None]
    for expert, own in zip(experts, stack.grad, strict=True):
        expert.grad = own
    for params in ([stack], experts):
        Muon(params, lr=0.5, weight_decay=0.5, eps=eps).step()
    assert_identical(stack, torch.stack(experts))
    assert_identical(stack[1], 0.75 * start[1])
    assert (stack - 0.75 * start)[[0, 2, 3]].flatten(1).norm(dim=1).min() > 1


def test_a_nan_stays_in_its_matrix(torch_device):
    (stack,) = make_params(torch_device.device, shapes=[(3, 8, 16)])
    stack.grad = stack.detach().cos()
    stack.grad[1, 0, 0] = torch.nan
    Muon([stack]).step()
    assert stack.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("shape", [(), (8,), (2, 3, 4, 5)])
def test_other_shapes_are_refused(shape):
    matrix, other = make_params("cpu", shapes=[(3, 3), shape])
    message = r'params\[1\] has shape .*"use_muon": False'
    with pytest.raises(ValueError, match=message):
        Muon([matrix, other])
    optimizer = Muon([matrix])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": iter([other])})
    optimizer.add_param_group({"params": [other], "use_muon": False})
    saved = optimizer.state_dict()
    del saved["param_groups"][1]["use_muon"]
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert [group.get("use_muon") for group in optimizer.param_groups] == [None, False]


def test_a_matrix_that_is_listed_twice_is_refused():
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(ValueError, match="twice"):
        Muon(matrices("cpu")[:1] * 2)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"momentum": -1},
        {"eps": -1},
        {"ns_steps": 100},
        {"ns_coefficients": (1, 2)},
        {"adjust_lr_fn": "other"},
        {"betas": (0.9, 1), "use_muon": False},
    ],
    ids=str,
)
def test_bad_options(options):
    message = f"^rabbet.optim.Muon: {next(iter(options))}"
    with pytest.raises(ValueError, match=message):
        Muon([{"params": matrices("cpu"), **options}])
    optimizer = Muon(with_adamw("cpu"))
    train(optimizer, 2)
    before = snapshot(optimizer)
    optimizer.param_groups[1 if "betas" in options else 0] |= options
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_one_norm_clips_muon_and_adamw(torch_backend):
    device, shapes = torch_backend.device, [(24, 16), (50, 16)]
    (matrix, embedding), starts = (make_params(device, shapes=shapes) for _ in range(2))
    groups = [{"params": [matrix]}, {"params": [embedding], "use_muon": False}]
    ours = Muon(groups, lr=0.02, max_grad_norm=1)
    twins = make_params(device, shapes=shapes)
    muon = torch.optim.Muon(twins[:1], lr=0.02)
    adamw = torch.optim.AdamW(twins[1:], lr=0.02, betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(5):
        for param, twin in zip((matrix, embedding), twins, strict=True):
            param.grad = (param.detach().round() * 7 + step).sin() * 4.0**-step
            twin.grad = param.grad.clone()
        ours.step()
        torch.testing.assert_close(ours.grad_norm, torch.nn.utils.clip_grad_norm_(twins, 1))
        muon.step()
        adamw.step()
    assert_moved_alike([matrix], twins[:1], starts[:1], 0.05)
    torch.testing.assert_close(ours.state[matrix], muon.state[twins[0]])
    torch.testing.assert_close(embedding, twins[1])


def test_groups_share_batches_but_not_options(torch_device):
    options = [{"lr": 0.1}, {"momentum": 0.5, "weight_decay": 2}, {"ns_steps": 2}, {"eps": 99}]
    groups = [{"params": matrices(torch_device.device), **each} for each in options]
    together = Muon(groups, lr=0.02)
    train(together, 3)
    for group, each in zip(together.param_groups, options, strict=True):
        alone = Muon(matrices(torch_device.device), **{"lr": 0.02} | each)
        for step in range(3):
            set_grads(together, step)
            for param, twin in zip(group["params"], params_of(alone), strict=True):
                twin.grad = param.grad
            alone.step()
        most = bound(torch_device.device)
        assert_moved_alike(group["params"], params_of(alone), matrices("cpu"), most)


@pytest.mark.parametrize("scratch_bytes", [0, 20_000])
def test_less_scratch_only_makes_more_waves(torch_device, monkeypatch, scratch_bytes):
    def run():
        params = make_params(torch_device.device, torch.bfloat16, [(16, 40), (9, 16, 40), (40, 16)])
        optimizer = Muon(params, lr=0.1, precision="stochastic", ema_decay=0.5, max_grad_norm=1)
        train(optimizer, 3)
        return snapshot(optimizer)

    expected = run()
    monkeypatch.setattr(_waves, "_SCRATCH_BYTES", scratch_bytes)
    assert_identical(run(), expected)


def test_gram_matrices_in_bands(torch_device, monkeypatch):
    monkeypatch.setattr(_newton_schulz, "_BAND_ROWS", 7)
    monkeypatch.setattr(_newton_schulz, "_LEAST_ROWS_FOR_BANDS", 0)
    assert_agrees(torch_device.device, {"lr": 0.1}, 2)


def test_any_layout_of_parameter_and_gradient(torch_device):
    def run(layouts):
        base = make_params(torch_device.device, shapes=[(3, 10, 24)])[0].detach()
        params = [layout(base.clone()) for layout in layouts]
        for param, layout in zip(params, reversed(layouts), strict=True):
            param.grad = layout((7 * base).cos())
        optimizer = Muon(params, lr=0.1, ema_decay=0.5)
        optimizer.step()
        optimizer.step()
        return snapshot(optimizer)

    layouts = [
        lambda x: x.mT.contiguous().mT,
        lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: torch.cat([x.new_ones(1), x.ravel()])[1:].view_as(x),
        lambda x: torch._neg_view(-x),
        lambda x: x,
    ]
    assert_identical(run(layouts), run(layouts[-1:] * len(layouts)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_masters_and_float64_follow_a_float32_run(torch_backend, dtype):
    other = matrices(torch_backend.device, dtype)
    wide = [param.float() for param in other]
    ours, reference = (Muon(params, lr=0.02, precision="master") for params in (other, wide))
    train(ours, 4)
    train(reference, 4)
    if dtype == torch.float64:
        assert_moved_alike(other, wide, matrices("cpu"), bound(torch_backend.device))
        return
    assert_identical(other, [param.to(dtype) for param in wide])
    expected = [reference.state[param] | {"master": param} for param in wide]
    assert_identical([ours.state[param] for param in other], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bits_are_rounded_once_or_at_random(torch_backend, dtype):
    def run(dtype, precision="native"):
        param = torch.full((3, 64, 128), 1.5, dtype=dtype, device=torch_backend.device)
        param.grad = torch.ones_like(param)
        optimizer = Muon([param], lr=1e-3, ns_steps=0, precision=precision)
        optimizer.step()
        return param, optimizer.state[param]["momentum_buffer"]

    wide = run(torch.float32)
    assert_identical(run(dtype), [each.to(dtype) for each in wide])
    for rounded, exact in zip(run(dtype, "stochastic"), wide, strict=True):
        low, high = rounded.unique().tolist()
        # Five standard deviations.
        assert rounded.double().mean().item() == pytest.approx(
            exact.mean().item(), abs=0.016 * (high - low)
        )
        assert not torch.equal(rounded[0], rounded[1])


def test_the_ema_follows_the_parameter(torch_backend):
    optimizer = Muon(with_adamw(torch_backend.device, torch.bfloat16), lr=0.1, ema_decay=0.75)
    params = params_of(optimizer)
    expected = [param.detach().float() for param in params]
    for step in range(4):
        train(optimizer, 1, step)
        for ema, param in zip(expected, params, strict=True):
            if param.grad is not None:
                ema.lerp_(param.detach().float(), 0.25)
    torch.testing.assert_close([optimizer.state[param]["ema"] for param in params], expected)


@every_precision
@pytest.mark.parametrize("by", ["norm", "scaler"])
def test_a_skipped_step_changes_nothing(torch_backend, precision, by):
    extras = {
        "ema_decay": 0.5,
        "precision": precision,
        "max_grad_norm": 1 if by == "norm" else None,
    }
    optimizer = Muon(with_adamw(torch_backend.device, torch.bfloat16), **extras)
    params = train(optimizer, 2)
    before = snapshot(optimizer)
    if by == "norm":
        params[-1].grad[0] = torch.inf
    else:
        optimizer.found_inf = torch_backend.put(1, "float32")
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_grad_scaler_changes_no_number(torch_device):
    def run(enabled):
        scaler = torch.amp.GradScaler(torch_device.device, enabled=enabled)
        optimizer = Muon(with_adamw(torch_device.device), max_grad_norm=2)
        for factor in (1, *[torch.inf] * enabled, 1):
            optimizer.zero_grad()
            loss = factor * sum(param.sin().sum() for param in params_of(optimizer))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return snapshot(optimizer), optimizer.grad_norm

    assert_identical(run(True), run(False))


def test_schedulers_reach_both_kinds_of_group(torch_device):
    def run(kind, groups):
        optimizer = kind(groups)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        for step in range(5):
            train(optimizer, 1, step)
            scheduler.step()
        return optimizer

    other = {"params": make_params(torch_device.device, shapes=OTHERS), "use_muon": False}
    ours = run(Muon, [{"params": matrices(torch_device.device)}, other])
    theirs = run(torch.optim.Muon, matrices("cpu"))
    actual = ours.param_groups[0]["params"]
    assert_moved_alike(actual, params_of(theirs), matrices("cpu"), 0.05)
    assert ours.param_groups[1]["lr"] == theirs.param_groups[0]["lr"]


def test_autograd_sees_the_step():
    (param,) = make_params("cpu", shapes=[(2, 4, 4)])
    param.grad, loss = torch.ones_like(param), param.square().sum()
    Muon([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(("saver", "loader"), [(Muon, torch.optim.Muon), (torch.optim.Muon, Muon)])
def test_state_dicts_cross_torch_mid_run(torch_device, saver, loader):
    original = saver(matrices(torch_device.device), lr=0.02, momentum=0.8, ns_steps=4)
    starts = copy.deepcopy(train(original, 3))
    resumed = loader(copy.deepcopy(starts))
    saved = through_a_file(original.state_dict())
    assert saved["param_groups"][0].keys() == resumed.param_groups[0].keys()
    resumed.load_state_dict(saved)
    assert_moved_alike(train(resumed, 3, 3), train(original, 3, 3), starts, 0.05)
    torch.testing.assert_close(snapshot(resumed)[1], snapshot(original)[1])


@every_precision
@pytest.mark.parametrize("how", ["file", "pickle"])
def test_a_resumed_run_equals_the_unbroken_one(torch_device, precision, how):
    groups = with_adamw(torch_device.device, torch.bfloat16)
    groups[0]["params"] += matrices(torch_device.device)
    groups[1]["betas"] = np.array([0.5, 0.75])
    extras = {"max_grad_norm": 9.0, "ema_decay": 0.9, "precision": precision, "seed": 5}
    original = Muon(groups, lr=0.1, ns_coefficients=np.array([3, -3.2, 1.2]), **extras)
    train(original, 3)
    if how == "pickle":
        resumed = pickle.loads(pickle.dumps(original))
    else:
        resumed = Muon(cloned_groups(original), **extras)
        resumed.load_state_dict(through_a_file(original.state_dict()))
    for optimizer in (original, resumed):
        train(optimizer, 3, first=3)
    assert_identical(snapshot(resumed), snapshot(original))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state, _: state[1].update(momentum_buffer=torch.ones(3)), r"1 has shape \(3,"),
        (lambda state, _: state[len(WITH_STACKS)].pop("exp_avg"), "exp_avg of .* is missing"),
        (lambda _, groups: groups[0].pop("ns_steps"), "group 0 has no ns_steps"),
        (lambda _, groups: groups[1].pop("betas"), "group 1 has no betas"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused_whole(spoil, message):
    optimizer, other = Muon(with_adamw("cpu")), Muon(with_adamw("cpu"))
    train(optimizer, 2)
    train(other, 3)
    before, saved = snapshot(optimizer), other.state_dict()
    spoil(saved["state"], saved["param_groups"])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


def test_a_step_that_fails_changes_nothing(monkeypatch):
    optimizer = Muon(with_adamw("cpu")[::-1], precision="stochastic")
    *_, last = train(optimizer, 1)[: len(OTHERS) + 2]
    set_grads(optimizer, 1)
    before, grad = snapshot(optimizer), last.grad

    last.grad = grad.to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        optimizer.step()
    last.grad = grad
    optimizer.state[last]["momentum_buffer"].unsqueeze_(0)
    with pytest.raises(ValueError, match=r"momentum_buffers\[5\] has shape"):
        optimizer.step()
    optimizer.state[last]["momentum_buffer"].squeeze_(0)
    monkeypatch.setattr(_waves._Wave, "elements", 2**58)
    with pytest.raises(RuntimeError, match="allocate"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_only_adamw_groups_warn_of_float16(recwarn):
    muon, adamw = with_adamw("cpu", torch.float16)
    optimizer = Muon([muon])
    train(optimizer, 1)
    assert not recwarn
    optimizer.add_param_group(adamw)
    with pytest.warns(UserWarning, match='Pass precision="master"'):
        train(optimizer, 1)


@every_precision
def test_a_graph_replays_a_step_with_every_extra(gpu, precision):
    def run(captured):
        groups, lr = with_adamw("cuda", torch.bfloat16), torch.tensor(0.1, device="cuda")
        groups[0]["params"] += matrices("cuda")
        optimizer = Muon(groups, lr=lr, max_grad_norm=1.0, ema_decay=0.9, precision=precision)
        return three_steps(optimizer, lr, captured)

    assert_identical(run(captured=True), run(captured=False))


def test_parameters_on_two_devices(gpu):
    both = Muon(matrices("cuda") + matrices("cpu"), lr=torch.tensor(0.1).cuda(), max_grad_norm=1)
    one = Muon(matrices("cpu") + matrices("cpu"), lr=0.1, max_grad_norm=1)
    assert_moved_alike(train(both, 3), train(one, 3), matrices("cpu") * 2, bound("cuda"))


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "count"), [((300, 512, 2048), 1), ((10240, 10240), 3), ((6144, 16384), 3)], ids=str
)
def test_the_scratch_memory_is_bounded(gpu, shape, count):
    params = [torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for _ in range(count)]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = Muon(params, lr=1)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before <= max(2**30, 12 * math.prod(shape[-2:]))
    # Each step's singular values are near 1.
    sizes = torch.linalg.vector_norm(params[-1], dim=(-2, -1)) / math.sqrt(min(shape[-2:]))
    assert 1 < sizes.min() <= sizes.max() < 2.4


@pytest.mark.hub
@pytest.mark.release
def test_real_gradients(torch_device):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"cannot get the model from the hub: {error}")
    tokens = tokenizer(rabbet.optim.__doc__, return_tensors="pt").input_ids
    model(tokens, labels=tokens).loss.backward()
    block = model.transformer.h[2]
    assert_within_the_bound(
        [block.attn.c_proj.weight.grad, block.mlp.c_proj.weight.grad], torch_device.device
    )
