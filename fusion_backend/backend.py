"""The entry point behind `torch.compile(model, backend="fusion")`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from . import registry, torch_private
from .compiler.direct import direct_call
from .compiler.floats import FloatHistory
from .compiler.pipeline import Outcome, example_tensors, is_reported, log, transform
from .dump.folder import dumping
from .kernel_calls import KernelCalls
from .options import Options
from .runtime.cache import cached, is_cached
from .runtime.ops import watching
from .runtime.support import warn_once
from .runtime.toolchain import BuildError
from .verify.verifier import Verifier

_FAILED = "failed-build"  # an empty entry of the cache


class _Backend:
    __name__ = "fusion"

    def __init__(self) -> None:
        self._remainders: list[Any] = []
        self._floats = FloatHistory()

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        call = self._compile(module, inputs, mode, Options.parse(options, registry.families(), mode))
        self._floats.release()
        return call

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None, settings: Options
    ) -> Callable[..., Any]:
        remainder = self._remainder(mode, settings)
        patterns = [pattern for pattern in registry.patterns() if not settings.excludes(pattern.family)]
        can_run = settings.fuse == "always" or any(tensor.is_cuda for tensor in example_tensors(module))
        if not (patterns and can_run) and not is_reported(settings):
            return remainder(module, inputs)
        fixed = self._floats.unchanged(module)
        outcome = transform(module, inputs, patterns, settings, fixed)
        log.info("graph %s: %s", torch_private.compile_id(), outcome.whole_report)
        verifier = Verifier(outcome) if settings.verify else None
        with dumping(settings.dump, outcome) if settings.dump else contextlib.nullcontext():
            if not outcome.applied:
                return remainder(module, inputs)
            self._floats.hold(fixed)
            outcome.install(rewritten=True)
            kernels = KernelCalls()
            with watching(kernels.add), _cache_policy(outcome):
                # A mode or an option of Inductor's may ask for more than code, such as CUDA graphs.
                plain = mode in (None, "default") and not settings.inductor
                on_cuda = any(site.device.type == "cuda" for site in outcome.applied)
                call = direct_call(module, inputs, on_cuda) if plain else None
                if call is None:
                    with registry.tagged_caches():
                        call = remainder(module, inputs)
            if settings.fuse == "auto" and not _builds(kernels):
                outcome.install(rewritten=False)
                return remainder(module, inputs)
            return verifier.before_first(call) if verifier else call

    def _remainder(self, mode: str | None, settings: Options) -> torch_private.Compiler:
        inductor = torch_private.inductor(mode, settings.inductor)  # checks the mode and Inductor's options
        if inductor not in self._remainders:
            self._remainders.append(inductor)
        return inductor if settings.remainder == "inductor" else torch_private.aot_eager()

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`. Inductor then drops its CUDA graphs."""
        self._floats = FloatHistory()
        while self._remainders:
            self._remainders.pop().reset()


def _builds(kernels: KernelCalls) -> bool:
    """Builds the kernels while the graph can still do without them."""
    try:
        kernels.build()
    except BuildError as error:
        cached(_FAILED, [registry.fingerprint()], Path.touch)
        warn_once(f"a kernel does not build. Please report this; the option skip leaves its family out.\n{error}")
        return False
    return True


def _cache_policy(outcome: Outcome) -> contextlib.AbstractContextManager[None]:
    """A graph from AOTAutograd's cache is not traced.

    That hides a change in the code behind an outside pattern's ops, and the kernels, which matters once one has failed.
    """
    outside = not all(registry.is_built_in(site.pattern) for site in outcome.applied)
    failed = is_cached(_FAILED, [registry.fingerprint()])
    return torch_private.tracing_anew() if outside or failed else contextlib.nullcontext()


backend = _Backend()
