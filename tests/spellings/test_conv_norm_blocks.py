"""Norm blocks as libraries write them: residuals, time embeddings, skips, PReLU, sliding pools, 1-D and 3-D."""

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, check_agrees, forward_ops, report_on
from test_conv_norm_spellings import Block, check_fuses_whole, exact_convolutions, images  # noqa: F401
from torch import nn

pytestmark = pytest.mark.sampled(6)

CHANNELS_LAST = torch.channels_last


def block(body):
    layers = {
        "next": nn.Conv2d(8, 8, 3, padding=1),
        "down": nn.Conv2d(4, 8, 1, bias=False),
        "bn2": nn.BatchNorm2d(8),
        "prelu": nn.PReLU(8),
        "one_slope": nn.PReLU(),
        "instance": nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
    }
    return Block(body, **layers)


def inputs():
    """Images for the convolution, images like its result, and a time embedding."""
    return *images(), torch.randn(3, 8, 8, 10), torch.randn(3, 8)


def in_place(m, x, y, t):
    out = m.bn(m.conv(x))
    out += y
    return out.relu_()


def downsampling(m, x, y, t):
    out = m.bn(m.conv(x))
    out += m.bn2(m.down(x))
    return out.relu_()


def two_residual_blocks(m, x, y, t):
    y = (m.bn(m.conv(x)) + y).relu()
    return (y + m.bn2(m.next(y))).relu()


def diffusers(m, x, y, t):
    h = m.next(F.silu(m.gn(y))) + t[:, :, None, None]
    return y + m.next(F.silu(m.gn(h)))


def u_net(m, x, y, t):
    skip = m.bn(m.conv(x)).relu_()
    return torch.cat([F.interpolate(m.next(F.max_pool2d(skip, 2)), scale_factor=2), skip], 1)


def returned_skip(m, x, y, t):
    skip = F.silu(m.gn(m.conv(x)))
    return skip, F.avg_pool2d(skip, 3)


def written_skip(m, x, y, t):
    skip = m.bn(m.conv(x))
    pooled = F.avg_pool2d(skip, 2)
    skip[:, 0] = 0
    return m.next(skip), pooled


