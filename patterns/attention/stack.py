"""What the encoder ops compute: layers of one kind, each of one or two sublayers.

A sublayer is `x + outer(middle(inner(x)))`, with a norm before the branch or after the sum. The first one's middle is
attention, and the second one's an activation, of one input or of two. Dropout may follow the middle and the branch.
A decoder is no other kind of stack: its norms do not centre, and heads.py has the rest.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Expression
from fusion_backend.rows.ir import FACTOR_DTYPES

from .dropout import check_seed
from .heads import PARTS, Heads
from .rotation import MAX_TABLES, MEMBERS
from .scores import MAX_SIZE, MAX_TOKENS
from .source import require

MAX_WIDTH = 256
MAX_HIDDEN = 1024
MAX_LAYERS = 32
MAX_PIECES = 8


class Sublayer(NamedTuple):
    norm: str  # "before", "after" or "nowhere"
    eps: float
    middle: Heads | Expression  # an activation's inputs are the parts of the inner layer's output
    hidden_dropout: float = 0.0  # after an activation
    output_dropout: float = 0.0
    centres: bool = True  # or else the norm is an RMS norm
    gain_offset: float = 0.0  # which is added to the norm's weight

    @property
    def dropouts(self) -> tuple[float, float]:
        """In the middle, and after the branch."""
        return self.heads.scores.dropout if self.heads else self.hidden_dropout, self.output_dropout

    @property
    def parts(self) -> int:
        return PARTS if isinstance(self.middle, Heads) else len(self.middle.inputs)

    @property
    def heads(self) -> Heads | None:
        return self.middle if isinstance(self.middle, Heads) else None

    @property
    def tensors(self) -> int:
        return 2 * PARTS + 4 + (self.heads.operands if self.heads else 0)


class Tensors(NamedTuple):
    """A sublayer's inputs, or anything else that there is one of for each. The weights are [outputs, inputs]."""

    inner: Sequence[Any]  # up to three, whose outputs lie side by side
    inner_biases: Sequence[Any]
    outer: Any
    outer_bias: Any
    norm_weight: Any
    norm_bias: Any
    operands: Sequence[Any] = ()  # of the scores, each [batch, heads, queries, keys], and then any rotation's tables

    @staticmethod
    def of(flat: Sequence[Any]) -> Tensors:
        count = sum(x is not None for x in flat[:PARTS])
        outer, outer_bias, norm_weight, norm_bias, *operands = flat[2 * PARTS :]
        return Tensors(flat[:count], flat[PARTS:][:count], outer, outer_bias, norm_weight, norm_bias, operands)

    def flat(self) -> list[Any]:
        spare = [None] * (PARTS - len(self.inner))
        return [*self.inner, *spare, *self.inner_biases, *spare, *self[2:6], *self.operands]

    @property
    def expanded(self) -> list[int]:
        return [weight.shape[0] for weight in self.inner]


class Saved(NamedTuple):
    """What a sublayer's forward pass leaves for the backward pass. Each has a row for each token."""

    input: Any
    expanded: Any  # after any rotation
    norm_input: Any  # only with a norm
    mixed: Any  # only for attention


class Factors(NamedTuple):
    """What a sublayer's backward pass leaves to be summed over the rows."""

    grad_output: Any
    grad_expanded: Any
    norm_weight_terms: Any  # only with a norm
    norm_bias_terms: Any
    mixed: Any  # only for an activation


