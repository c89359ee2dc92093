"""Derivatives inside a model that a plain trace would get wrong. They must keep their meaning."""

import math

import torch
import torch.nn.functional as F
from casebook import entry, variant, variants
from derivative_models import ROWS, Around, gradient, points, scalar
from expectations import never, runs
from support import DEVICE, compiled
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint

FORWARD = "fusion::linear_forward"


def skips(reason):
    def expect(outcome):
        assert any(reason in sentence for sentence in outcome.report.skipped), outcome.report

    return expect


def of(function):
    """The gradient of a function of the network and its input."""
    return lambda net, x: grad(lambda x: function(net, x).sum())(x)


def without_grad(net, x):
    with torch.no_grad():
        scale = net(x.cos())
    return net(x) * scale


def all_without_grad(net, x):
    with torch.no_grad():
        slope = gradient(net, x)
    return net(x) * slope


def written_afterwards(net, x):
    slope = gradient(net, x)
    slope[:, 0] *= 2
    return slope.mul_(x)


def equal_results(net, x):
    first, second = vmap(lambda row: (net(row), net(row)))(x)
    return first.add_(1), second


def pulled_twice(net, x):
    y, pull = vjp(net, x)
    return pull(y)[0] + pull(pull(y.sin())[0][:, :1])[0]


def filled_rows(net, x):
    def row_of(row):
        out = row.new_zeros(2, 2)
        out.diagonal(0).fill_(1)
        out[0, 1] = net(row)[0]
        return out.view(4)

    return vmap(row_of)(x)


STOPS = {
    "a detached factor": of(lambda net, x: net(x) * net(x.sin()).detach()),
    "a detached layer": of(lambda net, x: net[2:](net[:2](x).detach() * x[:, :1])),
    "a factor's data": of(lambda net, x: net(x) * net(x.sin()).data),
    "no_grad inside": of(without_grad),
    "no_grad outside": all_without_grad,
    "a detached tangent": lambda net, x: jvp(lambda x: net(x) * net(x).detach(), (x,), (x.cos(),)),
    "a write afterwards": written_afterwards,
    "equal results": equal_results,
    "pulled twice": pulled_twice,
    "zeros that are filled": filled_rows,
    "a checkpoint around it": lambda net, x: checkpoint(lambda x: vmap(net)(x), x, use_reentrant=False),
}


@variants(STOPS, runs(FORWARD), one_in=2)
def gradients_flow_as_in_eager(function):
    return Around(function), points()


def by_parameters(net, x):
    return vmap(grad(lambda p, row: functional_call(net, p, (row,)).sum()), (None, 0))(dict(net.named_parameters()), x)


ACROSS = {
    "a mean over the rows": of(lambda net, x: net(x - x.mean(0)).square()),
    "a softmax over the rows": of(lambda net, x: net(x).softmax(0) * x),
    "the whole batch's Jacobian": lambda net, x: jacrev(net)(x[:4]),
    "the same in forward mode": lambda net, x: jacfwd(net)(x[:2]),
    "one sample": lambda net, x: hessian(scalar(net))(x[0]),
    "each sample's gradients": by_parameters,
    "a vmap in a vmap": lambda net, x: vmap(vmap(lambda a, b: net(a * b), (0, None)), (None, 0))(x, x[:4]),
    "an input that is a weight": lambda net, x: gradient(net, x) + (x @ torch.ones(3, 3, device=x.device).to(x.dtype)),
    "chunks of a Jacobian": lambda net, x: vmap(jacrev(lambda row: net(row) * row, chunk_size=2))(x),
}


@variants(ACROSS)
def rows_that_meet(function):
    return Around(function), points()


@variant()
def a_jacobian_by_two_arguments():
    return Around(lambda net, x, t: vmap(jacfwd(lambda x, t: net(torch.cat([x, t])), (0, 1)))(x, t), 4), points(2, 2)


@variant(runs(FORWARD))
def more_tangents_than_are_unrolled():
    return Around(lambda net, x: vmap(jacfwd(net))(x), 9), points(width=9)


def with_special_values():
    (x,) = points()
    x[1, 0], x[2, 1], x[3] = math.nan, math.inf, 0
    return (x,)


