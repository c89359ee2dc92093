"""One rule chooses among matches that overlap, whatever their kinds."""

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, check_agrees, report_on
from torch import nn

from fusion_backend.bench.workloads import PlanarFlow, mlp
from fusion_backend.pattern import NetworkPattern, SequencePattern, interpret, register, replaces

pytestmark = pytest.mark.usefixtures("own_registry")


def applied(model, inputs, options=ALWAYS):
    check_agrees(model, inputs, options=options)
    return [(x.family, x.summary.split(",")[0]) for x in report_on(model, inputs, options).matches if x.applied]


def interpreted(family, check=lambda region: None):
    return register(NetworkPattern(family, check, lambda region, x: interpret(region.program, x, region.sizes)))


def calls_in_turn(sequence, x):
    for call in sequence.calls:
        x = call.op(x, *call.arguments.values())
    return x


def test_an_outside_network_wins_over_the_built_in_one_and_over_an_encoder():
    interpreted("dense")
    assert applied(mlp(4, 8, 2), [torch.randn(6, 4)]) == [("dense", "2 layers")]
    found = applied(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), [torch.randn(3, 5, 16)])
    assert [family for family, _ in found] == ["dense", "attention", "dense"]


def test_an_outside_sequence_wins_over_a_built_in_region_and_a_built_in_sequence():
    pairs = (["linear", "layer_norm"], ["batch_norm", "max_pool2d"])

    def check(sequence):
        return None if [call.name for call in sequence.calls] in pairs else "it is another pair"

    register(SequencePattern("pair", *zip(*pairs), check, calls_in_turn))
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    assert [family for family, _ in applied(model, [torch.randn(6, 4)])] == ["linear", "pair", "linear"]
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)).eval()
    assert [family for family, _ in applied(model, [torch.randn(3, 2, 8, 8)])] == ["pair"]


def test_an_outside_function_wins_over_an_encoder():
    replaces(lambda x: F.softmax(x, -1), {"x": "rows width"}, family="soft")(lambda x: x.softmax(-1))

    class Attention(nn.Module):
        def forward(self, q, k, v):
            return (q @ k.mT / 4).softmax(-1) @ v

    inputs = torch.randn(3, 2, 4, 5, 16).unbind()
    assert [family for family, _ in applied(Attention(), inputs)] == ["soft"]
    assert [family for family, _ in applied(Attention(), inputs, ALWAYS | {"skip": ["soft"]})] == ["attention"]


def test_a_larger_region_gives_way_to_a_match_that_cannot_be_divided():
    model = nn.Sequential(mlp(4, *[8] * 12), PlanarFlow(8, 1))
    assert applied(model, [torch.randn(6, 4)]) == [("linear", "12 layers"), ("planar_flow", "1 step")]


def test_the_larger_of_two_regions_wins_and_the_other_searches_again():
    interpreted("single", lambda region: "one layer" if len(region.program.find("matmul")) > 1 else None)
    interpreted("narrow", lambda region: "too wide" if any(x.width > 8 for x in region.program.values) else None)
    assert applied(mlp(4, 8, 8, 16), [torch.randn(6, 4)]) == [("narrow", "2 layers"), ("single", "1 layer")]
