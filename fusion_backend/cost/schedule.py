"""Predicts the kernels that Inductor makes of a graph: what each reads, computes and writes."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ..graph.ownership import is_view, owner
from ..graph.trace import aten_name
from ..runtime.ops import planner_of
from .libraries import is_library_call
from .passes import Joint, bytes_of, tensors_of

_REDUCTIONS = ("sum", "mean", "var", "var_mean", "amax", "amin", "max", "min", "prod", "_softmax", "_log_softmax")
_SCANS = ("cumsum", "cumprod")
# Each is a kernel that writes to a copy of its first argument.
_SCATTERS = ("scatter", "scatter_add", "scatter_reduce", "index_put", "index_reduce")
_LOOKUPS = ("embedding", "index", "index_select")  # which read no more of their first argument than they give
_MOST_CALLS, _MOST_READS = 30, 8  # behind a value that Inductor computes again for each of its users
_LONG_ROW, _LONG_COLUMN, _FEW_SUMS = 1 << 13, 256, 1 << 13  # from which on it splits a sum among thread blocks


@dataclass(eq=False)
class Step:
    """A call of a library or of a kernel op, or else a kernel that Inductor generates."""

    call: fx.Node | None
    backward: bool
    reads: dict[fx.Node, int]  # the bytes of each
    writes: list[fx.Node]
    elements: int = 0  # that a generated kernel loops over
    computes: set[fx.Node] = field(default_factory=set)
    sums: int = 0  # how many results each of its reductions has
    splits: bool = False  # whether a second launch finishes those
    scattered: bool = False  # whether their terms lie in several runs
    holds_rows: bool = True  # whether it can go on with their results in the same loop

    @property
    def written_bytes(self) -> int:
        return sum(bytes_of(x) for node in self.writes for x in tensors_of(node))

    @property
    def moved_bytes(self) -> int:
        return sum(self.reads.values()) + self.written_bytes

    @property
    def pools(self) -> bool:
        return any(map(_pools, self.computes))

    @property
    def reductions(self) -> int:
        return sum(map(_reduces, self.computes))


def steps(joint: Joint) -> list[Step]:
    return _Scheduler(joint).steps


class _Scheduler:
    def __init__(self, joint: Joint) -> None:
        self.steps: list[Step] = []
        self._joint, self._writers = joint, dict[fx.Node, int]()
        self._inlined: dict[fx.Node, tuple[dict[fx.Node, int], set[fx.Node]]] = {}  # with its reads and its calls
        readers = (x for x in joint.graph.nodes if x.op == "output" or _is_opaque(x) or _pools(x))
        self._in_memory = {owner(x) for node in readers for x in node.all_input_nodes}
        self._in_memory |= {x for y in joint.graph.nodes if _scatters(y) for x in (y, owner(y.all_input_nodes[0]))}
        self._saved = joint.saved
        for node in joint.graph.nodes:
            if node.op == "call_function" and node.target is not operator.getitem and not is_view(node):
                self._add(node)

    def _add(self, node: fx.Node) -> None:
        if aten_name(node.target).startswith(("empty", "new_empty")):
            return
        reads, computes = dict[fx.Node, int](), {node}
        for x in node.all_input_nodes:
            inlined = self._inlined.get(owner(x))
            ends = (x, node) if aten_name(node.target) in _LOOKUPS and x is node.args[0] else (x,)
            reads |= inlined[0] if inlined else {owner(x): min(sum(map(bytes_of, tensors_of(y))) for y in ends)}
            computes |= inlined[1] if inlined else set()
        items = [x for x in node.users if x.target is operator.getitem]
        step = Step(node if _is_opaque(node) else None, node in self._joint.backward, reads, items or [node])
        if step.call is None:
            if not items and not self._is_stored(node, step, len(computes)):
                self._inlined[node] = reads, computes
                return
            _describe_loop(step, node, computes)
        self._writers |= dict.fromkeys(step.writes, self._place(step))

    def _is_stored(self, node: fx.Node, step: Step, calls: int) -> bool:
        is_cheaper_saved = node in self._saved and sum(step.reads.values()) > 3 * step.written_bytes
        is_long = calls > _MOST_CALLS or len(step.reads) > _MOST_READS
        return node in self._in_memory or _reduces(node) or _pools(node) or is_cheaper_saved or is_long

    def _place(self, step: Step) -> int:
        """Adds the step to the first kernel that can take it, or else as a new one."""
        first = max((self._writers.get(x, 0) for x in step.reads), default=0)
        for i, kernel in enumerate(self.steps[first:], first) if step.call is None else ():
            if _can_join(kernel, step):
                kernel.reads |= {x: size for x, size in step.reads.items() if x not in kernel.writes}
                kernel.writes += step.writes
                kernel.computes |= step.computes
                kernel.sums, kernel.splits = kernel.sums or step.sums, kernel.splits or step.splits
                kernel.scattered |= step.scattered
                kernel.holds_rows &= step.holds_rows
                return i
        self.steps.append(step)
        return len(self.steps) - 1


def _describe_loop(step: Step, node: fx.Node, computes: set[fx.Node]) -> None:
    step.computes, step.elements = computes, max((x.numel() for x in tensors_of(node)), default=0)
    if not _reduces(node):
        return
    (source,) = tensors_of(node.all_input_nodes[0])
    keeps_rows = ("softmax" in aten_name(node.target) or aten_name(node.target) in _SCANS) and source.numel() > 1
    step.sums, step.elements = (
        max(1, source.numel() // source.shape[-1] if keeps_rows else step.elements),
        source.numel(),
    )
    terms = step.elements // step.sums
    dims: Any = node.args[1] if len(node.args) > 1 and source.dim() else None
    strides = [source.stride()[x] for x in dims if source.shape[x] > 1] if isinstance(dims, list | tuple) else []
    # A group norm's images are channels-last in a graph with convolutions, whatever their layout in the model.
    images = (x for read in step.reads for x in tensors_of(read) if x.dim() == 4 and x.numel() == step.elements)
    step.scattered = bool(strides) and 0 not in dims and any(terms >= x.shape[2] * x.shape[3] > 1 for x in images)
    is_inner = all(stride < terms for stride in strides) and not step.scattered
    step.splits = step.sums < _FEW_SUMS and terms >= (_LONG_ROW if is_inner or step.scattered else _LONG_COLUMN)
    step.holds_rows = is_inner and not step.splits


def _can_join(kernel: Step, step: Step) -> bool:
    results = step.reads.keys() & kernel.writes
    if kernel.call or kernel.backward != step.backward or step.pools or (kernel.pools and step.sums):
        return False
    if results and any(map(_scatters, kernel.computes | step.computes)):
        return False
    if results and not step.sums and step.elements == kernel.sums:  # it finishes the sums
        return True
    shares = results or any(step.reads[x] >= step.elements for x in step.reads.keys() & kernel.reads.keys())
    waits = not kernel.holds_rows and any(sum(map(torch.numel, tensors_of(x))) < kernel.elements for x in results)
    same_sums = not (kernel.sums and step.sums) or kernel.sums == step.sums
    return bool(shares) and step.elements == kernel.elements and same_sums and not waits


def _is_opaque(node: fx.Node) -> bool:
    return is_library_call(node) or planner_of(node.target) is not None


def _pools(node: fx.Node) -> bool:
    return "pool" in aten_name(node.target)


def _reduces(node: fx.Node) -> bool:
    return aten_name(node.target) in _REDUCTIONS + _SCANS


def _scatters(node: fx.Node) -> bool:
    return aten_name(node.target) in _SCATTERS
