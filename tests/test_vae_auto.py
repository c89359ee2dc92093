"""What `fuse="auto"` takes of the vae family. These ask the rules, and need no GPU."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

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


def test_a_declined_network_is_listed_once_and_its_layers_are_offered_to_linear():
    found = verdicts(ConditionalVAE().to("meta", torch.bfloat16), (16384, 784), (16384, 10), dtype=torch.bfloat16)
    assert [reason for family, reason in found if family == "vae"] == ["at this size and precision, cuBLAS is as fast"]
    assert sum(family == "linear" for family, _ in found) >= 3


def test_a_loss_without_a_layer_is_left_to_inductor():
    ((family, reason),) = verdicts(lambda y, x: F.mse_loss(y, x), (9, 64), (9, 64))
    assert family == "vae" and "no linear layer" in reason


def test_it_trains_fused_under_autocast():
    model, inputs = ConditionalVAE(), (torch.empty(16384, 784), torch.empty(16384, 10))
    with mock.patch.object(pipeline, "why_no_kernels", return_value=""), torch.autocast("cpu", torch.bfloat16):
        assert [(x.family, x.reason) for x in fusion_backend.explain(model, *inputs).matches] == [("vae", "")]
