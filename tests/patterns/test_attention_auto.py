"""What `fuse="auto"` takes of the attention family. These ask the rules, and need no GPU."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion_backend
from fusion_backend import pipeline
from fusion_backend.bench.workloads import ConvViT


def verdicts(model, *shapes, training=False):
    """For each of the family's matches, its summary and the reason why it is not applied."""
    inputs = [torch.empty(shape, device="meta", requires_grad=training) for shape in shapes]
    model = model.to("meta") if isinstance(model, nn.Module) else model
    with mock.patch.object(pipeline, "why_no_kernels", return_value=""), torch.set_grad_enabled(training):
        return [
            (x.summary, x.reason) for x in fusion_backend.explain(model, *inputs).matches if x.family == "attention"
        ]


@pytest.mark.parametrize(("batch", "tokens", "taken"), [(2, 16, True), (2, 17, False), (256, 32, True)])
def test_a_core_over_two_blocks_of_tokens_needs_many_heads(batch, tokens, taken):
    ((_, reason),) = verdicts(lambda x: F.scaled_dot_product_attention(x, x, x), (batch, 4, tokens, 64))
    assert (not reason) == taken


@pytest.mark.parametrize("batch", [10, 2048])
def test_the_conv_vit_is_a_projection_and_one_stack(batch):
    found = verdicts(ConvViT(depth=2), (batch, 3, 32, 32), training=True)
    assert found == [
        (f"{batch} images of 64 patches, 48 → 128 → 128", ""),
        (f"2 layers of width 128, {batch} x 2 tokens", ""),
    ]


def test_a_stack_that_is_declined_is_listed_once_and_fused_in_parts():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(2)))
    found = verdicts(model, (4096, 2, 256), training=True)
    assert [summary for summary, reason in found if reason] == ["2 layers of width 256, 4096 x 2 tokens"]
    assert len(found) == 1 + 2 + 4  # with the cores and the norms


@pytest.mark.parametrize(
    ("branch", "training", "reason"),
    [(lambda y: y, True, ""), (lambda y: y, False, "one kernel of it too"), (F.dropout, True, "pointwise code")],
)
def test_a_norm_is_taken_for_its_backward_pass(branch, training, reason):
    ((_, given),) = verdicts(lambda x, y: F.layer_norm(x + branch(y), [64]), (9, 64), (9, 64), training=training)
    assert reason in given and bool(reason) == bool(given)
