"""`explain`: runs a model once under Dynamo and reports what the backend would do with each graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import registry
from ..graph.fast_paths import TokenHistory
from ..graph.floats import FloatHistory
from ..options import Options
from ..pipeline import transform
from ..report import Report
from ..torch_private import copy_size_marks, tree_map_only, without_dispatch_modes
from .breaks import Breaks
from .dump.folder import dumping
from .undo import Undo, written_by_graph
from .verify.runnable import Runnable, copied
from .verify.verifier import Verifier


def explain(
    model: Callable[..., Any], /, *args: Any, fusion_options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Reports the matches, near misses and graph breaks of `model(*args, **kwargs)`. It needs no GPU.

    `fusion_options` are the `options` of `torch.compile`. The model runs once, unfused, and may be a whole training
    step. The arguments, parameters, gradients, buffers, optimizers, schedulers, gradient scalers and the random state
    are left as they were. Like `torch.compiler.reset()`, this clears Dynamo's caches, so compiled models in the process
    compile again on their next call.
    """
    options, report = Options.parse(fusion_options, registry.families()), Report()
    undo, breaks = Undo(), Breaks()

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        nonlocal report
        TokenHistory().hold_unchanged(module)
        outcome = transform(
            module, inputs, registry.patterns(), options, FloatHistory().unchanged(module), explaining=True
        )
        report += outcome.whole_report
        ending = breaks.after(module)
        if options.dump:
            with dumping(options.dump, outcome, ending):
                pass  # no kernel is compiled
        graph, written = Runnable(module, copied(outcome.captured)), written_by_graph(outcome)
        verifier = Verifier(outcome) if options.verify else None

        def run(*inputs: Any) -> Any:
            with without_dispatch_modes():  # which some higher-order ops refuse
                if verifier:
                    verifier.check(inputs)
                undo.keep_values(written(inputs))
                return graph(*inputs)

        return run

    args, kwargs = tree_map_only(Tensor, _copy, (args, kwargs))
    with undo, undo.watching():
        torch.compiler.reset()
        undo.callback(torch.compiler.reset)
        with torch.compiler.set_stance(force_backend=backend):  # also for the parts that are compiled already
            torch.compile(model, backend=backend)(*args, **kwargs)
        report.graph_breaks = breaks.all()
    if not report.graphs and not report.graph_breaks:
        report.skipped.append("Dynamo captured no graph; run with TORCH_LOGS=graph_breaks to see why")
    return report


def _copy(tensor: Tensor) -> Tensor:
    """Without its history, which a backward pass would use up."""
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    copy = copy if tensor.is_leaf else copy.clone()
    copy_size_marks(tensor, copy)
    return copy
