"""Prints a Markdown table of what `fuse="auto"` takes in some models, and of what that gains over Inductor."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from sweep import FIGURES_HEAD, SLOWEST_RATIO, auto_matches, print_table, sweep

from fusion_backend.bench.check import Checker
from fusion_backend.bench.task import Runner, Task


def fused(task: Task, device: str) -> str:
    """How many of each family's valid matches `fuse="auto"` takes on a GPU."""
    matches = auto_matches(task, device=device)
    valid, taken = Counter(x.family for x in matches), Counter(x.family for x in matches if x.applied)
    return ", ".join(f"{family} {taken[family]} of {valid[family]}" for family in sorted(valid)) or "no match"


def disagreement_on_cpu(task: Task) -> str:
    model, inputs = task.build("cpu")
    torch.compiler.reset()
    with task.settings():
        runner = Runner(task, model, inputs, backend="fusion", options={"fuse": "always", "remainder": "eager"})
        return Checker(task, model, inputs).disagreement(runner)


def survey(tasks: Sequence[Task], on_cpu: Callable[[Task], Task] = lambda task: task) -> bool:
    """Whether no task was wrong or slower. Without a GPU, it only checks `on_cpu(task)` against eager."""
    on_gpu, passed = torch.cuda.is_available(), True
    figures = sweep(tasks, "auto") if on_gpu else {}

    def line(task: Task) -> list[str]:
        nonlocal passed
        if on_gpu:
            x = figures.get(task)
            result = x.cells(ratio_digits=2) if x else ["", "", "failed"]
            passed &= x is not None and x.ratio >= SLOWEST_RATIO
        else:
            problem = disagreement_on_cpu(on_cpu(task))
            result = [problem or "agrees"]
            passed &= not problem
        return [task.workload, task.run, fused(task, "cuda" if on_gpu else "cpu"), *result]

    print_table(["Model", "Pass", "Fused", *(FIGURES_HEAD if on_gpu else ["Result"])], map(line, tasks))
    return passed
