"""Estimates the GPU time and the memory of a graph's two passes, whether it has fused ops or not.

The constants are fitted to an H200, as docs/cost.md describes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from ..expression.functions import all_arguments
from ..graph.trace import aten_name, storage_of, storages_of
from ..runtime.ops import Planner, on_meta, planner_of
from ..runtime.plan import Launch
from ..torch_private import tree_map_only
from . import libraries
from .cards import Card
from .libraries import overlapped
from .passes import Joint, bytes_of, tensors_of
from .schedule import Step, steps

LAUNCH_CYCLES = 1750.0

# The cycles of Inductor's kernels for each element: of a sum, a variance and a pool, and for any call.
_SUM_CYCLES, _VARIANCE_CYCLES, _POOL_CYCLES, _CALL_CYCLES = 0.15, 0.3, 0.26, 0.03
_SCATTERED = 2.0  # how much longer a reduction takes whose terms lie in short runs, as a group's do channels-last
_ROW_START_CYCLES, _COLUMN_START_CYCLES = 700.0, 1500.0  # of a kernel's first reduction
_NEXT_REDUCTION_CYCLES = 180.0

# How far off each kind of estimate often is, and a time that was measured outside the model, on made-up values.
_LIBRARY_ERROR, _OUR_ERROR, _GENERATED_ERROR, _TIMED_ERROR = 0.25, 0.25, 0.15, 0.05
_MISSED_MICROSECONDS = 4.0  # two small kernels, which the code between fused parts may need beyond its estimate


class Part(NamedTuple):
    """A step's time, and how far off that may be."""

    microseconds: float
    error: float
    call: fx.Node | None = None  # which could be timed instead
    launches: Sequence[Launch] = ()  # if that is a kernel op
    scratch_bytes: int = 0
    is_least: bool = False  # whether the call may take many times as long


class Estimate(NamedTuple):
    parts: Sequence[Part]
    peak_bytes: int  # in training, and else 0

    @property
    def microseconds(self) -> float:
        return sum(part.microseconds for part in self.parts)

    @property
    def error(self) -> float:
        return sum(part.error for part in self.parts)

    @property
    def bounded_calls(self) -> list[list[tuple[int, ...]]]:
        """For each call that has only a lower bound, the strides of its tensors."""
        calls = (part.call for part in self.parts if part.call and part.is_least)
        return [[y.stride() for x in call.all_input_nodes for y in tensors_of(x)] for call in calls]

    def timed(self, times: Callable[[Part], float | None]) -> "Estimate":
        """With the time in the place of each part for which there is one."""
        pairs = ((part, times(part)) for part in self.parts)
        return self._replace(parts=[part if time is None else Part(time, _TIMED_ERROR * time) for part, time in pairs])


def estimate(joint: Joint, card: Card, protected: Sequence[fx.Node] = ()) -> Estimate:
    """The `protected` inputs are copied for the backward pass, by the rules of safety."""
    schedule = steps(joint)
    parts = [_part(step, joint, card) for step in schedule]
    # A convolution's images and filters are copied to channels-last, unless Inductor computes them anyway.
    # That is a part of the first call that reads them, as it is when cuDNN makes the copy.
    calls = [(i, step) for i, step in enumerate(schedule) if step.call and libraries.convolves(step.call)]
    readers = {x: i for i, step in reversed(calls) for x in step.reads.keys() - joint.foldable}
    copies = {x: i for x, i in readers.items() if x.op == "placeholder" and _is_channels_first(x)}
    for x, i in copies.items():
        parts[i] = parts[i]._replace(microseconds=parts[i].microseconds + _copying([x], card))
    peak = _peak_bytes(schedule, parts, joint) + sum(map(_stored_bytes, (*copies, *protected)))
    protecting = [Part(_copying(protected, card), 0.0)] if protected else []
    return Estimate([*parts, *protecting], peak if joint.backward else 0)


def _copying(nodes: Sequence[fx.Node], card: Card) -> float:
    return card.rates.spending(LAUNCH_CYCLES) + card.rates.moving(2 * sum(map(_stored_bytes, nodes)))


def in_parts(unfused: Estimate, parts: Sequence[tuple[Estimate, Estimate]]) -> Estimate:
    """Of a graph of which only some parts are fused. Each comes fused and unfused."""
    rest = max(0.0, unfused.microseconds - sum(theirs.microseconds for _, theirs in parts))
    fused = (part for ours, _ in parts for part in ours.parts)
    return Estimate([*fused, Part(rest, _GENERATED_ERROR * rest + min(rest, _MISSED_MICROSECONDS))], unfused.peak_bytes)


