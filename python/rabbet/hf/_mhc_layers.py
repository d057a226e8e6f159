"""Decoder layers that write their streams with `rabbet.mhc.post`.

They keep the names of their bases, by which transformers and FSDP find the layers of a model.
"""

from typing import Any

from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4
from transformers.models.glm5_next import modeling_glm5_next

from rabbet import mhc


def _write(f: Tensor, x: Tensor, gates: list[Tensor]) -> Tensor:
    written: Tensor = mhc.post(f.to(x.dtype), x, *gates)
    return written


class DeepseekV4DecoderLayer(modeling_deepseek_v4.DeepseekV4DecoderLayer):
    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        *gates, u = self.attn_hc(hidden_states)
        x = _write(self.self_attn(self.input_layernorm(u), **kwargs)[0], hidden_states, gates)
        *gates, u = self.ffn_hc(x)
        return _write(self.mlp(self.post_attention_layernorm(u), input_ids=input_ids), x, gates)


class Glm5NextTextDecoderLayer(modeling_glm5_next.Glm5NextTextDecoderLayer):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        use_cache: bool | None = False,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        *gates, u = self.attn_hc(hidden_states)
        kwargs.update(hidden_states=self.input_layernorm(u), attention_mask=attention_mask)
        if self.block_type == "linear_attention":
            # Some versions of transformers give this layer its cache under another name than the
            # attention takes.
            if "past_key_values" in kwargs:
                kwargs["cache_params"] = kwargs.pop("past_key_values")
            f, indices = self.self_attn(**kwargs), None
        else:
            f, _, indices = self.self_attn(
                position_ids=position_ids,
                use_cache=use_cache,
                position_embeddings=position_embeddings,
                prev_topk_indices=prev_topk_indices,
                **kwargs,
            )
        x = _write(f, hidden_states, gates)
        *gates, u = self.ffn_hc(x)
        return _write(self.mlp(self.post_attention_layernorm(u)), x, gates), indices
