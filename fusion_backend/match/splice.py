"""Writes the graph out again, with each chosen site's replacement in the place of the nodes that it replaces."""

from collections.abc import Sequence
from typing import Any

from .. import torch_private as private
from ..graph.effects import Schedule
from ..graph.trace import Trace
from ..rows.match import NetworkSite
from ..rows.network_rewrite import NetworkReplacement
from .choose import AnySite
from .formulas.match import Site
from .formulas.site_rewrite import Replacement
from .readers.match import ReaderSite
from .readers.reader_rewrite import ReaderReplacement
from .sequences.match import SequenceSite
from .sequences.sequence_rewrite import SequenceReplacement
from .shared_gradients import inputs_to_part, with_own_gradient
from .writer import Rewritten, Writer

_REPLACEMENTS: dict[type, Any] = {
    Site: Replacement,
    ReaderSite: ReaderReplacement,
    NetworkSite: NetworkReplacement,
    SequenceSite: SequenceReplacement,
}


def replacement_for(site: AnySite, writer: Writer) -> Any:
    """Its `run()` writes the call of the pattern's rewrite, and `deliver(node)` what stands for a replaced node."""
    return _REPLACEMENTS[type(site)](site, writer)


def rewrite(trace: Trace, schedule: Schedule, sites: Sequence[AnySite]) -> Rewritten:
    """The sites are in the schedule already. It says when each runs, and which nodes have to wait for it."""
    writer = Writer(trace, schedule)
    replacements = {site: replacement_for(site, writer) for site in sites}
    replaced = {node: replacements[site] for site in sites for node in site.replaced}
    # Dynamo may declare a size halfway down its graph, and a replacement may need it before.
    inputs = dict.fromkeys(trace.graph.find_nodes(op="placeholder"))
    for node in inputs:
        writer.copy(node)
    with private.faking(trace.mode):
        for node in inputs_to_part(trace, schedule):
            writer.replace(node, *writer.splice(with_own_gradient, [writer.source(node)], node))
        for item in (item for item in schedule.order() if item not in inputs):
            if item in replacements:
                writer.write_calls(item, replacements[item].run)
            elif item in replaced:
                replaced[item].deliver(item)
            elif item in trace.described:
                writer.replace(item, writer.source(trace.described[item]))
            else:
                writer.copy(item)
    return writer.finish()
