"""What a graph may do around a pattern. The result is eager's, and each test says whether it fuses."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from models import cases, chain, corrected, plain_step, planar
from support import DEVICE, check_agrees, compiled, forward_ops, fused_calls, report_on


def around_a_result_computed_twice_and_then_changed(z, steps):
    first, second = steps[0](z), steps[0](z)
    view = first[0][:2]
    first[0].mul_(2)
    return view, first, second


def around_an_input_changed_afterwards(z, steps):
    z = z * 1
    view = z[:2]
    with torch.no_grad():
        result = chain(z, steps)
    z.zero_()
    return view, result


def around_a_result_viewed_flat(z, steps):
    return chain(z.T.contiguous().T, steps)[0].T.view(-1)


def around_a_detached_z(z, steps):
    z, total = chain(z, steps)
    return z.detach() * 2, total


def around_an_addend_that_is_broadcast_first(z, steps):
    prior = z[:, 0]
    wide = prior[:, None].expand(-1, 2).exp()[:, 0]
    z, total = chain(z, steps)
    return z, total + wide, prior.exp()


def around_an_in_place_power(z, steps):
    return chain(z, steps), (z.detach() + 0).pow_(2)


def around_vmap(z, steps):
    return chain(torch.vmap(lambda row: row * row.sum().cos())(z), steps)


def around_func_grad(z, steps):
    return chain(z, steps), torch.func.grad(lambda x: x.sin().sum())(z.detach())


def around_literals_that_are_no_mere_factors(z, steps):
    z, total = chain(z, steps)
    one = torch.tensor(1)
    return z[one], z.tensor_split(one + 1), torch.add(z, z, alpha=torch.tensor(2.0)), total.minimum(torch.tensor(1e40))


def around_a_literal_that_is_written_to(z, steps):
    scale = z.new_tensor(2.0)
    z, total = chain(z + scale, steps)
    scale += 1
    return z.detach() * scale, total


def around_random_draws(z, steps):
    z, total = chain(z + torch.randn_like(z), steps)
    return z * torch.rand_like(z), total


@pytest.mark.parametrize("run", cases(globals(), "around_"))
def test_it_fuses_and_keeps_the_meaning(run):
    check_agrees(*planar(run=run))
    assert fused_calls(forward_ops(*planar(run=run))) == 1


def corrects_one_u_again_and_again(z, steps):
    u, total = steps[0].u, 0
    for step in steps:
        u = corrected(step.w, u)
        h = torch.tanh(z @ step.w)
        z, total = z + h[:, None] * u, total + torch.log1p((1 - h * h) * (step.w @ u))
    return z, total


def derives_a_scalar_from_u(z, steps):
    v, h = F.softplus(steps[0].u) * steps[0].w, torch.tanh(z @ steps[0].w)
    return z + 0.5 * v * h[:, None], torch.log1p(0.5 * (1 - h * h) * (steps[0].w @ v))


def reads_a_product_that_stands_elsewhere(z, steps):
    w, u, other = steps[0].w, steps[0].u, steps[1].u
    h = torch.tanh(z @ w)[:, None]
    return z + h * u, ((1 - h * h) * w * other).sum(1).exp(), (w * other).sum()


def takes_only_indices_from_z(z, steps):
    height = z @ steps[0].w
    return (z + torch.tanh(height)[:, None] * steps[0].u).argmax(1), (height > 0) * steps[0].b


@pytest.mark.parametrize(
    ("run", "dim"),
    [
        (corrects_one_u_again_and_again, 6),
        (derives_a_scalar_from_u, 1),
        (reads_a_product_that_stands_elsewhere, 6),
        (takes_only_indices_from_z, 6),
    ],
)
def test_gradients_reach_the_tensors_that_they_reach_in_eager(run, dim):
    model, inputs = planar(run=run, dim=dim)
    check_agrees(model, inputs)
    assert fused_calls(forward_ops(model, inputs)) == 1


def test_a_detached_log_determinant_sends_no_nan_back():
    def step(z, w, u, b):
        h = torch.tanh(z @ w)
        return z + h[:, None] * u, torch.sqrt(h * h * b.abs())

    def run(z, steps):
        z, total = chain(z, steps)
        return z, total.detach()

    model, (z,) = planar(step, run)
    z[0] = 0  # where the term's derivative is infinite
    check_agrees(model, (z,))
    assert fused_calls(forward_ops(model, (z,))) == 1


def test_half_tensors_that_are_cast_up_give_float_results():
    def step(*tensors):
        return plain_step(*(x.float() for x in tensors))

    model, (z,) = planar(step)
    model, z = model.to(DEVICE, torch.bfloat16), z.to(DEVICE, torch.bfloat16)
    torch.testing.assert_close(compiled(model)(z), model(z), rtol=1e-5, atol=1e-5)
    assert fused_calls(forward_ops(model, (z,))) == 1


def test_a_hook_between_steps_parts_the_chain():
    def run(z, steps):
        z, first = steps[0](z)
        z.register_hook(lambda grad: 3 * grad)
        z, rest = chain(z, steps[1:])
        return z, first + rest

    model, inputs = planar(run=run)
    check_agrees(model, inputs)
    assert fused_calls(forward_ops(model, inputs)) == 2


def test_a_switch_of_grad_mode_between_steps_is_named():
    def step(z, w, u, b):
        with torch.no_grad():
            first = z[0]
        u = u * first.detach()
        return z + torch.tanh(z @ w + b)[:, None] * u, b

    model, inputs = planar(step, steps=2)
    check_agrees(model, inputs)
    first, second = report_on(model, inputs).matches
    assert "parts it from the step before it" in second.summary and "parts" not in first.summary


def test_a_graph_under_forward_mode_differentiation_is_left_alone():
    model, inputs = planar()
    with forward_ad.dual_level():
        assert "forward-mode" in report_on(model, inputs).skipped[0]


def test_a_tangent_inside_the_graph_reaches_no_fused_op():
    def run(z, steps):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(chain(forward_ad.make_dual(z, torch.ones_like(z)), steps)[0]).tangent

    check_agrees(*planar(run=run), grad=False)


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_a_second_derivative_inside_the_graph_reaches_no_fused_op():
    def run(z, steps):
        z = z * steps[0].w
        return torch.autograd.grad(chain(z, steps)[1].sum(), z, create_graph=True)[0]

    check_agrees(*planar(run=run))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, w, u, b):
        return plain_step(z, w, u, b)[0]

    @staticmethod
    def backward(ctx, grad):
        return grad, None, None, None


def without_autocast(z, steps):
    with torch.autocast(z.device.type, enabled=False):
        return chain(z, steps)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda z, steps: StraightThrough.apply(z, *steps[0].parameters()), "is a graph of its own"),
        (lambda z, steps: torch.vmap(lambda rows: without_autocast(rows, steps))(z.view(2, 5, 6)), "switches autocast"),
    ],
    ids=["autograd.Function", "vmap"],
)
def test_code_that_is_not_searched_is_named(run, reason):
    model, inputs = planar(run=run)
    check_agrees(model, inputs)
    report = report_on(model, inputs)
    assert not report.matches
    assert reason in report.skipped[0] and "tests" in report.skipped[0]
