"""The five reference models, in the rows that have a speed bar."""

from collections.abc import Iterator, Mapping
from statistics import geometric_mean

from harness.results import Result
from harness.suite import Method, Suite

from fusion_backend.bench.benchmark import BASELINES
from fusion_backend.bench.task import Task

MEAN_BAR = 4.6  # of the GPU ratios in float32
# The least ratios in GPU time and in call time.
BARS = {
    Task("planar-small", "infer"): (2.5, 1.2),
    Task("planar-small", "train"): (4, 1),
    Task("planar-large", "infer"): (4, 3),
    Task("planar-large", "train"): (7, 2.5),
    Task("mlp-small", "infer"): (2, 1.2),
    Task("mlp-small", "train"): (3, 1),
    Task("mlp-large", "infer"): (4, 4),
    Task("mlp-large", "train"): (2.5, 2.5),
    Task("mlp-large", "infer", "tf32"): (3.5, 3),
    Task("mlp-large", "train", "tf32"): (2.5, 2),
    Task("mlp-large", "infer", "bf16"): (3.5, 3),
    Task("mlp-large", "train", "bf16"): (2.5, 1.1),
    Task("cvae-small", "infer"): (1.8, 1.2),
    Task("cvae-small", "train"): (1.8, 1),
    Task("cvae-large", "infer"): (1.8, 1.7),
    Task("cvae-large", "train"): (1.6, 1.3),
    Task("cvae-large", "infer", "bf16"): (1, 1),
    Task("cvae-large", "train", "bf16"): (1, 1),
    Task("convt-small", "infer"): (1.8, 1.6),
    Task("convt-small", "train"): (1.8, 1),
    Task("convt-large", "infer"): (1.25, 1.25),
    Task("convt-large", "train"): (1.3, 1.3),
    Task("convt-large", "infer", "bf16"): (1.25, 1.2),
    Task("convt-large", "train", "bf16"): (1.3, 1.3),
    Task("cvit-small", "infer"): (5, 3),
    Task("cvit-small", "train"): (2.5, 1),
    Task("cvit-large", "infer"): (4, 4),
    Task("cvit-large", "train"): (3.5, 2),
    Task("cvit-large", "infer", "bf16"): (5, 4),
    Task("cvit-large", "train", "bf16"): (4, 1.1),
}


def baselines(task: Task) -> list[str]:
    """Max-autotune compiles for minutes. It runs where the bars were set against it, and where it is known to win."""
    compiles_quickly = task.run == "infer" or task.workload.startswith(("planar", "convt"))
    tunes = task.workload == "mlp-large" or (task.precision == "fp32" and compiles_quickly)
    return [name for name in BASELINES if tunes or name != "max-autotune"]


def misses(results: Mapping[Task, Result]) -> Iterator[str]:
    for task, result in results.items():
        ratios = {"GPU time": result.gpu_ratio, "call time": result.call_ratio}
        for (name, ratio), bar in zip(ratios.items(), BARS[task], strict=True):
            if ratio and ratio < bar:
                yield f"{task}: the ratio in {name} is {ratio:.2f}, and its bar {bar}"
        ours, theirs = (result.figure(name, "peak_mib") for name in ("fusion", "inductor"))
        if ours and theirs and ours - theirs > (max(theirs / 10, 16) if task.run == "train" else 0):
            yield f"{task}: the peak memory is {ours:.2f} MiB, and Inductor's {theirs:.2f}"
    float32 = [task for task in BARS if task.precision == "fp32"]
    found = [ratio for task in float32 if task in results and (ratio := results[task].gpu_ratio)]
    if len(found) == len(float32) and geometric_mean(found) < MEAN_BAR:
        yield f"the geometric mean in GPU time is below {MEAN_BAR}"


SUITE = Suite(list(BARS), Method.ALL_FIGURES, baselines, misses=misses)
