"""A fused block's way of calling transformers' attention, for one token under a mask."""

import types

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations import sdpa_attention

from rabbet._torch import private
from rabbet.hf._attention import attend
from tiny_models import relative_error

HEADS, SHARING, KEYS, SIZE = 6, 3, 700, 64


def module(implementation="sdpa"):
    config = types.SimpleNamespace(_attn_implementation=implementation)
    return types.SimpleNamespace(config=config, num_key_value_groups=SHARING, is_causal=True)


def arguments(device, dtype, mask_heads=1):
    """Each sequence sees one stretch of the keys, as with left padding in a static cache."""
    torch.manual_seed(0)
    query = torch.randn(3, HEADS, 1, SIZE)
    key, value = torch.randn(2, 3, HEADS // SHARING, KEYS, SIZE)
    starts = torch.tensor([0, 5, 300]).view(3, 1, 1, 1) + torch.arange(mask_heads).view(-1, 1, 1)
    mask = (starts <= torch.arange(KEYS)) & (torch.arange(KEYS) < 320)
    return *(x.to(device, dtype) for x in (query, key, value)), mask.to(device)


def reference(query, key, value, mask):
    key, value = (x.double().repeat_interleave(SHARING, 1) for x in (key, value))
    scores = (0.2 * query.double() @ key.mT).masked_fill(~mask, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)


def attended(*tensors, attention=None):
    return attend(attention or module(), *tensors, dropout=0.0, scaling=0.2)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("with_cudnn", [False, True])
@pytest.mark.parametrize("is_additive", [False, True])
def test_the_cache_is_not_copied(torch_device, monkeypatch, dtype, with_cudnn, is_additive):
    monkeypatch.setattr(private, "attends_with_cudnn", lambda *_: with_cudnn)
    monkeypatch.delattr(sdpa_attention, "repeat_kv")
    *tensors, mask = arguments(torch_device.device, dtype)
    actual = attended(*tensors, mask.to(dtype).log() if is_additive else mask)
    assert (actual.shape, actual.dtype) == ((3, 1, HEADS, SIZE), dtype)
    assert relative_error(actual, reference(*tensors, mask)) < max(1e-5, torch.finfo(dtype).eps)


def test_each_head_may_have_its_own_mask(torch_device):
    tensors = arguments(torch_device.device, torch.float32, mask_heads=HEADS)
    assert relative_error(attended(*tensors), reference(*tensors)) < 1e-5


@pytest.mark.parametrize("name", ["sdpa", "the user's"])
def test_a_users_own_function_gets_the_usual_arguments(monkeypatch, name):
    def function(*given, **options):
        return (given, options), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, function)
    attention, tensors = module(name), arguments("cpu", torch.float32)
    given, options = attended(*tensors, attention=attention)
    assert list(map(id, given)) == list(map(id, (attention, *tensors)))
    assert options == {"dropout": 0.0, "scaling": 0.2}


@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "MATH"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_users_choice_of_kernel_holds_when_compiled_too(gpu, kernel):
    tensors, attention, graphs = arguments("cuda", torch.bfloat16), module(), []
    torch.compiler.reset()
    compiled = torch.compile(
        attended, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        for function in (attended, compiled):
            actual = function(*tensors, attention=attention)
            assert relative_error(actual, reference(*tensors)) < 0.01
    assert ("enable_gqa = True" in graphs[0]) == (kernel == "CUDNN_ATTENTION")


def test_pytorch_need_not_tell_its_choice(gpu, monkeypatch):
    monkeypatch.setattr(private, "_attention_kernel", private._no_answer)
    assert not private.attends_with_cudnn(torch.device("cuda"), torch.bfloat16, SIZE)
