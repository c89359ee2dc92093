"""The CPU's autocast refuses to stack tensors of the other 16-bit type, so a loop must not make it."""

import pytest
import torch
from support import compiled
from torch import nn


def filling(cell, h, xs):
    found = torch.zeros(len(xs), *h.shape, dtype=torch.float16)
    for t in range(len(xs)):
        found[t] = h = cell(h)
    return found


def reading(cell, h, xs):
    for x in xs:
        h = cell(h + x)
    return h


@pytest.mark.parametrize("loop", [filling, reading])
def test_a_loop_on_float16_under_bfloat16_gives_eagers_result(loop):
    cell = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    h, xs = torch.randn(7, 8), [torch.randn(7, 8).half() for _ in range(6)]
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(loop)(cell, h, xs), loop(cell, h, xs), atol=0.02, rtol=0.02)
