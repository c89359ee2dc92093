"""Python floats that Dynamo makes symbolic."""

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, check_agrees, compiled, forward_ops, ops_run
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusion_backend

SLOPE = 0.3


class Layer(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation, self.scale, self.settings = nn.Linear(6, 8), activation, 0.25, {"slope": 0.2}

    def forward(self, x, *numbers):
        return self.activation(self, self.linear(x), *numbers)


class Checkpointed(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def scaled(model, y):
    return torch.tanh(y / model.scale)


ACTIVATIONS = {
    "attribute": scaled,
    "arithmetic": lambda model, y: torch.sin(y * (1 + model.scale) ** -0.5),
    "entry": lambda model, y: F.leaky_relu(y, model.settings["slope"]),
    "global": lambda model, y: F.leaky_relu(y, SLOPE),
    "branch": lambda model, y: y.tanh() * model.scale if model.scale > 0 else y,
}


def is_fused_whole(names):
    left = {"aten::tanh", "aten::sin", "aten::leaky_relu", "aten::mul", "aten::div"}
    return "fusion::linear_forward" in names and left.isdisjoint(names)


def counting_compilations(model, options=ALWAYS):
    """A compiled model, and a function that says how often Dynamo has compiled it."""
    run, frames = compiled(model.to(DEVICE), options, dynamic=True), torch._dynamo.utils.counters["frames"]
    frames.clear()
    return run, lambda: frames["total"]


@pytest.mark.parametrize(("kind", "name"), [*((Layer, name) for name in ACTIVATIONS), (Checkpointed, "attribute")])
def test_settings_are_constants_under_dynamic_shapes(kind, name):
    model, inputs = kind(ACTIVATIONS[name]), [torch.randn(9, 6)]
    check_agrees(model, inputs, dynamic=True, batches=(9, 5))
    assert is_fused_whole(forward_ops(model, inputs, dynamic=True))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", [Layer, Checkpointed])
def test_a_setting_that_changes_costs_one_compilation(kind, grad):
    model, x = kind(scaled), torch.randn(9, 6, device=DEVICE)
    run, compilations = counting_compilations(model)
    with torch.set_grad_enabled(grad):
        for model.scale in (0.25, 0.5, 0.7, 1.5, 0.25):
            torch.testing.assert_close(run(x), model(x))
    assert compilations() == 2


def test_a_change_is_seen_where_no_size_is_symbolic():
    model, x = Layer(scaled), torch.randn(9, 6, device=DEVICE)
    torch._dynamo.mark_static(x)
    run, _ = counting_compilations(model, {"fuse": "always"})
    with torch.no_grad():
        run(x)
        assert is_fused_whole(ops_run(lambda: run(x)))
        model.scale = 2.0
        torch.testing.assert_close(run(x), model(x))


def test_an_argument_stays_symbolic():
    model, x = Layer(lambda model, y, weight: scaled(model, y) * weight), torch.randn(9, 6, device=DEVICE)
    run, compilations = counting_compilations(model)
    for weight in (0.1, 0.2, 0.3):
        torch.testing.assert_close(run(x, weight), model(x, weight))
    assert compilations() == 1
    assert "aten::tanh" not in ops_run(lambda: run(x, 0.4))


def test_nothing_is_held_in_a_graph_where_nothing_fuses():
    model, x = Layer(scaled), torch.randn(9, 6, device=DEVICE)
    run, compilations = counting_compilations(model, ALWAYS | {"skip": ["linear"]})
    for model.scale in (0.25, 0.5):
        torch.testing.assert_close(run(x), model(x))
    assert compilations() == 1


def test_explain_holds_settings_as_the_backend_does():
    model = torch.compile(Layer(scaled).to(DEVICE), backend="fusion", dynamic=True)
    report = fusion_backend.explain(model, torch.randn(9, 6, device=DEVICE), fusion_options=ALWAYS)
    assert [match.applied for match in report.matches] == [True] and not report.coverage.left
