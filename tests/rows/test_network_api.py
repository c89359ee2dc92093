"""What a network pattern is told about a graph. The pattern here is the tests' own, written with the public API."""

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, check_agrees, compiled, report_on
from torch import nn

from fusion_backend import registry, selection
from fusion_backend.pattern import ANY, ROWS, NetworkPattern, formula, interpret, show


def evaluate(region, inputs):
    """Runs the program, and checks that it describes the tensors truly."""
    for x, tensor in zip(region.program.inputs, inputs, strict=True):
        sizes = zip(x.sized(region.rows), tensor.shape, strict=True)
        assert x.dtype == tensor.dtype and all(str(size) in (ANY, str(given)) for size, given in sizes)
    return interpret(region.program, inputs, region.sizes)


@pytest.fixture
def install(monkeypatch):
    """Makes the tests' pattern the only one. Gives the list that the rewritten regions go to."""

    def install(check=lambda region: None, **options):
        regions = []

        def rewrite(region, inputs):
            regions.append(region)
            return evaluate(region, inputs)

        monkeypatch.setattr(registry, "patterns", lambda: [NetworkPattern("dense", check, rewrite, **options)])
        return regions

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


def shapes(values):
    return [x.shape for x in values]


def layers_of(region):
    return region.program.find("matmul")


def pieces(region, layer):
    """What the layer multiplies with its weight."""
    joins = {each.result: each.operands for each in region.program.find("concat")}

    def flat(x):
        return [y for piece in joins[x] for y in flat(piece)] if x in joins else [x]

    return flat(layer.operands[1])


def test_a_chain_is_described_with_the_tensors_as_the_model_has_them(install):
    regions = install()
    check_agrees(mlp(5, 7, 1), (torch.randn(3, 4, 5),))
    (region,) = regions
    assert region.rows == 12 and show(region.program).splitlines() == [
        "program(v0: f32[rows, 5], v1: f32[7, 5], v2: f32[7], v3: f32[1, 7], v4: f32[1]) precision=float32",
        "  v5: f32[rows, 7] = matmul(v1, v0)",
        "  v6: f32[rows, 7] = map(v5, v2) {t0 = add(v5, v2); t1 = tanh(t0); return t1}",
        "  v7: f32[rows, 1] = matmul(v3, v6)",
        "  v8: f32[rows, 1] = map(v7, v4) {t0 = add(v7, v4); t1 = tanh(t0); return t1}",
        "  return v8",
    ]


def test_a_cat_is_read_in_pieces_and_a_tensor_is_passed_once(install):
    def body(layers, x, t):
        both = torch.cat([x, t.expand(6, 2)], 1)
        return layers[1](torch.hstack([layers[0](both).relu(), both])) + x

    regions = install()
    check_agrees(Layers(body, (5, 8), (13, 3)), (torch.randn(6, 3), torch.randn(2)))
    (region,) = regions
    first, second = (pieces(region, layer) for layer in layers_of(region))
    assert shapes(second) == [(ROWS, 8), (ROWS, 3), (ROWS, 2)]
    assert second[1:] == first and first[0] in region.program.find("map")[-1].operands


def test_a_cat_that_is_refused_in_pieces_is_read_whole(install):
    regions = install(lambda region: "too many pieces" if len(pieces(region, layers_of(region)[0])) > 2 else None)
    check_agrees(Layers(lambda f, x: f[0](torch.cat([x, x.sin(), x.cos()], 1)), (9, 4)), (torch.randn(6, 3),))
    assert shapes(pieces(regions[0], layers_of(regions[0])[0])) == [(ROWS, 9)]


def test_inner_values_that_are_used_elsewhere_are_outputs_but_masks_are_not(install):
    def body(layers, x):
        before = layers[0](x)
        mask = before > 0
        return layers[1](before * mask), mask

    regions = install()
    check_agrees(Layers(body, (4, 8), (8, 2)), (torch.randn(6, 4),))
    (region,) = regions
    assert len(region.program.find("map")[0].results) == 2
    assert shapes(region.program.outputs) == [(ROWS, 8), (ROWS, 2)]


@pytest.mark.parametrize("explicit", [False, True], ids=["autocast", "casts"])
def test_tensors_are_given_as_they_were_before_the_casts(install, explicit):
    def body(layers, x):
        if explicit:
            return F.linear(x.bfloat16(), layers[0].weight.bfloat16())
        with torch.autocast(DEVICE, torch.bfloat16):
            return layers[0](x)

    regions = install()
    check_agrees(Layers(body, (4, 8)), (torch.randn(6, 4),), precision=torch.bfloat16)
    (region,) = regions
    assert {x.dtype for x in region.program.inputs} == {torch.float32}
    assert region.program.outputs[0].dtype == torch.bfloat16
    assert region.program.precision == "bfloat16"


def test_tf32_is_only_for_matrix_products_on_cuda(install, request):
    regions = install()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    model = Layers(lambda f, x: (f[0](x)[:, None] * f[1].weight).sum(-1), (4, 8), (8, 3)).to(DEVICE)
    compiled(model)(torch.randn(6, 4, device=DEVICE))
    assert [x.program.precision for x in regions] == ["tf32"] * (DEVICE == "cuda") + ["float32"]


