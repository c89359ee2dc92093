"""What the estimate takes of each family on an H100. The cases are like the sweeps' clear wins and losses."""

import pytest
import torch
import torch.nn.functional as F
from fusion_patterns.linear import pattern as linear
from suites.planar_flow import StackedFlow
from torch import nn
from verdicts import AS_FAST, layers, matches, reason

from fusion_backend.bench.workloads import ConditionalVAE, ConvViT

HALF = torch.bfloat16


@pytest.mark.parametrize(
    ("widths", "rows", "dtype", "training", "fused"),
    [
        ((1024, 1024), 2048, torch.float32, True, True),
        ((1024, 1024), 2048, HALF, False, False),
        ((64, 1024), 32, HALF, False, True),
        ((64, 1024), 16384, HALF, True, False),
        ((4096, 4096), 32, HALF, False, False),
        ((32, 64, 64, 64, 16), 32, torch.float32, True, True),
        ((32, 64, 64, 64, 16), 1 << 17, HALF, False, True),
        ((64, 128, 128, 128, 16), 1 << 17, HALF, False, True),
        ((63, 256, 256, 256, 4), 1 << 17, HALF, True, True),
    ],
    ids=str,
)
def test_layers(widths, rows, dtype, training, fused):
    given = reason(layers(*widths), (rows, widths[0]), dtype=dtype, training=training, tracked=training)
    assert given == ("" if fused else AS_FAST)


def test_a_short_sum_pays_for_each_wave_of_its_tiles():
    (match,) = matches(layers(64, 1024)[:-1], (16384, 64), training=False)
    assert match.gain < 0.85


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


@pytest.mark.parametrize("activation", [Sine, nn.ReLU])
def test_many_wide_rows_win_with_a_long_activation_too(activation):
    assert reason(layers(3, 128, 128, 128, 128, activation=activation), (1 << 18, 3)) == ""


def test_a_layer_gets_no_credit_for_an_activation_that_inductor_folds_into_what_follows():
    model = layers(256, 256)
    alone, followed = (matches(f, (4096, 256), training=False)[0] for f in (model, lambda x: model(x).cumsum(0)))
    assert alone.fused_us == followed.fused_us and alone.unfused_us > followed.unfused_us + 1


@pytest.mark.parametrize(("widths", "fused"), [((64, 1024), False), ((32, 64, 16), True)])
def test_with_dynamic_rows_it_must_win_at_any_number(widths, fused):
    model, options = layers(*widths)[:-1], {"dtype": HALF, "training": False}
    assert reason(model, (32, widths[0]), **options) == ""
    assert ("batch may change" in reason(model, (32, widths[0]), dynamic=True, **options)) != fused


@pytest.mark.parametrize("rows", [128, 16384])
def test_the_conditional_vae_is_one_match(rows):
    assert [(x.family, x.reason) for x in matches(ConditionalVAE(), (rows, 784), (rows, 10))] == [("vae", "")]


def test_the_end_of_a_declined_network_is_fused_with_its_loss():
    model = layers(1024, 1024, 1024, 32, 32, 8).to(HALF)
    found = matches(lambda x, y: F.mse_loss(model(x), y), (1 << 16, 1024), (1 << 16, 8), dtype=HALF)
    assert found[0].reason == AS_FAST and found[-1].applied and "1 sum" in found[-1].summary


@pytest.mark.parametrize(
    ("batch", "tokens", "size", "fused"), [(32, 2, 64, True), (4, 17, 128, False), (1024, 32, 128, True)]
)
def test_a_core_over_two_fragments_of_tokens_needs_many_heads(batch, tokens, size, fused):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    assert reason(attend, (batch, 4, tokens, size), training=False) == ("" if fused else AS_FAST)


def test_each_reduction_of_a_short_flow_counts():
    (match,) = matches(StackedFlow(256, 10, 16, "kept"), (256, 10), training=False)
    assert match.applied and match.gain > 2


