"""The entry point behind `torch.compile(model, backend="fusion")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from . import registry, torch_private
from .compiler.direct import direct_call
from .compiler.pipeline import example_tensors, transform
from .options import Options


class _Backend:
    __name__ = "fusion"

    def __init__(self) -> None:
        self._remainders: list[Any] = []

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        settings = Options.parse(options, registry.families(), mode)
        remainder = self._remainder(mode, settings)
        patterns = [pattern for pattern in registry.patterns() if not settings.excludes(pattern.family)]
        can_run = settings.fuse == "always" or any(tensor.is_cuda for tensor in example_tensors(module))
        graph = transform(module, inputs, patterns, settings).graph if patterns and can_run else None
        if graph is None:
            return remainder(module, inputs)
        module.graph = graph
        # A mode or an option of Inductor's may ask for more than code, such as CUDA graphs.
        if mode in (None, "default") and not settings.inductor and (call := direct_call(module, inputs)):
            return call
        with registry.tagged_caches():
            return remainder(module, inputs)

    def _remainder(self, mode: str | None, settings: Options) -> torch_private.Compiler:
        inductor = torch_private.inductor(mode, settings.inductor)  # checks the mode and Inductor's options
        if inductor not in self._remainders:
            self._remainders.append(inductor)
        return inductor if settings.remainder == "inductor" else torch_private.aot_eager()

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`. Inductor then drops its CUDA graphs."""
        while self._remainders:
            self._remainders.pop().reset()


backend = _Backend()
