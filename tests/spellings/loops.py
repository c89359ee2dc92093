"""Solvers, samplers, rollouts and recurrent cells. The turns of each are one fused op."""

import torch
import torch.nn.functional as F
from casebook import entry, variant, variants
from expectations import families, runs, summaries
from loops import ROWS, SCAN, TURNS, WIDTH, Looping, Recurrent, last, looping, rolled, runge_kutta, states
from torch import nn


def column(h, number):
    return torch.full_like(h[:, :1], number)


TURN = {
    "a plain cell": lambda net, h, x, t: net.step(h, x),
    "euler": lambda net, h, x, t: h + 0.1 * net.hidden(h).tanh(),
    "a step that shrinks": lambda net, h, x, t: h + net.hidden(h).tanh() / (t + 2.5),
    "a step as alpha": lambda net, h, x, t: torch.add(h, net.hidden(h).sin(), alpha=0.5 / (t + 1)),
    "a learned step": lambda net, h, x, t: h - net.rates[t] * net.step(h, x),
    "the time as a column": lambda net, h, x, t: net.step(h, torch.cat([x[:, 1:], column(h, t / 4)], 1)),
    "the time as a tensor": lambda net, h, x, t: net.step(h, x) * torch.tensor(1 + t / 8, device=h.device),
    "the time as an integer": lambda net, h, x, t: net.step(h, x * x.new_full((len(x), 1), t, dtype=torch.long)),
    "a softmax": lambda net, h, x, t: net.hidden(h).softmax(1) + net.entry(x),
    "the time as padding": lambda net, h, x, t: net.step(h, F.pad(x[:, 1:], (0, 1), value=t / 4)),
    "a weight for each turn": lambda net, h, x, t: torch.lerp(h, net.step(h, x), 0.1 * (t + 1)),
    "bounds by turn": lambda net, h, x, t: (h + net.step(h, x)).clamp(-0.5 - t / 8, 1 + t / 8).clamp(max=2 - t / 8),
    "a layer norm": lambda net, h, x, t: F.layer_norm(net.hidden(h) + net.entry(x), (WIDTH,)).tanh(),
    "a flip": lambda net, h, x, t: net.step(h, x).flip(1),
    "a coupling": lambda net, h, x, t: torch.cat([h[:, 5:], h[:, :5] * net.hidden(h)[:, :5].sigmoid()], 1),
    "a mask": lambda net, h, x, t: torch.where(x[:, :1] > 0, net.step(h, x), h),
    "a clamp in place": lambda net, h, x, t: net.hidden(h).add_(net.entry(x)).clamp_(-1, 1),
    "a truncated gradient": lambda net, h, x, t: net.step(h.detach(), x) + 0.5 * h,
    "one layer twice": lambda net, h, x, t: net.hidden(net.step(h, x)).sin(),
}


@variants(TURN, runs(SCAN, 1), runs("aten::(addmm|mm|tanh)", 0))
def turn(code):
    return looping(last(code))


def _total(net, h, x):
    loss = 0
    for t in range(TURNS):
        h = net.step(h, x[t])
        loss = loss + 0.9**t * F.mse_loss(net.head(h), x[t, :, :3])
    return loss


def _returns(net, h, x):
    total = h.new_zeros(len(h))
    for each in x:
        h = net.step(h, each)
        total = total + net.head(h).square().sum(1)
    return total, h


def _backwards(net, h, x):
    found = []
    for t in reversed(range(TURNS)):
        found.insert(0, h := net.step(h, x[t]))
    return torch.stack(found), h


def _leapfrog(net, h, x):
    before = 0.5 * h
    for _ in range(TURNS):
        before, h = h, 2 * h - before + 0.01 * net.hidden(h).tanh()
    return h


def _sampler(net, h, x):
    for t in reversed(range(TURNS)):
        h = 0.9 * h - 0.1 * net.hidden(h).tanh()
        if t > 0:
            h = h + 0.3 * x[t, :, :1]
    return h


def _until_done(net, h, x):
    done = x[0, :, :1] > 2
    for each in x:
        h = torch.where(done, h, net.step(h, each))
        done = done | (each[:, :1] > 1)
    return h, done


