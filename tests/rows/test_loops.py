"""What the cases in spellings/loops.py and hazards/loops.py cannot say."""

import pytest
import torch
import torch.nn.functional as F
from expectations import check, runs, says, summaries
from loops import ROWS, SCAN, WIDTH, Looping, last, looping, states
from support import DEVICE, compiled, forward_ops
from torch import nn

from fusion_backend.rows.regions import finder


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
