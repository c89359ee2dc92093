"""Derivatives that a model takes of its own layers, and layers under `vmap`. Each is one fused op."""

import numpy as np
import torch
import torch.nn.functional as F
from casebook import entry, variant, variants
from derivative_models import ROWS, WIDTH, Around, gradient, points, scalar
from expectations import never, only_views, runs
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap

FORWARD = "fusion::linear_forward"
WHOLE = [runs(FORWARD, 1), only_views("eye", "zeros", "fill_", "zero_", "resize_", "split_with_sizes")]


def eikonal(g):
    return (g.norm(dim=-1) - 1).square().mean()


def pulled_back(net, x, v):
    y, pull = vjp(net, x)
    return y, *pull(v)


def with_duals(net, x, v):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(net(forward_ad.make_dual(x, v))))


def along_axes(net, x):
    return sum(jvp(net, (x,), (e.expand_as(x),))[1][:, i] for i, e in enumerate(torch.eye(3, device=x.device)))


def laplacian_by_grad(net, x):
    return sum(grad(lambda x, i=i: gradient(net, x)[:, i].sum())(x)[:, i] for i in range(3))


def second_along(net, x):
    def slope(x):
        return jvp(net, (x,), (torch.ones_like(x),))[1]

    return jvp(slope, (x,), (torch.ones_like(x),))


def hamiltonian(net, q, p):
    dq, dp = grad(lambda q, p: net(torch.cat([q, p], 1)).sum(), (0, 1))(q, p)
    return F.mse_loss(torch.cat([dp, -dq], 1), torch.cat([p, -q], 1))


def penalty(net, real, fake):
    return eikonal(gradient(net, torch.lerp(real, fake, 0.3)))


def by_parameters(net, x):
    def of(parameters, row):
        return functional_call(net, parameters, (row,)).sum()

    return vmap(grad(of, 1), (None, 0))(dict(net.named_parameters()), x)


OF_A_SCALAR = {
    "vmap": lambda net, x: vmap(net)(x),
    "numbers under vmap": lambda net, x: vmap(lambda row: 6 * (u := net(row)[0]) + (u + 1) / 2.5 - 0.5)(x),
    "the gradient of a squared error": lambda net, x: grad(lambda y: F.mse_loss(net(y), x[:, :1].detach()))(x),
    "vmap along columns": lambda net, x: vmap(net, 1, 1)(x.t()),
    "grad": gradient,
    "an eikonal loss": lambda net, x: eikonal(gradient(net, x)),
    "vmap of grad": lambda net, x: vmap(grad_and_value(lambda row: net(row)[0]))(x),
    "functional_call": by_parameters,
    "a Laplacian by hessian": lambda net, x: vmap(hessian(scalar(net)))(x).diagonal(dim1=1, dim2=2).sum(1),
    "a Laplacian by jacrev": lambda net, x: vmap(jacrev(grad(scalar(net))))(x).diagonal(dim1=1, dim2=2).sum(1),
    "a Laplacian by grad": laplacian_by_grad,
    "jvp of jvp": second_along,
    "a Hessian's product": lambda net, x: jvp(lambda x: gradient(net, x), (x,), (x.cos(),)),
}


@variants(OF_A_SCALAR, WHOLE)
def of_a_scalar(function):
    return Around(function), points()


OF_A_FIELD = {
    "vjp": pulled_back,
    "jvp": lambda net, x, v: jvp(net, (x,), (v,)),
    "dual tensors": with_duals,
    "jacfwd": lambda net, x, v: vmap(jacfwd(net))(x),
    "jacrev": lambda net, x, v: vmap(jacrev(net))(x),
    "a divergence by trace": lambda net, x, v: vmap(lambda row: jacrev(net)(row).trace())(x),
    "a divergence by einsum": lambda net, x, v: torch.einsum("bii->b", vmap(jacfwd(net))(x)),
    "a divergence along the axes": lambda net, x, v: along_axes(net, x),
    "Hutchinson's estimate": lambda net, x, v: (pulled_back(net, x, v)[1] * v).sum(1),
    "rows of an eye": lambda net, x, v: vmap(lambda e: jvp(net, (x,), (e.expand_as(x),))[1], 0, 1)(torch.eye(3).to(x)),
}


@variants(OF_A_FIELD, WHOLE)
def of_a_field(function):
    return Around(function, outputs=3), points(2)


