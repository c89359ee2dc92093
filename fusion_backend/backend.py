"""The entry point behind `torch.compile(model, backend="fusion")`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from . import registry, torch_private
from .building import with_kernels
from .debug.breaks import Breaks
from .debug.dump.folder import dumping
from .debug.verify.verifier import Verifier
from .finders import families_of
from .graph.fast_paths import TokenHistory
from .graph.floats import FloatHistory
from .graph.partition import SafePartition
from .graph.trace import examples
from .graph.uncompilable import why_eager, why_not_captured
from .match.checks import warn_unfused
from .options import Options
from .pipeline import example_tensors, is_reported, log, transform
from .runtime.direct import direct_call
from .runtime.first_order import first_order_only
from .runtime.untrained import sparing_untrained


class _Backend:
    __name__ = "fusion"

    def __init__(self) -> None:
        self._remainders: list[Any] = []
        self._breaks = Breaks()
        self._floats, self._tokens = FloatHistory(), TokenHistory()

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        return self.compile(module, inputs, mode, Options.parse(options, registry.families(), mode))

    def compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None, settings: Options
    ) -> Callable[..., Any]:
        budget = torch_private.without_memory_budget() if settings.remainder == "eager" else contextlib.nullcontext()
        outputs = [x for node in module.graph.output_node().all_input_nodes for x in examples(node)]
        with budget, torch_private.minding_shared_outputs(outputs):
            call = sparing_untrained(module, lambda: self._compile(module, inputs, mode, settings))
        self._floats.release()
        return call

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None, settings: Options
    ) -> Callable[..., Any]:
        remainder = self._remainder(mode, settings)
        if reason := why_not_captured(module.graph):
            log.info("graph %s: %s", torch_private.compile_id(), reason)
            raise torch_private.SkipFrame(reason)
        if why_eager(module.graph):
            return module.forward
        patterns = [x for x in registry.patterns() if not all(map(settings.excludes, families_of(x)))]
        can_run = settings.fuse == "always" or any(tensor.is_cuda for tensor in example_tensors(module))
        if not (patterns and can_run) and not is_reported(settings):
            return remainder(module, inputs)
        if patterns and can_run:
            self._tokens.hold_unchanged(module)
        fixed = self._floats.unchanged(module)
        try:
            outcome = transform(module, inputs, patterns, settings, fixed)
        except Exception as error:
            if settings.fuse == "always" or isinstance(error, torch_private.RestartAnalysis):
                raise
            warn_unfused(f"its search failed ({type(error).__name__}: {error})")
            return remainder(module, inputs)
        log.info("graph %s: %s", torch_private.compile_id(), outcome.whole_report)
        verifier = Verifier(outcome) if settings.verify else None
        with dumping(settings.dump, outcome, self._breaks.after(module)) if settings.dump else contextlib.nullcontext():
            if not outcome.applied:
                return remainder(module, inputs)
            self._floats.hold(fixed)
            outcome.install(rewritten=True)
            on_cuda = any(match.device.type == "cuda" for match in outcome.applied)

            def make() -> Callable[..., Any]:
                if settings.plain and (direct := direct_call(module, outcome.captured, inputs, on_cuda)):
                    return direct
                return remainder(module, inputs)

            call, failure = None, ""
            try:
                call = with_kernels(module, outcome, make, check=settings.fuse == "auto")
            except torch_private.RestartAnalysis:
                raise
            except Exception as error:
                failure = f"the rewritten graph does not compile ({type(error).__name__}: {error})"
            if call is None:
                outcome.install(rewritten=False)
                call = remainder(module, inputs)  # which raises if the fault is the model's own
                if failure:
                    warn_unfused(failure)
                return call
            return verifier.before_first(call) if verifier else call

    def _remainder(self, mode: str | None, settings: Options) -> torch_private.Compiler:
        partition = SafePartition(settings.backward_follows)
        inductor = torch_private.inductor(mode, settings.inductor, partition)  # checks the mode and the options
        if inductor not in self._remainders:
            self._remainders.append(inductor)
        compiler = inductor if settings.remainder == "inductor" else torch_private.aot_eager(partition)
        return compiler if settings.backward_follows else first_order_only(compiler)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`. Inductor then drops its CUDA graphs."""
        self._breaks = Breaks()
        self._floats, self._tokens = FloatHistory(), TokenHistory()
        while self._remainders:
            self._remainders.pop().reset()


backend = _Backend()
