"""Fused blocks: the same model in fewer launches."""

import copy
import io
import pickle

import accelerate
import peft
import pytest
import torch
import transformers

import rabbet
from rabbet import quant
from rabbet.hf import fuse_model, load_w8a8, quantize_model, save_w8a8, unfuse_model
from rabbet.nn import Int8Linear
from tiny_models import IDS, SCHEMES, assert_equal, logits, make, mixture, relative_error

pytestmark = pytest.mark.filterwarnings("error:rabbet")


def build(family, device="cpu", dtype=torch.float32, **options):
    """With weights large enough for attention to depend on positions."""
    options |= {"initializer_range": 0.1}
    if family == "qwen3_moe":
        return make(family, device, dtype, num_experts=2, num_experts_per_tok=2, **options)
    return make(
        family, device, dtype, **options | {"sliding_window": 5} if family == "mistral" else options
    )


def fused(family="llama", device="cpu", scheme="int8"):
    model = quantize_model(build(family, device), scheme=scheme)
    assert fuse_model(model) == 2
    return model


@pytest.fixture
def products(monkeypatch):
    """Gives how many products a call of a model takes: 4 for a fused block, and otherwise 7."""
    calls, scaled_mm = [], quant.scaled_mm
    monkeypatch.setattr(quant, "scaled_mm", lambda *a, **k: calls.append(1) or scaled_mm(*a, **k))

    def count(model):
        calls.clear()
        logits(model)
        return len(calls)

    return count


def held_bytes(model):
    tensors = list(model.state_dict().values())
    for block in model.model.layers:
        tensors += [joined.weight for joined in getattr(block, "_joined", {}).values()]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_fusing_adds_no_error_and_can_be_undone(torch_device, family, scheme):
    dtype = torch.float32 if scheme == "int8" else torch.bfloat16
    model = build(family, torch_device.device, dtype)
    exact, kind = logits(model), type(model.model.layers[0])
    quantize_model(model, scheme=scheme, head=True)
    unfused, state, size = logits(model), copy.deepcopy(model.state_dict()), held_bytes(model)

    assert (fuse_model(model), fuse_model(model)) == (2, 0)
    assert relative_error(logits(model), exact) < 1.3 * relative_error(unfused, exact)
    assert_equal(model.state_dict(), state)
    assert held_bytes(model) == size
    assert (unfuse_model(model), unfuse_model(model)) == (2, 0)
    assert type(model.model.layers[0]) is kind
    assert_equal(logits(model), unfused)


@pytest.mark.parametrize(("width", "count"), [(128, 8), (160, 10)])
def test_blocks_of_scales_join_only_where_they_end(torch_device, products, width, count):
    options = {"hidden_size": 192, "head_dim": 128, "intermediate_size": width}
    model = make("qwen2", torch_device.device, **options)
    unfused = logits(quantize_model(model, scheme="float8_block"))
    fuse_model(model)
    assert products(model) == count
    assert relative_error(logits(model), unfused) < 0.03


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("batch", [1, 3])
def test_generate_with_left_padding(torch_device, family, cache, batch):
    model = build(family, torch_device.device, num_attention_heads=6, num_key_value_heads=2)
    model, ids = quantize_model(model), IDS[:batch].to(torch_device.device)
    mask = (torch.arange(12) >= torch.tensor([[3], [0], [7]])[:batch]).to(ids)
    options = {"attention_mask": mask, "cache_implementation": cache, "disable_compile": True}
    options |= {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options)
    fuse_model(model)
    # Both continue with the same tokens, so that a near tie does not part their ways.
    options["prefix_allowed_tokens_fn"] = lambda row, done: [expected.sequences[row, len(done)]]
    actual = model.generate(ids, **options)
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 0.01


@pytest.fixture
def launches(monkeypatch):
    """Grows by one for each product that takes a single token with all that surrounds it."""
    calls, project_token = [], rabbet._C.project_token
    monkeypatch.setattr(rabbet._C, "project_token", lambda *a: calls.append(1) or project_token(*a))
    return calls


