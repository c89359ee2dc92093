"""Builds the rewritten graph, from copies of the old one's nodes and from traces of replacements."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from .. import torch_private as private
from ..graph import sizes
from ..graph.aliasing import viewed
from ..graph.effects import Schedule, live_nodes
from ..graph.expand import inherit_meta
from ..graph.trace import CONVOLUTIONS, TensorMeta, Trace, aten_name
from ..index.terms import Holder

# A node of the new graph, and the tensor that it gives.
Written = tuple[fx.Node, TensorMeta]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of dims


@dataclass
class Rewritten(Trace):
    """The storages in its meta do not tell which tensors share memory. `views` does."""

    copied: set[fx.Node] = field(default_factory=set)  # from the old graph
    # For each node that gives one of the model's values, the node that gave it in the old graph.
    stands_for: dict[fx.Node, fx.Node] = field(default_factory=dict)
    # For each view and in-place call, the argument whose memory it gives.
    views: dict[fx.Node, fx.Node] = field(default_factory=dict)
    # For each match, the nodes that its pattern's rewrite became.
    calls: dict[Any, list[fx.Node]] = field(default_factory=dict)


class _RebuiltSizes(TorchFunctionMode):
    """Computes each size from its symbols where it is used. A trace cannot use all that were computed outside it."""

    def __init__(self, symbols: Sequence[torch.SymInt]) -> None:
        super().__init__()
        self._symbols = symbols

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._symbols:
            args, kwargs = private.tree_map_only(
                torch.SymInt, lambda x: sizes.rebuilt(x, self._symbols), (args, kwargs)
            )
        return function(*args, **(kwargs or {}))


class Writer:
    def __init__(self, trace: Trace, schedule: Schedule) -> None:
        self.old, self._schedule = trace, schedule
        self._new = Rewritten(fx.Graph(), trace.mode)
        self._copies: dict[fx.Node, Any] = {}
        # Some nodes' values once more, in another layout or in the dtype that their users cast them to.
        self._unconformed: dict[fx.Node, Written] = {}
        self._returned = Counter(s for x in trace.graph.output_node().all_input_nodes for s in trace.storages(x))
        placeholders = trace.graph.find_nodes(op="placeholder")
        self.symbols = [node for node in placeholders if isinstance(trace.meta[node], torch.SymInt)]

    def copy(self, node: fx.Node, idle: bool = False) -> None:
        """With `idle`, a replacement has the node's effects, and the copy goes unless something needs its value."""
        copy = self._copies[node] = self._new.graph.node_copy(node, self._copies.__getitem__)
        private.copy_dynamo_source(node, copy)
        self._new.meta[copy], self._new.origins[copy] = self.old.meta[node], node
        self._new.copied.add(copy)
        self._new.stands_for[copy] = node
        if isinstance(source := self._copies.get(viewed(node, self.old.meta.get)), fx.Node):  # type: ignore[arg-type]
            self._new.views[copy] = source
        if node in self.old.literals:
            self._new.literals[copy] = self.old.literals[node]
        if idle or node in self.old.pure:
            self._new.pure.add(copy)
        convolves = aten_name(node.target) in CONVOLUTIONS and len(self.old.meta[node].shape) in _CHANNELS_LAST
        if convolves and node.args[0] in self._unconformed:
            self._spare_layout_copy(node, copy)

    def _spare_layout_copy(self, node: fx.Node, copy: fx.Node) -> None:
        """Moves the copy to the model's layout behind a convolution, where Inductor folds it into what follows."""
        copy.update_arg(0, self._unconformed[node.all_input_nodes[0]][0])
        meta = self.old.meta[node]
        channels_last = sizes.equal(meta.strides[1], 1)
        layout = {"memory_format": _CHANNELS_LAST[len(meta.shape)] if channels_last else torch.contiguous_format}
        self._copies[node] = self._call(node, torch.ops.aten.contiguous.default, (copy,), layout, meta)
        self._new.stands_for[self._copies[node]], self._new.views[self._copies[node]] = node, copy

    def _call(self, origin: fx.Node, target: Any, args: Any, kwargs: Any, meta: Any) -> fx.Node:
        node = self._new.graph.call_function(target, args, kwargs)
        inherit_meta(origin, node)
        self._new.meta[node], self._new.origins[node] = meta, origin
        return node

    def declare(self, node: fx.Node) -> None:
        """Makes the node an input of the new graph."""
        self._copies[node] = self._new.graph.placeholder(f"input_{len(self._copies)}")

    def fix(self, node: fx.Node, value: Any) -> None:
        """Writes a number wherever the node is used."""
        self._copies[node] = value

    def replace(self, node: fx.Node, written: Written, unconformed: Written | None = None) -> None:
        self._copies[node] = written[0]
        self._new.stands_for.setdefault(written[0], node)
        differs = unconformed and unconformed[0] is not written[0]
        if unconformed and differs and not self._schedule.writes_after(self.old.meta[node].storage, node):
            self._unconformed[node] = unconformed

    def source(self, node: fx.Node) -> Written:
        return self._copies[node], self.old.meta[node]

    def in_any_layout(self, node: fx.Node) -> Written:
        return self._unconformed.get(node) or self.source(node)

    @contextlib.contextmanager
    def calls_of(self, match: Any) -> Iterator[None]:
        """Notes what is appended meanwhile as the match's calls."""
        count = len(self._new.graph.nodes)
        yield
        added = islice(reversed(self._new.graph.nodes), len(self._new.graph.nodes) - count)
        self._new.calls[match] = list(added)[::-1]

    def standalone(self, tensor: Tensor, result: Tensor, holder: Holder, replaced: Sequence[Holder]) -> Tensor:
        """`tensor`, made from a replacement's `result`, fit to stand for one of the `replaced`. This is traced."""
        # A view chooses its own strides along dims of length 1, by which a later pool or convolution tells the layout.
        if holder.meta.is_channels_last and len(sizes.real_dims(holder.meta.shape)) < tensor.dim():
            return tensor.clone(memory_format=_CHANNELS_LAST[tensor.dim()])
        # The model's tensors share no memory with each other. Where it matters, `protect` makes these copies last.
        if holder is not replaced[0] or len(self._schedule.writes[holder.meta.storage]) > holder.version:
            return tensor.clone()
        # AOTAutograd rebuilds outputs that share memory by replaying views, and would replay ours too.
        if self._returned[holder.meta.storage] > 1:
            return tensor.clone()
        # The model's tensor was no view, and autograd is stricter with views.
        # A hook on one of an op's results would be called with None if only the others get a gradient.
        is_hooked = not self.old.hooks.isdisjoint(holder.node.users)
        return tensor if tensor is result and not is_hooked else private.untracked_view(tensor)

    def splice(
        self,
        function: Callable[..., Sequence[Tensor]],
        sources: Sequence[Written],
        origin: fx.Node,
        shapes: Iterable[sizes.Size] = (),
    ) -> list[Written]:
        """Appends a trace of `function(*sources)`. It may also use the symbolic sizes in `shapes`."""
        symbols = sizes.symbols(shapes)
        known = [node for node in self.symbols if sizes.symbolic(self.old.meta[node]) in symbols]
        meta: list[TensorMeta] = []

        def traced(*arguments: Any) -> list[Tensor]:
            with private.lazy_sizes(), _RebuiltSizes(arguments[: len(known)]):
                results = list(function(*arguments[len(known) :]))
            meta[:] = map(TensorMeta.of, results)
            return results

        calls = private.trace(traced, [*map(self.old.meta.get, known), *(x.fake() for _, x in sources)])
        if calls.find_nodes(op="get_attr", sort=False):
            raise ValueError("a pattern's rewrite has a constant tensor; use numbers, or make it inside a composite_op")
        nodes = [*(self._copies[node] for node in known), *(node for node, _ in sources)]
        given = dict(zip(calls.find_nodes(op="placeholder"), nodes, strict=True))
        for node in calls.nodes:
            if node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
                value = private.tree_map_only(Tensor, TensorMeta.of, node.meta.get("val"))
                given[node] = self._call(origin, node.target, args, kwargs, value)
                if source := viewed(node, lambda x: x.meta.get("val")):
                    self._new.views[given[node]] = given[source]
        results = [given[node] for node in calls.output_node().args[0]]  # type: ignore[union-attr, index]
        return list(zip(results, meta, strict=True))

    def finish(self, outputs: Sequence[fx.Node] = ()) -> Rewritten:
        """`outputs` are for a graph to which the old one's output node was not copied."""
        if outputs:
            self._new.graph.output(tuple(self._copies[node] for node in outputs))
        graph, live = self._new.graph, live_nodes(self._new)
        for node in reversed(graph.nodes):
            if node not in live:
                graph.erase_node(node)
        graph.lint()
        self._new.calls = {match: [x for x in calls if x in live] for match, calls in self._new.calls.items()}
        return self._new