WHOLE = {
    "stacked": entry(lambda net, h, x: torch.stack(states(net, h, x)), expects=rolled()),
    "stacked by rows": entry(
        lambda net, h, x: torch.stack(states(net, h, x.unbind()), 1), expects=rolled("contiguous")
    ),
    "joined by rows": entry(lambda net, h, x: torch.cat(states(net, h, x)), expects=rolled()),
    "joined by columns": lambda net, h, x: torch.cat(states(net, h, x), -1),
    "joined from views": lambda net, h, x: torch.cat([y[:, None] for y in states(net, h, x)], 1),
    "with the start": lambda net, h, x: torch.stack([h, *states(net, h, x)]),
    "a list": lambda net, h, x: states(net, h, x),
    "some of the states": lambda net, h, x: states(net, h, x)[1::3],
    "stacked twice": lambda net, h, x: (torch.stack(found := states(net, h, x)), torch.stack(found), found[-1]),
    "summed": entry(lambda net, h, x: sum(states(net, h, x)), expects=rolled("sum", "fill_")),
    "inputs by rows": entry(lambda net, h, x: states(net, h, x.flatten(0, 1).split(len(h)))[-1], expects=rolled()),
    "every other input": lambda net, h, x: states(net, h, [x[t] for t in range(0, TURNS, 2)])[-1],
    "inputs out of order": lambda net, h, x: states(net, h, [x[t * 4 % TURNS] for t in range(TURNS)])[-1],
    "inputs against the stack": lambda net, h, x: torch.stack(states(net, h, x.unbind()[::-1])),
    "a loss in each turn": entry(_total, expects=runs("aten::(mse_loss|addmm|mm|stack)", 0)),
    "a return for each row": _returns,
    "backwards": entry(_backwards, expects=rolled()),
    "two turns back": entry(_leapfrog, expects=rolled("mul")),
    "no noise in the last turn": entry(_sampler, expects=summaries(f"a loop of {TURNS} turns.*")),
    "no carry": entry(lambda net, h, x: torch.stack([net.head(net.entry(y).tanh()) for y in x]), expects=rolled()),
    "no carry, and a sum": lambda net, h, x: sum(net.head(net.entry(y).tanh() * h).square().mean() for y in x),
    "a gated average": entry(
        lambda net, h, x: torch.stack(states(net, h, x, lambda h, y: h.lerp(y[:, :1], net.entry(y).sigmoid()))),
        expects=rolled(),
    ),
    "a carried mask": _until_done,
    "runge kutta": entry(
        lambda net, h, x: runge_kutta(lambda t, y: net.hidden(y + t).tanh(), h, 5),
        expects=[rolled(), summaries("a loop of 5 turns, each of 4 layers.*")],
    ),
}


@variants(WHOLE, runs(SCAN, 1), one_in=3)
def loop(code):
    return looping(code)


CELLS = {
    "rnn": entry(nn.RNNCell, 7, 20),
    "relu rnn": entry(lambda *sizes: nn.RNNCell(*sizes, nonlinearity="relu"), 7, 20),
    "gru": entry(nn.GRUCell, 7, 20),
    "gru of 100": entry(nn.GRUCell, 30, 100),
    "gru without biases": entry(lambda *sizes: nn.GRUCell(*sizes, bias=False), 7, 32),
    "lstm of 8": entry(nn.LSTMCell, 3, 8),
    "lstm of 48": entry(nn.LSTMCell, 7, 48),
    "lstm of 256": entry(nn.LSTMCell, 300, 256),
    "lstm with resets": entry(nn.LSTMCell, 7, 72, True),
}


@variants(CELLS, rolled("contiguous"), one_in=3)
def cell(kind, inputs, width, resets=False):
    return Recurrent(kind, inputs, width, resets), (torch.randn(ROWS, 6, inputs),)


class _ByHand(nn.Module):
    """One layer for all gates, of which three share a sigmoid."""

    def __init__(self, width):
        super().__init__()
        self.gates = nn.Linear(width + 5, 4 * width)

    def forward(self, h, c, x):
        for each in x:
            gates = self.gates(torch.cat([each, h], 1))
            entry, forget, out = gates[:, : 3 * h.shape[1]].sigmoid().chunk(3, 1)
            c = forget * c + entry * gates[:, 3 * h.shape[1] :].tanh()
            h = out * c.tanh()
        return h, c


@variants({"narrow": 10, "wide": 96}, rolled(), one_in=2)
def lstm_by_hand(width):
    return _ByHand(width), (torch.randn(ROWS, width), torch.randn(ROWS, width), torch.randn(TURNS, ROWS, 5))


@variants({"one": (1,), "none": (0,), "no batch": (), "two dims": (3, 7), "many": (5000,)}, runs(SCAN, 1), one_in=2)
def rows(shape):
    model = Looping(lambda net, h, x: torch.stack(states(net, h, x)))
    return model, (torch.randn(*shape, WIDTH), torch.randn(TURNS, *shape, 5))


