"""What `fuse="auto"` does on cards that are not at hand, by their published rates."""

import pytest
import torch
from torch import nn

from fusion_backend import explain
from fusion_backend.bench.workloads import mlp
from fusion_backend.cost.cards import CARDS, rates_of
from fusion_backend.runtime.plan import Gpu

FAST_TENSOR_CORES = ("h100", "a100")


def verdicts(card, model, rows, dynamic=False):
    x = torch.empty(rows, next(model.parameters()).shape[1], device="meta")
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    with CARDS[card].gpu.assumed():
        return [match.reason for match in explain(model.to("meta"), x).matches]


@pytest.mark.parametrize("card", CARDS)
def test_a_wide_float32_layer_is_fused_only_where_tensor_cores_pay(card):
    (reason,) = verdicts(card, nn.Linear(4096, 4096), 4096)
    assert reason == "" if card in FAST_TENSOR_CORES else "tensor cores are slow" in reason


@pytest.mark.parametrize("card", CARDS)
def test_narrow_chains_win_on_every_card_by_their_traffic_or_their_launches(card):
    assert verdicts(card, mlp(32, 64, 64, 16), 1 << 20) == verdicts(card, mlp(64, 128, 128, 16), 256) == [""]


def test_few_rows_win_by_their_launches_unless_they_may_grow():
    assert verdicts("rtx4090", nn.Linear(1024, 1024), 32) == [""]
    assert "tensor cores are slow" in verdicts("rtx4090", nn.Linear(1024, 1024), 64, dynamic=True)[0]


def test_tf32_is_not_split(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    assert "tensor cores are slow" in verdicts("rtx3090", mlp(256, 256, 256, 256), 1 << 16)[0]
    torch.set_float32_matmul_precision("high")
    with torch.no_grad():
        assert verdicts("rtx3090", mlp(256, 256, 256, 256), 1 << 16) == [""]


def test_a_card_that_is_not_listed_is_taken_for_a_geforce_card_of_its_architecture():
    assert rates_of(Gpu(89, 64, 99 << 10)) == pytest.approx([x / 2 for x in CARDS["rtx4090"].rates])
    assert rates_of(Gpu(100, 132, 227 << 10)) == CARDS["h100"].rates
    assert rates_of(CARDS["l4"].gpu) == pytest.approx(CARDS["l4"].rates)
