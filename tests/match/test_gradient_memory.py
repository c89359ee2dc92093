"""Two leaves never get the same memory for their `.grad`. Accumulation and clipping would then count it twice."""

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, compiled, ops_run

from fusion_backend.pattern import replaces


def summed(a, b):
    return torch.sinh(a + b) * 2


def flow(a, b):
    z, w = (a + b).flatten(0, 1), torch.linspace(0, 1, 16, device=DEVICE)
    for _ in range(2):
        z = z + w.cos() * torch.tanh(z @ w)[:, None]
    return z


def layer(a, b):
    return torch.tanh(a.cos() @ torch.eye(16, device=DEVICE).roll(1, 0) + a + b)


def block(a, b):
    return F.relu(F.group_norm(a[..., None], 2) + b[..., None])


FUNCTIONS = {  # with an op that has to run
    "norm": (lambda a, b: F.layer_norm(a + b, (16,)), "attention_norm_backward"),
    "norm of a sum of three": (lambda a, b: F.layer_norm(a + (b + 1), (16,)), "attention_norm_backward"),
    "norm of views": (lambda a, b: F.layer_norm(a.mT.mT + b.clone().view_as(a), (16,)), "attention_norm_backward"),
    "layer": (layer, "linear_backward"),
    "flow": (flow, "planar_flow_backward"),
    "block": (block, "conv_norm_backward"),
    "outside": (summed, None),
}


def test_the_one_copy_takes_the_place_of_autograds():
    a, b = (torch.randn(3, 8, 16, device=DEVICE, requires_grad=True) for _ in range(2))
    y = compiled(FUNCTIONS["norm"][0])(a, b)
    grad = torch.randn_like(y)
    names = ops_run(lambda: y.backward(grad))
    assert names.count("aten::stack") == 1 and {"aten::clone", "aten::zeros", "aten::new_empty_strided"}.isdisjoint(
        names
    )


def test_an_input_keeps_its_hook_and_its_views():
    def function(a, b):
        b.register_hook(lambda grad: grad * 1)
        return F.layer_norm(a + b, (16,)), a.transpose(0, 1)

    leaves = [torch.randn(1, 8, 16, device=DEVICE, requires_grad=True) for _ in range(2)]
    run = compiled(function)
    y, view = run(*leaves)
    y.sin().sum().backward()
    assert view.data_ptr() == leaves[0].data_ptr() and leaves[0].grad.data_ptr() != leaves[1].grad.data_ptr()
    torch.testing.assert_close(leaves[0].grad, leaves[1].grad)


@pytest.mark.parametrize("remainder", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(1, 8, 16), (3, 8, 16)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_three_passes_give_three_times_the_gradient(name, shape, remainder, own_registry):
    function, op = FUNCTIONS[name]
    calls = []
    replaces(summed, {"a": "*rows width", "b": "*rows width"})(lambda a, b: calls.append(1) or summed(a, b))
    values, run = torch.randn(2, *shape, device=DEVICE), compiled(function, {**ALWAYS, "remainder": remainder})

    def accumulated(call, passes=3):
        leaves = [x.clone().requires_grad_() for x in values]
        for _ in range(passes):
            call(*leaves).sin().sum().backward()
        return [x.grad for x in leaves]

    torch.testing.assert_close(accumulated(run), [3 * x for x in accumulated(function, 1)], atol=1e-4, rtol=1e-4)
    assert f"fusion::{op}" in ops_run(lambda: accumulated(run)) if op else calls
