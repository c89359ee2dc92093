"""What `fuse="auto"` does on cards that are not at hand, by their published rates."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from verdicts import layers, reason

from fusion_backend.cost.cards import CARDS, published
from fusion_backend.runtime.plan import Gpu

FAST_TENSOR_CORES = ("h100", "a100")


@pytest.mark.parametrize("card", CARDS)
def test_a_wide_float32_layer_is_fused_only_where_tensor_cores_pay(card):
    given = reason(nn.Linear(4096, 4096, device="meta"), (4096, 4096), card=card, training=False)
    assert given == "" if card in FAST_TENSOR_CORES else "tensor cores are slow" in given


@pytest.mark.parametrize("card", CARDS)
def test_narrow_chains_win_on_every_card_by_their_traffic_or_their_launches(card):
    assert reason(layers(32, 64, 64, 16), (1 << 20, 32), card=card) == ""
    assert reason(layers(64, 128, 128, 16), (256, 64), card=card) == ""


def test_few_rows_win_by_their_launches_unless_they_may_grow():
    assert reason(layers(1024, 1024), (32, 1024), card="rtx4090") == ""
    given = reason(layers(1024, 1024), (32, 1024), card="rtx4090", dynamic=True)
    assert "batch may change" in given and "tensor cores are slow" in given


def test_tf32_is_not_split(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    model, options = layers(256, 256, 256, 256), {"card": "rtx3090", "training": False}
    assert "tensor cores are slow" in reason(model, (1 << 16, 256), **options)
    torch.set_float32_matmul_precision("high")
    assert reason(model, (1 << 16, 256), **options) == ""


def test_a_card_that_is_not_listed_is_taken_for_a_listed_one_of_its_architecture():
    half, whole = (published(gpu).rates for gpu in (Gpu(89, 64, 99 << 10), CARDS["rtx4090"].gpu))
    assert half == pytest.approx([*(x / 2 for x in whole[:-1]), whole.gigahertz])
    assert published(Gpu(100, 132, 227 << 10)).rates == published(CARDS["h100"].gpu).rates
    assert published(CARDS["l4"].gpu).rates.gigabytes < 300


@pytest.mark.parametrize("card", CARDS)
def test_only_what_fits_in_l2_moves_faster(card):
    its, size = published(CARDS[card].gpu), CARDS[card].gpu.cache_bytes
    assert its.moving_recent(size / 2) < 0.6 * its.rates.moving(size / 2)
    assert its.moving_recent(size) == its.rates.moving(size)


def test_faster_memory_counts_for_inductor_where_nothing_is_measured():
    h100 = CARDS["h100"].gpu
    h200 = replace(h100, gigabytes=4800)
    assert published(h200).rates == published(h100).rates._replace(gigabytes=pytest.approx(4176))
