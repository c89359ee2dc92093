"""Reductions of a wide layer's rows, which end its region."""

import pytest
import torch
import torch.nn.functional as F
from expectations import LINEAR, check, only_views, runs, summaries
from scaffolds import Net


def wide(tail):
    return Net(lambda net, x: tail(net, F.linear(x, net.w, net.b)), w=(300, 6), b=300, scale=1)


FOLDS = {
    "amax": lambda net, y: y.amax(-1),
    "max, with its dim": lambda net, y: F.gelu(y.max(-1, keepdim=True).values),
    "min": lambda net, y: torch.min(y.tanh(), -1)[0] * net.scale,
    "logsumexp": lambda net, y: F.leaky_relu(torch.logsumexp(F.silu(y), -1)),
    "over two dims": lambda net, y: y.unflatten(-1, (3, 100)).logsumexp((-2, -1)),
    "a range": lambda net, y: y.amax(-1) - y.amin(-1),
    "beside a mean": lambda net, y: y.logsumexp(-1) - y.mean(-1),
}


@pytest.mark.parametrize("shape", [(7, 6), (3, 5, 6)], ids=str)
@pytest.mark.parametrize("name", FOLDS)
def test_in_inference_the_layer_s_result_is_not_stored(name, shape):
    check(wide(FOLDS[name]), (torch.randn(shape),), runs(LINEAR, 1), only_views(), grad=False)


@pytest.mark.parametrize("name", FOLDS)
def test_in_training_a_fold_is_left_to_inductor(name):
    check(wide(FOLDS[name]), (torch.randn(7, 6),), runs(LINEAR, 1))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_sums(dim, grad):
    check(wide(lambda net, y: y.sigmoid().sum(dim)), (torch.randn(7, 6),), runs(LINEAR, 1), only_views(), grad=grad)


def test_a_fold_without_a_gradient_among_values_with_one():
    model = wide(lambda net, y: (y.detach().logsumexp(1) * net.scale).sin() + y.mean(1))
    check(model, (torch.randn(7, 6),), summaries("1 layer, 1 sum and 1 reduction, 6 → 300, 7 rows"), only_views())


@pytest.mark.parametrize(
    "tail",
    [
        lambda net, y: y - y.amax(1, keepdim=True),
        lambda net, y: y.amax(0),
        lambda net, y: y.amax((0, 1)),
        lambda net, y: y.view(7, 3, 100).amax(2),
        lambda net, y: y.view(7, 3, 100).sum(2).amax(1),
    ],
)
def test_other_extremes_keep_their_meaning(tail):
    check(wide(tail), (torch.randn(7, 6),), runs(LINEAR, 1), grad=False)
