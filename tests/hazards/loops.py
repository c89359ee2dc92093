"""Code that looks like a loop for one kernel. It keeps its meaning, whether it becomes one or not."""

import torch
import torch.nn.functional as F
from casebook import entry, variant, variants
from expectations import runs, says
from loops import ROWS, SCAN, TURNS, WIDTH, Looping, last, looping, states
from torch import nn

UNROLLED = runs(SCAN, 0)

TURN = {
    "a mean over the rows": entry(
        lambda net, h, x, t: net.step(h - h.mean(0), x), expects=[UNROLLED, says("it works across the rows")]
    ),
    "rows that move": entry(lambda net, h, x, t: net.step(h, x).roll(1, 0), expects=UNROLLED),
    "a sort": entry(lambda net, h, x, t: net.step(h, x).sort(1).values, expects=[UNROLLED, says("is in the way")]),
    "a weight from the state": lambda net, h, x, t: net.step(h, x) @ (h[:WIDTH] / 4),
    "a slice that moves": lambda net, h, x, t: net.step(h, x) * h[:, t, None],
    "a bound that moves": lambda net, h, x, t: net.step(h, x).clamp(max=0.1 * t),
    "a power that grows": lambda net, h, x, t: net.step(h, x) ** (t + 1),
    "one turn that differs": lambda net, h, x, t: net.step(h, x) if t != 4 else net.step(h, x).abs(),
    "operands that swap": lambda net, h, x, t: (lambda y: y - h if t % 3 else h - y)(net.step(h, x)),
    "a detach in one turn": lambda net, h, x, t: net.step(h.detach() if t == 5 else h, x),
    "an infinite number": lambda net, h, x, t: net.step(h, x) / (torch.inf if t == 2 else t + 1.0),
}


@variants(TURN)
def turn(code):
    return looping(last(code))


def _written_to_a_tensor(net, h, x):
    found = h.new_zeros(TURNS, *h.shape)
    for t in range(TURNS):
        found[t] = h = net.step(h, x[t])
    return found


def _read_from_what_it_writes(net, h, x):
    path = h.repeat(TURNS + 1, 1, 1)
    for t in range(TURNS):
        path[t + 1] = net.step(path[t].clone(), x[t]) + h
        h = net.hidden(h).tanh()
    return path


def _written_before_the_stack(net, h, x):
    found = [y + 1 for y in states(net, h, x)]
    found[3].mul_(2)
    return torch.stack(found)


def _stack_written(net, h, x):
    found = states(net, h, x)
    return torch.stack(found).mul_(2), found[2], found[-1]


def _input_written(net, h, x):
    shift = x[0, :, :1].clone()
    for each in x:
        h = net.step(h + shift, each)
        shift.mul_(1.5)
    return h


def _hooked(net, h, x):
    found = states(net, h, x)
    if found[4].requires_grad:
        found[4].register_hook(lambda grad: 3 * grad)
    return found[-1]


def _unread_last_state(net, h, x):
    """Its derivative is infinite, and no gradient reaches it."""
    total = 0
    for t in range(TURNS):
        total = total + net.head(h).sum()
        h = (net.step(h, x[t]).square() * (TURNS - 1.0 - t)).sqrt()
    return total, h.detach()


def _undefined_last_noise(net, h, x):
    for t in reversed(range(TURNS)):
        h = net.hidden(h).tanh()
        if t > 0:
            h = h + (net.rates * (torch.arange(TURNS, device=h.device) - 0.5))[t].sqrt() * x[t, :, :1]
    return h


def _scaled_but_for_the_last(net, h, x):
    for t in range(TURNS):
        h = net.step(h, x[t])
        if t < TURNS - 1:
            h = h * h.abs().rsqrt()
    return h


def _carried_scalar(net, h, x):
    scale = h.new_ones(())
    for each in x:
        h = net.step(h * scale, each)
        scale = h.square().mean()
    return h


def _first_state_throughout(net, h, x):
    return states(net, h, x, lambda y, each: net.step(y, each) + h)[-1]


def _from_two_tensors(copy):
    """The later turns read a copy, which has the same values when it is made."""

    def code(net, h, x):
        other = copy(x)
        return states(net, h, [(x if t < 3 else other)[t] for t in range(TURNS)])[-1]

    return code


def _without_grad(function):
    def call(x):
        with torch.no_grad():
            return function(x)

    return call


def _written_copy(net, h, x):
    other = x.clone()
    inputs = [(x if t < 3 else other)[t] for t in range(TURNS)]
    other.mul_(2)
    return states(net, h, inputs)[-1]


