"""What the conv_norm family refuses, and the strides, dtypes and copies around its ops."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from expectations import chains, check
from fusion_patterns.conv_norm import pattern
from scaffolds import ConvBlock, block_inputs, downsampling, images, library_block, whole
from support import DEVICE, check_agrees, compiled, forward_ops, ops_run, report_on
from torch import nn

pytestmark = [pytest.mark.sampled(4), pytest.mark.usefixtures("eagers_noise_and_precision")]


def test_dynamic_sizes_fuse_and_compile_once():
    check(ConvBlock(whole), images(5, 4, 9, 12), chains(1), dynamic=True, batches=(5, 3))
    model = ConvBlock(whole).to(DEVICE).eval()
    run = compiled(model, dynamic=True)
    run(torch.randn(3, 4, 10, 12, device=DEVICE))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(7, 4, 16, 6, device=DEVICE)
        torch.testing.assert_close(run(x), model(x), atol=1e-4, rtol=1e-4)


def test_float64_is_refused():
    model, inputs = ConvBlock(whole).double(), (images()[0].double(),)
    report = report_on(model, inputs)
    assert not report.matches and "float64" in report.misses[0].reason


def test_a_convolution_with_only_an_activation_is_no_near_miss():
    report = report_on(ConvBlock(lambda m, x: m.conv(x).relu()), images())
    assert not report.matches and not report.misses


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_next_convolution_keeps_its_strides_with_dynamic_sizes(layout):
    def body(m, x):
        return m.next(F.max_pool2d(m.bn(m.conv(x)), 2))

    model, x = ConvBlock(body, next=nn.Conv2d(8, 6, 3)).to(DEVICE, memory_format=layout), images()[0].to(DEVICE)
    assert "fusion::conv_norm_forward" in forward_ops(model, (x,), dynamic=True)
    assert compiled(model, dynamic=True)(x).stride() == model(x).stride()


def test_blocks_hand_on_their_images_without_a_copy():
    def copies(blocks):
        layers = [layer for _ in range(blocks) for layer in (nn.Conv2d(4, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.ReLU())]
        with torch.no_grad():
            names = forward_ops(nn.Sequential(*layers).eval(), images())
        assert names.count("fusion::conv_norm_forward") == blocks
        return names.count("aten::clone")

    assert copies(3) == copies(1)


@pytest.mark.parametrize("follower", [nn.Identity(), nn.BatchNorm2d(6)], ids=["plain", "fused"])
def test_under_autocast_the_next_convolution_gets_its_dtype(follower):
    def body(m, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return m.follower(m.next(F.silu(m.gn(m.conv(x)).float())))

    model = ConvBlock(body, next=nn.Conv2d(8, 6, 1), follower=follower).to(DEVICE)
    with mock.patch.object(pattern, "to_text", wraps=pattern.to_text) as spy:
        forward_ops(model, images())
    assert spy.call_args_list[0].args[0][-1].dtype == torch.bfloat16
    with torch.autocast(DEVICE, torch.bfloat16):
        x = images()[0].to(DEVICE)
        torch.testing.assert_close(compiled(model)(x), model(x), atol=0.1, rtol=0.05)


def test_hooks_may_change_the_layout_of_saved_tensors():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        check_agrees(ConvBlock(whole), images())


def test_without_cudnn():
    with torch.backends.cudnn.flags(enabled=False):
        check(ConvBlock(whole), images(), chains(1))


def test_the_backward_pass_can_run_twice():
    model, x = ConvBlock(whole).to(DEVICE), images()[0].to(DEVICE).requires_grad_()
    loss, grads = compiled(model)(x).square().sum(), []
    names = ops_run(lambda: grads.extend(torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)))
    assert names.count("fusion::conv_norm_backward") == 4
    torch.testing.assert_close(*grads)


def written_skip(m, x, y, t):
    skip = m.bn(m.conv(x))
    pooled = F.avg_pool2d(skip, 2)
    skip[:, 0] = 0
    return m.next(skip), pooled


def test_a_write_to_the_skip_reaches_the_next_convolution():
    assert "avg_pool2d" in report_on(library_block(written_skip), block_inputs()).matches[0].summary
    check_agrees(library_block(written_skip), block_inputs(), grad=False)


def test_a_residual_from_another_chain_is_not_copied():
    def copies(body):
        with torch.no_grad():
            return forward_ops(library_block(body), block_inputs()).count("aten::clone")

    assert copies(downsampling) == copies(lambda m, x, y, t: (m.bn(m.conv(x)) + y, m.bn2(m.down(x))))
