"""Times the first call of the five small models in a new process with empty caches, under Inductor and under us.

The launcher is built beforehand. With `--jobs`, both contenders of that many rows start at once, and share the cores.
"""

import argparse
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import torch

from fusion_backend.bench.processes import SPAWN
from fusion_backend.bench.task import PASSES, Runner, Task
from fusion_backend.bench.workloads import WORKLOADS
from fusion_backend.runtime.launcher import build_launcher

TASKS = [Task(name, run) for name in WORKLOADS if name.endswith("small") for run in PASSES]
BACKENDS = ("inductor", "fusion")


def seconds(task: Task, backend: str, launcher: Path) -> float:
    with tempfile.TemporaryDirectory() as folder, task.settings():
        os.environ |= dict.fromkeys(("FUSION_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        shutil.copy(launcher, folder)
        model, inputs = task.build("cuda")
        start = time.perf_counter()
        Runner(task, model, inputs, backend=backend)()
        torch.cuda.synchronize()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    launcher = build_launcher()
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # or NVRTC finds an earlier run's machine code in CUDA's own cache
    with ProcessPoolExecutor(len(BACKENDS) * parser.parse_args().jobs, SPAWN, max_tasks_per_child=1) as pool:
        times = {each: pool.submit(seconds, *each, launcher) for each in product(TASKS, BACKENDS)}
        print(f"| Workload | {' | '.join(BACKENDS)} |\n{'| --- ' * (1 + len(BACKENDS))}|")
        for task in TASKS:
            print(f"| {task} | {' | '.join(f'{times[task, x].result():.1f}' for x in BACKENDS)} |", flush=True)


if __name__ == "__main__":
    main()
