"""Clipping, GradScaler, the EMA and the precisions."""

import warnings

import pytest
import torch

import rabbet
from optim_runs import FULL, assert_identical, make_params, params_of, set_grads, snapshot, train
from rabbet.optim import SGD, AdamW

every_optimizer = pytest.mark.parametrize("name", FULL)
every_16_bit = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def build(name, params, **extras):
    return getattr(rabbet.optim, name)(params, **FULL[name], **extras)


def in_two_groups(params):
    return [{"params": params[:3]}, {"params": params[3:], "lr": 0.05}]


def ones(device, dtype, size=1):
    param = torch.ones(size, dtype=dtype, device=device, requires_grad=True)
    param.grad = torch.ones_like(param)
    return param


@every_optimizer
@pytest.mark.parametrize("max_norm", [3.0, 1e9])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_clipping_is_torchs_and_leaves_the_gradients(torch_backend, name, max_norm, dtype):
    params, twins = (make_params(torch_backend.device, dtype) for _ in range(2))
    ours = build(name, in_two_groups(params), max_grad_norm=max_norm)
    theirs = getattr(torch.optim, name)(in_two_groups(twins), **FULL[name])
    for step in range(4):
        set_grads(ours, step)
        set_grads(theirs, step)
        ours.step()
        assert_identical([p.grad for p in params], [p.grad for p in twins])
        torch.testing.assert_close(ours.grad_norm, torch.nn.utils.clip_grad_norm_(twins, max_norm))
        theirs.step()
    torch.testing.assert_close(params, twins, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("value", "dtype"), [(40_000, torch.float16), (1e20, torch.float32)])
def test_clipping_does_not_overflow(torch_backend, value, dtype):
    param = ones(torch_backend.device, dtype, 4)
    param.grad *= value
    optimizer = SGD([param], lr=1, max_grad_norm=1)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2 * value)
    assert param.tolist() == pytest.approx([0.5] * 4)


def test_the_norm_of_no_gradients_is_zero(torch_device):
    optimizer = SGD(make_params(torch_device.device), max_grad_norm=1)
    optimizer.step()
    assert_identical(optimizer.grad_norm, torch_device.put(0, "float32"))


@every_optimizer
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_norm_that_is_not_finite_skips_everything(torch_backend, name, bad):
    params = make_params(torch_backend.device, torch.bfloat16)
    extras = {"max_grad_norm": 1, "ema_decay": 0.5, "precision": "master"}
    optimizer = build(name, in_two_groups(params), **extras)
    train(optimizer, 2)
    before = snapshot(optimizer)
    params[-1].grad[-1] = bad
    optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert_identical(snapshot(optimizer), before)


def test_parameters_on_two_devices_share_one_norm_and_scale(gpu):
    params = [ones("cuda", torch.float32, 9), ones("cpu", torch.float64, 16)]
    optimizer = SGD(params, lr=torch.tensor(0.5, device="cuda"), max_grad_norm=1)
    optimizer.grad_scale = torch.tensor(0.5, device="cuda")
    optimizer.step()
    assert optimizer.grad_norm.item() == 10
    assert [*params[0].tolist(), *params[1].tolist()] == pytest.approx([0.9] * 25)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_skips_the_step_that_would_start_momentum(torch_backend, unscale_first):
    param = ones(torch_backend.device, torch.float32)
    optimizer = SGD([param], lr=0.1, momentum=0.9, dampening=0.5)
    scaler = torch.amp.GradScaler(torch_backend.device)
    for factor, expected in [(torch.inf, 1.0), (1.0, 0.9), (1.0, 0.76)]:
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert param.item() == pytest.approx(expected)


