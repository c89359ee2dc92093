"""Solves Burgers' equation with a physics-informed network and `train_step`, and plots it beside the exact solution.

The equation is u_t + u u_x = nu u_xx for x in [-1, 1] and t in [0, 1], with u = -sin(pi x) at first and 0 at the ends.
"""

import argparse
import math
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import fusion_backend

VISCOSITY = 0.01 / math.pi
POINTS, BOUNDARY_POINTS = 4096, 256  # in each step
REPORT_EVERY = 100  # steps. Reading a loss makes the host wait for the GPU.
TIMES = 0.0, 0.25, 0.5, 1.0  # at which the solution is drawn


class Solution(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        hidden = [layer for inputs in (2, width, width, width) for layer in (nn.Linear(inputs, width), nn.Tanh())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 1))
        for layer in self.layers[::2]:
            nn.init.xavier_normal_(layer.weight, nn.init.calculate_gain("tanh"))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.cat([x, t], 1))


def residual(model: nn.Module, x: Tensor, t: Tensor) -> Tensor:
    u = model(x.requires_grad_(), t.requires_grad_())
    u_x, u_t = torch.autograd.grad(u, (x, t), torch.ones_like(u), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x, x, torch.ones_like(u_x), create_graph=True)
    return u_t + u * u_x - VISCOSITY * u_xx


def boundary(device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Points at the start and at both ends, and the solution there."""
    along = torch.linspace(0, 1, BOUNDARY_POINTS, device=device)[:, None]
    ones = torch.ones_like(along)
    x, t = torch.cat([2 * along - 1, -ones, ones]), torch.cat([0 * ones, along, along])
    return x, t, -torch.sin(math.pi * x)


def exact(x: Tensor, t: Tensor) -> Tensor:
    """The Cole-Hopf formula, with its integrals as sums."""
    offsets = torch.linspace(-12, 12, 801, device=x.device)
    start = math.pi * (x - (4 * VISCOSITY * t).sqrt() * offsets)
    weights = (-start.cos() / (2 * math.pi * VISCOSITY) - offsets.square()).softmax(1)
    return -(weights * start.sin()).sum(1, keepdim=True)


@torch.no_grad()
def plot(model: nn.Module, curve: list[float], device: str, path: Path) -> None:
    places, times = torch.linspace(-1, 1, 256, device=device), torch.linspace(0, 1, 101, device=device)
    x, t = torch.cartesian_prod(places, times).split(1, 1)
    found, true = (u(x, t).view(len(places), len(times)).cpu() for u in (model, exact))
    print(f"The solution is off by {(found - true).norm() / true.norm():.1%}.")

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    field, slices, chart = figure.subplots(1, 3)
    image = field.imshow(found, cmap="RdBu_r", vmin=-1, vmax=1, origin="lower", extent=(0, 1, -1, 1), aspect="auto")
    figure.colorbar(image, label="u")
    field.set(title="the network's solution", xlabel="t", ylabel="x")
    for moment in TIMES:
        column = round(moment * (len(times) - 1))
        slices.plot(places.cpu(), found[:, column], label=f"t = {moment}")
        slices.plot(places.cpu(), true[:, column], "k:", linewidth=1)
    slices.set(title="dotted: the exact one", xlabel="x", ylabel="u")
    slices.legend(frameon=False)
    chart.plot(curve, linewidth=0.7)
    chart.set(xlabel="step", ylabel="loss", yscale="log")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path, help="the picture to write, such as burgers.png")
    parser.add_argument("--steps", type=int, default=10000)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, (*edge, known) = Solution().to(device), boundary(device)

    def loss_function(x: Tensor, t: Tensor) -> Tensor:
        return residual(model, x, t).square().mean() + 3 * F.mse_loss(model(*edge), known)

    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=arguments.steps, pct_start=0.1)
    step = fusion_backend.train_step(loss_function, optimizer, max_grad_norm=1.0)

    losses, start = [], 0.0
    for i in (progress := tqdm(range(arguments.steps), unit="step")):
        losses.append(step(torch.empty(POINTS, 1, device=device).uniform_(-1, 1), torch.rand(POINTS, 1, device=device)))
        scheduler.step()
        if i % REPORT_EVERY == 0:
            progress.set_postfix(loss=f"{losses[-1].item():.1e}", refresh=False)
        start = time.perf_counter() if i < 2 else start  # the first two steps compile
    curve, seconds = torch.stack(losses).tolist(), time.perf_counter() - start
    print(f"The loss went from {curve[0]:.1e} to {curve[-1]:.1e}, at {1e6 * seconds / len(curve):.0f} µs a step.")
    plot(model, curve, device, arguments.plot)


if __name__ == "__main__":
    main()
