"""What `fuse="auto"` leaves to Inductor, on tensors without memory."""

import pytest
import torch
from torch import nn

import fusion_backend

LAYERS = {
    "bn": lambda: nn.BatchNorm2d(64),
    "gn": lambda: nn.GroupNorm(8, 64),
    "relu": nn.ReLU,
    "pool": lambda: nn.MaxPool2d(2),
    "prelu": nn.PReLU,
    "slide": lambda: nn.MaxPool2d(3, 2, 1),
    "up": lambda: nn.Upsample(scale_factor=2),
    "conv": lambda: nn.Conv2d(64, 8, 1),
}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("fusion_backend.pipeline.why_no_kernels", lambda device, build: "")


def reason(layers, samples=16, training=True, inputs=64, groups=1, tf32=True):
    with torch.device("meta"), torch.set_grad_enabled(training), torch.backends.cudnn.flags(True, allow_tf32=tf32):
        model = nn.Sequential(nn.Conv2d(inputs, 64, 1, groups=groups), *(LAYERS[name]() for name in layers.split()))
        (match,) = fusion_backend.explain(model.train(training), torch.empty(samples, inputs, 32, 32)).matches
    assert match.applied == (not match.reason)
    return match.reason


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        ("bn relu pool gn", {}),
        ("bn relu pool conv", {"training": False, "inputs": 3}),
        ("bn relu conv", {"groups": 64}),
        ("gn relu", {"training": False}),
        ("relu pool up", {"samples": 128}),
        ("bn prelu conv", {"samples": 128}),
        ("bn relu slide conv", {"samples": 128}),
    ],
    ids=str,
)
def test_chains_that_win_are_fused(layers, options):
    assert reason(layers, **options) == ""


@pytest.mark.parametrize(
    ("layers", "options", "expected"),
    [
        ("bn relu pool", {"samples": 15}, "fewer than 1048576 elements"),
        ("bn relu", {"training": False}, "without a pool"),
        ("bn relu slide conv", {}, "overlaps or pads and fewer than"),
        ("bn relu slide conv", {"samples": 128, "training": False}, "not known to be faster in inference"),
        ("relu bn", {}, "in this order"),
        ("bn relu up", {"samples": 128}, "fold it into the code that follows"),
        ("bn relu pool up", {}, "fold it into the code that follows"),
        ("bn relu pool", {"tf32": False}, "tensor-core kernels"),
        ("bn relu pool", {"groups": 4}, "grouped convolution"),
        ("bn relu", {"inputs": 3}, "fewer than 16 input channels"),
    ],
    ids=str,
)
def test_the_others_are_left_with_a_reason(layers, options, expected):
    assert expected in reason(layers, **options)


def test_a_beginning_that_wins_is_fused_without_the_rest():
    with torch.device("meta"), torch.backends.cudnn.flags(True, allow_tf32=True):
        model = nn.Sequential(nn.Conv2d(64, 64, 1), *(LAYERS[name]() for name in ("bn", "relu", "pool", "prelu")))
        report = fusion_backend.explain(model, torch.empty(128, 64, 32, 32))
    assert [(x.applied, x.summary.partition(",")[0].split()[-1]) for x in report.matches] == [(True, "max_pool2d")]
    assert "in this order" in report.misses[0].reason
