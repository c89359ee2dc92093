"""The types that the kernels multiply in, and what each costs. cuda_kernels/common/mma.cuh defines them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from fusion_backend.expression.expression import Operand

from ..common.sizes import FRAGMENT
from .steps import Body, Step

_PERIODIC_FUNCTIONS = {"sin", "cos", "tan"}
_LATENCY_BOUND_PRODUCTS, _NEGLIGIBLE_PRODUCTS = 1 << 28, 1 << 24  # with few rows, and with any
_PRODUCTS = {"Split<float>": (3, 0), "Split<__nv_bfloat16>": (1, 2), "Tf32": (1, 0), "float": (0, 0)}


class Precision(NamedTuple):
    """The costs are rough figures from an H100, which rank layouts and tilings, and go into estimates."""

    type: str
    fragment_bytes: int  # in shared memory
    product_instructions: int  # for each pair of fragments
    product_cycles: int
    cast_instructions: int  # for each fragment
    cast_cycles: int
    read_cycles: int  # for a fragment that is cast already
    finer: Precision | None = None  # for a layer with few inputs

    def of(self, step: Step) -> Precision:
        """Few inputs are often coordinates, whose rounding a sine or a steep activation magnifies."""
        is_layer = not any(x.transposed for x in step.products)
        has_few = 0 < sum(x.stop - x.start for x in step.products) <= FRAGMENT
        return self.finer if self.finer and is_layer and has_few else self

    @property
    def is_half(self) -> bool:
        return self.fragment_bytes == FRAGMENT_BYTES["__half"]

    @property
    def is_split(self) -> bool:
        return self.type.startswith("Split")

    @property
    def products(self) -> tuple[int, int]:
        """How many it takes for one, in TF32 and in 16 bits."""
        return _PRODUCTS.get(self.type, (0, 1))


FINE_FLOAT32 = Precision("Split<float>", 2048, 22, 60, 40, 60, 48)
PLAIN_FLOAT32 = Precision("float", 1024, 42, 100, 0, 0, 12)  # without tensor cores
PRECISIONS = {
    "float32": Precision("Split<__nv_bfloat16>", 1536, 18, 44, 50, 70, 48),
    "tf32": Precision("Tf32", 1024, 7, 32, 14, 40, 12, finer=FINE_FLOAT32),
    "float16": Precision("__half", 512, 4, 20, 14, 44, 10),
    "bfloat16": Precision("__nv_bfloat16", 512, 4, 20, 14, 44, 10),
}
FRAGMENT_BYTES = {each.type: each.fragment_bytes for each in (PLAIN_FLOAT32, FINE_FLOAT32, *PRECISIONS.values())}


def choose_precision(body: Body, values: Mapping[int, Tensor], rows: int, few_rows: bool) -> Precision:
    """The finer float32 takes half as many products again.

    It is used where the time does not go to products, and before a periodic function, whose argument is often large.
    """
    if body.precision != "float32":
        return PRECISIONS[body.precision]
    widths = {x: tensor.shape[-1] for x, tensor in values.items() if tensor.dim()}
    weights = max(
        sum(step.width * widths[product.value] for step in body.steps for product in step.products),
        sum(widths[grad.left] * widths[x] for uses in body.weight_grads.values() for grad in uses for x in grad.right),
    )
    if rows * weights <= (_LATENCY_BOUND_PRODUCTS if few_rows else _NEGLIGIBLE_PRODUCTS):
        return FINE_FLOAT32._replace(finer=PLAIN_FLOAT32)
    return FINE_FLOAT32 if _computes_an_angle(body) else PRECISIONS["float32"]


def _computes_an_angle(body: Body) -> bool:
    """Whether a product leads to the argument of a periodic function."""
    multiplied: set[int] = set()
    for step in body.steps:
        first, *names = step.expression.inputs
        reached: set[Operand] = {name for name, x in zip(names, step.operands, strict=True) if x in multiplied}
        if step.products or multiplied.intersection(step.whole_rows):
            reached |= {first, *(name for name, x in zip(names, step.operands, strict=True) if x not in step.reads)}
        for i, (function, arguments) in enumerate(step.expression.statements):
            if reached.intersection(arguments):
                if function in _PERIODIC_FUNCTIONS:
                    return True
                reached.add(i)
        multiplied.update(step.results if reached else ())
    return False
