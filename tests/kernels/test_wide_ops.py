"""Wide layers, whose products stream a cast factor on Hopper."""

import pytest
import torch
from networks import BIAS, DROPPED, GATED, SETTINGS, TANH, TOLERANCE, Net, check, make, planned_launches
from support import DEVICE, needs_cuda_build
from test_build import check_compiles

from fusion_backend.pattern import ROWS, Gpu

H100 = Gpu(90, 132, 227 << 10)


def layer(*widths, text=BIAS, **weight):
    """The last width is the result's, and the others are those of the pieces of a cat."""

    def build(net):
        net.layer([net.input(ROWS, n) for n in widths[:-1]], widths[-1], text, **weight)
        return net

    return build


def summed(kept):
    return lambda net: net.end_in_sums(layer(600, 4100, text=DROPPED)(net).outputs, [kept])


def residual(net):
    net.layer([net.input(ROWS, 700)], 5001, GATED, [net.input(5001), net.input(ROWS, 5001)])
    return net


def by_columns(x):
    return x.T.contiguous().T


def deep(net):
    return net.end_in_sums(net.mlp(520, 2600, 1030, 2600).outputs, [""])


def in_chunks(net):
    return net.end_in_sums(net.mlp(512, 512, 512, 512).outputs, [""])


# With the rows, and what the code of a training step has in float32.
NETWORKS = {
    "many rows": (layer(530, 770), 6001, ["finish<1>", "StreamedGemm<Split<__nv_bfloat16>", "store_left_sums"]),
    "several bands": (layer(300, 400), 4000, ["finish<1>"]),
    "few rows": (layer(515, 9001), 130, ["finish_transposed", "StreamedGemm<Split<float>"]),
    "a long sum": (layer(9001, 1030), 129, ["join_splits", "clear_counters", "sum_rows"]),
    "a long sum of pieces": (layer(3, 2500, 70, 4001, 1100, text=TANH), 200, ["join_splits"]),
    "weights by columns": (layer(1000, 4500, layout=by_columns), 250, ["finish_transposed"]),
    "a residual": (residual, 197, ["finish_transposed"]),
    "sums of each row": (summed("rows"), 300, ["finish_transposed", "Noise"]),
    "sums of each column": (summed("columns"), 300, ["finish_transposed", "Noise"]),
    "a gated pair": (lambda net: net.gated(520, 1001), 1100, ["finish<2>", "alternating("]),
    "layers before a sum": (deep, 700, ["finish_transposed"]),
}


def planned(name, setting="float32"):
    build, rows, _ = NETWORKS[name]
    return planned_launches(H100, build(Net(rows, *SETTINGS[setting], device="meta")), False)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", NETWORKS)
def test_both_passes(name, setting):
    build, rows, _ = NETWORKS[name]
    check(build(make(rows, setting)), recompute=False)


@pytest.mark.gpu
def test_chunks_of_rows():
    check(in_chunks(make(70_001)), recompute=False)


def folded(net, kind, *widths):
    (y,) = layer(*widths)(net).outputs
    net.map(
        "(x) t0 = neg(x); return t0", [net.emit("fold", [y], torch.float32, (ROWS,), kind=kind)], (ROWS,), [y.dtype]
    )
    return net


@pytest.mark.parametrize("kind", ["max", "min", "logsumexp"])
@pytest.mark.parametrize("shape", [(0, 9, 300), (1, 9, 3), (70, 9, 1000), (37, 20, 9001), (130, 515, 40_003)], ids=str)
@torch.no_grad()
def test_a_fold_of_each_row(shape, kind):
    rows, *widths = shape
    net = folded(make(rows), kind, *widths)
    x, _, bias = net.tensors.values()
    bias.sub_(200 if kind != "min" else -200)  # so that a padding of zeros would win, and exp() alone would vanish
    x[1:2, 0], x[2:3, 1] = torch.nan, torch.inf
    torch.testing.assert_close(net.fused()[0].double(), net.exact()[0], atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("kind", ["max", "logsumexp"])
@pytest.mark.parametrize("first", [40, 0], ids=["some", "all"])
@torch.no_grad()
def test_a_fold_of_masked_columns(first, kind):
    net = folded(make(20), kind, 9, 300)
    *_, bias = net.tensors.values()
    bias[first:] = -torch.inf
    torch.testing.assert_close(net.fused()[0].double(), net.exact()[0], atol=1e-5, rtol=0)


@needs_cuda_build
@pytest.mark.parametrize("width", [100, 1000, 9001])
@torch.no_grad()
def test_the_kernels_of_a_fold_compile(width):
    for launch in planned_launches(H100, folded(Net(37, device="meta"), "logsumexp", 9, width), False):
        check_compiles(H100, launch)


@pytest.mark.parametrize("name", NETWORKS)
def test_each_network_has_its_code(name):
    code = "".join(x.kernel.config for x in planned(name))
    assert [x for x in ["StreamedGemm", *NETWORKS[name][2]] if x not in code] == []


@needs_cuda_build
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", NETWORKS)
def test_the_kernels_compile_and_fit(name):
    for launch in planned(name):
        check_compiles(H100, launch)


def cast_bytes(launches):
    tensors = (x for launch in launches for x in launch.arguments if isinstance(x, torch.Tensor))
    return sum(x.nbytes() for x in {x.untyped_storage() for x in tensors if x.dtype == torch.uint8})


def test_the_smaller_factor_is_cast():
    with torch.no_grad():
        launches = planned_launches(H100, layer(8192, 8192)(Net(1024, device="meta")), False)
    assert cast_bytes(launches) == 8 * 1024 * 8192


def test_chunks_of_rows_share_the_cast_weights():
    with torch.no_grad():
        launches = planned_launches(H100, in_chunks(Net(1 << 17, device="meta")), False)
    assert len(launches) > 6 and cast_bytes(launches) == 8 * 3 * 512 * 512


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(130, 515, 9001), (129, 9001, 1030), (3001, 530, 770), (512, 1024, 1024), (2048, 2048, 2048)], ids=str
)
def test_errors_are_within_twice_eagers(shape):
    rows, *widths = shape
    net = layer(*widths)(make(rows))
    x, weight, bias = leaves = list(net.tensors.values())
    grad = torch.randn(rows, len(bias), device=DEVICE)
    true, eager, ours = (
        (y, *torch.autograd.grad(y, leaves[:2], grad.to(y.dtype)))
        for y in (net.exact()[0], torch.addmm(bias, x, weight.T), net.fused(False)[0])
    )
    assert all((a - c).norm() <= 2 * (b - c).norm() for a, b, c in zip(ours, eager, true))


@pytest.mark.gpu
def test_split_sums_repeat_every_bit():
    net = NETWORKS["a long sum"][0](make(129))
    with torch.no_grad():
        first, *others = (net.fused()[0] for _ in range(20))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["few rows", "a long sum", "many rows"])
def test_nan_and_infinity_stay_in_their_rows_and_columns(name):
    build, rows, _ = NETWORKS[name]
    net = build(make(rows))
    x, weight, _ = net.tensors.values()
    with torch.no_grad():
        x[[1, 70, -1], [3, 0, -1]] = x.new_tensor([torch.nan, torch.inf, -torch.inf])
        weight[[5, -1], [9, 20]] = x.new_tensor([torch.nan, torch.inf])
        actual, expected, tolerance = net.fused()[0].double(), net.exact()[0], 4 * TOLERANCE["float32"]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
