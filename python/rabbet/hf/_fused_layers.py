"""transformers' decoder layers, with a forward pass that takes few launches.

Each keeps its original's name, by which transformers and accelerate know it. Pickles name this
module. The host's time decides how fast a token is decoded, so the code that runs at each call
reads the modules' tables directly: `Module.__getattr__` takes twenty times as long.

Before each token, compiled code checks again whatever was read here while it was traced. PyTorch
2.11 skips that for an unchanged block, provided that all of it was reached through modules and
dicts. Reading a block's state through a list, a class method or another object would end that.
"""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe

from rabbet import quant
from rabbet.hf._attention import attend
from rabbet.hf._experts import ACTIVATIONS
from rabbet.hf._joined import Joined
from rabbet.hf._products import multiply, project_token, suits_one_launch
from rabbet.nn import Float8Linear, Int8Linear, _swap
from rabbet.nn._autograd import needs_autograd
from rabbet.nn._schemes import DTYPES, input_block

# Newer releases of transformers have renamed the argument, and hand the cache the other ones.
_IS_RENAMED = "cache" in inspect.signature(llama.LlamaAttention.forward).parameters
_CACHE = "cache" if _IS_RENAMED else "past_key_values"
# Once any outputs have been asked for, transformers leaves its hooks on every attention.
_RECORDER = "transformers.utils.output_capturing"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PRODUCTS = (
    ("qkv", "self_attn", ("q_proj", "k_proj", "v_proj")),
    ("o", "self_attn", ("o_proj",)),
    ("gate_up", "mlp", ("gate_proj", "up_proj")),
    ("down", "mlp", ("down_proj",)),
)

Projections = dict[str, list[Any]]


def _is_unobserved(module: torch.nn.Module, *, may_record: bool = False) -> bool:
    """Whether nothing would notice that the module is not called."""
    if module._forward_pre_hooks:
        return False
    for hook in module._forward_hooks.values():
        if not may_record or getattr(hook, "__module__", None) != _RECORDER:
            return False
    if "forward" not in module.__dict__:
        return True
    # accelerate's wrapper has nothing to do inside a block, unless it fetches offloaded weights.
    return not _swap.has_own_forward(module) and not any(p.is_meta for p in module.parameters())


def _is_plain_projection(layer: Any, first: Any) -> bool:
    return (
        type(layer) is type(first)
        and (
            type(layer) is Int8Linear
            or (type(layer) is Float8Linear and layer.scheme == first.scheme)
        )
        and layer._symmetric
        and layer._buffers.get("input_scale", True) is None
        and _is_unobserved(layer)
    )


