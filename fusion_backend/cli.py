"""The `fusion-backend` command."""

import argparse
import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import torch

from .bench import benchmark, side_by_side
from .bench.demo import demo
from .bench.factory import FactoryError, FactoryTask
from .bench.task import PASSES, PRECISIONS, STEP, Task
from .bench.workloads import WORKLOADS
from .cost.cards import CARDS
from .debug.doctor import doctor
from .debug.explain import explain
from .debug.verify.verifier import VerificationError


def _workloads(name: str) -> list[str]:
    if ".py" in name:
        return [name]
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
    commands.add_parser("doctor", help="show the GPU, NVRTC, the compiler and the cache, and how to mend them")
    report = commands.add_parser("explain", help="say what would be fused in your model, and why not the rest")
    report.add_argument("model", metavar="file.py:factory", help="a function that returns the model and its inputs")
    report.add_argument("--pass", dest="run", choices=PASSES, help="(default: the model's own mode, with gradients)")
    report.add_argument("--precision", choices=PRECISIONS, default="fp32", help="bf16 means autocast (default: fp32)")
    report.add_argument("--fuse", choices=["auto", "always"], default="auto", help="always also applies without a GPU")
    report.add_argument("--dump", type=Path, metavar="FOLDER", help="also write the graphs and index.html there")
    real_or_not = report.add_mutually_exclusive_group()
    real_or_not.add_argument("--verify", action="store_true", help="run each replacement against the code it replaces")
    real_or_not.add_argument("--gpu", type=str.lower, choices=list(CARDS), help="say what this card would get")
    bench = commands.add_parser("bench", help="benchmark against eager PyTorch and Inductor on a GPU")
    bench.add_argument(
        "workloads",
        nargs="*",
        type=_workloads,
        help="your file.py:factory, or such as planar-small, or planar for both sizes (default: our ten)",
    )
    bench.add_argument(
        "--passes", nargs="+", choices=[*PASSES, STEP], default=PASSES, help="step is training with Adam"
    )
    bench.add_argument(
        "--precisions", nargs="+", choices=PRECISIONS, default=["fp32"], help="bf16 means autocast (default: fp32)"
    )
    bench.add_argument(
        "--peers", nargs="+", choices=list(benchmark.BASELINES), default=list(benchmark.BASELINES), help="the baselines"
    )
    bench.add_argument("--jobs", type=int, default=1, help="rows that compile side by side, and then take turns")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    return parser


def _explain(arguments: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    task = FactoryTask(arguments.model, arguments.run or "", arguments.precision)
    model, inputs = task.build(device)
    options = {"fuse": arguments.fuse, "verify": arguments.verify} | (
        {"dump": arguments.dump} if arguments.dump else {}
    )
    card = CARDS[arguments.gpu].gpu.assumed() if arguments.gpu else contextlib.nullcontext()
    with card, task.settings(), torch.autocast(device, torch.bfloat16, enabled=task.precision == "bf16"):
        report = explain(model, *inputs, fusion_options=options)
    print(report)
    if arguments.verify:
        count = sum(match.applied for match in report.matches)
        print(
            f"\nReplacements that were run and agree: {count}"
            + "; --fuse always runs all" * (count < len(report.matches))
        )
    if arguments.dump and report.graphs:
        print(f"\nThe graphs are in {arguments.dump / 'index.html'}")


def _bench(arguments: argparse.Namespace) -> None:
    workloads = dict.fromkeys(itertools.chain(*arguments.workloads)) or WORKLOADS
    rows_asked = itertools.product(workloads, arguments.passes, arguments.precisions)
    tasks = [(Task if name in WORKLOADS else FactoryTask)(name, *rest) for name, *rest in rows_asked]
    variants = [*arguments.peers, *benchmark.OURS]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    if arguments.jobs > 1:
        timed = side_by_side.rows(dict.fromkeys(tasks, variants), arguments.jobs)
    else:
        timed = (benchmark.timed(task, benchmark.prepare(task, variants)) for task in tasks)
    rows = []
    for row in timed:
        rows.append(row)
        print(f"\n{row}", flush=True)
        if arguments.json:  # after each row, so that a run that is cut short keeps its figures
            benchmark.save(rows, arguments.json)
    if len(rows) > 1:
        print(f"\n{benchmark.ranking(rows)}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "bench" and arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    if arguments.command == "bench" and not torch.cuda.is_available():
        parser.exit(1, "fusion-backend bench needs an NVIDIA GPU; `fusion-backend demo` runs without one.\n")
    if arguments.command == "explain" and arguments.dump:
        for file in filter(Path.is_file, (arguments.dump, *arguments.dump.parents)):
            parser.error(f"--dump: {file} is a file, and not a folder")
    try:
        match arguments.command:
            case "demo":
                demo()
            case "doctor" if not doctor():
                parser.exit(1)
            case "explain":
                _explain(arguments)
            case "bench":
                _bench(arguments)
    except FactoryError as error:
        parser.error(str(error))
    except VerificationError as error:
        parser.exit(1, f"{error}\n")
    except benchmark.WrongResult as error:
        parser.exit(1, f"wrong result in {error}\n")
