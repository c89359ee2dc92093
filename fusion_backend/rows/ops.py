"""What each op of the row IR means: the shapes that it takes, and its value in PyTorch's ops."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..expression.noise import noise
from . import across, columns, lookups
from .ir import ROWS, Instruction, RowProgram, Value

_FOLDS: dict[str, Callable[..., Tensor]] = {"max": torch.amax, "min": torch.amin, "logsumexp": torch.logsumexp}


class _Call(NamedTuple):
    """One run of a program."""

    sizes: Sequence[Any]
    device: torch.device
    factor_dtype: torch.dtype
    working_dtype: torch.dtype

    def factor(self, x: Tensor) -> Tensor:
        return x.to(self.factor_dtype).to(self.working_dtype)

    def joined_factors(self, pieces: Iterable[Tensor]) -> Tensor:
        return torch.cat(list(map(self.factor, pieces)), 1)


class Op(NamedTuple):
    fits: Callable[..., bool]  # takes the instruction, its result and its operands
    evaluate: Callable[..., Any]  # takes the call, the instruction and a tensor for each operand
    is_transient: bool = False  # whether its result stays in registers, where only the map after it can read it
    is_source: bool = False  # whether it is made where it is read, like an input
    is_lazy: bool = False  # whether each map that reads its result computes that, from whole rows of its operands


def _by_rows(*values: Value) -> bool:
    return all(x.shape == (ROWS, x.width) for x in values)


def _total_width(values: Iterable[Value]) -> int:
    return sum(x.width for x in values)


def _broadcasts(x: Value, y: Value) -> bool:
    return len(x.shape) <= len(y.shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))


def _map_fits(each: Instruction, y: Value, *operands: Value) -> bool:
    alike = all(x.shape == y.shape for x in each.results) and len(each.results) == len(each.expression.outputs)
    fits = all(_broadcasts(x, y) and (x.dtype != torch.int64 or y.is_matrix) for x in operands)
    return alike and fits and (_by_rows(y) or len(y.shape) < 2)


def _map(call: _Call, each: Instruction, *operands: Tensor) -> Sequence[Tensor]:
    expression, given = each.expression, [x.to(call.working_dtype) for x in operands]
    if not given:  # an input tells the dtype and the device
        expression = replace(expression, inputs=("unread",))
        given = [torch.zeros((), dtype=call.working_dtype, device=call.device)]
    return [y.expand(each.result.sized(call.sizes[0])) for y in expression(*given)]


def grad_terms(each: Instruction, operands: Sequence[Any]) -> Iterable[tuple[Any, Any, int]]:
    """The gradient, the weight and the first column in each product of a `matmul_grad`."""
    return zip(operands[::2], operands[1::2], each.get("starts"), strict=True)


def _matmul_grad_fits(each: Instruction, y: Value, *operands: Value) -> bool:
    terms = grad_terms(each, operands)
    return all(_by_rows(y, g) and w.shape == (g.width, w.width) and 0 <= at <= w.width - y.width for g, w, at in terms)


def _matmul_grad(call: _Call, each: Instruction, *operands: Tensor) -> Any:
    terms = grad_terms(each, operands)
    return sum(call.factor(g) @ call.factor(w.narrow(1, at, each.result.width)) for g, w, at in terms)


def uses(each: Instruction, operands: Sequence[Any] | None = None) -> list[tuple[Any, ...]]:
    """The gradient and the pieces in each term of an `outer_sum`. A term ends where its pieces fill the result."""
    found: list[tuple[Any, ...]] = []
    missing = 0
    for x, operand in zip(each.operands, operands or each.operands, strict=True):
        found.append((*found.pop(), operand) if missing > 0 else (operand,))
        missing = missing - x.width if missing > 0 else each.result.width * each.result.is_matrix
    return found


def _outer_sum_fits(each: Instruction, y: Value, *operands: Value) -> bool:
    shapes = {(g.width, _total_width(pieces)) if pieces else (g.width,) for g, *pieces in uses(each)}
    return _by_rows(*operands) and shapes == {y.shape}


def _outer_sum(call: _Call, each: Instruction, *operands: Tensor) -> Any:
    def term(g: Tensor, *pieces: Tensor) -> Tensor:
        return call.factor(g).T @ call.joined_factors(pieces) if pieces else g.to(call.working_dtype).sum(0)

    return sum(term(*use) for use in uses(each, operands))


def _layer_norm(call: _Call, each: Instruction, x: Tensor, grad: Tensor | None = None) -> Tensor:
    centred = (x := x.to(call.working_dtype)) - x.mean(1, keepdim=True)
    scale = torch.rsqrt(centred.square().mean(1, keepdim=True) + each.get("eps"))
    if grad is None:
        return centred * scale
    y, grad = centred * scale, grad.to(call.working_dtype)
    return (grad - grad.mean(1, keepdim=True) - (grad * y).mean(1, keepdim=True) * y) * scale


def _is_sum_of(y: Value, x: Value) -> bool:
    return _by_rows(x) and y.shape in ((), (ROWS,), (x.width,))


def _sum(call: _Call, each: Instruction, x: Tensor) -> Tensor:
    return x.double().sum(1 if each.result.has_rows else 0 if each.result.shape else (0, 1))


def broadcast(each: Instruction, x: Tensor, rows: Any) -> Tensor:
    """The view of its operand that a `broadcast` gives."""
    return (x[:, None] if each.operands[0].has_rows else x).expand(each.result.sized(rows))


OPS = {
    "map": Op(_map_fits, _map),
    "matmul": Op(
        lambda each, y, w, x, *more: _by_rows(y, x, *more) and w.shape == (y.width, _total_width([x, *more])),
        lambda call, each, w, *pieces: call.joined_factors(pieces) @ call.factor(w).T,
        is_transient=True,
    ),
    "matmul_grad": Op(_matmul_grad_fits, _matmul_grad, is_transient=True),
    "outer_sum": Op(_outer_sum_fits, _outer_sum),
    "layer_norm": Op(lambda each, y, x: _by_rows(y) and x.shape == y.shape, _layer_norm, is_transient=True),
    "layer_norm_grad": Op(
        lambda each, y, x, g: _by_rows(y) and x.shape == g.shape == y.shape, _layer_norm, is_transient=True
    ),
    "slice": Op(
        lambda each, y, x: _by_rows(y, x) and 0 <= each.get("start") <= x.width - y.width,
        lambda call, each, x: x.narrow(1, each.get("start"), each.result.width),
    ),
    "concat": Op(
        lambda each, y, *pieces: _by_rows(y, *pieces) and y.width == _total_width(pieces),
        lambda call, each, *pieces: torch.cat(pieces, 1),
    ),
    "take": Op(
        lambda each, y, x: _by_rows(y, x) and columns.table_fits(each, y, x),
        lambda call, each, x: columns.reduce(each, x),
        is_lazy=True,
    ),
    "reduce": Op(
        lambda each, y, x: _by_rows(y, x) and columns.table_fits(each, y, x),
        lambda call, each, x: columns.reduce(each, x.to(call.working_dtype)),
        is_lazy=True,
    ),
    "gather": Op(
        lambda each, y, x, index: _by_rows(y, x, index) and columns.index_fits(each, x, y, index),
        lambda call, each, x, index: columns.gather(each, x, index),
        is_lazy=True,
    ),
    "scatter": Op(
        lambda each, y, x, index: _by_rows(y, x, index) and columns.index_fits(each, y, x, index),
        lambda call, each, x, index: columns.scatter(each, x.to(call.working_dtype), index),
        is_lazy=True,
    ),
    "lookup": Op(
        lookups.fits,
        lambda call, each, table, *others: lookups.look_up(each, table, others, call.sizes[0], call.working_dtype),
    ),
    "repeat": Op(across.repeat_fits, lambda call, each, x: across.repeat(each, x, call.sizes[0]), is_source=True),
    "index_reduce": Op(
        across.index_fits, lambda call, each, *given: across.index_reduce(each, given, call.sizes, call.working_dtype)
    ),
    "group_reduce": Op(across.group_fits, lambda call, each, x: across.group_reduce(each, x.to(call.working_dtype))),
    "moments": Op(across.moments_fit, lambda call, each, x: across.moments(each, x.to(call.working_dtype))),
    "sum": Op(lambda each, y, x: _is_sum_of(y, x), _sum, is_transient=True),
    "fold": Op(
        lambda each, y, x: _by_rows(x) and y.shape == (ROWS,) and each.get("kind") in _FOLDS,
        lambda call, each, x: _FOLDS[each.get("kind")](x.detach().to(call.working_dtype), 1),
        is_transient=True,
    ),
    "broadcast": Op(
        lambda each, y, x: _is_sum_of(x, y) and x.dtype == y.dtype,
        lambda call, each, x: broadcast(each, x, call.sizes[0]),
    ),
    "rand": Op(
        lambda each, y, seed: _by_rows(y) and (seed.dtype, seed.shape) == (torch.int64, ()),
        lambda call, each, seed: noise(seed, each.get("stream"), call.sizes[0], each.result.width),
        is_source=True,
    ),
    "size": Op(
        lambda each, y: y.shape == (),
        lambda call, each: torch.full((), call.sizes[each.get("index")], dtype=call.working_dtype, device=call.device),
        is_source=True,
    ),
}
TOTALS = ("sum", "fold")  # the ops that make a vector or a scalar of a matrix
TRANSIENT = {name for name, op in OPS.items() if op.is_transient}
SOURCES = {name for name, op in OPS.items() if op.is_source}
LAZY = {name for name, op in OPS.items() if op.is_lazy}


def interpret(program: RowProgram, inputs: Sequence[Tensor], sizes: Sequence[Any], exact: bool = False) -> list[Tensor]:
    """Runs the program with PyTorch's ops, which autograd can differentiate. The first size is the number of rows.

    Each result is rounded to its dtype, as in the kernels. With `exact`, everything is computed in float64 instead.
    """
    is_double = exact or any(x.dtype == torch.float64 for x in program.values)
    working_dtype = torch.float64 if is_double else torch.float32
    call = _Call(sizes, inputs[0].device, working_dtype if exact else program.factor_dtype, working_dtype)
    tensors = dict(zip(program.inputs, inputs, strict=True))
    for each in program.instructions:
        operands = list(map(tensors.__getitem__, each.operands))
        if program.ensemble and (each.result.shape or each.op == "sum"):
            found = _for_each_network(call, each, operands, program.ensemble)
        else:
            found = _evaluate(call, each, operands)
        for x, tensor in zip(each.results, found, strict=True):
            tensors[x] = tensor.to(working_dtype if exact else x.dtype)
    return [tensors[x] for x in program.outputs]


def _evaluate(call: _Call, each: Instruction, operands: Sequence[Tensor]) -> list[Tensor]:
    found = OPS[each.op].evaluate(call, each, *operands)
    return [found] if isinstance(found, Tensor) else list(found)


def _for_each_network(call: _Call, each: Instruction, operands: Sequence[Tensor], count: int) -> list[Tensor]:
    given = [y if y.dim() > len(x.shape) else [y] * count for x, y in zip(each.operands, operands, strict=True)]
    found = (_evaluate(call, each, [x[i] for x in given]) for i in range(count))
    stacks = [torch.stack(results) for results in zip(*found, strict=True)]
    return stacks if each.result.shape else [stacks[0].sum(0)]
