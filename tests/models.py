"""A planar flow whose parts a test can swap one at a time."""

import torch
import torch.nn.functional as F
from torch import nn


def corrected(w, u):
    overlap = w @ u
    return u + (F.softplus(overlap) - 1 - overlap) * w / (w @ w)


def plain_step(z, w, u, b):
    u = corrected(w, u)
    h = torch.tanh(z @ w + b)
    return z + h[:, None] * u, torch.log(torch.abs(1 + (1 - h**2) * (w @ u)) + 1e-8)


def chain(z, steps):
    total = 0
    for step in steps:
        z, log_det = step(z)
        total = total + log_det
    return z, total


class Step(nn.Module):
    def __init__(self, body, dim):
        super().__init__()
        self.body = body
        self.w, self.u, self.b = (nn.Parameter(torch.rand(size) - 0.5) for size in (dim, dim, 1))

    def forward(self, z):
        return self.body(z, self.w, self.u, self.b)


class Model(nn.Module):
    """`run(z, steps)` calls the steps, and each step is `step(z, w, u, b)`."""

    def __init__(self, step=plain_step, run=chain, dim=6, steps=3):
        super().__init__()
        self.run, self.steps = run, nn.ModuleList(Step(step, dim) for _ in range(steps))

    def forward(self, z):
        return self.run(z, self.steps)


def planar(step=plain_step, run=chain, dim=6, steps=3, rows=(10,)):
    """A model and its inputs."""
    return Model(step, run, dim, steps), (torch.randn(*rows, dim),)


def cases(namespace, prefix):
    """The functions whose names begin with `prefix`."""
    return [value for name, value in namespace.items() if name.startswith(prefix)]