class FusedBlock(torch.nn.Module):
    """Comes before the original class among the bases."""

    _joined: dict[str, Joined]
    # What the attention, a dense MLP and the norms must be.
    _attention_class: ClassVar[type]
    _mlp_class: ClassVar[type]
    _norm_class: ClassVar[type]

    @staticmethod
    def projections_of(block: Any, kind: Any) -> Projections | None:
        """The layers of each product, or `None` if the fused pass would miss something.

        `kind` is the fused class, or a block of it. The module's docstring says why.
        """
        parts = block._modules
        attention, mlp = parts["self_attn"], parts["mlp"]
        if type(attention) is not kind._attention_class:
            return None
        if not _is_unobserved(attention, may_record=True):
            return None
        inner = attention._modules
        norms = [parts["input_layernorm"], parts["post_attention_layernorm"]]
        if "q_norm" in inner:
            norms += [inner["q_norm"], inner["k_norm"]]
        for norm in norms:
            if type(norm) is not kind._norm_class or not _is_unobserved(norm):
                return None
        # Any other MLP, such as one with experts, is called as it is.
        is_dense = type(mlp) is kind._mlp_class
        if is_dense:
            gate = mlp._modules["act_fn"]
            if type(gate) not in ACTIVATIONS or not (_is_unobserved(mlp) and _is_unobserved(gate)):
                return None

        projections = {}
        for product, owner, names in _PRODUCTS if is_dense else _PRODUCTS[:2]:
            projections[product] = [parts[owner]._modules[name] for name in names]
            for layer in projections[product]:
                if not _is_plain_projection(layer, inner["q_proj"]):
                    return None
        return projections

    def join(self) -> None:
        """Join the weights of each product, unless they are joined already."""
        before, self._joined = getattr(self, "_joined", {}), {}
        for product, layers in (self.projections_of(self, self) or {}).items():
            if product in before and before[product].stands_for(layers):
                self._joined[product] = before[product]
            elif Joined.can_join(layers):
                self._joined[product] = Joined(layers)

    if not _IS_RENAMED:

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            # In these releases the original's `__call__` only checkpoints in training. Going
            # through it keeps `torch.compile` from skipping its checks of an unchanged block.
            if self.training:
                return super().__call__(*args, **kwargs)
            return torch.nn.Module.__call__(self, *args, **kwargs)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # The layers have the derivatives, and anything that a block is given may need them.
        if (
            args
            or (_IS_RENAMED and "past_key_values" in kwargs)
            or hidden_states.dtype not in _DTYPES
            or torch.is_grad_enabled()
            or needs_autograd()
            or (layers := self.projections_of(self, self)) is None
        ):
            unfused: Tensor = super().forward(hidden_states, *args, **kwargs)
            return unfused

        parts: dict[str, Any] = self._modules
        gains = parts["input_layernorm"].weight, parts["post_attention_layernorm"].weight
        if suits_one_launch(hidden_states, layers.values(), gains):
            return self._run_one_token(hidden_states, layers, kwargs)
        return self._run_tokens(hidden_states, layers, kwargs)

    def _run_tokens(self, x: Tensor, layers: Projections, kwargs: dict[str, Any]) -> Tensor:
        # Compiled code must get the layers' own tensors, or it would miss a change to them.
        joined = {} if torch.compiler.is_compiling() else self._joined

        def product(name: str, q: Tensor, scale: Tensor) -> Tensor:
            return multiply(layers[name], joined.get(name), q, scale, x.dtype)

        parts: dict[str, Any] = self._modules
        scheme = layers["o"][0].scheme
        dtype, block = DTYPES[scheme], input_block(scheme)
        gain, eps = _gain_and_eps(parts["input_layernorm"])
        q, scale, _ = quant.rms_norm_quantize(x, gain, eps, dtype=dtype, block=block)

        attention = parts["self_attn"]
        attended, weights = self._attend(attention, product("qkv", q, scale), layers, **kwargs)
        q, scale, _ = quant.quantize(attended, dtype=dtype, block=block)
        update = _recorded(attention, product("o", q, scale), weights)
        if "down" not in layers:
            return self._add_mlp(x + update)

        gain, eps = _gain_and_eps(parts["post_attention_layernorm"])
        q, scale, total = quant.rms_norm_quantize(
            update, gain, eps, residual=x, dtype=dtype, block=block
        )
        gate, up = product("gate_up", q, scale).chunk(2, -1)
        activation = _activation_of(parts["mlp"])
        q, scale = quant.gated_quantize(gate, up, activation=activation, dtype=dtype, block=block)
        return product("down", q, scale).add_(cast(Tensor, total))

    def _run_one_token(self, x: Tensor, layers: Projections, kwargs: dict[str, Any]) -> Tensor:
        parts: dict[str, Any] = self._modules
        attention = parts["self_attn"]
        qkv = project_token(layers["qkv"], x, *_gain_and_eps(parts["input_layernorm"]))
        attended, weights = self._attend(attention, qkv, layers, **kwargs)
        # Under autocast the attention may give another dtype.
        attended = attended.to(x.dtype)
        if attention._forward_hooks:
            x = x + _recorded(attention, project_token(layers["o"], attended), weights)
        else:
            x = project_token(layers["o"], attended, residual=x)
        if "down" not in layers:
            return self._add_mlp(x)

        gain, eps = _gain_and_eps(parts["post_attention_layernorm"])
        activation = _activation_of(parts["mlp"])
        gated = project_token(layers["gate_up"], x, gain, eps, activation=activation)
        return project_token(layers["down"], gated, residual=x)

    def _add_mlp(self, x: Tensor) -> Tensor:
        """For an MLP that is called as it is. A router reads the norm's result in floats."""
        parts: dict[str, Any] = self._modules
        return torch.add(x, parts["mlp"](_normalise(parts["post_attention_layernorm"], x)))

    def _attend(
        self,
        attention: Any,
        qkv: Tensor,
        layers: Projections,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """What the attention does between its projections, with queries and keys turned as one."""
        size = attention.head_dim
        q_proj, k_proj, _ = layers["qkv"]
        queries, keys = q_proj.out_features // size, k_proj.out_features // size
        batch, tokens, _ = qkv.shape
        heads = qkv.view(batch, tokens, queries + 2 * keys, size).transpose(1, 2)
        norms = attention._modules
        if "q_norm" in norms:
            query, key, value = heads.split_with_sizes((queries, keys, keys), 1)
            both = torch.cat(
                [
                    _normalise(norms["q_norm"], query.transpose(1, 2)),
                    _normalise(norms["k_norm"], key.transpose(1, 2)),
                ],
                2,
            ).transpose(1, 2)
        else:
            both, value = heads.split_with_sizes((queries + keys, keys), 1)
        query, key = _rotate(both, *position_embeddings).split_with_sizes((queries, keys), 1)

        if (cache := kwargs.pop(_CACHE, None)) is not None:
            others = {"kwargs": kwargs} if _IS_RENAMED else {}
            key, value = cache.update(key, value, attention.layer_idx, **others)
        out, weights = attend(
            attention,
            query,
            key,
            value,
            attention_mask,
            dropout=attention.attention_dropout if attention.training else 0.0,
            scaling=attention.scaling,
            **self._window(attention),
            **kwargs,
        )
        return out.reshape(batch, tokens, q_proj.out_features), weights

    @staticmethod
    def _window(attention: Any) -> dict[str, int | None]:
        return {"sliding_window": attention.sliding_window}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        self.join()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call, unused-ignore]
        self.join()


