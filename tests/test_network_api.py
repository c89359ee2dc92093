"""What a network pattern is told about a graph. The pattern here is the tests' own, written with the public API."""

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, check_agrees, compiled, report_on
from torch import nn

from fusion_backend import pipeline, registry
from fusion_backend.pattern import NetworkPattern, formula


@formula(x="*rows inputs", w="*outputs inputs")
def layer(x, w):
    return {"y": (x * w).sum("inputs")}


def evaluate(network, inputs):
    """Runs the network as its description says, and checks that the description is true."""
    values = list(inputs)
    for each in network.layers:
        dtype = getattr(torch, each.precision.replace("tf32", "float32"))
        x = torch.cat([values[piece].to(dtype) for piece in each.stream], 1)
        y = x @ values[each.tensors["w"]].to(dtype).T
        wide = torch.promote_types(dtype, torch.float32)
        results = each.expression(y.to(wide), *(values[operand].to(wide) for operand in each.operands))
        assert each.results == tuple(range(len(values), len(values) + len(results)))
        values += [result.to(network.values[i].dtype) for i, result in zip(each.results, results)]
    assert len(inputs) == network.inputs
    assert [(str(tuple(x.shape)), x.dtype) for x in values] == [(str(x.shape), x.dtype) for x in network.values]
    return [values[output] for output in network.outputs]


@pytest.fixture
def install(monkeypatch):
    """Makes the tests' pattern the only one. Gives the list that the rewritten networks go to."""

    def install(check=lambda network: None, slower=lambda network: None):
        networks = []

        def rewrite(network, inputs):
            networks.append(network)
            return evaluate(network, inputs)

        monkeypatch.setattr(registry, "patterns", lambda: [NetworkPattern("dense", layer, check, rewrite, slower)])
        return networks

    return install


class Layers(nn.Module):
    """`body(layers, *inputs)` calls linear layers, which have the given inputs and outputs."""

    def __init__(self, body, *shapes):
        super().__init__()
        self.body, self.layers = body, nn.ModuleList(nn.Linear(*shape) for shape in shapes)

    def forward(self, *inputs):
        return self.body(self.layers, *inputs)


def chain(layers, x):
    for each in layers:
        x = each(x).tanh()
    return x


def mlp(*widths):
    return Layers(chain, *zip(widths, widths[1:]))


def shapes(network, numbers):
    return [network.values[i].shape for i in numbers]


def test_a_chain_is_described_with_the_tensors_as_the_model_has_them(install):
    networks = install()
    check_agrees(mlp(5, 7, 1), (torch.randn(3, 4, 5),))
    (network,) = networks
    assert shapes(network, range(network.inputs)) == [(12, 5), (7, 5), (7,), (1, 7), (1,)]
    assert [(x.stream, x.tensors, x.operands, x.results) for x in network.layers] == [
        ((0,), {"w": 1}, (2,), (5,)),
        ((5,), {"w": 3}, (4,), (6,)),
    ]
    assert str(network.layers[0].expression) == "(y, a0) t0 = add(y, a0); t1 = tanh(t0); return t1"
    assert (network.rows, network.outputs, network.layers[0].precision) == (12, (6,), "float32")


def test_a_cat_is_read_in_pieces_and_a_tensor_is_passed_once(install):
    def body(layers, x, t):
        both = torch.cat([x, t.expand(6, 2)], 1)
        return layers[1](torch.hstack([layers[0](both).relu(), both])) + x

    networks = install()
    check_agrees(Layers(body, (5, 8), (13, 3)), (torch.randn(6, 3), torch.randn(2)))
    ((first, second),) = (network.layers for network in networks)
    assert shapes(networks[0], second.stream) == [(6, 8), (6, 3), (6, 2)]
    assert second.stream == (*first.results, *first.stream) and first.stream[0] in second.operands


def test_a_cat_that_is_refused_in_pieces_is_read_whole(install):
    networks = install(lambda network: "too many pieces" if len(network.layers[0].stream) > 2 else None)
    check_agrees(Layers(lambda f, x: f[0](torch.cat([x, x.sin(), x.cos()], 1)), (9, 4)), (torch.randn(6, 3),))
    assert shapes(networks[0], networks[0].layers[0].stream) == [(6, 9)]


def test_inner_values_that_are_used_elsewhere_are_outputs_but_masks_are_not(install):
    def body(layers, x):
        before = layers[0](x)
        mask = before > 0
        return layers[1](before * mask), mask

    networks = install()
    check_agrees(Layers(body, (4, 8), (8, 2)), (torch.randn(6, 4),))
    (network,) = networks
    assert len(network.layers[0].results) == 2 and shapes(network, network.outputs) == [(6, 8), (6, 2)]


@pytest.mark.parametrize("explicit", [False, True], ids=["autocast", "casts"])
def test_tensors_are_given_as_they_were_before_the_casts(install, explicit):
    def body(layers, x):
        if explicit:
            return F.linear(x.bfloat16(), layers[0].weight.bfloat16())
        with torch.autocast(DEVICE, torch.bfloat16):
            return layers[0](x)

    networks = install()
    check_agrees(Layers(body, (4, 8)), (torch.randn(6, 4),), precision=torch.bfloat16)
    (network,) = networks
    assert [value.dtype for value in network.values] == [torch.float32] * network.inputs + [torch.bfloat16]
    assert network.layers[0].precision == "bfloat16"


