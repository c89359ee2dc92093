"""Ways in which people write linear + bias + activation, and chains of them."""

import numpy as np
import torch
import torch.nn.functional as F
from casebook import case, entry, variant, variants
from expectations import LINEAR, ONE_NETWORK, only_views, runs
from scaffolds import Net, skip_connection
from support import DEVICE
from torch import nn


def weight(rows, columns):
    return nn.Parameter(torch.randn(rows, columns) / (rows * columns) ** 0.25)


def bias(*shape):
    return nn.Parameter(0.3 * torch.randn(shape))


class BareMatrices(nn.Module):
    def __init__(self):
        super().__init__()
        self.w_in, self.b_in = weight(20, 32), bias(32)
        self.w_out, self.b_out = weight(32, 12), bias(12)

    def forward(self, x):
        hidden = torch.relu(x @ self.w_in + self.b_in)
        return torch.sigmoid(hidden @ self.w_out + self.b_out)


@case(fuses="linear")
def matmul_operator_plus_bias():
    """The weights are stored as (in, out), and the bias is an addition of its own."""
    return BareMatrices(), (torch.randn(16, 20),)


class ClampedProducts(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = weight(40, 24)
        self.outer = weight(24, 6)

    def forward(self, x):
        hidden = x.mm(self.inner)
        return hidden.clamp(min=0).mm(self.outer)


@case(fuses="linear")
def mm_and_clamp_without_bias():
    """ReLU is a clamp at zero, and neither product has a bias."""
    return ClampedProducts(), (torch.randn(16, 40),)


@case(fuses="linear")
def token_mlp_with_placeholders():
    """A 3-D input passes GELU, a dropout of zero and an Identity that stands for a norm."""
    model = nn.Sequential(
        nn.Linear(24, 96),
        nn.GELU(),
        nn.Dropout(0.0),
        nn.Identity(),
        nn.Linear(96, 24),
        nn.Dropout(0.0),
    )
    return model, (torch.randn(4, 7, 24),)


class HandmadeSwish(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.ModuleList([nn.Linear(14, 48), nn.Linear(48, 48)])
        self.last = nn.Linear(48, 4)

    def forward(self, x):
        for layer in self.hidden:
            x = layer(x)
            x = x * torch.sigmoid(x)
        return self.last(x)


@case(fuses="linear")
def swish_written_as_a_product():
    """The activation is two operators, and both read the linear's result."""
    return HandmadeSwish(), (torch.randn(16, 14),)


@case(fuses="linear")
def leaky_discriminator():
    """In-place leaky ReLUs of slope 0.2 lead to a single sigmoid unit."""
    model = nn.Sequential(
        nn.Flatten(),
        nn.Linear(64, 64),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Linear(64, 32),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Linear(32, 1),
        nn.Sigmoid(),
    )
    return model, (torch.randn(16, 1, 8, 8),)


class FunctionalField(nn.Module):
    def __init__(self, widths=(2, 20, 20, 20, 1)):
        super().__init__()
        self.weights = nn.ParameterList(weight(n, m) for m, n in zip(widths, widths[1:]))
        self.biases = nn.ParameterList(bias(n) for n in widths[1:])

    def forward(self, position, time):
        x = torch.cat([position, time], dim=1)
        for i in range(len(self.weights) - 1):
            x = torch.tanh(F.linear(x, self.weights[i], self.biases[i]))
        return F.linear(x, self.weights[-1], self.biases[-1])


@case(fuses="linear")
def functional_tanh_network():
    """F.linear reads from parameter lists; the chain starts two wide and ends one wide."""
    return FunctionalField(), (torch.randn(50, 1), torch.rand(50, 1))


class TransposedDense(nn.Module):
    def __init__(self, fan_in, fan_out):
        super().__init__()
        self.weight, self.bias = weight(fan_out, fan_in), bias(fan_out)

    def forward(self, x):
        y = torch.matmul(x, self.weight.t())
        y += self.bias
        return F.leaky_relu(y)


@case(fuses="linear")
def transposed_weight_and_in_place_bias():
    """The weight is transposed at each call, the bias is added with +=, the slope is default."""
    model = nn.Sequential(TransposedDense(18, 36), TransposedDense(36, 9))
    return model, (torch.randn(16, 18),)


class ResidualStack(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)) for _ in range(2)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


@case(fuses="linear")
def residual_silu_blocks():
    """Each chain of two layers has a skip connection around it."""
    return ResidualStack(), (torch.randn(16, 32),)


def conv1d(x, w, b):
    """As in GPT-2."""
    return torch.addmm(b, x.view(-1, x.size(-1)), w.t()).view(*x.shape[:-1], len(b))


def accumulated(x, w, b):
    y = x.matmul(w.mT)
    y += b
    return y


ANY_RANK = {
    "linear": F.linear,
    "operator": lambda x, w, b: b + x @ w.T,
    "in place": accumulated,
    "einsum": lambda x, w, b: torch.einsum("oi,...i->...o", w, x) + b,
    "tensordot": lambda x, w, b: torch.tensordot(x, w, ([-1], [1])) + b,
    "inner": lambda x, w, b: torch.inner(x, w) - b,
    "broadcast": lambda x, w, b: (x.unsqueeze(-2) * w).sum(-1) + b,
    "columns": lambda x, w, b: (w @ x[..., None]).squeeze(-1) + b,
    "flattened": conv1d,
}


OF_ONE_RANK = {
    "mv": entry(lambda x, w, b: torch.addmv(b, w, x), ()),
    "addmm": entry(lambda x, w, b: torch.addmm(b, x, w.t(), beta=0.5, alpha=-2), (7,)),
    "addmm without addend": entry(lambda x, w, b: torch.addmm(b.detach(), x, w.t(), beta=0) + b, (7,)),
    "transposed": entry(lambda x, w, b: (w @ x.T).T + b, (7,)),
    "transposed with the bias": entry(lambda x, w, b: torch.addmm(b[:, None], w, x.t()).t(), (7,)),
    "expanded bias": entry(lambda x, w, b: x.mm(w.t()) + b.unsqueeze(0).expand(len(x), -1), (7,)),
    "scaled weight": entry(lambda x, w, b: F.linear(x, w.T.contiguous().T, b) / 3, (7,)),
    "bmm": entry(lambda x, w, b: torch.bmm(x, w.T.expand(3, -1, -1)) + b.view(1, 1, -1), (3, 7)),
    "baddbmm": entry(lambda x, w, b: torch.baddbmm(b, x, w.T[None].repeat(3, 1, 1)), (3, 7)),
    "channels first": entry(lambda x, w, b: (w @ x.mT + b[:, None]).mT, (3, 7)),
}


@variants(
    {
        f"{name}, {rows}": entry(product, rows)
        for name, product in ANY_RANK.items()
        for rows in [(), (1,), (7,), (2, 3, 5)]
    }
    | OF_ONE_RANK,
    ONE_NETWORK,
)
def products(product, rows):
    def body(net, x):
        return product(product(x, net.first.weight, net.first.bias).tanh(), net.second.weight, net.second.bias).sin()

    return Net(body), (torch.randn(*rows, 6),)


@variants(
    {
        f"{widths}, {rows}": entry(widths, rows)
        for widths in [(1, 8, 1), (5, 1, 5), (1, 1, 1)]
        for rows in [(), (1,), (7,), (3, 5)]
    },
    ONE_NETWORK,
)
def widths_of_one(widths, rows):
    model = nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:]), nn.Sigmoid())
    return model, (torch.randn(*rows, widths[0]),)


