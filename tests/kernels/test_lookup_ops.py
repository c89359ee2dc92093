"""Row programs that look up rows, against float64. On a GPU, the sizes take both kernels through their layouts."""

import pytest
import torch
from networks import BIAS, MANY, SOME, check, make
from support import DEVICE

from fusion_backend import registry

registry.patterns()

TABLES = {  # with the width, and the number of indices in each row
    "odd": (7, 1, lambda x: x),
    "pairs": (2, 9, lambda x: x),
    "by columns": (12, 3, lambda x: x.T.contiguous().T),
    "shifted": (12, 2, lambda x: torch.cat([x[:, :1], x, x[:, :3]], 1)[:, 1:13]),
}


@pytest.mark.parametrize(
    ("rows", "setting"), [(1, "float32"), (37, "float16"), (SOME, "autocast"), (MANY, "float32"), (MANY, "float16")]
)
def test_both_ends_of_an_edge(rows, setting):
    check(make(rows, setting).edges(64, 64), recompute=rows != SOME)


@pytest.mark.parametrize("table", TABLES)
def test_tables_of_any_layout(table):
    net = make(SOME, "float16" if table == "pairs" else "float32")
    net.layer([net.lookup(*TABLES[table], wraps=True)], 100)
    check(net, recompute=False)


@pytest.mark.parametrize(
    ("rows", "setting", "width", "fields"),
    [(1, "float32", 1, 5), (37, "float16", 7, 3), (SOME, "autocast", 64, 1), (MANY, "float32", 2, 16)],
)
def test_places_that_the_kernel_computes(rows, setting, width, fields):
    check(make(rows, setting).field(width, fields), recompute=rows != SOME)


def test_a_grid_too_large_for_exact_sums(monkeypatch):
    monkeypatch.setattr("fusion_patterns.rows.gradients._MOST_ORDERED_TERMS", 0)
    check(make(37, "float32").field(1, 5))


def test_computed_places_in_a_grouped_gemm():
    net = make(70)
    rows = net.interpolation(12, 3, TABLES["by columns"][2])
    net.map("(x) t0 = tanh(x); return t0", [rows], rows.shape, [torch.float32])
    check(net)


@pytest.mark.parametrize("rows", [19, MANY])
def test_wide_layers(rows):
    net = make(rows, "autocast")
    net.layer([net.layer([net.lookup(256), net.lookup(200)], 256)], 256, BIAS)
    check(net, recompute=False)


def test_a_lookup_in_a_grouped_gemm():
    net = make(70)
    net.map("(x) t0 = tanh(x); return t0", [rows := net.lookup(20, 2)], rows.shape, [torch.float32])
    check(net)


def test_rows_that_pass_in_chunks_leave_a_table_of_their_height_whole():
    net = make(140_000 if DEVICE == "cuda" else 70)
    net.layer([net.layer([net.lookup(8, height=net.rows)], 300)], 4, BIAS)
    with torch.no_grad():
        torch.testing.assert_close(net.fused()[0].double(), net.exact()[0], atol=1e-4, rtol=0)


def test_no_rows_give_the_table_a_gradient_of_zeros():
    net = make(0).edges(8, 16)
    table = next(iter(net.tensors.values()))
    assert torch.equal(torch.autograd.grad(net.fused()[0].sum(), table)[0], torch.zeros_like(table))
