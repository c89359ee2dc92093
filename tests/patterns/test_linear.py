"""What the linear family refuses, and the precision, strides and sizes of what it fuses."""

import pytest
import torch
from expectations import LINEAR, check, runs
from scaffolds import Net
from support import DEVICE, compiled, ops_run, report_on
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.sampled(4)


def test_a_wide_value_inside_a_layer_keeps_its_bits_for_the_backward_pass():
    def body(net, x, phase):
        with torch.autocast(DEVICE, torch.bfloat16):
            return (net.first(x) + phase).sin().bfloat16()

    model = Net(body).to(DEVICE)
    inputs = torch.randn(7, 6, device=DEVICE), 500 * torch.randn(7, 10, device=DEVICE)
    got, expected = (torch.autograd.grad(f(*inputs).sum(), model.first.bias) for f in (compiled(model), model))
    torch.testing.assert_close(got, expected, atol=0.05, rtol=0.02)
    check(model, inputs, runs(LINEAR, 1), agrees=False)


def test_a_size_that_varies_is_not_taken_for_a_width():
    model = Net(lambda net, links, x: net.first(links @ x).relu()).to(DEVICE)
    fast = compiled(model, fullgraph=True)
    for nodes in range(10, 20):
        inputs = torch.rand(nodes, nodes, device=DEVICE), torch.randn(nodes, 6, device=DEVICE)
        with torch.compiler.set_stance("fail_on_recompile" if nodes > 11 else "default"):
            torch.testing.assert_close(fast(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


def test_a_checkpoint_around_the_compiled_model():
    model, x = Net(lambda net, x: net.second(net.first(x).tanh())).to(DEVICE), torch.randn(7, 6, device=DEVICE)
    outputs = checkpoint(compiled(model), x, use_reentrant=False), model(x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), list(model.parameters())) for y in outputs))


@pytest.mark.parametrize(("rows", "outputs"), [(7, 4), (1, 4), (7, 1)])
def test_a_plain_network_runs_nothing_but_its_op(rows, outputs):
    model = nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, outputs)).to(DEVICE)
    fast, x = compiled(model, {"fuse": "always"}), torch.randn(rows, 6, device=DEVICE)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
        names = [name for name in ops_run(lambda: fast(x)) if "::" in name]
    assert len(names) == 1 and names[0].startswith("fusion::linear")


def test_outputs_keep_their_strides():
    model = Net(lambda net, x: (net.first.weight @ x.T + net.first.bias[:, None]).relu()).to(DEVICE)
    x = torch.randn(7, 6, device=DEVICE)
    assert compiled(model)(x).stride() == model(x).stride()


def test_float64_is_a_miss():
    report = report_on(nn.Linear(6, 4).double(), (torch.randn(7, 6, dtype=torch.float64),))
    assert not report.matches and "float64" in report.misses[0].reason


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(1, 4, 5, 6), (1, 4, 1, 6), (3, 4, 5, 1)])
def test_dims_of_length_1_keep_the_strides_that_choose_a_later_layout(shape, layout):
    model = nn.Sequential(nn.Conv2d(4, 16, 1), nn.ReLU(), nn.Conv2d(16, 8, 1), nn.AdaptiveMaxPool2d(2)).to(DEVICE)
    x = torch.empty(shape, device=DEVICE, memory_format=layout).normal_()
    fast = compiled(model)
    assert fast(x).stride() == model(x).stride() and "fusion::linear_forward" in ops_run(lambda: fast(x))
