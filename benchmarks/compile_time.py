"""Times the passes on the reference models, and on ever deeper encoders and flows. It needs no GPU."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fusion_backend import registry
from fusion_backend.bench.workloads import WORKLOADS, ConvViT, PlanarFlow
from fusion_backend.options import Options
from fusion_backend.pipeline import transform

REPEATS = 3
MODELS: dict[str, Callable[[], tuple[nn.Module, tuple[Tensor, ...]]]] = {
    **{name: build for name, build in WORKLOADS.items() if name.endswith("-small")},
    **{f"encoder, {n} layers": lambda n=n: (ConvViT(depth=n), (torch.rand(10, 3, 32, 32),)) for n in (15, 30, 60)},
    **{f"flow, {n} steps": lambda n=n: (PlanarFlow(steps=n), (torch.randn(1024, 32),)) for n in (20, 40, 80)},
}


def seconds(model: nn.Module, inputs: Sequence[Tensor]) -> float:
    """The least of a few runs, from Dynamo's graph to the rewritten one."""
    options, times = Options.parse({"fuse": "always"}, registry.families()), []

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        for _ in range(REPEATS):
            start = time.perf_counter()
            outcome = transform(module, examples, registry.patterns(), options)
            times.append(time.perf_counter() - start)
            assert outcome.applied
        return module.forward

    torch.compiler.reset()
    torch.compile(model, backend=backend, fullgraph=True)(*inputs)
    return min(times)


def main() -> None:
    print("| Model | Inference, s | Training, s |\n| --- | --- | --- |")
    for name, build in MODELS.items():
        model, inputs = build()
        with torch.no_grad():
            inference = seconds(model.eval(), inputs)
        print(f"| {name} | {inference:.2f} | {seconds(model.train(), inputs):.2f} |", flush=True)


if __name__ == "__main__":
    main()
