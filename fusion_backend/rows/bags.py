"""Finds the calls of `embedding_bag` that can run side by side, as a recommender's do."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from ..expression.functions import all_arguments
from ..graph import sizes
from ..graph.trace import aten_name
from ..match.protocol import Match
from ..match.search import Search
from ..match.writer import Writer, Written
from ..runtime.nvrtc import CUDA_TYPES
from ..torch_private import untracked_view
from .regions.pattern import Bag, NetworkPattern

_SUM, _MEAN = 0, 1  # of ATen's modes; the third is the maximum


class _Call(NamedTuple):
    node: fx.Node
    table: fx.Node
    places: fx.Node
    offsets: fx.Node
    scales_by_frequency: bool
    mode: int
    sparse: bool
    weights: fx.Node | None
    has_last_offset: bool
    padding: int | None = None

    @property
    def tensors(self) -> list[fx.Node]:
        return list(filter(None, (self.table, self.places, self.offsets, self.weights)))

    @property
    def sums(self) -> list[fx.Node]:
        """The nodes that take its first result. The others are for its backward pass."""
        return [x for x in self.node.users if x.target is operator.getitem and x.args[1] == 0]


def find_bags(pattern: NetworkPattern, search: Search) -> Iterator[Match]:
    groups = defaultdict[Hashable, list[list[_Call]]](list)
    for node in search.trace.graph.nodes:
        if aten_name(node.target) != "embedding_bag" or node not in search.live or node in search.replaced:
            continue
        target: Any = node.target
        call = _Call(node, *all_arguments(target, node.args, node.kwargs))
        if reason := _obstacle(call, search):
            search.miss(pattern.family, node, reason)
            continue
        table = search.trace.meta[call.table]
        alike = groups[search.schedule.stretch[node], table.device, table.dtype, int(sizes.simplified(table.shape[1]))]
        if alike and not search.schedule.obstacle(*_around([*alike[-1], call], search)):
            alike[-1].append(call)
        else:
            alike.append([call])
    return (BagsMatch(pattern, search, calls) for alike in groups.values() for calls in alike)


def _obstacle(call: _Call, search: Search) -> str | None:
    table, places, offsets, *weights = map(search.trace.meta.__getitem__, call.tensors)
    is_tracked = call.node not in search.trace.without_grad
    if call.mode not in (_SUM, _MEAN):
        return "a bag's maximum is not fused"
    if (call.sparse or call.scales_by_frequency) and table.requires_grad and is_tracked:
        return "its gradient is sparse, or is scaled by frequency"
    if any(x.requires_grad for x in weights) and is_tracked:
        return "its `per_sample_weights` need a gradient"
    if call.has_last_offset:
        return "with `include_last_offset`, PyTorch's own kernels differ on where the last bag ends"
    if table.dtype not in CUDA_TYPES or any(x.dtype != table.dtype for x in weights):
        return f"it computes in {table.dtype}, and the kernels take one of float32, float16 and bfloat16"
    lengths = (*table.shape, *places.shape, *offsets.shape)
    if len(lengths) != 4 or not all(map(sizes.example, lengths)) or sizes.is_dynamic(table.shape[1]):
        return "one of its tensors is empty, or has a size that the kernel cannot be built for"
    others = [x for x in call.node.users if x not in call.sums]
    if any(x.users or x.target is not operator.getitem for x in others):
        return "the results that serve its backward pass are read"
    return None if all(x.device == table.device for x in (places, offsets, *weights)) else "it uses two devices"


def _around(calls: Sequence[_Call], search: Search) -> tuple[list[Any], list[fx.Node]]:
    """What one op for these calls runs after, and before."""
    after = [x for call in calls for x in search.schedule.awaited(call.node, 0)]
    return after, [x for call in calls for x in (call.node, *call.sums)]


class BagsMatch(Match):
    """Its tables have one width."""

    pattern: NetworkPattern

    def __init__(self, pattern: NetworkPattern, search: Search, calls: Sequence[_Call]) -> None:
        self.pattern, self.node, self._calls, self._meta = pattern, calls[0].node, calls, search.trace.meta
        self.device, self.nodes = self._meta[calls[0].table].device, {call.node for call in calls}
        self.inner = self.claims = frozenset()
        self.given = list(dict.fromkeys(x for call in calls for x in call.tensors))
        self.reads = {value.term for each in self.given if (value := search.terms.value(each))}
        self.after, self.before = _around(calls, search)
        self.replaced = self.before

    @property
    def summary(self) -> str:
        count, first = len(self._calls), self._calls[0]
        width, bags = self._meta[first.table].shape[1], sizes.simplified(self._meta[first.offsets].shape[0])
        return f"{count} embedding bag{'s' * (count > 1)}, {width}, {bags} rows"

    def slower(self) -> str | None:
        return None

    def rewrite(self, writer: Writer) -> Sequence[Written]:
        rewrite = self.pattern.bags
        assert rewrite is not None

        def replacement(*tensors: Tensor) -> Sequence[Tensor]:
            given: dict[Any, Any] = dict(zip(self.given, tensors, strict=True))
            return rewrite(
                [
                    Bag(
                        given[x.table],
                        given[x.places],
                        given[x.offsets],
                        given.get(x.weights),
                        x.mode == _MEAN,
                        x.padding,
                    )
                    for x in self._calls
                ]
            )

        return writer.splice(replacement, list(map(writer.source, self.given)), self.node)

    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written]) -> None:
        if node in self.nodes:
            return writer.copy(node, idle=True)
        place = next(i for i, call in enumerate(self._calls) if call.node is node.args[0])
        writer.replace(node, *writer.splice(lambda x: [untracked_view(x)], [results[place]], node))
