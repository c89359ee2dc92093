"""What the cases in spellings/loops.py and hazards/loops.py cannot say."""

import pytest
import torch
import torch.nn.functional as F
from expectations import check, runs, says, summaries
from loops import ROWS, SCAN, WIDTH, Looping, last, looping, states
from support import DEVICE, compiled, forward_ops
from torch import nn

from fusion_backend.rows.loops import wavefront
from fusion_backend.rows.regions import finder
from fusion_backend.runtime.plan import Gpu


@pytest.fixture
def whole_rnns():
    """cuDNN's call counts as a random one, so the comparison would make it in float32 where it wants float64."""
    libraries = torch.backends
    with torch._dynamo.config.patch(allow_rnn=True), libraries.cudnn.flags(False), libraries.mkldnn.flags(False):
        yield


class Sequences(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x, *state):
        return self.rnn(x, (state if len(state) > 1 else state[0]) if state else None)


RNNS = {  # with the states that it is given, and its number of scans
    "lstm": (lambda: nn.LSTM(5, 24), [], 1),
    "lstm both ways": (lambda: nn.LSTM(5, 20, 2, bidirectional=True), [(4, 3, 20)] * 2, 4),
    "projected lstm": (lambda: nn.LSTM(5, 20, 2, proj_size=7), [(2, 3, 7), (2, 3, 20)], 2),
    "gru by rows": (lambda: nn.GRU(5, 70, 2, batch_first=True, bias=False), [], 2),
    "rnn": (lambda: nn.RNN(5, 9, bidirectional=True), [(2, 3, 9)], 2),
    "relu rnn with dropout off": (lambda: nn.RNN(5, 9, 2, "relu", dropout=0.5).eval(), [], 2),
}


@pytest.mark.usefixtures("whole_rnns")
@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("name", RNNS)
def test_a_built_in_rnn_is_a_scan_for_each_layer_and_direction(name):
    make, shapes, scans = RNNS[name]
    inputs = torch.randn(6, 3, 5), *map(torch.randn, shapes)
    check(Sequences(rnn := make()), inputs, runs(SCAN, scans), summaries(".* turns.*"), grad=rnn.training)


class Classifier(Sequences):
    def forward(self, x):
        _, (h, c) = super().forward(x)
        return torch.cat([h[-2], c[-1]], 1).softmax(1)


@pytest.mark.usefixtures("whole_rnns")
def test_code_on_an_lstms_final_states_sees_eagers_shapes():
    check(Classifier(nn.LSTM(5, 12, bidirectional=True)), (torch.randn(4, 3, 5),), runs(SCAN, 2))


class Rollout(Sequences):
    def forward(self, x, keep, *states):
        time, found = int(self.rnn.batch_first), []
        for each, kept in zip(x, keep):
            y, state = super().forward(each.unsqueeze(time), *(kept.view(1, -1, 1) * h for h in states))
            states = state if len(states) > 1 else (state,)
            found.append(y)
        return torch.cat(found, time), *states


ROLLOUTS = {
    "lstm": (lambda: nn.LSTM(5, 12), 2),
    "gru by rows": (lambda: nn.GRU(5, 12, batch_first=True, bias=False), 1),
    "rnn": (lambda: nn.RNN(5, 12), 1),
}


@pytest.mark.usefixtures("whole_rnns")
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ROLLOUTS)
def test_a_built_in_rnn_that_is_called_for_each_turn_is_one_loop(name):
    make, count = ROLLOUTS[name]
    inputs = torch.randn(9, 3, 5), torch.rand(9, 3).round(), *(torch.randn(1, 3, 12) for _ in range(count))
    check(Rollout(make()), inputs, runs(SCAN, 1), summaries("a loop of . turns.*"))


STACKS = {  # with the states that it is given, and the shape of its input
    "lstm": (lambda: nn.LSTM(5, 24, 4), [(4, 3, 24)] * 2, (12, 3, 5)),
    "turns beyond the last chunk": (lambda: nn.GRU(9, 9, 5, batch_first=True), [], (3, 29, 9)),
    "a wider input": (lambda: nn.LSTM(30, 20, 6, proj_size=7, bias=False), [(6, 2, 7), (6, 2, 20)], (8, 2, 30)),
}


