"""`torch.autograd.grad` inside the compiled function, and what becomes of a span that cannot be traced."""

import fields
import pytest
import torch
import torch.nn.functional as F
from derivative_models import Around, by_autograd, gradient, points
from expectations import check, finds, runs
from support import DEVICE, compiled, report_on
from torch import nn
from torch.func import jacfwd, vmap

from fusion_backend.cost.cards import CARDS
from fusion_backend.graph import flatten

FORWARD = "fusion::linear_forward"


@pytest.fixture
def tracing_autograd():
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        yield


def tracked(count=1, width=3):
    return tuple(x.to(DEVICE).requires_grad_() for x in points(count, width))


def burgers(net, x, t):
    u = net(torch.cat([x[:, :2], t[:, :1]], 1))
    u_x, u_t = by_autograd(u, x)[:, :1], by_autograd(u, t)[:, :1]
    return (u_t + u * u_x - 0.01 * by_autograd(u_x, x)[:, :1]).square().mean()


def penalty(net, real, fake):
    mixed = 0.3 * real + 0.7 * fake
    return (by_autograd(net(mixed), mixed).norm(dim=1) - 1).square().mean()


def by_a_hidden_layer(net, x, v):
    hidden = net[:2](x)
    return by_autograd(net[2:](hidden), hidden)


def to_the_third_order(net, x, v):
    return by_autograd(by_autograd(by_autograd(net(x), x)[:, 0], x)[:, 1], x)


def with_stops(net, x, v):
    with torch.no_grad():
        scale = net(x + v)
    y = net(x)
    return by_autograd(y * y.detach() * scale + y.sin().data * y, x)


def without_a_graph(net, x, v):
    mixed = x * v
    return torch.autograd.grad(net(mixed).sum(), mixed)[0] * x


def between_the_calls_of_another(net, x, v):
    earlier = x.sin()
    y = net(earlier * v + x)
    (first,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    return first * by_autograd(y, v)


@pytest.mark.sampled(2)
@pytest.mark.usefixtures("tracing_autograd")
@pytest.mark.parametrize("function", [burgers, penalty, by_a_hidden_layer, to_the_third_order])
def test_a_derivative_by_autograd_is_one_op(function):
    check(model := Around(function), inputs := tracked(2))
    report = report_on(model, inputs)
    assert [match.applied for match in report.matches] == [True] and not report.coverage.left, report


@pytest.mark.usefixtures("tracing_autograd")
@pytest.mark.parametrize("function", [with_stops, without_a_graph, between_the_calls_of_another])
def test_gradients_stop_where_they_do_in_eager(function):
    check(Around(function), tracked(2), finds("linear"))


@pytest.mark.usefixtures("tracing_autograd")
def test_a_norm_updates_its_statistics_once():
    model = Around(penalty, activation=lambda: nn.Sequential(nn.BatchNorm1d(12), nn.Tanh()))
    check(model, tracked(2), runs(FORWARD))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return -grad


def through_a_function(net, x):
    return net[2:](Reversed.apply(net[:2](x)))


@pytest.mark.usefixtures("tracing_autograd")
def test_a_function_s_second_derivative_is_not_dropped_in_silence():
    """Dynamo's graph lacks it. The parts that are compiled in its place have only a first derivative."""
    model = Around(lambda net, x: by_autograd(through_a_function(net, x), x) * net(x)).to(DEVICE)
    with pytest.raises(RuntimeError, match="no second"):
        compiled(model)(*tracked()).sum().backward()


@pytest.mark.usefixtures("tracing_autograd")
def test_a_derivative_that_cannot_be_traced_keeps_the_graph_from_being_searched():
    def slope(net, x):
        hidden = net[:2](x)
        with torch.autocast(x.device.type, enabled=False):
            y = net[2:](hidden)
        return by_autograd(y, x)

    report = report_on(Around(lambda net, x: slope(net, x) + net(x.cos())), tracked())
    assert not report.matches and "switches autocast" in report.skipped[0], report


def test_the_cure_for_the_graph_break_names_the_switch():
    (found,) = report_on(Around(penalty), tracked(2)).graph_breaks
    assert "trace_autograd_ops = True" in found.cure


def test_a_trace_that_fails_halfway_leaves_no_transform_behind(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("halfway")

    run_node = flatten._Runner._run_node
    monkeypatch.setattr(flatten._Runner, "_run_node", lambda *x: (fail if x[1].target is F.linear else run_node)(*x))
    for function in (gradient, lambda net, x: vmap(jacfwd(net))(x)):
        model, (x,) = Around(function).to(DEVICE), points()
        assert "halfway" in report_on(model, (x,)).skipped[0]
        torch.testing.assert_close(compiled(model)(x.to(DEVICE)), model(x.to(DEVICE)))


def test_tangents_that_no_region_takes_keep_their_one_product():
    layers = nn.Linear(3, 8), nn.Linear(8, 2).double()

    class Model(nn.ModuleList):
        def forward(self, x):
            return vmap(jacfwd(lambda row: self[1](row.tanh()).tanh()))(self[0](x).relu().double())

    def products(outcome):
        assert outcome.ops.count("aten::mm") <= 3, outcome.ops

    check(Model(layers), points(), runs(FORWARD), products, agrees=False)


@pytest.mark.slow
@pytest.mark.parametrize("grad", [False, True], ids=["infer", "train"])
@pytest.mark.parametrize("name", ["sdf_eikonal", "pinn_burgers"])
def test_a_field_model_is_fused_at_its_full_size(name, grad):
    with CARDS["h100"].gpu.assumed(), torch.set_grad_enabled(grad):
        report = report_on(*fields.WORKLOADS[name](), options={})
    assert 1 <= sum(match.applied for match in report.matches) <= 3, report
    assert report.coverage.fused_traffic > 0.95 * report.coverage.traffic, report
