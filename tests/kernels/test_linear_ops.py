"""The linear ops against float64. On a GPU, the sizes take each kernel through each of its layouts."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from fusion_patterns.rows import calls
from networks import BIAS, DROPPED, MANY, RELU, SETTINGS, SILU, SOME, TOLERANCE, Net, check, make
from support import DEVICE, ops_run

from fusion_backend import registry
from fusion_backend.pattern import ROWS, Gpu
from fusion_backend.runtime import driver

registry.patterns()

every_precision = pytest.mark.parametrize("setting", SETTINGS)
two_precisions = pytest.mark.parametrize("setting", ["float32", "autocast"])
either_way = pytest.mark.parametrize("recompute", [True, False], ids=["recomputed", "stored"])


@every_precision
@pytest.mark.parametrize("rows", [1, 37, SOME, MANY])
def test_a_narrow_chain(rows, setting):
    check(make(rows, setting).mlp(32, 64, 64, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(32, 64, 64, 16), (3, 63, 100, 1)], ids=str)
def test_a_narrow_chain_on_the_plain_cores(widths, monkeypatch):
    geforce, loaded = replace(Gpu.of(0), slow_tensor_cores=True), mock.Mock(wraps=driver.load_kernel)
    monkeypatch.setattr(Gpu, "of", lambda device: geforce)
    monkeypatch.setattr(driver, "load_kernel", loaded)
    check(make(MANY + 3).mlp(*widths, text=SILU), recompute=False)  # on rows for which the launcher has no plan yet
    assert any("Chain<float," in call.args[0].config for call in loaded.call_args_list)


@every_precision
@pytest.mark.parametrize("width", [40, 128])
def test_equal_layers_over_few_rows(width, setting):
    check(make(37, setting).mlp(5, width, width, width, 3))


@two_precisions
@either_way
@pytest.mark.parametrize("rows", [19, MANY])
def test_widths_that_fill_no_block(rows, setting, recompute):
    check(make(rows, setting).mlp(3, 63, 100, 1, text=SILU), recompute)


@two_precisions
@pytest.mark.parametrize("rows", [3, 20, SOME, MANY])
def test_eight_layers_of_256_with_a_skip(rows, setting):
    check(make(rows, setting).nerf(), recompute=False)


@every_precision
@pytest.mark.parametrize(
    "sizes", [(1, 1000, 520), (70, 301, 263), (256, 40, 7), (MANY, 20, 300), (MANY, 600, 24)], ids=str
)
def test_one_layer(sizes, setting):
    rows, inputs, outputs = sizes
    net = make(rows, setting)
    net.layer([net.input(ROWS, inputs)], outputs, SILU)
    check(net, recompute=False)


@pytest.mark.parametrize(("rows", "function"), [(40, "tanh"), (40, "sin"), (MANY, "sin")])
def test_float32_is_as_exact_as_eager_with_few_rows_or_a_sine(rows, function):
    net = make(rows)
    net.layer([net.input(ROWS, 64)], 64, f"(y) t0 = mul(y, 30.0); t1 = {function}(t0); return t1", [])
    x, w = net.tensors.values()
    with torch.no_grad():
        (true,), eager = net.exact(), getattr(torch, function)(30 * (x @ w.T))
        assert (net.fused()[0] - true).norm() <= 2 * (eager - true).norm()


@pytest.mark.parametrize("rows", [9, MANY])
def test_a_wide_input_to_a_narrow_chain(rows):
    check(make(rows).mlp(784, 48, 20, 10), recompute=False)


@two_precisions
@either_way
@pytest.mark.parametrize("rows", [21, MANY])
def test_branches_residuals_and_operands_of_every_shape(rows, setting, recompute):
    net = make(rows, setting)
    x, extra = net.input(ROWS, 24), net.input(ROWS, 5)
    both = "(y, b) t0 = add(y, b); t1 = tanh(t0); t2 = sin(t0); return t1, t2"
    first, second = net.layer([x, extra], 24, both)
    scaled = "(y, a, b, c, d) t0 = mul(y, a); t1 = add(t0, b); t2 = mul(t1, c); t3 = add(t2, d); return t3"
    operands = [net.input(1, 24), net.input(ROWS, 1), net.input(), x]
    joined = net.layer([first], 24, scaled, operands, dtype=torch.float32)
    side = net.layer([second, joined], 40)
    last = net.layer([side, extra], 24, "(y, a) t0 = mul(y, a); return t0", [first])
    net.outputs = (last, second)
    check(net, recompute)
    check(net, recompute, graded=[1])


@two_precisions
@pytest.mark.parametrize(
    ("rows", "width", "cut", "recompute"),
    [(0, 20, False, True), (37, 20, False, True), (MANY, 64, False, True), (MANY, 37, True, True)]
    + [(37, 200, True, False), (MANY, 200, False, False), (SOME, 264, False, False)],
)
def test_a_tied_layer(rows, width, cut, recompute, setting):
    check(make(rows, setting).tied(width, 3, cut), recompute)


def test_a_tied_layer_gets_its_gradients_from_one_op():
    (y,) = make(9).tied(20, 3, cut=True).fused()
    grad = torch.ones_like(y)
    names = ops_run(lambda: y.backward(grad))
    assert names.count("fusion::linear_backward") == 1 and not {"aten::add", "aten::add_"} & set(names)


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "every other column": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "a slice": lambda x: torch.cat([x, x[:, :2]], 1)[:, :-2],
    "one row repeated": lambda x: x[:1].expand(x.shape),
    "one column repeated": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize("setting", ["float32", "float16"])
@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs_weights_and_gradients(layout, layers, setting):
    def laid_out(x):
        return LAYOUTS[layout](x.abs())  # repeated values of either sign would cancel

    net = make(22, setting)
    x = net.input(ROWS, 36, layout=laid_out)
    for _ in range(layers):
        x = net.layer([x], 20, BIAS, layout=laid_out)
    check(net, layout=laid_out)


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    pick = random.Random(seed)
    net = make(pick.choice([2, 50, SOME, MANY]), pick.choice(list(SETTINGS)))
    values = [net.input(ROWS, pick.randint(1, 70), grad=pick.random() < 0.5) for _ in range(2)]
    for _ in range(pick.randint(2, 4)):
        stream = [values[-1], *pick.sample(values, pick.randint(0, 1))]
        values.append(net.layer(stream, pick.choice([2, 17, 48, 80, 130]), SILU, grad=pick.random() < 0.8))
    net.outputs = tuple({values[-1], pick.choice(values[2:])})
    check(net, pick.random() < 0.5)


def test_more_live_values_than_shared_memory_holds():
    net = make(5)
    values = [net.input(ROWS, 8)]
    for _ in range(16):
        values.append(net.layer(values[-1:], 256))
    net.layer(values[1:], 8)
    with torch.no_grad():
        torch.testing.assert_close(net.fused()[0], net.exact()[0].float())


@pytest.mark.gpu
@two_precisions
def test_rows_that_pass_in_chunks(setting):
    check(make(100_003, setting).mlp(16, 256, 200, 256, 3, text=DROPPED), recompute=False)


@pytest.mark.parametrize(
    ("rows", "widths", "setting", "recompute"),
    [
        (37, (32, 64, 50, 16), "float32", True),
        (MANY, (32, 64, 50, 16), "autocast", True),
        (SOME, (20, 301, 8), "float32", False),
    ],
)
def test_dropout_is_drawn_alike_in_both_passes(rows, widths, setting, recompute):
    check(make(rows, setting).mlp(*widths, text=DROPPED), recompute)


@pytest.mark.parametrize(
    ("rows", "widths", "setting", "recompute"),
    [
        (37, (20, 64, 50, 3), "float32", True),
        (MANY, (20, 64, 50, 3), "float32", True),
        (MANY, (32, 32, 16), "autocast", True),
        (SOME, (20, 256, 200, 8), "tf32", False),
        (MANY, (20, 256, 200, 8), "float16", False),
        (5, (300, 256, 256, 256, 256), "float32", False),
        (21, (20, 301, 8), "float32", False),
    ],
)
def test_norms_between_layers(rows, widths, setting, recompute):
    check(make(rows, setting).normed(*widths), recompute)


@pytest.mark.parametrize(("rows", "widths"), [(19, (40, 700)), (MANY, (40, 700)), (MANY, (32, 85, 32))])
def test_a_gated_pair_of_layers(rows, widths):
    check(make(rows).gated(*widths), recompute=len(widths) > 2)


def test_a_large_input_is_kept_as_autocast_rounds_it():
    net = make(max(MANY, 9000), "autocast").mlp(32, 64, 16)
    check(net)
    (y,) = net.fused()
    kept = [x for x in y.grad_fn.saved_tensors if len(x) == net.rows]
    assert [(x.shape[1], x.dtype) for x in kept] == [(32, torch.bfloat16)]


@either_way
def test_no_rows(recompute):
    check(make(0).mlp(16, 24, 8), recompute)


@every_precision
@pytest.mark.parametrize("layers", [1, 2])
def test_nan_and_infinity_stay_in_their_rows(layers, setting):
    net = make(6, setting)
    x = net.input(ROWS, 20)
    with torch.no_grad():
        net.tensors[x][[1, 3, 4], [3, 0, 19]] = net.tensors[x].new_tensor([torch.nan, torch.inf, -torch.inf])
        for width in (3, 5)[:layers]:
            x = net.layer([x], width, RELU)
        tolerance = 4 * TOLERANCE[net.precision]
        torch.testing.assert_close(
            net.fused()[0].double(), net.exact()[0], atol=tolerance, rtol=tolerance, equal_nan=True
        )


@pytest.mark.parametrize("rows", [5, MANY])
def test_padding_that_becomes_infinite_spoils_nothing(rows):
    net = make(rows)
    x = net.input(ROWS, 5, layout=lambda x: x.abs() + 1)
    x = net.layer([x], 7, "(y) t0 = log(y); return t0", [], layout=torch.abs)
    net.layer([x], 3)
    check(net)


@pytest.mark.parametrize("gradient", ["a slice", "one row repeated"])
@pytest.mark.parametrize("rows", [MANY, MANY // 64 * 64])
def test_rows_beyond_the_last_add_nothing_to_a_sum(rows, gradient):
    """They are infinite after the logarithm, and a repeated row does not end with the last."""
    net = make(rows)
    x = net.input(ROWS, 20, layout=lambda x: x.abs() + 1)
    x = net.layer([x], 40, "(y) t0 = log(y); return t0", [], layout=torch.abs)
    net.layer([x], 24, BIAS)
    check(net, layout=LAYOUTS[gradient])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [256, MANY])
def test_gradients_repeat_every_bit(rows):
    net = make(rows).mlp(32, 64, 64, 16)
    grad, leaves = torch.randn(rows, 16, device=DEVICE), list(net.tensors.values())
    first, *others = (torch.autograd.grad(net.fused(), leaves, grad) for _ in range(5))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free memory")
    net = Net(4, "bfloat16", torch.bfloat16, DEVICE).mlp(64, 16, 64)
    with torch.no_grad():
        expected = net.fused()[0]
        x = net.program.inputs[0]
        net.tensors[x], net.rows = net.tensors[x].repeat((1 << 23) + 100, 1), (1 << 25) + 400
        torch.testing.assert_close(net.fused()[0][-4:], expected)


def test_the_ops_follow_the_rules_for_custom_ops():
    net = make(5).mlp(4, 8, 3)
    inputs, *more = net.arguments
    torch.library.opcheck(torch.ops.fusion.linear_forward, ([x.detach() for x in inputs], *more))
    torch.library.opcheck(torch.ops.fusion.linear, (inputs, *more, False))


@pytest.mark.parametrize(("index", "shape"), [(0, (5, 3)), (0, (6, 4)), (1, (7, 4)), (1, (8, 3)), (2, (7,))])
def test_tensors_that_do_not_fit_the_program_are_refused(index, shape):
    net = make(5).mlp(4, 8, 3)
    net.tensors[x := net.program.inputs[index]] = torch.zeros(shape, device=DEVICE)
    with torch.no_grad(), pytest.raises((ValueError, RuntimeError), match=f"{x.name} must be"):
        net.fused()


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("v2: f32[rows, 3] = matmul(v1, v0) return v2", "a new tensor"),
        ("v2: f32[rows, 2] = slice(v0, start=1) v3: f32[rows, 2] = map(v2) {return v2} return v3", "no slice"),
        ("v2: f32[] = sum(v0) v3: f32[] = map(v2) {return v2} return v3", "cannot bring its operands"),
        ("v2: f32[] = size(index=1) v3: f32[] = map(v2) {return v2} return v3", "a size is missing"),
    ],
)
def test_a_program_that_the_kernels_cannot_run_is_refused(body, problem):
    text = f"program(v0: f32[rows, 4], v1: f32[3, 4]) precision=float32 {body}"
    with pytest.raises((ValueError, RuntimeError), match=problem):
        torch.ops.fusion.linear_forward([torch.ones(n, 4, device=DEVICE) for n in (5, 3)], [5], text)


def columns_of(rows, width, dtype, start=0):
    """A slice of a wider matrix, whose alignment decides how many columns a thread reads at once."""
    return torch.randn(rows, width + 8, device=DEVICE).to(dtype)[:, start : start + width]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("left", "right", "start"), [(392, 136, 0), (264, 20, 4), (34, 530, 2), (520, 8, 0), (129, 70, 0)], ids=str
)
def test_weight_gradients_in_half_precision(left, right, start, precision):
    dtype = getattr(torch, precision)
    a, b, c = (columns_of(MANY, *each, start) for each in ((left, dtype), (right, dtype), (right, torch.float32)))
    like = torch.empty(left, right)
    products = calls.sums(precision, [calls.Sum(like, a, b)]) + calls.sums(precision, [calls.Sum(like, a, c)])
    for got, factor in zip(products, (b, c), strict=True):
        true = a.double().T @ factor.to(dtype).double()
        assert (got - true).norm() <= 1e-4 * true.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(1, 5000), (7, 1), (100, 24), (1025, 130), (5000, 301)])
def test_sums_of_rows_in_any_layout(rows, width, dtype):
    x = columns_of(rows, width, dtype)
    layouts = [
        x,
        columns_of(rows, width, dtype, 1),
        x.T.contiguous().T,
        x[:1].expand(x.shape),
        x[:, :1].expand(x.shape),
    ]
    sums = calls.sums("float32", [calls.Sum(torch.empty(width), each) for each in layouts])
    torch.testing.assert_close(
        sums, [each.double().sum(0).float() for each in layouts], rtol=1e-5, atol=1e-5 * rows**0.5
    )
