"""Random derivatives of random networks agree with eager in float64. SEEDS=200 tries more."""

import os
import random

import pytest
import torch
import torch.nn.functional as F  # noqa: F401  (for the generated code)
from support import DEVICE, check_agrees, forward_ops
from torch import nn
from torch.func import grad, jacrev, jvp, vjp, vmap  # noqa: F401

SEEDS = int(os.environ.get("SEEDS", 18))
MANY = int(os.environ.get("MANY", 5003 if DEVICE == "cuda" else 70))  # on a GPU, they take other layouts
INPUTS = 3

# Each works on the last dim, so on one sample too. `h` has an even width, and `x` is the network's input.
ACTIVATIONS = [
    *("h.tanh()", "h.tanh()", "h.sigmoid()", "h.sin()", "F.softplus(h, 5)", "F.gelu(h)", "F.elu(h)", "F.hardswish(h)"),
    *("F.logsigmoid(h)", "F.glu(torch.cat([h, h.cos()], -1))"),
    *("h.relu() * h", "F.hardtanh(h) * h", "h.softmax(-1)", "h.log_softmax(-1)", "h * h.detach().cos()"),
    *("h / h.norm(dim=-1, keepdim=True)", "F.layer_norm(h, h.shape[-1:], eps=0.1)", "(h + h.flip(-1)).cos()"),
    *("h.sin() * x[..., :1]", "torch.cat([h[..., 3:].tanh(), x], -1)", "h.tanh() - h.mean(-1, keepdim=True)"),
]
# Of a function `f` from three numbers to three, at `x`, along `v`. Each is such a function itself.
REVERSE = [
    "grad(lambda x: {f}(x).sum())(x)",
    "grad(lambda x: {f}(x)[..., 1].square().sum())(x)",
    "vjp({f}, x)[1](x.cos())[0]",
    "(lambda y, pull: y * pull(y)[0])(*vjp({f}, x))",
]
FORWARD = ["jvp({f}, (x,), (x.cos(),))[1]", "sum(jvp({f}, (x,), (torch.ones_like(x),)))"]
OF_A_SAMPLE = ["jacrev({f})(x).diagonal()", "jacrev({f})(x)[0]", "jacrev({f})(x).sum(1)"]
ENDS = ["y", "y, x.sin()", "(y.norm(dim=-1) - 1).square().mean()", "F.mse_loss(y, x)", "y[:, 0] * y[:, 2]"]


class Generated(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        widths = [INPUTS, *(rng.choice([8, 24, 64]) for _ in range(rng.choice([1, 2]))), INPUTS]
        self.rows, by_sample = rng.choice([2, 19, 64, MANY]), rng.random() < 0.5
        self.layers = nn.ModuleList(nn.Linear(*pair, bias=rng.random() < 0.8) for pair in zip(widths, widths[1:]))
        self.lines = ["def f0(x):", "    h = self.layers[0](x)"]
        self.lines += [f"    h = self.layers[{i}]({rng.choice(ACTIVATIONS)})" for i in range(1, len(self.layers))]
        self.lines.append("    return h")
        derivatives = [rng.choice(REVERSE + OF_A_SAMPLE * by_sample) for _ in range(rng.choice([0, 1, 1]))]
        derivatives.append(rng.choice(REVERSE + FORWARD))
        self.trains = derivatives[-1] in REVERSE  # eager's own backward pass crashes on some tangents of zeros
        for i, derivative in enumerate(derivatives):
            self.lines += [f"def f{i + 1}(x):", f"    return {derivative.format(f=f'f{i}')}"]
        last = f"f{len(derivatives)}"
        self.lines += [f"y = {f'vmap({last})' if by_sample else last}(x)", f"return {rng.choice(ENDS)}"]
        exec("\n    ".join(["def body(self, x):", *self.lines]), globals(), known := {})
        self.body = known["body"]

    def forward(self, x):
        return self.body(self, x)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_derivative_agrees_with_eager(seed):
    model = Generated(seed)
    print(f"{model.rows} rows", *model.lines, sep="\n")
    inputs = (torch.randn(model.rows, INPUTS),)
    check_agrees(model, inputs, model.trains, batches=(None,))
    assert "fusion::linear_forward" in forward_ops(model, inputs)
