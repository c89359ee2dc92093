"""Row programs that reduce their rows by index or in groups, against float64."""

import pytest
import torch
from networks import BIAS, GATED, MANY, SOME, Net, check, make
from support import DEVICE

from fusion_backend.pattern import ROWS
from fusion_backend.rows.across import AS_A_POOL

COPY = "(x) return x"


def check_values(net):
    """Without gradients."""
    with torch.no_grad():
        (actual,), (expected,) = net.fused(), net.exact()
    torch.testing.assert_close(actual.double(), expected, atol=1e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "setting", "width"),
    [(1, "float32", 64), (37, "float16", 7), (SOME, "autocast", 10), (MANY, "float32", 64), (MANY, "float16", 20)],
)
def test_sums_by_index_and_the_gradient_of_a_table(rows, setting, width):
    check(make(rows, setting).messages(width, 64), recompute=rows != SOME)


@pytest.mark.parametrize("width", [1, 24, 300])
def test_a_sum_by_index_in_a_grouped_gemm(width):
    net = make(70)
    check(net.by_index(net.layer([net.input(ROWS, 20)], width), wraps=True), recompute=False)


def test_several_fields_of_one_table_get_one_gradient():
    net = make(SOME)
    net.layer([net.layer([net.lookup(6, 3, atomic=True)], 32)], 5, BIAS)
    check(net)


def test_rows_that_pass_in_chunks():
    net = make(70_008 if DEVICE == "cuda" else 72)
    x = net.layer([net.input(ROWS, 8)], 300, GATED, [net.input(300), net.repeat(300, 3, period=4)])
    y = net.layer([x], 4, BIAS)
    net.outputs = (*net.by_index(y, "max").outputs, *net.by_group(y, 24).outputs)
    with torch.no_grad():
        torch.testing.assert_close([y.double() for y in net.fused()], net.exact(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("reduction", ["by_index", "by_group"])
def test_extremes_keep_nan_and_infinity(reduction, kind):
    net = make(96)
    x = net.input(ROWS, 10, grad=False)
    values = net.tensors[x]
    values[::17, 0], values[::5, 1], values[:, 2], values[:, 3] = torch.nan, torch.inf, -torch.inf, -values[:, 3].abs()
    values[3, 4] = -values[0, 0]  # a NaN with the other sign
    y = net.map(COPY, [x], x.shape, [torch.float32])
    check_values(net.by_index(y, kind) if reduction == "by_index" else net.by_group(y, 24, kind))


@pytest.mark.parametrize(
    ("size", "sets", "setting", "width"),
    [
        (2, 3, "float32", 7),
        (7, 30, "float32", 20),
        (8, SOME, "float16", 64),
        (20, 9, "autocast", 100),
        (16, MANY // 16, "float32", 64),
        (400, 3, "float32", 256),
    ],
)
def test_sums_of_groups(size, sets, setting, width):
    check(make(size * sets, setting).sets(width, size), recompute=width < 100)


@pytest.mark.parametrize("kind", ["max", "min"])
def test_extremes_after_layers(kind):
    check(make(SOME).messages(20, 32, kind))
    check(make(5 * 48).sets(20, 48, kind))


@pytest.mark.parametrize(("size", "sets", "width"), [(7, 30, 20), (8, SOME, 64), (64, MANY // 64, 64), (400, 3, 300)])
def test_gradients_of_the_maxima_of_groups(size, sets, width):
    """The last layer is exact, so that float64 picks the same rows."""
    net = make(size * sets)
    x = net.input(ROWS, 3)
    y = net.layer([x], width, BIAS)
    for tensor in net.tensors.values():
        tensor.detach().mul_(8).round_()
    check(net.by_group(y, size, "max"), recompute=width < 100)


EXTREMES = {
    ("max", None): lambda groups: groups.amax(1),
    ("min", None): lambda groups: groups.amin(1),
    ("max", True): lambda groups: groups.max(1).values,
    ("min", True): lambda groups: groups.min(1).values,
    ("max", AS_A_POOL): lambda groups: torch.adaptive_max_pool1d(groups.mT, 1)[0].squeeze(2),
}


@pytest.mark.parametrize(("kind", "first"), EXTREMES)
@pytest.mark.parametrize("size", [48, 6, 3])
def test_ties_nan_and_infinity_get_eagers_gradients(kind, size, first):
    net = make(96)
    x = net.input(ROWS, 10)
    values = net.tensors[x].detach().round_()
    values[5::17, 0], values[::5, 1], values[:, 2] = torch.nan, torch.inf, -torch.inf
    values[1::3, 3] = torch.nan
    net.by_group(net.map(COPY, [x], x.shape, [torch.float32]), size, kind, first)
    (actual,), groups = net.fused(), net.tensors[x].view(-1, size, 10)
    expected = EXTREMES[kind, first](groups)
    grad = torch.randn_like(actual)
    found = [(y, *torch.autograd.grad(y, net.tensors[x], grad)) for y in (actual, expected)]
    torch.testing.assert_close(*found, equal_nan=True)


def test_one_number_for_each_group_is_broadcast():
    net = make(6 * 7)
    net.layer([net.layer([net.input(ROWS, 5)], 40, GATED, [net.input(40), net.repeat(1, 7)])], 3, BIAS)
    check(net)


@pytest.mark.parametrize(("kind", "filling"), [("sum", 0.0), ("max", 0.5)])
def test_no_rows_leave_the_table_empty(kind, filling):
    with torch.no_grad():
        (table,) = make(0).messages(8, 16, kind).fused()
    assert torch.equal(table, torch.full((30, 8), filling, device=DEVICE))


def test_rows_that_do_not_fill_their_groups_are_refused():
    with pytest.raises(ValueError, match="the rows do not fit"):
        Net(50, device=DEVICE).sets(8, 16).fused()
