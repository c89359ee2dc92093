"""Writes a sequence's replacement, and makes of its result the tensor that the model had."""

import torch
from torch import Tensor, fx

from . import layout
from .sequence_site import SequenceSite
from .writer import Writer, Written


class SequenceReplacement:
    def __init__(self, site: SequenceSite, writer: Writer) -> None:
        self._site, self._writer = site, writer
        self._result: Written

    def run(self) -> None:
        site, writer = self._site, self._writer

        def replacement(stream: Tensor, *tensors: Tensor) -> list[Tensor]:
            result = site.pattern.rewrite(site.sequence(dict(zip(site.inputs, tensors, strict=True))), stream)
            return [result if result.dtype == site.read_as else result.to(site.read_as)]

        arguments = [writer.old.facts[x] for link in site.links for x in link.inputs]
        sources = [writer.in_any_layout(site.stream), *map(writer.source, site.inputs)]
        symbolic = [x for x in arguments if isinstance(x, torch.SymInt)]
        (self._result,) = writer.splice(replacement, sources, site.node, symbolic)

    def deliver(self, node: fx.Node) -> None:
        writer = self._writer
        if node is not self._site.result:
            return writer.copy(node, idle=True)
        (conformed,) = writer.splice(lambda x: [layout.conform(x, writer.old.facts[node])], [self._result], node)
        writer.replace(node, conformed, self._result)
