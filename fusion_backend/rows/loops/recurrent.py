"""Finds the calls of `nn.RNN`, `nn.GRU` and `nn.LSTM`, which Dynamo hands over whole under `allow_rnn`."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...expression.functions import all_arguments
from ...graph import sizes
from ...graph.trace import aten_name
from ...index import layout
from ...match.protocol import Match
from ...match.search import Search
from ...match.writer import Writer, Written
from ...runtime.plan import Gpu
from ...torch_private import tree_leaves, untracked_view
from ..cell_scans import KINDS, Layer, cell_scan
from ..derivatives import differentiable
from ..regions.pattern import NetworkPattern, Region
from ..scan import show
from .wavefront import chunk_turns, wavefront

_ByLayer = Sequence[Sequence[Tensor]]
_Results = tuple[Tensor, list[Sequence[Tensor]]]  # those of the last layer, and each layer's final states


def find_recurrent(pattern: NetworkPattern, search: Search) -> Iterator[Match]:
    for node in (x for x in search.trace.graph.nodes if aten_name(x.target) in KINDS and x in search.live):
        if node not in search.replaced:
            match = RecurrentMatch(pattern, search, node) if str(node.target).endswith(".input") else None
            if reason := match.problem() if match else "its sequences are packed":
                search.miss(pattern.family, node, reason)
            elif match:
                yield match


class RecurrentMatch(Match):
    """A scan for each layer and direction."""

    pattern: NetworkPattern
    saves_much = True
    always_pays = True  # Inductor unrolls such a call, which takes minutes even to trace

    def __init__(self, pattern: NetworkPattern, search: Search, node: fx.Node) -> None:
        self.pattern, self.node, self._trace = pattern, node, search.trace
        target: Any = node.target
        x, states, self._parameters, *options = all_arguments(target, node.args, node.kwargs)
        self._has_biases, self._layers, self._dropout, self._training, both, self._batch_first = options
        self._x, self._states, self._directions = x, tree_leaves(states), 1 + both
        self.device, self.nodes = search.trace.meta[x].device, {node}
        self.inner = self.claims = frozenset()
        self.given = list(dict.fromkeys([x, *self._states, *self._parameters]))
        self.reads = {value.term for each in self.given if (value := search.terms.value(each))}
        self.replaced = self.before = [node, *(x for x in node.users if x.target is operator.getitem)]
        self.after = search.schedule.awaited(node, 0)

    def problem(self) -> str | None:
        meta = self._trace.meta
        if sizes.symbols([meta[self._x].shape[self._batch_first]]):
            return "the length of its sequences changes from call to call"
        if len(self.replaced) <= len(self.node.users) or len({x.dtype for x in meta[self.node]}) > 1:
            return "its results are not plain tensors of one dtype"
        return next(filter(None, map(self.pattern.check, self._regions)), None)

    @functools.cached_property
    def _regions(self) -> list[Region]:
        """In the order of the states."""
        trace, count = self._trace, self._layers * self._directions
        shape, dtype = trace.meta[self._x].shape, trace.meta[self.node][0].dtype
        turns, rows = int(shape[self._batch_first]), sizes.simplified(shape[not self._batch_first])
        hidden, width = (int(trace.meta[self._states[i]].shape[2]) for i in (-1, 0))
        tracked = self.node not in trace.without_grad and any(trace.meta[x].requires_grad for x in self.given)
        found = []
        for i in range(count):
            inputs = int(shape[2]) if i < self._directions else self._directions * width
            layer = Layer(aten_name(self.node.target), inputs, hidden, self._has_biases, width * (width != hidden))
            scan = cell_scan(layer, turns, bool(i % self._directions), dtype, _precision(dtype, self.device))
            requires_grad = frozenset(scan.forwards(differentiable, scan.inputs) if tracked else ())
            found.append(Region(scan.body, (rows,), self.device, requires_grad, frozenset(), scan))
        return found

    @functools.cached_property
    def _ensemble(self) -> Region | None:
        """The layers that run as a wavefront, for one chunk. Those are all but a first one with a wider input."""
        last, drops = self._regions[-1], self._training and self._dropout
        if last.requires_grad or drops or self._directions > 1 or sizes.symbols([last.rows]):
            return None
        x, h = self._regions[0].program.inputs[:2]
        layers, turns = self._layers - (x.width > h.width), int(self._trace.meta[self._x].shape[self._batch_first])
        hidden = int(self._trace.meta[self._states[-1]].shape[2])
        if not (chunk := chunk_turns(Gpu.for_reports(self.device), layers, turns, int(last.rows), hidden)):
            return None
        region = _with_turns(replace(last, program=replace(last.program, ensemble=layers)), chunk)
        return region if self.pattern.ensembles and not self.pattern.check(region) else None

    @property
    def listing(self) -> str:
        return "\n\n".join(dict.fromkeys(show(x.scan) for x in self._regions if x.scan))

    @property
    def summary(self) -> str:
        first, name = self._regions[0], aten_name(self.node.target)
        assert first.scan is not None
        layers = f"{self._layers} layer{'s' * (self._layers > 1)}" + ", both ways" * (self._directions > 1)
        layers += " side by side" * bool(self._ensemble)
        widths = " → ".join(str(x.width) for x in first.scan.inputs[:2])
        return f"{name} of {first.scan.turns} turns, {layers}, {widths}, {first.rows} rows"

    def slower(self) -> str | None:
        return next(filter(None, map(self.pattern.slower, self._regions)), None)

    def rewrite(self, writer: Writer) -> Sequence[Written]:
        def replacement(*tensors: Tensor) -> Sequence[Tensor]:
            given, each = dict(zip(self.given, tensors, strict=True)), len(self._parameters) // len(self._regions)
            x = given[self._x].transpose(0, 1) if self._batch_first else given[self._x]
            starts = list(zip(*(given[y].unbind() for y in self._states), strict=True))
            parameters = [[given[y] for y in self._parameters[i * each : (i + 1) * each]] for i in range(len(starts))]
            x, finals = (self._side_by_side if self._ensemble else self._in_turn)(x, starts, parameters, self._regions)
            return [x.transpose(0, 1) if self._batch_first else x, *map(torch.stack, zip(*finals, strict=True))]

        return writer.splice(replacement, list(map(writer.source, self.given)), self.node, self._regions[0].sizes)

    def _in_turn(self, x: Tensor, starts: _ByLayer, parameters: _ByLayer, regions: Sequence[Region]) -> _Results:
        finals, results = list[Sequence[Tensor]](), []
        for region, states, weights in zip(regions, starts, parameters, strict=True):
            *last, result = self.pattern.rewrite(region, [x, *states, *weights])
            finals.append(last)
            results.append(result)
            if len(results) == self._directions:
                x, results = torch.cat(results, 2) if results[1:] else result, []
                drops = self._training and self._dropout and region is not regions[-1]
                x = F.dropout(x, self._dropout) if drops else x
        return x, finals

    def _side_by_side(self, x: Tensor, starts: _ByLayer, parameters: _ByLayer, regions: Sequence[Region]) -> _Results:
        ensemble = self._ensemble
        assert ensemble and ensemble.scan and ensemble.program.ensemble
        n, chunk, dtype = len(regions) - ensemble.program.ensemble, ensemble.scan.turns, ensemble.scan.finals[0].dtype
        x, early = self._in_turn(x, starts[:n], parameters[:n], regions[:n])
        whole, states = len(x) - len(x) % chunk, [[state.to(dtype) for state in each] for each in starts[n:]]
        run = functools.partial(self.pattern.rewrite, ensemble)
        y, finals = wavefront(run, x[:whole].to(dtype).split(chunk), states, parameters[n:])
        if rest := len(x) - whole:
            end, finals = self._in_turn(x[whole:], finals, parameters[n:], [_with_turns(z, rest) for z in regions[n:]])
            y = torch.cat([y, end])
        return y, [*early, *finals]

    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written]) -> None:
        if node is self.node:
            return writer.copy(node, idle=True)
        meta, place = self._trace.meta[node], node.args[1]
        assert isinstance(place, int)
        writer.replace(
            node, *writer.splice(lambda x: [untracked_view(layout.conform(x, meta))], [results[place]], node)
        )


def _with_turns(region: Region, turns: int) -> Region:
    assert region.scan is not None
    return replace(region, scan=replace(region.scan, body=region.program, turns=turns))


def _precision(dtype: torch.dtype, device: torch.device) -> str:
    """In eager, cuDNN makes these calls, and by default in TF32."""
    cudnn: Any = torch.backends.cudnn
    in_cudnn = dtype == torch.float32 and (device.type == "cuda" or Gpu.is_assumed()) and cudnn.enabled
    return "tf32" if in_cudnn and Gpu.allows_tf32(cudnn.rnn.fp32_precision) else str(dtype).removeprefix("torch.")
