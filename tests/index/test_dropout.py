"""Active dropout in fused ops. `verify` gives the model's own code the same noise, and compares the two."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, check_agrees, compiled, forward_ops, ops_run, report_on
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusion_backend.expression.noise import philox
from fusion_backend.pattern import noise
from fusion_backend.testing import assert_fuses

LINEAR, CORE, ENCODER = (f"fusion::{x}_forward" for x in ("linear", "attention", "attention_encoder"))
UNFUSED = {"aten::dropout", "aten::native_dropout", "aten::bernoulli_", "aten::scaled_dot_product_attention"}
sdpa = F.scaled_dot_product_attention


class Model(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            self.add_module(name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(p=0.3, inplace=False):
    layers = nn.Linear(6, 20), nn.ReLU(), nn.Dropout(p, inplace), nn.Linear(20, 20), nn.Dropout(p), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(20, 3))


def layers(count=2, **options):
    return nn.Sequential(*(nn.TransformerEncoderLayer(32, 4, 48, 0.2, **options) for _ in range(count)))


def ensemble(self, x):
    h = F.dropout((x @ self.weights[0]).tanh(), 0.3)
    return F.dropout(h @ self.weights[1], 0.3)


def attending(function, *shapes):
    return Model(lambda _, *qkv: function(*qkv)), shapes or [(3, 2, 5, 8)] * 3, CORE


FORMS = {
    "mlp": (mlp(), [(4, 5, 6)], LINEAR),
    "in place": (nn.Sequential(nn.Linear(6, 9), nn.Dropout(0.3, True), nn.Linear(9, 2)), [(7, 6)], LINEAR),
    "transposed": (Model(lambda self, x: F.dropout(self.layer(x).mT), layer=nn.Linear(6, 9)), [(2, 7, 6)], LINEAR),
    "ensemble": (Model(ensemble, weights=nn.ParameterList([*torch.randn(2, 3, 6, 6)])), [(7, 6)], LINEAR),
    "sdpa": attending(lambda *qkv: sdpa(*qkv, dropout_p=0.4, is_causal=True)),
    "shared keys": attending(
        lambda *qkv: sdpa(*qkv, dropout_p=0.4, enable_gqa=True), (3, 4, 2, 8), (3, 2, 20, 8), (3, 2, 20, 8)
    ),
    "written out": attending(lambda q, k, v: ((p := F.dropout((q @ k.mT).softmax(-1), 0.4)) @ v, p)),
    "module": (Model(lambda self, x: self.a(x, x, x), a=nn.MultiheadAttention(16, 2, 0.3)), [(5, 3, 16)], CORE),
    "encoder": (layers(batch_first=True), [(9, 3, 32)], ENCODER),
    "tokens first": (layers(norm_first=True), [(19, 2, 32)], ENCODER),
    "one token read": (
        Model(lambda self, x: self.all(x)[:, 1] * 2, all=layers(batch_first=True)),
        [(9, 3, 32)],
        ENCODER,
    ),
}


def on_device(model, shapes):
    return model.to(DEVICE), [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("form", FORMS)
def test_one_op_draws_the_noise_and_agrees_with_the_model(form):
    model, shapes, op = FORMS[form]
    model, inputs = on_device(model, shapes)
    names = forward_ops(model, inputs)
    assert names.count(op) == 1 and not UNFUSED & {*names}
    assert_fuses("linear" if op == LINEAR else "attention", model, *inputs)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("form", ["mlp", "written out", "encoder"])
def test_fallback_random_keeps_eagers_numbers(form, eagers_noise_and_precision):
    model, shapes, _ = FORMS[form]
    inputs = [torch.randn(shape) for shape in shapes]
    check_agrees(model, inputs)
    assert any("eager's" in miss.reason for miss in report_on(model, inputs).misses)


def test_fallback_random_as_an_option():
    model, (x,) = on_device(mlp(), [(7, 6)])
    results = []
    for run in (model, compiled(model, {**ALWAYS, "fallback_random": True})):
        torch.manual_seed(1)
        results.append(run(x))
    torch.testing.assert_close(*results)


def masks(p=0.25):
    """A model that gives what two dropouts multiply with."""
    layer = nn.Linear(1, 64, device=DEVICE)
    nn.init.zeros_(layer.weight), nn.init.ones_(layer.bias)
    return Model(lambda self, x: torch.stack([F.dropout(y := self.layer(x), p), F.dropout(y, p)]), layer=layer)


@pytest.mark.parametrize(
    "options", [ALWAYS, pytest.param({"fuse": "always"}, marks=pytest.mark.slow)], ids=["eager", "inductor"]
)
def test_masks_are_independent_follow_the_seed_and_hold_in_the_backward_pass(options):
    model, x = masks(), torch.ones(2000, 1, device=DEVICE)
    run = compiled(model, options)
    torch.manual_seed(3)
    first, second = run(x), run(x)
    torch.manual_seed(3)
    assert torch.equal(run(x), first) and LINEAR in ops_run(lambda: run(x))
    torch.testing.assert_close(first.unique(), first.new_tensor([0, 1 / 0.75]))
    kept, spread = first != 0, 4 * math.sqrt(0.25 / first[0].numel())
    assert abs(kept.float().mean() - 0.75) < spread
    for other in (kept.flip(0), kept.roll(1, 1), kept.roll(1, 2), second != 0):
        assert abs((kept & other).float().mean() - 0.75**2) < spread
    torch.testing.assert_close(torch.autograd.grad(first.sum(), model.layer.bias)[0], first.sum((0, 1)))


def test_a_result_that_is_also_used_outside_has_one_mask():
    def twice(self, x):
        hidden = F.dropout(self.first(x))
        return self.second(hidden), hidden.cumsum(0)[0], (hidden > 0)[0]

    model, (x,) = on_device(Model(twice, first=nn.Linear(6, 40), second=nn.Linear(40, 3)), [(1, 6)])
    y, hidden, positive = compiled(model)(x)
    torch.testing.assert_close(y[0], model.second(hidden))
    assert torch.equal(positive, hidden > 0) and (hidden == 0).any()


def test_a_checkpoint_draws_the_same_noise_again():
    model = masks()
    y = compiled(lambda x: checkpoint(model, x, use_reentrant=False))(torch.ones(50, 1, device=DEVICE))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), model.layer.bias)[0], y.sum((0, 1)))


@pytest.mark.slow
def test_with_a_batch_size_that_changes():
    model, _ = on_device(layers(1, batch_first=True), [])
    run = compiled(model, {**ALWAYS, "verify": True})
    for batch in (5, 9, 4):
        assert ENCODER in ops_run(lambda batch=batch: run(torch.randn(batch, 3, 32, device=DEVICE)).sum().backward())


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew():
    run, x = torch.compile(masks(), backend="fusion", mode="reduce-overhead"), torch.ones(64, 1, device="cuda")
    with torch.no_grad():
        results = [run(x).clone() for _ in range(5)]
    assert len(torch.stack(results).unique(dim=0)) == 5


def test_the_generator_gives_the_known_answers_of_philox():
    def words(*values):
        return list(torch.tensor(values))

    counter, key = words(0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), words(0xA4093822, 0x299F31D0)
    assert philox(counter, key) == words(0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)
    assert noise(torch.tensor(0), 0, 1, 1) == (0x6627E8D5 >> 8) / 2**24
