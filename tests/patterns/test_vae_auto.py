"""What `fuse="auto"` takes of the vae family. These ask the rules, and need no GPU."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion_backend
from fusion_backend import pipeline
from fusion_backend.bench.workloads import ConditionalVAE


def verdicts(model, *shapes, dtype=torch.float32):
    with mock.patch.object(pipeline, "why_no_kernels", return_value=""):
        report = fusion_backend.explain(model, *(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes))
    return [(x.family, x.reason) for x in report.matches]


@pytest.mark.parametrize("rows", [128, 16384])
def test_the_conditional_vae_is_one_match_in_float32(rows):
    assert verdicts(ConditionalVAE().to("meta"), (rows, 784), (rows, 10)) == [("vae", "")]


def test_a_declined_network_is_listed_once():
    found = verdicts(ConditionalVAE().to("meta", torch.bfloat16), (16384, 784), (16384, 10), dtype=torch.bfloat16)
    assert [reason for family, reason in found if family == "vae"] == ["at this size and precision, cuBLAS is as fast"]


def test_the_end_of_a_declined_network_is_fused_with_its_loss():
    widths = (1024, 1024), (1024, 1024), (1024, 32), (32, 32), (32, 8)
    model = nn.Sequential(*(nn.Linear(*x, device="meta", dtype=torch.bfloat16) for x in widths))
    found = verdicts(lambda x, y: F.mse_loss(model(x), y), (1 << 16, 1024), (1 << 16, 8), dtype=torch.bfloat16)
    assert found == [("linear", "at this size and precision, cuBLAS is as fast"), ("linear", "")]


def test_a_loss_without_a_layer_is_left_to_inductor():
    ((family, reason),) = verdicts(lambda y, x: F.mse_loss(y, x), (9, 64), (9, 64))
    assert family == "linear" and "no linear layer" in reason


def test_it_trains_fused_under_autocast():
    model, inputs = ConditionalVAE(), (torch.empty(16384, 784), torch.empty(16384, 10))
    with mock.patch.object(pipeline, "why_no_kernels", return_value=""), torch.autocast("cpu", torch.bfloat16):
        assert [(x.family, x.reason) for x in fusion_backend.explain(model, *inputs).matches] == [("vae", "")]
