"""Picks the symbolic Python floats to treat as constants.

Under `dynamic=True`, Dynamo makes an input of every float, even of a slope or an epsilon that never changes. Kernels
take those as constants. So settings are held to their value until they are seen to change, as in Dynamo's default mode.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .. import torch_private as private
from . import sizes

Fixed = Sequence[torch.SymFloat]


class FloatHistory:
    """Remembers the first value of each frame's floats, and which are held for the frame being compiled."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], object] = {}
        self._held: set[str] = set()

    def unchanged(self, module: fx.GraphModule) -> Fixed:
        """The graph's float attributes and globals that still have their first value. Arguments are left symbolic."""
        if private.static_by_default():  # then a float is symbolic because it has changed
            return []
        frame, found = private.compile_id().partition("/")[0], []
        for node in module.graph.find_nodes(op="placeholder"):
            number, path = private.python_float(node), private.input_path(node)
            if number is None or not ("." in path or private.is_global(path)):
                continue
            if self._first.setdefault((frame, path), private.hint(number)) == private.hint(number):
                found.append(number)
        return found

    def hold(self, fixed: Fixed) -> None:
        """Has Dynamo compile again when one of them changes. It may first capture the frame anew, without them."""
        for number in fixed:
            self._held.add(str(sizes.symbolic(number)))
            float(number)  # adds the guard

    def release(self) -> None:
        """Call this once a frame is compiled. Dynamo would else hold them for good, and compile for each new value."""
        private.let_floats_vary(self._held)
        self._held.clear()


def fixed_value(number: Any, fixed: Fixed) -> Any:
    """The value of a symbolic number that the fixed floats alone decide, or None."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return None
    symbols = private.expression(number).free_symbols
    return private.hint(number) if symbols and symbols <= set(map(sizes.symbolic, fixed)) else None