def test_tf32_is_only_for_matrix_products_on_cuda(install, request):
    networks = install()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    model = Layers(lambda f, x: (f[0](x)[:, None] * f[1].weight).sum(-1), (4, 8), (8, 3)).to(DEVICE)
    compiled(model)(torch.randn(6, 4, device=DEVICE))
    assert [x.precision for x in networks[0].layers] == ["tf32" if DEVICE == "cuda" else "float32", "float32"]


def test_only_what_the_model_differentiates_requires_gradients(install):
    networks, model = install(), Layers(lambda f, x: f[1](f[0](x).detach()), (4, 8), (8, 2)).to(DEVICE)
    compiled(model)(torch.randn(6, 4, device=DEVICE))
    assert [value.requires_grad for value in networks[0].values] == [False, False, False, True, True, False, True]
    with torch.no_grad():
        compiled(model)(torch.randn(6, 4, device=DEVICE))
    assert not any(value.requires_grad for value in networks[1].values)


def test_a_refused_layer_starts_a_network_of_its_own(install):
    install(lambda network: "it has more than 7 layers" if len(network.layers) > 7 else None)
    model, inputs = mlp(3, *[8] * 8, 2), (torch.randn(6, 3),)
    report = report_on(model, inputs)
    assert [x.summary for x in report.matches] == [
        "7 layers, 3 → 8 → 8 → … → 8 → 8, 6 rows",
        "2 layers, 8 → 8 → 2, 6 rows",
    ]
    assert ["it has more than 7 layers" in miss.reason for miss in report.misses] == [True]
    check_agrees(model, inputs)


def test_a_layer_that_is_refused_alone_is_a_miss(install):
    install(lambda network: "it is too wide" if network.values[-1].shape[1] > 10 else None)
    report = report_on(mlp(4, 16), (torch.randn(6, 4),))
    assert not report.matches and [miss.reason for miss in report.misses] == ["it is too wide"]


def test_a_layer_whose_expression_is_refused_is_taken_with_less(install):
    networks = install(lambda network: "too many operands" if len(network.layers[0].operands) > 2 else None)
    check_agrees(Layers(lambda f, x, y: f[0](x) * x + y, (4, 4)), (torch.randn(6, 4), torch.randn(6, 4)))
    assert len(networks[0].layers[0].operands) == 2


def test_a_slower_network_is_a_match_that_is_not_applied(install, monkeypatch):
    install(slower=lambda network: "cuBLAS wins")
    monkeypatch.setattr(pipeline, "why_no_kernels", lambda device, build: "")
    report = report_on(mlp(4, 8, 2), (torch.randn(6, 4),), {})
    assert [(match.applied, match.reason) for match in report.matches] == [(False, "cuBLAS wins")]


def edited(hidden):
    hidden[:, :2].mul_(2)
    return hidden


def watched(hidden):
    with torch.no_grad():
        scale = hidden.abs().max()
    return hidden / scale


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (edited, "`mul_` at"),
        (watched, "may change tensors or modes"),
        (torch.i0, "there is no CUDA code"),
    ],
    ids=["write", "grad mode", "unknown function"],
)
def test_what_cuts_a_chain_is_named(install, between, reason):
    install()
    model, inputs = Layers(lambda f, x: f[1](between(f[0](x))), (4, 8), (8, 2)), (torch.randn(6, 4),)
    report = report_on(model, inputs)
    assert len(report.matches) == 2 and [reason in miss.reason for miss in report.misses] == [True]
    check_agrees(model, inputs)


def test_networks_that_feed_each_other_are_put_in_an_order_that_can_run(install):
    def body(layers, x, y):
        a, b = layers[0](x), layers[1](y)
        return layers[2](a) + b.softmax(1), layers[3](b) + a.softmax(1)

    install()
    check_agrees(Layers(body, *[(4, 4)] * 4), (torch.randn(6, 4), torch.randn(6, 4)))


@pytest.mark.parametrize("dynamic", [None, True])
def test_symbolic_rows_add_no_guards(install, dynamic):
    def body(layers, x):
        hidden = layers[0](x.view(-1, 4)).view(*x.shape[:2], 8).relu()
        return layers[1](torch.cat([hidden, x[:, :1].expand_as(x)], -1)), hidden

    networks = install(lambda network: "too wide" if any(x.shape[-1] > 16 for x in network.values) else None)
    model = Layers(body, (4, 8), (12, 2)).to(DEVICE)
    fast = compiled(model, ALWAYS, dynamic=dynamic)
    for shape in ((3, 5), (6, 7), (9, 2), (300, 40)):
        x = torch.randn(*shape, 4, device=DEVICE)
        torch.testing.assert_close(fast(x), model(x))
    assert [len(network.layers) for network in networks] == [2] * (1 if dynamic else 2)


def test_a_formula_that_is_no_layer_is_refused(monkeypatch):
    pattern = NetworkPattern("dense", formula(x="rows inputs")(lambda x: {"y": x.sum("inputs")}), None, None)
    monkeypatch.setattr(registry, "patterns", lambda: [pattern])
    with pytest.raises(Exception, match="a network's formula has one output"):
        report_on(mlp(4, 8), (torch.randn(6, 4),))
