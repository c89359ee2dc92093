"""Which steps share one problem of a grouped GEMM, and hand on their values in registers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from .sinks import Sink
from .steps import Step

_ALIGNMENT = 4  # of the elements that a lane moves at once


@dataclass(frozen=True, eq=False)
class Group:
    """Steps of one width. It reads the `values` that they do not compute, and writes `stored` and the `sinks`."""

    rows: int
    steps: Sequence[Step]
    values: Mapping[int, Tensor]
    stored: Collection[int]
    sinks: Sequence[Sink]
    first_row: int  # among those of the whole op

    @property
    def span(self) -> range:
        return range(self.first_row, self.first_row + self.rows)


def grouped(steps: Sequence[Step], values: Mapping[int, Tensor]) -> list[list[Step]]:
    """A step joins the one before it if it has no product, or if the two are one product with twice the columns."""

    def factors(step: Step) -> list[tuple[object, ...]]:
        weights = [(product.value, product.factor(values[product.weight])) for product in step.products]
        return [(x, w.shape, w.stride(), w.dtype, w.storage_offset() % _ALIGNMENT) for x, w in weights]

    def joins(group: Sequence[Step], step: Step) -> bool:
        if step.width != group[0].width or step.mixes_columns:
            return False
        if not step.products:
            return any(x in step.operands for other in group for x in other.results)
        return factors(step) == factors(group[0]) and not any(other.products for other in group[1:])

    groups: list[list[Step]] = []
    for step in steps:
        if groups and joins(groups[-1], step):
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups
