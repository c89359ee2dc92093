"""Rewrites a trace so that the finders see through more of it. It is only used if something is fused."""

from .graph.assignments import free_assignments
from .graph.draws import merge_draws
from .graph.functionalise import functionalise
from .graph.histories import gather_histories
from .graph.hoist import dissolve_blocks, drop_idle_switches, hoist_blocks
from .graph.masks import merge_masks
from .graph.scatters import split_scatters
from .graph.trace import Trace
from .index import dropout


def prepare(trace: Trace, redraws: bool) -> None:
    """With `redraws`, the random numbers need not be eager's."""
    drop_idle_switches(trace)
    if redraws:
        dropout.allow_out_of_place(trace)
    gather_histories(trace)
    free_assignments(trace)
    functionalise(trace)
    split_scatters(trace)
    if redraws:
        dropout.free_draws(trace)
    hoist_blocks(trace)
    dissolve_blocks(trace)
    merge_masks(trace)
    if redraws:
        merge_draws(trace)