@variants({"a Hamiltonian": entry(hamiltonian, 6), "a penalty": entry(penalty, 3)}, WHOLE)
def of_two_inputs(function, width):
    return Around(function, width), points(2)


ENCODINGS = {
    "cat": lambda x: torch.cat([x, x.sin(), (x / np.sqrt(2)).cos()], 1),
    "broadcast": lambda x: (
        (x[..., None] * torch.tensor([1.0, 2.0, 4.0], device=x.device, dtype=x.dtype)).flatten(1).sin()
    ),
}


@variants(ENCODINGS, runs(FORWARD, 1), never("aten::(mm|sum|sin|cos|mean)"))
def an_eikonal_loss_through(encoding):
    return Around(lambda net, x: eikonal(gradient(lambda x: net(encoding(x)), x)), 9), points()


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(3 * x)


ACTIVATIONS = {
    **{
        x.__name__: x for x in (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid, nn.Softplus, Sine)
    },
    "PReLU": nn.PReLU,
    "LogSigmoid": nn.LogSigmoid,
    "GLU": lambda: nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GLU()),
    "a steep softplus": lambda: nn.Softplus(100),
    "a softplus of 20": lambda: nn.Softplus(20),
    "GELU with tanh": lambda: nn.GELU("tanh"),
    "ReLU in place": lambda: nn.ReLU(inplace=True),
    "Softmax": lambda: nn.Softmax(-1),
    "LayerNorm": lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Tanh()),
}


@variants(ACTIVATIONS, WHOLE)
def a_gradient_through(activation):
    return Around(gradient, activation=activation), points()


@variants(ACTIVATIONS, WHOLE, grad=False, one_in=8)
def a_gradient_in_inference_through(activation):
    return Around(gradient, activation=activation), points()


@variants(["ReLU", "GELU", "GELU with tanh", "Sigmoid", "a steep softplus"], WHOLE, one_in=8)
def a_hessian_through(name):
    return Around(lambda net, x: vmap(hessian(scalar(net)))(x), 2, activation=ACTIVATIONS[name]), points(width=2)


@variants(
    ["ELU", "GELU", "SiLU", "Mish", "Sine", "a steep softplus", "a softplus of 20", "LogSigmoid", "GLU"],
    WHOLE,
    one_in=8,
)
def a_second_gradient_through(name):
    return Around(
        lambda net, x: grad(lambda x: gradient(net, x)[:, 0].sum())(x), activation=ACTIVATIONS[name]
    ), points()


@variants(["a Laplacian by jacrev", "an eikonal loss", "jvp of jvp"], WHOLE, dynamic=True, batches=(ROWS, 7), one_in=8)
def with_dynamic_rows(name):
    return Around(OF_A_SCALAR[name], activation=ACTIVATIONS["a steep softplus"]), points()


class Ensemble(nn.Module):
    def __init__(self, in_dim):
        super().__init__()
        members = [Around(None).net for _ in range(4)]
        self.in_dim, self.base = in_dim, [members[0]]
        self.names, stacks = zip(*torch.func.stack_module_state(members)[0].items())
        self.stacks = nn.ParameterList(stacks)

    def forward(self, x):
        def member(parameters, x):
            return functional_call(self.base[0], parameters, (x,))

        return vmap(member, (0, self.in_dim))(dict(zip(self.names, self.stacks)), x)


@variants({"on one input": entry(None, (ROWS, 3)), "each on its own": entry(0, (4, ROWS, 3))}, WHOLE)
def an_ensemble(in_dim, shape):
    return Ensemble(in_dim), (torch.randn(shape),)


class StackedAnew(nn.ModuleList):
    def forward(self, x):
        stacks = {
            name: torch.stack([each.get_parameter(name) for each in self]) for name, _ in self[0].named_parameters()
        }
        return vmap(lambda parameters: functional_call(self[0], parameters, (x,)))(stacks)


@variant(runs(FORWARD, 1), only_views("stack", "cat", "narrow"), slow=True)
def an_ensemble_that_is_stacked_in_each_call():
    return StackedAnew(Around(None).net for _ in range(4)), points()


@variant(WHOLE)
def an_ensemble_of_arguments():
    def members(net, x, *stacks):
        return vmap(lambda a, b, c: F.linear(F.linear(x, a, b).relu(), c))(*stacks)

    return Around(members), (*points(), torch.randn(4, WIDTH, 3), torch.randn(4, WIDTH), torch.randn(4, 2, WIDTH))
