"""PyTorch's fused attention operators, written with operators that can be traced.

Each function has the argument names of the operator that it replaces. Dropout is left out, because
a policy is read in evaluation mode.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

USES_NESTED_TENSORS = False
"""The answer when `nn.TransformerEncoder` asks whether it may skip its padded tokens.

It then computes them, as it does in training and whenever gradients are enabled.
"""
_KEY_PADDING_MASK = 1
"""The `mask_type` of a mask with shape (batch, keys). The other types broadcast as they are."""


def safe_softmax(scores: Tensor, dim: int = -1) -> Tensor:
    """Softmax that gives zeros, not NaN, where every score is minus infinity."""
    weights = scores.softmax(dim)
    return torch.where(weights.isnan(), 0.0, weights)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key = _repeat_heads(key, query.shape[-3])
        value = _repeat_heads(value, query.shape[-3])
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        earlier = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        scores = torch.where(earlier, scores, -math.inf)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    if attn_mask.dtype == torch.bool:
        return safe_softmax(torch.where(attn_mask, scores, -math.inf)) @ value
    return safe_softmax(scores + attn_mask) @ value


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fast path of `nn.MultiheadAttention`. Inputs have shape (batch, tokens, values)."""
    if query is key is value:
        projected = list(functional.linear(query, qkv_weight, qkv_bias).chunk(3, -1))
    else:
        parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
        projected = [functional.linear(*part) for part in parts]
    queries, keys, values = (split_heads(x, num_head) for x in projected)
    scores = queries @ keys.mT * (embed_dim // num_head) ** -0.5
    if mask is not None:
        # The fast path hides a key wherever the mask is not 0, even if the mask holds floats.
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING_MASK else mask
        scores = torch.where(hidden != 0, -math.inf, scores)
    weights = scores.softmax(-1)
    output = functional.linear(join_heads(weights @ values), proj_weight, proj_bias)
    if not need_weights:
        return output, None
    return output, weights.mean(1) if average_attn_weights else weights


def transformer_encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""

    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return multi_head_attention(
            x, x, x, embed_dim, num_heads, *weights, mask, need_weights=False, mask_type=mask_type
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        x = functional.linear(x, ffn_weight_1, ffn_bias_1)
        x = functional.gelu(x) if use_gelu else x.relu()
        return functional.linear(x, ffn_weight_2, ffn_bias_2)

    x = src
    for block, scale, shift in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = x + block(functional.layer_norm(x, [embed_dim], scale, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [embed_dim], scale, shift, eps)
    return x


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From (batch, tokens, values) to (batch, heads, tokens, values of one head)."""
    return torch.unflatten(x, -1, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    """For grouped-query attention, in which several heads share their keys and values."""
    shape = (*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:])
    return x.unsqueeze(-3).expand(shape).flatten(-4, -3)
