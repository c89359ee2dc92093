"""A reading as a match."""

from collections.abc import Callable, Sequence, Set

from torch import Tensor, fx

from ...graph import sizes
from ...graph.effects import Schedule
from ...graph.naming import describe
from ...index import layout
from ...index.dropout import draw_seed
from ...index.element import CHEAP, VIEWS
from ...index.terms import Holder, Term
from ...index.uses import between, is_between_layers, mixes_layers, producers, weighs_columns
from ...index.view import View
from ..protocol import Match
from ..writer import Writer, Written
from .pattern import ReaderPattern, Reading


class ReaderMatch(Match):
    pattern: ReaderPattern

    def __init__(self, pattern: ReaderPattern, reading: Reading, root: View, schedule: Schedule) -> None:
        self.pattern, self.reading, self.outputs = pattern, reading, [root, *reading.others]
        self.node, self.device = root.term.node, root.holder.meta.device
        self.noise = reading.noise
        self.reads = {view.term for view in reading.inputs}
        self.inner = between([view.term for view in self.outputs], self.reads)

        # Views of the inputs and pointwise code on them may be shared with the rest of the graph.
        heavy: set[Term] = set()
        for term in sorted(self.inner, key=lambda term: term.serial):
            if not (term.pointwise or term.op in CHEAP) or any(x.term in heavy for x in term.operands):
                heavy.add(term)
        self.claims = frozenset(heavy.union(view.term for view in self.outputs))
        self.nodes = producers(self.inner)
        is_norm = all(term.pointwise or term.op in (*CHEAP, "layer_norm") for term in heavy)
        is_mixture = mixes_layers(self.inner | self.reads) or weighs_columns(self.inner)
        self.gives_way = is_mixture or (is_norm and is_between_layers(self.inner))

        self.after, writes = schedule.around(root.term.stretch, (view.holder for view in reading.inputs))
        self.given = [view.holder.node for view in reading.inputs]
        self._holders = {x.node: (i, x) for i, view in enumerate(self.outputs) for x in sources(view.term)}
        self.replaced = list(self._holders)
        self.before = [*self.replaced, *writes]

    @property
    def summary(self) -> str:
        return self.reading.summary

    def slower(self) -> str | None:
        return self.reading.slower

    def problem(self, schedule: Schedule, use: Callable[[Term, Set[Term]], str | None]) -> str | None:
        """Why the match cannot be replaced. `use` describes something outside some terms that needs a term."""
        tensors = [view.holder.meta for view in (*self.reading.inputs, *self.outputs)]
        if any(meta.device != self.device for meta in tensors):
            return "its tensors are on different devices"
        if any(sizes.example(size) == 0 for meta in tensors for size in meta.shape):
            return "one of its tensors is empty"
        for term in sorted(self.claims - {view.term for view in self.outputs}, key=lambda term: -term.serial):
            if user := use(term, self.inner):
                return f"the result of {describe(term.node)} is also needed by {user}, and the kernel does not write it"
        root, *others = (view.term for view in self.outputs)
        if not root.differentiated and any(x.differentiated and x.holders[0].meta.requires_grad for x in others):
            return "only a value on the way to its result gets a gradient"
        if obstacle := schedule.obstacle(self.after, self.before):
            return f"it needs {describe(obstacle)}, which cannot run until a part of the pattern has"
        return None

    def rewrite(self, writer: Writer) -> Sequence[Written]:
        holders = list(dict.fromkeys(view.holder for view in self.reading.inputs))

        def replacement(*tensors: Tensor) -> Sequence[Tensor]:
            given = dict(zip(holders, tensors, strict=True))
            inputs = [view.take(given[view.holder]) for view in self.reading.inputs]
            return self.reading.rewrite(*inputs, *([draw_seed(self.device)] if self.noise else []))

        lengths = [size for view in (*self.reading.inputs, *self.outputs) for size in view.lengths]
        return writer.splice(replacement, [writer.source(x.node) for x in holders], self.node, lengths)

    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written]) -> None:
        i, holder = self._holders[node]
        view = self.outputs[i]

        def finish(result: Tensor) -> list[Tensor]:
            tensor = view.restore(result, holder)
            if not holder.meta.requires_grad and any(x.requires_grad for x in self.reading.inputs):
                tensor = tensor.detach()
            return [writer.standalone(layout.conform(tensor, holder.meta), result, holder, sources(view.term))]

        lengths = [*view.lengths, *holder.meta.shape]
        writer.replace(node, *writer.splice(finish, [results[i]], node, lengths))


def sources(term: Term) -> list[Holder]:
    """The holders that are made from no other holder. A view's own node is one, although it computes nothing."""
    nodes = {holder.node for holder in term.holders}
    return [x for x in term.holders if x.computes or (term.op in VIEWS and nodes.isdisjoint(x.node.all_input_nodes))]


def is_replaceable(term: Term) -> bool:
    """Whether new tensors can stand for the term's, with no change to what shares memory or to any strides."""
    found = sources(term)
    if not found or len({x.meta.storage for x in found}) < len(found):
        return False
    base = term
    while base.op in VIEWS and base.op != "slice":
        base = base.operands[0].term
    # A slice comes back without its gaps, which only what computes from it cannot notice.
    only_computed_from = len(term.holders) == 1 and not term.readers and all(x.op not in VIEWS for x in term.users)
    return base.op != "slice" or only_computed_from
