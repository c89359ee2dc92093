"""Ways to write linear layers that must fuse, and look-alikes that must fuse in part or not at all."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, check_agrees, compiled, forward_ops, ops_run, report_on
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.sampled(4)

# What is left to PyTorch of a model that is fused whole: views, copies, and the test's own inputs.
LAYOUT_OPS = (
    "_reshape_alias _to_copy _unsafe_view alias as_strided clone copy_ detach empty empty_like empty_strided expand "
    "permute reshape select slice squeeze t to transpose unbind unsqueeze view"
)


class Net(nn.Module):
    """`body(net, *inputs)` has two layers, 6 → 10 → 4, and any further parameters of the given shapes."""

    def __init__(self, body, **shapes):
        super().__init__()
        self.body, self.first, self.second = body, nn.Linear(6, 10), nn.Linear(10, 4)
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(0.5 * torch.randn(shape)))

    def forward(self, *inputs):
        return self.body(self, *inputs)


def fused_calls(names):
    return sum(name.startswith("fusion::linear") for name in names)


def check_fuses_whole(model, inputs, calls=1, **keywords):
    names = forward_ops(model, inputs)
    left = {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
    assert fused_calls(names) == calls and left <= set(LAYOUT_OPS.split()), names
    check_agrees(model, inputs, **keywords)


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
    "mv": ((), lambda x, w, b: torch.addmv(b, w, x)),
    "addmm": ((7,), lambda x, w, b: torch.addmm(b, x, w.t(), beta=0.5, alpha=-2)),
    "addmm without addend": ((7,), lambda x, w, b: torch.addmm(b.detach(), x, w.t(), beta=0) + b),
    "transposed": ((7,), lambda x, w, b: (w @ x.T).T + b),
    "transposed with the bias": ((7,), lambda x, w, b: torch.addmm(b[:, None], w, x.t()).t()),
    "expanded bias": ((7,), lambda x, w, b: x.mm(w.t()) + b.unsqueeze(0).expand(len(x), -1)),
    "scaled weight": ((7,), lambda x, w, b: F.linear(x, w.T.contiguous().T, b) / 3),
    "bmm": ((3, 7), lambda x, w, b: torch.bmm(x, w.T.expand(3, -1, -1)) + b.view(1, 1, -1)),
    "baddbmm": ((3, 7), lambda x, w, b: torch.baddbmm(b, x, w.T[None].repeat(3, 1, 1))),
    "channels first": ((3, 7), lambda x, w, b: (w @ x.mT + b[:, None]).mT),
}


def with_product(product):
    def body(net, x):
        return product(product(x, net.first.weight, net.first.bias).tanh(), net.second.weight, net.second.bias).sin()

    return Net(body)


@pytest.mark.parametrize("rows", [(), (1,), (7,), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("name", ANY_RANK)
def test_products_fuse_with_any_leading_axes(name, rows):
    check_fuses_whole(with_product(ANY_RANK[name]), (torch.randn(*rows, 6),))


@pytest.mark.parametrize("name", OF_ONE_RANK)
def test_products_of_one_rank_fuse(name):
    rows, product = OF_ONE_RANK[name]
    check_fuses_whole(with_product(product), (torch.randn(*rows, 6),))


@pytest.mark.parametrize("rows", [(), (1,), (7,), (3, 5)], ids=str)
@pytest.mark.parametrize("widths", [(1, 8, 1), (5, 1, 5), (1, 1, 1)], ids=str)
def test_widths_of_one_fuse(widths, rows):
    model = nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:]), nn.Sigmoid())
    check_fuses_whole(model, (torch.randn(*rows, widths[0]),))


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
    "rounded": lambda h: h.half().to(h.dtype).tanh(),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_fuse(name):
    model = Net(lambda net, x: net.second(net.activation(3 * net.first(x))))
    model.activation = ACTIVATIONS[name]
    precision = torch.float16 if name == "rounded" else None
    check_fuses_whole(model, (torch.randn(7, 6),), precision=precision)


def skip_connection(join):
    return Net(lambda net, x: F.linear(join(net.first(x).relu(), x), net.w).tanh(), w=(4, 16))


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
}


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_fuse(name):
    check_fuses_whole(NETWORKS[name], (torch.randn(3, 7, 6),))


@pytest.mark.parametrize(
    "model",
    [Net(swiglu, w=(10, 6)), Net(lambda net, x: net.second(torch.relu(net.first(x) + x @ net.w)), w=(6, 10))],
    ids=["gated", "sum of two layers"],
)
def test_a_second_layer_on_the_input_joins_the_network(model):
    check_fuses_whole(model, (torch.randn(3, 7, 6),))


@pytest.mark.parametrize("after", [lambda x: x / np.sqrt(2), lambda x: (2 * x).relu_(), torch.tanh])
def test_pointwise_code_after_a_cat_does_not_end_the_network(after):
    model, inputs = skip_connection(lambda h, x: after(torch.cat([h, x], -1))), (torch.randn(3, 7, 6),)
    assert fused_calls(forward_ops(model, inputs)) == 1
    check_agrees(model, inputs)


def test_a_piece_that_is_written_after_its_cat_keeps_its_old_values():
    def join(h, x):
        joined = torch.cat([h, x := x * 1], -1)
        x[0] = 0
        return joined * 2 + x.sum()

    check_agrees(skip_connection(join), (torch.randn(3, 7, 6),))


def test_a_wide_value_inside_a_layer_keeps_its_bits_for_the_backward_pass():
    def body(net, x, phase):
        with torch.autocast(DEVICE, torch.bfloat16):
            return (net.first(x) + phase).sin().bfloat16()

    model = Net(body).to(DEVICE)
    inputs = torch.randn(7, 6, device=DEVICE), 500 * torch.randn(7, 10, device=DEVICE)
    got, expected = (torch.autograd.grad(f(*inputs).sum(), model.first.bias) for f in (compiled(model), model))
    torch.testing.assert_close(got, expected, atol=0.05, rtol=0.02)
    assert fused_calls(forward_ops(model, inputs)) == 1


def test_a_size_that_varies_is_not_taken_for_a_width():
    model = Net(lambda net, links, x: net.first(links @ x).relu()).to(DEVICE)
    fast = compiled(model, fullgraph=True)
    for nodes in range(10, 20):
        inputs = torch.rand(nodes, nodes, device=DEVICE), torch.randn(nodes, 6, device=DEVICE)
        with torch.compiler.set_stance("fail_on_recompile" if nodes > 11 else "default"):
            torch.testing.assert_close(fast(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


def test_a_checkpoint_around_the_compiled_model():
    model, x = Net(lambda net, x: net.second(net.first(x).tanh())).to(DEVICE), torch.randn(7, 6, device=DEVICE)
    outputs = checkpoint(compiled(model), x, use_reentrant=False), model(x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), list(model.parameters())) for y in outputs))


def test_a_mask_from_outside_is_an_operand():
    model = Net(lambda net, x, mask: net.second(net.first(x).relu().masked_fill(mask[:, None], 0)))
    check_fuses_whole(model, (torch.randn(7, 6), torch.rand(7) < 0.5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_pieces_of_two_dtypes_fuse_under_autocast(dtype):
    def body(net, x):
        with torch.autocast(DEVICE, dtype):
            return F.linear(torch.cat([net.first(x).tanh(), x], 1), net.w).tanh()

    check_fuses_whole(Net(body, w=(4, 16)), (torch.randn(7, 6),), precision=dtype)


@pytest.mark.parametrize(("rows", "outputs"), [(7, 4), (1, 4), (7, 1)])
def test_a_plain_network_runs_nothing_but_its_op(rows, outputs):
    model = nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, outputs)).to(DEVICE)
    fast, x = compiled(model, {"fuse": "always"}), torch.randn(rows, 6, device=DEVICE)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
        names = [name for name in ops_run(lambda: fast(x)) if "::" in name]
    assert fused_calls(names) == len(names) == 1


def test_outputs_keep_their_strides():
    model = Net(lambda net, x: (net.first.weight @ x.T + net.first.bias[:, None]).relu()).to(DEVICE)
    x = torch.randn(7, 6, device=DEVICE)
    assert compiled(model)(x).stride() == model(x).stride()


def written_between(net, x):
    hidden = net.first(x)
    hidden[..., 0] = 1
    return net.second(hidden)


def weight_from_the_stream(net, x):
    hidden = net.first(x[0]).tanh()
    return hidden @ (hidden.T @ x[1])


def made_without_gradients(net, x):
    with torch.no_grad():
        hidden = net.first(x).sin()
    return hidden.add_(net.first.bias)


def half_written(net, x):
    hidden = net.first(x)
    a, b = hidden[..., :5], hidden[..., 5:]
    a.mul_(2)
    return a + b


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


@pytest.mark.parametrize("name", BLOCKS)
def test_gates_towers_and_norms_are_one_op(name):
    model, inputs = BLOCKS[name], (torch.randn(7, 6),)
    names = forward_ops(model, inputs)
    left = {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
    assert fused_calls(names) == 1 and left <= {*LAYOUT_OPS.split(), "split_with_sizes"}, names
    check_agrees(model, inputs)


def test_a_halved_layer_that_is_not_fused_stays_one_product():
    model = Net(lambda net, x: (net.first(x), torch.mul(*F.linear(x.double(), net.w.double()).chunk(2, -1)).float()))
    model.w = nn.Parameter(torch.randn(8, 6))
    names = forward_ops(model, (torch.randn(7, 6),))
    assert fused_calls(names) == 1 and names.count("aten::mm") == 1
    check_agrees(model, (torch.randn(7, 6),))


# The number of layers in each network that is found.
LOOK_ALIKES = {
    "attention scores": (Net(lambda net, x: x @ x.sin().mT), []),
    "dot products": (Net(lambda net, x: (x * x.sin()).sum(-1).tanh()), []),
    "outer product": (Net(lambda net, x: (x[..., None] * net.w).tanh(), w=5), []),
    "a weight for each batch": (Net(lambda net, x: torch.bmm(x, net.w).relu(), w=(3, 6, 5)), []),
    "normalised over the rows too": (Net(lambda net, x: net.second(F.layer_norm(net.first(x), (7, 10)))), [1, 1]),
    "normalised along the rows": (Net(lambda net, x: net.second(F.layer_norm(net.first(x[0]).T, (7,)).T)), [1, 1]),
    "batch statistics": (
        Net(lambda net, x: net.second(F.batch_norm(net.first(x[0]), None, None, training=True))),
        [1, 1],
    ),
    "halves along the rows": (Net(lambda net, x: net.second(torch.mul(*net.first(x[0, :6]).chunk(2)))), [1, 1]),
    "unequal parts": (Net(lambda net, x: torch.mul(*net.first(x).split([9, 1], -1))), [1]),
    "a half that is returned": (Net(lambda net, x: ((h := net.first(x).chunk(2, -1))[0] * h[1], h[1])), [1]),
    "a half that is written": (Net(half_written), [1]),
    "centred between": (Net(lambda net, x: net.second((h := net.first(x)) - h.mean(-1, keepdim=True))), [1, 1]),
    "channels dropped": (Net(lambda net, x: net.second(F.dropout1d(net.first(x).relu()))), [1, 1]),
    "rolled between": (Net(lambda net, x: net.second((h := net.first(x)) + h.roll(1, 1))), [1, 1]),
    "written between": (Net(written_between), [1, 1]),
    "token mixing": (Net(lambda net, x: net.first(x).relu().mT @ net.w, w=(7, 7)), [1, 1]),
    "rows regrouped with columns": (Net(lambda net, x: net.first(x).view(3, 10, 7).relu() @ net.w, w=(7, 2)), [1, 1]),
    "transposed reshape": (Net(lambda net, x: net.second(net.first(x).mT.reshape(21, 10).relu())), [1, 1]),
    "cat along the rows": (Net(lambda net, x: net.second(torch.cat([h := net.first(x), -h], 1))), [1, 1]),
    "square result plus its transpose": (Net(lambda net, x: ((h := x[0] @ net.w) + h.T).relu(), w=(6, 7)), [1]),
    "slopes along the rows": (Net(lambda net, x: net.second(F.prelu(net.first(x), net.w)), w=7), [2]),
    "expanded result": (Net(lambda net, x: net.first(x).expand(2, -1, -1, -1).relu()), [1]),
    "called twice": (Net(lambda net, x: (net.first(x) * 2, (net.first(x) * 2)[0].neg_())), [1]),
    "weight from the stream": (Net(weight_from_the_stream), [2, 1]),
    "cat with a constant": (
        Net(lambda net, x: torch.cat([net.first(x).relu(), torch.ones_like(x[..., :1])], -1) @ net.w, w=(11, 3)),
        [1, 1],
    ),
    "gate of width one": (Net(lambda net, x: ((h := net.first(x)) @ net.w).sigmoid() * net.second(h), w=(10, 1)), [3]),
    "made without gradients": (Net(made_without_gradients), [1]),
    "also returned detached": (Net(lambda net, x: ((h := net.first(x).sin()).detach(), h)), [1]),
    "only compared": (Net(lambda net, x: (net.first(x).argmax(-1), net.first(x) > 0, x * 2)), [1]),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_keep_their_meaning(name):
    (model, layers), inputs = LOOK_ALIKES[name], (torch.randn(3, 7, 6),)
    assert [int(match.summary.split()[0]) for match in report_on(model, inputs).matches] == layers
    check_agrees(model, inputs)


def test_float64_is_a_miss():
    report = report_on(nn.Linear(6, 4).double(), (torch.randn(7, 6, dtype=torch.float64),))
    assert not report.matches and "float64" in report.misses[0].reason
