"""Row programs under other batches and precisions, and indices that are out of range."""

import pytest
import torch
import torch.nn.functional as F
from along_rows import Between, grid, inputs
from support import DEVICE, check_agrees, compiled, fails_for_its_index, forward_ops, report_on


def mixture_loss(net, h, x, label):
    scores = (grid(h)[..., :3] - x[:, None, :3]).square().sum(2) + grid(h)[..., 3].log_softmax(1)
    scores = scores + (F.one_hot(label, 4)[:, None] * grid(h)).sum(2)
    return F.cross_entropy(h, label, ignore_index=1) - scores.logsumexp(1).mean() + net.vector[:4].exp().sum()


@pytest.mark.parametrize("batches", [(21, 7, 2), (1,), (0,)], ids=["dynamic", "one row", "empty"])
def test_other_batches(batches):
    model, given = Between(mixture_loss), inputs()
    if batches == (0,):
        given, batches = inputs(0), (None,)
    check_agrees(model, given, batches=batches, dynamic=len(batches) > 1)
    assert forward_ops(model, given, dynamic=len(batches) > 1).count("fusion::linear_forward") == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    model, (x, label) = Between(mixture_loss).to(dtype), inputs()
    check_agrees(model, (x.to(dtype), label))
    assert not report_on(model, (x.to(dtype), label)).coverage.left


PICKS = {
    "cross_entropy": lambda h, label: F.cross_entropy(h, label),
    "gather": lambda h, label: h.gather(1, label[:, None]),
    "a component": lambda h, label: grid(h).gather(2, (label - 8).abs()[:, None, None].expand(-1, 3, 1) % 5),
    "one_hot": lambda h, label: h * F.one_hot(label, 12),
}


def pick(name, index):
    model, (x, label) = Between(lambda net, h, x, label: PICKS[name](h, label * 0 + 8)), inputs()
    model.body, label = lambda net, h, x, label: PICKS[name](h, label), label + 8
    assert not any(
        part.op in ("gather", "one_hot", "cross_entropy_loss") for part in report_on(model, (x, label)).coverage.left
    )
    label[-1] = index
    compiled(model)(x.to(DEVICE), label.to(DEVICE)).cpu()


@pytest.mark.parametrize(("name", "index"), [*((name, 12) for name in PICKS), ("gather", -1), ("gather", 2**32)])
def test_an_index_that_is_out_of_range_fails(name, index):
    fails_for_its_index(pick, name, index, error=RuntimeError)
