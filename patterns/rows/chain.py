"""Writes the program of a chain kernel: cuda_kernels/rows/chain.cuh has the calls that it is made of."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu, Launch, Work

from ..common.sizes import RESERVED_BYTES, WARP, ceil_div, fragments_in
from ..common.tensors import scratch
from . import warpgroup
from .code_size import is_outlined
from .layout import Layout, patch_shape
from .precision import FRAGMENT_BYTES, Precision
from .sinks import Sink
from .slots import BY_COLUMNS, Slots
from .source import Source
from .steps import Factors, Step, WeightGrad
from .strips import ResidentStrips, StreamedStrips
from .turns import Loop, TurnWriter
from .weights import Given, Resident, Streamed, Weights
from .work import ChainSizes, chain_work, loop_work, warpgroup_work

_REGISTER_LIFE = 2  # a value that is read more steps later than this waits in shared memory
_SMALL_SHARE = 4  # fragments. A warpgroup keeps a larger value in registers only for the next step.
_EXCHANGE_BYTES = 128  # at the start of a cluster's shared memory


@dataclass(frozen=True)
class Chain:
    """Steps over the same rows, and weight gradients to sum on the chip.

    `values` has a tensor for each value. The kernel reads those that its steps do not compute, and writes `stored`.
    """

    precision: Precision
    rows: int
    typical: int | None  # the rows that it is tuned for, if their number is dynamic
    steps: Sequence[Step]
    values: Mapping[int, Tensor]
    stored: Collection[int]
    weight_grads: Sequence[tuple[WeightGrad, Tensor]] = ()
    sinks: Sequence[Sink] = ()
    first_row: int = 0  # among those of the whole op
    loop: Loop | None = None

    @property
    def span(self) -> range:
        return range(self.first_row, self.first_row + self.rows)


class Partials(NamedTuple):
    """Copies of a result that are still to be added up. Each row of the stack is laid out like the result."""

    stack: Tensor
    typical: int  # the number of copies that their sum is tuned for
    result: Tensor


class ChainKernel:
    """A chain in one layout. Each weight gradient is left as the copies in `partials`."""

    def __init__(self, gpu: Gpu, chain: Chain, layout: Layout) -> None:
        self._gpu, self._chain, self._layout, self._source = gpu, chain, layout, Source(chain.typical is not None)
        self._turns = TurnWriter(chain.loop, layout, chain.values, self._source) if chain.loop else None
        self._members: list[str] = []
        self._body: list[str] = []
        self._consuming: list[str] = [] if layout.consumer_warps else self._body
        self._ending: list[str] = []
        self._born = {x: i for i, step in enumerate(chain.steps) for x in step.results}
        weight_grads = sorted((grad for grad, _ in chain.weight_grads), key=self._due, reverse=True)
        self._summed = {x: self._due(grad) for grad in weight_grads for x in grad.values}  # with the first such step
        self._loaded = {x: i for x, i in self._summed.items() if x not in self._born}
        self._pending: list[tuple[int, list[int]]] = []  # steps, with their values that are only in registers yet
        self._slot_reads = self._plan_slot_reads()
        self._prefetched: set[int] = set()
        self._parked: list[int] = []
        self._cast: set[int] = set()  # to factors in registers, on their way to shared memory
        self.partials: list[Partials] = []
        self._grad_registers = 0
        self._blocks, self._typical_blocks = (layout.blocks(gpu, n) for n in (chain.rows, chain.typical or chain.rows))

        self._batches = {x: self._batch(x) for step in chain.steps if self._is_together(step) for x in step.products}
        self._weights = self._place_weights()
        limit = (gpu.shared_bytes + RESERVED_BYTES) // layout.blocks_per_sm - RESERVED_BYTES
        self._twins_at = cycle([self._weights.end, self._weights.end + layout.twins_bytes])
        self._row_sums_at = self._weights.end + 2 * layout.twins_bytes
        row_sums = layout.row_sums_bytes if any(step.row_op for step in chain.steps) else 0
        repeats = layout.persistent or bool(chain.loop and chain.loop.carries)
        self._slots = Slots(range(self._row_sums_at + row_sums, limit), layout, self._write_barrier, repeats)
        results = {result: grad for grad, result in chain.weight_grads}  # the uses of a weight share an accumulator
        sums = {result: list(self._declare_weight_grad(grad, result)) for result, grad in results.items()}
        self._sums = [(grad, sums[result]) for grad, result in chain.weight_grads]
        for i, step in enumerate(chain.steps):
            self._write_step(i, step)
        self.fits = self._slots.end <= gpu.shared_bytes and self._grad_registers <= layout.grad_registers

    def launches(self) -> list[Launch]:
        layout, loop = self._layout, self._chain.loop
        others = layout.consumer_warps + layout.staging_warps
        shape = layout.warp_rows, layout.warp_columns, layout.row_fragments, others, layout.cluster, layout.twins
        barrier = ["Layout::start();"] * bool(self._weights.staging or layout.cluster > 1)
        body = self._turns.around(self._body) if self._turns else self._body
        methods = {
            "stage_weights(const Tensors& t)": [*self._weights.staging, *barrier],
            "run(const Tensors& t, const Layout c)": [*self._weights.opening, *body],
            "run_consumer_warp()": self._consuming if layout.consumer_warps else [],
            "store_weight_grads(const Tensors& t)": self._ending,
        }
        config = self._source.config(self._chain.rows)
        config.define(
            Layout=f"Chain<{self._chain.precision.type}, {', '.join(map(str, shape))}, {int(layout.batch > 0)}>",
            kBlocksPerSm=layout.blocks_per_sm,
        )
        if layout.cluster > 1:
            config.macros(CLUSTER=f"__cluster_dims__({layout.cluster}, 1, 1)")
        shares = dict.fromkeys(layout.share(step.width) for step in self._chain.steps if self._is_together(step))
        config.write(*(x for share in shares for x in warpgroup.instructions(self._chain.precision, share)))
        with config.struct("Program"):
            config.write(*self._weights.members, *self._members)
            for head, body in methods.items():
                # In a call, a warpgroup's products would wait for one another, and members would lie in memory.
                config.function(f"void {head}", body, forced=bool(layout.batch or self._members))
        kernel = config.kernel("rows/chain.cu", "linear_chain", native=layout.batch > 0)
        sizes = (self._blocks, 1, loop.parallel_turns) if loop else (self._blocks,), layout.warps * WARP
        own = Launch(kernel, *sizes, config.arguments, self._slots.end, self.work(), self._source.checks_index)
        return [*self._weights.launches(), own]

    def work(self) -> Work:
        chain = self._chain
        depths = list(map(self._depth, chain.steps))
        weight_bytes = sum(x.factor(chain.values[x.weight]).nbytes for step in chain.steps for x in step.products)
        pairs = ((grad.left, x) for grad, _ in chain.weight_grads for x in grad.right)
        gradients = sum(fragments_in(self._width(a)) * fragments_in(self._width(b)) for a, b in pairs)
        outside = {x for step in chain.steps for x in step.reads}.difference(self._born)
        moved = (x for x in (*outside, *self._born.keys() & chain.stored) if chain.values[x].dim() == 2)
        reduced = sum(sink.stores(self._gpu) * fragments_in(sink.value.width) for sink in chain.sinks)
        fragments = reduced + sum(fragments_in(self._width(x)) for x in (*moved, *self._parked))
        sizes = ChainSizes(depths, weight_bytes, gradients, fragments)
        if self._layout.batch:
            return warpgroup_work(self._gpu, chain.precision, self._layout, chain.rows, chain.steps, sizes)
        once = chain_work(self._gpu, chain.precision, self._layout, chain.rows, chain.steps, sizes)
        if not (chain.loop and chain.loop.carries):
            return once
        barriers = self._body.count("c.sync();")
        return loop_work(once, chain.precision, self._layout, chain.steps, depths, chain.loop.turns, barriers)

    def _write_barrier(self) -> None:
        if self._layout.consumer_warps:
            self._body.append("meet();")
            self._consuming.append("meet();")
        else:
            self._body.append("c.sync();")

    def _width(self, value: int) -> int:
        return self._chain.values[value].shape[1]

    def _depth(self, step: Step) -> int:
        return sum(fragments_in(self._width(x.value)) for x in step.products)

    def _due(self, grad: WeightGrad) -> int:
        """The step after which the weight gradient is summed."""
        if self._layout.branchless and not grad.right and grad.left not in self._born:
            # The sum of an input waits for a product with it, and needs no barrier of its own.
            return min(
                (self._due(t) for t, _ in self._chain.weight_grads if t.left == grad.left and t.right), default=0
            )
        return max(self._born.get(x, 0) for x in grad.values)

    def _plan_slot_reads(self) -> set[tuple[int, int]]:
        """The values that are read from shared memory, with the time: 2 i in step i, and 2 i + 1 after it."""
        reads = {(x, 2 * self._due(t) + 1) for t, _ in self._chain.weight_grads for x in t.values}
        for i, step in enumerate(self._chain.steps):
            for x in filter(self._born.__contains__, step.reads):
                across_warps = self._layout.owners > 1 and any(product.value == x for product in step.products)
                is_large = self._layout.batch and self._layout.share(self._width(x)) > _SMALL_SHARE
                is_late = i - self._born[x] > (1 if x in self._summed or is_large else _REGISTER_LIFE)
                if across_warps or x in step.column_sources or (is_late and not self._is_held(x)):
                    reads.add((x, 2 * i))
        return reads

    def _is_held(self, x: int) -> bool:
        """Whether a warp keeps its part in registers for as long as it is an operand."""
        return self._layout.latency_bound and self._layout.row_fragments * self._layout.share(self._width(x)) == 1

    def _reloads(self, x: int, step: int) -> bool:
        return (x, 2 * step) in self._slot_reads and not self._is_held(x)

    def _read_after(self, time: int) -> set[int]:
        return {x for x, when in self._slot_reads if when > time}

    def _factor_type(self, split: bool) -> str:
        precision = self._chain.precision
        return "float" if precision.is_split and not split else precision.type

    def _slot_type(self, value: int) -> str:
        """A value waits as a factor, so that only one warp casts it, unless another reader needs what that loses."""
        chain = self._chain
        if any(value in step.column_sources for step in chain.steps):
            return BY_COLUMNS
        operands = [step for i, step in enumerate(chain.steps) if self._reloads(value, i)]
        if chain.precision.fragment_bytes < FRAGMENT_BYTES["float"]:
            whole = any(value in step.operands for step in operands)
            whole |= any(grad.left == value and not grad.right for grad, _ in chain.weight_grads)
        else:  # the last few bits only
            whole = any(step.needs_magnitude(value) for step in operands)
        whole |= any(value in step.row_op_inputs for step in operands)
        return CUDA_TYPES[chain.values[value].dtype] if whole else self._factor_type(self._layout.split_values)

    def _place_weights(self) -> Weights:
        layout, steps = self._layout, self._chain.steps
        products = [x for step in steps if self._is_together(step) or not layout.batch for x in step.products]
        kind, start = self._factor_type(layout.split_weights), _EXCHANGE_BYTES * (layout.cluster > 1)
        given = Given(layout, products, self._chain.values, kind, self._source, self._matrix, start)
        if not layout.batch:
            return (Resident if layout.resident else Streamed if layout.packed else Weights)(given)
        if layout.resident or not products:
            return ResidentStrips(given, self._chain.precision)
        return StreamedStrips(given, self._chain.precision, self._batches, self._chain.rows)

    def _is_together(self, step: Step) -> bool:
        """Whether warpgroups multiply in it. They have one precision, and leave a finer step to their warps."""
        return bool(self._layout.batch and step.products) and self._chain.precision.of(step) == self._chain.precision

    def _batch(self, product: Factors) -> int:
        """The fragments of terms that a warpgroup multiplies at a time. From memory, as many more are on their way."""
        most = self._layout.batch if product.value in self._born else ceil_div(self._layout.batch, 2)
        return min(most, fragments_in(self._width(product.value)))

    def _declare_weight_grad(self, grad: WeightGrad, result: Tensor) -> Iterator[str]:
        """Gives, for each piece of the weight gradient, the start of the call that adds a tile to it."""
        layout, left, widths = self._layout, self._width(grad.left), [self._width(x) for x in grad.right]
        patches = [patch_shape(layout, left, right) for right in widths or [0]]
        kinds = [
            f"Layout::WeightGrad<{left}, {w}, {p.down}, {p.across}>"
            for w, p in zip(widths or [0], patches, strict=True)
        ]
        copies = max(patch.copies for patch in patches)
        self.partials.append(
            Partials(scratch(self._blocks * copies, result.numel()), self._typical_blocks * copies, result)
        )
        self._grad_registers += sum(patch.registers for patch in patches)
        result = self.partials[-1].stack.as_strided(result.shape, result.stride())
        for kind, part in zip(kinds, result.split(widths, 1) if widths else [result[None]], strict=True):
            matrix, name = self._source.matrix(part), f"grad{len(self._members)}"
            self._members.append(f"{kind} {name};")
            self._ending.append(f"{name}.store({matrix}, {result.numel()}, {copies});")
            yield f"{name}.add("

    def _matrix(self, value: int, tensor: Tensor, batch: int | None = None) -> str:
        return self._turns.matrix(value, tensor, batch) if self._turns else self._source.matrix(tensor, batch)

    def _global(self, value: int, width: int) -> str:
        tensor = self._chain.values[value].expand(self._chain.rows, width)
        matrix = self._matrix(value, tensor, batch=0)
        is_input = value not in self._born and value not in self._prefetched and not self._turns
        if self._layout.persistent and is_input and tensor.stride() == (width, 1):
            self._prefetched.add(value)
            self._body.append(f"c.prefetch_next<{width}>({matrix});")
        return matrix

    def _operand(self, step: Step, value: int) -> str:
        if repeat := dict(step.repeats).get(value):
            return self._source.repeated(self._chain.values[value], repeat, self._chain.span, step.width)
        return self._global(value, step.width)

    def _read_slot(self, value: int) -> str:
        """For a warp of the grid. Its lanes wait for one another after the writing, or in branchless code only here."""
        if self._layout.twins > 1:  # only the first has written it
            self._slots.share([value])
        if self._layout.branchless and not self._slots.is_shared(value):
            self._body.append("__syncwarp();")
        return self._slots.read(value)

    def _write_product(self, i: int, step: Step, product: Factors) -> None:
        x, depth = product.value, self._width(product.value)
        if (x, 2 * i) in self._slot_reads:
            value = self._read_slot(x)
        elif x in self._born or (self._layout.branchless and x in self._loaded and self._loaded[x] <= i):
            value = f"s{x}" if x in self._cast else f"v{x}"
        else:
            value = self._global(x, depth)
        value_bytes = 0 if x in self._born else self._chain.values[x].itemsize
        weight = self._chain.values[product.weight]
        if self._is_together(step):
            sizes = f"{step.width}, {depth}, {self._batches[product]}"
            self._body.append(f"c.multiply_add_together<{sizes}>(y{i}, {value}, {self._weights.factor(product)});")
            return
        factor = self._weights.in_place(product) if self._layout.batch else self._weights.factor(product)
        ahead = self._layout.ahead(step.width, value_bytes, weight.itemsize)
        shares = self._layout.twins if self._layout.shares_terms(self._depth(step)) else 1
        ahead = min(ahead, ceil_div(fragments_in(depth), shares))
        kind, apart = self._chain.precision.of(step).type, f", true, {shares}" * self._layout.latency_bound
        self._body.append(f"c.multiply_add<{kind}, {step.width}, {depth}, {ahead}{apart}>(y{i}, {value}, {factor});")

    def _without_tail(self, x: int, value: str) -> str:
        """Rows beyond the last must add nothing to a sum. Branchless code zeros them before the slot, not in it."""
        return f"c.without_tail<{self._width(x)}>({value})" if self._layout.branchless and x in self._summed else value

    def _is_read_across_warps(self, x: int) -> bool:
        return any(x in _across_warps(step) for step in self._chain.steps)

    def _park(self, x: int) -> None:
        """Has the value wait in global memory, where it may be stored anyway."""
        width = self._width(x)
        self._parked.append(x)
        if x in self._chain.stored:
            return self._slots.park(x, self._global(x, width))
        room = scratch(self._blocks * self._layout.tile_rows, width, dtype=self._chain.values[x].dtype)
        self._slots.park(x, matrix := f"parked({self._source.matrix(room, batch=0)})")
        self._body.append(f"c.put<{width}>({matrix}, v{x});")

    def _write_to_slot(self, x: int) -> None:
        kind, width, value = self._slot_type(x), self._width(x), f"v{x}"
        is_own = kind != BY_COLUMNS and not (self._layout.owners > 1 and self._is_read_across_warps(x))
        if self._layout.batch and is_own and not self._slots.has_room(kind, width):
            return self._park(x)
        # Beyond the last row, an input reads as zeros unless it repeats one row.
        if x in self._loaded and self._chain.values[x].expand(self._chain.rows, width).stride(0) == 0:
            value = self._without_tail(x, value)
        self._body.append(f"const auto s{x} = c.cast<{'float' if kind == BY_COLUMNS else kind}, {width}>({value});")
        if kind == self._chain.precision.type:
            self._cast.add(x)
        left = all(
            grad.left != x for grad, _ in self._chain.weight_grads
        )  # a weight gradient reads its factors transposed
        slot = self._slots.write(x, kind, width, left)
        self._body.append(f"c.put<{width}>({slot}, s{x});")
        if self._layout.cluster > 1 and self._is_read_across_warps(x):
            self._body.append(f"c.send<{width}>({slot});")
        if not self._layout.branchless:
            self._body.append("__syncwarp();")
            if x in self._summed:
                self._body.append(f"c.clear_tail<{width}>({slot});")

    def _write_step(self, i: int, step: Step) -> None:
        body, width = self._body, step.width
        loaded = [x for x, first_use in self._loaded.items() if first_use == i]
        body.append(f"// step {i}")

        # Loads from global memory start before the product, which hides their latency. A warpgroup has no registers
        # for them until afterwards, and leaves the hiding to the others.
        late: list[str] = []
        for x in loaded:
            body.append(f"const auto v{x} = c.fetch<{self._width(x)}>({self._global(x, self._width(x))});")
        names = {x: f"v{x}" for x in (*step.row_op_inputs, *step.plain_operands)}
        for x in (x for x in names if x not in self._born):
            if (stream := dict(step.draws).get(x)) is not None:
                rng = self._source.rng(self._chain.values[x], stream, self._chain.first_row)
                names[x] = f"c.fetch<{width}>({self._turns.noise(rng) if self._turns else rng})"
            elif self._turns and (
                code := self._turns.at_hand(x, self._chain.values[x].expand(self._chain.rows, width))
            ):
                names[x] = code
            else:
                names[x] += f"_{i}"
                line = f"const auto {names[x]} = c.fetch<{width}>({self._operand(step, x)});"
                (late if self._layout.batch else body).append(line)

        if self._pending and step.column_ops:
            self._hand_over()
        if self._layout.owners > 1:
            self._slots.share([x for x in _across_warps(step) if x in self._born])
        body.append(f"auto y{i} = Layout::zero<{width}>();")
        for product in step.products:
            self._write_product(i, step, product)
        body += late
        if self._layout.shares_terms(self._depth(step)):
            body.append(f"c.add_twins<{width}, {next(self._twins_at)}>(y{i});")
        # Values that go on in registers are handed over one product late. The consumer warps then lag by as much, and
        # finish a tile while the others start on the next.
        lags, is_last = self._layout.consumer_warps and self._layout.warp_columns == 1, i + 1 == len(self._chain.steps)
        if self._pending and not is_last:
            self._hand_over()
        names |= {x: f"c.reload<{width}>({self._read_slot(x)})" for x in names if self._reloads(x, i)}
        if step.row_op:
            values = step.row_op.arguments(*(names[x] for x in step.row_op_inputs))
            body.append(f"y{i} = c.{step.row_op.function}<{width}, {self._row_sums_at}>({values});")
        if step.lookup:
            reader = step.lookup.reader(self._source, self._chain.values, self._chain.rows)
            body.append(f"y{i} = c.fetch<{width}>({reader});")
        for op in step.column_ops:
            matrices = (self._read_slot(x) if x in self._born else self._global(x, self._width(x)) for x in op.sources)
            names[op.result] = f"c.along_rows<{width}>({', '.join([self._source.column_op(op), *matrices])})"
        function = self._source.function(step.expression)
        function = f"outlined({function})" if is_outlined(self._layout, step) else function
        arguments = [function, f"y{i}", *(names[x] for x in step.operands)]
        body.append(f"const auto r{i} = pointwise({', '.join(arguments)});")
        body += self._turns.fetches() if self._turns else []
        for k, (x, dtype) in enumerate(zip(step.results, step.dtypes, strict=True)):
            result = self._without_tail(x, f"r{i}[{k}]")
            body.append(f"const auto v{x} = c.finish<{CUDA_TYPES[dtype]}, {width}>({result});")
            if x in self._chain.stored:
                body.append(f"c.put<{width}>({self._global(x, width)}, v{x});")
            body += self._turns.final(x, width) if self._turns else []
            for sink in (sink for sink in self._chain.sinks if sink.value.number == x):
                body.append(f"c.put<{width}>({sink.printed(self._source, self._chain.span)}, v{x});")

        self._pending.append((i, [*step.results, *loaded]))
        if not lags or is_last:
            self._hand_over()

    def _hand_over(self) -> None:
        """Puts the pending values in shared memory if they are read there, and adds the gradients that are due."""
        first, last = self._pending[0][0], self._pending[-1][0]
        awaited = self._read_after(2 * first)
        self._slots.keep_only(awaited)
        for x in (x for _, values in self._pending for x in values if x in awaited):
            self._write_to_slot(x)
        self._pending = []

        due = [(t, sums) for t, sums in self._sums if first <= self._due(t) <= last]
        self._slots.share([x for grad, _ in due for x in grad.values])
        for grad, sums in due:
            for call, right in zip(sums, [[x] for x in grad.right] or [[]], strict=True):
                self._consuming.append(f"{call}{', '.join(map(self._slots.read, [grad.left, *right]))});")
        self._slots.keep_only(self._read_after(2 * last + 1))


def _across_warps(step: Step) -> list[int]:
    """The values of which a warp reads other warps' columns."""
    return [*step.column_sources, *(product.value for product in step.products)]


def fitting(gpu: Gpu, chain: Chain, layouts: Iterable[Layout]) -> ChainKernel | None:
    """In the first of the layouts that it has room in."""
    kernels = (ChainKernel(gpu, chain, each) for each in layouts)
    return next((kernel for kernel in kernels if kernel.fits), None)
