"""Writes a network's replacement, and makes of its outputs the tensors that the model had."""

from collections.abc import Sequence

from torch import Tensor, fx

from ..graph import sizes
from ..index import layout
from ..index.axes import Axis
from ..index.dropout import draw_seed
from ..index.terms import Term
from ..match.writer import Writer, Written
from .match import NetworkSite
from .sources import ENDING, Read


class NetworkReplacement:
    def __init__(self, site: NetworkSite, writer: Writer) -> None:
        self._site, self._writer = site, writer
        self._results: dict[Term, Written] = {}
        self._holders = {holder.node: (term, holder) for term in site.outputs for holder in term.producers}

    def run(self) -> None:
        site, writer = self._site, self._writer

        def replacement(*tensors: Tensor) -> Sequence[Tensor]:
            inputs = []
            for read, tensor in zip(site.inputs, tensors, strict=True):
                inputs.append(_arrange(tensor.detach() if read in site.detached else tensor, read))
            seeds = [draw_seed(site.device)] * len(site.noise) if site.noise else []
            return site.pattern.rewrite(site.network, inputs + seeds)

        shapes = [axis.size for read in site.inputs for axes in read.groups for axis in axes]
        shapes += [site.network.rows, *(count for ending in site.network.endings for count in ending.counts)]
        results = writer.splice(
            replacement, [writer.source(read.holder.node) for read in site.inputs], site.node, shapes
        )
        self._results = dict(zip(site.outputs, results, strict=True))

    def deliver(self, node: fx.Node) -> None:
        term, holder = self._holders[node]
        axes = [Axis(sizes.simplified(size)) for size in term.sizes]
        member = self._site.outputs[term]
        groups = [group for group in member.axes(axes) if group or member.source.layer != ENDING]

        def finish(result: Tensor) -> list[Tensor]:
            tensor, labels = result, [group[0] if group else None for group in groups]
            if any(len(group) > 1 for group in groups):
                tensor = layout.split(tensor, groups, {axis: axis.size for axis in axes})
                labels = [axis for group in groups for axis in group]
            tensor = layout.align(tensor, labels, layout.labels_of(holder, axes))
            if self._site.tracked and not holder.meta.requires_grad:
                tensor = tensor.detach()
            return [self._writer.standalone(layout.conform(tensor, holder.meta), result, holder, term.producers)]

        self._writer.replace(node, *self._writer.splice(finish, [self._results[term]], node, term.sizes))


def _arrange(tensor: Tensor, read: Read) -> Tensor:
    size = {axis: axis.size for axes in read.groups for axis in axes}
    tensor = tensor if tensor.dtype == read.dtype else tensor.to(read.dtype)
    tensor = layout.merge(tensor, layout.labels_of(read.holder, read.value.axes), read.groups, size)
    return tensor if sizes.all_equal(tensor.shape, read.shape) else tensor.expand(read.shape)
