import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ops_run
from torch import nn

LOOKUPS = {"embedding": lambda table, index: F.embedding(index, table, 2), "index": lambda table, index: table[index]}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_the_order_of_terms_does_not_show_in_a_table_that_is_not_fused(lookup):
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(DEVICE)
    table = torch.randn(5, 8, device=DEVICE, requires_grad=True)
    index, terms = torch.ones(64, dtype=torch.int64, device=DEVICE), torch.ones(64, 8, device=DEVICE)
    terms[0], terms[-1] = 2.0**30, -(2.0**30)  # between which float32 would lose the ones

    @torch.compile(backend="fusion", options={"fuse": "always"})
    def both(x):
        return net(x), LOOKUPS[lookup](table, index)

    def step():
        y, rows = both(torch.randn(64, 8, device=DEVICE))
        torch.autograd.backward([y.sum(), rows], [None, terms])

    assert "fusion::linear_backward" in ops_run(step)
    assert table.grad[:, 0].tolist() == [0, 62, 0, 0, 0]
