"""A region as a match."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx

from ...expression.noise import noise
from ...graph import sizes
from ...index import layout
from ...index.axes import Axis, extent
from ...index.dropout import Noise, draw_seed
from ...index.steps import rounded_twice
from ...index.terms import Term
from ...index.uses import between, computed_twice, outside_use, producers
from ...match.protocol import Match
from ...match.search import Search
from ...match.writer import Writer, Written
from ..derivatives import differentiable, differentiated
from ..fuse import fuse_maps
from ..ir import ANY, Emitter, RowProgram, Value
from ..lookups import delayed
from ..text import show
from .builder import Read, RegionBuilder
from .ends import is_normal
from .norms import Norm, norms_of
from .pattern import NetworkPattern, Region
from .products import with_axes
from .repeats import with_repeats
from .tables import Tables, with_tables

_LISTED_WIDTHS = 6


class RegionMatch(Match):
    """The part of what a builder has that the graph needs. That may be nothing."""

    pattern: NetworkPattern

    def __init__(self, pattern: NetworkPattern, builder: RegionBuilder, search: Search) -> None:
        self.pattern, self.node, self.device = pattern, next(iter(builder.members)).node, builder.device
        self.moves_columns, self.is_cut, self.reasons = builder.moves_columns, builder.is_cut, builder.reasons
        self._outputs = {term: builder.members[term] for term in _outputs(builder)}
        values = tuple(member.value for member in self._outputs.values())
        inputs = (*builder.reads, builder.rng)
        program = RowProgram(
            builder.precision or "float32", inputs, tuple(builder.instructions), values, builder.ensemble
        ).pruned()
        self._inputs = {x: builder.reads[x] for x in program.inputs if x != builder.rng}
        seeds = (builder.ensemble,) if builder.ensemble else ()
        self.noise = [Noise(builder.drawn[x.result], _stream(x.get("stream")), seeds) for x in program.find("rand")]

        has_grad = self.node not in search.trace.without_grad
        tracked = {x for x, read in self._inputs.items() if has_grad and read.holder.meta.requires_grad}
        reached = differentiated(program, (x.value for term, x in self._outputs.items() if term.differentiated))
        self.tracked, self._detached = bool(tracked), tracked - reached  # whose gradient is None, and not zeros
        self.region = self._region(program, builder, tracked & reached, search.saves_much)
        self.moves_columns |= any(ANY in x.shape for x in values)
        self._tables = Tables(program, {}, {})
        if "repeat" in pattern.ops and not builder.ensemble:
            self._take_repeats(builder, tracked & reached, search)

        self.reads = {read.x.term for read in self._inputs.values()}
        self.inner, self.inside = between(self._outputs, self.reads), builder.members.keys() | builder.passed
        self.claims, self.nodes = self.inner & builder.members.keys(), producers(self.inner)
        self.given = [read.holder.node for read in self._inputs.values()]
        self._holders = {x.node: (i, term, x) for i, term in enumerate(self._outputs) for x in term.producers}
        self.replaced, schedule = list(self._holders), builder.scope.schedule
        self.after, writes = schedule.around(schedule.stretch[self.node], (x.holder for x in self._inputs.values()))
        self.before = [*self.replaced, *writes]
        if "lookup" in pattern.ops and not builder.ensemble:
            self._take_lookups(builder, tracked & reached, search)
        self._norms: dict[fx.Node, tuple[int, Norm]] = {}  # each with the place of its moments among the outputs
        if "moments" in pattern.ops and not builder.ensemble and not self.tracked:
            self._take_norms(builder, search)

    def _take_repeats(self, builder: RegionBuilder, tracked: set[Value], search: Search) -> None:
        """Unless the pattern would then refuse the region."""
        program, reads = with_repeats(self._tables.program, self._inputs, tracked | self._detached)
        if program.find("repeat"):
            region = self._region(program, builder, tracked, search.saves_much)
            if self.pattern.check(region) is None:
                self.region, self._tables, self._inputs = region, Tables(program, {}, {}), reads

    def _take_lookups(self, builder: RegionBuilder, tracked: set[Value], search: Search) -> None:
        """Likewise."""
        own = self.inner - computed_twice(self.inner, self._outputs.keys()) - builder.scope.inlined
        if not (tables := with_tables(self._tables.program, self._inputs, own, set(self.replaced), search)):
            return
        tracked = {each.operands[0] for each in tables.program.find("lookup") if each.result in tracked} | tracked
        region = self._region(tables.program, builder, tracked - tables.lookups.keys(), search.saves_much)
        if self.pattern.check(region) is None:
            self.region, self._tables = region, tables
            self._detached |= {x for x in tables.given if x.dtype.is_floating_point} - tracked
            self._inputs = {x: read for x, read in self._inputs.items() if x not in tables.lookups}
            self.given = [*tables.given.values(), *(read.holder.node for read in self._inputs.values())]
            self.reads |= {x.term for x in map(search.terms.value, tables.given.values()) if x}
            self.nodes |= {each.node for each in tables.lookups.values()}

    def _take_norms(self, builder: RegionBuilder, search: Search) -> None:
        """Likewise."""
        if not (norms := [x for output in self._outputs.items() for x in norms_of(*output, self.device, search)]):
            return
        program = self._tables.program
        emitter = Emitter(program.values)
        outputs = *program.outputs, *(norm.emit_moments(emitter) for norm in norms)
        program = replace(program, instructions=(*program.instructions, *emitter.instructions), outputs=outputs)
        if self.pattern.check(region := self._region(program, builder, set(), search.saves_much)) is None:
            self.region, self._norms = region, {x.node: (i, x) for i, x in enumerate(norms, len(self._outputs))}
            self.replaced, self.before = [*self.replaced, *self._norms], [*self.before, *self._norms]
            self.nodes |= self._norms.keys()

    def _region(self, program: RowProgram, builder: RegionBuilder, tracked: set[Value], may_save: bool) -> Region:
        fused = delayed(fuse_maps(program)).renumbered()
        new = dict(zip(program.inputs, fused.inputs, strict=True))
        return Region(
            fused,
            tuple(builder.sizes),
            self.device,
            frozenset(differentiable(fused, map(new.__getitem__, tracked))),
            frozenset(new[x] for x, read in self._inputs.items() if x in new and is_normal(read.x.term)),
            may_save=may_save,
        )

    @functools.cached_property
    def family(self) -> str:
        return self.pattern.family_of(self.region)

    def should_read(self, respellings: Iterable[set[Term]]) -> set[Term]:
        """The terms that it must not compute itself. Of several spellings of one value, it computes all or none."""
        twice = computed_twice(self.inside, self._outputs.keys(), self.reads)
        shared = (each & self.inside for each in respellings if each & twice or not each <= self.inside)
        return rounded_twice(self.inside, twice).union(*shared)

    @property
    def has_layers(self) -> bool:
        return bool(self.region.program.find("matmul"))

    @property
    def listing(self) -> str:
        return show(self.region.program)

    @property
    def summary(self) -> str:
        return summary_of(self.region)

    def slower(self) -> str | None:
        return self.pattern.slower(self.region)

    def rewrite(self, writer: Writer) -> Sequence[Written]:
        def replacement(*tensors: Tensor) -> Sequence[Tensor]:
            given = zip((*self._tables.given, *self._inputs), tensors, strict=True)
            inputs = [self._arranged(x, y.detach() if x in self._detached else y) for x, y in given]
            return self.pattern.rewrite(self.region, inputs + [draw_seed(self.device, x.seeds) for x in self.noise[:1]])

        lengths = [axis.size for read in self._inputs.values() for axes in read.groups for axis in axes]
        return writer.splice(
            replacement, list(map(writer.source, self.given)), self.node, [*lengths, *self.region.sizes]
        )

    def _arranged(self, x: Value, tensor: Tensor) -> Tensor:
        if x in self._inputs:
            return arranged(tensor, x, self._inputs[x])
        return tensor.reshape(-1, x.width).long() if x.has_rows else tensor  # an index, or a table

    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written]) -> None:
        if node in self._norms:
            return _deliver_norm(writer, results, *self._norms[node])
        place, term, holder = self._holders[node]
        member, axes = self._outputs[term], with_axes(term).axes
        groups = [group for group in member.axes(axes) if group or member.value.is_matrix]
        if self.region.program.networks(member.value):
            groups[:1] = groups[0][:1], groups[0][1:]

        def finish(result: Tensor) -> list[Tensor]:
            tensor, labels = result, [group[0] if group else None for group in groups]
            if any(len(group) > 1 for group in groups):
                tensor = layout.split(tensor, groups, {axis: axis.size for axis in axes})
                labels = [axis for group in groups for axis in group]
            tensor = layout.align(tensor, labels, layout.labels_of(holder, axes))
            if self.tracked and not holder.meta.requires_grad:
                tensor = tensor.detach()
            return [writer.standalone(layout.conform(tensor, holder.meta), result, holder, term.producers)]

        writer.replace(node, *writer.splice(finish, [results[place]], node, term.sizes))


def _deliver_norm(writer: Writer, results: Sequence[Written], place: int, norm: Norm) -> None:
    node, given = norm.node, norm.node.all_input_nodes
    meta = writer.old.meta[node]

    def apply(moments: Tensor, *tensors: Tensor) -> list[Tensor]:
        return [layout.conform(norm.apply(moments, dict(zip(given, tensors, strict=True))), meta)]

    writer.replace(node, *writer.splice(apply, [results[place], *map(writer.source, given)], node, meta.shape))


def summary_of(region: Region) -> str:
    program, rows = region.program, region.rows
    layers, norms, sums = map(program.find, ("matmul", "layer_norm", "sum"))
    norms += program.find("moments")
    widths = _widths(program) if layers else [str(max(x.result.width for x in program.find("map")))]
    counts = {"layer": len(layers), "norm": len(norms), "lookup": len(program.find("lookup")), "sum": len(sums)}
    counts |= {"scatter": len(program.find("index_reduce")), "pool": len(program.find("group_reduce"))}
    counts |= {"reduction": len(program.find("fold"))}
    *others, last = [f"{n} {name}{'s' * (n > 1)}" for name, n in counts.items() if n] or ["pointwise code"]
    parts = f"{', '.join(others)} and {last}" if others else last
    if len(widths) > _LISTED_WIDTHS:
        widths[_LISTED_WIDTHS - 3 : -2] = ["…"]
    ensemble = f", in each of {program.ensemble} networks" * bool(program.ensemble)
    plural = "" if isinstance(rows, int) and rows == 1 else "s"
    return f"{parts}, {' → '.join(widths)}, {rows} row{plural}{ensemble}"


def _widths(program: RowProgram) -> list[str]:
    """Of the first layers' inputs, and then of the layers at each depth. Those side by side read "8 | 1"."""
    depths, levels = dict[Value, int](), defaultdict[int, list[Value]](list)
    for each in program.instructions:
        depth = max((depths.get(x, 0) for x in each.operands), default=0) + (each.op == "matmul")
        depths |= dict.fromkeys(each.results, depth)
        if each.op == "matmul":
            levels[0] += [x for x in each.operands[1:] if depth == 1 and x not in levels[0]]
            levels[depth].append(each.result)
    return [" | ".join(str(x.width) for x in levels[depth]) for depth in sorted(levels)]


