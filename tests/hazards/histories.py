"""Tensors that a loop writes to or adds to, and that are no plain stack of its results."""

import torch
from casebook import variants
from expectations import LINEAR, runs
from loops import TURNS, looping


def filling(write, end=lambda found, kept: found, length=TURNS):
    """`write(found, t, h)` stores a turn's state, and may give something to keep."""

    def code(net, h, x):
        found, kept = h.new_ones(length, *h.shape), []
        for t in range(TURNS):
            kept.append(write(found, t, h := net.step(h, x[t])))
        return end(found, kept)

    return code


def _store(found, t, h):
    found[t] = h


def _changed_afterwards(found, t, h):
    found[t] = y = h * 2
    return y.add_(1)


def _viewed_before(found, t, h):
    part = found[t]
    found[t] = h
    return part


def _viewed_after(found, t, h):
    found[t] = h
    return found[t]


def _read_ahead(found, t, h):
    found[t] = h + found[(t + 1) % TURNS]


def _read_whole(found, t, h):
    found[t] = h + found.mean(0)


def _without_a_gradient(found, t, h):
    with torch.no_grad():
        found[t] = h


def _written_through_a_view(found, kept):
    kept[2].mul_(3)
    return found


def _into_a_copy(net, h, x):
    found = x.clone()
    for t in range(TURNS):
        found[t] = (h := net.hidden(h).tanh())[:, :5]
    return found


def growing(end, read=lambda found: found[:, -1]):
    def code(net, h, x):
        found, each_time = h[:, None] * net.rates[0], []
        for each in x:
            each_time.append(found := torch.cat([found, net.step(read(found), each)[:, None]], 1))
        return end(each_time)

    return code


def _first_piece_gets_zeros(net, h, x):
    found = h[:, None] * net.rates[0]
    for each in x:
        found = torch.cat([found, net.step(h, each)[:, None]], 1)
        h = found[:, -1]
    return h * 2


def _reads_what_it_had_before(net, h, x):
    found = h[:, None]
    for each in x:
        found = torch.cat([(h := net.step(h, each))[:, None], found], 1)
        h = h + found[:, 1:].mean(1)
    return found


def _piece_is_written(net, h, x):
    found = state = h * 2
    for each in x:
        found = torch.cat([found, state], 1)
        state.add_(net.entry(each))
    return found


HISTORIES = {
    "a place that stays as it was": filling(_store, length=TURNS + 1),
    "places that are written twice": filling(lambda found, t, h: _store(found, t % 5, h), length=5),
    "a value that is broadcast": filling(lambda found, t, h: _store(found, t, h[0])),
    "a value in another dtype": filling(lambda found, t, h: _store(found, t, (4 * h).detach().round().long())),
    "a value that is changed afterwards": filling(_changed_afterwards, lambda found, kept: (found, kept[3])),
    "a view from before the write": filling(_viewed_before, lambda found, kept: found + kept[1]),
    "a view that is returned": filling(_viewed_after, lambda found, kept: (found, kept[1])),
    "a view that is written": filling(_viewed_after, _written_through_a_view),
    "a read ahead": filling(_read_ahead),
    "a read of all": filling(_read_whole),
    "a write without a gradient": filling(_without_a_gradient),
    "a write to the whole": filling(_store, lambda found, kept: found.mul_(2)),
    "a copy that gets zeros": _into_a_copy,
    "an earlier cat that is returned": growing(lambda cats: (cats[4], cats[-1])),
    "a part of an earlier cat": growing(lambda cats: (cats[4][:, -1], cats[-1])),
    "a read of an earlier piece": growing(lambda cats: cats[-1], lambda found: found[:, 0]),
    "a read of all pieces": growing(lambda cats: cats[-1], lambda found: found.mean(1)),
    "a first piece that gets zeros": _first_piece_gets_zeros,
    "a read of what it had before": _reads_what_it_had_before,
    "a piece that is written": _piece_is_written,
}


@variants(HISTORIES, runs(LINEAR), one_in=3)
def history(code):
    return looping(code)


@variants(HISTORIES, runs(LINEAR), one_in=6, grad=False)
def history_at_inference(code):
    return looping(code)