BLOCKS = {  # with the number of chains
    "residual in place": (in_place, 1),
    "downsampling": (downsampling, 2),
    "two residual blocks": (two_residual_blocks, 2),
    "a gate": (lambda m, x, y, t: m.bn(m.conv(x)).tanh() * y, 1),
    "a residual that only decides": (lambda m, x, y, t: torch.where((z := m.bn(m.conv(x))) > y, z, 0.0), 1),
    "its own input as the residual": (lambda m, x, y, t: (m.bn(y) + y).relu(), 1),
    "a residual after the pool": (lambda m, x, y, t: F.max_pool2d(m.bn(m.conv(x)), 2) + y[..., ::2, ::2], 1),
    "group norm first": (lambda m, x, y, t: F.silu(m.gn(y)), 1),
    "batch norm first, with a pool": (lambda m, x, y, t: F.avg_pool2d(m.bn(y).relu(), 2), 1),
    "time embedding": (lambda m, x, y, t: F.silu(m.gn(t[..., None, None] + y)), 1),
    "diffusers": (diffusers, 2),
    "u-net": (u_net, 1),
    "returned skip": (returned_skip, 1),
    "prelu": (lambda m, x, y, t: F.max_pool2d(m.prelu(m.bn(m.conv(x))), 2), 1),
    "one slope after a residual": (lambda m, x, y, t: m.one_slope(m.bn(m.conv(x)) + y), 1),
    "instance norm with running statistics": (lambda m, x, y, t: m.instance(m.conv(x)).relu(), 1),
    "instance norm and prelu": (lambda m, x, y, t: m.prelu(m.instance(m.conv(x))), 1),
    "resnet stem": (lambda m, x, y, t: F.max_pool2d(m.bn(m.conv(x)).relu_(), 3, 2, 1), 1),
    "alexnet": (lambda m, x, y, t: F.max_pool2d(m.conv(x).relu_(), 3, 2), 1),
    "googlenet": (lambda m, x, y, t: F.max_pool2d(m.bn(m.conv(x)), 3, 2, ceil_mode=True).tanh(), 1),
    "padded average": (lambda m, x, y, t: F.avg_pool2d(m.gn(m.conv(x)), 3, 1, 1, count_include_pad=False), 1),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_fuse(name):
    body, matches = BLOCKS[name]
    check_fuses_whole(block(body), inputs(), matches)


@pytest.mark.parametrize("name", ["downsampling", "instance norm with running statistics", "u-net", "resnet stem"])
def test_blocks_fuse_in_eval_mode_and_channels_last(name):
    body, matches = BLOCKS[name]
    *tensors, t = inputs()
    given = *(x.to(memory_format=CHANNELS_LAST) for x in tensors), t
    check_fuses_whole(block(body).eval().to(memory_format=CHANNELS_LAST), given, matches)


@pytest.mark.parametrize("name", ["downsampling", "diffusers", "returned skip", "googlenet"])
def test_blocks_fuse_with_dynamic_sizes(name):
    body, matches = BLOCKS[name]
    check_fuses_whole(block(body), inputs(), matches, dynamic=True, batches=(3, 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["downsampling", "diffusers", "u-net", "instance norm and prelu", "resnet stem"])
def test_blocks_agree_under_inductor(name):
    check_agrees(block(BLOCKS[name][0]), inputs(), options=ALWAYS | {"remainder": "inductor"})


def test_a_write_to_the_skip_reaches_the_next_convolution():
    assert "avg_pool2d" in report_on(block(written_skip), inputs()).matches[0].summary
    check_agrees(block(written_skip), inputs(), grad=False)


def test_a_residual_from_another_chain_is_not_copied():
    def copies(body):
        with torch.no_grad():
            return forward_ops(block(body), inputs()).count("aten::clone")

    assert copies(downsampling) == copies(lambda m, x, y, t: (m.bn(m.conv(x)) + y, m.bn2(m.down(x))))


OTHER_DIMENSIONS = {
    "1-D": lambda: [
        nn.Conv1d(4, 8, 3, 2, 1),
        nn.BatchNorm1d(8),
        nn.PReLU(8),
        nn.MaxPool1d(3, 2, 1),
        nn.Conv1d(8, 2, 1),
    ],
    "1-D, transposed": lambda: [nn.ConvTranspose1d(4, 8, 3, 2, 1, 1), nn.InstanceNorm1d(8), nn.AvgPool1d(2)],
    "1-D, same size": lambda: [nn.Conv1d(4, 8, 3, padding="same"), nn.GroupNorm(2, 8), nn.SiLU()],
    "3-D": lambda: [nn.Conv3d(4, 8, 2), nn.BatchNorm3d(8), nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(8, 2, 1)],
    "3-D, transposed": lambda: [nn.ConvTranspose3d(4, 8, 2), nn.InstanceNorm3d(8, affine=True), nn.PReLU()],
    "3-D, norm first": lambda: [nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool3d((1, 2, 2), ceil_mode=True)],
}


@pytest.mark.parametrize("name", OTHER_DIMENSIONS)
def test_other_dimensions_fuse(name):
    size = (21,) if name.startswith("1-D") else (5, 6, 7)
    check_fuses_whole(nn.Sequential(*OTHER_DIMENSIONS[name]()), images(3, 4, *size))


def skip_into_a_sliding_pool(m, x, y, t):
    skip = m.bn(m.conv(x))
    return skip, F.max_pool2d(skip, 3, 2, 1)


def skip_that_comes_back(m, x, y, t):
    skip = m.bn(m.conv(x))
    return F.max_pool2d(skip, 2) + skip[..., ::2, ::2]


def skip_written_before_the_pool(m, x, y, t):
    skip = m.bn(m.conv(x))
    skip[:, 0].zero_()
    return F.max_pool2d(skip, 2)


def residual_written_later(m, x, y, t):
    y = y * 2
    out = m.bn(m.conv(x)) + y
    y[:, 0] = 0
    return out, y


def pooled_without_a_gradient(m, x, y, t):
    skip = m.bn(m.conv(x))
    return skip, F.max_pool2d(skip, 2).sqrt().detach()


LOOK_ALIKES = {  # with the calls that fuse, and the reason for the rest
    "one for each column": (lambda m, x, y, t: m.bn(m.conv(x[..., :8])) * m.prelu.weight, "batch_norm", "neither"),
    "two residuals": (lambda m, x, y, t: m.bn(m.conv(x)) * y + y.flip(0), "batch_norm → mul", "a second tensor"),
    "a mask": (lambda m, x, y, t: m.bn(m.conv(x)) * (y > 0), "batch_norm", "torch.bool"),
    "an embedding after the norm": (lambda m, x, y, t: m.gn(m.conv(x)) + t[..., None, None], "group_norm", "neither"),
    "a pool after a residual": (lambda m, x, y, t: F.max_pool2d(m.bn(m.conv(x)) + y, 2), "batch_norm → add", "after a"),
    "a skip into a sliding pool": (skip_into_a_sliding_pool, "batch_norm", "also used elsewhere"),
    "a skip that comes back": (skip_that_comes_back, "batch_norm → max_pool2d", "cannot run until"),
    "a skip written before the pool": (skip_written_before_the_pool, "batch_norm", "cannot run until"),
    "a pool without a gradient": (pooled_without_a_gradient, "batch_norm", "not what follows it"),
    "a residual written later": (residual_written_later, "batch_norm", "the backward pass would need"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_end_the_chain(name):
    body, calls, reason = LOOK_ALIKES[name]
    report = report_on(block(body), inputs())
    assert [match.summary.partition(",")[0] for match in report.matches] == [f"conv2d → {calls}"], report
    assert [reason in miss.reason for miss in report.misses] == [True], report
    check_agrees(block(body), inputs())


def test_a_batch_norm_takes_no_time_embedding():
    model = block(lambda m, x, y, t: m.bn(m.conv(x) + t[..., None, None]).relu())
    report = report_on(model, inputs())
    assert [match.summary.partition(",")[0] for match in report.matches] == ["batch_norm → relu"], report
    assert "only a group norm" in report.misses[0].reason
    check_agrees(model, inputs())


def test_a_2d_pool_over_1d_images_is_left_out():
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.MaxPool2d(2))
    assert "only batches of images" in report_on(model, images(3, 4, 12)).misses[0].reason
    check_agrees(model, images(3, 4, 12))
