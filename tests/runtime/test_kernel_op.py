"""An outside op keeps PyTorch's rules for custom ops on every device, whatever its reference does."""

import torch
from support import compiled

from fusion_backend.pattern import Gpu, differentiable_op, kernel_op
from fusion_backend.runtime import driver


def layer(x, w):
    return torch.tanh(x @ w)


def zero(x):
    x.zero_()


def no_launches(gpu, outputs, *arguments):
    return []


LAYER = differentiable_op(
    "test_layer(Tensor x, Tensor w) -> Tensor",
    fake=lambda x, w: x.new_empty(len(x), w.shape[1]),
    reference=layer,
    plan=no_launches,
)
NEGATED = kernel_op(
    "test_negated(Tensor x) -> Tensor", fake=lambda x: x.new_empty(x.shape), reference=torch.neg, plan=no_launches
)
ZERO = kernel_op("test_zero(Tensor(a!) x) -> ()", fake=lambda x: None, reference=zero, plan=no_launches)


def test_autocast_reaches_neither_pass():
    x, w = (torch.randn(16, 16, requires_grad=True) for _ in range(2))
    with torch.autocast("cpu", torch.bfloat16):
        y = compiled(lambda x, w: LAYER(x, w))(x, w)
        found = y, *torch.autograd.grad(y.sum(), (x, w))
    torch.testing.assert_close(found, (y := layer(x, w), *torch.autograd.grad(y.sum(), (x, w))))


def test_a_result_has_the_fakes_strides():
    x = torch.randn(8, 5).T
    assert NEGATED(x).is_contiguous() and NEGATED(x).equal(-x)
    torch.library.opcheck(NEGATED, (x,))


def test_an_op_may_only_write(monkeypatch):
    x = torch.ones(3)
    assert ZERO(x) is None and not x.any()
    monkeypatch.setattr(Gpu, "of", lambda index: Gpu(90, 132, 227 << 10))
    monkeypatch.setattr(driver, "primary_context", lambda index: 7)
    assert torch.ops.fusion_plan.test_zero(x) == ([], [7, 0, 0])  # the context, no results and no launches
