"""Where a chain kernel reads its weights from: their tensors, a copy in shared memory, or a stream."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import Config, Launch, Work

from ..common.sizes import WARP, fragments_in
from ..common.tensors import scratch
from .layout import Layout
from .precision import FRAGMENT_BYTES
from .slots import shared_matrix
from .source import Source
from .steps import Factors

_PACKING_WARPS = 8
_PACKING_CYCLES = 1500.0


class Given(NamedTuple):
    layout: Layout
    products: Sequence[Factors]  # in the order in which they run
    values: Mapping[int, Tensor]
    kind: str  # the type of a copy
    source: Source
    matrix: Callable[[int, Tensor], str]  # gives the code for a part of a value
    start: int  # the first free byte of shared memory


class Weights:
    """Reads them as they are, from L2. The others take shared memory up to byte `end`."""

    def __init__(self, given: Given) -> None:
        self._given, self._values, self._layout, self.end = given, given.values, given.layout, given.start
        self.members: list[str] = []  # of the program, which last from tile to tile
        self.staging: list[str] = []  # code for all warps, before the first tile
        self.opening: list[str] = []  # and for those of the grid, before each

    def factor(self, product: Factors) -> str:
        return self.in_place(product)

    def in_place(self, product: Factors) -> str:
        return self._given.matrix(product.weight, product.factor(self._values[product.weight]))

    def launches(self) -> list[Launch]:
        """Those that have to come before the chain's."""
        return []


class Resident(Weights):
    """A thread block copies each weight once, or in a cluster its own part of that."""

    def __init__(self, given: Given) -> None:
        super().__init__(given)
        layout, kind, self._slots = given.layout, given.kind, dict[Factors, str]()
        for product in given.products:
            if (stored := self._stored(product)) not in self._slots:
                rows, columns = stored.factor(self._values[product.weight]).shape
                slot = self._slots[stored] = shared_matrix(
                    kind, self.end, columns, stored.transposed != product.transposed
                )
                self.staging.append(f"Layout::stage<{rows}, {columns}>({slot}, {self.in_place(stored)});")
                own = min(fragments_in(rows), layout.warp_columns * layout.share(rows))
                self.end += own * fragments_in(columns) * FRAGMENT_BYTES[kind]

    def factor(self, product: Factors) -> str:
        stored = self._stored(product)
        return self._slots[stored] + ".transposed()" * (stored.transposed != product.transposed)

    def _stored(self, product: Factors) -> Factors:
        """A whole weight serves both ways."""
        return product._replace(value=0, transposed=product.transposed and self._layout.cluster > 1)


class Streamed(Weights):
    """cuda_kernels/rows/weight_stream.cuh describes it."""

    def __init__(self, given: Given) -> None:
        super().__init__(given)
        layout, kind, source = given.layout, given.kind, given.source
        self._factors = [x.factor(self._values[x.weight]) for x in given.products]
        # For each warp, where each weight starts in its stream, and where that ends.
        owned = ([self._fragments(x, owner) for x in self._factors] for owner in range(layout.owners))
        self._starts = [list(accumulate(counts, initial=0)) for counts in owned]
        self._firsts = tuple(accumulate((starts[-1] for starts in self._starts), initial=0))
        self._streams = scratch(self._firsts[-1] * FRAGMENT_BYTES[kind], dtype=torch.uint8)
        depth = layout.ring_fragments(FRAGMENT_BYTES[kind])
        arguments = f"{source.pointer(self._streams, 'const uint4')}, {source.table(self._firsts)}"
        self.opening.append(f"auto weights = Layout::stream<{kind}, {depth}, {self.end}>({arguments});")
        self.end += layout.warps * depth * FRAGMENT_BYTES[kind]

    def factor(self, product: Factors) -> str:
        return "weights.reader()"

    def launches(self) -> list[Launch]:
        source, lines, places = Source(dynamic=False), [], list[int]()
        streams = source.pointer(self._streams, "uint4")
        for i, weight in enumerate(self._factors):
            share, first = self._layout.share(len(weight)), len(places)
            owners = (owner for owner in range(self._layout.owners) if self._fragments(weight, owner))
            places += (self._firsts[owner] + self._starts[owner][i] + j for owner in owners for j in range(share))
            arguments = f"{streams}, {source.matrix(weight)}, block - {first}, kPlaces[block], {share}"
            lines.append(f"if (block < {len(places)}) return pack<{self._given.kind}, {weight.shape[1]}>({arguments});")
        config = source.config()
        config.table("kPlaces", places)
        return [packing(config, lines, len(places))]

    def _fragments(self, weight: Tensor, owner: int) -> int:
        share = self._layout.share(len(weight))
        return share * fragments_in(weight.shape[1]) * (owner * share < fragments_in(len(weight)))


def packing(config: Config, lines: Sequence[str], blocks: int) -> Launch:
    """Of cuda_kernels/rows/pack.cu. The lines deal its thread blocks out to the weights."""
    config.function("void pack_weights(const Tensors& t, int block)", lines)
    kernel = config.kernel("rows/pack.cu", "linear_pack")
    return Launch(kernel, (blocks,), _PACKING_WARPS * WARP, config.arguments, work=Work(_PACKING_CYCLES))
