"""Under saved-tensor hooks that may round, a graph is left to Inductor."""

import contextlib

import pytest
import torch
from support import DEVICE, ops_run
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import fusion_backend


def in_float16():
    return saved_tensors_hooks(
        lambda x: (x.half() if x.is_floating_point() else x, x.dtype), lambda packed: packed[0].to(packed[1])
    )


@pytest.fixture
def model():
    blocks = [nn.Sequential(nn.Conv2d(n, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)) for n in (3, 64)]
    return nn.Sequential(*blocks).to(DEVICE)


@pytest.fixture
def x():
    return torch.randn(128, 3, 34, 34, device=DEVICE)


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, save_on_cpu, in_float16])
@pytest.mark.parametrize("grad", [False, True])
def test_the_report_names_the_hooks(model, x, hooks, grad):
    with hooks(), torch.set_grad_enabled(grad):
        report = fusion_backend.explain(model, x)
    is_left = grad and hooks is in_float16
    assert bool(report.matches) != is_left and any("saved-tensor hooks" in x for x in report.skipped) == is_left


@pytest.mark.gpu
def test_a_fused_graph_is_compiled_again_for_them(model, x):
    def step(function, hooks=contextlib.nullcontext):
        model.zero_grad()
        with hooks():
            y = function(x)
        y.square().mean().backward()
        return [model[i][0].weight.grad for i in range(2)]

    def is_fused(*arguments):
        step(*arguments)
        return any(name.startswith("fusion::conv_norm") for name in ops_run(lambda: step(*arguments)))

    run = torch.compile(model, backend="fusion")
    assert is_fused(run) and not is_fused(run, in_float16) and is_fused(run) and is_fused(run, save_on_cpu)
    assert is_fused(lambda x: checkpoint(run, x, use_reentrant=False), in_float16)
    for found, expected in zip(step(run, in_float16), step(torch.compile(model), in_float16)):
        torch.testing.assert_close(found, expected)
