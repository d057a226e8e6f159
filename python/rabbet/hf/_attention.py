"""Calls a model's own attention function, with arguments that spare it a copy of the cache.

Given a mask, as with every static cache or padded batch, transformers' `sdpa` repeats the keys and
values for each query head that shares them. For one new token that copy costs more than the
attention itself.
"""

import inspect
from typing import Any, cast

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

from rabbet._torch import private

# A release without this argument would ignore it, and so would lose the mask.
_TAKES_BIAS = "position_bias" in inspect.signature(sdpa_attention_forward).parameters
# The bias that PyTorch itself gives cuDNN for a masked key: the lowest float16.
_MASKED = -65504.0


def attend(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, size]. Gives [batch, tokens, heads, size] and any weights."""
    function: Any = ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, eager_attention_forward
    )
    batch, heads, tokens, size = query.shape
    if (
        function is sdpa_attention_forward
        and isinstance(mask, Tensor)
        and mask.ndim == 4
        and mask.shape[1] == tokens == 1
        and heads > key.shape[1]
        and key.shape[2] > 1
        and options["dropout"] == 0
        and "position_bias" not in options
    ):
        if _TAKES_BIAS and private.attends_with_cudnn(query.device, query.dtype, int(size)):
            # cuDNN shares keys among heads by itself, and transformers lets it if the mask comes
            # as a bias. Of the ways here, only this one spreads a long cache over the whole GPU.
            options["position_bias"], mask = _as_bias(mask, query.dtype), None
        else:
            # The heads that share keys pose as the tokens of one head. Without its module, the
            # function knows of no heads to repeat the keys for.
            grouped = query.reshape(batch, key.shape[1], -1, size)
            out, _ = function(cast(Any, None), grouped, key, value, mask, **options)
            return out.transpose(1, 2).reshape(batch, 1, heads, -1), None
    result: tuple[Tensor, Tensor | None] = function(attention, query, key, value, mask, **options)
    return result


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.full_like(mask, _MASKED, dtype=dtype).masked_fill_(mask, 0)
