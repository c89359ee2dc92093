"""One network in a graph, as the compiler sees it: what it reads, what it replaces, and when it has to run."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, fx

from ..expression.expression import Builder, Operand
from ..expression.functions import FUNCTIONS
from ..expression.noise import noise
from ..graph import sizes
from ..graph.naming import source_of
from ..graph.trace import Trace
from ..index.dropout import Noise
from ..index.terms import Term
from ..match.formulas.steps import between, outside_use, producers
from .draft import Draft
from .pattern import Ending, Layer, Network, NetworkPattern, Value
from .sources import ENDING, Computed, Count, Drawn, Pointwise, Product, Read, Source, Sum

_LISTED_WIDTHS = 6


class NetworkSite:
    """The part of a draft that the graph needs. It has no layers if the graph needs none of it."""

    def __init__(self, pattern: NetworkPattern, draft: Draft, trace: Trace) -> None:
        self.pattern, self.node, self.device = pattern, draft.layers[0].term.node, draft.device
        self.outputs = {term: draft.members[term] for term in _outputs(draft)}
        delivered = [member.source for member in self.outputs.values()]
        used = _reached(delivered)
        computed = [x.source for term, x in draft.members.items() if x.source in used and x.source.term is term]
        computed = [x for x in computed if x.layer != ENDING]
        self._ends = [x for x in delivered if x.layer == ENDING]
        inner = _reached(self._ends, lambda x: not isinstance(x, Sum))
        self._sums = [x for x in inner if isinstance(x, Sum)]
        computed += [x.value for x in self._sums if x.value not in computed]
        self.products = [product for product in draft.layers if any(x.layer == product.layer for x in computed)]
        self.claims = frozenset(term for term, x in draft.members.items() if x.source in used)
        reads = [*(read for x in computed for read in _reads(x)), *(x for x in inner if isinstance(x, Read))]
        self.inputs = list(dict.fromkeys(reads))
        self._drawn = [y for x in computed for y in x.operands if isinstance(y, Drawn)]
        self.noise = [Noise(x.view, _stream(i)) for i, x in enumerate(self._drawn, len(self.inputs))]
        in_layers = {term for term, x in draft.members.items() if x.source.layer != ENDING}
        self.claims |= between((x.term for x in self._ends), in_layers | self.reads)

        tracked = [x for x in self.inputs if x.holder.meta.requires_grad and self.node not in trace.without_grad]
        differentiated = _reached((x for x in delivered if x.term.differentiated), _passes_gradients)
        self.tracked = bool(tracked)
        self.detached = {read for read in tracked if read not in differentiated}  # their gradient is None, not zeros
        self.network = self._describe(draft, computed, set(tracked) - self.detached)

        schedule = draft.schedule
        self.after, writes = schedule.around(schedule.region[self.node], (read.holder for read in self.inputs))
        self.given = [read.holder.node for read in self.inputs]
        self.replaced = [holder.node for term in self.outputs for holder in term.producers]
        self.before = [*self.replaced, *writes]

    @property
    def source(self) -> str:
        return source_of(self.node)

    @functools.cached_property
    def nodes(self) -> frozenset[fx.Node]:
        return producers(between(self.outputs, self.reads))

    @property
    def reads(self) -> set[Term]:
        return {read.value.term for read in self.inputs}

    @property
    def summary(self) -> str:
        values, layers, rows = self.network.values, self.network.layers, self.network.rows
        first = sum(values[piece].shape[1] for piece in layers[0].stream) or self.products[0].width
        widths = [
            str(first),
            *(str(product.width) for product in self.products if product.stream and product.eps is None),
        ]
        norms, sums = sum(x.eps is not None for x in layers), sum(len(x.summed) for x in self.network.endings)
        counts = {"layer": len(widths) - 1, "norm": norms, "sum": sums}
        parts = " and ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)
        if len(widths) > _LISTED_WIDTHS:
            widths[_LISTED_WIDTHS - 3 : -2] = ["…"]
        plural = "" if isinstance(rows, int) and rows == 1 else "s"
        return f"{parts or 'pointwise code'}, {' → '.join(widths)}, {rows} row{plural}"

    def slower(self) -> str | None:
        return self.pattern.slower(self.network)

    def _ends_by_kind(self) -> dict[tuple[str, int], list[Computed]]:
        """By the side that they keep, and by the number of columns that they keep."""
        kinds = defaultdict(list)
        for term, (source, rows, columns) in self.outputs.items():
            if source.layer == ENDING:
                width = math.prod(sizes.size_hint(term.sizes[i]) for i in columns)
                kinds["rows" if rows else "columns" if columns else "", width].append(source)
        return kinds

    def _describe(self, draft: Draft, computed: list[Computed], tracked: set[Read]) -> Network:
        requiring: set[Source] = set(tracked)
        stored = {*(member.source for member in self.outputs.values()), *(x.value for x in self._sums)}
        for x in computed:
            if _requires_grad(x, requiring):
                requiring.add(x)
            stored.update(_from_earlier_layers(x, x.layer))
        results = defaultdict(list)
        for x in computed:
            if x in stored:
                results[x.layer].append(x)

        given: list[Source] = [*self.inputs, *self._drawn]
        number = {x: i for i, x in enumerate(given)}
        values = [Value(read.shape, read.dtype, read in tracked) for read in self.inputs]
        values += [Value((), torch.int64, False)] * len(self._drawn)
        layers = []
        for product in self.products:
            for x in results[product.layer]:
                number[x] = len(values)
                values.append(Value((draft.rows, product.width), x.term.dtype, x in requiring))
            layers.append(_layer(product, results[product.layer], number))
        endings = []
        for (kept, width), ends in self._ends_by_kind().items():
            shape = {"": (), "rows": (draft.rows,), "columns": (width,)}[kept]
            for x in ends:
                number[x] = len(values)
                values.append(Value(shape, x.term.dtype, not requiring.isdisjoint(_reached([x], _passes_gradients))))
            endings.append(_ending(kept, ends, number))
        outputs = tuple(number[member.source] for member in self.outputs.values())
        count = len(given)
        return Network(draft.rows, draft.device, tuple(values), count, tuple(layers), outputs, tuple(endings))


def _stream(number: int) -> Callable[[Tensor, Sequence[int]], Tensor]:
    return lambda seed, shape: noise(seed, number, *shape)


def _outputs(draft: Draft) -> list[Term]:
    """What is used outside. If the network cannot deliver that, the graph computes it from what the network can."""
    inside, outputs = draft.members.keys() | draft.skipped, []
    recomputed: set[Term] = set()
    for term in sorted(inside, key=lambda term: -term.serial):
        if outside_use(term, inside) or not recomputed.isdisjoint(term.users):
            member = draft.members.get(term)
            if member and member.source.term is term and term.producers and term.dtype.is_floating_point:
                outputs.append(term)
            else:
                recomputed.add(term)
    return outputs[::-1]


def _passes_gradients(x: Computed) -> bool:
    return isinstance(x, Product | Sum) or (x.function != "detach" and not FUNCTIONS[x.function].boolean)


def _reached(roots: Iterable[Source], through: Callable[[Computed], bool] = lambda x: True) -> dict[Source, None]:
    """The roots and all that they are computed from, in an order that is the same on every run."""
    found, pending = dict[Source, None](), list(roots)
    while pending:
        x = pending.pop()
        if x not in found:
            found[x] = None
            if isinstance(x, Computed) and through(x):
                pending += x.operands
    return found


def _is_inlined(x: Source) -> bool:
    """Whether each expression that uses it computes it anew. Layers hand on no masks."""
    return isinstance(x, Pointwise) and (x.layer is None or x.term.dtype == torch.bool)


def _operands(x: Computed) -> list[Source]:
    """Its operands, with those of an inlined one in the place of that one."""
    return [z for y in x.operands for z in (_operands(y) if isinstance(y, Pointwise) and _is_inlined(y) else [y])]


def _reads(x: Computed) -> list[Read]:
    return [y for y in _operands(x) if isinstance(y, Read)]


def _from_earlier_layers(x: Computed, layer: int | None) -> list[Computed]:
    return [y for y in _operands(x) if isinstance(y, Computed) and y.layer != layer]


def _requires_grad(x: Computed, requiring: set[Source]) -> bool:
    return _passes_gradients(x) and any(
        y in requiring or (isinstance(y, Pointwise) and y.layer is None and _requires_grad(y, requiring))
        for y in x.operands
    )


def _layer(product: Product, results: list[Computed], number: dict[Source, int]) -> Layer:
    builder, operands = Builder(), list[int]()
    written: dict[Source, Operand] = {product: "y"}

    def write(x: Source) -> Operand:
        if isinstance(x, str):
            return x
        if x not in written:
            if isinstance(x, Pointwise) and (x.layer == product.layer or _is_inlined(x)):
                written[x] = builder.call(x.function, *map(write, x.operands))
            else:
                written[x] = f"a{len(operands)}"
                operands.append(number[x])
        return written[x]

    outputs = [write(x) for x in results]
    return Layer(
        tuple(number[piece] for piece in product.stream),
        {name: number[read] for name, read in product.tensors.items()},
        product.precision,
        tuple(operands),
        builder.finish(["y", *(f"a{i}" for i in range(len(operands)))], outputs),
        tuple(number[x] for x in results),
        product.eps,
    )


def _ending(kept: str, results: list[Computed], number: dict[Source, int]) -> Ending:
    builder, written = Builder(), dict[Source, Operand]()
    summed, operands, counts = list[int](), list[int](), list[sizes.Size]()

    def name(prefix: str, numbers: list[int], value: int) -> str:
        if value not in numbers:
            numbers.append(value)
        return f"{prefix}{numbers.index(value)}"

    def write(x: Source) -> Operand:
        if isinstance(x, str):
            return x
        if x not in written:
            if isinstance(x, Pointwise):
                written[x] = builder.call(x.function, *map(write, x.operands))
            elif isinstance(x, Count):
                written[x] = f"n{len(counts)}"
                counts.append(x.value)
            else:
                written[x] = (
                    name("s", summed, number[x.value]) if isinstance(x, Sum) else name("a", operands, number[x])
                )
        return written[x]

    outputs = [write(x) for x in results]
    lengths = {"s": len(summed), "a": len(operands), "n": len(counts)}
    names = [f"{prefix}{i}" for prefix, length in lengths.items() for i in range(length)]
    expression = builder.finish(names, outputs)
    return Ending(kept, tuple(summed), tuple(operands), tuple(counts), expression, tuple(number[x] for x in results))
