"""Writes one turn of a loop as a trace of its own."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ...graph.effects import has_effect, is_random
from ...graph.expand import inherit_meta
from ...graph.trace import Trace, aten_name
from ...torch_private import tree_leaves, tree_map, unset_fake_temporarily
from .turns import Carried, Series, Turns

_FILLS = ("full", "full_like", "new_full", "scalar_tensor")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "lerp", "clamp", "clamp_min", "clamp_max", "pad")
_MODEL = 1  # the turn that is copied. Unlike the first, it has values that need gradients if any turn does.


class Body:
    """Its inputs are what comes from outside, the carries, and the numbers that differ by turn.

    The result of a call is one too if the call has an effect, or differs by turn in another way, as `x[t]` does.
    """

    def __init__(self, outer: Trace, turns: Turns) -> None:
        self.outer, self.turns, self.trace = outer, turns, Trace(fx.Graph(), outer.mode)
        self.series: dict[fx.Node, Series] = {}  # what each node is in the outer graph, or else the call that it is for
        self.calls: list[fx.Node] = []  # a node for each of a turn's
        self.numbers: dict[fx.Node, tuple[float, ...]] = {}  # the inputs that a number fills
        self._inputs: dict[Hashable, fx.Node] = {}
        self._sources: dict[fx.Node, list[fx.Node]] = {}  # what each of the calls depends on
        for i, series in enumerate(turns.calls):
            sources = list(map(self._source, turns.arguments(i)))
            self.calls.append(node := self._call(series, sources))
            self._sources[node] = [] if node in self.numbers else sources

        self.carries: dict[fx.Node, fx.Node] = {}  # the inputs that are, each with what leaves a turn for it
        for carried, node in self._inputs.items():
            if isinstance(carried, Carried):
                later = carried._replace(initial=carried.initial[1:])
                if leaving := self._inputs.get(later) if later.initial else self.calls[carried.call]:
                    self.carries[node] = leaving
        used = [node for node in self.calls if self._is_used_elsewhere(node)]
        self._note(self.trace.graph.output(used), turns.calls[0])

    def following(self, carries: Collection[fx.Node]) -> set[fx.Node]:
        """The nodes that depend on these carries, in the same turn or in a later one."""
        found, known = set(carries), 0
        while known < len(found):
            known = len(found)
            for node in self.calls:
                if not found.isdisjoint(self._sources[node]):
                    found.add(node)
            found.update(entering for entering, leaving in self.carries.items() if leaving in found)
        return found

    def is_steady(self, node: fx.Node) -> bool:
        """Whether it has the same value in all turns."""
        if node.op == "placeholder":
            return node not in self.numbers and len(set(self.series[node])) == 1
        return not is_random(node) and all(map(self.is_steady, node.all_input_nodes))

    def _source(self, series: Series) -> fx.Node:
        source = self.turns.source(series)
        if isinstance(source, int):
            return self.calls[source]
        # Sizes are the same in all turns, since the shapes are.
        key = source or (series if self.outer.storages(series[0]) else series[_MODEL])
        if key not in self._inputs:
            self._inputs[key] = self._input(series if key is not series[_MODEL] else (key,) * len(series))
        return self._inputs[key]

    def _call(self, series: Series, sources: Sequence[fx.Node]) -> fx.Node:
        outer, model = self.outer, series[_MODEL]
        name, meta = aten_name(model.target), outer.tensor(model)

        def plain(x: Any) -> str:
            return repr(x) if not isinstance(x, fx.Node) else "" if outer.storages(x) else str(outer.meta[x])

        arguments = list(zip(*(tree_leaves((x.args, x.kwargs)) for x in series), strict=True))
        differing = [i for i, each in enumerate(arguments) if len(set(map(plain, each))) > 1]
        are_numbers = all(type(x) in (int, float) for i in differing for x in arguments[i])
        if meta and len(differing) == 1 and are_numbers and (name in _FILLS or model in outer.literals):
            return self._number(series, arguments[differing[0]], meta)
        computes = meta and meta.dtype.is_floating_point and name in _ARITHMETIC
        if (has_effect(model) and model not in outer.pure) or (differing and not (computes and are_numbers)):
            return self._input(series)

        nodes = iter(sources)
        copies = [next(nodes) if isinstance(each[0], fx.Node) else each[_MODEL] for each in arguments]
        for i in differing:
            dtype = torch.promote_types(outer.meta[model].dtype, torch.float32)
            scalar = replace(outer.meta[model], shape=(), strides=(), dtype=dtype, storage=object())
            copies[i] = self._number(series, arguments[i], scalar)
        args, kwargs = tree_map(lambda _: copies.pop(0), (model.args, dict(model.kwargs)))
        node = self._note(self.trace.graph.call_function(model.target, args, kwargs), series)  # type: ignore[arg-type]
        if model in outer.pure:
            self.trace.pure.add(node)
        if model in outer.literals:
            self.trace.literals[node] = outer.literals[model]
        return node

    def _number(self, series: Series, numbers: Sequence[float], meta: Any) -> fx.Node:
        node = self._input(series)
        self.trace.meta[node] = replace(meta, requires_grad=False)
        with unset_fake_temporarily():
            rounded = torch.tensor(numbers, dtype=torch.float64, device="cpu").to(meta.dtype)
            self.numbers[node] = tuple(rounded.double().tolist())
        return node

    def _input(self, series: Series) -> fx.Node:
        return self._note(self.trace.graph.placeholder(f"input_{len(self.series)}"), series)

    def _note(self, node: fx.Node, series: Series) -> fx.Node:
        model, self.series[node] = series[_MODEL], series
        inherit_meta(model, node)
        self.trace.meta[node], self.trace.autocast[node] = self.outer.meta[model], self.outer.autocast[model]
        return node

    def _is_used_elsewhere(self, node: fx.Node) -> bool:
        """Than by the calls of its own turn that the body makes."""
        return any(
            x.users.keys() - {y for user in node.users for y in self.series[user][turn : turn + 1]}
            for turn, x in enumerate(self.series[node])
        )
