"""A kernel op has no forward-mode derivative, and must not pass for a constant."""

import encoders
import pytest
import torch
from support import DEVICE, needs_cuda_build
from torch.autograd import forward_ad

from fusion_backend.runtime import launcher

ENCODER = encoders.Encoder((1, 3, 8), 2, 8, 1, dropout=0.1, device=DEVICE)


def kernel(x):
    return torch.ops.fusion.attention_norm_forward(x, x, None, None, 0.1, "float32")[0]


def composite(x):
    return torch.ops.fusion.attention_norm(x, x, None, None, 0.1, "float32")[0]


def in_a_list(x):
    flat = [each if each is None else each.detach() for each in ENCODER.flat]
    return torch.ops.fusion.attention_encoder([x[None]], flat, str(ENCODER.stack), ENCODER.seed)


def with_duals(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


def with_jvp(function, x):
    return torch.func.jvp(function, (x,), (torch.ones_like(x),))


def with_jacfwd(function, x):
    return torch.func.jacfwd(function)(x)


def in_an_outer_jvp(function, x):
    return with_jvp(lambda x: with_jvp(lambda y: function(x).sum() * y, x.detach())[1], x)


@pytest.mark.parametrize("function", [kernel, composite, in_a_list])
@pytest.mark.parametrize("differentiate", [with_duals, with_jvp, with_jacfwd, in_an_outer_jvp])
def test_a_tangent_is_refused(differentiate, function):
    x = torch.randn(3, 8, device=DEVICE)
    function(x)  # after which the launcher has a plan
    with pytest.raises(NotImplementedError, match=r"fusion::attention_\w+ has no forward-mode derivative"):
        differentiate(function, x)


def test_a_constant_may_pass_through_a_kernel():
    x, constant = torch.randn(2, 3, 8, device=DEVICE)
    expected = kernel(constant)
    torch.testing.assert_close(with_jvp(lambda x: x * kernel(constant), x)[1], expected)
    torch.testing.assert_close(with_duals(lambda x: forward_ad.unpack_dual(x * kernel(constant)).tangent, x), expected)
    torch.testing.assert_close(torch.func.grad(lambda x: (x * kernel(constant)).sum())(x), expected)


@needs_cuda_build
def test_the_launcher_refuses_a_tangent_before_it_needs_a_gpu():
    launcher.install("attention_norm_forward")
    op, cuda = torch.ops.fusion.attention_norm_forward.default, torch.DispatchKeySet(torch.DispatchKey.CUDA)
    with pytest.raises(NotImplementedError, match=r"has no forward-mode derivative"):
        with_duals(lambda x: op.redispatch(cuda, x, x, None, None, 0.1, "float32"), torch.randn(3, 8))