@pytest.mark.usefixtures("whole_rnns")
@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", STACKS)
def test_the_layers_of_a_long_rnn_run_side_by_side_at_inference(name, monkeypatch):
    monkeypatch.setattr(wavefront, "_STAGE_MICROSECONDS", 1)  # Dynamo takes minutes for a sequence that is really long
    make, shapes, shape = STACKS[name]
    inputs = torch.randn(shape), *map(torch.randn, shapes)
    check(Sequences(make().requires_grad_(False)), inputs, summaries(".* side by side.*"), grad=False)


@pytest.mark.parametrize(
    ("layers", "turns", "rows", "pays"),
    [(6, 512, 10, True), (1, 512, 10, False), (6, 20, 10, False), (6, 512, 500, False)],
)
def test_a_wavefront_needs_many_turns_and_idle_multiprocessors(layers, turns, rows, pays):
    assert bool(wavefront.chunk_turns(Gpu(90, 132, 227 << 10), layers, turns, rows, 256)) == pays


@pytest.mark.usefixtures("whole_rnns")
def test_a_built_in_rnn_drops_between_its_layers():
    run, x = compiled(Sequences(nn.GRU(5, 9, 2, dropout=0.5)).to(DEVICE)), torch.randn(6, 3, 5, device=DEVICE)
    (first, first_states), (second, second_states) = run(x), run(x)
    assert torch.equal(first_states[0], second_states[0]) and not torch.equal(first, second) and first.all()


@pytest.mark.usefixtures("whole_rnns")
def test_a_wide_rnn_says_why_it_is_left():
    check(Sequences(nn.GRU(5, 300)), (torch.randn(4, 3, 5),), says("above the limit of 256"), agrees=False)


def _dropping(net, h, x):
    return torch.stack(states(net, h, x, lambda h, x: F.dropout(net.step(h, x), 0.5)))


def test_dropout_is_new_in_each_turn_and_the_same_in_both_passes():
    model, inputs = looping(_dropping, rows=200)
    assert sum("scan" in name for name in forward_ops(model, inputs)) == 1
    h, x = (y.to(DEVICE).requires_grad_() for y in inputs)
    found = compiled(model)(h, x)
    kept = found != 0
    assert 0.45 < kept.float().mean() < 0.55 and 0.45 < (kept[0] == kept[1]).float().mean() < 0.55
    masks = iter(kept)
    true = torch.stack(states(model, h, x, lambda h, x: 2 * next(masks) * model.step(h, x)))
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y.sum(), (h, x))) for y in (found, true)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("code", [_dropping, last(lambda net, h, x, t: net.step(h, x) / (t + 1))])
def test_verify_passes_a_loop(code):
    model, inputs = looping(code)
    run = compiled(model.to(DEVICE), {"fuse": "always", "remainder": "eager", "verify": True})
    assert run(*(x.to(DEVICE) for x in inputs)).isfinite().all()


def test_the_states_of_a_list_share_no_memory():
    model, inputs = looping(states)
    found = compiled(model.to(DEVICE), {"fuse": "always"})(*(x.to(DEVICE) for x in inputs))
    before = [x.clone() for x in found]
    found[3].zero_()
    assert all(torch.equal(x, y) == (i != 3) for i, (x, y) in enumerate(zip(found, before)))


def test_no_region_grows_through_the_turns_of_a_loop(monkeypatch):
    """Its time would grow with the square of the turns."""

    def code(net, h, x):
        return sum(net.head(h := net.step(h, each)).square().mean() for each in x)

    monkeypatch.setattr(finder, "RegionMatch", lambda *_: pytest.fail("a region was tried"))
    check(Looping(code), (torch.randn(ROWS, WIDTH), torch.randn(40, ROWS, 5)), runs(SCAN, 1), agrees=False)
