"""The `fusion-backend` command."""

import argparse
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from .bench import race
from .bench.demo import demo
from .bench.task import PASSES, PRECISIONS, Task
from .bench.workloads import WORKLOADS


def _workloads(name: str) -> list[str]:
    found = [workload for workload in WORKLOADS if name in (workload, workload.partition("-")[0])]
    if not found:
        raise argparse.ArgumentTypeError(f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}")
    return found


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fusion-backend", description="A torch.compile backend with hand-written CUDA kernels."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="compile the reference models, say what fused, and check the results")
    bench = commands.add_parser("bench", help="race against eager PyTorch and Inductor on a GPU")
    bench.add_argument(
        "workloads",
        nargs="*",
        type=_workloads,
        help="such as planar-small, or planar for both sizes (default: all ten)",
    )
    bench.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    bench.add_argument(
        "--precisions", nargs="+", choices=PRECISIONS, default=["fp32"], help="bf16 means autocast (default: fp32)"
    )
    bench.add_argument("--peers", nargs="+", choices=list(race.PEERS), default=list(race.PEERS))
    bench.add_argument("--jobs", type=int, default=1, help="processes that compile side by side before the timing")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    return parser


def _bench(arguments: argparse.Namespace) -> None:
    workloads = dict.fromkeys(itertools.chain(*arguments.workloads)) or WORKLOADS
    tasks = list(itertools.starmap(Task, itertools.product(workloads, arguments.passes, arguments.precisions)))
    contenders = [*arguments.peers, *race.OURS]
    if arguments.jobs > 1:
        race.precompile(tasks, contenders, arguments.jobs)
    setup = {"device": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    print(f"{setup['device']}, torch {setup['torch']}", flush=True)
    rows = []
    for task in tasks:
        rows.append(race.race(task, race.prepare(task, contenders)))
        print(f"\n{rows[-1]}", flush=True)
        if arguments.json:  # after each row, so that a run that is cut short keeps its figures
            arguments.json.write_text(json.dumps({**setup, "rows": [row.as_json() for row in rows]}, indent=2), "utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "bench" and arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    if arguments.command == "bench" and not torch.cuda.is_available():
        parser.exit(1, "fusion-backend bench needs an NVIDIA GPU; `fusion-backend demo` runs without one.\n")
    try:
        demo() if arguments.command == "demo" else _bench(arguments)
    except race.WrongResult as error:
        parser.exit(1, f"wrong result in {error}\n")
