"""Launches a map of scalars or vectors, such as a weighted total of losses. It finishes the sums that it reads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Config, Expression, Launch, Work

from ..common.sizes import WARP, ceil_div
from .sinks import FOLDS

_THREADS, _MOST_THREADS = 256, 1024
_SUM_CYCLES = 35  # for the square root of the number of parts
_PARTS_PER_THREAD = 8  # which are on their way at once


def launch(
    expression: Expression,
    given: Sequence[Any],
    in_parts: Sequence[str | None],
    outputs: Sequence[Tensor],
    most_parts: int,
) -> Launch:
    """The expression is `given` tensors and sizes. A tensor that is `in_parts` has those along its last dim.

    That names how they are reduced, such as "sum". The kernel is tuned for `most_parts` of them.
    """
    pairs = zip(given, in_parts, strict=True)
    inputs: dict[str, tuple[Any, Any]] = dict(zip(expression.inputs, pairs, strict=True)) or {"unread": (0, None)}
    order = sorted(inputs, key=lambda name: (not inputs[name][1], not isinstance(inputs[name][0], Tensor)))
    parts = [(x, kind) for x, kind in inputs.values() if kind]
    operands = [x for x, kind in inputs.values() if isinstance(x, Tensor) and not kind]
    counts, length = [x for x, _ in inputs.values() if not isinstance(x, Tensor)], outputs[0].numel()

    needed = ceil_div(most_parts, _PARTS_PER_THREAD)
    team = next((n for n in (1, WARP, _THREADS) if needed <= n), _MOST_THREADS)
    threads = max(team, _THREADS if length > 1 else WARP)

    config = Config(length, kThreads=threads, kTeam=team, kAhead=_PARTS_PER_THREAD)
    config.define(expression=replace(expression, inputs=tuple(order)))
    for x, _ in parts:
        config.strided(x, 2)
        config.add(x.shape[-1])
    for x in operands:
        config.strided(x, 1)
    config.add(*counts, *outputs)

    kinds = ["Parts" if kind == "sum" else f"Folded<{FOLDS[kind]}>" for _, kind in parts]
    kinds += [*(f"Vector<{CUDA_TYPES[x.dtype]}>" for x in operands), *["Count"] * len(counts)]
    config.macros(INPUTS=", ".join(kinds), OUTPUTS=", ".join(CUDA_TYPES[x.dtype] + "*" for x in outputs))
    kernel = config.kernel("rows/totals.cu", "linear_totals")
    work = Work(_SUM_CYCLES * len(parts) * math.sqrt(most_parts))
    return Launch(kernel, (ceil_div(length * team, threads),), threads, config.arguments, work=work)
