"""PyTorch's recurrent cells, written out in layers and pointwise code. Each takes the arguments of its call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..torch_private import tree_leaves, tree_map_only
from . import sizes

_Bias = Tensor | None


def _lstm(
    input: Tensor, hx: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: _Bias = None, b_hh: _Bias = None
) -> tuple[Tensor, Tensor]:
    entry, forget, new, out = (F.linear(input, w_ih, b_ih) + F.linear(hx[0], w_hh, b_hh)).chunk(4, 1)
    c = forget.sigmoid() * hx[1] + entry.sigmoid() * new.tanh()
    return out.sigmoid() * c.tanh(), c


def _gru(input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: _Bias = None, b_hh: _Bias = None) -> Tensor:
    given, held = F.linear(input, w_ih, b_ih).chunk(3, 1), F.linear(hx, w_hh, b_hh).chunk(3, 1)
    reset, update = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    new = (given[2] + reset * held[2]).tanh()
    return new + update * (hx - new)


def _plain(activation: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def cell(input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: _Bias = None, b_hh: _Bias = None) -> Tensor:
        return activation(F.linear(input, w_ih, b_ih) + F.linear(hx, w_hh, b_hh))

    return cell


def _with_autocast(cell: Callable[..., Any]) -> Callable[..., Any]:
    """On CUDA, autocast casts a cell's state too."""

    @functools.wraps(cell)
    def cast(*args: Any, **kwargs: Any) -> Any:
        def lowered(x: Tensor) -> Tensor:
            casts = x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype != torch.float64
            return x.to(torch.get_autocast_dtype("cuda")) if casts else x

        args, kwargs = tree_map_only(Tensor, lowered, (args, kwargs))
        return cell(*args, **kwargs)

    return cast


def _if_one_turn(whole: Callable[..., Any], cell: Callable[..., Any]) -> Callable[..., Any]:
    """A built-in RNN on one turn is its cell. A rollout that resets the state calls it so, and is then a loop."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not isinstance(args[3], bool):  # its sequences are packed
            return whole(*args, **kwargs)
        x, hx, parameters, has_biases, *_, batch_first = args
        is_one_cell = len(parameters) == 2 + 2 * has_biases  # of one layer and direction, with no projection
        is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type)
        if not (is_one_cell and is_float32 and sizes.equal(x.shape[time := int(batch_first)], 1)):
            return whole(*args)
        states = tree_leaves(cell(x.squeeze(time), tree_map_only(Tensor, lambda h: h[0], hx), *parameters))
        return states[0].unsqueeze(time), *(torch.stack([h]) for h in states)

    return run


_KINDS: dict[str, Callable[..., Any]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _plain(torch.tanh),
    "rnn_relu": _plain(torch.relu),
}
CELLS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, f"{kind}_cell"): _with_autocast(cell) for kind, cell in _KINDS.items()},
    **{getattr(torch, kind): _if_one_turn(getattr(torch, kind), cell) for kind, cell in _KINDS.items()},
}