def test_only_what_the_model_differentiates_requires_gradients(install):
    regions, model = install(), Layers(lambda f, x: f[1](f[0](x).detach()), (4, 8), (8, 2)).to(DEVICE)
    compiled(model)(torch.randn(6, 4, device=DEVICE))
    assert [x.number for x in sorted(regions[0].requires_grad)] == [3, 4, 7, 8]  # the second layer and its tensors
    with torch.no_grad():
        compiled(model)(torch.randn(6, 4, device=DEVICE))
    assert not regions[1].requires_grad


def test_a_refused_layer_starts_a_network_of_its_own(install):
    install(lambda region: "it has more than 7 layers" if len(layers_of(region)) > 7 else None)
    model, inputs = mlp(3, *[8] * 8, 2), (torch.randn(6, 3),)
    report = report_on(model, inputs)
    assert [x.summary for x in report.matches] == [
        "7 layers, 3 → 8 → 8 → … → 8 → 8, 6 rows",
        "2 layers, 8 → 8 → 2, 6 rows",
    ]
    assert ["it has more than 7 layers" in miss.reason for miss in report.misses] == [True]
    check_agrees(model, inputs)


def test_a_layer_that_is_refused_alone_is_a_miss(install):
    install(lambda region: "it is too wide" if region.program.values[-1].width > 10 else None)
    report = report_on(mlp(4, 16), (torch.randn(6, 4),))
    assert not report.matches and [miss.reason for miss in report.misses] == ["it is too wide"]


def test_a_layer_whose_expression_is_refused_is_taken_with_less(install):
    regions = install(lambda region: "too many operands" if len(region.program.find("map")[0].operands) > 3 else None)
    check_agrees(Layers(lambda f, x, y: f[0](x) * x + y, (4, 4)), (torch.randn(6, 4), torch.randn(6, 4)))
    assert len(regions[0].program.find("map")[0].operands) == 3


def test_a_slower_network_is_a_match_that_is_not_applied(install, monkeypatch):
    install(slower=lambda region: "cuBLAS wins")
    monkeypatch.setattr(selection, "why_no_kernels", lambda device, build: "")
    report = report_on(mlp(4, 8, 2), (torch.randn(6, 4),), {})
    assert [(match.applied, match.reason) for match in report.matches] == [(False, "cuBLAS wins")]


def edited(hidden):
    hidden[:2].mul_(2)
    return hidden


def watched(hidden):
    with torch.no_grad():
        first = hidden[:1]
    return hidden * first.detach()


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

    regions = install(lambda region: "too wide" if any(x.width > 16 for x in region.program.values) else None)
    model = Layers(body, (4, 8), (12, 2)).to(DEVICE)
    fast = compiled(model, ALWAYS, dynamic=dynamic)
    for shape in ((3, 5), (6, 7), (9, 2), (300, 40)):
        x = torch.randn(*shape, 4, device=DEVICE)
        torch.testing.assert_close(fast(x), model(x))
    assert [len(layers_of(region)) for region in regions] == [2] * (1 if dynamic else 2)


def test_slices_maps_of_a_cat_norms_dropout_and_sums_are_in_the_program(install):
    def body(layers, x):
        a, b, c = layers[0](x).split([3, 3, 2], 1)
        hidden = F.layer_norm(layers[1](torch.cat([a * b, c, x], 1).tanh()), [5])
        return F.dropout(hidden, 0.5).square().sum() / len(x)

    regions, model = install(), Layers(body, (4, 8), (9, 5)).to(DEVICE)
    compiled(model, ALWAYS | {"verify": True}, dynamic=True)(torch.randn(6, 4, device=DEVICE))
    assert {x.op for x in regions[0].program.instructions} >= {"slice", "concat", "layer_norm", "rand", "sum"}


def test_a_region_ends_before_an_op_that_the_pattern_lacks(install):
    regions = install(ops=["matmul", "map"])
    check_agrees(Layers(lambda f, x: f[1](F.layer_norm(f[0](x), [8])).sum(), (4, 8), (8, 2)), (torch.randn(6, 4),))
    assert [[x.op for x in each.program.instructions] for each in regions] == [["matmul", "map"]] * 2


def test_a_subfamily_has_its_own_name_and_can_be_skipped(install):
    install(subfamilies={"deep": lambda region: len(layers_of(region)) > 2})
    model, inputs = mlp(3, 8, 8, 2), (torch.randn(6, 3),)
    assert [x.family for x in report_on(model, inputs).matches] == ["deep"]
    assert [x.family for x in report_on(model, inputs, ALWAYS | {"skip": ["deep"]}).matches] == ["dense"] * 2


def test_arguments_that_do_not_fit_are_named():
    with pytest.raises(TypeError, match="no formula"):
        NetworkPattern("dense", formula(x="rows inputs")(lambda x: {"y": x.sum("inputs")}), print, print)
    with pytest.raises(ValueError, match="no op 'softmax'"):
        NetworkPattern("dense", print, print, ops=["softmax"])
