"""Chains over many rows, whose warpgroups multiply together on Hopper, and the grouped GEMM beside them."""

import pytest
import torch
from networks import (
    BIAS,
    DROPPED,
    GATED,
    MANY,
    MULTIPROCESSORS,
    RELU,
    SETTINGS,
    TOLERANCE,
    Net,
    check,
    make,
    planned_launches,
)
from support import DEVICE, check_agrees, forward_ops, needs_cuda_build
from test_build import check_compiles
from torch import nn

from fusion_backend.pattern import ROWS, Gpu

H100 = Gpu(90, 132, 227 << 10)
SINE = "(y, b) t0 = add(y, b); t1 = sin(t0); return t1"


def waiting(net):
    """Each of its last layers reads one of the first."""
    values = [net.input(ROWS, 5)]
    for _ in range(3):
        values.append(net.layer(values[-1:], 120))
    x = values[-1]
    for early in values[:0:-1]:
        x = net.layer([x], 120, GATED, [net.input(120), early])
    return net


# With the rows for each multiprocessor, and what the first chain's code has in float32.
NETWORKS = {
    "sines": (lambda net: net.mlp(2, 128, 128, 128, 128, 3, text=SINE), 300, ["Split<float>", "outlined(", "Ring<"]),
    "resident": (lambda net: net.edges(64, 64), 380, [", 12, 1, ", "publish_to_products"]),
    "odd terms": (lambda net: net.mlp(300, 100, 112, 70, text=DROPPED), 300, [", 8, 1, ", "Ring<"]),
    "waiting values": (waiting, 300, ["parked("]),
    "one tile each": (lambda net: net.mlp(200, 100, 100, 9), 60, [", 4, 2, "]),
    "wide norms": (lambda net: net.normed(20, 256, 200, 8), 200, [", 4, 2, ", "Ring<"]),
    "a skip": (Net.nerf, 130, [", 4, 2, "]),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", NETWORKS)
def test_both_passes(name, setting):
    build, rows, _ = NETWORKS[name]
    check(build(make(rows * MULTIPROCESSORS + 5, setting)), recompute=False)


@pytest.mark.parametrize("name", NETWORKS)
def test_each_network_has_its_layout(name):
    build, rows, marks = NETWORKS[name]
    with torch.no_grad():
        launches = planned_launches(H100, build(Net(rows * H100.multiprocessors, device="meta")), False)
    config = next(x.kernel.config for x in launches if x.kernel.name == "linear_chain")
    assert [x for x in ["multiply_add_together", *marks] if x not in config] == []


@needs_cuda_build
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", NETWORKS)
def test_the_kernels_compile_and_fit(name):
    build, rows, _ = NETWORKS[name]
    for launch in planned_launches(H100, build(Net(rows * H100.multiprocessors, device="meta")), False):
        check_compiles(H100, launch)


@pytest.mark.parametrize("setting", ["float32", "autocast"])
def test_nan_and_infinity_stay_in_their_rows(setting):
    net = make(MANY, setting)
    x = net.input(ROWS, 100)
    with torch.no_grad():
        net.tensors[x][[1, 70, -1], [3, 0, 99]] = net.tensors[x].new_tensor([torch.nan, torch.inf, -torch.inf])
        net.layer([net.layer([x], 100, RELU)], 100, BIAS)
        tolerance = 4 * TOLERANCE[net.precision]
        actual, expected = net.fused()[0].double(), net.exact()[0]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def test_sines_are_as_exact_as_eagers():
    net = make(MANY)
    x = net.input(ROWS, 128)
    for _ in range(2):
        x = net.layer([x], 128, "(y) t0 = mul(y, 30.0); t1 = sin(t0); return t1", [])
    x, first, second = net.tensors.values()
    with torch.no_grad():
        (true,), eager = net.exact(), (30 * ((30 * (x @ first.T)).sin() @ second.T)).sin()
        assert (net.fused()[0] - true).norm() <= 2 * (eager - true).norm()


@pytest.mark.gpu
def test_gradients_repeat_every_bit():
    net = waiting(make(MANY))
    grad, leaves = torch.randn(MANY, 120, device=DEVICE), list(net.tensors.values())
    first, *others = (torch.autograd.grad(net.fused(False), leaves, grad) for _ in range(5))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(2, 128, width) / 11 for width in (128, 128, 3))

    def forward(self, x):
        x = x.expand(2, -1, -1)
        for weight in self.weights:
            x = torch.bmm(x, weight).tanh()
        return x


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 20))

    def forward(self, x):
        return nn.functional.cross_entropy(self.layers(x), (x[:, 0] > 0).long())


@pytest.mark.parametrize("model", [Critics, Classifier])
def test_an_ensemble_and_work_along_the_rows(model):
    inputs = (torch.randn(MANY, 128),)
    check_agrees(model(), inputs)
    assert forward_ops(model(), inputs).count("fusion::linear_forward") == 1


def test_equal_problems_share_their_code_and_bring_their_biases_along():
    *_, products, sums = planned_launches(H100, Net(4000, device="meta").mlp(*[128] * 7), False)
    assert products.kernel.config.count("store_left_sums") == 1 and "sum_rows" not in products.kernel.config
    assert sums.kernel.config.count("sum_rows") == 2
