"""The vae ops against float64."""

from unittest import mock

import pytest
import torch
from fusion_patterns.rows import cublas, plan
from fusion_patterns.rows.ops import empty_outputs
from networks import MANY, SETTINGS, Net, check, make, planned_launches
from support import ops_run

from fusion_backend import registry
from fusion_backend.pattern import ROWS, Gpu

registry.patterns()

H100 = Gpu(90, 132, 227 << 10)
KEPT = ["", "rows", "columns"]
NARROW, WIDE = (37, 24, 5), (300, 270, 20)
WEIGHTED = (
    "(a, b, w, n) t0 = div(a, n); t1 = mul(b, w); t2 = add(t0, t1); t3 = detach(t0); t4 = log(b); return t2, t3, t4"
)


def loss(rows, width, kept, setting="float32", **layout):
    net = make(rows, setting)
    x = net.input(ROWS, width, **layout)
    text = "(x, t, w) t0 = sub(x, t); t1 = mul(t0, t0); t2 = exp(w); t3 = mul(t1, t2); return t3"
    term = net.map(text, [x, net.input(ROWS, width), net.input(width)], x.shape, [torch.float32])
    return net.end_in_sums([term] * len(kept), kept)


def tensor(net, place):
    return net.tensors[net.program.inputs[place]]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("sizes", [NARROW, WIDE], ids=["narrow", "wide"])
def test_a_conditional_vae(sizes, setting):
    check(make(37, setting).vae(*sizes), recompute=sizes == NARROW)


@pytest.mark.parametrize("setting", ["float32", "autocast"])
@pytest.mark.parametrize(("sizes", "recompute"), [(NARROW, True), (NARROW, False), (WIDE, False)], ids=str)
@pytest.mark.parametrize("rows", [1, MANY])
def test_sums_of_each_row_and_each_column(rows, sizes, recompute, setting):
    check(make(rows, setting).vae(*sizes, ("columns", "rows")), recompute)


@pytest.mark.parametrize("setting", SETTINGS)
def test_large_products_with_odd_sizes(setting):
    check(make(MANY // 2, setting).vae(301, 263, 20), recompute=False)


@pytest.mark.parametrize("graded", [[0], [1]], ids=["kl", "error"])
def test_a_gradient_for_one_sum_alone(graded):
    check(make(37).vae(*WIDE), recompute=False, graded=graded)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (1, 1001), (17, 33), (MANY, 1), (MANY, 20), (70, 530)])
def test_a_loss_without_layers(rows, width):
    check(loss(rows, width, KEPT))


@pytest.mark.parametrize("layout", [lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 2)[:, 1::2]], ids=["T", "gaps"])
def test_a_loss_reads_strided_tensors(layout):
    check(loss(19, 35, [""], "float16", layout=layout))


def test_sums_of_no_rows_are_zero():
    net = loss(0, 5, KEPT)
    everything, by_row, by_column = net.fused()
    assert everything == 0 and by_row.shape == (0,) and by_column.tolist() == [0] * 5
    (everything + by_row.sum() + by_column.sum()).backward()
    assert tensor(net, 2).grad.tolist() == [0] * 5


def test_sums_span_the_chunks_of_a_long_batch():
    with mock.patch.object(plan, "CHUNK_ROWS", 40), torch.no_grad():
        for kept in (("", "rows"), ("columns", "")):
            net = make(131).vae(*WIDE, kept)
            torch.testing.assert_close(net.fused(), net.exact(), check_dtype=False, rtol=1e-5, atol=1e-5)


