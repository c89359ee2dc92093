"""Finds `(x @ x.mT)[:, left, right]` and `(x @ x.mT).flatten(1)`, in any spelling of the product.

A `cat` of many lookups is the same without the products.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import fx

from ...graph import sizes
from ...graph.naming import describe
from ...index.axes import Axes, Axis, Index, atoms, extent
from ...index.element import Element
from ...index.terms import Term
from ...match.search import Search
from ...runtime.nvrtc import CUDA_TYPES
from ..regions.pattern import NetworkPattern
from ..regions.tables import as_lookup
from .interaction import MAX_PAIRS, MAX_SIZE, MAX_VECTORS
from .match import PairsMatch, Products
from .picks import Pick, known_values, picks_of
from .vectors import Vectors

_FEW_LOOKUPS = 8  # up to which Inductor joins them in one kernel


def find_pairs(pattern: NetworkPattern, search: Search) -> Iterator[PairsMatch]:
    for node in (x for x in search.trace.graph.nodes if x in search.live and x not in search.replaced):
        value, found = search.terms.computed.get(node), None
        op = value.term.op if value and value.term.node is node else None
        if (picks := picks_of(node, search)) or op == "reshape":
            found = _read_products(pattern, search, node, picks or [])
        elif op in ("cat", "stack"):
            found = _read_join(pattern, search, node)
        if isinstance(found, str):
            search.miss(pattern.family, node, found)
        elif found:
            yield found


def _element(node: fx.Node, search: Search) -> tuple[Element, list[Axis]] | None:
    """With an axis for each dim, unless the values repeat along one."""
    if (value := search.terms.computed.get(node)) is None or value.term in search.claimed:
        return None
    shape = search.trace.meta[node].shape
    axes = [Axis(sizes.simplified(size)) for size in shape]
    is_whole = len(value.axes) == len(sizes.real_dims(shape))
    return (Element(value.term, [Index.over([axes[dim]]) for dim in value.axes]), axes) if is_whole else None


def _real(axes: Sequence[Axis]) -> Axes:
    return tuple(axis for axis in axes if not sizes.equal(axis.size, 1))


def _read_join(pattern: NetworkPattern, search: Search, node: fx.Node) -> PairsMatch | None:
    """Many lookups of one width, along the last dim or the one before."""
    top, (dim, *_) = search.terms.computed[node]
    pieces = (Element.of(x.term).term for x in top.operands)
    lookups = [found for x in pieces if x.holders and (found := as_lookup(search.trace, x.holders[0].node))]
    if not lookups or dim < -2 or top.dtype not in CUDA_TYPES or not (read := _element(node, search)):
        return None
    (x, axes), size = read, int(search.trace.meta[lookups[0].table].shape[1])
    batch, count = _real(axes[:dim]), sizes.quotient(extent(axes[dim:]), size)
    if count is None or sizes.example(extent(axes)) == 0:
        return None
    vectors = Vectors(search, node, top, batch, size)
    parts = vectors.parts(x, tuple(axes[dim:-1]), _real(axes[-1:]))
    if sum(bool(part.lookup) for part in parts) <= _FEW_LOOKUPS or _beyond_limits(count, size, 0):
        return None
    return PairsMatch(pattern, search, node, Products("float32", extent(batch), count, size, (), []), vectors, parts)


def _read_products(
    pattern: NetworkPattern, search: Search, node: fx.Node, picks: Sequence[Pick]
) -> PairsMatch | str | None:
    """The match, or the reason for a near miss."""
    source = node.all_input_nodes[0] if picks else node
    if not (read := _element(source, search)) or len(read[1]) < 2 + bool(picks):
        return None
    (z, axes), top, meta = read, search.terms.computed[source].term, search.trace.meta[node]
    batch = _real(axes[: -1 - bool(picks)])
    sides = axes[-2:] if picks else axes[-1].parts
    if len(sides) != 2 or not (square := _square(z, batch, sides, meta.device)):
        return None
    x, count, size, precision = square

    if reason := _beyond_limits(extent(count), extent(size), meta.shape[-1]):
        return reason
    if any(sizes.example(n) == 0 for n in meta.shape):
        return "one of its tensors is empty"
    vectors = Vectors(search, node, top, batch, extent(size))
    parts = vectors.parts(x, count, size)
    if other := {z.dtype, *(vectors.view(part).dtype for part in parts)} - CUDA_TYPES.keys():
        return f"it computes in {min(map(str, other))}, and the kernels take float32, float16 and bfloat16"
    if reason := _outside_use(search, node, z.term, vectors, vectors.way(parts)):
        return reason
    if (pairs := _pairs(search, node, picks, extent(count))) is None:
        return "its two indices differ in length, or one has a number that is out of range"
    return PairsMatch(
        pattern, search, node, Products(precision, extent(batch), extent(count), extent(size), *pairs), vectors, parts
    )


def _square(
    z: Element, batch: Axes, sides: Sequence[Axis], device: torch.device
) -> tuple[Element, Axes, Axes, str] | None:
    """If z is all products of some vectors: those, the axes that count them and their values, and the precision."""
    if not z.term.matrix_product or not (product := z.product(device)) or not product.summed:
        return None
    size, whole = product.summed, z.view(batch, sides)
    for i, j in (sides, sides[::-1]):
        left, right = product.left.view(batch, [i], size), product.right.view(batch, [j], size)
        if left and left == right and left.stored and sizes.all_equal(left.shape[1:], (i.size, extent(size))):
            return (product.left, atoms([i]), atoms(size), product.precision) if whole and whole.is_whole else None
    return None


def _beyond_limits(vectors: sizes.Size, size: sizes.Size, pairs: sizes.Size) -> str | None:
    limits = (vectors, MAX_VECTORS, "vectors"), (size, MAX_SIZE, "values in a vector"), (pairs, MAX_PAIRS, "pairs")
    for number, limit, what in limits:
        if number > limit:
            return f"its pairwise products have {sizes.size_hint(number)} {what}, above the limit of {limit}"
    return None


def _outside_use(search: Search, node: fx.Node, product: Term, vectors: Vectors, way: set[Term]) -> str | None:
    if product.stretch != search.schedule.stretch[node]:
        return f"a hook or a change of mode lies between {describe(product.node)} and the choice of its pairs"
    is_reshaped = any(user.live and user not in way for user in product.users)  # again, after it is flattened
    if is_reshaped or not vectors.is_private(product, way):
        return f"the result of {describe(product.node)} is also needed elsewhere, and the kernel writes only its pairs"
    return None


def _pairs(
    search: Search, node: fx.Node, picks: Sequence[Pick], count: sizes.Size
) -> tuple[tuple[int, ...] | None, list[fx.Node]] | None:
    """The pairs as a list or as tensors. With neither, they are all."""
    tensors = [x for x in picks if isinstance(x, fx.Node)]
    known = [known_values(x, search.schedule.stretch[node], search) for x in picks]
    if len(tensors) == len(picks) and (not picks or None in known or sizes.is_dynamic(count)):
        lengths = [search.trace.meta[x].shape[0] for x in tensors]
        return (None, tensors) if sizes.all_equal(lengths, lengths[::-1]) else None
    count = int(count)
    if None in known or len(known[0]) != len(known[1]) or not all(-count <= i < count for x in known for i in x):
        return None
    return tuple(i % count * count + j % count for i, j in zip(*known, strict=True)), []
