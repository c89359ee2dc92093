"""Ways in which people write convolution, batch norm, tanh, 2x2 max pool and group norm."""

import torch
import torch.nn.functional as F
from casebook import case, entry, variants
from expectations import chains
from scaffolds import ConvBlock, block_inputs, downsampling, images, library_block, whole
from support import ALWAYS
from torch import nn


def trained(model):
    """Moves the norms' parameters and statistics off their initial ones and zeros."""
    for layer in model.modules():
        if isinstance(layer, (nn.BatchNorm2d, nn.GroupNorm)) and layer.affine:
            nn.init.uniform_(layer.weight, 0.5, 1.2)
            nn.init.normal_(layer.bias, std=0.2)
        if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
            layer.running_mean.normal_(std=0.2)
            layer.running_var.uniform_(0.5, 1.5)
    return model


@case(fuses="conv_norm", grad=False)
def inference_with_running_statistics():
    """The block is in eval mode, and no gradients are wanted."""
    model = nn.Sequential(
        nn.ConvTranspose2d(8, 16, 4, stride=2, padding=1),
        nn.BatchNorm2d(16),
        nn.Tanh(),
        nn.MaxPool2d(2, 2),
        nn.GroupNorm(4, 16),
    )
    return trained(model).eval(), (torch.randn(2, 8, 8, 8),)


@case(fuses="conv_norm")
def batch_statistics_only():
    """The batch norm keeps no running statistics, and the convolution pads to the same size."""
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding="same"),
        nn.BatchNorm2d(8, track_running_stats=False),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.GroupNorm(2, 8),
    )
    return trained(model), (torch.randn(5, 3, 12, 12),)


class PoolThenSquash(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 10, 5)
        self.bn = nn.BatchNorm2d(10)
        self.gn = nn.GroupNorm(5, 10)

    def forward(self, image):
        pooled = F.max_pool2d(self.bn(self.conv(image)), 2)
        return self.gn(torch.tanh(pooled))


@case(fuses="conv_norm")
def pool_before_tanh():
    """The activation follows the pool, as in many digit classifiers."""
    return trained(PoolThenSquash()), (torch.randn(4, 1, 16, 16),)


@case(fuses="conv_norm")
def doubling_with_output_padding():
    """A 3x3 kernel doubles the size through output_padding, and the stages are nested."""
    decode = nn.Sequential(
        nn.ConvTranspose2d(16, 8, kernel_size=3, stride=2, padding=1, output_padding=1),
        nn.BatchNorm2d(8, eps=1e-3, momentum=0.01),
        nn.Tanh(),
    )
    model = nn.Sequential(decode, nn.Sequential(nn.MaxPool2d(2), nn.GroupNorm(2, 8, eps=1e-6)))
    return trained(model), (torch.randn(4, 16, 5, 5),)


