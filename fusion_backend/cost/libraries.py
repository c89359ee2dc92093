"""Estimates the calls that Inductor leaves to cuBLAS, cuDNN and PyTorch's own kernels, in microseconds.

The constants are fitted to an H200, as docs/cost.md describes.
"""

import math

import torch
from torch import Tensor, fx

from ..graph.trace import aten_name
from ..runtime.plan import Gpu
from .cards import Card
from .passes import bytes_of, tensors_of

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addmv")
_CONVOLUTIONS = ("convolution", "convolution_backward")

_START_CYCLES = {"float32": 5000.0, "tf32": 6200.0, "half": 4600.0}
_TERM_CYCLES = {"float32": 440.0, "tf32": 100.0, "half": 50.0}  # for the square root of a sum's length
_TILE = {"float32": 32, "tf32": 64, "half": 64}
_VECTORS = 8  # up to which cuBLAS has kernels that do not wait for so long
_SPLIT_DEPTH, _FEW_TILES = 1024, 32  # with which it splits the sums, and adds up the parts in a second launch
_UNALIGNED = 2.3  # how much longer tensor cores take for rows that are no multiple of 16 bytes
_TRAFFIC = 1.25  # of a product, over that of a copy
_CONVOLUTION_SHARE, _CONVOLUTION_CYCLES = 0.6, 10_000
# A forward pass on the tensor cores, which our own may replace, is taken at its best. Fewer channels in and out than
# these take at least as long.
_BEST_SHARE, _LEAST_CHANNELS = 0.8, (8, 64)
# For a square of 64 queries and 64 keys with heads of size 64, which is the least that the kernels work on.
_ATTENTION_CYCLES = {"float32": 6300.0, "half": 4100.0}
_ATTENTION_START_CYCLES = {"float32": 14_000.0, "half": 7400.0}
_ATTENTION_BACKWARD = {"float32": 2.7, "half": 2.4}
# Of a bag's launches and of each term. Backward, PyTorch sorts the places and sums by segments.
_BAG_CYCLES = {"forward": (6000.0, 0.6), "backward": (140_000.0, 0.8)}


def is_library_call(node: fx.Node) -> bool:
    return multiplies(node) or convolves(node) or any(x in aten_name(node.target) for x in ("attention", "_bag"))


def multiplies(node: fx.Node) -> bool:
    return aten_name(node.target) in _PRODUCTS


def convolves(node: fx.Node) -> bool:
    return aten_name(node.target) in _CONVOLUTIONS


def microseconds(node: fx.Node, card: Card) -> float:
    if "_bag" in aten_name(node.target):
        return _bag(node, card)
    given = [x for each in node.all_input_nodes for x in tensors_of(each)]
    traffic = card.rates.moving(sum(map(bytes_of, (*given, *tensors_of(node)))))
    if multiplies(node):
        left, right = (x.meta["val"] for x in node.args[-2:])  # type: ignore[union-attr]
        return _product(left, right, traffic, card)
    return _convolution(node, traffic, card) if convolves(node) else _attention(node, traffic, card)


def launch_count(node: fx.Node) -> int:
    if not multiplies(node):
        return 1
    depth, results = node.args[-2].meta["val"].shape[-1], node.meta["val"].shape  # type: ignore[union-attr]
    tiles = math.prod(results[:-2]) * math.prod(math.ceil(n / _TILE["half"]) for n in results[-2:])
    return 2 if depth >= _SPLIT_DEPTH and tiles <= _FEW_TILES else 1


def overlapped(*times: float) -> float:
    """Of things that a kernel does at once. It takes longer than the longest where another comes close."""
    return float(sum(x**3 for x in times) ** (1 / 3))


def _precision(dtype: torch.dtype, setting: str) -> str:
    return "half" if dtype.itemsize == 2 else "tf32" if Gpu.allows_tf32(setting) else "float32"


def _product(left: Tensor, right: Tensor, traffic: float, card: Card) -> float:
    precision = _precision(left.dtype, torch.backends.cuda.matmul.fp32_precision)
    rows, columns = left.shape[-2] if left.dim() > 1 else 1, right.shape[-1] if right.dim() > 1 else 1
    depth, tile = left.shape[-1], _TILE[precision]
    padded = math.prod(n if n == 1 else tile * math.ceil(n / tile) for n in (rows, columns))
    products = 2e-6 * math.prod(left.shape[:-2]) * padded * depth / getattr(card.rates, precision)
    busy = overlapped(products, _TRAFFIC * traffic)
    if precision != "float32" and any(max(x.stride()[-2:]) * x.itemsize % 16 for x in (left, right)):
        busy *= _UNALIGNED
    latency = _TERM_CYCLES[precision] * math.sqrt(min(depth, 4096)) * (min(rows, columns) > _VECTORS)
    return card.rates.spending(_START_CYCLES[precision] + latency) + busy


def _convolution(node: fx.Node, traffic: float, card: Card) -> float:
    backward = aten_name(node.target) != "convolution"
    *images, filters = (x.meta["val"] for x in node.args[: 2 + backward])  # type: ignore[union-attr]
    source, result = (images[1], images[0]) if backward else (images[0], node.meta["val"])
    swept = source if node.args[6 + backward] else result  # each of whose pixels meets all of the filters once
    count = sum(node.args[-1][:2]) if backward else 1  # type: ignore[index, arg-type]
    cudnn = torch.backends.cudnn
    precision = _precision(filters.dtype, cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    weights, share = filters.numel(), _CONVOLUTION_SHARE
    if precision != "float32" and not backward and node.args[8] == 1:
        channels = zip((source.shape[1], result.shape[1]), _LEAST_CHANNELS, strict=True)
        weights = math.prod(filters.shape[2:]) * math.prod(map(max, channels))
        share = _BEST_SHARE
    products = 2e-6 * swept.numel() / max(1, swept.shape[1]) * weights / (share * getattr(card.rates, precision))
    return card.rates.spending(count * _CONVOLUTION_CYCLES) + overlapped(count * products, traffic)


def _attention(node: fx.Node, traffic: float, card: Card) -> float:
    backward = "backward" in aten_name(node.target)
    queries, keys = (x.meta["val"] for x in node.args[backward : backward + 2])  # type: ignore[union-attr]
    squares = math.prod(queries.shape[:-2]) * math.prod(math.ceil(x.shape[-2] / 64) for x in (queries, keys))
    precision, size = "half" if queries.itemsize == 2 else "float32", max(1, queries.shape[-1] / 64)
    cycles = _ATTENTION_START_CYCLES[precision] + _ATTENTION_CYCLES[precision] * squares / card.gpu.multiprocessors
    cycles *= math.sqrt(size) * _ATTENTION_BACKWARD[precision] ** backward
    return overlapped(card.rates.spending(cycles), traffic)


def _bag(node: fx.Node, card: Card) -> float:
    places, result = node.args[1].meta["val"], tensors_of(node)[0]  # type: ignore[union-attr]
    start, each = _BAG_CYCLES["backward" if "backward" in aten_name(node.target) else "forward"]
    cycles = start + each * places.numel() * result.shape[1] / card.gpu.multiprocessors
    return card.rates.spending(cycles) + card.rates.moving(bytes_of(result))
