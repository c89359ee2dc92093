"""How attention makes weights of the products of queries and keys, and all of attention in PyTorch's ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import Expression, vjp

from ..common.tensors import DTYPES, times
from ..rows.precision import FINE_FLOAT32, PRECISIONS, Precision

MAX_TOKENS = 32
MAX_SIZE = 128
MAX_OPERANDS = 4
FIXED_INPUTS = "product", "query", "key"  # the last two count the tokens


class Scores(NamedTuple):
    softmax: str  # a kind of `Element.softmax`
    precision: str  # of both products: "float32", "float16" or "bfloat16"
    function: Expression  # of the `FIXED_INPUTS`, and then of the operands
    dropout: float = 0.0  # of the weights

    def __str__(self) -> str:
        return f"{self.softmax} {self.precision} {self.dropout!r} {self.function}"

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> Scores:
        softmax, precision, dropout, function = text.split(" ", 3)
        return Scores(softmax, precision, Expression.parse(function), float(dropout))

    @property
    def operands(self) -> tuple[str, ...]:
        return self.function.inputs[len(FIXED_INPUTS) :]

    @property
    def factors(self) -> Precision:
        return FINE_FLOAT32 if self.precision == "float32" else PRECISIONS[self.precision]

    @property
    def softmax_constant(self) -> str:
        return f"Softmax::k{self.softmax.title()}"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor], factors: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """The output and the weights, in float32. It rounds where the kernels do. `factors` are the dropout's."""
        weights = self._weights(self._inputs(q, k, operands)) * factors
        return self._times(weights, v), weights

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        operands: Sequence[Tensor],
        factors: Tensor | float,
        grad: Tensor,
        grad_weights: Tensor | None,
    ) -> list[Tensor]:
        """The gradients of q, k, v and the operands, before any sum over what they broadcast along."""
        inputs = self._inputs(q, k, operands)
        weights = self._weights(inputs)
        grad_p = (self._times(grad, v.mT) + (0 if grad_weights is None else grad_weights)) * factors
        grad_scores = weights * (grad_p - (weights * grad_p).sum(-1, keepdim=True))
        grad_products, _, _, *others = vjp(self.function)(*inputs, grad_scores)[:-1]
        grad_v = self._times((weights * factors).mT, grad)
        return [self._times(grad_products, k), self._times(grad_products.mT, q), grad_v, *others]

    def _times(self, a: Tensor, b: Tensor) -> Tensor:
        return times(a, b, DTYPES[self.precision])

    def _inputs(self, q: Tensor, k: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        query, key = (torch.arange(x.shape[-2], dtype=torch.float32, device=x.device) for x in (q, k))
        return [self._times(q, k.mT), query[:, None], key, *(x.float() for x in operands)]

    def _weights(self, inputs: Sequence[Tensor]) -> Tensor:
        (scores,) = self.function(*inputs)
        if self.softmax == "unshifted":
            return scores.exp() / scores.exp().sum(-1, keepdim=True)
        hidden = (scores == -torch.inf).all(-1, keepdim=True) & (self.softmax == "safe")
        return scores.softmax(-1).masked_fill(hidden, 0)
