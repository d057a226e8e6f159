"""State dicts, copies and pickles."""

import collections
import copy
import fractions
import pickle

import numpy as np
import pytest
import torch

import rabbet
from optim_runs import (
    FULL,
    assert_identical,
    make_params,
    params_of,
    snapshot,
    through_a_file,
    train,
)
from rabbet.optim import SGD, Adagrad, Adam, AdamW

every_optimizer = pytest.mark.parametrize("name", FULL)
every_precision = pytest.mark.parametrize("precision", ["native", "master", "stochastic"])


def clones(params):
    return [param.detach().clone() for param in params]


@every_optimizer
@pytest.mark.parametrize(
    ("saver", "loader"),
    [(rabbet.optim, torch.optim), (torch.optim, rabbet.optim)],
    ids=["to", "from"],
)
def test_state_dicts_cross_torch_mid_run(torch_device, name, saver, loader):
    original = getattr(saver, name)(make_params(torch_device.device), **FULL[name])
    resumed = getattr(loader, name)(clones(train(original, 3)))
    resumed.load_state_dict(through_a_file(original.state_dict()))
    torch.testing.assert_close(train(resumed, 3, first=3), train(original, 3, first=3))


@every_optimizer
@every_precision
@pytest.mark.parametrize("how", ["file", "directly", "deepcopy", "pickle"])
def test_a_resumed_run_equals_the_unbroken_one(torch_device, name, precision, how):
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    params = [param for dtype in dtypes for param in make_params(torch_device.device, dtype)]
    extras = {"max_grad_norm": 9.0, "ema_decay": 0.9, "precision": precision, "seed": 5}
    original = getattr(rabbet.optim, name)(params, **FULL[name], **extras)
    train(original, 3)
    if how == "deepcopy":
        resumed = copy.deepcopy(original)
    elif how == "pickle":
        resumed = pickle.loads(pickle.dumps(original))
    else:
        resumed = getattr(rabbet.optim, name)(clones(params), **extras)
        saved = original.state_dict()
        resumed.load_state_dict(through_a_file(saved) if how == "file" else saved)
    for optimizer in (original, resumed):
        train(optimizer, 3, first=3)
    assert_identical(snapshot(resumed), snapshot(original))


@pytest.mark.parametrize("extras", [{}, {"ema_decay": 0.5}], ids=str)
def test_torchs_adagrad_goes_on_from_before_the_first_step(torch_device, extras):
    first, *rest = make_params(torch_device.device)
    original = Adagrad([first], **FULL["Adagrad"], **extras)
    original.add_param_group({"params": rest})
    resumed = torch.optim.Adagrad([{"params": clones([first])}, {"params": clones(rest)}])
    resumed.load_state_dict(through_a_file(original.state_dict()))
    torch.testing.assert_close(train(resumed, 3), train(original, 3))


def test_adagrad_shares_its_sums_and_warns_of_an_initial_value_for_a_group():
    first, second = make_params("cpu", shapes=[(2,), (3,)])
    optimizer = Adagrad([first], initial_accumulator_value=2, ema_decay=0.5)
    with pytest.warns(UserWarning, match="all sums start at the optimizer's 2"):
        optimizer.add_param_group({"params": [second], "initial_accumulator_value": 1})
    optimizer.share_memory()
    assert optimizer.state[second]["sum"].is_shared()
    assert optimizer.state[second]["sum"].tolist() == [2] * 3


def test_a_later_format_is_refused():
    optimizer = Adagrad(make_params("cpu"))
    saved = through_a_file(optimizer.state_dict())
    assert set(saved) == {"state", "param_groups"}
    saved._metadata["rabbet_format"] += 1
    with pytest.raises(ValueError, match="format 2, from a later rabbet"):
        optimizer.load_state_dict(saved)
    pickled = optimizer.__getstate__()
    pickled["rabbet_format"] += 1
    with pytest.raises(ValueError, match="format 2, from a later rabbet"):
        optimizer.__setstate__(pickled)


class ConfigFloat(float):
    """As ruamel.yaml and tomlkit give."""


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"lr": np.float32(0.125), "betas": np.array([0.5, 0.75]), "amsgrad": np.True_}),
        ("AdamW", {"lr": np.array(0.125), "betas": (np.float64(0.5), ConfigFloat(0.75))}),
        ("Adam", {"lr": ConfigFloat(0.125), "betas": collections.UserList([0.5, 0.75])}),
        ("SGD", {"lr": fractions.Fraction(1, 8), "momentum": np.float16(0.5)}),
    ],
    ids=str,
)
@pytest.mark.parametrize("in_group", [False, True])
def test_options_of_other_types_load_with_weights_only(name, options, in_group):
    kind, params = getattr(rabbet.optim, name), make_params("cpu")
    extras = {"max_grad_norm": np.float32(2), "seed": np.int64(1), "precision": np.str_("master")}
    given = ([{"params": params, **options}], {}) if in_group else (params, options)
    original = kind(given[0], **given[1], **extras)
    scheduler = torch.optim.lr_scheduler.LambdaLR(original, lambda step: np.float64(0.5) ** step)
    train(original, 1)
    scheduler.step()
    resumed = kind(clones(params), **extras)
    resumed.load_state_dict(through_a_file(original.state_dict()))
    assert resumed.param_groups[0]["lr"] == 0.0625
    assert_identical(train(resumed, 2, first=1), train(original, 2, first=1))


def test_a_scheduler_starts_from_a_plain_lr():
    optimizer = AdamW(make_params("cpu"), lr=np.float64(0.5))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    assert through_a_file(scheduler.state_dict())["base_lrs"] == [0.5]


