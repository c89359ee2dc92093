"""Turns each suite's results into Markdown, under a line that names the card and the commit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from statistics import geometric_mean
from typing import Any

from suites import SUITES
from suites.against_jax import JAX, ratio_to_jax
from suites.field_models import GROUPS

from fusion_backend.bench.benchmark import VARIANTS
from fusion_backend.bench.task import PASSES

from .results import Result, Results, Setup
from .suite import COLUMNS

Rows = Mapping[Any, Result]  # by the suite's own kind of task
Lines = list[dict[str, Any]]  # each maps the columns' heads to its cells
Column = Callable[[Any], object]

_MOST_NAMED = 3  # of the rows that come from another run than most


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _figure(result: Result, variant: str, name: str, digits: int) -> str:
    return _number(result.figure(variant, name), digits)


def _ratio(result: Result, digits: int = 2) -> str:
    text = "failed" if result.error else _number(result.gpu_ratio, digits)
    return (f"({text})" if result.taken is False else text) + (result.mark or "")


def _mean(ratios: Iterable[float | None], digits: int = 2) -> str:
    known = [x for x in ratios if x]
    return _number(geometric_mean(known) if known else None, digits)


def _table(lines: Lines) -> str:
    """Where columns have the same head, their keys differ after a `#`."""
    keys = list(dict.fromkeys(key for line in lines for key in line))
    head = [key.partition("#")[0] for key in keys]
    cells = [head, ["---"] * len(keys), *([str(line.get(key, "")) for key in keys] for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _merged(lines: Iterable[tuple[dict[str, Any], dict[str, Any]]]) -> Lines:
    """Joins the cells that have equal labels."""
    found: dict[tuple[Any, ...], dict[str, Any]] = {}
    for labels, cells in lines:
        found.setdefault(tuple(labels.values()), labels).update(cells)
    return list(found.values())


def _grid(
    labels: Callable[[Any], dict[str, Any]], column: Callable[[Any], str] = lambda x: f"{x.precision} {x.run}"
) -> Callable[[Rows], str]:
    def table(rows: Rows) -> str:
        lines = _merged((labels(task), {column(task): _ratio(result)}) for task, result in rows.items())
        return _table(_in_usual_order(lines))

    return table


def _in_usual_order(lines: Lines) -> Lines:
    """Precisions and passes come last, and in the order of `COLUMNS`."""
    usual = [f"{precision} {run}" for precision, run in COLUMNS]
    keys = dict.fromkeys(key for line in lines for key in line)
    order = [*(key for key in keys if key not in usual), *(key for key in usual if key in keys)]
    return [{key: line.get(key, "") for key in order} for line in lines]


def _reference(rows: Rows) -> str:
    variants = [who for who in VARIANTS if any(who in x.variants for x in rows.values())]

    def times(name: str, digits: int, ratio: str) -> str:
        def line(task: Any, x: Result) -> dict[str, Any]:
            cells = {who: _figure(x, who, name, digits) for who in variants}
            return {"Workload": task, **cells, "Ratio": _number(getattr(x, ratio), 2)}

        return _table([line(*row) for row in rows.items()])

    def costs(task: Any, x: Result) -> dict[str, Any]:
        share = max(x.figures("share_of_limit", ours=True).values(), default=None)
        return {
            "Workload": task,
            "Launches, Inductor": _figure(x, "inductor", "launches", 0),
            "Ours#launches": _figure(x, "fusion", "launches", 0),
            "Peak MiB, Inductor": _figure(x, "inductor", "peak_mib", 2),
            "Ours#peak": _figure(x, "fusion", "peak_mib", 2),
            "Our share of the limit": "-" if share is None else f"{share:.0%}",
        }

    float32 = [x for task, x in rows.items() if task.precision == "fp32" and x.gpu_ratio]
    means = f"{_mean(x.gpu_ratio for x in float32)} in GPU time and {_mean(x.call_ratio for x in float32)} in call time"
    return "\n\n".join(
        [
            f"Over the {len(float32)} float32 rows, the geometric mean of the ratios is {means}.",
            *("GPU time in µs:", times("gpu_us", 1, "gpu_ratio")),
            *("Call time in µs:", times("call_us", 0, "call_ratio")),
            _table([costs(*row) for row in rows.items()]),
        ]
    )


def _fields(rows: Rows) -> str:
    def times(name: str, ratio: str) -> str:
        def cells(run: str, x: Result) -> dict[str, Any]:
            theirs, ours = (_number(x.least(name, ours), 0) for ours in (False, True))
            return {
                f"{run.capitalize()}: best baseline": theirs,
                f"Ours#{run}": ours,
                f"Ratio#{run}": _number(getattr(x, ratio), 2),
            }

        labelled = (({"Group": GROUPS[t.workload], "Model": t.workload}, cells(t.run, x)) for t, x in rows.items())
        means = {f"Ratio#{run}": _mean(getattr(x, ratio) for t, x in rows.items() if t.run == run) for run in PASSES}
        return _table([*_merged(labelled), {"Model": "Geometric mean", **means}])

    groups = dict.fromkeys(GROUPS[task.workload] for task in rows)
    means = (f"{_mean((x.gpu_ratio for t, x in rows.items() if GROUPS[t.workload] == g), 1)} for {g}" for g in groups)
    whole = f"Over both passes, the mean is {_mean((x.gpu_ratio for x in rows.values()), 1)}: {', '.join(means)}."
    tables = times("gpu_us", "gpu_ratio"), times("call_us", "call_ratio")
    return "\n\n".join(["GPU time in µs:", tables[0], whole, "Call time in µs:", tables[1]])


def _steps(rows: Rows) -> str:
    lines = [
        {
            "Model": task.workload,
            **{who: _figure(x, who, "call_us", 0) for who in ("eager", "reduce-overhead")},
            "`train_step`": _figure(x, "fusion", "call_us", 0),
            "Its GPU time": _figure(x, "fusion", "gpu_us", 0),
            "Its launches": _figure(x, "fusion", "launches", 0),
            "Ratio": _number(x.call_ratio, 1),
        }
        for task, x in rows.items()
    ]
    mean = _mean((x.with_ratios().call_ratio for x in rows.values()), 1)  # the times have more digits than the ratios
    return f"{_table(lines)}\n\nThe geometric mean of the ratios is {mean}."


def _against_jax(rows: Rows) -> str:
    def line(task: Any, x: Result) -> dict[str, Any]:
        theirs = {"reduce-overhead": _figure(x, "reduce-overhead", "call_us", 0), "JAX": _figure(x, JAX, "call_us", 0)}
        ours = _number(x.least("call_us", ours=True), 0)
        return {"Model": task.workload, "Pass": task.run, **theirs, "Ours": ours, "Ratio": _number(ratio_to_jax(x), 2)}

    runs = dict.fromkeys(task.run for task in rows)
    means = (f"{_mean((ratio_to_jax(x) for t, x in rows.items() if t.run == run), 1)} for `{run}`" for run in runs)
    table = _table([line(*row) for row in rows.items()])
    return f"{table}\n\nThe geometric mean of the ratios is {' and '.join(means)}."


def _flows(rows: Rows) -> str:
    def line(task: Any, x: Result) -> dict[str, Any]:
        times = {"Inductor, GPU µs": _figure(x, "inductor", "gpu_us", 1), "Ours": _figure(x, "fusion", "gpu_us", 1)}
        return {"Flow": task.workload, "Pass": task.run, **times, "Ratio": _ratio(x, 1)}

    return _table([line(*row) for row in rows.items()])


def _taken(rows: Rows, group: Column) -> dict[Any, list[float]]:
    """The ratios, without those of rows that were fused against the estimate."""
    groups = defaultdict(list)
    for task, x in rows.items():
        if x.taken is not False and x.gpu_ratio:
            groups[group(task)].append(x.gpu_ratio)
    return groups


def _linear(rows: Rows) -> str:
    groups = _taken(rows, lambda x: (x.run, "layers" if len(x.widths) == 2 else "chains", x.precision))
    cells = (
        ({"Pass": run, "Models": models}, {precision: f"{_mean(x)} ({min(x):.2f} to {max(x):.1f})"})
        for (run, models, precision), x in groups.items()
    )
    return _table(_merged(cells))


def _attention(rows: Rows) -> str:
    def labels(case: str, size: int) -> dict[str, Any]:
        tokens = sorted({x.tokens for x in rows if (x.workload, x.size) == (case, size)})
        return {"Case": case, "Head size or width": size, "Tokens": ", ".join(map(str, tokens))}

    groups = _taken(rows, lambda x: (x.workload, x.size, f"{x.precision} {x.run}"))
    cells = ((labels(case, size), {key: f"{min(x):.2f} to {max(x):.1f}"}) for (case, size, key), x in groups.items())
    return _table(_in_usual_order(_merged(cells)))


def _survey(head: str) -> Callable[[Rows], str]:
    def table(rows: Rows) -> str:
        def cells(run: str, x: Result) -> dict[str, Any]:
            return {
                f"Fused in {'inference' if run == 'infer' else 'training'}": x.matches or "-",
                f"Ratio#{run}": _ratio(x),
            }

        lines = _merged(({head: task.workload}, cells(task.run, x)) for task, x in rows.items())
        for line in lines:
            if line.get("Fused in training", "-") == line.get("Fused in inference"):
                line["Fused in training"] = "the same"
        return _table(lines)

    return table


def _with_tails(head: str, first: Column) -> Callable[[Rows], str]:
    def table(rows: Rows) -> str:
        grid = _grid(lambda x: {head: first(x), "Followed by": x.workload}, lambda x: x.run)
        runs = dict.fromkeys(task.run for task in rows)
        means = (f"{_mean(x.gpu_ratio for t, x in rows.items() if t.run == run)} for `{run}`" for run in runs)
        return f"{grid(rows)}\n\nThe geometric mean of the ratios is {' and '.join(means)}."

    return table


def _passes(rows: Rows) -> str:
    heads = dict(zip(PASSES, ("Inference", "Training"), strict=True))
    return _table(
        _merged(({"Model": t.workload}, {heads[t.run]: _figure(x, "fusion", "seconds", 2)}) for t, x in rows.items())
    )


def _cold_starts(rows: Rows) -> str:
    def line(task: Any, x: Result) -> dict[str, Any]:
        seconds = {"Inductor": _figure(x, "inductor", "seconds", 1), "Ours": _figure(x, "fusion", "seconds", 1)}
        return {"Workload": f"{task.workload} {task.run}", **seconds}

    return _table([line(*row) for row in rows.items()])


_TABLES: dict[str, Callable[[Rows], str]] = {
    "reference": _reference,
    "fields": _fields,
    "field_precisions": _grid(lambda x: {"Model": x.workload}),
    "steps": _steps,
    "jax": _against_jax,
    "planar_flow": _flows,
    "linear": _linear,
    "conv_norm": _grid(lambda x: {"Chain": x.workload, "Pass": x.mode, "Precision": x.precision}, lambda x: x.case),
    "norm_blocks": _grid(lambda x: {"Block": x.workload}, lambda x: f"{x.run} {x.precision} {x.size}"),
    "attention": _attention,
    "vae": _grid(lambda x: {"Widths": x.workload, "Rows": x.rows}),
    "forms": _grid(lambda x: {"Form": x.workload, "Batch": x.batch}),
    "networks": _grid(lambda x: {"Network": x.workload}),
    "wide_layers": _with_tails("Rows x inputs x outputs", lambda x: x.size),
    "conv_chains": _with_tails("Convolution", lambda x: x.convolution),
    "libraries": _survey("Module"),
    "public_models": _survey("Model"),
    "compile_time": _passes,
    "cold_start": _cold_starts,
}


def _origin(setup: Setup, baseline_commit: str | None = None) -> str:
    text = f"{setup.card}, PyTorch {setup.release}, commit {setup.commit}"
    return text + f" (baselines from {baseline_commit})" * bool(baseline_commit)


def markdown(name: str, results: Results) -> str:
    """A suite's tables, and what failed or missed a bar."""
    suite, known = SUITES[name], results.rows[name]
    if not (rows := {task: known[str(task)] for task in suite.tasks if str(task) in known}):
        return "Not measured."
    origins = defaultdict(list)
    for task, x in rows.items():
        origins[_origin(x.setup, x.baseline_commit)].append(str(task))
    usual, *others = sorted(origins, key=lambda origin: -len(origins[origin]))
    named = {origin: "; ".join(x) if len(x) <= _MOST_NAMED else f"{len(x)} rows" for origin, x in origins.items()}
    caption = "\n".join([f"{usual}.", *(f"{origin} for {named[origin]}." for origin in others)])
    notes = [f"- Failed: {task}: {x.error}" for task, x in rows.items() if x.error]
    notes += [f"- Missed: {miss}" for miss in suite.misses(rows)]
    return "\n\n".join(filter(None, [caption, _TABLES[name](rows), "\n".join(notes)]))
