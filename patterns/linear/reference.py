"""Runs a program with PyTorch's ops, off CUDA. It rounds where the kernels do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .program import Program


def run(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    values = dict(zip(program.inputs, inputs, strict=True))

    def factor(tensor: Tensor) -> Tensor:
        return tensor.to(program.factor_dtype).float()

    with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        for step in program.steps:
            y = inputs[0].new_zeros((len(inputs[0]), step.width), dtype=torch.float32)
            for term in step.terms:
                y.addmm_(factor(values[term.value]), factor(term.factor(values[term.weight])).T)
            results = step.expression(y, *(values[operand].float() for operand in step.operands))
            values |= {x: result.to(dtype) for x, result, dtype in zip(step.results, results, step.dtypes, strict=True)}

        found = [values[output] for output in program.outputs]
        for total in program.totals:
            left, right = values[total.left], [factor(values[x]) for x in total.right]
            found.append(factor(left).T @ torch.cat(right, 1) if right else left.float().sum(0))
        return [empty.copy_(value) for empty, value in zip(program.empty_results(inputs), found, strict=True)]
