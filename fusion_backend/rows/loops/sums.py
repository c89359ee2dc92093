"""A body's sums across the rows, and the code on those. They are computed after the loop, for all turns at once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ir import RowProgram, Value


def after_sums(program: RowProgram, wanted: Sequence[Value]) -> RowProgram:
    """The code that gives these scalars and vectors. Its inputs are the program's, and the matrices that it sums."""
    summands = (each.operands[0] for each in program.find("sum"))
    return replace(program, inputs=(*dict.fromkeys(summands), *program.inputs), outputs=tuple(wanted)).pruned()


def evaluate(program: RowProgram, given: Mapping[Value, Tensor], sizes: Sequence[Any]) -> dict[Value, Tensor]:
    """Each tensor has a first dim for the turns, or for one that stands for all. This is traced."""
    tensors, like = dict(given), next(iter(given.values()))
    for each in program.instructions:
        y, operands = each.result, [tensors[x] for x in each.operands]
        if each.op == "size":
            found: Sequence[Tensor] = [like.new_full((1,), sizes[each.get("index")], dtype=torch.float32)]
        elif each.op == "sum":
            found = [operands[0].sum(2 if y.has_rows else 1 if y.shape else (1, 2), dtype=torch.float32)]
        else:
            found = each.expression(*((x[:, None] if x.dim() <= len(y.shape) else x).float() for x in operands))
        tensors |= {x: tensor.to(x.dtype) for x, tensor in zip(each.results, found, strict=True)}
    return {x: tensors[x] for x in program.outputs}
