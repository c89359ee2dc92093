"""PyTorch's calls that stand for a whole layer, written out so that patterns can see into them."""

import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .. import torch_private as private
from . import sizes
from .cells import CELLS
from .distances import cdist

_PADDING_MASK = 1  # the type of a mask that is [batch, keys]
_FEW_TOKENS = 32  # no kernel takes a whole layer with more

private.add_missing_fakes()
private.mend_lstm_states()


class TokenHistory:
    """Remembers the first number of tokens of each frame's encoder layers and bags.

    Under `dynamic=True` that number is symbolic even if only the batch size ever changes, but a kernel for a whole
    layer or a bag takes it as a constant. So it is held until it is seen to change, as in Dynamo's default mode.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[str, int], set[int | None]] = {}

    def hold_unchanged(self, module: fx.GraphModule) -> None:
        if private.static_by_default():  # then a size is symbolic because it has changed
            return
        frame = private.compile_id().partition("/")[0]
        for i, (count, most) in enumerate(_token_counts(module.graph)):
            tokens = sizes.simplified(count)
            if not isinstance(tokens, torch.SymInt) or not 0 < (sizes.example(tokens) or 0) <= most:
                continue
            symbols = private.symbols_in(tokens)  # such as an image's height and width
            values = set(map(sizes.example, symbols))
            is_marked = sizes.symbols(symbols).intersection(private.marked_symbols(tokens))
            if self._first.setdefault((frame, i), values) == values and not is_marked:
                for symbol in symbols:
                    int(symbol)  # adds the guard


def _token_counts(graph: fx.Graph) -> Iterator[tuple[sizes.Size, int]]:
    """Each with the most that a kernel takes."""
    for node in graph.nodes:
        if written_out(node.target) is _encoder_layer:
            yield node.meta["example_value"].shape[1], _FEW_TOKENS
        elif node.target is F.embedding_bag:
            index: Any = node.args[0] if node.args else node.kwargs["input"]
            yield from ((length, sizes.LONGEST_BAG) for length in index.meta["example_value"].shape[1:])


def written_out(target: Any) -> Callable[..., Any] | None:
    """A function that takes the call's arguments and gives its result, if we have one."""
    if target is F.glu:
        return _glu
    if target is F.embedding_bag:
        return _embedding_bag
    if target is torch.cdist:
        return cdist
    if cell := next((code for call, code in CELLS.items() if target is call), None):
        return cell
    autocast = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    return _encoder_layer if private.is_encoder_fast_path(target) and not autocast else None


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


def _embedding_bag(*args: Any, **kwargs: Any) -> Tensor:
    """For bags of one length. Others have an op of their own, which keeps the order of their sums fixed."""
    (call := inspect.signature(F.embedding_bag).bind(*args, **kwargs)).apply_defaults()
    given = SimpleNamespace(**call.arguments)
    index, table, weights = given.input, given.weight, given.per_sample_weights
    is_unusual = given.sparse or given.scale_grad_by_freq or given.include_last_offset or given.max_norm is not None
    is_static = index.dim() == 2 and isinstance(length := sizes.simplified(index.shape[1]), int) and length > 0
    is_trained = table.requires_grad and torch.is_grad_enabled()
    if is_unusual or is_trained or not is_static or table.dtype != torch.float32 or given.mode == "max":
        return F.embedding_bag(*args, **kwargs)
    rows, count = F.embedding(index, table, given.padding_idx), index.shape[1]
    if given.padding_idx is not None:
        is_kept = index != given.padding_idx % table.shape[0]
        rows, count = rows.where(is_kept[..., None], 0), is_kept.sum(1, keepdim=True).clamp(min=1)
        weights = None if weights is None else weights.where(is_kept, 0)
    total = (rows if weights is None else rows * weights[..., None]).sum(1)
    return total / count if given.mode == "mean" else total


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
