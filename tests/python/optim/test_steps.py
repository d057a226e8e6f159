"""The optimizers against torch's. Their extras and their state dicts have files of their own."""

import contextlib
import copy
import pathlib
import resource

import pytest
import torch

import rabbet
from optim_runs import FULL, assert_identical, make_params, set_grads, snapshot, three_steps, train
from rabbet.optim import SGD, Adagrad, Adam, AdamW

every_optimizer = pytest.mark.parametrize("name", FULL)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"lr": 0.1, "weight_decay": 0.3, "eps": 1e-3}),
        ("AdamW", {"lr": 0.1, "betas": (0.0, 0.0)}),
        ("AdamW", {"lr": 0.1, "betas": (0.3, 0.8), "amsgrad": True, "maximize": True}),
        ("Adam", {"lr": 0.1, "weight_decay": 0.3, "maximize": True, "eps": 0.01}),
        ("Adam", {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True}),
        ("Adagrad", {}),
        ("Adagrad", {"lr": 0.1, "lr_decay": 0.3, "eps": 0.01, "initial_accumulator_value": 2}),
        ("Adagrad", {"lr": 0.1, "weight_decay": 0.3, "maximize": True}),
        ("SGD", {"lr": 0.1, "dampening": 0.5}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.3, "nesterov": True}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_matches_torch(torch_backend, name, options, dtype):
    ours = getattr(rabbet.optim, name)(make_params(torch_backend.device, dtype), **options)
    theirs = getattr(torch.optim, name)(make_params("cpu", dtype), **options, foreach=False)
    # A dozen steps of a few roundings each, on values of order 1.
    tolerance = 1e-13 if dtype == torch.float64 else 4e-6
    close = {"rtol": tolerance, "atol": tolerance, "check_device": False}
    torch.testing.assert_close(train(ours, 12), train(theirs, 12), **close)
    for own, expected in zip(snapshot(ours)[1], snapshot(theirs)[1], strict=True):
        torch.testing.assert_close({key: own[key] for key in expected}, expected, **close)


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("flag", ["foreach", "fused", "differentiable"])
def test_pytorchs_own_inputs(torch_device, torch_inputs, name, dtype, flag):
    # The list for CUDA is the CPU's, and more.
    for given in torch_inputs[name].optim_inputs_func("cuda", dtype):
        params, options = make_params(torch_device.device, dtype), given.kwargs | {flag: True}
        if flag == "differentiable":
            with pytest.raises(ValueError, match="differentiable"):
                getattr(rabbet.optim, name)(params, **options)
            continue
        plain = {key: value for key, value in given.kwargs.items() if key != "capturable"}
        theirs = getattr(torch.optim, name)(make_params("cpu", dtype), **plain, foreach=False)
        ours = getattr(rabbet.optim, name)(params, **options)
        # torch takes powers of a float32 tensor's betas in float32.
        close = {"rtol": 2e-6, "atol": 2e-6, "check_device": False, "msg": given.desc}
        torch.testing.assert_close(train(ours, 7), train(theirs, 7), **close)


