"""More ways to write a planar flow. Each agrees with eager and becomes one op."""

import pytest
import torch
import torch.nn.functional as F
from models import cases, chain, corrected, plain_step, planar
from support import check_agrees, compiled, forward_ops, fused_calls, report_on

pytestmark = pytest.mark.sampled(4)


def log_det(h, w, u):
    return (1 + (1 - h * h) * (w * u).sum()).abs().log()


def step_with_einsum(z, w, u, b):
    h = torch.tanh(torch.einsum("bd,d->b", z, w) + b)
    psi = torch.einsum("b,d->bd", 1 - h**2, w)
    return z + torch.einsum("d,b->bd", u, h), torch.einsum("bd,d", psi, u).add(1).abs().log()


def step_with_addcmul_and_addmv(z, w, u, b):
    h = torch.addmv(b, z, w).tanh()
    return torch.addcmul(z, h.unsqueeze(1), u), log_det(h, w, u)


def step_with_a_minus_sign(z, w, u, b):
    h = torch.tanh(z @ w + b)
    return z - u * h[:, None], log_det(h, w, -u)


def step_with_a_step_size(z, w, u, b):
    u, h = corrected(w, u), torch.tanh(z @ w + b)
    return z + u * h[:, None] / 3, torch.log1p((1 - h**2) * (w @ u) / 3)


def step_with_alpha(z, w, u, b):
    h = torch.tanh(z @ w + b)
    return torch.sub(z, 2 * torch.outer(h, u), alpha=0.25), torch.log(1 - 0.5 * (1 - h**2) * (w @ u))


def step_with_a_step_size_and_psi(z, w, u, b):
    u, h = corrected(w, u), torch.tanh(z @ w + b)[:, None]
    return z - 0.1 * u * h, torch.log(torch.abs(1 - 0.1 * ((1 - h**2) * w) @ u))


def step_with_a_subtracted_mask(z, w, u, b):
    height = z @ w + b
    return z - (height > 0)[:, None] * u, torch.log1p(height**2)


def step_with_a_correction_that_looks_like_a_step(z, w, u, b):
    overlap = w @ u
    u = u + (F.softplus(overlap) - 1 - overlap) * (w / w.pow(2).sum())
    h = torch.tanh(z @ w + b)
    return z + h[:, None] * u, log_det(h, w, u)


def step_with_new_tensor_and_a_tensor_bound(z, w, u, b):
    h = torch.tanh(z @ w + b)
    return z + h[:, None] * u, (z.new_tensor(1.0) + (1 - h**2) * (w @ u)).clamp(min=z.new_tensor(0.9)).log()


def step_with_rarer_activations(z, w, u, b):
    height = z @ w + b
    return z + (F.selu(height) + F.celu(height, 0.5))[:, None] * u, torch.log1p(F.relu6(9 * height).arcsinh())


def step_in_place(z, w, u, b):
    h = (z @ w).add_(b).tanh_()
    slope = h.clone()
    slope **= 2
    return z.clone().addr_(h, u), slope.neg().add_(1).mul(w @ u).add_(1).abs().log()


def step_with_literal_tensors(z, w, u, b):
    one, whole = torch.tensor([1.0], device=z.device), torch.tensor(1)
    h = torch.tanh(z @ w + b)
    return z + h[:, None] * u, torch.log(torch.abs(one + (whole - h**2) * (w @ u)))


def step_with_a_norm_taken_from_data(z, w, u, b):
    overlap = w @ u
    u = u + (F.softplus(overlap) - 1 - overlap) * w / (w @ w).data
    h = torch.tanh(z @ w + b)
    return z + h[:, None] * u, log_det(h, w, u)


def step_with_a_conditional_correction(z, w, u, b):
    overlap = w @ u
    unsafe = (overlap < -0.1) + (overlap > 0.1)
    u = torch.where(unsafe, u + (F.elu(overlap) - overlap) * w / w.norm() ** 2, u)
    h = torch.tanh(z @ w + b)
    return z + h[:, None] * u, log_det(h, w, u)


def step_with_no_bias(z, w, u, b):
    h = torch.tanh(F.linear(z, w[None]))
    return z + h * u, log_det(h[:, 0], w, u)


def step_with_a_detached_slope(z, w, u, b):
    h = torch.tanh(z @ w + b)
    return z + h[:, None] * u, log_det(h.detach(), w, u)


def step_by_columns(z, w, u, b):
    h = torch.tanh(w[None] @ z.T + b)
    return (z.T + u[:, None] @ h).T, log_det(h[0], w, u)


def run_with_the_terms_kept(z, steps):
    terms = []
    for step in steps:
        z, term = step(z)
        terms.append(term)
    return z, terms


def run_without_the_terms(z, steps):
    return chain(z, steps)[0]


def run_for_the_terms_alone(z, steps):
    return chain(z, steps)[1]


def run_into_a_density_of_the_result(z, steps):
    z, terms = run_with_the_terms_kept(z, steps)
    density = -z.square().sum(1)
    for term in terms:
        density = density - term
    return density


def run_with_one_step_three_times(z, steps):
    return chain(z, [steps[0]] * 3)


def run_on_a_strided_view(z, steps):
    return chain(z[::2].flip(1), steps)


def check_fuses_whole(model, inputs):
    check_agrees(model, inputs)
    names = forward_ops(model, inputs)
    assert fused_calls(names) == len(report_on(model, inputs).matches) == 1
    assert not {"aten::tanh", "aten::log", "aten::log1p"} & set(names)


@pytest.mark.parametrize("step", cases(globals(), "step_"))
def test_other_steps(step):
    check_fuses_whole(*planar(step))


@pytest.mark.parametrize("run", cases(globals(), "run_"))
def test_other_loops(run):
    check_fuses_whole(*planar(run=run))


@pytest.mark.parametrize(("rows", "dim"), [(1, 6), (6, 6), (0, 6), (7, 1), (1, 1), (3, 1024)])
def test_sizes_that_hide_an_axis(rows, dim):
    model, inputs = planar(dim=dim, rows=(rows,))
    for parameter in model.parameters():
        parameter.data /= dim**0.5
    check_fuses_whole(model, inputs)


@pytest.mark.parametrize("rows", [(), (4, 5), (2, 1, 6)], ids=str)
def test_any_number_of_leading_axes(rows):
    def step(z, w, u, b):
        h = torch.tanh((z * w).sum(-1, keepdim=True) + b)
        return z + h * u, log_det(h, w, u)

    check_fuses_whole(*planar(step, rows=rows))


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
        assert fused_calls(forward_ops(model, inputs)) == calls
        torch.testing.assert_close(*(run(inputs[0].to(model.steps[0].w)) for run in (compiled(model), model)))


def test_a_batch_of_any_size_needs_one_graph():
    model, inputs = planar(plain_step)
    check_agrees(model, inputs, dynamic=True, batches=(10, 7, 3))
    assert fused_calls(forward_ops(model, inputs, dynamic=True)) == 1
