"""Which node owns a tensor's memory, in a graph below autograd.

It goes by the calls. The fake values do not tell, once Inductor has removed a copy.
"""

import operator

from torch import fx

from ..torch_private import UNTRACKED_VIEW
from .trace import aten_name


def is_view(node: fx.Node) -> bool:
    """The conjugate of a Python number, as in the derivative of `x * 1j`, views nothing."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_view_op = getattr(call.target, "is_view", False) or aten_name(call.target) == UNTRACKED_VIEW
    return is_view_op and bool(call.all_input_nodes)


def owner(node: fx.Node) -> fx.Node:
    """An input, a call, or one of a call's results."""
    if node.target is not operator.getitem:
        return owner(node.all_input_nodes[0]) if is_view(node) else node
    (call,) = node.all_input_nodes  # which, once merged with an equal call, has each of its results twice
    return owner(call) if is_view(call) else next(x for x in call.users if x.args == node.args)
