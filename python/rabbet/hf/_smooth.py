"""SmoothQuant: divide a norm's output channels by factors, and multiply its readers' by the same.

The product stays what it was, while outliers move from the activations into the weights.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from rabbet.hf._layers import FloatLinear, is_plain_linear, tied_modules, weight_by_output


@dataclasses.dataclass(frozen=True)
class _Block:
    """A kind of block: its parts' class names, and the layers that read each of its norms."""

    part_classes: dict[str, str]
    readers_by_norm: dict[str, tuple[str, ...]]
    gain_offset: int = 0
    """What its norms add to their weight before they multiply by it."""


def _like_llama(
    package: str, prefix: str, readers_by_norm: dict[str, tuple[str, ...]], gain_offset: int = 0
) -> dict[str, _Block]:
    parts = {"self_attn": f"{prefix}Attention", "mlp": f"{prefix}MLP"}
    parts |= dict.fromkeys(readers_by_norm, f"{prefix}RMSNorm")
    name = f"transformers.models.{package}.modeling_{package}.{prefix}DecoderLayer"
    return {name: _Block(parts, readers_by_norm, gain_offset)}


_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
_LLAMA: dict[str, tuple[str, ...]] = {"input_layernorm": _QKV, "post_attention_layernorm": _GATE_UP}
_GEMMA: dict[str, tuple[str, ...]] = {
    "input_layernorm": _QKV,
    "pre_feedforward_layernorm": _GATE_UP,
}
_PHI: dict[str, tuple[str, ...]] = {
    "input_layernorm": ("self_attn.qkv_proj",),
    "post_attention_layernorm": ("mlp.gate_up_proj",),
}

# Blocks are recognised by class, since the same attribute names also occur where smoothing would
# change the result: Cohere's norm, for one, feeds the MLP as well as the attention.
_BLOCKS = {
    **_like_llama("llama", "Llama", _LLAMA),
    **_like_llama("mistral", "Mistral", _LLAMA),
    **_like_llama("qwen2", "Qwen2", _LLAMA),
    **_like_llama("qwen3", "Qwen3", _LLAMA),
    **_like_llama("phi3", "Phi3", _PHI),
    **_like_llama("gemma2", "Gemma2", _GEMMA, gain_offset=1),
    **_like_llama("gemma3", "Gemma3", _GEMMA, gain_offset=1),
    "transformers.models.gpt2.modeling_gpt2.GPT2Block": _Block(
        {"ln_1": "LayerNorm", "attn": "GPT2Attention", "ln_2": "LayerNorm", "mlp": "GPT2MLP"},
        {"ln_1": ("attn.c_attn",), "ln_2": ("mlp.c_fc",)},
    ),
}

# A peak below this says too little about a channel to scale it by.
_SMALLEST_PEAK = 1e-5


@dataclasses.dataclass(frozen=True)
class Fold:
    """A norm, and every layer that reads its output."""

    norm: torch.nn.Module
    readers: tuple[FloatLinear, ...]
    gain_offset: int

    def factors(self, activation_peaks: Tensor, alpha: float) -> Tensor:
        """float32, one for each channel; 1 where smoothing would be meaningless or lossy."""
        weight_peaks = torch.stack(
            [weight_by_output(reader).abs().amax(0).float() for reader in self.readers]
        ).amax(0)
        factors: Tensor = activation_peaks**alpha / weight_peaks ** (1 - alpha)
        usable = torch.minimum(activation_peaks, weight_peaks) >= _SMALLEST_PEAK

        gain: Any = self.norm.weight
        limits = torch.finfo(gain.dtype)
        if self.gain_offset:
            # A small gain is stored as a weight near -1, in coarse steps. The readers must make up
            # for the gain as it is stored, and not as it was meant.
            stored = self._divided_weight(factors).float() + self.gain_offset
            gain = gain.float() + self.gain_offset
            factors = gain / stored
            usable &= factors.isfinite() & (factors > 0)
        usable &= (gain == 0) | (gain.abs() / factors >= limits.tiny)
        usable &= weight_peaks * factors <= limits.max
        for values in (activation_peaks, *self.norm.parameters()):
            usable &= values.abs() / factors <= limits.max
        return factors.where(usable, 1.0)

    def divide_norm(self, factors: Tensor) -> None:
        for name, parameter in self.norm.named_parameters():
            if name == "weight" and self.gain_offset:
                parameter.copy_(self._divided_weight(factors).where(factors != 1, parameter))
            else:
                parameter.div_(factors)

    def _divided_weight(self, factors: Tensor) -> Tensor:
        weight: Any = self.norm.weight
        divided: Tensor = (weight.double() + self.gain_offset) / factors - self.gain_offset
        return divided.to(weight.dtype)


def find_folds(model: torch.nn.Module) -> dict[str, Fold]:
    """The places where smoothing is known to keep the model's function, by the norm's name."""
    tied = tied_modules(model)
    folds = {}
    for name, module in model.named_modules():
        block = _BLOCKS.get(f"{type(module).__module__}.{type(module).__name__}")
        if block is None or any(
            type(getattr(module, part, None)).__name__ != expected
            for part, expected in block.part_classes.items()
        ):
            continue
        for norm_name, reader_names in block.readers_by_norm.items():
            norm = module.get_submodule(norm_name)
            parts = [module.get_submodule(reader) for reader in reader_names]
            readers = tuple(filter(is_plain_linear, parts))
            # Smoothing writes to the weights, so they must not be computed, as pruned ones are.
            writable = all(
                isinstance(getattr(part, "weight", None), torch.nn.Parameter)
                for part in (norm, *readers)
            )
            if writable and len(readers) == len(parts) and tied.isdisjoint([norm, *readers]):
                folds[f"{name}.{norm_name}"] = Fold(norm, readers, block.gain_offset)
    return folds