@every_optimizer
def test_grad_scaler_changes_no_number_and_does_not_wait(torch_device, name):
    def run(scaler):
        params = make_params(torch_device.device)
        optimizer = build(name, params, max_grad_norm=2, ema_decay=0.9)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(sum(param.square().sum() for param in params)).backward()
            if torch_device.on_gpu and step > 0:
                torch.cuda.set_sync_debug_mode("error")
            try:
                scaler.step(optimizer)
                scaler.update()
            finally:
                if torch_device.on_gpu:
                    torch.cuda.set_sync_debug_mode("default")
        return snapshot(optimizer), optimizer.grad_norm

    # The scale is a power of two.
    on, off = (torch.amp.GradScaler(torch_device.device, enabled=on) for on in (True, False))
    assert_identical(run(on), run(off))


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_the_ema_follows_each_parameters_own_steps(torch_backend, name, dtype):
    params = make_params(torch_backend.device, dtype)
    optimizer = build(name, params, ema_decay=0.75)
    wide = torch.promote_types(dtype, torch.float64)
    expected = [param.detach().to(wide, copy=True) for param in params]
    for step in range(5):
        train(optimizer, 1, step)
        for ema, param in zip(expected, params, strict=True):
            if param.grad is not None:
                ema.lerp_(param.detach().to(wide), 0.25)
    kept = torch.promote_types(dtype, torch.float32)
    emas = [optimizer.state[param]["ema"] for param in params]
    torch.testing.assert_close(emas, [ema.to(kept) for ema in expected])
    assert_identical(params, train(build(name, make_params(torch_backend.device, dtype)), 5))


@pytest.mark.parametrize("precision", ["native", "master", "stochastic"])
def test_ema_weights_are_lent_and_everything_comes_back(torch_device, precision):
    params = make_params(torch_device.device, torch.bfloat16) + make_params(torch_device.device)
    optimizer = AdamW(params, lr=0.1, ema_decay=0.9, precision=precision)
    train(optimizer, 1)
    before = values, state = snapshot(optimizer)
    lent = [own.get("ema", value).to(value) for value, own in zip(values, state, strict=True)]
    with pytest.raises(RuntimeError, match="inside ema_weights"), optimizer.ema_weights():  # noqa: PT012
        assert_identical(params, lent)
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    optimizer.step()
    with pytest.raises(RuntimeError, match="ema_decay is None"), AdamW(params).ema_weights():
        pass


@every_optimizer
@every_16_bit
@pytest.mark.parametrize("precision", ["native", "master", "stochastic"])
def test_adam_warns_once_of_float16_state(name, dtype, precision):
    frozen = torch.ones(1, dtype=torch.float16)
    optimizer = build(name, [ones("cpu", dtype), frozen], precision=precision)
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer.step()
        optimizer.step()
    assert len(caught) == ("Adam" in name and dtype == torch.float16 and precision != "master")
    for each in caught:
        assert 'Pass precision="master"' in str(each.message)
        assert each.filename == __file__


@pytest.mark.parametrize(
    ("precision", "expected"), [("native", 1), ("master", 0.8984375), ("stochastic", 0.9)]
)
def test_small_updates_to_bfloat16(torch_device, precision, expected):
    param = ones(torch_device.device, torch.bfloat16, 4096)
    optimizer = SGD([param], lr=1e-4, precision=precision)
    for _ in range(1000):
        optimizer.step()
    # An element takes about 26 jumps of 2^-8: a deviation of 0.0195, and 0.0003 for the mean.
    random = precision == "stochastic"
    assert param.double().mean().item() == pytest.approx(expected, abs=0.0015 * random)
    assert param.double().std().item() == pytest.approx(0.0195 * random, rel=0.06)


@every_optimizer
@every_16_bit
def test_masters_follow_a_float32_run_bit_for_bit(torch_backend, name, dtype):
    narrow = make_params(torch_backend.device, dtype)
    wide = [param.detach().float() for param in narrow]
    ours = build(name, narrow, precision="master", max_grad_norm=50)
    reference = build(name, wide, precision="master", max_grad_norm=50)
    assert_identical(train(ours, 6), [param.to(dtype) for param in train(reference, 6)])
    expected = [reference.state[param] | {"master": param} for param in wide]
    assert_identical([ours.state[param] for param in narrow], expected)