@pytest.mark.parametrize("save", [SGD.state_dict, pickle.dumps, copy.deepcopy])
@pytest.mark.filterwarnings("error")
def test_saving_inside_ema_weights_warns(save):
    optimizer = SGD(make_params("cpu"), ema_decay=0.5)
    train(optimizer, 1)
    with optimizer.ema_weights(), pytest.warns(UserWarning, match="loses the trained weights"):
        save(optimizer)
    save(optimizer)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_extras_of_its_own(duplicate):
    original = AdamW(make_params("cpu"), max_grad_norm=1)
    duplicate(original).max_grad_norm = 2
    assert original.max_grad_norm == 1


def test_a_master_survives_a_save_after_every_step(torch_device):
    param = torch_device.put([1.0], "bfloat16")
    param.grad, saved = torch.ones_like(param), None
    for _ in range(100):
        optimizer = SGD([param], lr=1e-3, precision="master")
        if saved:
            optimizer.load_state_dict(saved)
        optimizer.step()
        saved = through_a_file(optimizer.state_dict())
    assert param.item() == 0.8984375


def test_the_extras_stay_as_constructed(torch_device):
    plain = torch.optim.AdamW(make_params(torch_device.device, torch.bfloat16, [(2,), (9,)]))
    params = clones(train(plain, 2))
    rich = AdamW(params, ema_decay=0.5, precision="master")
    rich.load_state_dict(plain.state_dict())
    # The model's weights may be loaded after the optimizer's.
    params[1].fill_(3)
    train(rich, 1, first=2)
    own = rich.state[params[1]]
    assert {value.dtype for value in own.values()} == {torch.float32}
    assert own["step"] == 3
    assert_identical(own["ema"], 1.5 + 0.5 * params[1].float())
    assert own["master"].tolist() == pytest.approx([3] * 9, abs=0.01)

    poor = AdamW(params)
    poor.load_state_dict(rich.state_dict())
    dtypes = {key: value.dtype for key, value in poor.state[params[1]].items()}
    assert dtypes == {
        "step": torch.float32,
        "exp_avg": torch.bfloat16,
        "exp_avg_sq": torch.bfloat16,
    }


@pytest.mark.parametrize("loader", [SGD, torch.optim.SGD])
def test_momentum_whose_first_step_was_skipped_is_saved_as_not_started(torch_device, loader):
    param = torch_device.put([1.0], "float32")
    param.grad = torch.full_like(param, torch.inf)
    original = SGD([param], lr=0.1, momentum=0.9, dampening=0.5, max_grad_norm=9)
    original.step()
    resumed = loader([param])
    resumed.load_state_dict(original.state_dict())
    param.grad.fill_(1)
    resumed.step()
    assert param.item() == pytest.approx(0.9)
    assert "momentum_buffer" in original.state[param]


def test_loading_hooks_see_plain_state_and_other_keys_are_kept():
    optimizer = AdamW(make_params("cpu"))
    params = train(optimizer, 2)
    optimizer.state[params[0]]["note"] = "kept"
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(saved["state"][0]))
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
    assert [own["note"] for own in (*seen, optimizer.state[params[0]])] == ["kept"] * 3


def test_adams_state_dict_leaves_adamw_decoupled():
    optimizer = AdamW(make_params("cpu"))
    optimizer.load_state_dict(Adam(make_params("cpu")).state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


def test_a_pickle_without_the_extras_and_a_state_dict_with_numbers_for_steps():
    original = AdamW(make_params("cpu"), lr=0.1)
    train(original, 2)
    pickled = copy.deepcopy(torch.optim.Optimizer.__getstate__(original))
    unpickled = AdamW.__new__(AdamW)
    unpickled.__setstate__(pickled)

    saved = copy.deepcopy(original.state_dict())
    for own in saved["state"].values():
        own["step"] = int(own["step"])
    for name in ("maximize", "differentiable", "decoupled_weight_decay"):
        del saved["param_groups"][0][name]
    loaded = AdamW(clones(params_of(original)))
    loaded.load_state_dict(saved)

    expected = train(original, 2, 2)
    assert_identical([train(unpickled, 2, 2), train(loaded, 2, 2)], [expected] * 2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda own, _: own.update(exp_avg=torch.ones(3)),
            r"exp_avg of parameter 1 has shape \(3,",
        ),
        (lambda own, _: own.update(ema=torch.ones(3)), r"ema of parameter 1 has shape \(3,\)"),
        (lambda own, _: own.update(exp_avg=own["exp_avg"] * 1j), "has dtype torch.complex64"),
        (lambda own, _: own.update(exp_avg=[1, 2]), "exp_avg of parameter 1 is of type list"),
        (lambda own, _: own.update(step=torch.ones(2)), "step of parameter 1 has shape"),
        (lambda own, _: own.update(step="3"), "step of parameter 1 is '3'"),
        (lambda own, _: own.pop("exp_avg_sq"), "exp_avg_sq of parameter 1 is missing"),
        (lambda _, group: group.pop("betas"), "parameter group 0 has no betas"),
        (lambda _, group: group.update(lr=-1), "lr is -1"),
        (lambda _, group: group.update(differentiable=True), "differentiable is True"),
        (lambda _, group: group["params"].pop(), "doesn't match the size"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused_whole(spoil, message):
    optimizer, other = (
        AdamW(make_params("cpu", shapes=[(2,)] * 2), lr=lr, ema_decay=0.5) for lr in (0.1, 0.5)
    )
    train(optimizer, 2)
    train(other, 3)
    before, saved = snapshot(optimizer), other.state_dict()
    spoil(saved["state"][1], saved["param_groups"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert_identical(snapshot(optimizer), before)
