"""Layers on each point of a set, written as convolutions with a window of 1."""

import torch
from casebook import entry, variant, variants
from expectations import LINEAR, layers, never, runs, summaries
from torch import nn


def norm(width, kind=nn.BatchNorm1d, **options):
    module = kind(width, **options).eval()
    for x in module.state_dict().values():
        x.copy_(0.5 + torch.rand(x.shape))
    return module


def plain(**options):
    return [nn.Conv1d(3, 8, 1, **options), nn.ReLU(), nn.Conv1d(8, 5, 1, **options)]


def normed(**options):
    return [nn.Conv1d(3, 9, 1), norm(9, **options), nn.ReLU(), nn.Conv1d(9, 9, 1, bias=False), norm(9, **options)]


def on_neighbours(kind=nn.Conv2d, normalises=nn.BatchNorm2d):
    return [kind(3, 9, 1), norm(9, normalises), nn.ReLU(), kind(9, 9, 1, bias=False), nn.ReLU()]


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
    "neighbourhoods": entry(on_neighbours, (4, 3, 5, 6)),
    "as many neighbours as channels": entry(on_neighbours, (9, 3, 9, 9)),
    "one neighbour": entry(on_neighbours, (4, 3, 5, 1)),
    "neighbourhoods of changing sizes": entry(on_neighbours, (4, 3, 5, 6), dynamic=True),
    "voxels": entry(lambda: on_neighbours(nn.Conv3d, nn.BatchNorm3d), (2, 3, 4, 5, 6)),
}


@variants(NETWORKS, runs(LINEAR, 1), layers(2), never("aten::.*(conv|batch_norm).*"), exact=True, one_in=3)
def shared_layers(modules, shape):
    return nn.Sequential(*modules()), (torch.randn(shape),)


@variant(runs(LINEAR, 1), layers(2), exact=True)
def channels_last():
    return nn.Sequential(*on_neighbours()), (torch.randn(4, 5, 6, 3).permute(0, 3, 1, 2),)


class Largest(nn.Module):
    def forward(self, x):
        return x.max(-1)[0]


POOLS = {
    "a maximum": entry(plain, lambda: nn.MaxPool1d(32), (4, 3, 32)),
    "an adaptive maximum": entry(plain, lambda: nn.AdaptiveMaxPool1d(1), (4, 3, 32)),
    "a mean": entry(plain, lambda: nn.AvgPool1d(32), (4, 3, 32)),
    "an adaptive mean": entry(plain, lambda: nn.AdaptiveAvgPool1d(1), (4, 3, 32)),
    "max over neighbours": entry(on_neighbours, Largest, (4, 3, 5, 20)),
    "a maximum over neighbours": entry(on_neighbours, lambda: nn.MaxPool2d((1, 20)), (4, 3, 5, 20)),
    "an adaptive maximum over neighbours": entry(on_neighbours, lambda: nn.AdaptiveMaxPool2d((None, 1)), (4, 3, 5, 20)),
    "a mean over all": entry(on_neighbours, lambda: nn.AdaptiveAvgPool2d(1), (4, 3, 5, 20)),
}


@variants(POOLS, summaries("2 layers and 1 pool.*"), runs(LINEAR, 1), never("aten::.*pool.*"), exact=True, one_in=2)
def pooled(modules, pool, shape):
    return nn.Sequential(*modules(), pool()), (torch.randn(shape),)


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
            return super().forward(x).mean(2)


@variant(runs(LINEAR, 1), layers(2), precision=torch.bfloat16)
def under_autocast():
    return Autocast(*normed()), (torch.randn(4, 3, 11),)
