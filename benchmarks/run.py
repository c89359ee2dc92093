"""Measures suites of benchmarks, and merges each row into a JSON file as it ends. See docs/benchmark.md.

The exit status is 1 if a row fails or misses a bar.
"""

import argparse
import os
import platform
import random
import re
import subprocess
import sys
import textwrap
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from harness.methods import Entry, Pool
from harness.results import Result, Results, Setup, Variants
from harness.suite import Method
from suites import SUITES
from suites.against_jax import JAX

from fusion_backend.bench.benchmark import BASELINES, OURS, progress
from fusion_backend.bench.task import PASSES, PRECISIONS, STEP


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=[*SUITES, "all"], metavar="suite", help="%(choices)s")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="its other rows stay")
    parser.add_argument("--commit", help="the commit to record (default: ask git)")
    rows = parser.add_argument_group("which rows")
    rows.add_argument("--rows", nargs="+", default=[""], metavar="TEXT", help="those whose names contain any of these")
    rows.add_argument("--passes", nargs="+", choices=[*PASSES, STEP])
    rows.add_argument("--precisions", nargs="+", choices=[*PRECISIONS, "fp16"])
    rows.add_argument("--sample", type=_positive, metavar="N", help="N of each suite, picked with a fixed seed")
    rows.add_argument("--resume", action="store_true", help="skip those that the file has for this setup")
    how = parser.add_argument_group("how")
    how.add_argument("--baselines", nargs="*", choices=[*BASELINES, JAX], help="may be empty (default: the suite's)")
    how.add_argument("--default-mode", action="store_true", help="do not also time ours under reduce-overhead")
    how.add_argument("--always", action="store_true", help="fuse every match of a sweep, and record the estimate")
    how.add_argument("--rules-only", action="store_true", help="time nothing; renew the estimates of an --always run")
    cores = len(os.sched_getaffinity(0))
    how.add_argument("--workers", type=_positive, default=cores, metavar="N", help="processes (default: one a core)")
    how.add_argument(
        "--time-limit", type=_positive, default=300, metavar="SECONDS", help="of a row's stage (default: %(default)s)"
    )
    return parser


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _setup(method: Method, commit: str) -> Setup:
    if torch.cuda.is_available() and method is not Method.PASSES:
        card = torch.cuda.get_device_name()
    else:
        processor = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text("utf-8"))
        card = processor[1] if processor else platform.machine()
    return Setup(card, str(torch.__version__), commit)


def _filtered(arguments: argparse.Namespace) -> list[Entry]:
    return [
        Entry(name, task)
        for name in (SUITES if "all" in arguments.suites else dict.fromkeys(arguments.suites))
        for task in SUITES[name].tasks
        if any(text in str(task) for text in arguments.rows)
        and task.run in (arguments.passes or [task.run])
        and task.precision in (arguments.precisions or [task.precision])
    ]


def _sampled(entries: Sequence[Entry], count: int | None) -> list[Entry]:
    picked = set[Entry]()
    for name in SUITES:
        random.Random(0).shuffle(of_suite := [x for x in entries if x.suite_name == name])
        picked.update(of_suite[:count])
    return [x for x in entries if x in picked]


def _variants(entry: Entry, arguments: argparse.Namespace) -> list[str]:
    baselines = entry.suite.baselines(entry.task) if arguments.baselines is None else arguments.baselines
    has_modes = entry.suite.method is Method.ALL_FIGURES and entry.task.run != STEP and torch.cuda.is_available()
    return [*dict.fromkeys(baselines), *(OURS if has_modes and not arguments.default_mode else ["fusion"])]


def _line(new: Result, old: Result | None) -> str:
    """Our times, with their change where the file had them for this card, and the ratios."""
    parts = []
    for name in "gpu_us", "call_us", "seconds":
        if now := new.figure("fusion", name):
            before = old and old.setup.is_comparable(new.setup) and old.figure("fusion", name)
            parts.append(f"{name} {now:.5g}" + (f" ({now / before - 1:+.1%})" if before else ""))
    parts += [f"{name} {ratio:.2f}" for name in ("gpu_ratio", "call_ratio") if (ratio := getattr(new, name))]
    return new.error or ", ".join(parts)


