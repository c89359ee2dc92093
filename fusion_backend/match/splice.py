"""Writes the graph out again, with each chosen match's replacement in the place of the nodes that it replaces."""

from collections.abc import Sequence

from .. import torch_private as private
from ..graph.effects import Schedule
from ..graph.trace import Trace
from .protocol import Match
from .shared_gradients import inputs_to_part, with_own_gradient
from .writer import Rewritten, Writer, Written


def splice(trace: Trace, schedule: Schedule, matches: Sequence[Match]) -> Rewritten:
    """The matches are in the schedule already. It says when each runs, and which nodes have to wait for it."""
    writer, results = Writer(trace, schedule), dict[Match, Sequence[Written]]()
    replaced = {node: match for match in matches for node in match.replaced}
    # Dynamo may declare a size halfway down its graph, and a replacement may need it before.
    inputs = dict.fromkeys(trace.graph.find_nodes(op="placeholder"))
    for node in inputs:
        writer.copy(node)
    with private.faking(trace.mode):
        for node in inputs_to_part(trace, schedule):
            writer.replace(node, *writer.splice(with_own_gradient, [writer.source(node)], node))
        for item in (item for item in schedule.order() if item not in inputs):
            if isinstance(item, Match):
                with writer.calls_of(item):
                    results[item] = item.rewrite(writer)
            elif match := replaced.get(item):
                match.deliver(writer, item, results[match])
            else:
                writer.copy(item)
    return writer.finish()
