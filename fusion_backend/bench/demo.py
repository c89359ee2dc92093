"""Compiles the reference models, says what fused, checks the results and, on a GPU, times them."""

import textwrap

import torch

from ..debug.explain import explain
from .benchmark import WrongResult, prepare, progress, timed
from .check import Checker
from .task import PASSES, Runner, Task
from .workloads import WORKLOADS


def demo() -> None:
    on_gpu = torch.cuda.is_available()
    options = {} if on_gpu else {"fuse": "always", "remainder": "eager"}
    names = [name.removesuffix("-small") for name in WORKLOADS if name.endswith("-small")]
    for number, name in enumerate(names, 1):
        progress(f"[{number}/{len(names)}] compiling {name}")
        task = Task(f"{name}-small", "train")
        model, inputs = task.build("cuda" if on_gpu else "cpu")
        report = explain(model, *inputs, fusion_options=options)
        with task.settings():
            runner = Runner(task, model, inputs, backend="fusion", options=options)
            if problem := Checker(task, model, inputs).disagreement(runner):
                raise WrongResult(f"{task}: {problem}")
        print(f"{name}: {textwrap.indent(str(report), '  ').lstrip()}")
        print("  Outputs and gradients agree with eager.", flush=True)
        if on_gpu and any(match.applied for match in report.matches):
            for run in PASSES:
                task = Task(f"{name}-large", run)
                row = timed(task, prepare(task, ["inductor", "fusion"]))
                gpu, call = row.speedup("gpu_us"), row.speedup("call_us")
                print(f"  {task}: {gpu:.1f}x as fast as Inductor in GPU time, {call:.1f}x in call time.", flush=True)
    if not on_gpu:
        print("\nThere is no GPU here, so no kernel ran: the fused ops were checked on their PyTorch references.")