def _outputs(builder: RegionBuilder) -> list[Term]:
    """What is used outside. If the region cannot give that, the graph computes it from what the region can."""
    inside, outputs = builder.members.keys() | builder.passed, []
    recomputed: set[Term] = set()
    for term in sorted(inside, key=lambda term: -term.serial):
        if outside_use(term, inside) or not recomputed.isdisjoint(term.users):
            member = builder.members.get(term)
            if member and not member.is_view and term.producers and term.dtype.is_floating_point:
                outputs.append(term)
            else:
                recomputed.add(term)
    return outputs[::-1]


def _stream(number: int) -> Callable[[Tensor, Sequence[int]], Tensor]:
    def draw(seeds: Tensor, shape: Sequence[int]) -> Tensor:
        return torch.cat([noise(seed, number, shape[0] // seeds.numel(), shape[1]) for seed in seeds.view(-1)])

    return draw


def arranged(tensor: Tensor, value: Value, read: Read) -> Tensor:
    """The model's tensor as an input of the program. A further first dim stays."""
    turns = tuple(map(Axis, tensor.shape[: tensor.dim() - len(read.holder.meta.shape)]))
    groups = [*([turns] if turns else []), *read.groups]
    size, shape = {axis: axis.size for axes in groups for axis in axes}, list(map(extent, groups))
    tensor = tensor if tensor.dtype == value.dtype else tensor.to(value.dtype)
    tensor = layout.merge(tensor, [*turns, *layout.labels_of(read.holder, read.x.axes)], groups, size)
    return tensor if sizes.all_equal(tensor.shape, shape) else tensor.expand(shape)
