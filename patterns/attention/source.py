"""Collects a kernel's arguments and its config.h. The structs that the arguments fill are in cuda_kernels/attention."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..common.checks import requirement
from ..common.config import FamilyConfig
from ..common.tensors import or_absent, pack_of

MAX_PLACES = 1 << 31

require = requirement("attention")


class Source(FamilyConfig):
    family = "attention"

    def batch(self, shape: Sequence[int]) -> None:
        """Adds a `Batch`."""
        require(math.prod(shape) < MAX_PLACES, "the leading dims have 2^31 places or more")
        self.define(kDims=len(shape))
        self.add(math.prod(shape), *shape)

    def batched(self, **tensors: Tensor) -> None:
        """Adds a `Batched` for each, and gives its type that name."""
        for name, x in tensors.items():
            self.define(**{name: f"Batched<{self.type_name(x.dtype)}, kDims, {pack_of(x)}>"})
            self.strided(x, x.dim())

    def operands(self, tensors: Sequence[Tensor], dims: int) -> str:
        """Adds an `Operands`, and gives its type."""
        for x in or_absent(tensors):
            self.strided(x, dims + 2)
        return f"Operands<{', '.join([str(dims), *(self.type_name(x.dtype) for x in tensors)])}>"
