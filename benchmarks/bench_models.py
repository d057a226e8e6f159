"""Whole models with random weights: quantised and fused, beside bfloat16 run in the same way.

There are no rows for a CPU, or for a GPU with less than 50 GB.
"""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers.generation.streamers import BaseStreamer

import rabbet
from machine import Machine
from timing import Result, Timing, in_graph, wall

CONTEXT = 512
LLAMA = transformers.AutoConfig.for_model(
    "llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    eos_token_id=None,
)
MIXTURE = transformers.AutoConfig.for_model(
    "qwen3_moe",
    vocab_size=151936,
    hidden_size=2048,
    moe_intermediate_size=768,
    num_hidden_layers=8,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
)


def random_model(config: Any, device: str) -> Any:
    with torch.device(device):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval()


def random_ids(model: Any, batch: int, tokens: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, tokens), device=model.device)


def quantized(model: Any, scheme: str) -> Any:
    """A quantised and fused copy, whose first block has been checked against the float one's."""
    ours = rabbet.hf.quantize_model(copy.deepcopy(model), scheme=scheme, head=True)
    assert rabbet.hf.fuse_model(ours) == model.config.num_hidden_layers
    x = torch.randn(1, 16, model.config.hidden_size, dtype=model.dtype, device=model.device)
    positions = model.model.rotary_emb(x, torch.arange(16, device=model.device)[None])
    actual, expected = (
        (each.model.layers[0](x, position_embeddings=positions) - x).float()
        for each in (ours, model)
    )
    assert (actual - expected).norm() < 0.2 * expected.norm()
    return ours


def decoding_step(model: Any, batch: int, context: int) -> Callable[[], object]:
    """One more token for each sequence, with room in the cache for every time that it is run."""
    cache = transformers.StaticCache(model.config, max_cache_len=context + 64)
    model(random_ids(model, batch, context), past_key_values=cache, logits_to_keep=1)
    token = random_ids(model, batch, 1)
    return lambda: model(token, past_key_values=cache)


def captured_step(model: Any, batch: int = 1, context: int = CONTEXT) -> Timing:
    return in_graph(decoding_step(model, batch, context))


def prefill(model: Any) -> Timing:
    ids = random_ids(model, 1, 4096)
    return wall(lambda: model(ids, logits_to_keep=1), calls=1)


class Clock(BaseStreamer):
    """Notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generated_token(model: Any, **options: Any) -> Timing:
    ids = random_ids(model, 1, CONTEXT)
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": 32, "do_sample": False}
    # The first run compiles, or lets the attention's library plan for each new length.
    for _ in range(2):
        clock = Clock()
        model.generate(ids, streamer=clock, **options)
    return Timing.of((torch.tensor(clock.times[2:], dtype=torch.float64).diff() * 1e6).tolist())


def compare(work: str, measure: Callable[[Any], Timing], ours: Any, model: Any) -> Result:
    return Result(work, measure(ours), {"bfloat16": measure(model)})


def llama_results(device: str) -> Iterator[Result]:
    model = random_model(LLAMA, device)
    ours = quantized(model, "int8")
    works: dict[str, Callable[[Any], Timing]] = {
        "a captured decoding step": captured_step,
        "a captured step after 8,000 tokens": lambda each: captured_step(each, context=8000),
        "a captured step of 32 sequences": lambda each: captured_step(each, batch=32),
        "a token of plain `generate`": generated_token,
        "prefill of 4,096 tokens": prefill,
    }
    for work, measure in works.items():
        yield compare(f"Llama-3-8B, int8: {work}", measure, ours, model)
    for scheme in ("float8", "float8_block"):
        ours = quantized(model, scheme)
        yield compare(f"Llama-3-8B, {scheme}: a captured decoding step", captured_step, ours, model)
        yield compare(f"Llama-3-8B, {scheme}: prefill of 4,096 tokens", prefill, ours, model)


def mixture_results(device: str) -> Iterator[Result]:
    model = random_model(MIXTURE, device)
    for scheme in ("int8", "float8_block"):
        ours = quantized(model, scheme)
        share = ours.get_memory_footprint() / model.get_memory_footprint()
        work = f"8 layers of Qwen3-30B-A3B, {scheme}, in {share:.2f} of the memory: "
        work += "a captured step of 32 sequences"
        yield compare(work, lambda each: captured_step(each, 32), ours, model)


def has_room(machine: Machine) -> bool:
    """For the float model, a quantised copy, and the float copy that the next one is made from."""
    return machine.on_gpu and torch.cuda.get_device_properties(0).total_memory > 50e9


@torch.no_grad()
def results(machine: Machine) -> Iterator[Result]:
    if has_room(machine):
        yield from llama_results(machine.device)
        yield from mixture_results(machine.device)
