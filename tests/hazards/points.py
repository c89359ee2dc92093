"""Convolutions that are no layers on each point, and those that stay in cuDNN."""

import torch
import torch.nn.functional as F
from casebook import variant, variants
from expectations import LINEAR, families, never
from torch import nn

FIRST = {
    "a stride": lambda: [nn.Conv1d(4, 8, 1, stride=2)],
    "padding": lambda: [nn.Conv1d(4, 8, 1, padding=1)],
    "groups": lambda: [nn.Conv1d(4, 8, 1, groups=2)],
    "a window of 2": lambda: [nn.Conv1d(4, 8, 2)],
    "a norm that trains": lambda: [nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8)],
    "no running statistics": lambda: [nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8, track_running_stats=False).eval()],
}


@variants(FIRST, never(LINEAR), exact=True, one_in=3)
def before_a_layer_on_points(modules):
    return nn.Sequential(*modules(), nn.ReLU(), nn.Conv1d(8, 5, 1)), (torch.randn(3, 4, 11),)


class Turned(nn.Module):
    def forward(self, x):
        return x.mT


class WithPlaces(nn.Module):
    def forward(self, x):
        most, places = F.adaptive_max_pool2d(x, (None, 1), return_indices=True)
        return most + places


POOLS = {
    "most of the points": lambda: nn.MaxPool2d((1, 5)),
    "padding": lambda: nn.AvgPool2d((1, 6), (1, 8), (0, 1)),
    "a stride": lambda: nn.MaxPool2d((1, 1), (1, 6)),
    "a dilation": lambda: nn.MaxPool2d((1, 6), dilation=(1, 2), ceil_mode=True),
    "a divisor": lambda: nn.AvgPool2d((1, 6), divisor_override=2),
    "two places": lambda: nn.AdaptiveAvgPool2d((None, 2)),
    "a window that runs over": lambda: nn.AvgPool2d((2, 6), (1, 6), ceil_mode=True),
    "the outer dim": lambda: nn.MaxPool2d((4, 1)),
    "both dims": lambda: nn.AdaptiveMaxPool2d(1),
    "the channels": lambda: nn.Sequential(nn.Flatten(2), Turned(), nn.AdaptiveMaxPool1d(1)),
    "its places": WithPlaces,
}


@variants(POOLS, exact=True, one_in=3)
def pool_after_layers(pool):
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 5, 1), nn.ReLU(), pool()), (
        torch.randn(3, 3, 4, 6),
    )


@variant(never(LINEAR), exact=True)
def pixels_of_an_image():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 5, 1)
    return nn.Sequential(*layers), (torch.randn(3, 3, 8, 8),)


@variant(families("conv_norm"), exact=True)
def a_single_layer_with_its_norm():
    return nn.Sequential(nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8), nn.ReLU()).eval(), (torch.randn(3, 4, 11),)