@every_16_bit
def test_a_value_written_from_outside_wins_over_its_master(torch_backend, dtype):
    param = ones(torch_backend.device, dtype, 3)
    optimizer = SGD([param], lr=2**-14, precision="master")
    optimizer.step()
    param.data[1:] = torch.tensor([0, 4])
    optimizer.step()
    assert optimizer.state[param]["master"].tolist() == [1 - 2**-13, -(2**-14), 4 - 2**-14]


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, -1.5, 2**-7),
        (torch.float16, 1.5, 2**-10),
        (torch.float16, 2**-20, 2**-24),
        (torch.float16, -(2**-24), 2**-24),
    ],
    ids=str,
)
def test_stochastic_rounding_picks_a_neighbour_without_bias(torch_backend, dtype, start, spacing):
    params = [ones(torch_backend.device, dtype, 2**16 + 3) for _ in range(2)]
    for param in params:
        param.data.fill_(start)
    SGD(params, lr=0.25 * spacing, precision="stochastic").step()
    first, second = ((start - param.double()) / spacing for param in params)
    assert first.unique().tolist() == [0, 1]
    # Five standard deviations. Two parameters, and neighbours in one, are independent.
    assert first.mean().item() == pytest.approx(0.25, abs=0.0085)
    assert (first * second).mean().item() == pytest.approx(0.0625, abs=0.005)
    assert (first[1:] * first[:-1]).mean().item() == pytest.approx(0.0625, abs=0.006)


def test_stochastic_state_does_not_stall(torch_device):
    param = ones(torch_device.device, torch.bfloat16, 4096)
    optimizer = AdamW([param], precision="stochastic")
    for _ in range(700):
        optimizer.step()
    # Rounded to nearest, these stop at 0.984 and 0.25.
    means = [
        optimizer.state[param][key].double().mean().item() for key in ("exp_avg", "exp_avg_sq")
    ]
    assert means == pytest.approx([1, 1 - 0.999**700], rel=0.003)


@every_16_bit
def test_stochastic_rounding_keeps_what_is_exact_or_not_finite(torch_backend, dtype):
    values = [0.0, -0.0, 1.0, torch.finfo(dtype).max, torch.inf, -torch.inf, torch.nan] * 99
    param = torch.tensor(values, dtype=dtype, device=torch_backend.device)
    param.grad, before = torch.zeros_like(param), param.clone()
    SGD([param], precision="stochastic").step()
    assert_identical(param, before)


@every_optimizer
def test_stochastic_bits_depend_on_the_seed_alone(torch_backend, threads, name):
    def run(seed, others, offset=0):
        torch.manual_seed(others)
        threads(others)
        params = make_params(torch_backend.device, torch.bfloat16, [(50_000,), (7,)])
        params = [torch.cat([p[:offset], p]).detach()[offset:] for p in params]
        optimizer = build(name, params, precision="stochastic", seed=seed)
        train(optimizer, 3)
        return snapshot(optimizer)

    assert_identical(run(7, others=1), run(7, others=2, offset=1))
    assert not torch.equal(run(7, others=1)[0][0], run(-8, others=1)[0][0])


def test_stochastic_bits_do_not_depend_on_other_gradients_or_their_layout(torch_device):
    def run(frozen, transposed):
        params = make_params(torch_device.device, torch.bfloat16, [(3,), (40, 50)])
        optimizer = SGD(params, precision="stochastic")
        set_grads(optimizer, 1)
        if frozen:
            params[0].grad = None
        if transposed:
            params[1].grad = params[1].grad.T.contiguous().T
        optimizer.step()
        return params_of(optimizer)[1]

    assert_identical(run(frozen=True, transposed=True), run(frozen=False, transposed=False))