def _gain_and_eps(norm: Any) -> tuple[Tensor, float]:
    return norm.weight, norm.variance_epsilon


def _activation_of(mlp: Any) -> str:
    return ACTIVATIONS[type(mlp._modules["act_fn"])]


def _recorded(attention: Any, update: Tensor, weights: Tensor | None) -> Tensor:
    """Hands the attention's results to transformers' recorders, as calling it would."""
    for recorder in attention._forward_hooks.values():
        recorder(attention, (), (update, weights))
    return update


def _normalise(norm: Any, x: Tensor) -> Tensor:
    gain, eps = _gain_and_eps(norm)
    return torch.nn.functional.rms_norm(x, gain.shape, gain.to(x.dtype), eps)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding of [batch, heads, tokens, size], in three launches."""
    out = x * cos.unsqueeze(1)
    (low, high), (out_low, out_high) = x.chunk(2, -1), out.chunk(2, -1)
    sin_low, sin_high = sin.unsqueeze(1).chunk(2, -1)
    out_low.addcmul_(high, sin_low, value=-1)
    out_high.addcmul_(low, sin_high)
    return out


def _classes_of(module: Any, prefix: str) -> tuple[type, ...]:
    return tuple(getattr(module, prefix + name) for name in ("Attention", "MLP", "RMSNorm"))


class LlamaDecoderLayer(FusedBlock, llama.LlamaDecoderLayer):
    _attention_class, _mlp_class, _norm_class = _classes_of(llama, "Llama")

    @staticmethod
    def _window(attention: Any) -> dict[str, int | None]:
        return {}


class MistralDecoderLayer(FusedBlock, mistral.MistralDecoderLayer):
    _attention_class, _mlp_class, _norm_class = _classes_of(mistral, "Mistral")

    @staticmethod
    def _window(attention: Any) -> dict[str, int | None]:
        return {"sliding_window": getattr(attention.config, "sliding_window", None)}


class Qwen2DecoderLayer(FusedBlock, qwen2.Qwen2DecoderLayer):
    _attention_class, _mlp_class, _norm_class = _classes_of(qwen2, "Qwen2")


class Qwen3DecoderLayer(FusedBlock, qwen3.Qwen3DecoderLayer):
    _attention_class, _mlp_class, _norm_class = _classes_of(qwen3, "Qwen3")


class Qwen3MoeDecoderLayer(FusedBlock, qwen3_moe.Qwen3MoeDecoderLayer):
    _attention_class, _mlp_class, _norm_class = _classes_of(qwen3_moe, "Qwen3Moe")


BY_ORIGINAL = {kind.__bases__[1]: kind for kind in FusedBlock.__subclasses__()}