DERIVATIVES = {
    "grad": gradient,
    "jvp": lambda net, x: jvp(net, (x,), (torch.ones_like(x),)),
    "jacfwd": lambda net, x: vmap(jacfwd(net))(x),
}
SPECIAL = {f"{name} through {x.__name__}": entry(f, x) for name, f in DERIVATIVES.items() for x in (nn.ReLU, nn.Tanh)}


@variants(SPECIAL, runs(FORWARD), grad=False)
def nan_and_infinity(function, activation):
    return Around(function, activation=activation), with_special_values()


@variants(DERIVATIVES)
def no_rows(function):
    return Around(function), (torch.randn(0, 3),)


@variants(DERIVATIVES, runs(FORWARD))
def as_many_rows_as_columns(function):
    return Around(function), (torch.randn(12, 3),)


@variant(runs(FORWARD))
def a_strided_input():
    return Around(gradient), (torch.randn(ROWS, 6)[:, ::2],)


@variant(runs(FORWARD))
def a_norm_of_zero():
    model = Around(lambda net, x: gradient(net, x).norm(dim=1), activation=nn.ReLU)
    nn.init.constant_(model.net[0].bias, -1.5)
    return model, points()


@variant(runs(FORWARD), exact=True)
def dropout_has_one_mask_for_value_and_derivative():
    return Around(of(lambda net, x: net[2:](F.dropout(net[:2](x), 0.4)))), points()


@variant(exact=True)
def one_dropout_for_all_tangents():
    return Around(
        lambda net, x: jacfwd(lambda row: net[2:](F.dropout(net[:2](row), 0.4)), randomness="same")(x[0])
    ), points()


def viewed_in_eagers_order(net, x):
    jacobian = vmap(lambda e: jvp(net, (x,), (e.expand_as(x),))[1], 0, 1)(torch.eye(3).to(x))
    return jacobian.transpose(0, 1).view(-1).sin()


@variant(runs(FORWARD))
def a_view_that_needs_the_layout_of_vmap():
    return Around(viewed_in_eagers_order, outputs=2), points()


def _by_state_and_action(net, x):
    return vmap(jacrev(lambda state, action: net(torch.cat([state, action])), (0, 1)))(x[:, :2], x[:, 2:])


def _copied_and_changed(net, x):
    jacobian = _by_state_and_action(net, x)[0]
    return jacobian.contiguous().mul_(2) + jacobian


def _has_eagers_strides(outcome):
    model, x = outcome.model.to(DEVICE), outcome.inputs[0].to(DEVICE)
    assert [y.stride() for y in compiled(model)(x)] == [y.stride() for y in model(x)]


GAPS = {
    "a slice": entry(lambda net, x: (vmap(jacfwd(lambda row: net(row)[:2]))(x),), expects=_has_eagers_strides),
    "two arguments": entry(_by_state_and_action, expects=_has_eagers_strides),
    "a contiguous copy": _copied_and_changed,
}


@variants(GAPS, runs(FORWARD, 1), one_in=1)
def a_jacobian_with_gaps_in_its_memory(function):
    return Around(function, outputs=4), points()


def under_autocast(net, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return gradient(net, x)


@variant(runs(FORWARD), precision=torch.bfloat16)
def autocast_around_it():
    return Around(under_autocast), points()


class Steeper(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def in_float32(net, x):
    with torch.autocast(x.device.type, enabled=False):
        return net(x)


@variant(never(FORWARD), skips("switches autocast"))
def autocast_inside():
    return Around(of(in_float32)), points()


@variant(runs(FORWARD, 1), skips("switches autocast"))
def layers_beside_a_span_that_stays():
    return Around(lambda net, x: net(of(in_float32)(net, x))), points()


@variant()
def a_function_with_its_own_derivative():
    return Around(lambda net, x: Steeper.apply(gradient(net, Steeper.apply(x)))), (torch.randn(ROWS, 3),)


INSIDE = {
    "grad": of(lambda net, x: net(Steeper.apply(x))),
    "grad of a layer": of(lambda net, x: Steeper.apply(net(x))),
    "vmap": lambda net, x: vmap(lambda row: net(Steeper.apply(row)))(x),
}


@variants(INSIDE, one_in=1)
def a_function_under_a_transform(function):
    return Around(function), points()


def hooked(x):
    (y := 2 * x).register_hook(lambda grad: -grad)
    return y


@variant()
def a_hook_under_a_transform():
    return Around(of(lambda net, x: net(hooked(x)))), points()
