"""The mHC modules, the patch for transformers' models, and the example that trains with them."""

import copy
import pathlib
import pickle
import re
import runpy
import sys

import pytest
import torch
import transformers

import mhc_reference as reference
import rabbet
from rabbet.hf import patch_mhc, unpatch_mhc
from rabbet.nn import HyperConnection, HyperHead
from tiny_models import deepseek, glm

EXAMPLE = pathlib.Path(__file__).parents[3] / "examples" / "mhc_train.py"


def test_modules_start_as_in_transformers():
    torch.manual_seed(0)
    for module, names, rows, scales in [
        (HyperConnection(512, 3), ["fn", "base", "scale"], 15, 3),
        (HyperHead(512, 3), ["hc_fn", "hc_base", "hc_scale"], 3, 1),
    ]:
        assert list(module.state_dict()) == names
        weight, bias, scale = module.parameters()
        assert weight.shape == (rows, 3 * 512)
        assert weight.std().item() == pytest.approx(0.02, rel=0.05)
        assert (bias.tolist(), scale.tolist()) == ([0] * rows, [1] * scales)
        assert type(pickle.loads(pickle.dumps(module))) is type(module)


@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16, torch.float64])
def test_modules_pass_on_their_options(torch_device, parameters):
    x = torch.randn(2, 3, 4, 8, device=torch_device.device)
    options = {"eps": 0.1, "norm_eps": 0.5}
    connection = HyperConnection(8, iters=2, **options).to(x.device, parameters)
    head = HyperHead(8, **options).to(x.device, parameters)
    u, post, mix = reference.pre(x, *[p.float() for p in connection.parameters()], 2, **options)
    torch.testing.assert_close(connection(x), (post, mix, u))
    expected = reference.head(x, *[p.float() for p in head.parameters()], **options)
    torch.testing.assert_close(head(x), expected)


@pytest.mark.parametrize("kind", [HyperConnection, HyperHead])
def test_modules_refuse_wrong_sizes(kind):
    with pytest.raises(ValueError, match=f"^rabbet.nn.{kind.__name__}: n is 9; expected 1 to 8"):
        kind(8, 9)
    with pytest.raises(ValueError, match="hidden_size is -1"):
        kind(-1)
    with pytest.raises(TypeError, match=r"hidden_size is 8.0; expected an int"):
        kind(8.0)
    with pytest.raises(ValueError, match=r"x has shape \(2, 7, 8\); expected \(..., 4, 8\)"):
        kind(8)(torch.ones(2, 7, 8))
    with pytest.raises(TypeError, match="x is of type list; expected a tensor"):
        kind(8)([1.0])


def output_and_gradients(model, autocast=False):
    model.zero_grad()
    ids = torch.arange(18, device=model.device).view(2, 9)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        output = model(ids, use_cache=False)[0]
    output.float().sin().mean().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), **gradients}


@pytest.mark.parametrize(("make", "count"), [(deepseek, 5), (glm, 4)])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_patched_model_has_the_same_outputs_and_gradients(
    torch_device, make, count, checkpointing
):
    model = make().to(torch_device.device).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    expected = output_and_gradients(model)
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert (patch_mhc(model), patch_mhc(model)) == (count, 0)
    assert sum(isinstance(m, HyperConnection | HyperHead) for m in model.modules()) == count
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = output_and_gradients(model)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
    calls = {event.key: event.count for event in profile.key_averages()}
    assert calls["rabbet::mhc_post_backward"] == calls["rabbet::mhc_pre_backward"] == 4


def test_a_patched_model_generates_the_same_and_runs_in_16_bits(torch_device):
    plain = deepseek().to(torch_device.device).eval()
    model = copy.deepcopy(plain)
    patch_mhc(model)
    ids = torch.arange(2, 7, device=model.device)[None]
    options = {"max_new_tokens": 4, "do_sample": False, "output_hidden_states": True}
    ours, theirs = (
        m.generate(ids, return_dict_in_generate=True, **options) for m in (model, plain)
    )
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states, rtol=1e-4, atol=1e-4)

    expected = output_and_gradients(plain)["output"]
    for run in output_and_gradients(model, autocast=True), output_and_gradients(model.bfloat16()):
        assert (run["output"] - expected).abs().median() < 0.02 * expected.std()
        assert run["model.layers.0.ffn_hc.fn"].abs().max() > 0