@every_optimizer
@pytest.mark.filterwarnings("error")
def test_pytorchs_own_bad_inputs(torch_inputs, name):
    for bad in torch_inputs[name].optim_error_inputs_func("cpu", torch.float32):
        given = bad.optimizer_error_input
        params = make_params("cpu") if given.params is None else given.params
        if "foreach" in bad.error_regex or "both floats" in bad.error_regex:
            # Limits of torch's implementations, which do not apply.
            train(getattr(rabbet.optim, name)(params, **given.kwargs), 2)
            continue
        with pytest.raises(bad.error_type):
            getattr(rabbet.optim, name)(params, **given.kwargs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_parameters_are_computed_in_float32_and_rounded_once(torch_backend, dtype):
    (narrow,) = make_params(torch_backend.device, dtype, [(5000,)])
    wide = narrow.detach().float().requires_grad_()
    narrow.grad = narrow.detach().flip(0)
    wide.grad = narrow.grad.float()
    ours, reference = AdamW([narrow], lr=0.1), AdamW([wide], lr=0.1)
    ours.step()
    reference.step()
    assert torch.equal(narrow, wide.to(dtype))
    assert torch.equal(ours.state[narrow]["exp_avg"], reference.state[wide]["exp_avg"].to(dtype))


def test_each_parameter_counts_its_own_steps(torch_device):
    first, second = (torch_device.put(1.0).requires_grad_() for _ in range(2))
    optimizer = Adam([first, second], lr=0.1)
    for step in range(3):
        first.grad = torch.ones_like(first)
        second.grad = first.grad if step == 2 else None
        optimizer.step()
    assert (first.item(), second.item()) == pytest.approx((0.7, 0.9))


@every_optimizer
def test_any_layout_of_parameter_and_gradient(torch_device, name):
    def run(optimizer_class):
        base = torch.linspace(-1, 1, 120, device=torch_device.device)
        params = [
            base.reshape(10, 12).clone(),
            base.reshape(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
            base.clone()[::2],
            base.clone()[1:],
            torch._neg_view(base.clone()),
        ]
        grads = [
            base.reshape(12, 10).T,
            base.reshape(2, 3, 4, 5),
            base[:1].expand(60),
            base[:-1],
            torch._neg_view(base),
        ]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer = optimizer_class(params, **FULL[name], foreach=False)
        for _ in range(2):
            optimizer.step()
        return params

    torch.testing.assert_close(run(getattr(rabbet.optim, name)), run(getattr(torch.optim, name)))


@every_optimizer
def test_a_gradient_that_is_a_zero_tensor_counts_as_zeros(torch_device, name):
    def run(gradient_of):
        params = make_params(torch_device.device, shapes=[(3,), (4, 5)])
        optimizer = getattr(rabbet.optim, name)(params, **FULL[name], max_grad_norm=1)
        train(optimizer, 2)
        params[1].grad = gradient_of(params[1])
        optimizer.step()
        return snapshot(optimizer), optimizer.grad_norm

    def without_memory(param):
        (grad,) = torch.autograd.grad(param.sgn().sum(), param)
        assert grad._is_zerotensor()
        return grad

    assert_identical(run(without_memory), run(torch.zeros_like))


def test_groups_schedulers_closures_and_hooks(torch_device):
    def run(optimizer_class):
        first, second, third = make_params(torch_device.device, shapes=[(4,)] * 3)
        optimizer = optimizer_class([{"params": [first]}, {"params": [second], "lr": 0.2}], lr=0.05)
        optimizer.add_param_group({"params": [third], "amsgrad": True, "weight_decay": 0})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=9)
        seen = []
        optimizer.register_step_post_hook(lambda *_: seen.append(first.sum().item()))

        def closure():
            optimizer.zero_grad()
            loss = (first * second - third).square().sum()
            loss.backward()
            return loss

        for _ in range(8):
            seen.append(optimizer.step(closure).item())
            scheduler.step()
        return torch.tensor(seen)

    torch.testing.assert_close(run(AdamW), run(torch.optim.AdamW))


@pytest.mark.parametrize("on_host", [True, False])
def test_lr_may_be_a_tensor(torch_device, on_host):
    lr = torch.tensor(0.125, device="cpu" if on_host else torch_device.device)
    actual = train(AdamW(make_params(torch_device.device), lr=lr), 3)
    expected = train(AdamW(make_params(torch_device.device), lr=0.125), 3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_momentum_that_starts_mid_run(torch_device):
    def run(optimizer_class):
        optimizer = optimizer_class(make_params(torch_device.device), lr=0.1)
        for step, change in enumerate([{}, {"momentum": 0.9}, {"dampening": 0.5}, {"momentum": 0}]):
            optimizer.param_groups[0] |= change
            params = train(optimizer, 1 + step, first=step)
        return params

    torch.testing.assert_close(run(SGD), run(torch.optim.SGD))


def test_a_list_of_several_launches_and_dtypes(torch_device):
    def run(optimizer_class, device):
        shapes = [(index % 5,) for index in range(450)]
        params = make_params(device, shapes=shapes) + make_params(device, torch.float64)
        return train(optimizer_class(params[::-1], lr=0.1), 2)

    actual, expected = run(AdamW, torch_device.device), run(torch.optim.AdamW, "cpu")
    torch.testing.assert_close(actual, expected, check_device=False)


def test_replaced_state_is_followed(torch_device):
    def run(optimizer_class):
        optimizer = optimizer_class(make_params(torch_device.device, shapes=[(9,)] * 5), lr=0.1)
        params = train(optimizer, 2)
        state = optimizer.state
        state[params[0]]["exp_avg"] = torch.ones_like(params[0])
        state[params[1]]["exp_avg"].data = torch.ones_like(params[1])
        storage = state[params[2]]["exp_avg"].untyped_storage()
        storage.resize_(4096)
        state[params[3]] = {key: value * 2 for key, value in state[params[3]].items()}
        del state[params[4]]
        train(optimizer, 2, first=2)
        optimizer.param_groups[0]["params"].reverse()
        return train(optimizer, 2, first=4)

    torch.testing.assert_close(run(AdamW), run(torch.optim.AdamW))


def test_replaced_storage_is_followed(torch_device):
    (param,) = make_params(torch_device.device, shapes=[(8,)])
    optimizer = AdamW([param], lr=0.5, weight_decay=0)
    param.grad = torch.ones_like(param)
    optimizer.step()
    old, param.data = param.data, torch.zeros_like(param)
    before, version = old.clone(), param._version
    optimizer.step()
    assert torch.equal(old, before)
    assert param.tolist() == pytest.approx([-0.5] * 8)
    assert param._version > version


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        (AdamW, {"lr": -1}),
        (AdamW, {"lr": torch.ones(2)}),
        (AdamW, {"eps": -1}),
        (AdamW, {"weight_decay": float("nan")}),
        (AdamW, {"betas": (1.0, 0.9)}),
        (AdamW, {"betas": 0.9}),
        (AdamW, {"differentiable": True}),
        (Adam, {"max_grad_norm": -1}),
        (Adam, {"ema_decay": 1.5}),
        (Adam, {"precision": "double"}),
        (Adagrad, {"lr_decay": -1}),
        (Adagrad, {"initial_accumulator_value": -1}),
        (Adagrad, {"eps": -1}),
        (SGD, {"momentum": -1}),
        (SGD, {"dampening": 1.5}),
        (SGD, {"nesterov": True}),
    ],
    ids=str,
)
def test_bad_options(optimizer_class, options):
    message = f"^rabbet.optim.{optimizer_class.__name__}: {next(iter(options))} "
    with pytest.raises(ValueError, match=message):
        optimizer_class(make_params("cpu"), **options)
    with pytest.raises(ValueError, match=message):
        optimizer_class([{"params": make_params("cpu"), **options}])


