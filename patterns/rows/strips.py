"""The weights of a chain whose warpgroups multiply together. cuda_kernels/rows/weight_strips.cuh describes them."""

from collections.abc import Mapping
from itertools import accumulate

import torch

from fusion_backend.pattern import Launch

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from ..common.tensors import scratch
from .precision import Precision
from .source import Source
from .steps import Factors
from .warpgroup import ring_bytes, strip_bytes
from .weights import Given, Weights, packing

_ALIGNMENT = 128  # bytes
_MOST_SLOTS = 8


class _Strips(Weights):
    """Lays the weights out one after another, from byte 0 to `_bytes`."""

    def __init__(self, given: Given, precision: Precision, products: list[Factors]) -> None:
        super().__init__(given)
        self._precision = precision
        self._factors = {x: x.factor(self._values[x.weight]) for x in products}
        sizes = (self._term_bytes(x) * self._terms(x) for x in products)
        *self._starts, self._bytes = accumulate(sizes, initial=0)

    def _terms(self, product: Factors) -> int:
        return fragments_in(self._factors[product].shape[1])

    def _share(self, product: Factors) -> int:
        return self._layout.share(len(self._factors[product]))

    def _term_bytes(self, product: Factors) -> int:
        return self._layout.owners * strip_bytes(self._precision, self._share(product))

    def _at(self, product: Factors, address: str) -> str:
        return f"Strips<{self._precision.type}, {self._share(product)}, {self._layout.owners}>::at({address})"


class ResidentStrips(_Strips):
    """A thread block casts each weight once."""

    def __init__(self, given: Given, precision: Precision) -> None:
        products = list(dict.fromkeys(x._replace(value=0) for x in given.products))
        super().__init__(given, precision, products)
        starts = zip(products, self._starts, strict=True)
        self._strips = {x: self._at(x, f"shared_memory() + {self.end + start}") for x, start in starts}
        for x, strips in self._strips.items():
            sizes = f"{FRAGMENT * self._layout.owners * self._share(x)}, {self._factors[x].shape[1]}"
            self.staging.append(f"Layout::stage<{sizes}>({strips}, {self.in_place(x)});")
        self.staging.append("publish_to_products();")
        self.end += self._bytes

    def factor(self, product: Factors) -> str:
        return self._strips[product._replace(value=0)]


class StreamedStrips(_Strips):
    """An earlier launch casts them. A product's strips then come in batches of so many fragments of terms."""

    def __init__(self, given: Given, precision: Precision, batches: Mapping[Factors, int], rows: int) -> None:
        super().__init__(given, precision, list(given.products))
        self._cast, source = scratch(self._bytes, dtype=torch.uint8), given.source
        starts = [
            start + k * self._term_bytes(x)
            for x, start in zip(given.products, self._starts, strict=True)
            for k in range(0, self._terms(x), batches[x])
        ]
        slot_bytes = max(batches[x] * self._term_bytes(x) for x in given.products)
        slots = min(_MOST_SLOTS, self._layout.ring_bytes // slot_bytes)
        ring = f"Ring<{slots}, {slot_bytes}, Layout::kWarps>"
        self.members.append(
            f"StripStream<{precision.type}, {self._layout.owners}, {len(starts)}, {ring}, {self.end}> weights;"
        )
        cast, table = source.pointer(self._cast, "const unsigned char"), source.table((*starts, self._bytes))
        self.staging.append(f"weights.start({cast}, {table}, Layout::own_tiles({source.number(rows)}));")
        self.end += _ALIGNMENT * ceil_div(ring_bytes(slots, slot_bytes), _ALIGNMENT)

    def factor(self, product: Factors) -> str:
        return "weights"

    def launches(self) -> list[Launch]:
        source, lines, blocks = Source(dynamic=False), [], 0
        cast = source.pointer(self._cast, "unsigned char")
        for x, start in zip(self._given.products, self._starts, strict=True):
            arguments = f"{self._at(x, f'{cast} + {start}')}, {source.matrix(self._factors[x])}, block - {blocks}"
            blocks += self._layout.owners * self._share(x)
            lines.append(f"if (block < {blocks}) return pack_strips<{self._factors[x].shape[1]}>({arguments});")
        return [packing(source.config(), lines, blocks)]
