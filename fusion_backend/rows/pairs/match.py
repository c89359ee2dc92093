"""The pairwise products of each sample's vectors, as a match."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, fx

from ...graph import sizes
from ...graph.sizes import Size
from ...index import layout
from ...index.terms import Holder
from ...index.uses import producers
from ...match.protocol import Match
from ...match.search import Search
from ...match.writer import Writer, Written
from ..columns import WIDEST
from ..regions.pattern import NetworkPattern
from .interaction import Interaction, Piece
from .vectors import Part, Vectors


class Products(NamedTuple):
    """What is taken of them."""

    precision: str
    samples: Size
    vectors: Size
    size: Size
    listed: tuple[int, ...] | None  # as in an `Interaction`
    picks: Sequence[fx.Node]  # the two indices, unless they are listed or there are none


class PairsMatch(Match):
    """It replaces one node: the call that picks the pairs, that flattens all products, or that joins vectors."""

    pattern: NetworkPattern

    def __init__(
        self,
        pattern: NetworkPattern,
        search: Search,
        node: fx.Node,
        products: Products,
        vectors: Vectors,
        parts: Sequence[Part],
    ) -> None:
        self.pattern, self.node, self._meta, self._products = pattern, node, search.trace.meta[node], products
        self.device, schedule, way = self._meta.device, search.schedule, vectors.way(parts)
        self._views = [vectors.view(part) for part in parts if not part.lookup]
        self._lookups = [part.lookup for part in parts if part.lookup]
        self._tables = list(dict.fromkeys(each.table for each in self._lookups))
        self._counts = [sizes.simplified(vectors.view(part).shape[1] // products.size) for part in parts]
        self._interaction = Interaction(products.precision, self._pieces(parts), products.listed)

        others = [*self._tables, *(each.places for each in self._lookups), *products.picks]
        self.given = list(dict.fromkeys([*(view.holder.node for view in self._views), *others]))
        self.reads = {view.term for view in self._views} | {x.term for x in map(search.terms.value, others) if x}
        self.inner = way | {part.element.term for part in parts if part.lookup}
        self.claims = {term for term in self.inner if vectors.is_private(term, way)}
        self.nodes = producers(self.inner) | {node, *(each.node for each in self._lookups)}

        self.after, writes = schedule.around(schedule.stretch[node], (view.holder for view in self._views))
        self.after += [*(each.node for each in self._lookups), *schedule.awaited(node, 0)]
        self.replaced, self.before = [node], [node, *writes]
        self.hidden = (producers(self.claims) | {each.node for each in self._lookups}) - {node}
        self.saves_much = not self._interaction.only_joins
        takes_all = products.listed is None and not products.picks
        fits_a_row = sizes.at_most(products.vectors * products.vectors * products.size, WIDEST)
        self.gives_way = takes_all and fits_a_row and not self._lookups

    def _pieces(self, parts: Sequence[Part]) -> tuple[Piece, ...]:
        """The tables are the first sources."""
        pieces, stored = [], len(self._tables)
        for each in (part.lookup for part in parts):
            if each:
                padding = -1 if each.padding is None else each.padding
                pieces.append(Piece(self._tables.index(each.table), True, bool(each.wraps), padding))
            else:
                pieces.append(Piece(stored))
                stored += 1
        return tuple(pieces)

    @property
    def summary(self) -> str:
        products, count = self._products, len(self._lookups)
        parts = [f"{self._meta.shape[-1]} pairs"] * (not self._interaction.only_joins)
        parts += [f"{count} lookup{'s' * (count > 1)}"] * bool(count)
        return f"{' and '.join(parts)}, {products.vectors} vectors of {products.size}, {products.samples} samples"

    def slower(self) -> str | None:
        return None

    def rewrite(self, writer: Writer) -> Sequence[Written]:
        products, rewrite = self._products, self.pattern.pairs
        assert rewrite is not None

        def replacement(*tensors: Tensor) -> Sequence[Tensor]:
            given, views, lookups = dict(zip(self.given, tensors, strict=True)), iter(self._views), iter(self._lookups)
            sources, indices = [given[table] for table in self._tables], []
            for piece, count in zip(self._interaction.pieces, self._counts, strict=True):
                if piece.is_lookup:
                    indices.append(given[next(lookups).places].reshape(products.samples, count))
                else:
                    view = next(views)
                    x = view.take(given[view.holder.node]).unflatten(1, (count, products.size))
                    sources.append(x.expand(products.samples, -1, -1))
            picks = [
                x if x.device == self.device else x.to(self.device) for x in map(given.__getitem__, products.picks)
            ]
            return [rewrite(self._interaction, sources, indices, picks)]

        lengths = [products.samples, products.size, *self._counts, *(n for view in self._views for n in view.lengths)]
        return writer.splice(replacement, list(map(writer.source, self.given)), self.node, lengths)

    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written]) -> None:
        holder = Holder(node, self._meta, (), 0, True)

        def finish(result: Tensor) -> list[Tensor]:
            tensor = result if sizes.all_equal(result.shape, self._meta.shape) else result.reshape(self._meta.shape)
            return [writer.standalone(layout.conform(tensor, self._meta), result, holder, [holder])]

        writer.replace(node, *writer.splice(finish, results, node, self._meta.shape))
