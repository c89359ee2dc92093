"""Tells where and why Dynamo broke a graph, and what to do about the common cases."""

from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary
from typing import Any

from torch import fx

from .. import torch_private as private
from ..graph.naming import user_frame
from ..report import GraphBreak

# By the file of PyTorch's that the break is in.
_BY_FILE = {
    "torch/distributions/distribution.py": (
        "call torch.distributions.Distribution.set_default_validate_args(False), and pass no validate_args=True"
    ),
    "torch/nn/modules/batchnorm.py": "give the batch norm a momentum; with None, it reads its counter on the host",
}
# By a part of Dynamo's reason.
_BY_REASON = {
    "Tensor.item()": "keep the value a tensor, or set torch._dynamo.config.capture_scalar_outputs = True",
    "Dynamic shape operator": (
        "mask with torch.where and keep the shape, or set torch._dynamo.config.capture_dynamic_output_shape_ops = True"
    ),
    "Data-dependent branching": (
        "choose with torch.where or torch.cond, or skip a check of values under `if not torch.compiler.is_compiling()`"
    ),
    "trace_autograd_ops=False": "set torch._dynamo.config.trace_autograd_ops = True, or use torch.func",
    "requires_grad_()": "call requires_grad_() before the compiled function, or write the derivative with torch.func",
    "logging.Logger": "log outside the model, or under `if not torch.compiler.is_compiling()`",
    "`print`": "print outside the model, or under `if not torch.compiler.is_compiling()`",
    "RNN, GRU, or LSTM": "set torch._dynamo.config.allow_rnn = True, and each of its layers becomes one kernel",
}
_REST = "the rest of the function runs outside the graph"


class Breaks:
    """Where Dynamo gives up on a function, it records no cause. That is then its one new refusal since the last."""

    def __init__(self) -> None:
        self._start = self._seen = private.refusals()
        self._causes: dict[str, str] = {}  # by source

    def after(self, module: fx.GraphModule) -> list[GraphBreak]:
        """The one that ends the graph being compiled, if one does."""
        found = private.graph_break_after(module)
        told = [self._told(found)] if found else []
        self._seen = private.refusals()
        return told

    def all(self) -> list[GraphBreak]:
        """Since Dynamo was reset. It meets one again in each frame that it is nested in, and has two names for some."""
        by_source: dict[str, GraphBreak] = {}
        for each in map(self._told, private.graph_break_reasons):
            by_source.setdefault(each.source, each)
        breaks = list(by_source.values())
        # A function that is refused before its first op has no entry, and so no line.
        for message in private.refusals() - self._start:
            if (cure := _cure(message, ())) and all(cure != each.cure for each in breaks):
                breaks.append(GraphBreak("unknown", _headline(message), cure))
        return breaks

    def _told(self, found: Any) -> GraphBreak:
        source = user_frame([(frame.filename, str(frame.lineno)) for frame in found.user_stack])
        if found.reason != private.GIVES_UP:
            return GraphBreak(source, _headline(found.reason), _cure(found.reason, found.user_stack))
        if source not in self._causes and len(new := list(private.refusals() - self._seen)) == 1:
            self._causes[source] = new[0]
        cause = self._causes.get(source, "Dynamo cannot capture this line (TORCH_LOGS=graph_breaks says why)")
        return GraphBreak(source, f"{_headline(cause)}; {_REST}", _cure(cause, found.user_stack))


def _headline(message: str) -> str:
    return message.strip().partition("\n")[0]


def _cure(reason: str, stack: Sequence[FrameSummary]) -> str:
    """For Dynamo's whole reason and the frames that it was in, or "" if none is known."""
    by_file = [text for file, text in _BY_FILE.items() if any(Path(x.filename).match(file) for x in stack)]
    return next(iter([*by_file, *(text for words, text in _BY_REASON.items() if words in reason)]), "")