IN_PLACE = "ReLU ReLU6 LeakyReLU ELU SELU CELU SiLU Mish Hardtanh Hardswish Hardsigmoid"
OUT_OF_PLACE = "GELU Softplus Softsign Tanhshrink Softshrink Hardshrink LogSigmoid PReLU Identity"
ACTIVATIONS = {
    **{name: getattr(nn, name)() for name in f"{IN_PLACE} {OUT_OF_PLACE}".split()},
    **{f"{name} in place": getattr(nn, name)(inplace=True) for name in IN_PLACE.split()},
    "Threshold in place": nn.Threshold(0.1, -1.0, inplace=True),
    "RReLU": nn.RReLU().eval(),
    "RReLU in place": nn.RReLU(inplace=True).eval(),
    "PReLU by channel": nn.PReLU(10),
    "Dropout": nn.Dropout().eval(),
    "Dropout in place": nn.Dropout(0.0, inplace=True),
    "AlphaDropout": nn.AlphaDropout().eval(),
    "copies": lambda h: h.clone().contiguous().float().type_as(h).relu_(),
    "sine": lambda h: torch.sin(30 * h),
    "gaussian": lambda h: torch.exp(-(h**2) / 2),
    "squared relu": lambda h: F.relu(h).square(),
    "erf": lambda h: h * 0.5 * (1 + torch.special.erf(h / 2**0.5)),
    "normal": lambda h: h * torch.special.ndtr(h),
    "tanh gelu": lambda h: 0.5 * h * (1 + torch.tanh(0.79788 * (h + 0.044715 * torch.pow(h, 3.0)))),
    "maximum": lambda h: torch.max(h, torch.zeros_like(h)),
    "maximum of a scalar": lambda h: torch.maximum(h, h.new_tensor(0.0)),
    "where": lambda h: torch.where(h >= 0, h, 0.1 * h),
    "mask": lambda h: h * (h > 0).float(),
    "masked_fill": lambda h: h.masked_fill(h < 0, 0),
    "masked_fill in place": lambda h: h.masked_fill_(h < 0, 0),
    "assignment": lambda h: (h.__setitem__(h < 0, 0.0), h)[1],
    "clamp in place": lambda h: h.clamp_(min=0).mul_(2).sigmoid_(),
    "clamp by tensors": lambda h: h.clamp(-h.abs() / 2, h.square()),
    "straight through": lambda h: h + (h.round() - h).detach(),
    "NumPy's constants": lambda h: torch.sin(h / np.sqrt(2)) * (1 / np.sqrt(np.float32(3))) + float(np.log(2)),
    "lerp": lambda h: torch.lerp(h, h.tanh(), 0.3),
    "sinc": torch.sinc,
    "rounded": entry(lambda h: h.half().to(h.dtype).tanh(), precision=torch.float16),
}


