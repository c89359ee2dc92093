"""What the pairwise products do with bad indices, with writes between the passes, and with the tables' gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from interactions import HEIGHT, PAIRS, VECTORS, interacting
from support import DEVICE, compiled, fails_for_its_index, forward_ops, ops_run

DEFAULT = {"fuse": "always"}


def dlrm(net, x, ids):
    return net.interact(net.stacked(x, ids))


def on_device(code):
    model, inputs = interacting(code)
    return model.to(DEVICE), [x.to(DEVICE) for x in inputs]


def interact(name, index):
    model, (x, ids) = on_device(dlrm)
    run = compiled(model)
    run(x, ids)
    assert PAIRS in ops_run(lambda: run(x, ids))
    (ids if name == "ids" else model.pairs)[-1, 0] = index
    return run(x, ids).cpu()


@pytest.mark.parametrize(
    ("name", "index"), [("ids", -1), ("ids", HEIGHT), ("ids", 2**32), ("pairs", VECTORS), ("pairs", -VECTORS - 1)]
)
def test_an_index_that_is_out_of_range_fails(name, index):
    fails_for_its_index(interact, name, index)


def test_the_tables_and_a_vector_may_change_between_the_passes_and_are_not_copied():
    model, (x, ids) = on_device(dlrm)
    eager = copy.deepcopy(model)
    run = compiled(model, DEFAULT)
    losses = [each(x, ids).square().sum() for each in (run, eager)]
    assert "fusion::snapshot_forward" not in ops_run(lambda: run(x, ids))
    x.zero_()
    for each, loss in zip((model, eager), losses):
        each.tables[1].weight.data.zero_()
        loss.backward()
    ours, theirs = ([table.weight.grad for table in each.tables] for each in (model, eager))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in ours), "they share memory"


def test_a_frozen_table_gets_no_gradient_and_no_room():
    model, inputs = on_device(dlrm)
    frozen = model.tables[1].weight.requires_grad_(False)
    compiled(model)(*inputs).sum().backward()
    grads = [table.weight.grad for table in model.tables if table.weight is not frozen]
    assert frozen.grad is None and grads[0].untyped_storage().nbytes() < frozen.nbytes + sum(x.nbytes for x in grads)


def test_a_sparse_gradient_stays_sparse():
    model, inputs = on_device(
        lambda net, x, ids: net.interact(torch.cat([x[:, None], F.embedding(ids, net.table, sparse=True)], 1))
    )
    compiled(model)(*inputs).sum().backward()
    assert model.table.grad.is_sparse and PAIRS in forward_ops(model, inputs)


@pytest.mark.gpu
def test_pairs_on_the_cpu_pick_from_products_on_the_gpu():
    model, inputs = on_device(dlrm)
    model.pairs = model.pairs.cpu()
    run = compiled(model, DEFAULT)
    torch.testing.assert_close(run(*inputs), model(*inputs), atol=1e-5, rtol=1e-5)
    assert PAIRS in ops_run(lambda: run(*inputs))
