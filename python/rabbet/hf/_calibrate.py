"""Runs calibration batches through a model to find how large its activations get."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from rabbet.nn import _swap

_OP = "rabbet.hf.quantize_model"


def output_peaks(
    model: Any, modules: Mapping[str, torch.nn.Module], calibration: Iterable[Any]
) -> dict[str, Tensor]:
    """The largest magnitude in each output channel of each module. Leaves the model as it was."""
    peaks: dict[str, Tensor] = {}

    def record(name: str, _module: torch.nn.Module, _inputs: Any, output: Tensor) -> None:
        peak = output.abs().flatten(0, -2).amax(0).float()
        peaks[name] = torch.maximum(peaks.get(name, peak), peak)

    modes = {module: module.training for module in model.modules()}
    hooks = [
        module.register_forward_hook(functools.partial(record, name))
        for name, module in modules.items()
    ]
    try:
        model.eval()
        for input_ids in _checked_batches(model, calibration):
            # The base model stops short of the logits, which can be the largest tensor of all.
            model.base_model(input_ids=input_ids, use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training

    if not peaks:
        raise ValueError(f"{_OP}: calibration has no tokens; expected at least one, or None.")
    for name, peak in peaks.items():
        if not peak.isfinite().all():
            raise ValueError(
                f"{_OP}: calibration gives NaN or infinity at {name}; expected finite "
                "activations. A float16 model may need bfloat16 or float32."
            )
    return peaks


@contextlib.contextmanager
def watching_hooks(modules: Iterable[torch.nn.Module]) -> Iterator[set[torch.nn.Module]]:
    """Collects the modules that have their own `forward`, or hooks that change their results."""
    altered = set()
    plain = {}

    def before(module: Any, inputs: tuple[Tensor, ...]) -> None:
        plain[module] = type(module).forward(module, inputs[0].to(module.weight.device))

    def after(module: torch.nn.Module, _inputs: Any, output: Tensor) -> None:
        if not torch.equal(output, plain.pop(module).to(output.device)):
            altered.add(module)

    with contextlib.ExitStack() as hooks:
        for module in modules:
            if _swap.has_own_forward(module):
                altered.add(module)
            elif _swap.has_forward_hooks(module):
                hooks.enter_context(module.register_forward_pre_hook(before, prepend=True))
                hooks.enter_context(module.register_forward_hook(after))
        yield altered


def _checked_batches(model: Any, calibration: Iterable[Any]) -> Iterator[Tensor]:
    # On a GPU, an index past the end of an embedding would take the whole CUDA context with it.
    embedding = model.get_input_embeddings().weight
    positions = getattr(model.config, "n_positions", None)
    for index, batch in enumerate(tqdm(calibration, desc="Calibrating", unit="batch")):
        what = f"{_OP}: batch {index} of calibration"
        try:
            ids = batch if isinstance(batch, Tensor) else torch.tensor(batch, device="cpu")
        except (TypeError, ValueError, RuntimeError, KeyError) as error:
            raise TypeError(
                f"{what} is a {type(batch).__name__} that makes no tensor; expected input_ids, "
                "as in tokenizer(text, return_tensors='pt').input_ids."
            ) from error
        if ids.ndim not in (1, 2):
            raise ValueError(
                f"{what} has shape {tuple(ids.shape)}; expected (batch, tokens) or (tokens,)."
            )
        if ids.numel() == 0:
            continue
        if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise TypeError(f"{what} has dtype {ids.dtype}; expected integer token ids.")
        ids = torch.atleast_2d(ids.long())
        if ids.min() < 0 or ids.max() >= len(embedding):
            raise ValueError(
                f"{what} has ids from {int(ids.min())} to {int(ids.max())}; expected 0 to "
                f"{len(embedding) - 1}."
            )
        if positions is not None and ids.shape[1] > positions:
            raise ValueError(
                f"{what} has {ids.shape[1]} tokens a row; expected at most {positions}."
            )
        yield ids.to(embedding.device)
