"""Keeps the order of Inductor's atomics from showing in the gradient of a small table that is not fused.

Under autocast, eager's terms have 16 bits, so that their float32 sums are often exact, and Inductor's repeat. The terms
that a fused op gives have more bits. Their sums are as often exact in float64, which costs one launch.
"""

import torch
from torch import fx

from .. import torch_private as private
from . import sizes
from .trace import aten_name, is_fused

_MOST_ELEMENTS = 1 << 18  # of a table or of its terms. Of more sums, some are not exact under Inductor either.
_ORDERED_IN_EAGER = ("embedding_dense_backward", "index_put", "_index_put_impl")


def widen_table_sums(joint: fx.Graph) -> None:
    if not any(map(is_fused, joint.nodes)):
        return
    for node in list(filter(_is_small_table_sum, joint.nodes)):
        with joint.inserting_before(node):
            operands = {x: _cast(x, torch.float64, node) if _is_float32(x) else x for x in node.all_input_nodes}
            total = joint.node_copy(node, operands.__getitem__)
            total.meta["val"] = node.meta["val"].double()
            node.replace_all_uses_with(_cast(total, torch.float32, node))
        joint.erase_node(node)


def _is_small_table_sum(node: fx.Node) -> bool:
    accumulates = "index_put" in aten_name(node.target) and any(node.args[3:])  # as the masked one always does
    if not (accumulates and private.runs_in_backward(node) and _is_float32(node)):
        return False
    counts = (sizes.example(x.meta["val"].numel()) for x in node.all_input_nodes)
    is_ordered = aten_name(node.meta.get("original_aten")) in _ORDERED_IN_EAGER
    return is_ordered and all(n is not None and n <= _MOST_ELEMENTS for n in counts)


def _is_float32(node: fx.Node) -> bool:
    return bool(node.meta["val"].dtype == torch.float32)


def _cast(x: fx.Node, dtype: torch.dtype, like: fx.Node) -> fx.Node:
    cast = like.graph.call_function(torch.ops.prims.convert_element_type.default, (x, dtype))
    cast.meta = like.meta | {"val": x.meta["val"].to(dtype)}
    return cast
