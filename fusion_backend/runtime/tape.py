"""A fixed list of op calls that runs in C++. cuda_kernels/launcher/tape.cpp is the other side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..torch_private import OpOverload, schema, tree_leaves
from . import launcher

# In the order of c10::MemoryFormat. PyTorch turns dtypes and layouts into numbers by itself, but not these.
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


@dataclass(frozen=True, eq=False)
class Slot:
    """Stands for a tensor."""


@dataclass(frozen=True)
class Call:
    op: OpOverload
    arguments: Sequence[Any]  # one for each in the schema, with slots for tensors
    results: Sequence[Slot]  # with lists flattened


class Tape:
    """It lets go of each tensor after the last call that reads it."""

    def __init__(self, inputs: Sequence[Slot], calls: Sequence[Call], outputs: Sequence[Slot | None]) -> None:
        numbers = {slot: i for i, slot in enumerate([None, *inputs, *(x for call in calls for x in call.results)])}
        last_use = {x: i for i, call in enumerate(calls) for x in (*_slots(call.arguments), *call.results)}
        for slot in filter(None, outputs):
            last_use.pop(slot, None)

        tape = launcher.tape_class()([numbers[slot] for slot in outputs])
        end = 1 + len(inputs)
        for i, call in enumerate(calls):
            constants = tuple(None if _slots(x) else _constant(x) for x in call.arguments)
            reads = [[numbers[slot] for slot in tree_leaves(x)] if _slots(x) else [] for x in call.arguments]
            dead = [numbers[x] for x in (*_slots(call.arguments), *call.results) if last_use.get(x) == i]
            end += len(call.results)
            tape.add(schema(call.op).name, schema(call.op).overload_name, constants, reads, end, dead)
        self.run: Callable[[Sequence[Tensor]], list[Any]] = tape.run
        self._hold: Callable[[Sequence[Tensor]], None] = tape.hold
        self._run_held: Callable[[], list[Any]] = tape.run_held

    def consume(self, inputs: list[Tensor]) -> list[Any]:
        """Like `run`, but it empties the list first, so that the inputs too are freed early."""
        self._hold(inputs)
        inputs.clear()
        return self._run_held()


def _slots(argument: Any) -> list[Slot]:
    return [leaf for leaf in tree_leaves(argument) if isinstance(leaf, Slot)]


def _constant(value: Any) -> Any:
    """PyTorch cannot infer the type of an empty list, but it can that of any tuple."""
    if isinstance(value, torch.memory_format):
        return _MEMORY_FORMATS.index(value)
    return tuple(value) if isinstance(value, list | tuple) else value