class Run:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._results = arguments, Results(arguments.output)
        self._pool = Pool(arguments.workers, arguments.time_limit, arguments.always or arguments.rules_only)
        commit = arguments.commit or _commit()
        self._setups = {method: _setup(method, commit) for method in Method}
        self._failures: list[str] = []

    def _known(self, entry: Entry) -> Result | None:
        return self._results.rows[entry.suite_name].get(str(entry.task))

    def _is_done(self, entry: Entry) -> bool:
        known = self._known(entry)
        if known is None or known.error or known.setup != self._setups[entry.suite.method]:
            return False
        return (known.taken is not None) == self._arguments.always  # only such a run records it

    def _store(self, entry: Entry, result: Result) -> None:
        self._results.rows[entry.suite_name][str(entry.task)] = result
        self._results.save()

    def _fail(self, entry: Entry, error: Exception) -> str:
        progress("".join([f"{entry.task} failed:\n", *traceback.format_exception(error)]))
        message = textwrap.shorten(str(error).strip().partition("\n\n")[0], 200)
        text = ", ".join([f"{type(error).__name__}: {message}", *getattr(error, "__notes__", [])])
        self._failures.append(f"{entry.suite_name}: {entry.task}: {text}")
        return text

    def _record(self, entry: Entry, outcome: Variants | Exception, verdict: dict[str, Any]) -> None:
        result, old = Result(self._setups[entry.suite.method], **verdict), self._known(entry)
        if isinstance(outcome, Exception):
            result = replace(result, error=self._fail(entry, outcome))
        else:
            rounded = {who: {name: round(x, 4) for name, x in figures.items()} for who, figures in outcome.items()}
            result = replace(result, variants=rounded).with_ratios()
        self._store(entry, result := result.after(old))
        print(f"{entry.suite_name}: {entry.task}: {_line(result, old)}", flush=True)

    def measure(self, entries: Sequence[Entry]) -> None:
        arguments = self._arguments
        entries = [x for x in _sampled(entries, arguments.sample) if not (arguments.resume and self._is_done(x))]
        verdicts, ready = self._pool.verdicts(entries), {}
        for entry in entries:
            if isinstance(verdict := verdicts.get(entry, {}), Exception):
                self._record(entry, verdict, {})
            else:
                ready[entry] = verdict
        for entry, outcome in self._pool.measure({entry: _variants(entry, arguments) for entry in ready}):
            self._record(entry, outcome, ready[entry])

    def renew_verdicts(self, entries: Sequence[Entry]) -> None:
        results = ((entry, self._known(entry)) for entry in _sampled(entries, self._arguments.sample))
        known = {entry: result for entry, result in results if result and result.taken is not None}
        for entry, verdict in self._pool.verdicts(list(known)).items():
            if isinstance(verdict, Exception):
                self._fail(entry, verdict)
            elif (result := replace(known[entry], **verdict)) != known[entry]:
                self._store(entry, result)
                print(f"{entry.suite_name}: {entry.task}: {verdict}", flush=True)

    def problems(self, entries: Sequence[Entry]) -> list[str]:
        """This run's failures, and the bars that the file's figures miss in these rows."""
        misses = []
        for name, suite in SUITES.items():
            known = {x.task: result for x in entries if x.suite_name == name and (result := self._known(x))}
            on_gpu = {task: x for task, x in known.items() if x.gpu_ratio or x.figure("fusion", "gpu_us")}
            misses += [f"{name}: {miss}" for miss in suite.misses(on_gpu)]
        return self._failures + misses


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if not arguments.output.parent.is_dir():
        parser.error(f"--output: there is no folder {arguments.output.parent}")
    if not (entries := _filtered(arguments)):
        parser.error("no row passes the filters")
    if arguments.always and not all(x.suite.takes for x in entries):
        parser.error(f"--always: it is for the suites {', '.join(name for name, x in SUITES.items() if x.takes)}")
    if JAX in (arguments.baselines or ()) and any(x.suite_name != JAX for x in entries):
        parser.error(f"--baselines: only the suite {JAX} has models in JAX")
    try:
        run = Run(arguments)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--output: {arguments.output} is not a file of results ({type(error).__name__}: {error})")
    (run.renew_verdicts if arguments.rules_only else run.measure)(entries)
    if problems := run.problems(entries):
        sys.exit("\n".join(["", *problems]))


if __name__ == "__main__":
    main()
