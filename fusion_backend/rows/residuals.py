"""What a forward pass can leave behind, so that the backward pass need not repeat its products and sums."""

from dataclasses import replace

import torch

from ..expression.expression import Expression, Operand
from .ir import Emitter, Instruction, RowProgram
from .ops import TRANSIENT

_AFFINE = ("add", "sub")  # their derivatives read neither their operands nor their result
_NARROWING = ("round_to_half", "round_to_bfloat16", "real", "where")  # their result may have fewer bits than an operand


def with_residuals(program: RowProgram) -> RowProgram:
    """Gives each map a last result for each transient operand, such as a layer's pre-activation."""
    definitions, emitter = program.definitions(), Emitter(program.values)

    def extended(each: Instruction) -> Instruction:
        outputs, results = list(each.expression.outputs), list(each.results)
        for name, x in zip(each.expression.inputs, each.operands, strict=True):
            if x in definitions and (op := definitions[x].op) in TRANSIENT:
                dtype = inner_dtype(program, each) if op == "matmul" else torch.float32
                may_follow = dtype == torch.float32 or not _narrows(each.expression, name)
                outputs.append(_after_additions(each.expression, name) if may_follow else name)
                results.append(emitter.value(dtype, each.result.shape))
        expression = replace(each.expression, outputs=tuple(outputs))
        return replace(each, results=tuple(results), attributes=(("expression", expression),))

    return replace(program, instructions=tuple(extended(x) if x.op == "map" else x for x in program.instructions))


def inner_dtype(program: RowProgram, each: Instruction) -> torch.dtype:
    """The dtype of a map's inner values, as eager has them."""
    if any(x.dtype == program.factor_dtype for x in each.results):
        return program.factor_dtype
    # Autocast computes a loss in float32, from a product in bfloat16. In float16, what is added to that may overflow.
    follows_product = any(x.result in each.operands for x in program.find("matmul"))
    is_summed = any(x.operands[0] in each.results for x in program.find("sum"))
    return torch.bfloat16 if program.precision == "bfloat16" and follows_product and is_summed else torch.float32


def _after_additions(expression: Expression, last: Operand) -> Operand:
    while last not in expression.outputs:
        users = [i for i, (_, operands) in enumerate(expression.statements) if last in operands]
        if len(users) != 1 or expression.statements[users[0]][0] not in _AFFINE:
            break
        last = users[0]
    return last


def _narrows(expression: Expression, name: str) -> bool:
    """Whether a value that is computed from this input may be wider than the results."""
    reached: set[Operand] = {name}
    for i, (function, operands) in enumerate(expression.statements):
        if not reached.isdisjoint(operands):
            if function in _NARROWING:
                return True
            reached.add(i)
    return False