@variants(ACTIVATIONS, ONE_NETWORK)
def activation(function):
    model = Net(lambda net, x: net.second(net.activation(3 * net.first(x))))
    model.activation = function
    return model, (torch.randn(7, 6),)


def highway(net, x):
    hidden = net.first(x).relu()
    gate = torch.sigmoid(hidden @ net.w)
    return net.second(gate * torch.tanh(hidden @ net.v) + (1 - gate) * hidden)


def heads(net, x):
    hidden = net.first(x).relu()
    return net.second(hidden).tanh(), F.softplus(hidden @ net.w), hidden


def by_heads(net, x):
    hidden = torch.einsum("btd,dhk->bthk", x, net.w) + net.b
    return torch.einsum("bthk,hkd->btd", hidden.relu(), net.v) + x


def stacked(net, x):
    for w, b in zip(net.w, net.b):
        x = torch.tanh(x @ w + b)
    return x


def dense_block(net, x):
    features = torch.cat([x, net.first(x).relu()], -1)
    features = torch.cat([features, (features @ net.w).relu()], -1)
    return features @ net.v


def swiglu(net, x):
    return net.second(F.silu(net.first(x)) * F.linear(x, net.w))


NETWORKS = {
    "cat": skip_connection(lambda h, x: torch.cat([h, x], -1)),
    "concat": skip_connection(lambda h, x: torch.concat((x, h), dim=2)),
    "dstack": skip_connection(lambda h, x: torch.dstack([h, x])),
    "nested cat": skip_connection(lambda h, x: torch.cat([torch.cat([x[..., :2], h], 2), x[..., 2:]], 2)),
    "cat of one value twice": Net(
        lambda net, x: torch.cat([(h := net.first(x)).sin(), h.cos()], -1) @ net.w, w=(20, 3)
    ),
    "cat with an expanded piece": Net(
        lambda net, x: torch.cat([net.first(x).relu(), net.z.expand(3, 7, -1)], -1) @ net.w, z=(7, 2), w=(12, 3)
    ),
    "stack": Net(lambda net, x: torch.stack([(x @ net.u).tanh(), x[..., 0]], -1) @ net.w, u=6, w=(2, 3)),
    "dense block": Net(dense_block, w=(16, 5), v=(21, 2)),
    "highway": Net(highway, w=(10, 10), v=(10, 10)),
    "heads": Net(heads, w=10),
    "weights by heads": Net(by_heads, w=(6, 2, 5), b=(2, 5), v=(2, 5, 6)),
    "stacked weights": Net(stacked, w=(3, 6, 6), b=(3, 6)),
    "layer scale": Net(lambda net, x: x + net.gain * (net.first(x).relu() @ net.w), gain=6, w=(10, 6)),
    "learned scalar": Net(lambda net, x: net.second((h := net.first(x)) * torch.sigmoid(net.beta * h)), beta=()),
    "positions": Net(lambda net, x: net.second(torch.relu(net.first(x) + net.table)), table=(7, 10)),
    "modulation": Net(lambda net, x: net.second(torch.sin(net.first(x) * net.gain)), gain=(3, 1, 10)),
    "transposed between layers": Net(lambda net, x: net.second(net.first(x).transpose(0, 1).relu())),
    "flattened between layers": Net(lambda net, x: net.second(net.first(x).flatten(0, 1).relu())),
    "gated by a second layer on the input": Net(swiglu, w=(10, 6)),
    "sum of two layers": Net(lambda net, x: net.second(torch.relu(net.first(x) + x @ net.w)), w=(6, 10)),
}


