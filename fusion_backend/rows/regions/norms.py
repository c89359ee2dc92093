"""Lets a region give the statistics of a batch or group norm after a wide layer. Inductor then only applies them.

A layer norm is left whole: Inductor's kernel for it keeps each row on the chip, so no pass would be saved.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...expression.functions import named_arguments
from ...graph import sizes
from ...graph.trace import TensorMeta
from ...index.terms import Term
from ...match.search import Search
from ...runtime.snapshot import write_back
from ..across import MOMENTS_RUN, joined_moments, moments_by_group
from ..ir import ANY, Emitter, Value
from .builder import Member
from .sums import is_wide

FEWEST_ELEMENTS = 1 << 21  # below which the launch that joins the moments takes as long as the pass that is saved

_NORMS = torch.ops.aten.batch_norm.default, torch.ops.aten.group_norm.default


class Norm(NamedTuple):
    node: fx.Node
    source: Value

    @property
    def arguments(self) -> dict[str, Any]:
        op: Any = self.node.target
        return named_arguments(op, self.node.args, self.node.kwargs)

    def emit_moments(self, emitter: Emitter) -> Value:
        size = 1 if "num_groups" in self.arguments else MOMENTS_RUN
        shape = ANY, 2 * self.source.width * size // MOMENTS_RUN
        return emitter.emit("moments", [self.source], torch.float32, shape, size=size)

    def apply(self, moments: Tensor, tensors: Mapping[fx.Node, Tensor]) -> Tensor:
        """Does what the model's call does. This is traced."""
        given: Any = fx.map_arg(self.arguments, tensors.__getitem__)
        x, means, variances = given["input"], moments[:, ::2], moments[:, 1::2]
        if groups := given.get("num_groups"):
            mean, variance = moments_by_group(means, variances, groups, x.shape[1])
        else:
            mean, variance = joined_moments(means, variances, dim=0)
        if given.get("running_mean") is not None:
            for name, new in (("running_mean", mean), ("running_var", variance + variance / (x.shape[0] - 1))):
                write_back(given[name], (1 - given["momentum"]) * given[name] + given["momentum"] * new)
        y = (x - mean) * (variance + given["eps"]).rsqrt()
        y = y if given["weight"] is None else y * given["weight"]
        return y if given["bias"] is None else y + given["bias"]


def norms_of(term: Term, member: Member, device: torch.device, search: Search) -> Iterator[Norm]:
    """The calls that read this output as the matrix that it is in the region."""
    if not (is_wide(member.value) and member.value.dtype == torch.float32 and member.value.has_rows):
        return
    for holder in term.holders:
        dims = [[holder.dims[axis] for axis in axes] for axes in (member.rows, member.columns)]
        is_intact = len(search.schedule.writes[holder.meta.storage]) == holder.version
        if dims == [[-2], [-1]] and len(holder.meta.shape) == 2 and holder.meta.device == device and is_intact:
            calls = (x for x in holder.node.users if x.target in _NORMS and x.args[:1] == (holder.node,))
            yield from (norm for node in calls if _fits(norm := Norm(node, member.value), term, search))


def _fits(norm: Norm, term: Term, search: Search) -> bool:
    node, given, meta, stretch = norm.node, norm.arguments, search.trace.meta, search.schedule.stretch
    if node in search.replaced or not node.users or stretch[node] != stretch[term.node] or meta[node].requires_grad:
        return False
    x, *others = tensors = [meta[each] for each in given.values() if isinstance(each, fx.Node)]
    if not all(isinstance(each, TensorMeta) and each.dtype == torch.float32 for each in tensors):
        return False
    if any(len(each.shape) != 1 for each in others) or len({each.storage for each in tensors}) < len(tensors):
        return False
    rows, width = sizes.size_hint(x.shape[0]), norm.source.width
    if rows * width < FEWEST_ELEMENTS:
        return False
    if "num_groups" in given:
        return bool(width % (given["num_groups"] * MOMENTS_RUN) == 0)
    tracks_alike = (given["running_mean"] is None) == (given["running_var"] is None)
    return given["training"] and tracks_alike and not sizes.is_dynamic(x.shape[0]) and rows % MOMENTS_RUN == 0
