"""PyTorch's calls that stand for a whole layer, written out so that patterns can see into them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private as private

_PADDING_MASK = 1  # the type of a mask that is [batch, keys]


def written_out(target: Any) -> Callable[..., Tensor] | None:
    """A function that takes the call's arguments and gives its result, if we have one."""
    if target is F.glu:
        return _glu
    autocast = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    return _encoder_layer if private.is_encoder_fast_path(target) and not autocast else None


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


def _encoder_layer(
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
    """Unlike the module's other path, it hides a key wherever the mask is not zero, and on CUDA its GELU uses tanh."""

    def attend(x: Tensor) -> Tensor:
        packed = F.linear(x, qkv_weight, qkv_bias).unflatten(-1, (3, num_heads, embed_dim // num_heads))
        q, k, v = packed.permute(2, 0, 3, 1, 4).unbind()
        if mask is None:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            hidden = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0
            scores = q * (embed_dim // num_heads) ** -0.5 @ k.mT
            mixed = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v
        return F.linear(mixed.transpose(1, 2).flatten(2), proj_weight, proj_bias)

    def feed_forward(x: Tensor) -> Tensor:
        h = F.linear(x, ffn_weight_1, ffn_bias_1)
        h = F.gelu(h, approximate="tanh" if h.is_cuda else "none") if use_gelu else h.relu()
        return F.linear(h, ffn_weight_2, ffn_bias_2)

    x = src
    for branch, *norm in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        arguments: Any = [embed_dim], *norm, eps
        x = x + branch(F.layer_norm(x, *arguments)) if norm_first else F.layer_norm(x + branch(x), *arguments)
    return x.contiguous()
