"""What a region that reads tables does with bad indices, with writes to a table, and with its gradient."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, check_agrees, compiled, fails_for_its_index, forward_ops, ops_run
from tables import HEIGHT, looking_up

DEFAULT = {"fuse": "always"}
CODE = {
    "embedding": lambda net, x, i, j: net.first(F.embedding(i, net.table, padding_idx=2)),
    "subscript": lambda net, x, i, j: net.pair(torch.cat([net.table[i], net.table[j]], 1)),
}


def on_device(code):
    model, inputs = looking_up(code)
    return model.to(DEVICE), [x.to(DEVICE) for x in inputs]


def look_up(name, index):
    model, (x, i, j) = on_device(CODE[name])
    run = compiled(model)
    run(x, i, j)
    assert not {"aten::embedding", "aten::index"}.intersection(ops_run(lambda: run(x, i, j)))
    i[-1] = index
    return run(x, i, j).cpu()


@pytest.mark.parametrize(
    ("name", "index"), [("embedding", -1), ("embedding", 2**32), ("subscript", HEIGHT), ("subscript", -HEIGHT - 1)]
)
def test_an_index_that_is_out_of_range_fails(name, index):
    fails_for_its_index(look_up, name, index)


@pytest.mark.parametrize("name", CODE)
def test_a_table_may_change_between_the_passes_and_is_not_copied(name):
    model, inputs = on_device(CODE[name])
    eager, saved = copy.deepcopy(model), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        losses = compiled(model, DEFAULT)(*inputs).square().sum(), eager(*inputs).square().sum()
    for each, loss in zip((model, eager), losses):
        each.table.data.zero_()
        loss.backward()
    assert saved and model.table.shape not in saved
    for name in ("table", "head.weight"):
        torch.testing.assert_close(*(x.get_parameter(name).grad for x in (model, eager)), atol=1e-4, rtol=1e-4)


def test_a_sparse_gradient_stays_sparse():
    model, inputs = on_device(lambda net, x, i, j: net.first(F.embedding(i, net.table, sparse=True)))
    compiled(model)(*inputs).sum().backward()
    assert model.table.grad.is_sparse and "fusion::linear_forward" in forward_ops(model, inputs)


def test_a_table_whose_rows_get_no_gradient_gets_none():
    model, inputs = on_device(lambda net, x, i, j: net.first(x * (net.table[i] > 0)))
    compiled(model)(*inputs).sum().backward()
    assert model.table.grad is None and "aten::index" not in forward_ops(model, inputs)


def test_tables_of_any_height_share_a_graph():
    model, (x, i, j) = on_device(lambda net, x, i, j: net.first(x[i]))
    run = compiled(model, ALWAYS, dynamic=True)
    run(x, i[:20] % 5, j)
    with torch.compiler.set_stance("fail_on_recompile"):
        for height, rows in (9, 30), (30, 9), (17, 17):
            inputs = x[:height].clone(), i[:rows] % height, j
            torch.testing.assert_close(run(*inputs), model(*inputs), atol=1e-5, rtol=1e-5)


def test_under_autocast():
    def code(net, x, i, j):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=x.dtype == torch.float32):
            return CODE["subscript"](net, x, i, j).to(x.dtype)

    check_agrees(*looking_up(code), precision=torch.bfloat16)
    assert "aten::index" not in forward_ops(*looking_up(code))


def test_a_second_derivative_beside_a_frozen_table():
    model, (x, i, j) = on_device(lambda net, x, i, j: net.pair(torch.cat([x, F.embedding(i, net.memory)], 1)))

    def penalty_gradient(run):
        (slope,) = torch.autograd.grad(run(x.requires_grad_(), i, j).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.pair.weight)

    torch.testing.assert_close(penalty_gradient(compiled(model, DEFAULT)), penalty_gradient(model), atol=1e-4, rtol=0)
