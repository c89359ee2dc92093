"""Models with parts to swap, which the spellings, the look-alikes and the tests of the patterns share."""

import torch
import torch.nn.functional as F
from models import plain_step
from torch import nn


class Body(nn.Module):
    """`body(self, *inputs)` is the forward pass."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.body(self, *inputs)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


# Attention


class Model(Body):
    """Its gains and biases are moved off one and zero."""

    def __init__(self, body, **members):
        super().__init__(body, **members)
        with torch.no_grad():
            for parameter in (x for x in self.parameters() if x.dim() == 1):
                parameter.add_(0.3 * torch.randn_like(parameter))


sdpa = F.scaled_dot_product_attention


def qkv(queries=3, keys=5):
    return tuple(torch.randn(6, 4, count, 8) for count in (queries, keys, keys))


def encoder(layers=2, width=32, heads=4, hidden=48, **options):
    options = {"dropout": 0.0, "batch_first": True, **options}
    return nn.ModuleList(nn.TransformerEncoderLayer(width, heads, hidden, **options) for _ in range(layers))


def through(self, x, *masks):
    for layer in self.layers:
        x = layer(x, *masks)
    return x


# Convolutions and norms


class ConvBlock(Body):
    """Has a convolution, a batch norm and a group norm, which `layers` may replace."""

    def __init__(self, body, **layers):
        usual = {"conv": nn.Conv2d(4, 8, 3, padding=1), "bn": nn.BatchNorm2d(8), "gn": nn.GroupNorm(2, 8)}
        super().__init__(body, **usual | layers)
        for parameter in self.parameters():
            if parameter.dim() == 1:
                nn.init.normal_(parameter)


def images(*shape):
    return (torch.randn(shape or (3, 4, 8, 10)),)


def whole(m, x):
    return m.gn(F.max_pool2d(m.bn(m.conv(x)).tanh(), 2))


def library_block(body):
    layers = {
        "next": nn.Conv2d(8, 8, 3, padding=1),
        "down": nn.Conv2d(4, 8, 1, bias=False),
        "bn2": nn.BatchNorm2d(8),
        "prelu": nn.PReLU(8),
        "one_slope": nn.PReLU(),
        "instance": nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
    }
    return ConvBlock(body, **layers)


def block_inputs():
    """Images for the convolution, images like its result, and a time embedding."""
    return *images(), torch.randn(3, 8, 8, 10), torch.randn(3, 8)


def downsampling(m, x, y, t):
    out = m.bn(m.conv(x))
    out += m.bn2(m.down(x))
    return out.relu_()


# Linear layers


class Net(Body):
    """Has two layers, 6 → 10 → 4, and any further parameters of the given shapes."""

    def __init__(self, body, **shapes):
        super().__init__(body, first=nn.Linear(6, 10), second=nn.Linear(10, 4))
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(0.5 * torch.randn(shape)))


def skip_connection(join):
    return Net(lambda net, x: F.linear(join(net.first(x).relu(), x), net.w).tanh(), w=(4, 16))


# Planar flows. The model is in models.py.


def path(z, steps):
    zs, terms = [], []
    for step in steps:
        z, term = step(z)
        zs.append(z)
        terms.append(term)
    return zs, terms


def feeds_a_later_direction(z, steps):
    zs, _ = path(z, steps[:3])
    return plain_step(zs[2], steps[3].w, zs[1].mean(0), steps[3].b)[0]


# VAEs


def divergence(mean, logvar):
    return -0.5 * (1 + logvar - mean.pow(2) - logvar.exp())


def usual_sample(mean, logvar):
    return mean + (0.5 * logvar).exp() * torch.randn_like(mean)


def usual_loss(m, y, x, mean, logvar):
    return F.mse_loss(y, x) + divergence(mean, logvar).mean()


class SmallVae(nn.Module):
    def __init__(self, sample=usual_sample, loss=usual_loss, hidden=16):
        super().__init__()
        self.sample, self.loss = sample, loss
        self.encode = nn.Sequential(nn.Linear(12, hidden), nn.Tanh())
        self.mean, self.logvar = nn.Linear(hidden, 5), nn.Linear(hidden, 5)
        self.decode = nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 12))
        self.log_sigma = nn.Parameter(torch.tensor(0.2))
        self.register_buffer("weights", torch.rand(12))

    def forward(self, x):
        h = self.encode(x)
        mean, logvar = self.mean(h), self.logvar(h)
        return self.loss(self, self.decode(self.sample(mean, logvar)), x, mean, logvar)


def pixels():
    return [torch.rand(9, 12)]


def on_heads(loss):
    """Of two heads and a target, with no sample."""
    return SmallVae(lambda mean, logvar: mean, lambda m, y, x, mean, logvar: loss(mean, logvar, x[:, :5]))
