"""Batch and group norms that get their statistics from the wide layer before them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, compiled, ops_run, report_on
from torch import nn

import fusion_backend
from fusion_backend.rows.regions import norms

NORMS = {
    "batch": lambda n: nn.BatchNorm1d(n, momentum=0.3),
    "batch, without tensors": lambda n: nn.BatchNorm1d(n, affine=False, track_running_stats=False),
    "groups": lambda n: nn.GroupNorm(4, n),
    "groups of 16": lambda n: nn.GroupNorm(n // 16, n, eps=0.1, affine=False),
    "one group": lambda n: nn.GroupNorm(1, n),
}


@pytest.fixture(autouse=True)
def small_layers_too(monkeypatch):
    monkeypatch.setattr(norms, "FEWEST_ELEMENTS", 1)


class Model(nn.Module):
    def __init__(self, norm, tail=None, inputs=24, width=320):
        super().__init__()
        self.layer, self.norm = nn.Linear(inputs, width), NORMS.get(norm, norm)(width)
        self.tail = tail or (lambda m, y: m.norm(F.silu(y)).relu())
        for each in self.norm.parameters():
            nn.init.normal_(each)
        self.to(DEVICE)

    def forward(self, x):
        return self.tail(self, self.layer(x))


def check(model, x, is_taken=True, run=None, limit=2e-5):
    twin, run = copy.deepcopy(model).double(), compiled(model) if run is None else run
    torch.testing.assert_close(run(x), twin(x.double()), atol=limit, rtol=limit, check_dtype=False, equal_nan=True)
    states = model.state_dict(), twin.state_dict()
    torch.testing.assert_close(*states, atol=limit, rtol=limit, check_dtype=False, equal_nan=True)
    names = ops_run(lambda: run(x))
    assert "fusion::linear_forward" in names
    assert not (is_taken and any("_norm" in name for name in names))
    assert (" norm" in report_on(model, [x]).matches[0].summary) == is_taken


def rows(count, width=24):
    return torch.randn(count, width, device=DEVICE)


@pytest.mark.parametrize("count", [16, 48, 1040])
@pytest.mark.parametrize("norm", NORMS)
@torch.no_grad()
def test_the_layer_gives_the_statistics(norm, count):
    check(Model(norm), rows(count))


@pytest.mark.parametrize(("norm", "count", "width"), [("batch", 32, 301), ("groups", 3, 320), ("groups", 1001, 4160)])
@torch.no_grad()
def test_the_other_side_may_have_any_length(norm, count, width):
    check(Model(norm, width=width), rows(count))


@pytest.mark.parametrize(
    "tail",
    [
        lambda m, y: m.norm(y) + y,
        lambda m, y: m.norm(y.relu_()).mul_(2),
        lambda m, y: m.norm(y) - m.norm(y),
        lambda m, y: (m.norm(y), F.group_norm(y, 2), y.sum(1)),
        lambda m, y: m.norm(y).view(-1),
        lambda m, y: m.norm.running_mean.clone() + m.norm(y) - m.norm.running_mean,
    ],
)
@torch.no_grad()
def test_code_around_the_norm(tail):
    check(Model("batch", tail), rows(32))


@pytest.mark.parametrize(
    ("norm", "tail", "count"),
    [
        ("batch", None, 24),
        (lambda n: nn.GroupNorm(8, n), None, 32),
        (lambda n: nn.BatchNorm1d(32), lambda m, y: m.norm(y.T), 32),
        ("batch", lambda m, y: m.norm(y[:, None].squeeze(1).index_fill_(0, torch.arange(3, device=y.device), 1)), 32),
        ("batch", lambda m, y: (y[:3].zero_(), m.norm(y)), 32),
        ("batch", lambda m, y: F.batch_norm(y, None, None, m.norm.weight, m.norm.weight, training=True), 32),
    ],
)
@torch.no_grad()
def test_other_norms_are_left_to_inductor(norm, tail, count):
    check(Model(norm, tail), rows(count), is_taken=False)


def test_a_teacher_may_share_the_norm_of_a_student():
    def loss(model, x):
        student = model(x)
        with torch.no_grad():
            teacher = model(x.flip(1))
        return (student * teacher).mean()

    model, x, run = Model("batch"), rows(32), compiled(loss)
    twin = copy.deepcopy(model)
    run(model, x).backward(), loss(twin, x).backward()
    torch.testing.assert_close(*((m.state_dict(), m.layer.weight.grad) for m in (model, twin)), atol=2e-5, rtol=2e-5)
    assert "1 layer and 1 norm" in str(fusion_backend.explain(loss, model, x, fusion_options=ALWAYS))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_norm_with_a_gradient_is_left_to_inductor(frozen):
    model = Model("groups")
    model.layer.requires_grad_(not frozen)
    check(model, rows(32), is_taken=False)


@pytest.mark.parametrize("norm", ["batch", "groups"])
@torch.no_grad()
def test_the_variance_survives_a_large_mean(norm):
    model = Model(norm)
    model.layer.bias.add_(1000)
    check(model, rows(64), limit=2e-3)


@pytest.mark.parametrize("norm", ["batch, without tensors", "groups"])
@torch.no_grad()
def test_a_nan_spoils_only_its_own_statistics(norm):
    model = Model(norm)
    model.layer.bias[83] = torch.nan
    check(model, rows(32))


@torch.no_grad()
def test_a_group_norm_s_batch_may_change():
    model, x = Model("groups"), rows(40)
    run = compiled(model)
    torch._dynamo.mark_dynamic(x, 0)
    for samples in (x, rows(3), rows(5000), rows(0)):
        torch.testing.assert_close(run(samples), model(samples), atol=2e-5, rtol=2e-5)
    assert not any("_norm" in name for name in ops_run(lambda: run(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("norm", ["batch", "groups"])
@torch.no_grad()
def test_default_options_take_a_large_one(norm, monkeypatch):
    monkeypatch.undo()
    model = Model(norm, inputs=1024, width=2048)
    check(model, rows(4096, 1024), run=compiled(model, None))


@pytest.mark.gpu
@torch.no_grad()
def test_a_norm_on_another_device_is_left_to_inductor():
    check(Model("groups", lambda m, y: F.group_norm(y.cpu(), 4)), rows(32), is_taken=False)


@pytest.mark.parametrize("remainder", ["eager", "inductor"])
def test_the_update_does_not_reach_a_backward_pass_that_repeats_its_layers(remainder):
    def loss(model, x):
        hidden = F.linear(x, model.first, model.norm.running_var[:8]).tanh()
        with torch.no_grad():
            teacher = model(x)
        return F.linear(hidden, model.second).sin().sum() + teacher.mean()

    model, x, run = Model("batch"), rows(32), compiled(loss, ALWAYS | {"remainder": remainder})
    model.first, model.second = nn.Parameter(rows(8) / 5), nn.Parameter(rows(8, 8))
    twin = copy.deepcopy(model)
    run(model, x).backward(), loss(twin, x).backward()
    torch.testing.assert_close(*((m.state_dict(), m.first.grad) for m in (model, twin)), atol=1e-4, rtol=1e-4)
    assert "1 layer and 1 norm" in str(fusion_backend.explain(loss, model, x, fusion_options=ALWAYS))
