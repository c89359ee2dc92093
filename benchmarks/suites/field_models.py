"""The field models of tests/acceptance/fields.py: each pass by itself, and whole training steps."""

import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean

import torch
from harness.results import Result
from harness.suite import Method, Suite, bars
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, STEP, Task

sys.path.append(str(Path(__file__).parents[2] / "tests" / "acceptance"))
fields = import_module("fields")

GROUPS: dict[str, str] = {name: group for name, (group, _) in fields.GROUPS.items()}
GPU_BAR, CALL_BAR = 3.6, 2.5  # of the mean ratios: of both passes in GPU time, and of inference in call time
# The steps of these models have two bars.
SMALL_MODELS = ("ppo", "mlp_classifier", "sac", "realnvp")
HOST_BAR = 45  # µs that a call may take beyond its GPU time
MEAN_BAR = 7  # of the ratios in call time


class FieldModel(Task):
    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        model, inputs = fields.WORKLOADS[self.workload]()
        return model.to(device).train(self.run != "infer"), tuple(x.to(device) for x in inputs)


def baselines(task: Task) -> list[str]:
    if task.workload == "nerf" and task.run != "infer":
        return ["eager"]  # Inductor compiles it for minutes
    return ["eager", "reduce-overhead"] if task.run == STEP else ["eager", "inductor", "reduce-overhead"]


def misses(results: Mapping[Task, Result]) -> Iterator[str]:
    yield from bars(GPU_BAR, FLOAT32)(results)
    ratios = [result.call_ratio for task, result in results.items() if task.run == "infer" and result.call_ratio]
    if len(ratios) == len(GROUPS) and (mean := geometric_mean(ratios)) < CALL_BAR:
        yield f"the geometric mean of inference in call time is {mean:.2f}, and its bar {CALL_BAR}"


def step_misses(results: Mapping[Task, Result]) -> Iterator[str]:
    small = {task: result for task, result in results.items() if task.workload in SMALL_MODELS}
    for task, result in small.items():
        call, gpu = result.figure("fusion", "call_us"), result.figure("fusion", "gpu_us")
        if call and gpu and call - gpu > HOST_BAR:
            yield f"{task}: a call takes {call - gpu:.0f} µs more than its kernels, and its bar is {HOST_BAR}"
    ratios = [result.call_ratio for result in small.values() if result.call_ratio]
    if len(ratios) == len(SMALL_MODELS) and geometric_mean(ratios) < MEAN_BAR:
        yield f"the geometric mean in call time is below {MEAN_BAR}"


FLOAT32 = [FieldModel(name, run) for name in GROUPS for run in PASSES]
FIELDS = Suite(FLOAT32, Method.ALL_FIGURES, baselines, misses)
# Nothing may be slower than Inductor, in any precision.
PRECISIONS = Suite(
    [FieldModel(name, run, precision) for name in GROUPS for precision in ("tf32", "bf16") for run in PASSES],
    baselines=lambda task: ["inductor" if "inductor" in baselines(task) else "eager"],
    counts_matches=True,
)
STEPS = Suite(
    [FieldModel(name, STEP) for name in dict.fromkeys([*SMALL_MODELS, *GROUPS])],
    Method.ALL_FIGURES,
    baselines,
    step_misses,
)
