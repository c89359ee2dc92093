"""The two things that the benchmarks need and the backend's public API does not give."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusion_backend import Report, explain, pipeline, registry
from fusion_backend.bench.task import Task, default_device
from fusion_backend.cost.cards import CARDS
from fusion_backend.options import Options


def explained(task: Task, on_meta: bool = False, **options: Any) -> Report:
    """What the backend does with the task on a GPU, even where there is none."""
    device = default_device()
    model, inputs = task.build("meta" if on_meta and device == "cpu" else device)
    as_on_a_gpu = CARDS["h100"].gpu.assumed()
    autocast = torch.autocast(device, torch.bfloat16, enabled=task.precision == "bf16")
    with task.settings(), autocast, as_on_a_gpu if device == "cpu" else contextlib.nullcontext():
        return explain(model, *inputs, fusion_options=options)


def run_passes(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """From Dynamo's graph to the rewritten one."""
    options = Options.parse({"fuse": "always"}, registry.families())
    if not pipeline.transform(module, inputs, registry.patterns(), options).applied:
        raise ValueError("nothing was fused")
