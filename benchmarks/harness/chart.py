"""Draws the README's chart of the field models' call times. It needs matplotlib."""

from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter
from suites import SUITES
from suites.against_jax import JAX

from fusion_backend.bench.task import STEP

from .results import Results

PANELS = {"A training step with Adam, by train_step": (JAX, STEP), "Inference": ("fields", "infer")}  # suite and pass
_MARKERS = {"Inductor": ("s", "#e8a33d"), "JAX": ("^", "#4a9d5f"), "fusion-backend": ("o", "#1f5fa8")}


class _Times(NamedTuple):
    """Of each one's fastest mode, in the order of the markers."""

    inductor: float
    jax: float | None
    ours: float


def _times(results: Results, suite: str, run: str) -> dict[str, _Times]:
    found = {}
    for task in (task for task in SUITES[suite].tasks if task.run == run):
        row, ported = results.rows[suite][str(task)], results.rows[JAX].get(str(task))
        theirs, ours = (row.figures("call_us", ours) for ours in (False, True))
        inductor = min(us for name, us in theirs.items() if name not in ("eager", JAX))
        found[task.workload] = _Times(inductor, ported.figure(JAX, "call_us") if ported else None, min(ours.values()))
    return found


def _panel(axes: Axes, rows: dict[str, _Times]) -> None:
    places = range(len(rows))
    for place, times in zip(places, rows.values(), strict=True):
        axes.hlines(place, times.ours, times.inductor, color="#cccccc", zorder=1)
        factor = f"{times.inductor / times.ours:.1f}x"
        axes.text(1.01, place, factor, transform=axes.get_yaxis_transform(), va="center", size=9)
    for (label, (marker, colour)), column in zip(_MARKERS.items(), zip(*rows.values(), strict=True), strict=True):
        axes.plot(column, places, marker, color=colour, markersize=5.5, label=label)
    axes.set_yticks(places, rows, size=9)
    axes.set(xscale="log", xticks=[30, 100, 300, 1000, 3000], ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)


def draw(results: Results, file: Path) -> None:
    panels = {title: _times(results, *source) for title, source in PANELS.items()}
    chart = Figure(figsize=(7.6, 6), layout="constrained")
    all_axes = chart.subplots(len(panels), sharex=True, height_ratios=[len(rows) for rows in panels.values()])
    for axes, (title, rows) in zip(all_axes, panels.items(), strict=True):
        _panel(axes, rows)
        axes.set_title(title, loc="left", size=11)
    all_axes[-1].legend(loc="lower right", frameon=False)
    setups = (x.setup for suite, _ in PANELS.values() for x in results.rows[suite].values())
    origin = " and ".join(dict.fromkeys(f"{x.card}, PyTorch {x.release}" for x in setups))
    all_axes[-1].set_xlabel(f"Wall time in µs, each in its fastest mode. {origin}, float32", size=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):  # the same figures, the same file
        chart.savefig(file, metadata={"Date": None})
