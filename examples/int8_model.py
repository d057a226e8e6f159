"""Quantise a Hugging Face language model to 8 bits, and compare it with the float one.

    python examples/int8_model.py [MODEL] [--scheme SCHEME] [--head] [--save FOLDER]

If MODEL is an int8 or float8 checkpoint already, it is loaded and run as it is. Runs on the GPU if
there is one, where generation uses a static cache and so first compiles for a while. The text is
Python's own language reference, which comes with the interpreter: its start calibrates SmoothQuant,
and what follows measures perplexity.
"""

import argparse
import math
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import rabbet

WINDOW_TOKENS = 512


def token_count(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text} is too few; expected 2 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the hub, or a folder (default: %(default)s)",
    )
    parser.add_argument("--scheme", choices=["int8", "float8", "float8_block"], default="int8")
    parser.add_argument("--head", action="store_true", help="quantise the output layer too")
    parser.add_argument("--prompt", default="The quickest way to learn a new language is")
    parser.add_argument("--new-tokens", type=token_count, default=40, help="to generate")
    parser.add_argument("--calibration-tokens", type=token_count, default=4096)
    parser.add_argument("--perplexity-tokens", type=token_count, default=4096)
    parser.add_argument("--save", metavar="FOLDER", help="write the 8-bit model here")
    arguments = parser.parse_args()
    if not arguments.prompt:
        parser.error("--prompt is empty; expected some text to continue")
    return arguments


def perplexity(model: Any, windows: tuple[torch.Tensor, ...]) -> float:
    """Over every token but the first of each window."""
    total, count = 0.0, 0
    for window in windows:
        logits = model(window[None], use_cache=False).logits[0, :-1].float()
        total += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
        count += len(logits)
    return math.exp(total / count)


def generate(model: Any, tokenizer: Any, prompt: str, new_tokens: int) -> tuple[str, float]:
    """The greedy continuation, and its tokens a second."""
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    options = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id, **inputs}
    options |= {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    if model.device.type == "cuda":
        # transformers then compiles the step and replays it as a graph, so the host keeps up.
        options["cache_implementation"] = "static"
        torch.compiler.reset()
    model.generate(**options)
    start = time.perf_counter()
    # Reading the tokens back waits for the GPU.
    ids = model.generate(**options).tolist()
    seconds = time.perf_counter() - start
    return tokenizer.decode(ids[0], skip_special_tokens=True), new_tokens / seconds


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
        config = transformers.AutoConfig.from_pretrained(arguments.model)
        is_8_bit = hasattr(config, "quantization_config") or hasattr(config, "compression_config")
        load: Any = (
            rabbet.hf.load_w8a8 if is_8_bit else transformers.AutoModelForCausalLM.from_pretrained
        )
        # Most CPUs have no fast 16-bit product, which would flatter the 8-bit model.
        model = load(arguments.model, dtype="auto" if device == "cuda" else torch.float32)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {arguments.model}: {error}") from error
    model.to(device)

    text = "\n".join(topics[name] for name in sorted(topics))
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].to(device)
    sizes = [arguments.calibration_tokens, arguments.perplexity_tokens]
    if sum(sizes) > len(ids):
        raise SystemExit(f"{sum(sizes)} tokens are asked for, but the text has {len(ids)}.")
    window = min(WINDOW_TOKENS, getattr(model.config, "max_position_embeddings", WINDOW_TOKENS))
    calibration, held_out = (part.split(window) for part in ids[: sum(sizes)].split(sizes))

    def report(label: str) -> None:
        sample, speed = generate(model, tokenizer, arguments.prompt, arguments.new_tokens)
        print(
            f"{label}: perplexity {perplexity(model, held_out):.2f}, "
            f"{model.get_memory_footprint() / 1e6:.0f} MB, {speed:.1f} tokens/s\n  {sample!r}",
            flush=True,
        )

    print(f"{arguments.model} on {device}")
    if not is_8_bit:
        report(str(model.dtype).removeprefix("torch."))
        rabbet.hf.quantize_model(model, calibration, scheme=arguments.scheme, head=arguments.head)
    rabbet.hf.fuse_model(model)
    report("checkpoint" if is_8_bit else arguments.scheme)
    if arguments.save:
        rabbet.hf.save_w8a8(model, arguments.save)
        tokenizer.save_pretrained(arguments.save)


if __name__ == "__main__":
    main()
