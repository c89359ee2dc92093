"""The vae ops against float64."""

from unittest import mock

import pytest
import torch
from fusion_patterns.linear import cublas, plan
from fusion_patterns.linear.program import Fold
from networks import MANY, SETTINGS, Net, check, make, planned_launches
from support import DEVICE, ops_run

from fusion_backend import registry
from fusion_backend.pattern import Gpu

registry.patterns()

H100 = Gpu(90, 132, 227 << 10)
KEPT = ["", "rows", "columns"]
NARROW, WIDE = (37, 24, 5), (300, 270, 20)
WEIGHTED = (
    "(a, b, w, n) t0 = div(a, n); t1 = mul(b, w); t2 = add(t0, t1); t3 = detach(t0); t4 = log(b); return t2, t3, t4"
)


def loss(rows, width, kept, setting="float32", **layout):
    net = make(rows, setting)
    x = net.input(rows, width, **layout)
    text = "(y, x, t, w) t0 = sub(x, t); t1 = mul(t0, t0); t2 = exp(w); t3 = mul(t1, t2); return t3"
    term = net.layer([], width, text, [x, net.input(rows, width), net.input(width)], torch.float32)
    net.outputs, net.folds = (), tuple(Fold(term, each) for each in kept)
    return net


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
    assert net.tensors[2].grad.tolist() == [0] * 5


def test_sums_span_the_slabs_of_a_long_batch():
    with mock.patch.object(plan, "_SLAB_ROWS", 40), torch.no_grad():
        for kept in (("", "rows"), ("columns", "")):
            net = make(131).vae(*WIDE, kept)
            torch.testing.assert_close(net.fused(), net.exact(), check_dtype=False, rtol=1e-5, atol=1e-5)


def test_nan_stays_in_its_own_row_and_column():
    net = loss(20, 21, KEPT)
    net.tensors[0].data[17, 18] = torch.nan
    everything, by_row, by_column = (x.isnan() for x in net.fused())
    assert everything and by_row.nonzero().tolist() == [[17]] and by_column.nonzero().tolist() == [[18]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("shape", "parts"), [((), 1), ((), 9), ((), 70_001), ((300,), 3), ((9,), 200), ((3,), 2000)])
def test_an_ending(shape, parts, dtype):
    a, b = (torch.rand(*shape, count, device=DEVICE, requires_grad=True) for count in (parts, 2))
    weight = torch.tensor(0.75, dtype=dtype, device=DEVICE, requires_grad=True)
    actual = torch.ops.fusion.vae_ending([a, b], [weight], [7], WEIGHTED, "float32 float32 float16")
    first, second = a.double().sum(-1) / 7, b.double().sum(-1)
    expected = [(first + second * weight).float(), first.float(), second.log().half()]
    assert [x.requires_grad for x in actual] == [True, False, True]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x[0].sum() + x[2].sum(), [a, b, weight]) for x in (actual, expected))
    )


@pytest.mark.gpu
def test_a_sum_of_a_hundred_million_terms_is_exact_and_repeats():
    net = loss(10_000, 10_000, [""])
    with torch.no_grad():
        (parts,) = torch.ops.fusion.vae(list(net.tensors.values()), str(net.program), True)
        first, second = (torch.ops.fusion.vae_ending([parts], [], [], "(s) return s", "float32")[0] for _ in "12")
        assert first == second and abs(first / net.exact()[0] - 1) < 2e-7


@pytest.mark.parametrize("rows", [128, 16384])
def test_the_two_heads_are_one_product_and_the_error_is_never_written(rows):
    net = Net(rows, device="meta").vae(784, 400, 20)
    inputs = list(net.tensors.values())
    launches = plan.launches(H100, net.program, inputs, net.program.empty_results(inputs))
    assert ["alternating(" in launch.kernel.config for launch in launches] == [False, True, False, False]
    tensors = [x for launch in launches for x in launch.arguments if isinstance(x, torch.Tensor)]
    wide = [x for x in tensors if x.shape == (rows, 784) and x.stride(0) == 784]
    assert wide and all(x.untyped_storage() is inputs[0].untyped_storage() for x in wide)


@pytest.mark.parametrize(("architecture", "rows", "count"), [(90, 16384, 7), (90, 128, 0), (80, 16384, 0)])
def test_hoppers_instructions_are_for_large_products_on_hopper(architecture, rows, count):
    net = Net(rows, device="meta").vae(784, 400, 20)
    launches = planned_launches(Gpu(architecture, 132, 227 << 10), net, False)
    assert sum(launch.kernel.native for launch in launches) == count


def test_a_training_step_with_few_rows_takes_nine_launches():
    net = Net(128, device="meta").vae(784, 400, 20)
    net.tensors[0].requires_grad_(False)
    assert len(planned_launches(H100, net, False)) == 9


def test_the_ops_follow_the_rules_for_custom_ops():
    net = make(9).vae(*NARROW)
    torch.library.opcheck(torch.ops.fusion.vae_forward, ([x.detach() for x in net.tensors.values()], str(net.program)))
    sums = [torch.rand(3, 5, device=DEVICE), torch.rand(2, device=DEVICE)]
    torch.library.opcheck(torch.ops.fusion.vae_totals, (sums, sums[1][:1].split(1), [3], WEIGHTED, "float32 " * 3))


@pytest.mark.parametrize(
    ("parts", "operands", "problem"),
    [
        ([(2,)], [], "other inputs"),
        ([(), (2,)], [()], "a dim to add up"),
        ([(2,), (2,)], [(2, 2)], "scalars or vectors"),
    ],
)
def test_tensors_that_do_not_fit_an_ending_are_refused(parts, operands, problem):
    tensors = ([torch.ones(shape, device=DEVICE) for shape in shapes] for shapes in (parts, operands))
    with pytest.raises((ValueError, RuntimeError), match=problem):
        torch.ops.fusion.vae_totals(*tensors, [3], WEIGHTED, "float32 " * 3)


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
