"""Planar flows whose inner z are also needed elsewhere. Each agrees with eager, in as few ops as can be."""

import dataclasses

import pytest
import torch
from fusion_patterns.planar_flow.pattern import PATTERN
from models import cases, chain, plain_step, planar
from support import DEVICE, check_agrees, compiled, forward_ops, fused_calls, report_on


def path(z, steps):
    zs, terms = [], []
    for step in steps:
        z, term = step(z)
        zs.append(z)
        terms.append(term)
    return zs, terms


def keeps_all_and_each_term(z, steps):
    return path(z, steps)


def keeps_a_stack(z, steps):
    zs, terms = path(z, steps)
    return torch.stack([z, *zs]), sum(terms)


def keeps_one_for_a_penalty(z, steps):
    zs, terms = path(z, steps)
    return zs[-1], sum(terms) + zs[1].square().sum(1)


def keeps_views(z, steps):
    zs, _ = path(z.T.contiguous().T, steps)
    return zs[0].T.view(-1), zs[1][::2, 1], zs[2]


def keeps_detached_ones(z, steps):
    zs, terms = path(z, steps)
    return [x.detach() for x in zs], sum(terms)


def detaches_the_later_steps(z, steps):
    zs, terms = path(z, steps)
    return zs[1], zs[2].detach(), sum(terms).detach()


def keeps_one_that_is_written_afterwards(z, steps):
    with torch.no_grad():
        zs, terms = path(z, steps)
        row, before = zs[0][0], zs[0].sum(0)
        zs[0].mul_(2)
    return row * z, before, zs, sum(terms)


def keeps_one_for_an_addend_of_the_total(z, steps):
    total = 0
    for step in steps:
        z, term = step(z)
        total = total + term - z.abs().sum(1)
    return total


def keeps_the_steps_of_parameters_for_each_sample(z, steps):
    zs, scale = [z], 1 + z.sin() / 4
    for step in steps:
        h = torch.tanh((zs[-1] * (step.w * scale)).sum(1, keepdim=True) + step.b)
        zs.append(zs[-1] + h * (step.u * scale))
    return zs[1:]


def check(model, inputs, calls):
    check_agrees(model, inputs)
    assert fused_calls(forward_ops(model, inputs)) == calls


@pytest.mark.sampled(4)
@pytest.mark.parametrize("run", cases(globals(), "keeps_"))
def test_one_op_writes_them(run):
    check(*planar(run=run), calls=1)


def test_later_steps_that_get_no_gradient_are_an_op_of_their_own():
    check(*planar(run=detaches_the_later_steps), calls=2)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("rows", "dim"), [((0,), 6), ((7,), 1), ((), 6), ((2, 1, 5), 3)], ids=str)
def test_any_shape(rows, dim):
    def step(z, w, u, b):
        h = torch.tanh((z * w).sum(-1, keepdim=True) + b)
        return z + h * u, torch.log1p((1 - h * h) * (w * u).sum())

    check(*planar(step, path, dim, rows=rows), calls=1)


def feeds_the_next_bias(z, steps):
    z, _ = chain(z, steps[:2])
    z, _ = plain_step(z, steps[2].w, steps[2].u, z.std()[None])
    return steps[3](z)[0]


def feeds_a_later_direction(z, steps):
    zs, _ = path(z, steps[:3])
    return plain_step(zs[2], steps[3].w, zs[1].mean(0), steps[3].b)[0]


def feeds_two_chains(z, steps):
    z, _ = chain(z, steps[:2])
    return steps[2](z)[0], steps[3](z)[0]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("run", cases(globals(), "feeds_"))
def test_what_one_op_cannot_compute_takes_two(run):
    check(*planar(run=run, steps=4), calls=2)


@pytest.mark.slow
def test_a_write_before_the_next_step_parts_the_chain():
    @torch.no_grad()
    def run(z, steps):
        z, _ = steps[0](z)
        z[0] = 1
        return z, path(z, steps[1:])

    check(*planar(run=run), calls=2)


def test_the_report_says_what_is_kept_and_what_cuts_a_chain(monkeypatch):
    _, second = report_on(*planar(run=feeds_a_later_direction, steps=4)).matches
    assert "which the chain reads" in second.summary
    patterns = [dataclasses.replace(PATTERN, keep=1)]
    monkeypatch.setattr("fusion_backend.registry.patterns", lambda: patterns)
    _, second = report_on(*planar(run=path)).matches
    assert "1 inner z kept" in second.summary and "keeps at most 1 such" in second.summary


@pytest.mark.slow
@pytest.mark.parametrize("run", [keeps_all_and_each_term, detaches_the_later_steps])
def test_with_inductor_and_any_batch(run):
    check_agrees(*planar(run=run), options={"fuse": "always"}, dynamic=True, batches=(10, 7))


@pytest.mark.slow
def test_the_caller_may_write_to_one_without_changing_the_gradients():
    model, (z,) = planar(run=path)
    model, z = model.to(DEVICE), z.to(DEVICE)
    zs, _ = compiled(model)(z)
    zs[0].mul_(2)
    expected, _ = model(z)
    wanted = list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(x[2].sum(), wanted) for x in (zs, expected)), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_later_hook_sees_the_whole_gradient():
    def run(z, steps):
        zs, _ = path(z, steps)
        zs[0].register_hook(lambda grad: 3 * grad)
        return zs

    check(*planar(run=run), calls=2)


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
    assert "the gradient of an inner value" in report_on(model, (z,)).skipped[0]
