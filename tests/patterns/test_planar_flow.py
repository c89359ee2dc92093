"""Long planar flows, and what the report and the caller see of the inner z that a flow keeps."""

import dataclasses

import pytest
import torch
from expectations import check, flows
from fusion_patterns.planar_flow.pattern import PATTERN
from models import planar
from scaffolds import feeds_a_later_direction, path
from support import DEVICE, compiled, report_on


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "calls"), [(256, 1), (258, 2)])
def test_long_flows(steps, calls):
    def step(z, w, u, b):
        h = torch.tanh(z @ w)
        return z + h[:, None] * u, h * h

    model, inputs = planar(step, steps=steps, dim=2)
    for each in model.steps:
        each.u.data /= steps
    with torch.no_grad():
        check(model, inputs, flows(calls), grad=False, agrees=False)
        torch.testing.assert_close(*(run(inputs[0].to(model.steps[0].w)) for run in (compiled(model), model)))


def test_the_report_says_what_is_kept_and_what_cuts_a_chain(monkeypatch):
    _, second = report_on(*planar(run=feeds_a_later_direction, steps=4)).matches
    assert "which the chain reads" in second.summary
    patterns = [dataclasses.replace(PATTERN, keep=1)]
    monkeypatch.setattr("fusion_backend.registry.patterns", lambda: patterns)
    _, second = report_on(*planar(run=path)).matches
    assert "1 inner z kept" in second.summary and "keeps at most 1 such" in second.summary


@pytest.mark.slow
def test_the_caller_may_write_to_an_inner_z_without_changing_the_gradients():
    model, (z,) = planar(run=path)
    model, z = model.to(DEVICE), z.to(DEVICE)
    zs, _ = compiled(model)(z)
    zs[0].mul_(2)
    expected, _ = model(z)
    wanted = list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(x[2].sum(), wanted) for x in (zs, expected)), rtol=1e-4, atol=1e-4)


def by_an_inner_z(z, steps):
    zs, _ = path(z, steps)
    return torch.autograd.grad(zs[2].square().sum() + zs[0].sum(), zs[0])[0]


def by_an_activation(z, steps):
    h = torch.tanh(z @ steps[0].w)
    return torch.autograd.grad((z + h[:, None] * steps[0].u).square().sum() + h.sum(), h)[0]


@torch._dynamo.config.patch(trace_autograd_ops=True)
@pytest.mark.parametrize("run", [by_an_inner_z, by_an_activation])
def test_a_derivative_inside_the_graph_passes_through_what_follows(run):
    model, (z,) = planar(run=run)
    model, z = model.to(DEVICE), z.to(DEVICE)
    torch.testing.assert_close(compiled(model)(z), model(z), rtol=1e-4, atol=1e-4)