@variants(NETWORKS, ONE_NETWORK)
def network(model):
    return model, (torch.randn(3, 7, 6),)


@variants(
    {"scale": lambda x: x / np.sqrt(2), "in place": lambda x: (2 * x).relu_(), "tanh": torch.tanh}, runs(LINEAR, 1)
)
def pointwise_code_after_a_cat(after):
    return skip_connection(lambda h, x: after(torch.cat([h, x], -1))), (torch.randn(3, 7, 6),)


@variant(ONE_NETWORK)
def mask_from_outside():
    model = Net(lambda net, x, mask: net.second(net.first(x).relu().masked_fill(mask[:, None], 0)))
    return model, (torch.randn(7, 6), torch.rand(7) < 0.5)


@variants({str(dtype): entry(dtype, precision=dtype) for dtype in (torch.float16, torch.bfloat16)}, ONE_NETWORK)
def pieces_of_two_dtypes_under_autocast(dtype):
    def body(net, x):
        with torch.autocast(DEVICE, dtype):
            return F.linear(torch.cat([net.first(x).tanh(), x], 1), net.w).tanh()

    return Net(body, w=(4, 16)), (torch.randn(7, 6),)


def trained(norm):
    for tensor in (*norm.parameters(), *norm.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return norm.eval()


def gated(cut, activation):
    return Net(lambda net, x: F.linear((halves := cut(net.first(x)))[0] * activation(halves[1]), net.w), w=(4, 5))


class SlicedList(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = layer(x.relu())
        return x


BLOCKS = {
    "GEGLU": gated(lambda h: h.chunk(2, -1), F.gelu),
    "ReGLU": gated(lambda h: h.split(5, dim=1)[::-1], F.relu),
    "SwiGLU from slices": gated(lambda h: (h[..., :5], h[..., 5:]), F.silu),
    "halves from the end": gated(lambda h: (h[..., :-5], h[..., -5:]), F.silu),
    "narrowed halves": gated(lambda h: (h.narrow(1, 5, 5), h.narrow(-1, 0, 5)), F.silu),
    "tensor_split": gated(lambda h: h.tensor_split(2, -1), F.silu),
    "GLU": nn.Sequential(nn.Linear(6, 10), nn.GLU(), nn.Linear(5, 3)),
    "SwiGLU from two layers": Net(lambda net, x: net.second(F.silu(net.first(x)) * (x @ net.w)), w=(6, 10)),
    "a wide gate": Net(lambda net, x: torch.mul(*F.linear(x, net.w).chunk(2, -1)), w=(600, 6)),
    "a sliced list of layers": SlicedList(nn.Linear(6, 6) for _ in range(3)),
    "towers": Net(lambda net, x: (net.second(net.first(x).tanh()), (x @ net.w).tanh() @ net.v), w=(6, 9), v=(9, 1)),
    "layer norms": nn.Sequential(
        nn.Linear(6, 20), trained(nn.LayerNorm(20)), nn.SiLU(), nn.Linear(20, 9), nn.LayerNorm(9, 0.1, False)
    ),
    "a norm in a residual block": Net(
        lambda net, x: net.second((h := net.first(x)) + F.layer_norm(h.relu(), (10,), net.g) @ net.w), g=10, w=(10, 10)
    ),
    "batch norms": nn.Sequential(
        nn.Linear(6, 20),
        trained(nn.BatchNorm1d(20)),
        nn.ReLU(),
        nn.Linear(20, 9),
        trained(nn.BatchNorm1d(9, affine=False)),
    ),
}


@variants(BLOCKS, runs(LINEAR, 1), only_views("split_with_sizes"))
def gates_towers_and_norms(model):
    return model, (torch.randn(7, 6),)