@pytest.mark.parametrize("batch", [10, 2048])
def test_the_conv_vit_is_a_projection_and_one_stack(batch):
    found = [(x.summary, x.reason) for x in matches(ConvViT(depth=2), (batch, 3, 32, 32)) if x.family == "attention"]
    assert found == [
        (f"{batch} images of 64 patches, 48 → 128 → 128", ""),
        (f"2 layers of width 128, {batch} x 2 tokens", ""),
    ]


def test_a_stack_that_is_declined_is_listed_once_and_fused_in_parts():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(2)))
    found = [x for x in matches(model, (1927, 17, 256), dtype=HALF) if x.family == "attention"]
    assert [x.reason for x in found if "layers" in x.summary] == [AS_FAST]
    assert sum(x.applied and "heads" in x.summary for x in found) == 2


@pytest.mark.parametrize(
    ("branch", "training", "expected"),
    [(lambda y: y, True, ""), (lambda y: y, False, "one kernel of it too"), (torch.sin, True, AS_FAST)],
)
def test_a_residual_norm_is_taken_for_its_backward_pass(branch, training, expected):
    norm, shape = nn.LayerNorm(128, device="meta"), (32768, 128)
    given = reason(lambda x, y: norm(x + branch(y)), shape, shape, training=training, tracked=training)
    assert expected in given and bool(expected) == bool(given)


IMAGE_LAYERS = {
    "bn": lambda: nn.BatchNorm2d(64),
    "gn": lambda: nn.GroupNorm(8, 64),
    "relu": nn.ReLU,
    "pool": lambda: nn.MaxPool2d(2),
    "up": lambda: nn.Upsample(scale_factor=2),
    "conv": lambda: nn.Conv2d(64, 8, 1),
}


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("bn relu pool gn", {}, ""),
        ("bn relu pool conv", {"training": False, "inputs": 3}, ""),
        ("gn relu conv", {}, ""),
        ("bn relu pool conv", {"samples": 1, "side": 8}, AS_FAST),
        ("bn relu conv", {"training": False}, AS_FAST),
        ("bn relu up", {}, AS_FAST),
        ("bn relu pool", {"tf32": False}, "tensor-core kernels"),
        ("bn relu pool", {"groups": 4}, "grouped convolution"),
        ("bn relu", {"inputs": 3}, "fewer than 16 input channels"),
    ],
    ids=str,
)
def test_chains_after_a_convolution(names, options, expected):
    def verdict(samples=128, side=32, training=True, inputs=64, groups=1, tf32=True):
        model = nn.Sequential(
            nn.Conv2d(inputs, 64, 3, 1, 1, groups=groups), *(IMAGE_LAYERS[x]() for x in names.split())
        )
        with torch.backends.cudnn.flags(True, allow_tf32=tf32):
            return reason(model.train(training), (samples, inputs, side, side), training=training)

    given = verdict(**options)
    assert expected in given and bool(expected) == bool(given)


def test_layers_that_only_pay_if_they_read_a_cat_whole_are_fused():
    trunk, rest = layers(63, *[128] * 5), layers(191, 128, 128, 128)

    def forward(x):
        x = torch.cat([x, *(f(2.0**i * x) for i in range(10) for f in (torch.sin, torch.cos))], 1)
        return rest(torch.cat([x, trunk(x)], 1)).square().mean()

    applied = [x.summary for x in matches(forward, (65536, 3), training=False) if x.applied]
    assert len(applied) == 1 and applied[0].startswith("8 layers")


@pytest.mark.parametrize("tf32", [False, True])
def test_layers_on_points_multiply_as_cudnn_would(tf32, monkeypatch):
    found, check = set(), linear.obstacle
    monkeypatch.setattr(linear, "obstacle", lambda program: found.add(program.precision) or check(program))
    with torch.backends.cudnn.flags(True, allow_tf32=tf32):
        matches(nn.Sequential(nn.Conv1d(3, 64, 1), nn.ReLU(), nn.Conv1d(64, 64, 1)), (8, 3, 512))
    assert found == {"tf32" if tf32 else "float32"}
