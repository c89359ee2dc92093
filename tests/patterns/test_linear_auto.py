"""What `fuse="auto"` does with linear layers. The verdict needs no GPU."""

from itertools import pairwise

import pytest
import torch
from support import DEVICE, forward_ops, report_on
from torch import nn

import fusion_backend


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("fusion_backend.pipeline.why_no_kernels", lambda device, build: "")


def mlp(*widths):
    return nn.Sequential(*(x for sizes in pairwise(widths) for x in (nn.Linear(*sizes), nn.ReLU())))


@pytest.mark.parametrize(
    ("widths", "rows", "dtype", "reason"),
    [
        ((1024, 1024), 32, torch.float32, ""),
        ((1024, 1024), 1, torch.float32, "fewer than 8 rows"),
        ((1024, 1024), 32, torch.bfloat16, "at this size and precision"),
        ((64, 1024), 256, torch.float32, ""),
        ((64, 1024), 2048, torch.float32, "at this size and precision"),
        ((4096, 10), 32, torch.float32, "sums of 4096 terms"),
        ((32, 64, 64, 16), 1, torch.float32, ""),
        ((32, 64, 64, 16), 20_000, torch.bfloat16, ""),
        ((256, 256, 256), 512, torch.float32, ""),
        ((512, 256, 128, 1), 8, torch.float32, "at this size and precision"),
        ((63, 256, 256, 256, 4), 32, torch.bfloat16, "at this size and precision"),
        ((256, 256, 256), 512, torch.bfloat16, "at this size and precision"),
    ],
    ids=str,
)
def test_what_cublas_runs_as_fast_is_left_with_a_reason(widths, rows, dtype, reason):
    model, inputs = mlp(*widths).to(dtype), (torch.randn(rows, widths[0], dtype=dtype),)
    (match,) = report_on(model, inputs, None).matches
    assert match.applied == (not reason) and reason in match.reason
    ran = forward_ops(model, inputs, {"remainder": "eager"})
    assert any(name.startswith("fusion::linear") for name in ran) == (match.applied and DEVICE == "cuda")


@pytest.mark.parametrize(
    ("activation", "width", "rows", "training", "fused"),
    [
        (torch.sin, 128, 1 << 18, True, False),
        (torch.sin, 128, 1 << 18, False, True),
        (torch.sin, 128, 2048, True, True),
        (torch.sin, 64, 1 << 18, True, True),
        (nn.functional.softplus, 128, 1 << 18, False, False),
        (nn.functional.softplus, 128, 2048, True, True),
        (torch.relu, 128, 1 << 18, True, True),
    ],
)
def test_activations_with_branches_lose_on_many_wide_rows(activation, width, rows, training, fused):
    with torch.device("meta"), torch.set_grad_enabled(training):
        layers = [nn.Linear(*sizes) for sizes in pairwise((3, width, width, width, 3))]

        def model(x):
            for layer in layers[:-1]:
                x = activation(layer(x))
            return layers[-1](x)

        matches = fusion_backend.explain(model, torch.empty(rows, 3)).matches
    assert [x.applied for x in matches] == [True] if fused else "Inductor is faster at" in matches[0].reason


def test_autocast_wins_where_it_spares_casting_the_weights():
    model, x = mlp(1024, 1024), torch.randn(32, 1024)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert report_on(model, (x,), None).matches[0].applied
        assert not report_on(model.bfloat16(), (x,), None).matches[0].applied


@pytest.mark.parametrize("training", [False, True])
def test_a_chain_whose_gradients_leave_the_chip_wins_only_in_inference(training):
    model, x = mlp(16, 128, 128, 128, 4).bfloat16(), torch.randn(4096, 16).bfloat16()
    with torch.set_grad_enabled(training):
        (match,) = report_on(model, (x,), None).matches
    assert match.applied != training


@pytest.mark.parametrize(("widths", "applied"), [((64, 1024), False), ((1024, 1024), True), ((32, 64, 16), True)])
def test_with_dynamic_rows_it_must_win_at_any_number(widths, applied):
    x = torch.randn(32, widths[0], device=DEVICE)
    torch._dynamo.mark_dynamic(x, 0)
    (match,) = fusion_backend.explain(mlp(*widths).to(DEVICE), x).matches
    assert match.applied == applied and ("rows may change" in match.reason) != applied
