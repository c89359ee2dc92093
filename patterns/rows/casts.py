"""The launches that cast the right factors of an op's streamed GEMMs: cuda_kernels/gemm/streamed.cuh."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fusion_backend.pattern import Gpu

from ..common.sizes import ceil_div
from ..common.tensors import scratch
from .precision import Precision
from .problems import Problems
from .source import Source
from .tiling import WARPS
from .wide import WideTiling
from .work import waiting_block


class Factor(NamedTuple):
    """Of one term of a sum of products. The fragments of rows come from each of its matrices in turn."""

    matrices: Sequence[Tensor]
    batch: int | None = None  # the axis that has the op's rows

    @property
    def depth(self) -> int:
        return self.matrices[0].shape[1]

    def printed(self, source: Source) -> str:
        first, *others = (source.matrix(x, self.batch) for x in self.matrices)
        return f"alternating({first}, {others[0]})" if others else first


class CastFactor(NamedTuple):
    batch_type: str
    memory: Tensor
    across: int  # tiles
    batches: int

    def printed(self, source: Source) -> str:
        return source.struct(f"CastFactor<{self.batch_type}>", self.memory, self.across, self.batches)


class CastLaunch(Problems):
    """It casts each factor once."""

    def __init__(self, gpu: Gpu, precision: Precision, typical: int | None) -> None:
        super().__init__(gpu, precision, typical)
        self._factors: dict[Hashable, CastFactor] = {}

    def cast(self, terms: Sequence[Factor], tiling: WideTiling, across: int) -> CastFactor:
        matrices = (x for term in terms for x in term.matrices)
        places = tuple((StorageWeakRef(x.untyped_storage()), x.storage_offset(), x.shape, x.stride()) for x in matrices)
        if (key := (places, len(terms), tiling.batch_type)) not in self._factors:
            self._factors[key] = self._cast(terms, tiling, across)
        return self._factors[key]

    def counters(self, count: int) -> Tensor:
        """They start at zero."""
        source, counters = self.source, scratch(count, dtype=torch.int32)
        call = f"clear_counters({source.pointer(counters, 'unsigned')}, {source.number(count)});"
        self.add(1, [call], 0, waiting_block(1))
        return counters

    def _cast(self, terms: Sequence[Factor], tiling: WideTiling, across: int) -> CastFactor:
        source, counts = self.source, [tiling.batches(term.depth) for term in terms]
        memory = scratch(across * sum(counts) * tiling.batch_bytes, dtype=torch.uint8)
        cast = CastFactor(tiling.batch_type, memory, across, sum(counts))
        self.use_warpgroups()
        for term, first, count in zip(terms, accumulate(counts, initial=0), counts, strict=False):
            arguments = term.printed(source), source.number(first), source.number(count)
            call = f"{cast.printed(source)}.fill(block, {', '.join(arguments)});"
            self.add(ceil_div(across * tiling.across * count * tiling.batch, WARPS), [call], 0, waiting_block(1))
        return cast


class Casts(NamedTuple):
    weights: CastLaunch  # at the op's start
    rows: CastLaunch  # just before the GEMM, since the op may compute them, and in chunks
