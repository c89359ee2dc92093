"""Tells code on parameters alone, such as a masked or a noisy weight, from code on the samples."""

from collections.abc import Sequence

from torch import fx, nn

from ...graph import sizes
from ...graph.trace import Trace
from ...index.axes import extent
from ...torch_private import is_state
from ..columns import WIDEST
from .products import Product


class Weights:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._of_parameters, self._of_samples = trace, set[fx.Node](), set[fx.Node]()
        for node in (node for node in trace.graph.nodes if trace.storages(node)):
            is_argument = node.op == "placeholder" and not is_state(node)
            if is_argument or not self._of_samples.isdisjoint(node.all_input_nodes):
                self._of_samples.add(node)
            elif _is_parameter(node) or not self._of_parameters.isdisjoint(node.all_input_nodes):
                self._of_parameters.add(node)

    def likely(self, choices: Sequence[Product]) -> list[Product]:
        """Without those that take a computed weight for the rows, and the samples for a weight."""
        return [x for x in choices if not self._is_turned(x)] or list(choices)

    def is_statistic(self, product: Product) -> bool:
        """Whether it only multiplies a weight with a vector, as a spectral norm does. Inductor makes a loop of that."""
        factors = [factor.term.holders[0].node for factor in (product.x, product.weight)]
        is_apart = bool(self._of_samples) and self._of_samples.isdisjoint(factors)
        return is_apart and any(len(self._trace.meta[node].shape) == 1 for node in factors)

    def _is_turned(self, product: Product) -> bool:
        x, weight = (factor.term.holders[0].node for factor in (product.x, product.weight))
        rows = sizes.simplified(extent(product.rows))
        is_computed = x in self._of_parameters and x.op != "placeholder"
        return is_computed and weight in self._of_samples and isinstance(rows, int) and rows <= WIDEST


def _is_parameter(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), nn.Parameter)
