"""Convolutions that are no layers on each point, and those that stay in cuDNN."""

import torch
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


@variant(families("conv_norm"), exact=True)
def a_single_layer_with_its_norm():
    return nn.Sequential(nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8), nn.ReLU()).eval(), (torch.randn(3, 4, 11),)
