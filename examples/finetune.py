"""Fine-tune a language model twice, with torch's AdamW and with rabbet's, and plot both runs.

    python examples/finetune.py [TEXT_FILE] [--plot finetune.png]

Both runs go through the transformers Trainer, from the same weights and on the same batches, and
on the GPU if there is one. Without a file, the text is Python's own language reference.
"""

import argparse
import copy
import pathlib
import statistics
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import matplotlib.pyplot as plt
import torch
import transformers

import rabbet

MAX_GRAD_NORM = 1.0


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; expected 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", nargs="?", type=pathlib.Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
    parser.add_argument("--steps", type=positive, default=40)
    parser.add_argument("--batch-size", type=positive, default=4)
    parser.add_argument("--tokens", type=positive, default=64, help="in each row of a batch")
    parser.add_argument("--plot", type=pathlib.Path, default="finetune.png", help="to write")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens is 1; expected 2 or more, so that there is one to predict")
    if not arguments.plot.parent.is_dir():
        parser.error(f"--plot is in {arguments.plot.parent}, which is not a folder")
    return arguments


def read_text(file: pathlib.Path | None) -> str:
    if file is None:
        return "\n".join(topics[name] for name in sorted(topics))
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {file} as UTF-8 text: {error}") from error


def now() -> float:
    """In milliseconds, once the GPU has caught up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() * 1000


class TimedTrainer(transformers.Trainer):
    """Records the loss, and the time from the end of the backward pass to the end of the step."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.losses: list[float] = []
        self.step_times: list[float] = []
        self.started = 0.0
        self.optimizer.register_step_post_hook(  # type: ignore[union-attr]
            lambda *_: self.step_times.append(now() - self.started)
        )

    def training_step(self, *arguments: Any, **options: Any) -> torch.Tensor:
        loss = super().training_step(*arguments, **options)
        self.losses.append(loss.item())
        self.started = now()
        return loss

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        # When it does not clip, the Trainer still makes both of clipping's passes, for its log.
        return grad_norm


def train(
    model: Any, rows: list[dict[str, torch.Tensor]], arguments: argparse.Namespace, library: str
) -> TimedTrainer:
    optimizer: torch.optim.Optimizer
    if library == "rabbet":
        optimizer = rabbet.optim.AdamW(model.parameters(), lr=5e-5, max_grad_norm=MAX_GRAD_NORM)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch_size,
            max_grad_norm=0 if library == "rabbet" else MAX_GRAD_NORM,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
        )
        trainer = TimedTrainer(
            model=model, args=options, train_dataset=rows, optimizers=(optimizer, None)
        )
        trainer.train()
    return trainer


def plot(runs: dict[str, tuple[list[float], list[float]]], file: pathlib.Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for (library, (losses, times)), style in zip(runs.items(), ("-", "--"), strict=True):
        steps = range(1, len(losses) + 1)
        left.plot(steps, losses, style, label=library)
        # The first step also makes the state.
        right.plot(steps[1:], times[1:], style, label=library)
    left.set(xlabel="step", ylabel="loss")
    right.set(xlabel="step", ylabel="clipping and AdamW, ms", ylim=(0, None))
    left.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    arguments = parse_arguments()
    text = read_text(arguments.text)
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {arguments.model}: {error}") from error
    most = getattr(model.config, "max_position_embeddings", arguments.tokens)
    if arguments.tokens > most:
        raise SystemExit(f"--tokens is {arguments.tokens}, but the model takes at most {most}.")
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < arguments.tokens:
        raise SystemExit(f"The text has {len(ids)} tokens, but one row needs {arguments.tokens}.")
    windows = ids.unfold(0, arguments.tokens, arguments.tokens)
    rows = [{"input_ids": window, "labels": window} for window in windows]

    runs = {}
    for library in ("torch", "rabbet"):
        trainer = train(copy.deepcopy(model), rows, arguments, library)
        runs[library] = trainer.losses, trainer.step_times
    for library, (losses, times) in runs.items():
        print(
            f"{library}: loss {losses[0]:.4f} to {losses[-1]:.4f}, "
            f"{statistics.median(times[1:] or times):.2f} ms to clip and step"
        )
    plot(runs, arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
