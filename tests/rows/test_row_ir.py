"""The text of row programs, the merging of their maps, and their derivatives against autograd's."""

from dataclasses import replace

import pytest
import torch
from networks import DROPPED, Net

from fusion_backend.pattern import interpret
from fusion_backend.rows.derivatives import vjp
from fusion_backend.rows.fuse import fuse_maps
from fusion_backend.rows.ops import OPS
from fusion_backend.rows.residuals import with_residuals
from fusion_backend.rows.text import parse, recipe, show

NETS = {
    "dropout": lambda: Net(5).mlp(3, 4, 2, text=DROPPED),
    "norms": lambda: Net(5).normed(3, 4, 4, 2),
    "gate": lambda: Net(5).gated(3, 4, 2),
    "tied": lambda: Net(5).tied(4, 3, cut=True),
    "sums": lambda: Net(5).vae(6, 4, 2, ("", "rows")),
}
GATE = """program(v0: f32[rows, 3], v1: f32[4, 3], v2: f32[2]) precision=float32
  v3: f32[] = size(index=0)
  v4: f32[rows, 4] = matmul(v1, v0)
  v5: f32[rows, 4] = map(v4) {return v4}
  v6: f32[rows, 2] = slice(v5, start=2)
  v7: f32[rows, 2] = map(v2) {t0 = exp(v2); return t0}
  v8: bool[rows, 2] = map(v6) {t0 = gt(v6, 0.0); return t0}
  v9: f32[rows, 2] = map(v8, v6, v7) {t0 = where(v8, v6, v7); return t0}
  v10: f32[rows, 5] = concat(v9, v0)
  v11: f32[5] = sum(v10)
  v12: f32[5] = map(v11, v3) {t0 = div(v11, v3); return t0}
  return v12"""

ALONG = """program(v0: f32[rows, 6], v1: i64[rows, 2]) precision=float32
  v2: f32[rows, 12] = take(v0, columns=['0*4', '5:0:-1', -1, 0, 3])
  v3: f32[rows, 12] = map(v2) {t0 = relu(v2); return t0}
  v4: f32[rows, 3] = reduce(v3, kind='prod', starts=[3, 4, 6], counts=[2, 3, 2], step=2)
  v5: f32[rows, 3] = reduce(v3, kind='max', starts=[0, 4, 8], counts=[4, 4, 4], step=1)
  v6: f32[rows, 3] = map(v4, v5) {t0 = add(v4, v5); return t0}
  v7: f32[rows, 2] = map(v1) {return v1}
  v8: f32[rows, 2] = gather(v6, v7, starts=[0, 1], step=1, size=2)
  v9: f32[rows, 2] = map(v8) {return v8}
  v10: f32[rows, 4] = scatter(v9, v7, starts=[0, 0], step=3, size=2)
  v11: f32[rows, 4] = map(v10) {return v10}
  return v11"""

MOMENTS = """program(v0: f32[rows, 32]) precision=float32
  v1: f32[rows, 32] = map(v0) {return v0}
  v2: f32[any, 4] = moments(v1, size=1)
  v3: f32[any, 64] = moments(v1, size=16)
  return v2, v3"""


def backward_of(net, recompute):
    forward = with_residuals(net.program)
    tracked = [x for x, tensor in net.tensors.items() if tensor.requires_grad]
    results = [x for each in forward.find("map") for x in each.results if not (recompute and x.is_matrix)]
    return forward, vjp(forward, tracked, range(len(forward.outputs)), results)


def test_both_forms_of_the_text_give_the_program_back_for_every_op():
    programs = [parse(GATE), parse(ALONG), replace(parse(GATE), ensemble=3), Net(5).edges(3, 4).program]
    programs += [Net(5).messages(3, 4).program, Net(6).sets(4, 3).program]
    programs.append(parse(GATE.replace("f32[5]", "f32[rows]").replace("sum(v10)", "fold(v10, kind='logsumexp')")))
    programs.append(parse(MOMENTS))
    for make in NETS.values():
        programs += [(net := make()).program, backward_of(net, True)[1].program]
    assert show(programs[0]) == GATE and {x.op for each in programs for x in each.instructions} == OPS.keys()
    for program in programs:
        assert parse(show(program)) == parse(recipe(program)) == program and "\n" not in recipe(program)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("precision=float32", "precision=int8", "not the head"),
        ("v1: f32[4, 3]", "v1: f32[4, 2]", "matmul.*shapes do not fit"),
        ("start=2", "start=3", "slice.*shapes do not fit"),
        ("v2: f32[2]", "v2: f32[3]", "map.*shapes do not fit"),
        ("sum(v10)", "sum(v13)", "'v13' is unknown"),
        ("concat(", "stack(", "'stack' is unknown"),
        ("exp(v2)", "exp(v0)", "exp"),
        ("v11: f32[5]", "v10: f32[5]", "defined twice"),
        ("return v12", "v12", "no instruction"),
    ],
)
def test_a_text_that_is_no_program_is_refused(old, new, problem):
    with pytest.raises(ValueError, match=problem):
        parse(GATE.replace(old, new))


def test_merging_maps_leaves_one_after_an_op_and_keeps_the_values():
    program, (x, w, b) = parse(GATE), (torch.randn(7, 3), torch.randn(4, 3), torch.randn(2))
    fused = fuse_maps(program)
    assert " ".join(each.op for each in fused.instructions) == "size matmul map slice map concat sum map"
    half = (x @ w.T)[:, 2:]
    expected = [torch.cat([torch.where(half > 0, half, b.exp()), x], 1).mean(0)]
    torch.testing.assert_close([interpret(each, [x, w, b], [7]) for each in (program, fused)], [expected] * 2)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", NETS)
def test_the_rules_give_autograds_gradients(name, recompute):
    forward, backward = backward_of(net := NETS[name](), recompute)
    inputs = [x.double() if x.is_floating_point() else x for x in net.tensors.values()]
    everything = type(forward)(forward.precision, forward.inputs, forward.instructions, tuple(forward.values))
    known = dict(zip(forward.values, interpret(everything, inputs, [net.rows], exact=True)))
    outputs = [known[x] for x in forward.outputs]
    grads = list(map(torch.randn_like, outputs))
    given = [*(grads[i] for i in backward.graded), *(known[x] for x in backward.saved)]
    actual = interpret(backward.program, given, [net.rows], exact=True)
    assert set(backward.targets) == {x for x, tensor in net.tensors.items() if tensor.requires_grad}
    torch.testing.assert_close(actual, list(torch.autograd.grad(outputs, [known[x] for x in backward.targets], grads)))


def test_the_rules_along_a_row_give_autograds_gradients_with_ties_and_zeros():
    program, x, index = parse(ALONG), torch.randn(50, 6, requires_grad=True), torch.randint(2, (50, 2))
    assert show(program) == ALONG
    (y,), grad = interpret(program, [x, index], [50]), torch.randn(50, 4)
    backward, known = vjp(program, program.inputs[:1], [0], []), dict(zip(program.inputs, (x, index)))
    actual = interpret(backward.program, [grad, *map(known.get, backward.saved)], [50])
    torch.testing.assert_close(actual, list(torch.autograd.grad(y, x, grad)))


@pytest.mark.parametrize(("old", "new"), [("-1, 0, 3]", "-1, 0, 6]"), ("[4, 4, 4]", "[4, 4, 5]"), ("step=3", "step=4")])
def test_columns_outside_the_row_are_refused(old, new):
    with pytest.raises(ValueError, match="shapes do not fit"):
        parse(ALONG.replace(old, new))
