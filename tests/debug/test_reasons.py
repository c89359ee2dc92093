"""Why the report says that an op is left."""

import json
import re
from unittest import mock

import pytest
import torch
from along_rows import Between, inputs
from support import ALWAYS, DEVICE, compiled, report_on
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusion_backend import explain
from fusion_backend.report import Part


@pytest.fixture
def layer():
    return nn.Linear(4, 4, device=DEVICE)


def report_of(function, options=ALWAYS):
    return explain(function, torch.randn(6, 4, device=DEVICE), fusion_options=options)


def reasons(function, options=ALWAYS):
    return {part.op: part.reason for part in report_of(function, options).coverage.left}


def test_an_op_names_what_stopped_the_code_around_it():
    found = reasons(lambda x: x.exp().T.cummax(1).values.sin().cos())
    assert found["cummax"] == "no family has this op"
    assert found["exp"].startswith(f"it leads to `cummax` at {__file__}:")
    assert found["sin"] == found["cos"] and found["cos"].startswith(f"it follows `cummax` at {__file__}:")


def sine_without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return x.sin()


@pytest.mark.parametrize(
    ("function", "op", "words"),
    [
        (torch.special.i0e, "special_i0e", "no CUDA code"),
        (lambda x: x.mul_(2), "mul_", "updates an input"),
        (lambda x: torch.poisson(x.abs()), "poisson", "random numbers"),
        (lambda x: x.to(torch.complex64).exp(), "exp", "with complex64 tensors"),
        (
            lambda x: torch.conv_transpose1d(x[None], x[:, :, None]),
            "conv_transpose1d",
            "conv_norm takes it only before",
        ),
        (lambda x: checkpoint(torch.cos, x, use_reentrant=False).sin(), "sin", "outside the checkpoint"),
        (lambda x: torch.vmap(sine_without_autocast)(x), "sin", "switches autocast"),
        (lambda x: x.sin(), "sin", "no match starts here"),
    ],
)
def test_an_op_has_its_own_reason(function, op, words):
    assert words in reasons(lambda x: function(x))[op]


def test_a_declined_match_gives_its_reason_to_its_ops(layer):
    found = reasons(lambda x: layer(x).relu(), {"skip": ["linear"]})
    assert found == dict.fromkeys(("linear", "relu"), "its linear match is not fused: the option skip lists linear")


def test_a_family_that_a_compilation_does_not_look_for_is_named(layer, tmp_path):
    compiled(layer, {"skip": ["linear", "vae"], "remainder": "eager", "dump": tmp_path})(
        torch.ones(2, 4, device=DEVICE)
    )
    (part,) = json.loads(next(tmp_path.glob("*/report.json")).read_text())["coverage"]["left"]
    assert "the option skip lists linear" in part["reason"]


def test_a_near_miss_is_the_reason_at_its_op(layer):
    assert "near miss of linear" in reasons(lambda x: layer.double()(x.double()))["linear"]


def test_the_text_has_every_op_that_is_left_with_its_reason():
    def many(x):
        x = x.sort().values
        x = x.sin().cos()
        x = torch.fft.fft(x).real
        x = x.cumsum(0)
        x = x.median(0).values
        return x.topk(2).values

    report = report_of(many)
    text = str(report)
    assert len(report.coverage.left) == 7 and "left: sin, cos at" in text
    assert all(x.reason and x.op in text and f"{x.source} (" in text and x.reason in text for x in report.coverage.left)


def test_calls_of_one_op_and_line_keep_each_reason_once():
    parts = [Part("mul", "a.py:1", 1, 8, reason) for reason in ("first", "second", "first")]
    assert Part.gathered(parts) == (Part("mul", "a.py:1", 3, 24, "first\nsecond"),)


def test_a_compilation_that_nobody_reads_about_works_out_no_reasons(layer):
    with mock.patch("fusion_backend.pipeline.reasons_left") as reasons_left:
        compiled(layer, {**ALWAYS, "remainder": "eager"})(torch.ones(2, 4, device=DEVICE))
    reasons_left.assert_not_called()


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda h: h - h.mean(0), "`mean` at .*: it works across the rows"),
        (lambda h: h.softmax(0), "`softmax` at .*: it works across the rows"),
        (lambda h: h[:, :, None] * h.repeat(1, 3)[:, None], "`mul` at .*: it needs rows of 432 values"),
        (lambda h: torch.embedding(h, h[:, 0].gt(0).long()).sort(0)[0], "`embedding` at .*: a read by index is"),
        (lambda h: h.index_add(0, torch.arange(len(h), device=h.device) // 2, h), "`index_add` at .*: a reduction by"),
        (lambda h: h.cummax(1).values, "`cummax` at .*: no family has this op"),
        (lambda h: h.topk(2).indices * h[:, :2], "`topk` at .*: PyTorch leaves the order of equal values open"),
    ],
)
def test_a_network_says_what_ends_it(function, text):
    first = report_on(Between(lambda net, h, x, label: function(h)), inputs()).matches[0]
    assert any(re.match(text, end) for end in first.ends) and f"ends at {first.ends[0]}" in str(first)


def test_a_summary_has_layers_side_by_side():
    heads = nn.ModuleList([nn.Linear(128, 8), nn.Linear(128, 1)]).to(DEVICE)
    (match,) = report_on(Between(lambda net, h, x, label: h), inputs()).matches
    assert match.summary.startswith("2 layers, 6 → 12 → 5,") and not match.ends
    report = explain(lambda x: [head(x) for head in heads], torch.randn(4, 128, device=DEVICE))
    assert report.matches[0].summary.startswith("2 layers, 128 → 8 | 1,")