def free_storage(param):
    param.untyped_storage().resize_(0)


def make_sparse(param):
    param.grad = param.grad.to_sparse()


def change_dtype(param):
    param.data = param.data.double()


def change_shape(param):
    param.data = torch.ones(3)
    param.grad = torch.ones(3)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (make_sparse, TypeError, r"grads\[1\] is a tensor of layout torch.sparse_coo"),
        (change_dtype, TypeError, r"grads\[1\] has dtype float32; expected float64"),
        (free_storage, ValueError, r"params\[1\] needs 8 bytes of a storage that has 0"),
        (change_shape, ValueError, r"exp_avgs\[1\] has shape \(2,\); expected \(3,\)"),
    ],
)
def test_a_bad_parameter_in_a_later_group_changes_nothing(spoil, error, message):
    good, bad = make_params("cpu", shapes=[(2,), (2,)])
    good.grad, bad.grad = torch.ones(2), torch.ones(2)
    optimizer = AdamW([{"params": [good]}, {"params": [bad]}])
    optimizer.step()
    before = copy.deepcopy((good, optimizer.state[good]))
    spoil(bad)
    with pytest.raises(error, match=message):
        optimizer.step()
    torch.testing.assert_close((good, optimizer.state[good]), before, rtol=0, atol=0)


@contextlib.contextmanager
def little_memory(device):
    """Leaves this process 64 MiB beyond what it has."""
    if device == "cuda":
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + 2**26
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**26, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.large
@pytest.mark.parametrize("momentum", [0, 0.9], ids=["for-a-copy", "for-state"])
def test_running_out_of_memory_in_a_later_group_changes_nothing(torch_device, momentum):
    old, new = make_params(torch_device.device, shapes=[(2,), (2,)])
    # The gradient's rows and columns run unlike its parameter's, so a step copies it. On the CPU,
    # these 1 GiB are never touched.
    large = torch.empty(2**14, 2**14, device=torch_device.device)
    groups = [{"params": [old, new]}, {"params": [large], "momentum": momentum}]
    optimizer = SGD(groups, lr=1, momentum=0.9)
    old.grad = torch.ones_like(old)
    optimizer.step()
    new.grad, large.grad = torch.ones_like(new), large.new_ones(2**14, 1).expand_as(large)
    before = copy.deepcopy((old, new, optimizer.state[old]))
    out_of_memory = pytest.raises((MemoryError, RuntimeError), match="allocate")
    with out_of_memory, little_memory(torch_device.device):
        optimizer.step()
    assert_identical((old, new, optimizer.state[old]), before)
    assert len(optimizer.state) == 1


def test_counters_that_were_left_on_the_cpu_are_moved(gpu):
    def run(moved):
        optimizer = AdamW(make_params("cuda"), lr=0.1)
        train(optimizer, 2)
        for own in optimizer.state.values():
            own |= {key: value.cpu() for key, value in own.items() if moved and value.ndim == 0}
        train(optimizer, 2, first=2)
        return snapshot(optimizer)

    assert_identical(run(moved=True), run(moved=False))


@every_optimizer
@pytest.mark.parametrize("precision", ["native", "master", "stochastic"])
def test_a_graph_replays_a_step_with_every_extra(gpu, name, precision):
    def run(captured):
        params = make_params("cuda", torch.bfloat16) + make_params("cuda")
        lr = torch.tensor(0.1, device="cuda")
        extras = {"max_grad_norm": 1.0, "ema_decay": 0.9, "precision": precision}
        optimizer = getattr(rabbet.optim, name)(params, **FULL[name] | {"lr": lr}, **extras)
        return three_steps(optimizer, lr, captured)

    assert_identical(run(captured=True), run(captured=False))


def test_capturing_the_first_step_is_refused(gpu):
    optimizer = AdamW(make_params("cuda"))
    set_grads(optimizer, 0)
    with pytest.raises(RuntimeError, match="one plain step"):  # noqa: PT012, SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.ones(1, device="cuda")
            optimizer.step()


def test_a_step_allocates_nothing_in_proportion(gpu):
    optimizer = AdamW(make_params("cuda", shapes=[(2**20,)] * 4), max_grad_norm=1, ema_decay=0.9)
    train(optimizer, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before <= 8192
