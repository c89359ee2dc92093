"""How attention makes weights of the products of queries and keys, and all of attention in PyTorch's ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Expression, vjp

from ..linear.precision import FINE_FLOAT32
from ..linear.program import DTYPES

MAX_TOKENS = 32
MAX_SIZE = 128
MAX_OPERANDS = 4
FIXED_INPUTS = "product", "query", "key"  # the last two count the tokens


class Scores(NamedTuple):
    softmax: str  # a kind of `Element.softmax`
    precision: str  # of both products: "float32", "float16" or "bfloat16"
    function: Expression  # of the `FIXED_INPUTS`, and then of the operands

    def __str__(self) -> str:
        return f"{self.softmax} {self.precision} {self.function}"

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> Scores:
        softmax, precision, function = text.split(" ", 2)
        return Scores(softmax, precision, Expression.parse(function))

    @property
    def operands(self) -> tuple[str, ...]:
        return self.function.inputs[len(FIXED_INPUTS) :]

    @property
    def factor_type(self) -> str:
        return FINE_FLOAT32.type if self.precision == "float32" else CUDA_TYPES[DTYPES[self.precision]]

    @property
    def softmax_constant(self) -> str:
        return f"Softmax::k{self.softmax.title()}"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The output and the weights, in float32. It rounds where the kernels do."""
        weights = self._weights(self._inputs(q, k, operands))
        return self._times(weights, v), weights

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor], grad: Tensor, grad_weights: Tensor | None
    ) -> list[Tensor]:
        """The gradients of q, k, v and the operands, before any sum over what they broadcast along."""
        inputs = self._inputs(q, k, operands)
        weights, grad_p = self._weights(inputs), self._times(grad, v.mT) + (0 if grad_weights is None else grad_weights)
        grad_scores = weights * (grad_p - (weights * grad_p).sum(-1, keepdim=True))
        grad_products, _, _, *others = vjp(self.function)(*inputs, grad_scores)[:-1]
        return [self._times(grad_products, k), self._times(grad_products.mT, q), self._times(weights.mT, grad), *others]

    def _times(self, a: Tensor, b: Tensor) -> Tensor:
        with torch.autocast(a.device.type, enabled=False):
            return a.to(DTYPES[self.precision]).float() @ b.to(DTYPES[self.precision]).float()

    def _inputs(self, q: Tensor, k: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        query, key = (torch.arange(x.shape[-2], dtype=torch.float32, device=x.device) for x in (q, k))
        return [self._times(q, k.mT), query[:, None], key, *(x.float() for x in operands)]

    def _weights(self, inputs: Sequence[Tensor]) -> Tensor:
        (scores,) = self.function(*inputs)
        if self.softmax == "unshifted":
            return scores.exp() / scores.exp().sum(-1, keepdim=True)
        hidden = (scores == -torch.inf).all(-1, keepdim=True) & (self.softmax == "safe")
        return scores.softmax(-1).masked_fill(hidden, 0)
