"""Batch sizes that change between calls."""

import pytest
import torch
from mutations import traced
from reference_models import FAMILIES, ran_fused, tiny
from support import ALWAYS, DEVICE, check_agrees, forward_ops, ops_run
from torch import nn


def compilations(name, **keywords):
    """How often Dynamo compiles for twenty batch sizes, and the ops of one more call."""
    torch.compiler.reset()
    model, inputs = tiny(name, rows=64)
    run, frames = torch.compile(model.to(DEVICE), **keywords), torch._dynamo.utils.counters["frames"]
    frames.clear()

    def call(rows):
        return run(*(x[:rows].to(DEVICE, copy=True) for x in inputs))

    for rows in range(5, 65, 3):
        call(rows)
    return frames["total"], ops_run(lambda: call(33))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_twenty_batch_sizes_compile_no_more_often_than_under_inductor(name, dynamic):
    ours, names = compilations(name, backend="fusion", options={"fuse": "always"}, dynamic=dynamic)
    assert ran_fused(names, name)
    assert 0 < ours <= compilations(name, dynamic=dynamic)[0]


def test_rows_whose_size_is_a_quotient():
    model = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0)
    inputs = [torch.randn(2, 2, 32)]  # equal sizes get one symbol
    check_agrees(model, inputs, dynamic=True)
    assert "fusion::linear_forward" in forward_ops(model, inputs, ALWAYS, dynamic=True)


@pytest.mark.parametrize("shape", [(3, 3, 2, 6), (3, 4, 5, 2, 6)], ids=["square", "three_symbols"])
def test_rows_whose_size_is_a_product(shape):
    model = nn.Sequential(nn.Flatten(0, -3), nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 7))
    check_agrees(model, [torch.randn(shape)], dynamic=True)
    assert "fusion::linear_forward" in forward_ops(model, [torch.randn(shape)], dynamic=True)


class Hooked(nn.Sequential):
    def forward(self, x):
        hidden = self[0](x).relu()
        hidden.register_hook(lambda gradient: 3 * gradient)
        return self[1](hidden)


def test_a_size_that_dynamo_declares_after_the_match():
    model, inputs = Hooked(nn.Linear(6, 8), nn.Linear(8, 3)), [torch.randn(9, 6)]
    check_agrees(model, inputs, dynamic=True)
    assert "fusion::linear_forward" in forward_ops(model, inputs, dynamic=True)


class OverPixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(32, 4), nn.LayerNorm(32)

    def forward(self, x):
        tokens = x.flatten(2).permute(2, 0, 1)
        return self.norm(tokens + self.attention(tokens, tokens, tokens)[0]).permute(1, 2, 0).reshape(x.shape)


def test_a_size_that_a_guard_fixes_and_that_still_reads_as_a_square():
    inputs = [torch.randn(3, 32, 2, 2)]
    model = traced(OverPixels(), inputs)  # which writes the sizes into the views
    check_agrees(model, inputs, dynamic=True)
    assert ran_fused(forward_ops(model, inputs, dynamic=True), "cvit")
