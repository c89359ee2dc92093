"""The time of our passes, on ever deeper models too, and that of a first call with empty caches."""

from collections.abc import Callable
from functools import partial

import torch
from harness.suite import Method, Suite
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, Task
from fusion_backend.bench.workloads import WORKLOADS, ConvViT, PlanarFlow

Built = tuple[nn.Module, tuple[Tensor, ...]]


def encoder(layers: int) -> Built:
    return ConvViT(depth=layers), (torch.rand(10, 3, 32, 32),)


def flow(steps: int) -> Built:
    return PlanarFlow(steps=steps), (torch.randn(1024, 32),)


SMALL = {name: build for name, build in WORKLOADS.items() if name.endswith("-small")}
MODELS: dict[str, Callable[[], Built]] = {
    **SMALL,
    **{f"ConvViT with {n} layers": partial(encoder, n) for n in (15, 30, 60)},
    **{f"Planar flow with {n} steps": partial(flow, n) for n in (20, 40, 80)},
}


class Model(Task):
    def build(self, device: str) -> Built:
        model, inputs = MODELS[self.workload]()
        return model.to(device).train(self.run == "train"), tuple(x.to(device) for x in inputs)


COMPILE_TIME = Suite([Model(name, run) for name in MODELS for run in PASSES], Method.PASSES, lambda _: [])
COLD_START = Suite([Task(name, run) for name in SMALL for run in PASSES], Method.COLD_START)
