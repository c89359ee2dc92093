"""Asks what `fuse="auto"` does on a card, with tensors that have no memory."""

from itertools import pairwise

import torch
from torch import nn

from fusion_backend import explain
from fusion_backend.cost.cards import CARDS

AS_FAST = "Inductor is expected to be as fast"


def layers(*widths, activation=nn.ReLU):
    with torch.device("meta"):
        return nn.Sequential(*(x for sizes in pairwise(widths) for x in (nn.Linear(*sizes), activation())))


def matches(model, *shapes, card="h100", training=True, dtype=torch.float32, dynamic=False, tracked=False):
    inputs = [torch.empty(shape, device="meta", dtype=dtype, requires_grad=tracked) for shape in shapes]
    for x in inputs if dynamic else ():
        torch._dynamo.mark_dynamic(x, 0)
    model = model.to("meta", dtype) if isinstance(model, nn.Module) else model
    with CARDS[card].gpu.assumed(), torch.set_grad_enabled(training):
        return explain(model, *inputs).matches


def reason(model, *shapes, **options):
    (match,) = matches(model, *shapes, **options)
    assert match.applied == (not match.reason)
    return match.reason