def test_nan_stays_in_its_own_row_and_column():
    net = loss(20, 21, KEPT)
    tensor(net, 0).data[17, 18] = torch.nan
    everything, by_row, by_column = (x.isnan() for x in net.fused())
    assert everything and by_row.nonzero().tolist() == [[17]] and by_column.nonzero().tolist() == [[18]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("rows", "width", "kept"),
    [(1, 1, ""), (40, 40, ""), (70_001, 3, ""), (300, 40, "rows"), (3200, 9, "columns"), (32_000, 3, "columns")],
)
def test_a_map_of_sums(rows, width, kept, dtype):
    net = make(rows)
    a, b = (net.sum(net.cast(net.input(ROWS, n, layout=torch.abs), torch.float32), kept) for n in (width, width))
    net.dtype = dtype
    net.map(WEIGHTED, [a, b, net.input(), net.size(7)], a.shape, [torch.float32, torch.float32, torch.float16])
    actual, expected = net.fused(), [y.to(x.dtype) for x, y in zip(net.outputs, net.exact())]
    assert [x.requires_grad for x in actual] == [True, False, True]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(actual[1], expected[1])
    leaves = list(net.tensors.values())
    torch.testing.assert_close(*(torch.autograd.grad(x[0].sum() + x[2].sum(), leaves) for x in (actual, expected)))


@pytest.mark.gpu
def test_a_sum_of_a_hundred_million_terms_is_exact_and_repeats():
    net = loss(10_000, 10_000, [""])
    with torch.no_grad():
        (first,), (second,) = net.fused(), net.fused()
        assert first == second and abs(first / net.exact()[0] - 1) < 2e-7


@pytest.mark.parametrize("rows", [128, 16384])
def test_the_two_heads_are_one_product_and_the_error_is_never_written(rows):
    net = Net(rows, device="meta").vae(784, 400, 20)
    inputs, sizes, _ = net.arguments
    *launches, _, _ = plan.launches(H100, net.program, inputs, sizes, empty_outputs(*net.arguments))
    assert ["alternating(" in launch.kernel.config for launch in launches[-4:]] == [False, True, False, False]
    assert len(launches) == 4 + (rows > 128)  # with the one that casts weights for Hopper's instructions
    tensors = [x for launch in launches for x in launch.arguments if isinstance(x, torch.Tensor)]
    wide = [x for x in tensors if x.shape == (rows, 784) and x.stride(0) == 784]
    assert wide and all(x.untyped_storage() is inputs[0].untyped_storage() for x in wide)


@pytest.mark.parametrize(("architecture", "rows", "count"), [(90, 16384, 7), (90, 128, 0), (80, 16384, 0)])
def test_hoppers_instructions_are_for_large_products_on_hopper(architecture, rows, count):
    net = Net(rows, device="meta").vae(784, 400, 20)
    launches = planned_launches(Gpu(architecture, 132, 227 << 10), net, False)
    assert sum(launch.kernel.native for launch in launches) == count


def test_a_training_step_with_few_rows_takes_nine_launches_beside_its_sums():
    net = Net(128, device="meta").vae(784, 400, 20)
    tensor(net, 0).requires_grad_(False)
    assert sum("kTeam" not in x.kernel.config for x in planned_launches(H100, net, False)) == 9


def test_the_ops_follow_the_rules_for_custom_ops():
    net = make(9).vae(*NARROW)
    inputs, *more = net.arguments
    torch.library.opcheck(torch.ops.fusion.vae_forward, ([x.detach() for x in inputs], *more))


@pytest.mark.parametrize(
    ("setting", "sizes", "products"),
    [
        ("autocast", (272, 264, 20), 2),
        ("float16", (272, 264, 20), 2),
        ("autocast", (272, 263, 20), 0),
        ("tf32", (272, 264, 20), 0),
    ],
    ids=str,
)
def test_large_weight_gradients_in_16_bits_go_to_cublas(setting, sizes, products):
    with mock.patch.object(cublas, "_LEAST_ROWS", 64):
        net = make(72, setting).vae(*sizes)
        loss = sum(y.sum() for y in net.fused(False))
        names = ops_run(loss.backward)
        assert names.count("aten::mm") == products and "fusion::vae_backward" in names
        check(net, recompute=False)