@variant(runs(SCAN, 1))
def wide_input_with_a_gradient():
    model = Looping(lambda net, h, x: torch.stack(states(net, h, x * net.rates[0])), entry=nn.Linear(600, WIDTH))
    return model, (torch.randn(ROWS, WIDTH), torch.randn(TURNS, ROWS, 600))


@variants(
    {"rnn": nn.RNNCell, "lstm": nn.LSTMCell, "gru": nn.GRUCell},
    runs(SCAN, 1),
    dynamic=True,
    batches=(19, 7, 30),
    one_in=2,
)
def dynamic_rows(kind):
    return Recurrent(kind, 7, 20), (torch.randn(30, 6, 7),)


@variant(runs(SCAN, 1), precision=torch.bfloat16)
def under_autocast():
    def code(net, h, x):
        with torch.autocast(h.device.type, torch.bfloat16):
            return torch.stack(states(net, h, x)[1:])

    return looping(code)


@variant(runs(SCAN, 1), summaries("a loop of 20 turns.*"))
def stack_of_blocks():
    def code(net, h, x):
        for block in net.blocks:
            h = h + 0.2 * block(h)
        return h

    block = lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 20), nn.GELU(), nn.Linear(20, WIDTH))  # noqa: E731
    return looping(code, blocks=nn.ModuleList(block() for _ in range(20)))


@variant(runs(SCAN, 2))
def encoder_and_decoder():
    def code(net, h, x):
        h = states(net, h, x)[-1]
        return torch.stack([net.head(h := net.decoder(h).tanh()) for _ in range(7)])

    return looping(code, decoder=nn.Linear(WIDTH, WIDTH))


@variant(runs(SCAN, 2))
def truncated_with_one_loss():
    def code(net, h, x):
        loss = 0
        for part in (x, x[:6].flip(2)):
            h = h.detach()
            for each in part:
                loss = loss + net.head(h := net.step(h, each)).square().mean()
        return loss

    return looping(code)


@variant(summaries(f"a loop of {TURNS} turns.*"))
def cell_without_a_first_state():
    def code(net, h, x):
        state = None
        for t in range(TURNS):
            state = net.cell(x[t], state)
        return state

    return looping(code, cell=nn.LSTMCell(5, 8))


@variant(runs(SCAN, 1), families("vae"), exact=True)
def sampled_in_each_turn():
    def turn(net, h, x, t):
        return net.step(h, x) + 0.1 * net.scale(h).exp() * torch.randn_like(h)

    return looping(last(turn), scale=nn.Linear(WIDTH, WIDTH))


@variant(runs(SCAN, 1))
def looked_up_in_each_turn():
    def turn(net, h, x, t):
        return (net.hidden(h) + net.table((x[:, 0] > 0).long() + t)).tanh()

    return looping(last(turn), table=nn.Embedding(TURNS + 1, WIDTH))


INDICES = {
    "tokens": lambda tokens, t: tokens[:, t],
    "tokens backwards": lambda tokens, t: tokens[:, TURNS - 1 - t] + 1,
    "a timestep": lambda tokens, t: tokens.new_full((len(tokens),), 2 * (TURNS - t)),
}


@variants(INDICES, runs(SCAN, 1), runs("aten::embedding", 1), runs("aten::stack", 0), one_in=1)
def one_lookup_for_all_turns(index):
    def code(net, h, tokens):
        for t in range(TURNS):
            h = (net.hidden(h) + net.table(index(tokens, t))).tanh()
        return h

    model = Looping(code, table=nn.Embedding(2 * TURNS + 1, WIDTH))
    return model, (torch.randn(ROWS, WIDTH), torch.randint(TURNS, (ROWS, TURNS)))


WIDE_TURN = {
    "a layer norm": lambda net, h, x: F.layer_norm(net.wide(h), h.shape[1:]).tanh(),
    "a softmax": lambda net, h, x: 20 * net.wide(h).softmax(1),
    "a cat": lambda net, h, x: torch.cat([x, net.wide(h)[:, 5:].sin()], 1),
}


@variants(WIDE_TURN, runs(SCAN, 1), one_in=3)
def in_a_cluster(code):
    model = Looping(last(lambda net, h, x, t: code(net, h, x)), wide=nn.Linear(200, 200))
    return model, (torch.randn(ROWS, 200), torch.randn(TURNS, ROWS, 5))
