"""Draws the README's chart from the float32 rows of the reference models. It needs matplotlib."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from fusion_backend.bench.task import Task

from .results import Results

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
BARS = [("GPU time", "gpu_ratio", "#1f5fa8", -0.2), ("Call time", "call_ratio", "#e8a33d", 0.2)]  # with their offsets


def draw(results: Results, file: Path) -> None:
    rows = {(name, run): results.rows["reference"][str(Task(name, run))] for name in MODELS for run in PASSES}
    chart = Figure(figsize=(8.6, 4.2), layout="constrained")
    panels = chart.subplots(ncols=len(PASSES), sharex=True, sharey=True)
    for label, ratio, colour, offset in BARS:
        places = [row + offset for row in range(len(MODELS))]
        for axes, run in zip(panels, PASSES, strict=True):
            ratios = [getattr(rows[name, run], ratio) or 0 for name in MODELS]
            bars = axes.barh(places, ratios, 0.4, color=colour, label=label)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    for axes, title in zip(panels, PASSES.values(), strict=True):
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xticks=[1, 4, 8, 12], xmargin=0.13, ylim=(len(MODELS) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False)
    panels[0].set_yticks(range(len(MODELS)), MODELS.values())
    panels[-1].legend(loc="lower right", frameon=False)
    chart.suptitle("Times as fast as the best of eager PyTorch and Inductor")
    setups = dict.fromkeys(f"{x.setup.card}, PyTorch {x.setup.release}" for x in rows.values())
    chart.supxlabel(f"{' and '.join(setups)}, float32", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):  # the same figures, the same file
        chart.savefig(file, metadata={"Date": None})