def _part(step: Step, joint: Joint, card: Card) -> Part:
    if step.call is None:
        time = _generated(step, card)
        ends = (x for x in (*step.reads, *step.writes) if x in joint.foldable and not _reduces_a_part(step, x))
        folded = max(map(_stored_bytes, ends), default=None)
        if folded is not None:  # into a neighbour, which then takes no launch of its own and stores nothing
            saved = _traffic(step, card) * 2 * folded / max(1, step.moved_bytes)
            time = max(0.0, time - card.rates.spending(LAUNCH_CYCLES) - saved)
        return Part(time, _GENERATED_ERROR * time)
    if planner := planner_of(step.call.target):
        return _kernel_op(step.call, planner, card)
    time = libraries.microseconds(step.call, card)
    if libraries.convolves(step.call):
        # It is mostly the same call in both forms. Only in 3-D does Inductor make it as it is written, layout and all.
        is_timeable = aten_name(step.call.target) == "convolution" and step.call.meta["val"].dim() == 5
        return Part(time, 0.0, step.call if is_timeable else None, is_least=is_timeable)
    # Attention is not timed: its backward pass is only defined on what its forward pass saved.
    return Part(time, _LIBRARY_ERROR * time, step.call if libraries.multiplies(step.call) else None)


def _reduces_a_part(step: Step, node: fx.Node) -> bool:
    """That takes a loop of its own. PyTorch 2.11 differentiates a `cumprod` with two for each of its columns."""
    return bool(step.sums) and step.elements < sum(x.numel() for x in tensors_of(node))


def _kernel_op(call: fx.Node, planner: Planner, card: Card) -> Part:
    values: Any = fx.map_arg((call.args, call.kwargs), lambda x: x.meta["val"])
    arguments = tree_map_only(Tensor, on_meta, all_arguments(call.target, *values))  # type: ignore[arg-type]
    outputs = planner.fake(*arguments)
    launches = [x for x in planner.plan(card.gpu, outputs, *arguments) if all(x.grid)]
    given = storages_of((arguments, outputs))
    used = {storage_of(x): x.untyped_storage().nbytes() for y in launches for x in _tensors(y)}
    time = sum(_launched(x, card) for x in launches)
    timeable = None if any(x.checks_index for x in launches) else call
    return Part(time, _OUR_ERROR * time, timeable, launches, sum(size for x, size in used.items() if x not in given))


def _generated(step: Step, card: Card) -> float:
    has_variance = any(aten_name(x.target).startswith("var") for x in step.computes)
    each = _VARIANCE_CYCLES if has_variance else _SUM_CYCLES if step.sums else _POOL_CYCLES * step.pools
    each = each * _SCATTERED**step.scattered + _CALL_CYCLES * len(step.computes)
    pooled = (x.numel() for node in step.reads for x in tensors_of(node) if step.pools)
    computed = card.rates.spending(each * max([step.elements, *pooled]) / card.gpu.multiprocessors)
    start = LAUNCH_CYCLES + (_ROW_START_CYCLES if step.holds_rows else _COLUMN_START_CYCLES) * bool(step.sums)
    waits = start * (1 + step.splits) + _NEXT_REDUCTION_CYCLES * max(0, step.reductions - 1)
    return card.rates.spending(waits) + overlapped(_traffic(step, card), computed)


def _traffic(step: Step, card: Card) -> float:
    """Only Inductor's pointwise kernels are quick enough to gain from L2."""
    return card.rates.moving(step.moved_bytes) if step.sums or step.pools else card.moving_recent(step.moved_bytes)


def _is_channels_first(node: fx.Node) -> bool:
    return any(x.dim() > 2 and x.shape[1] > 1 and x.stride(1) != 1 for x in tensors_of(node))


def _launched(launch: Launch, card: Card) -> float:
    moved = {(storage_of(x), x.storage_offset()): bytes_of(x) for x in _tensors(launch)}
    work, rates = launch.work, card.rates
    products = 2e-6 * card.gpu.multiprocessors * (work.tf32_products / rates.tf32 + work.half_products / rates.half)
    busy = overlapped(card.rates.moving(sum(moved.values())), max(products, card.rates.spending(work.cycles)))
    return card.rates.spending(LAUNCH_CYCLES) + busy


def _peak_bytes(schedule: Sequence[Step], parts: Sequence[Part], joint: Joint) -> int:
    """The most that is allocated at once, beyond the inputs. Outputs stay, and each other value until its last use."""
    last_use = {x: i for i, step in enumerate(schedule) for x in step.reads}
    last_use |= dict.fromkeys(joint.outputs, len(schedule))
    alive, peak = dict[fx.Node, int](), 0
    for i, (step, part) in enumerate(zip(schedule, parts, strict=True)):
        alive |= {x: _stored_bytes(x) for x in step.writes}
        peak = max(peak, sum(alive.values()) + part.scratch_bytes)
        alive = {x: size for x, size in alive.items() if last_use.get(x, i) > i}
    return peak


def _tensors(launch: Launch) -> Iterator[Tensor]:
    return (x for x in launch.arguments if isinstance(x, Tensor))


def _stored_bytes(node: fx.Node) -> int:
    return sum(map(bytes_of, tensors_of(node)))
