"""Writes a reading's replacement, and makes of its outputs the tensors that the model had."""

from collections.abc import Sequence

from torch import Tensor, fx

from ...index import layout
from ...index.dropout import draw_seed
from ..writer import Writer, Written
from .match import ReaderSite, sources


class ReaderReplacement:
    def __init__(self, site: ReaderSite, writer: Writer) -> None:
        self._site, self._writer = site, writer
        self._results: list[Written] = []
        self._holders = {x.node: (i, x) for i, view in enumerate(site.outputs) for x in sources(view.term)}

    def run(self) -> None:
        site, writer = self._site, self._writer
        holders = list(dict.fromkeys(view.holder for view in site.reading.inputs))

        def replacement(*tensors: Tensor) -> Sequence[Tensor]:
            given = dict(zip(holders, tensors, strict=True))
            inputs = [view.take(given[view.holder]) for view in site.reading.inputs]
            return site.reading.rewrite(*inputs, *([draw_seed(site.device)] if site.noise else []))

        lengths = [size for view in (*site.reading.inputs, *site.outputs) for size in view.lengths]
        self._results = writer.splice(replacement, [writer.source(x.node) for x in holders], site.node, lengths)

    def deliver(self, node: fx.Node) -> None:
        i, holder = self._holders[node]
        view = self._site.outputs[i]

        def finish(result: Tensor) -> list[Tensor]:
            tensor = view.restore(result, holder)
            if not holder.meta.requires_grad and any(x.requires_grad for x in self._site.reading.inputs):
                tensor = tensor.detach()
            return [self._writer.standalone(layout.conform(tensor, holder.meta), result, holder, sources(view.term))]

        lengths = [*view.lengths, *holder.meta.shape]
        self._writer.replace(node, *self._writer.splice(finish, [self._results[i]], node, lengths))
