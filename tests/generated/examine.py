"""Compares generated training programs with eager, and exits with 1 if this backend gets one wrong.

python tests/generated/examine.py --seeds 0:500 --jobs 16 --out failures --shrink 60
"""

import argparse
import functools
import gc
import math
import os
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from workers import results


class Outcome(NamedTuple):
    """A program on one path."""

    path: str
    seconds: float
    families: set[str]
    own: list[str]  # each difference from eager, after its kind and a colon
    inherited: list[str]


def examine(arguments, seed):
    """Runs in a worker, so that the first process need not wait for PyTorch's import."""
    import torch
    from compare import trials
    from generate import generate
    from shrink import describe, reproducer, shrink

    gc.set_threshold(200_000)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    program, outcomes, start = generate(seed, device), [], time.monotonic()
    always, codegen = arguments.always or device == "cpu", seed % arguments.codegen_every == 0
    for trial in trials(program, arguments.paths, always, codegen):
        texts = (list(map(describe, x)) for x in (trial.differences, trial.inherited))
        outcome = Outcome(trial.path, time.monotonic() - start, trial.families, *texts)
        if outcome.own or outcome.inherited:
            shrinks = arguments.shrink and outcome.own and not any(x.own for x in outcomes)
            script = reproducer(*(shrink(program, trial, arguments.shrink) if shrinks else (program, trial)))
            if arguments.out:
                (arguments.out / f"{'seed' if outcome.own else 'pytorch'}_{seed}_{trial.path}.py").write_text(script)
            elif shrinks:
                print(script, flush=True)
        outcomes.append(outcome)
        start = time.monotonic()
    if device == "cuda":
        torch.cuda.synchronize()  # a fault of a kernel ends this worker, and not with a later program
    return outcomes


def summary(found):
    lines = [f"{len(found)} programs, of which {sum(any(x.families for x in each) for each in found.values())} fused"]
    families = Counter(name for each in found.values() for name in set().union(*(x.families for x in each)))
    lines.append("families: " + ", ".join(f"{name} {count}" for name, count in families.most_common()))
    paths, own, inherited = defaultdict(list), defaultdict(set), defaultdict(set)
    for seed, outcome in ((seed, x) for seed, each in found.items() for x in each):
        paths[outcome.path].append(outcome.seconds)
        for seeds, texts in ((own, outcome.own), (inherited, outcome.inherited)):
            for text in texts:
                seeds[text.partition(":")[0]].add(seed)
    lines += [f"path {path}: {len(x)} programs, {sum(x) / len(x):.1f} s each" for path, x in sorted(paths.items())]
    for title, seeds in (("failures", own), ("PyTorch's own faults", inherited)):
        lines.append(f"{title}: {len(set().union(*seeds.values()))} programs")
        lines += [f"  {kind}: {','.join(map(str, sorted(each)))}" for kind, each in sorted(seeds.items())]
    return "\n".join(lines)


def seeds(text):
    ranges = [[int(x) for x in part.split(":")] for part in text.split(",")]
    return [seed for bounds in ranges for seed in (range(*bounds) if len(bounds) > 1 else bounds)]


def paths(text):
    if text != "default" and not {*text.split(",")} <= {"direct", "inductor", "eager"}:
        raise ValueError(text)
    return text.split(",")


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--seeds", type=seeds, default="0:100", help="ranges and single seeds, such as 0:500 or 3,17,40:50")
    add("--jobs", type=int, default=1, help="the number of processes")
    add("--paths", type=paths, default="direct,inductor,eager", help="some of direct,inductor,eager, or default")
    add("--codegen-every", type=int, default=1, metavar="N", help="Inductor builds kernels for only one seed in N")
    add("--always", action="store_true", help='use fuse="always" on a GPU too')
    add("--shrink", type=float, default=0, metavar="SECONDS", help="the time for shrinking each failure")
    add("--out", type=Path, help="a folder for the script of each failure; without it, shrunk ones are printed")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="when to stop and print the summary")
    add("--show", action="store_true", help="print the programs, and compile nothing")
    return parser.parse_args()


def show(seeds):
    import torch
    from generate import generate

    for seed in seeds:
        print(f"# Seed {seed}\n{generate(seed, 'cuda' if torch.cuda.is_available() else 'cpu').script()}")


def main():
    arguments, found, start = parse(), {}, time.monotonic()
    if arguments.show:
        return show(arguments.seeds)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):  # the workers run side by side
        os.environ.setdefault(name, "1")
    work, patience = functools.partial(examine, arguments), 300 + arguments.shrink
    for seed, outcomes in results(work, arguments.seeds, arguments.jobs, arguments.deadline, patience):
        if isinstance(outcomes, ChildProcessError):
            outcomes = [Outcome("unknown", 0, set(), [f"crash: {outcomes}"], [])]
        found[seed] = outcomes
        verdicts = (f"{x.path} {'FAILS' if x.own else 'as PyTorch' if x.inherited else 'ok'}" for x in outcomes)
        print(f"[{len(found)}, {time.monotonic() - start:.0f} s] seed {seed}: {', '.join(verdicts)}", flush=True)
        for outcome in (x for x in outcomes if x.own):
            print(f"    {outcome.path}, first of {len(outcome.own)}: {outcome.own[0]}", flush=True)
    print(summary(found), flush=True)
    return int(any(x.own for outcomes in found.values() for x in outcomes))


if __name__ == "__main__":
    sys.exit(main())
