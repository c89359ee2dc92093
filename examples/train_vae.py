"""Trains a conditional VAE on scikit-learn's digits, eagerly and compiled, and plots both losses.

The digits are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fusion_backend
from fusion_backend.bench.workloads import ConditionalVAE

BATCH = 128


def train(model: nn.Module, call: Callable[..., tuple[Tensor, ...]], data: list[Tensor], epochs: int) -> list[float]:
    """The mean loss of each epoch. Every run sees the same batches and the same noise."""
    torch.manual_seed(0)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(epochs):
        batches = torch.randperm(len(data[0])).split(BATCH)[: len(data[0]) // BATCH]
        total = 0.0
        for batch in batches:
            loss, _, _ = call(*(x[batch] for x in data))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        losses.append(total / len(batches))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path, help="the picture to write, such as losses.svg")
    parser.add_argument("--epochs", type=int, default=40)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    data = [(pixels / 4).float().to(device), F.one_hot(labels).float().to(device)]
    torch.manual_seed(0)
    eager = ConditionalVAE(features=64).to(device)
    fused = copy.deepcopy(eager)

    # Off CUDA, only "always" fuses. With fallback_random, Inductor draws eager's noise.
    options = {"fuse": "auto" if device == "cuda" else "always", "fallback_random": True}
    print(fusion_backend.explain(fused, *(x[:BATCH] for x in data), fusion_options=options))
    curves = {
        "eager": train(eager, eager, data, arguments.epochs),
        "fusion": train(fused, torch.compile(fused, backend="fusion", options=options), data, arguments.epochs),
    }

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(curves.items(), ("-", "--"), strict=True):
        print(f"{name}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
        axes.plot(range(1, len(losses) + 1), losses, style, label=name)
    axes.set(xlabel="epoch", ylabel="squared error + KL, for each image", yscale="log")
    axes.legend()
    figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
