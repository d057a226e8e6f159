"""Small random language models, which need no network."""

import torch
import transformers

from rabbet.nn import Int8Linear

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


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits


def int8_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, Int8Linear)]


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