def _hooked_input(net, h, x):
    inputs = x.unbind()
    if x.requires_grad:
        inputs[2].register_hook(lambda grad: 3 * grad)
    return states(net, h, inputs)[-1]


LOOPS = {
    "slices of a written copy": _written_copy,
    "slices of a copy without grad": _from_two_tensors(_without_grad(torch.clone)),
    "slices of a view without grad": _from_two_tensors(_without_grad(lambda x: x.view_as(x))),
    "slices of a detached tensor": _from_two_tensors(torch.detach),
    "slices without grad": lambda net, h, x: states(net, h, _without_grad(list)(x))[-1],
    "pieces without grad": lambda net, h, x: states(net, h, _without_grad(torch.unbind)(x))[-1],
    "a hooked input": _hooked_input,
    "written to a tensor": entry(_written_to_a_tensor, expects=runs(SCAN, 1)),
    "read from what it writes": _read_from_what_it_writes,
    "written before the stack": _written_before_the_stack,
    "the stack written": _stack_written,
    "an input written in each turn": _input_written,
    "hooked": _hooked,
    "an unread last state": _unread_last_state,
    "undefined last noise": _undefined_last_noise,
    "scaled but for the last": _scaled_but_for_the_last,
    "a carried scalar": entry(_carried_scalar, expects=UNROLLED),
    "the first state throughout": entry(_first_state_throughout, expects=runs(SCAN, 1)),
    "stacked out of order": lambda net, h, x: (lambda ys: torch.stack([ys[1], ys[0], *ys[2:]]))(states(net, h, x)),
    "stacked with a repeat": lambda net, h, x: (lambda ys: torch.stack([*ys, ys[-1]]))(states(net, h, x)),
    "summed with a repeat": lambda net, h, x: (lambda ys: sum([*ys, ys[2]]))(states(net, h, x)),
    "stacked transposed": lambda net, h, x: torch.stack([y.T for y in states(net, h, x)]),
    "a transposed state": lambda net, h, x: states(net, h[:WIDTH], x[:, :WIDTH], lambda y, z: net.step(y, z).T)[-1],
    "no carry": lambda net, h, x: torch.stack([net.step(h, each) for each in x]),
    "no carry, and only the last result": lambda net, h, x: [net.step(h, each) for each in x][-1],
    "no carry, and one result without a gradient": lambda net, h, x: torch.stack(
        [y.detach() if t == 3 else y for t, y in enumerate(net.entry(each).tanh() for each in x)]
    ),
    "no carry, and a mean over the rows": entry(
        lambda net, h, x: torch.stack([net.hidden((y := net.entry(each)) - y.mean(0)) for each in x]), expects=UNROLLED
    ),
}


@variants(LOOPS, one_in=3)
def loop(code):
    return looping(code)


@variant(runs(SCAN, 1))
def nan_stays_in_its_row():
    model, (h, x) = looping(lambda net, h, x: torch.stack(states(net, h, x)))
    x[3, 2, 1], x[5, 7, 0] = torch.nan, torch.inf
    return model, (h, x)


@variant(runs(SCAN, 1))
def strided_inputs():
    model = Looping(lambda net, h, x: torch.stack(states(net, h, x)))
    return model, (torch.randn(WIDTH, ROWS).T, torch.randn(ROWS, TURNS, 11)[..., 1::2].transpose(0, 1))


@variant(UNROLLED, says("a loop takes 256 at most"))
def wide_state():
    model = Looping(last(lambda net, h, x, t: net.wide(h).tanh()), wide=nn.Linear(300, 300))
    return model, (torch.randn(ROWS, 300), torch.randn(TURNS, ROWS, 5))


@variant(UNROLLED)
def double_precision():
    model, inputs = looping(lambda net, h, x: states(net, h, x)[-1])
    return model.double(), tuple(x.double() for x in inputs)


LOOKUPS = {
    "a padding index": lambda net, i, t: F.embedding(i, net.table, padding_idx=1),
    "gradients that are scaled by counts": lambda net, i, t: F.embedding(i, net.table, scale_grad_by_freq=True),
    "a table for every other turn": lambda net, i, t: F.embedding(i, net.other if t % 2 else net.table),
    "an offset for each turn": lambda net, i, t: F.embedding(i + t, net.table),
    "steps that are not even": lambda net, i, t: F.embedding(torch.full_like(i, t * t % 7), net.table),
}


@variants(LOOKUPS, runs(SCAN), one_in=2)
def looked_up(code):
    def turn(net, h, x, t):
        return (net.hidden(net.hidden(h)) + code(net, (x[:, 0] > 0).long(), t)).tanh()

    return looping(last(turn), **{name: nn.Parameter(torch.randn(TURNS + 1, WIDTH)) for name in ("table", "other")})