@torch.no_grad()
def test_a_patched_glm_carries_its_cache():
    plain = glm().eval()
    model = copy.deepcopy(plain)
    patch_mhc(model)

    def second_step(each):
        ids = torch.arange(2, 7)[None]
        cache = each(ids[:, :-1], use_cache=True).past_key_values
        return each(ids[:, -1:], past_key_values=cache, use_cache=True)[0]

    torch.testing.assert_close(second_step(model), second_step(plain), rtol=1e-4, atol=1e-4)


def test_unpatching_restores_the_model_and_others_are_never_touched():
    def describe(model):
        return [(type(module), sorted(vars(module))) for module in model.modules()]

    model, other = deepseek(), deepseek()
    before = describe(model)
    patch_mhc(model)
    assert describe(other) == before
    reloaded = pickle.loads(pickle.dumps(model))
    for patched in (model, reloaded):
        assert (unpatch_mhc(patched), unpatch_mhc(patched)) == (5, 0)
        assert describe(patched) == before


def test_only_the_head_of_hy_v4_is_replaced():
    from transformers.models.hy_v4 import modeling_hy_v4 as hy

    config = transformers.HYV4Config(hidden_size=16, hc_eps=0.01, rms_norm_eps=0.3)
    model = torch.nn.ModuleList([hy.HYV4HyperHead(config), hy.HYV4HyperConnection(config)])
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    x = torch.randn(2, 3, config.hc_mult, 16)
    expected = model[0](x)
    assert patch_mhc(model) == 1
    assert [type(module) for module in model] == [HyperHead, hy.HYV4HyperConnection]
    torch.testing.assert_close(model[0](x), expected)


def test_what_cannot_be_patched_is_left_alone():
    assert patch_mhc(torch.nn.Sequential(HyperConnection(8), torch.nn.Linear(2, 2))) == 0
    with pytest.raises(TypeError, match="model is of type str; expected a torch"):
        patch_mhc("deepseek")
    models = torch.nn.ModuleList([deepseek(), deepseek(hc_mult=9)])
    with pytest.raises(ValueError, match=r"1.model.layers.0.attn_hc has 9 streams"):
        patch_mhc(models)
    assert rabbet.hf.unpatch_mhc(models) == 0


def run_example(monkeypatch, *arguments):
    pytest.importorskip("matplotlib")
    sizes = "--steps 12 --width 32 --layers 1 --context 8 --batch 4 --lr 0.01"
    monkeypatch.setattr(sys, "argv", ["mhc_train.py", *sizes.split(), *map(str, arguments)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_example_learns_alike_in_eager_and_with_rabbet(monkeypatch, capsys, tmp_path):
    (tmp_path / "text").write_bytes("naïve text\r\n".encode("utf-16") * 9)
    run_example(monkeypatch, tmp_path / "text", "--plot", tmp_path / "plot.png")
    plain, eager, ours = map(float, re.findall(r"loss ([\d.]+),", capsys.readouterr().out))
    assert max(plain, ours) < 4.5
    assert ours == pytest.approx(eager, abs=0.02 if torch.cuda.is_available() else 0.002)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_sets_muon_beside_adamw(monkeypatch, capsys, tmp_path):
    (tmp_path / "text").write_bytes("naïve text\r\n".encode("utf-16") * 9)
    run_example(monkeypatch, tmp_path / "text", "--optimizer=muon", "--plot", tmp_path / "plot.png")
    losses = dict(re.findall(r"rabbet mHC, (\w+): loss ([\d.]+),", capsys.readouterr().out))
    assert losses["Muon"] != losses["AdamW"]
    assert max(map(float, losses.values())) < 4.5


def test_the_example_names_a_text_that_it_cannot_use(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match=r"Cannot read .*absent: No such file"):
        run_example(monkeypatch, tmp_path / "absent")
    (tmp_path / "empty").touch()
    with pytest.raises(SystemExit, match="The text has 0 bytes; expected more than 8"):
        run_example(monkeypatch, tmp_path / "empty")
