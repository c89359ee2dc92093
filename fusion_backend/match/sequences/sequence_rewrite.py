"""Writes a sequence's replacement, and makes of its result the tensor that the model had."""

import torch
from torch import Tensor, fx

from ...index import layout
from ..writer import Writer, Written
from .match import SequenceSite


class SequenceReplacement:
    def __init__(self, site: SequenceSite, writer: Writer) -> None:
        self._site, self._writer = site, writer
        self._results: dict[fx.Node, Written] = {}

    def run(self) -> None:
        site, writer = self._site, self._writer

        def replacement(stream: Tensor, *tensors: Tensor) -> list[Tensor]:
            found = site.pattern.rewrite(site.sequence(dict(zip(site.inputs, tensors, strict=True))), stream)
            *shared, result = [found] if isinstance(found, Tensor) else found
            return [*shared, result if result.dtype == site.read_as else result.to(site.read_as)]

        arguments = [writer.old.meta[x] for link in site.links for x in link.inputs]
        sources = list(map(writer.in_any_layout, site.given))
        symbolic = [x for x in arguments if isinstance(x, torch.SymInt)]
        results = writer.splice(replacement, sources, site.node, symbolic)
        self._results = dict(zip([*site.shared, site.result], results, strict=True))

    def deliver(self, node: fx.Node) -> None:
        writer, meta = self._writer, self._writer.old.meta[node]
        if node not in self._results:
            return writer.copy(node, idle=True)
        result = self._results[node]
        if node in self._site.shared and not meta.requires_grad:  # though what is computed from it may
            (result,) = writer.splice(lambda x: [x.detach()], [result], node)
        (conformed,) = writer.splice(lambda x: [layout.conform(x, meta)], [result], node)
        writer.replace(node, conformed, None if self._site.barrier_given(node) else result)