@torch.no_grad()
def decoded(model, call=None, **options):
    """The logits of one sequence's last tokens, which come one at a time after a prompt."""
    ids, cache = IDS[:1].to(model.device), transformers.StaticCache(model.config, max_cache_len=16)
    model(ids[:, :6], past_key_values=cache)
    steps = (
        (model if call is None else call)(token, past_key_values=cache, **options).logits.clone()
        for token in ids[:, 6:].split(1, 1)
    )
    return torch.cat(list(steps), 1)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_token_takes_one_launch_for_each_product(gpu, launches, family, scheme):
    dtype = torch.float16 if family == "qwen2" else torch.bfloat16
    options = {"attention_bias": True, "mlp_bias": True} if family == "llama" else {}
    model = build(family, "cuda", dtype, hidden_size=160, **options)
    exact = decoded(model)
    unfused = decoded(quantize_model(model, scheme=scheme))
    fuse_model(model)
    assert relative_error(decoded(model), exact) < 1.3 * relative_error(unfused, exact)
    assert len(launches) == 6 * 2 * (2 if family == "qwen3_moe" else 4)


@pytest.mark.parametrize("oddity", ["width", "norm", "bias", "scale", "autocast", "recorded"])
def test_one_token_of_an_unusual_block(gpu, launches, oddity):
    width = 40 if oddity == "width" else 48
    model = quantize_model(build("qwen2", "cuda", torch.float16, intermediate_size=width))
    for block in model.model.layers:
        if oddity == "norm":
            block.input_layernorm.weight.data = block.input_layernorm.weight.bfloat16()
        elif oddity == "bias":
            block.self_attn.k_proj.bias = None
        elif oddity == "scale":
            block.mlp.up_proj.weight_scale = block.mlp.up_proj.weight_scale.double()
    options = {"output_hidden_states": oddity == "recorded"}
    fuse_model(model)
    with torch.autocast("cuda", torch.bfloat16, enabled=oddity == "autocast"), torch.no_grad():
        actual = decoded(model, **options)
        expected = model(IDS[:1].cuda()).logits[:, 6:]
    assert relative_error(actual, expected) < 0.03
    assert bool(launches) == (oddity in ("autocast", "recorded"))


