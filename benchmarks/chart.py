"""Draws the README's chart from the float32 rows of docs/benchmark.md. It needs matplotlib."""

import re
from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
SETUP = "NVIDIA H200, PyTorch 2.11, float32"
MODELS = {
    "planar-small": "Planar flow, batch 1024",
    "planar-large": "Planar flow, batch 2²⁰",
    "cvit-small": "ConvViT, batch 10",
    "cvit-large": "ConvViT, batch 2048",
    "mlp-small": "MLP, batch 256",
    "mlp-large": "MLP, batch 2²⁰",
    "cvae-small": "Conditional VAE, batch 128",
    "cvae-large": "Conditional VAE, batch 16384",
    "convt-small": "ConvT block, batch 128",
    "convt-large": "ConvT block, batch 512",
}
PASSES = {"infer": "Inference", "train": "Training"}
COLOURS = {"GPU time": "#1f5fa8", "Call time": "#e8a33d"}


def ratios(page: str, figure: str) -> dict[tuple[str, str], float]:
    """The last column of each table that has this figure."""
    tables = "".join(re.findall(rf"^{figure} in µs:\n\n((?:\|.*\n)+)", page, re.MULTILINE))
    rows = re.findall(r"^\| (\S+) (infer|train)(?: fp32)? \|.* ([\d.]+) \|$", tables, re.MULTILINE)
    return {(workload, run): float(ratio) for workload, run, ratio in rows}


def main() -> None:
    page = (DOCS / "benchmark.md").read_text("utf-8")
    chart = Figure(figsize=(8.6, 4.2), layout="constrained")
    panels = chart.subplots(ncols=len(PASSES), sharex=True, sharey=True)
    for (figure, colour), offset in zip(COLOURS.items(), (-0.2, 0.2), strict=True):
        found, places = ratios(page, figure), [row + offset for row in range(len(MODELS))]
        print(f"{figure}: the geometric mean of {len(found)} rows is {geometric_mean(found.values()):.2f}")
        for axes, run in zip(panels, PASSES, strict=True):
            bars = axes.barh(places, [found[name, run] for name in MODELS], 0.4, color=colour, label=figure)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    for axes, title in zip(panels, PASSES.values(), strict=True):
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xticks=[1, 4, 8, 12], xmargin=0.13, ylim=(len(MODELS) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False)
    panels[0].set_yticks(range(len(MODELS)), MODELS.values())
    panels[-1].legend(loc="lower right", frameon=False)
    chart.suptitle("Times as fast as the best of eager PyTorch and Inductor")
    chart.supxlabel(SETUP, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):  # the same figures, the same file
        chart.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
