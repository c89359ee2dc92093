"""Keeps two inputs that are added from getting the same memory for their `.grad`.

An addition hands one gradient to both addends, and autograd copies it if both are leaves. It does not copy two views of
it. A replacement sees its inputs through views that the model did not have, so one of the two needs a gradient of its
own.
"""

import math
from collections import defaultdict

from torch import Tensor, fx

from ..graph import sizes
from ..graph.effects import Schedule, is_barrier
from ..graph.trace import Trace, aten_name

_PASS_TO_FIRST = ("addbmm", "addcdiv", "addcmul", "addmm", "addmv", "addr", "baddbmm", "sub")
_COPIES = ("clone", "contiguous", "flatten", "reshape", "to")
_JOINS = ("cat", "concat", "stack")


def inputs_to_part(trace: Trace, schedule: Schedule) -> list[fx.Node]:
    """Inputs whose gradient may lie in the same memory as that of another."""

    def is_free(x: fx.Node) -> bool:
        """Whether nothing could tell a view of the input from the input."""
        return not schedule.writes[trace.meta[x].storage] and not any(is_barrier(trace, y) for y in x.users)

    reached: dict[fx.Node, set[fx.Node]] = defaultdict(set)  # the inputs that a node's gradient reaches as it is
    parted: set[fx.Node] = set()
    for node in trace.graph.nodes:
        if node.op == "placeholder" and (meta := trace.tensor(node)) and meta.requires_grad:
            reached[node] = {node}
        elif any(reached[x] for x in node.all_input_nodes):
            each = [inputs for x in _handed_to(trace, node) if (inputs := reached[x] - parted)]
            reached[node] = set().union(*each)
            if len(each) > 1 and aten_name(node.target) not in _JOINS:
                first, second = each[0] - each[1], each[1] - each[0]  # what is in both gets a sum
                if first and second:
                    parted.update(filter(is_free, second if all(map(is_free, second)) else first))
    return [node for node in trace.graph.nodes if node in parted]


def with_own_gradient(x: Tensor) -> list[Tensor]:
    """The same memory. The backward pass of `unbind` makes one copy."""
    return list(x.unsqueeze(0).unbind())


def _handed_to(trace: Trace, node: fx.Node) -> list[fx.Node]:
    """The arguments whose gradient may be the node's own, or a view of that."""
    name, result = aten_name(node.target).removesuffix("_"), trace.tensor(node)
    if result is None:
        return []
    given = {x: meta for x in node.all_input_nodes if (meta := trace.tensor(x))}
    if name in _JOINS:
        return list(given)
    return [
        x
        for i, (x, meta) in enumerate(given.items())
        if name == "add" or meta.storage == result.storage or (i == 0 and name in (*_PASS_TO_FIRST, *_COPIES))
        if meta.dtype == result.dtype and sizes.equal(math.prod(meta.shape), math.prod(result.shape))
    ]
