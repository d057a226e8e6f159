"""Small random language models, which need no network."""

import torch
import transformers

from rabbet.nn import Int8Linear
from rabbet.nn._schemes import Quantized

SCHEMES = ["int8", "float8", "float8_block"]
# Rounding to int8 costs about 0.5% in each operand, and to float8's three bits about 2.6%.
ERRORS = {"int8": 0.03, "float8": 0.1, "float8_block": 0.1}
VOCABULARY = 96
IDS = torch.randint(VOCABULARY, (3, 12), generator=torch.Generator().manual_seed(1))


def make(family, device="cpu", dtype=torch.float32, **overrides):
    torch.manual_seed(0)
    options = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    if family == "gpt2":
        options |= {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32}
    else:
        options |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        options |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    if family not in ("gpt2", "falcon"):
        options["head_dim"] = 16
    config = transformers.AutoConfig.for_model(family, **options | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        # New gains are 1 and new biases 0, which would hide a mistake in either.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(device).eval()


def mixture(family, device="cpu", dtype=torch.float32, **overrides):
    """With experts whose share of the result is large enough to show a mistake in them."""
    options = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    if family == "deepseek_v3":
        options |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 2}
        options |= {"first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 16}
        options |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    model = make(family, device, dtype, **options | overrides)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.data *= 3 * (32 / model.config.hidden_size) ** 0.5
    return model


SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "q_lora_rank": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 16,
    "pad_token_id": None,
    "initializer_range": 0.1,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 0.01,
    "rms_norm_eps": 0.003,
}


def deepseek(**options):
    torch.manual_seed(0)
    own = {"head_dim": 16, "o_groups": 2, "o_lora_rank": 8, "mlp_layer_types": ["hash_moe", "moe"]}
    return transformers.DeepseekV4ForCausalLM(
        transformers.DeepseekV4Config(**SMALL, **own, **options)
    )


def glm():
    torch.manual_seed(0)
    config = transformers.Glm5NextTextConfig(
        **SMALL,
        layer_types=["linear_attention", "deepseek_sparse_attention"],
        num_key_value_heads=2,
        intermediate_size=16,
        kv_lora_rank=16,
        v_head_dim=16,
        qk_nope_head_dim=16,
        linear_head_dim=16,
        linear_num_heads=2,
        index_kpool=4,
    )
    return transformers.Glm5NextTextModel(config)


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits


def int8_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, Int8Linear)]


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, Quantized)]


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