@case(fuses="conv_norm")
def channels_last_model_and_input():
    """Weights and input have both been converted to the channels-last format."""
    model = nn.Sequential(
        nn.ConvTranspose2d(8, 32, 4, 2, 1),
        nn.BatchNorm2d(32),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.GroupNorm(8, 32),
    )
    x = torch.randn(3, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    return trained(model).to(memory_format=torch.channels_last), (x,)


class TwoStageClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        stages = []
        for fan_in, fan_out in ((3, 8), (8, 16)):
            stages += [nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.BatchNorm2d(fan_out)]
            stages += [nn.Tanh(), nn.MaxPool2d(2, 2), nn.GroupNorm(4, fan_out)]
        self.features = nn.Sequential(*stages)
        self.scores = nn.Linear(16 * 3 * 3, 10)

    def forward(self, image):
        maps = self.features(image)
        return self.scores(maps.view(maps.size(0), -1))


@case(fuses="conv_norm")
def two_blocks_and_a_head():
    """The block occurs twice with plain convolutions, and the second result is viewed flat."""
    return trained(TwoStageClassifier()), (torch.randn(4, 3, 12, 12),)


class SizedUpsampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(8, 6, 3, stride=2, padding=1)
        self.bn = nn.BatchNorm2d(6)
        self.pool = nn.MaxPool2d(2)
        self.layer_norm = nn.GroupNorm(1, 6)

    def forward(self, x):
        x = self.up(x, output_size=(2 * x.size(2), 2 * x.size(3)))
        return self.layer_norm(self.pool(self.bn(x).tanh()))


@case(fuses="conv_norm")
def output_size_and_a_single_group():
    """The output size is asked for at the call, tanh is a method, and there is one group."""
    return trained(SizedUpsampler()), (torch.randn(4, 8, 4, 6),)


class OptionalDropout(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.conv = nn.ConvTranspose2d(5, 12, 3)
        self.bn = nn.BatchNorm2d(12)
        self.drop = nn.Dropout2d(rate)
        self.per_channel = nn.GroupNorm(12, 12)

    def forward(self, x):
        x = self.bn(self.conv(x)).tanh_()
        return self.per_channel(F.max_pool2d(self.drop(x), (2, 2)))


@case(fuses="conv_norm")
def in_place_tanh_and_a_group_per_channel():
    """Tanh works in place, a dropout of zero precedes the pool, and each channel is a group."""
    return trained(OptionalDropout()), (torch.randn(4, 5, 8, 8),)


def functional(m, x):
    x = torch.convolution(x, m.conv.weight, m.conv.bias, [1], [1], [1], False, [0], 1)
    x = F.batch_norm(x, m.bn.running_mean, m.bn.running_var, m.bn.weight, None, training=True, momentum=0.3)
    return F.group_norm(torch.max_pool2d(F.tanh(x), [2]), 4, m.gn.weight)


def with_unused_indices(m, x):
    pooled, _ = F.max_pool2d(m.bn(m.conv(x)).relu_(), 2, return_indices=True)
    return pooled


def with_its_own_bias(m, x):
    return m.bn(F.conv2d(x, m.conv.weight) + m.conv.bias.view(1, -1, 1, 1)).relu()


def shape_of_an_inner_value(m, x):
    y = m.bn(m.conv(x))
    return F.max_pool2d(y, 2), torch.ones_like(y)


def swish(x):
    return x * torch.sigmoid(x)


BODIES = {
    "vgg": lambda m, x: F.max_pool2d(F.relu(m.bn(m.conv(x)), inplace=True), 2),
    "dcgan": lambda m, x: F.leaky_relu(m.bn(m.conv(x)), 0.2),
    "diffusion": lambda m, x: swish(m.gn(m.conv(x))),
    "lenet": lambda m, x: F.max_pool2d(m.conv(x), 2).relu(),
    "activation before the norm": lambda m, x: F.avg_pool2d(m.bn(m.conv(x).relu()), 2),
    "norm after the pool": lambda m, x: m.bn(F.max_pool2d(F.elu(m.conv(x)), (2, 1))),
    "group norm before the pool": lambda m, x: F.max_pool2d(m.gn(m.conv(x)).relu(), 3, ceil_mode=True),
    "two group norms": lambda m, x: F.group_norm(m.gn(m.conv(x)).tanh(), 1),
    "two pools": lambda m, x: F.avg_pool2d(F.max_pool2d(m.bn(m.conv(x)), 2), 2, ceil_mode=True),
    "instance norm": lambda m, x: F.instance_norm(m.conv(x), weight=m.gn.weight).relu(),
    "tanh from a sigmoid": lambda m, x: m.gn(F.max_pool2d(2 * torch.sigmoid(2 * m.bn(m.conv(x))) - 1, 2)),
    "a falling activation": lambda m, x: F.max_pool2d(-1.5 * m.bn(m.conv(x)).tanh(), 2),
    "a mask": lambda m, x: F.max_pool2d(torch.where((y := m.bn(m.conv(x))) > 0, y, torch.zeros_like(y)), 2),
    "copies": lambda m, x: m.gn(F.max_pool2d(m.bn(m.conv(x).clone()).contiguous().tanh().to(x.dtype), 2)),
    "adaptive": lambda m, x: F.adaptive_avg_pool2d(F.adaptive_max_pool2d(m.bn(m.conv(x)), (4, 5)), (4, 1)),
    "native": lambda m, x: torch.native_batch_norm(m.conv(x), m.bn.weight, m.bn.bias, None, None, True, 0.1, 1e-5)[0],
    "functional": functional,
    "unused indices": with_unused_indices,
    "its own bias": with_its_own_bias,
    "shape of an inner value": shape_of_an_inner_value,
}


@variants(BODIES, chains(1), exact=True)
def one_chain(body):
    return ConvBlock(body), images()


LAYERS = {
    "no bias, no affine": {
        "conv": nn.Conv2d(4, 8, 1, bias=False),
        "bn": nn.BatchNorm2d(8, affine=False),
        "gn": nn.GroupNorm(2, 8, affine=False),
    },
    "depthwise, reflected": {"conv": nn.Conv2d(4, 8, 3, padding=2, dilation=2, groups=4, padding_mode="reflect")},
    "transposed with stride 1": {"conv": nn.ConvTranspose2d(4, 8, (3, 4), padding=(1, 1))},
    "transposed and cropped": {"conv": nn.ConvTranspose2d(4, 8, 2, padding=2)},
    "synchronised": {"bn": nn.SyncBatchNorm(8)},
    "frozen": {"conv": nn.Conv2d(4, 8, 3).requires_grad_(False), "bn": nn.BatchNorm2d(8).requires_grad_(False).eval()},
}


@variants(LAYERS, chains(1), exact=True)
def other_layers(members):
    return ConvBlock(whole, **members), images()


@variants([(1, 4, 2, 2), (2, 4, 3, 2), (2, 4, 2, 9)], chains(1), exact=True)
def sizes_of_one(shape):
    return ConvBlock(whole), images(*shape)


@variants(
    {
        f"{name}, {dtype}": entry(BODIES[name], dtype)
        for name in ("diffusion", "dcgan")
        for dtype in (torch.float16, torch.bfloat16)
    },
    chains(1),
    exact=True,
)
def half_precision(body, dtype):
    return ConvBlock(body).to(dtype), (images()[0].to(dtype),)


# Blocks as libraries write them: residuals, time embeddings, skips, PReLU and sliding pools.


def in_place(m, x, y, t):
    out = m.bn(m.conv(x))
    out += y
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


BLOCKS = {
    "residual in place": entry(in_place, expects=chains(1)),
    "downsampling": entry(downsampling, expects=chains(2)),
    "two residual blocks": entry(two_residual_blocks, expects=chains(2)),
    "a gate": entry(lambda m, x, y, t: m.bn(m.conv(x)).tanh() * y, expects=chains(1)),
    "a residual that only decides": entry(
        lambda m, x, y, t: torch.where((z := m.bn(m.conv(x))) > y, z, 0.0), expects=chains(1)
    ),
    "its own input as the residual": entry(lambda m, x, y, t: (m.bn(y) + y).relu(), expects=chains(1)),
    "a residual after the pool": entry(
        lambda m, x, y, t: F.max_pool2d(m.bn(m.conv(x)), 2) + y[..., ::2, ::2], expects=chains(1)
    ),
    "group norm first": entry(lambda m, x, y, t: F.silu(m.gn(y)), expects=chains(1)),
    "batch norm first, with a pool": entry(lambda m, x, y, t: F.avg_pool2d(m.bn(y).relu(), 2), expects=chains(1)),
    "time embedding": entry(lambda m, x, y, t: F.silu(m.gn(t[..., None, None] + y)), expects=chains(1)),
    "diffusers": entry(diffusers, expects=chains(2)),
    "u-net": entry(u_net, expects=chains(1)),
    "returned skip": entry(returned_skip, expects=chains(1)),
    "prelu": entry(lambda m, x, y, t: F.max_pool2d(m.prelu(m.bn(m.conv(x))), 2), expects=chains(1)),
    "one slope after a residual": entry(lambda m, x, y, t: m.one_slope(m.bn(m.conv(x)) + y), expects=chains(1)),
    "instance norm with running statistics": entry(lambda m, x, y, t: m.instance(m.conv(x)).relu(), expects=chains(1)),
    "instance norm and prelu": entry(lambda m, x, y, t: m.prelu(m.instance(m.conv(x))), expects=chains(1)),
    "resnet stem": entry(lambda m, x, y, t: F.max_pool2d(m.bn(m.conv(x)).relu_(), 3, 2, 1), expects=chains(1)),
    "alexnet": entry(lambda m, x, y, t: F.max_pool2d(m.conv(x).relu_(), 3, 2), expects=chains(1)),
    "googlenet": entry(
        lambda m, x, y, t: F.max_pool2d(m.bn(m.conv(x)), 3, 2, ceil_mode=True).tanh(), expects=chains(1)
    ),
    "padded average": entry(
        lambda m, x, y, t: F.avg_pool2d(m.gn(m.conv(x)), 3, 1, 1, count_include_pad=False), expects=chains(1)
    ),
}


def blocks(*names):
    return {name: BLOCKS[name] for name in names}


@variants(BLOCKS, exact=True, one_in=6)
def block(body):
    return library_block(body), block_inputs()


@variants(blocks("downsampling", "instance norm with running statistics", "u-net", "resnet stem"), exact=True, one_in=6)
def block_in_eval_mode_and_channels_last(body):
    *tensors, t = block_inputs()
    inputs = *(x.to(memory_format=torch.channels_last) for x in tensors), t
    return library_block(body).eval().to(memory_format=torch.channels_last), inputs


@variants(
    blocks("downsampling", "diffusers", "returned skip", "googlenet"),
    dynamic=True,
    batches=(3, 2),
    exact=True,
    one_in=6,
)
def block_with_dynamic_sizes(body):
    return library_block(body), block_inputs()


@variants(
    ["downsampling", "diffusers", "u-net", "instance norm and prelu", "resnet stem"],
    options=ALWAYS | {"remainder": "inductor"},
    exact=True,
    slow=True,
)
def block_under_inductor(name):
    return library_block(*BLOCKS[name].arguments), block_inputs()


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


@variants(list(OTHER_DIMENSIONS), chains(1), exact=True, one_in=6)
def other_dimensions(name):
    size = (21,) if name.startswith("1-D") else (5, 6, 7)
    return nn.Sequential(*OTHER_DIMENSIONS[name]()), images(3, 4, *size)