class Stack(NamedTuple):
    """The input comes in pieces along the tokens. Those and the output are [batch, tokens, width]."""

    precision: str
    sublayers: tuple[Sublayer, ...]  # of one layer
    layers: int
    pieces: tuple[tuple[int, str], ...]  # the length and the dtype of each
    dtype: str  # of the output
    picked: int | None = None  # the only token that the output has
    tokens_first: bool = False  # in the output's memory
    skipped: int = 0  # layers before it that have the same seed

    def __str__(self) -> str:
        kinds = [(*x[:2], x.heads.as_json() if x.heads else str(x.middle), *x[3:]) for x in self.sublayers]
        return json.dumps([self.precision, kinds, *self[2:]])

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> Stack:
        def middle(x: Any) -> Heads | Expression:
            return Expression.parse(x) if isinstance(x, str) else Heads.from_json(x)

        precision, sublayers, layers, pieces, *rest = json.loads(text)
        kinds = tuple(Sublayer(norm, eps, middle(x), *more) for norm, eps, x, *more in sublayers)
        return Stack(precision, kinds, layers, tuple(map(tuple, pieces)), *rest)

    @property
    def tokens(self) -> int:
        return sum(length for length, _ in self.pieces)

    @property
    def factor_dtype(self) -> torch.dtype:
        return FACTOR_DTYPES[self.precision]

    @property
    def all_sublayers(self) -> tuple[Sublayer, ...]:
        return self.sublayers * self.layers

    def streams(self, sublayer: int) -> tuple[int, int]:
        """Those of the noise for its `dropouts`."""
        first = 2 * (self.skipped * len(self.sublayers) + sublayer)
        return first, first + 1

    def tensors(self, flat: Sequence[Any]) -> list[Tensors]:
        """For each of `all_sublayers`."""
        rest = iter(flat)
        return [Tensors.of([next(rest) for _ in range(each.tensors)]) for each in self.all_sublayers]

    def saved(self, flat: Sequence[Any]) -> list[Saved]:
        rest = iter(flat)
        return [Saved(*_filled(rest, True, True, x.norm != "nowhere", x.heads)) for x in self.all_sublayers]

    def factors(self, flat: Sequence[Any]) -> list[Factors]:
        rest = iter(flat)
        return [
            Factors(*_filled(rest, True, True, *[x.norm != "nowhere"] * 2, not x.heads)) for x in self.all_sublayers
        ]

    def check(self, flat: Sequence[Tensor | None], seed: Tensor | None, batch: int) -> list[Tensors]:
        """Raises unless the kernels could index the tensors safely."""
        require(0 < self.tokens <= MAX_TOKENS and 0 <= (self.picked or 0) < self.tokens, "the tokens do not fit")
        require(0 < self.layers <= MAX_LAYERS, f"a stack has 1 to {MAX_LAYERS} layers")
        require(len(flat) == sum(each.tensors for each in self.all_sublayers), "a stack has other tensors")
        check_seed(seed, *(p for each in self.sublayers for p in each.dropouts))
        tensors = self.tensors(flat)
        for i, (kind, each) in enumerate(zip(self.all_sublayers, tensors, strict=True)):
            _check_shapes(kind, each, tensors[0].outer.shape[0], (batch, self.tokens))
            require(_layouts(each) == _layouts(tensors[i % len(self.sublayers)]), "the layers' tensors are not alike")
        return tensors


def _filled(rest: Iterator[Any], *present: Any) -> list[Any]:
    return [next(rest) if each else None for each in present]


def _layouts(tensors: Tensors) -> list[Any]:
    fixed = tensors._replace(operands=()).flat()
    return [*(x is not None and (x.shape, x.stride(), x.dtype) for x in fixed), *(x.dtype for x in tensors.operands)]


def _check_shapes(kind: Sublayer, x: Tensors, width: int, rows: tuple[int, int]) -> None:
    heads, mixed = kind.heads, x.outer.shape[1]
    vectors = [*zip(x.inner_biases, x.expanded, strict=True), *((each, width) for each in x[3:6])]
    fits = (
        0 < x.outer.shape[0] == width <= MAX_WIDTH
        and all(weight.shape[1:] == (width,) for weight in x.inner)
        and all(each is None or (each.shape == (size,) and each.is_contiguous()) for each, size in vectors)
        and all((weight.dtype, weight.stride()) == (x.inner[0].dtype, x.inner[0].stride()) for weight in x.inner)
        and len({bias.dtype for bias in x.inner_biases if bias is not None}) <= 1
        and all(each is None or each.dtype in CUDA_TYPES for each in x._replace(operands=()).flat())
    )
    require(fits, "a sublayer's parameters do not fit")
    if heads is None:
        fits = kind.parts <= 2 and x.expanded in ([mixed] * kind.parts, [mixed * kind.parts])
        return require(fits and mixed > 0, "a feed-forward block's weights do not fit")
    require(heads.number * heads.size == mixed and 0 < heads.size <= MAX_SIZE, "the heads do not fit")
    require(heads.covers(x.expanded), "q, k and v must use each row of their weights once")
    if turn := heads.rotation:
        fits = 0 < 2 * turn.pairs <= heads.size and len(turn.function.outputs) == len(MEMBERS)
        require(fits and len(turn.tables) <= MAX_TABLES and turn.is_linear, "the rotation does not fit")
    for operands, columns in zip(heads.split(x.operands), (rows[1], turn.pairs if turn else 0), strict=True):
        whole = rows[0], heads.number, rows[1], columns
        broadcast = all(each.dim() == 4 and torch.broadcast_shapes(each.shape, whole) == whole for each in operands)
        require(broadcast, "an operand does not broadcast")
