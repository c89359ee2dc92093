"""Weight gradients as problems of a grouped GEMM, and the launch that adds up their parts."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from fusion_backend.pattern import Gpu, Launch

from ..common.sizes import ceil_div
from ..common.tensors import scratch
from .chain import Partials
from .grouped_gemm import GroupedGemm
from .precision import Precision
from .problems import Problems
from .steps import WeightGrad

CHUNK_ROWS = 1 << 15  # the fewest, where the rows pass in chunks

_ROWS_PER_SUM = 1024  # that one thread block adds up for a bias

WeightGrads = Sequence[tuple[WeightGrad, Tensor]]  # the uses of a weight have the same result


def adding_up(gpu: Gpu, precision: Precision, partials: Iterable[Partials]) -> list[Launch]:
    gemm = Problems(gpu, precision, None)
    for stack, typical, result in partials:
        gemm.sum_rows(stack, _flat(result), typical)
    return gemm.launches()


def zeroing(gpu: Gpu, precision: Precision, weight_grads: WeightGrads) -> list[Launch]:
    results = dict.fromkeys(result for _, result in weight_grads)
    return adding_up(gpu, precision, (Partials(_flat(result)[:0], 0, result) for result in results))


class GradProblems:
    """Over so many chunks of rows. Each gradient is known by its place in the list, and `own` has the problems."""

    def __init__(
        self, weight_grads: WeightGrads, exact: Iterable[int], chunks: int, chunk_rows: int, typical: int | None
    ) -> None:
        """The values that are `exact` lose nothing as factors."""
        self._grads, self._chunks, self._chunk_rows, self._typical = weight_grads, chunks, chunk_rows, typical
        self._biases: dict[int, int] = {}  # by the weight gradient that brings each along
        for left in exact:
            self._pair(left)
        self.own = {i: grad for i, (grad, _) in enumerate(weight_grads) if i not in self._biases.values()}
        self.partials: dict[Tensor, Partials] = {}  # of the results that have any

    def add(
        self, gemm: GroupedGemm, index: int, chunk: int, values: Mapping[int, Tensor], multiprocessors: int
    ) -> None:
        grad, result = self._grads[index]
        left, pieces, rows = values[grad.left], [values[x] for x in grad.right], self._typical or self._chunk_rows
        if not pieces:
            splits, typical_splits = ceil_div(self._chunk_rows, _ROWS_PER_SUM), ceil_div(rows, _ROWS_PER_SUM)
            target = self._target(index, chunk, splits, typical_splits)
            return gemm.sum_rows(left, target, ceil_div(self._typical or len(left), typical_splits))
        itemsize = max(values[x].itemsize for use in self._uses(index).values() for x in use.values)
        sizes = len(result), tuple(x.shape[1] for x in pieces), rows, itemsize
        tilings = gemm.weight_grad_tilings(*sizes, multiprocessors, grad.most_splits or multiprocessors)
        splits = tilings[0].splits
        target = self._target(index, chunk, splits, splits).as_strided(result.shape, result.stride())
        sums = self._target(self._biases[index], chunk, splits, splits) if index in self._biases else None
        for piece, part, tiling in zip(pieces, target.split([x.shape[1] for x in pieces], 1), tilings, strict=True):
            gemm.outer_product(left, piece, part, tiling, result.numel(), sums)
            sums = None

    def _uses(self, index: int) -> dict[int, WeightGrad]:
        return {i: use for i, (use, result) in enumerate(self._grads) if result is self._grads[index][1]}

    def _pair(self, left: int) -> None:
        """Gives the biases with that left factor to weights with it. A bias's uses all go to one weight, or none."""
        alike = [i for i, (grad, _) in enumerate(self._grads) if grad.left == left]
        biases = (i for i in alike if not self._grads[i][0].right and i not in self._biases.values())
        weights = (i for i in alike if self._grads[i][0].right and i not in self._biases)
        for bias, weight in zip(biases, weights, strict=False):
            free = {use.left: i for i, use in self._uses(weight).items() if i not in self._biases}
            pairs = {free[use.left]: i for i, use in self._uses(bias).items() if use.left in free}
            if len(pairs) == len(self._uses(bias)):
                self._biases |= pairs

    def _target(self, index: int, chunk: int, splits: int, typical_splits: int) -> Tensor:
        """A row for each split's part of a gradient. If there is only one in all, that is the result."""
        result, uses, chunks = self._grads[index][1], list(self._uses(index)), self._chunks
        # The kernels for the most rows serve calls with several chunks too.
        typical_chunks = chunks if self._typical is None else 1 + (self._typical >= CHUNK_ROWS)
        if (copies := typical_splits * typical_chunks * len(uses)) == 1 and splits * chunks == 1:
            return _flat(result)
        partials = Partials(scratch(splits * chunks * len(uses), result.numel()), copies, result)
        first = (uses.index(index) * chunks + chunk) * splits
        return self.partials.setdefault(result, partials).stack[first : first + splits]


def _flat(result: Tensor) -> Tensor:
    return result.as_strided((1, result.numel()), (result.numel(), 1))