def test_compiled_decoding_follows_a_new_weight(gpu):
    model = quantize_model(build("qwen2", "cuda", torch.bfloat16))
    fuse_model(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    weight = model.model.layers[0].mlp.up_proj.weight
    for _ in range(2):
        assert relative_error(decoded(model, compiled), decoded(model)) < 0.03
        weight.data = -weight


def test_a_fused_model_stays_fused_when_it_is_moved_copied_and_saved(
    torch_device, tmp_path, products
):
    model = fused("qwen2")
    size, address = held_bytes(model), model.model.layers[0].mlp.up_proj.weight.data_ptr()
    assert model.cpu().model.layers[0].mlp.up_proj.weight.data_ptr() == address
    expected = logits(model.to(torch_device.device))
    torch.save(model, file := io.BytesIO())
    save_w8a8(model, tmp_path)
    loaded = load_w8a8(tmp_path).to(torch_device.device)
    fuse_model(loaded)
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (model, copy.deepcopy(model), pickled, pickle.loads(pickle.dumps(model)), loaded):
        assert (products(other), held_bytes(other)) == (8, size)
        assert_equal(logits(other), expected)
    assert products(model.half()) == 8
    assert relative_error(logits(model), expected) < 0.05


@pytest.mark.parametrize("way", ["copy", "assign", "data", "functional"])
def test_a_fused_block_follows_its_weights(products, way):
    model, name = fused(), "model.layers.0.self_attn.v_proj.weight"
    other, weight = copy.deepcopy(model), model.get_buffer(name)
    unfuse_model(other)
    other.get_buffer(name).neg_()
    if way == "functional":
        with torch.no_grad():
            actual = torch.func.functional_call(model, {name: -weight}, IDS).logits
    else:
        if way == "data":
            weight.data = -weight
        else:
            model.load_state_dict(other.state_dict(), assign=way == "assign")
        actual = logits(model)
    assert relative_error(actual, logits(other)) < 0.01
    assert (fuse_model(model), products(model)) == (0, 8)


@pytest.mark.parametrize("made_inside", [False, True])
@pytest.mark.parametrize("fused_inside", [False, True])
def test_inference_mode(products, made_inside, fused_inside):
    with torch.inference_mode(made_inside):
        model = quantize_model(build("qwen2"))
    with torch.inference_mode(fused_inside):
        fuse_model(model)
    assert products(model) == 8
    assert_equal(logits(model), logits(fused("qwen2")))
    if not made_inside:
        model.load_state_dict(model.state_dict())
    assert unfuse_model(model) == 2


def test_hidden_states_and_attentions_are_recorded(products):
    model = quantize_model(build("llama"))
    model.set_attn_implementation("eager")
    options = {"output_hidden_states": True, "output_attentions": True}
    with torch.no_grad():
        expected = copy.deepcopy(model)(IDS, **options)
        fuse_model(model)
        actual = model(IDS, **options)
    for name in ("hidden_states", "attentions"):
        assert relative_error(torch.stack(actual[name]), torch.stack(expected[name])) < 0.01
    assert products(model) == 8


@pytest.mark.parametrize(
    "name", ["input_layernorm", "self_attn", "self_attn.k_proj", "mlp", "mlp.act_fn"]
)
def test_a_block_with_a_hook_runs_unfused(products, name):
    model, seen = fused(), []
    with model.model.layers[0].get_submodule(name).register_forward_hook(lambda *_: seen.append(1)):
        assert (products(model), seen) == (11, [1])
        assert (unfuse_model(model), fuse_model(model)) == (2, 1)
    assert (fuse_model(model), products(model)) == (1, 8)


def test_other_blocks_are_left_alone():
    mixed = quantize_model(quantize_model(make("llama"), skip=["o_proj"]), scheme="float8")
    partly = quantize_model(make("llama"), skip=["k_proj"])
    static = quantize_model(make("llama"))
    for block in static.model.layers:
        block.mlp.down_proj.input_scale = torch.ones(1)
    relu = quantize_model(make("llama", hidden_act="relu"))
    for model in (make("llama"), quantize_model(make("gemma2")), mixed, partly, static, relu):
        with pytest.warns(UserWarning, match="fuse_model: .* has no block to fuse"):
            assert fuse_model(model) == 0
    with pytest.raises(TypeError, match="unfuse_model: model is a str"):
        unfuse_model("llama")


def test_a_dispatched_model_is_fused(products):
    model = quantize_model(build("llama"))
    expected = logits(model)
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert (fuse_model(model), products(model)) == (2, 8)
    unfuse_model(model)
    assert_equal(logits(model), expected)


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_adapters_and_gradients_reach_a_fused_block():
    def run(model):
        config = peft.LoraConfig(r=4, target_modules=".*_proj", init_lora_weights=False)
        config._register_custom_module({Int8Linear: peft.tuners.lora.Linear})
        embeds = model.get_input_embeddings()(IDS).detach().requires_grad_()
        model(inputs_embeds=embeds, labels=IDS).loss.backward()
        torch.manual_seed(0)
        return embeds.grad, logits(peft.get_peft_model(model, config))

    assert_equal(run(fused()), run(quantize_model(build("llama"))))


def test_a_fused_block_is_checkpointed():
    model, calls = fused(), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    model.train()(IDS, labels=IDS, use_cache=False).loss.backward()
    assert len(calls) == 2


@pytest.mark.parametrize(
    "options", [{"backend": "aot_eager"}, {"mode": "reduce-overhead"}], ids=str
)
@torch.no_grad()
def test_a_compiled_model_follows_its_changes(torch_device, options):
    model, ids = fused("qwen2", torch_device.device), IDS.to(torch_device.device)
    first, second = (block.self_attn for block in model.model.layers)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, **options)
    changes = [
        lambda: None,
        lambda: setattr(first.v_proj.weight, "data", -first.v_proj.weight),
        lambda: fuse_model(model),
        lambda: setattr(first.k_proj, "weight", second.k_proj.weight),
        lambda: setattr(second, "v_proj", copy.deepcopy(first.v_proj)),
        lambda: unfuse_model(model),
    ]
    for change in changes:
        change()
        # PyTorch records a graph, and skips checks, only after a few calls.
        actual = torch.stack([compiled(ids, use_cache=False).logits.clone() for _ in range(3)])
        assert relative_error(actual, logits(model).expand_as(actual)) < 0.01


@torch.no_grad()
def test_compiled_products_are_joined_while_their_weights_lie_together(monkeypatch):
    model, calls, scaled_mm = fused("qwen2"), [], rabbet._C.scaled_mm
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    expected = compiled(IDS).logits
    monkeypatch.setattr(rabbet._C, "scaled_mm", lambda *a: calls.append(1) or scaled_mm(*a))
    for name in ("weight_scale", "bias"):
        tensor = getattr(model.model.layers[0].self_attn.k_proj, name)
        tensor.data = tensor.clone()
    assert_equal(compiled(IDS).logits, expected)
    assert len(calls) == 8

    # Neighbours by chance, each with a storage of its own.
    layers = [model.model.layers[0].mlp.gate_proj, model.model.layers[0].mlp.up_proj]
    for layer in layers:
        layer.weight.data = torch.from_numpy(layer.weight.numpy())
    assert_equal(compiled(IDS).logits, expected)
    assert len(calls) == 8 + 9


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_block_has_only_public_operators(strict):
    model = fused()
    block, x = model.model.layers[0], torch.randn(2, 5, 32)
    options = {"position_embeddings": model.model.rotary_emb(x, torch.arange(5)[None])}
    program = torch.export.export(block, (x,), options, strict=strict)
    assert "rabbet._" not in program.graph_module.code
    assert relative_error(program.module()(x, **options), block(x, **options)) < 1e-3


@pytest.mark.parametrize(("family", "scheme"), [("qwen2", "int8"), ("qwen3_moe", "float8_block")])
@torch.no_grad()
def test_a_block_compiles_whole(torch_device, family, scheme):
    model = fused(family, torch_device.device, scheme)
    block, x = model.model.layers[0], torch.randn(2, 5, 32, device=torch_device.device)
    positions = model.model.rotary_emb(x, torch.arange(5, device=x.device)[None])
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    expected = block(x, position_embeddings=positions)
    assert relative_error(compiled(x, position_embeddings=positions), expected) < 1e-3
    assert "rms_norm_quantize" in graphs[0]

    block.self_attn.v_proj.weight_scale = block.self_attn.v_proj.weight_scale * 3
    expected = block(x, position_embeddings=positions)
    assert relative_error(compiled(x, position_embeddings=positions), expected) < 1e-3


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_a_decoding_step_is_captured(gpu, family):
    model = (mixture if family == "qwen3_moe" else make)(family, "cuda", torch.bfloat16)
    fuse_model(quantize_model(model, head=True))
    ids = IDS.cuda()
    caches = [transformers.StaticCache(model.config, max_cache_len=16) for _ in range(2)]
    token = ids[:, 8:9].clone()
    for cache in caches:
        model(ids[:, :8], past_key_values=cache)
        model(token, past_key_values=cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model(token, past_key_values=caches[0]).logits
    for step in (9, 10):
        token.copy_(ids[:, step, None])
        graph.replay()
        assert relative_error(out, model(token, past_key_values=caches[1]).logits) < 0.01
