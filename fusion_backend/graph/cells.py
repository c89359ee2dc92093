"""PyTorch's recurrent cells, written out in layers and pointwise code. Each takes the arguments of its call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..torch_private import tree_map_only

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


CELLS: dict[Any, Callable[..., Any]] = {
    torch.lstm_cell: _with_autocast(_lstm),
    torch.gru_cell: _with_autocast(_gru),
    torch.rnn_tanh_cell: _with_autocast(_plain(torch.tanh)),
    torch.rnn_relu_cell: _with_autocast(_plain(torch.relu)),
}
