"""A pattern whose occurrences feed one another, and what it is told about one network of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..expression.expression import Expression
from ..graph.sizes import Size
from ..index.element import Element
from ..match.formulas.formula import Formula


@dataclass(frozen=True)
class Value:
    """A tensor that a network reads or computes.

    What a layer computes is [rows, width], and so is a piece of a stream. An input that is an operand of its
    expression only broadcasts to that. The formula's other tensors have one dim for each of their axes.
    """

    shape: tuple[Size, ...]
    dtype: torch.dtype
    requires_grad: bool


@dataclass(frozen=True)
class Layer:
    """One occurrence of the formula, with the pointwise code that follows it. The numbers are those of values."""

    stream: tuple[int, ...]  # the pieces that the model concatenates into the formula's first tensor
    tensors: Mapping[str, int]  # the formula's other tensors, which are always inputs
    precision: str  # how the model multiplies: "float64", "float32", "tf32", "float16" or "bfloat16"
    operands: tuple[int, ...]
    expression: Expression  # of the formula's output `y`, then of the operands `a0`, `a1`, ...
    results: tuple[int, ...]  # one for each output of the expression
    eps: float | None = None  # if `y` is a layer norm of the stream, with the tensors "gain" and "shift" if it has them


@dataclass(frozen=True)
class Ending:
    """Sums of layers' results, with the pointwise code that follows them. Its tensors are scalars or vectors."""

    kept: str  # "rows" or "columns" for a sum of each, or "" for one sum of all
    summed: tuple[int, ...]
    operands: tuple[int, ...]  # inputs
    counts: tuple[Size, ...]  # numbers that may be symbolic, such as the divisor of a mean
    expression: Expression  # of the sums `s0`, `s1`, ..., the operands `a0`, ..., and the counts `n0`, ...
    results: tuple[int, ...]


@dataclass(frozen=True)
class Network:
    """Layers over the same rows, in an order in which they can run."""

    rows: Size
    device: torch.device
    values: tuple[Value, ...]  # the inputs, then the results of each layer and each ending
    inputs: int
    layers: tuple[Layer, ...]
    outputs: tuple[int, ...]  # the results that the rest of the graph needs
    endings: tuple[Ending, ...] = ()


@dataclass(frozen=True)
class NetworkPattern:
    """A fusion of any number of layers, which may differ in width, branch and join.

    The formula has one output. Its axes and those of its first tensor are the rows and one more.

    `check(network)` gives the reason why the network cannot be fused as one, or None. It is asked again
    for each layer that could join, and a layer that it refuses starts a network of its own.

    `slower(network)` gives the reason why Inductor would do as well, or None. Only `fuse="auto"` asks.

    `rewrite(network, inputs)` is traced. It gets a tensor for each input and gives one for each output.
    Where the model passes no gradient to an input, it must not pass one either, not even zeros.

    `goal(element)`, if given, is asked about pointwise tensors and about sums that nothing broadcasts again. The
    pattern then takes only networks that compute a goal, ahead of the patterns without one. Such a network has endings,
    and may have layers with no stream.

    With `dropout`, an expression may call `drop`. Its noise is an input with the dtype int64: the rewrite gets a seed,
    and has to use `noise(seed, the input's number, rows, width)`.

    With `norms`, a layer norm over the columns of a result is a layer too.
    """

    family: str
    formula: Formula
    check: Callable[[Network], str | None]
    rewrite: Callable[[Network, Sequence[Tensor]], Sequence[Tensor]]
    slower: Callable[[Network], str | None] = lambda network: None
    goal: Callable[[Element], bool] | None = None
    dropout: bool = False
    norms: bool = False
