"""Models with a loop in them."""

import torch
from expectations import only_views, runs
from torch import nn

ROWS, WIDTH, TURNS = 19, 12, 9

SCAN = "fusion::(linear|vae)_scan(_forward)?"
_VIEWS = "chunk flatten movedim narrow split split_with_sizes unflatten"


def rolled(*others):
    """One scan runs, and nothing else but views and these ops."""
    return [runs(SCAN, 1), runs("fusion::(linear|vae)(_forward)?", 0), only_views(*_VIEWS.split(), *others)]


class Looping(nn.Module):
    """`code(net, h, x)` gets a state of [rows, WIDTH], and inputs of [TURNS, rows, 5]."""

    def __init__(self, code, **modules):
        super().__init__()
        self.code, self.hidden, self.entry = code, nn.Linear(WIDTH, WIDTH), nn.Linear(5, WIDTH)
        self.head, self.rates = nn.Linear(WIDTH, 3), nn.Parameter(torch.rand(TURNS) + 0.5)
        for name, module in modules.items():
            setattr(self, name, module)

    def step(self, h, x):
        return (self.hidden(h) + self.entry(x)).tanh()

    def forward(self, h, x):
        return self.code(self, h, x)


def looping(code, rows=ROWS, **modules):
    return Looping(code, **modules), (torch.randn(rows, WIDTH), torch.randn(TURNS, rows, 5))


def states(net, h, xs, turn=None):
    """The state after each of the inputs."""
    return [h := (net.step if turn is None else turn)(h, x) for x in xs]


def last(turn):
    """The code of a model that gives its last state. `turn(net, h, x, t)` gives the next."""

    def code(net, h, x):
        for t in range(len(x)):
            h = turn(net, h, x[t], t)
        return h

    return code


class Recurrent(nn.Module):
    """A built-in cell over a batch-first sequence. With `resets`, the state is cleared where a column is positive."""

    def __init__(self, kind, inputs, width, resets=False, **keywords):
        super().__init__()
        self.cell, self.resets = kind(inputs, width, **keywords), resets

    def forward(self, x):
        h, found = x.new_zeros(len(x), self.cell.hidden_size), []
        state = (h, h) if isinstance(self.cell, nn.LSTMCell) else (h,)
        for t in range(x.shape[1]):
            if self.resets:
                state = tuple(each * (x[:, t][:, :1] < 1) for each in state)
            state = self.cell(x[:, t], state) if len(state) > 1 else (self.cell(x[:, t], *state),)
            found.append(state[0])
        return torch.stack(found, 1), state[-1]


def runge_kutta(field, y, steps):
    dt = 1 / steps
    for i in range(steps):
        k1 = field(i * dt, y)
        k2 = field((i + 0.5) * dt, y + dt / 2 * k1)
        k3 = field((i + 0.5) * dt, y + dt / 2 * k2)
        k4 = field((i + 1) * dt, y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return y
