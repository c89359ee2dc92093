"""Lists the launches of a scan: a chain kernel with a loop around its steps, and others for what can leave the loop."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from fusion_backend.pattern import Gpu, Launch, Value
from fusion_backend.rows.scan import Scan
from fusion_backend.rows.scan_parts import hoisted, sunk

from ..common.checks import Refusal
from ..common.sizes import fragments_in
from ..common.tensors import scratch
from . import choices
from .chain import Chain, ChainKernel, fitting
from .ensemble import Ensemble
from .layout import Layout
from .precision import FINE_FLOAT32, PRECISIONS
from .steps import MAX_WIDTH, Body, lower
from .turns import Loop

_MOST_NUMBERS = 12_000  # that fit in constant memory beside a kernel's other tables
_MOST_TURNS = 65535  # of a grid's third dim
_LAUNCH_FRAGMENTS = 200  # along the sums of products, that one warp works through in the time of a launch


def lowered(scan: Scan) -> Body:
    """Raises a `Refusal` unless a chain kernel has all that the scan needs."""
    body, on_chip = lower(scan.body), set(scan.on_chip)
    if (width := max(step.width for step in body.steps)) > MAX_WIDTH:
        raise Refusal(f"width {width} is above the limit of {MAX_WIDTH} for a loop")
    if scan.turns > _MOST_TURNS or scan.turns * len(scan.constants) > _MOST_NUMBERS:
        raise Refusal(f"a loop has at most {_MOST_TURNS} turns, and {_MOST_NUMBERS} numbers that differ by turn")
    if scan.body.ensemble and scan.body.find("rand"):
        raise Refusal("the loop of an ensemble draws no noise")
    for each in scan.body.instructions:
        is_widened = any(x in each.operands and x.shape != each.result.shape for x, _ in scan.carries)
        if not each.result.has_rows or not each.result.is_matrix:
            raise Refusal("in a scan, each value is one matrix with rows")
        if is_widened or (each.op != "map" and not on_chip.isdisjoint(each.operands)):
            raise Refusal("only a map of its own width reads a carry, and only a map a constant")
    return body


def shape_of(scan: Scan, x: Value, rows: int, by_turn: bool) -> tuple[int, ...]:
    """In an ensemble, each network has a part of every tensor."""
    return (scan.turns,) * by_turn + scan.body.networks(x) + x.sized(rows)


def empty_outputs(scan: Scan, like: Tensor, rows: int) -> list[Tensor]:
    shapes = (shape_of(scan, x, rows, by_turn=i >= len(scan.finals)) for i, x in enumerate(scan.outputs))
    return [like.new_empty(shape, dtype=x.dtype) for x, shape in zip(scan.outputs, shapes, strict=True)]


def launches(
    gpu: Gpu, scan: Scan, inputs: Sequence[Tensor], rows: int, outputs: Sequence[Tensor], typical: int | None
) -> list[Launch]:
    """`typical` is as for a row program."""
    ensemble = Ensemble(scan.body.ensemble)

    def first(x: Value, tensor: Tensor, by_turn: bool) -> Tensor:
        return ensemble.first(
            tensor.transpose(0, 1) if by_turn and scan.body.ensemble else tensor, len(x.shape) + by_turn
        )

    finals = {x: first(x, tensor, False) for x, tensor in zip(scan.finals, outputs, strict=False)}
    given = zip((*scan.inputs, *scan.stacks), (*inputs, *outputs[len(finals) :]), strict=True)
    tensors = {x: first(x, tensor, x in scan.varying or x in scan.stacks) for x, tensor in given}
    own = ensemble.share_of(gpu)
    parts = _parts(own, scan, typical or rows) if rows else []
    for x in (x for part in parts for x in part.stacks if x not in tensors):
        tensors[x] = scratch(scan.turns, *x.sized(rows), dtype=x.dtype)
    return ensemble.launches(gpu, [x for part in parts for x in _launches(own, part, tensors, finals, rows, typical)])


def _parts(gpu: Gpu, scan: Scan, rows: int) -> list[Scan]:
    """The scans to run in its place. With few rows, what can leave the loop finds idle multiprocessors."""

    def depth(loop: Scan) -> int:
        steps, widths = lower(loop.body).steps, {x.number: x.width for x in loop.body.values}
        return sum(fragments_in(widths[product.value]) for step in steps for product in step.products)

    def pays(whole: Scan, loop: Scan) -> bool:
        return choices.has_few_rows(gpu, rows) and scan.turns * (depth(whole) - depth(loop)) > _LAUNCH_FRAGMENTS

    first, loop = cut if scan.carries and (cut := hoisted(scan)) and pays(scan, cut[1]) else (None, scan)
    loop, last = cut if loop.carries and (cut := sunk(loop)) and pays(loop, cut[0]) else (loop, None)
    return [x for x in (first, loop, last) if x and x.outputs]


def _launches(
    gpu: Gpu,
    scan: Scan,
    tensors: Mapping[Value, Tensor],
    finals: Mapping[Value, Tensor],
    rows: int,
    typical: int | None,
) -> list[Launch]:
    body, by_turn = lowered(scan), {x: tensors[x] for x in (*scan.varying, *scan.stacks)}
    seeds = {each.result: tensors[each.operands[0]] for each in scan.body.find("rand")}
    known = {x: tensors[x] for x in scan.inputs} | seeds | {x: tensor[0] for x, tensor in by_turn.items()}
    values = {x.number: known[x] if x in known else scratch(*x.sized(rows), dtype=x.dtype) for x in scan.body.values}
    loop = Loop(
        scan.turns,
        scan.reverse,
        {x.number: tensor.stride(0) for x, tensor in by_turn.items()},
        scan.carries,
        {x.number for x in scan.zeroed},
        {x.number: numbers for x, numbers in scan.constants},
        {x.number: finals[x] for x in scan.finals},
    )

    own, tuned = replace(gpu, multiprocessors=max(1, gpu.multiprocessors // loop.parallel_turns)), typical or rows
    # The coarser float32 has seven times eager's error in a recurrent cell.
    precision = FINE_FLOAT32 if body.precision == "float32" else PRECISIONS[body.precision]
    chain = Chain(precision, rows, typical, body.steps, values, {x.number for x in scan.stacks}, loop=loop)
    is_tied = all(product.weight not in loop.strides for step in body.steps for product in step.products)

    def first(layouts: Iterable[Layout]) -> ChainKernel | None:
        return fitting(own, chain, (x for x in layouts if is_tied or not (x.resident or x.packed)))

    kinds = choices.looping_layouts(own, tuned, body.steps) if scan.carries and choices.has_few_rows(own, tuned) else ()
    fastest = min(filter(None, map(first, kinds)), key=lambda kernel: kernel.work().cycles, default=None)
    if kernel := fastest or first(choices.plain_layouts(own, precision, tuned, body.steps)):
        return kernel.launches()
    raise Refusal("a turn has more values alive at once than shared memory holds")
