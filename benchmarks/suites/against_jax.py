"""Five field models, with JAX as a baseline. JAX is imported when a row needs it."""

from collections.abc import Iterator, Mapping
from statistics import geometric_mean
from typing import Any

from harness.results import Result
from harness.suite import Method, Suite
from torch import nn

from fusion_backend.bench.task import STEP, Runner, Task

from .field_models import FieldModel

JAX = "jax"
MODELS = ("ppo", "realnvp", "neural_ode_rk4", "lstm_policy", "pinn_burgers")
MEAN_BAR = 3  # of the steps' ratios


class PortedModel(FieldModel):
    def runner(self, variant: str, model: nn.Module, inputs: tuple[Any, ...], arguments: Mapping[str, Any]) -> Runner:
        if variant != JAX:
            return super().runner(variant, model, inputs, arguments)
        from harness.jax_runner import JaxRunner

        from .jax_models import FORWARD

        return JaxRunner(self, model, inputs, FORWARD[self.workload])


def ratio_to_jax(result: Result) -> float | None:
    """JAX's call time over our best."""
    theirs, ours = result.figure(JAX, "call_us"), result.least("call_us", ours=True)
    return theirs / ours if theirs and ours else None


def misses(results: Mapping[Task, Result]) -> Iterator[str]:
    ratios = {task: ratio for task, x in results.items() if task.run == STEP and (ratio := ratio_to_jax(x))}
    for task, ratio in ratios.items():
        if ratio <= 1:
            yield f"{task}: the ratio to JAX in call time is {ratio:.2f}, and its bar 1"
    if len(ratios) == len(MODELS) and geometric_mean(ratios.values()) < MEAN_BAR:
        yield f"the geometric mean of the steps' ratios is below {MEAN_BAR}"


SUITE = Suite(
    [PortedModel(name, run) for run in (STEP, "infer") for name in MODELS],
    Method.ALL_FIGURES,
    lambda _: ["reduce-overhead", JAX],
    misses,
)
