"""Cuts a network out of its graph, as the model wrote it or as it is rewritten, with the sizes of the present call."""

from dataclasses import dataclass, replace

import torch
from torch import fx

from .. import torch_private as private
from . import sizes
from .effects import Schedule, has_effect
from .network_rewrite import NetworkReplacement
from .network_site import NetworkSite
from .program import Program, TensorFacts
from .writer import Writer


@dataclass(frozen=True)
class Excerpt:
    module: fx.GraphModule
    inputs: list[TensorFacts]


def original(site: NetworkSite, program: Program, schedule: Schedule) -> Excerpt:
    given = {holder.node for term in site.reads for holder in term.holders}
    outputs = [holder.node for term in site.outputs for holder in term.producers]
    inputs, inner, pending = set(), set(), list(outputs)
    while pending:
        node = pending.pop()
        if program.tensor(node) is None or node in given or has_effect(node):
            inputs.add(node)
        elif node not in inner:
            inner.add(node)
            pending += node.all_input_nodes
    writer = Writer(program, schedule)
    facts = _declare(writer, sorted(inputs, key=schedule.position.__getitem__))
    for node in sorted(inner, key=schedule.position.__getitem__):
        writer.copy(node)
    return Excerpt(fx.GraphModule({}, writer.finish(outputs)), facts)


def rewritten(site: NetworkSite, program: Program, schedule: Schedule) -> Excerpt:
    writer = Writer(program, schedule)
    facts = _declare(writer, [*writer.symbols, *dict.fromkeys(read.holder.node for read in site.inputs)])
    replacement = NetworkReplacement(site, writer)
    with private.faking(program.mode):
        replacement.run()
        for node in replacement.nodes:
            replacement.deliver(node)
    return Excerpt(fx.GraphModule({}, writer.finish(replacement.nodes)), facts)


def _declare(writer: Writer, nodes: list[fx.Node]) -> list[TensorFacts]:
    """Makes inputs of the tensors, and numbers of the sizes."""
    inputs = []
    for node in nodes:
        facts = writer.old.facts[node]
        if isinstance(facts, torch.SymInt):
            writer.fix(node, sizes.example(facts))
        else:
            writer.declare(node)
            shape, strides = (tuple(sizes.example(x) or 0 for x in each) for each in (facts.shape, facts.strides))
            inputs.append(replace(facts, shape=shape, strides=strides))
    return inputs
