"""Layers on each point of a set, written as convolutions with a window of 1."""

import torch
from casebook import entry, variant, variants
from expectations import LINEAR, layers, never, runs
from torch import nn


def norm(width, **options):
    module = nn.BatchNorm1d(width, **options).eval()
    for x in module.state_dict().values():
        x.copy_(0.5 + torch.rand(x.shape))
    return module


def plain(**options):
    return [nn.Conv1d(3, 8, 1, **options), nn.ReLU(), nn.Conv1d(8, 5, 1, **options)]


def normed(**options):
    return [nn.Conv1d(3, 9, 1), norm(9, **options), nn.ReLU(), nn.Conv1d(9, 9, 1, bias=False), norm(9, **options)]


NETWORKS = {
    "plain": entry(plain, (4, 3, 11)),
    "no biases": entry(lambda: plain(bias=False), (4, 3, 11)),
    "same padding and a dilation": entry(lambda: plain(padding="same", dilation=2), (4, 3, 11)),
    "no batch": entry(plain, (3, 11), batches=(None,)),
    "one point": entry(plain, (4, 3, 1)),
    "one channel": entry(lambda: [nn.Conv1d(1, 8, 1), nn.Tanh(), nn.Conv1d(8, 1, 1)], (4, 1, 11)),
    "norms": entry(normed, (4, 3, 11)),
    "norms over as many points as channels": entry(normed, (9, 3, 9)),
    "norms without weights": entry(lambda: normed(affine=False), (4, 3, 11)),
    "dynamic sizes": entry(normed, (4, 3, 11), dynamic=True),
}


@variants(NETWORKS, runs(LINEAR, 1), layers(2), never("aten::.*(conv|batch_norm).*"), exact=True, one_in=3)
def shared_layers(modules, shape):
    return nn.Sequential(*modules()), (torch.randn(shape),)


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
            return super().forward(x).mean(2)


@variant(runs(LINEAR, 1), layers(2), precision=torch.bfloat16)
def under_autocast():
    return Autocast(*normed()), (torch.randn(4, 3, 11),)
