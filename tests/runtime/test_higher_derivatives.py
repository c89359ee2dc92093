"""`autograd.grad(..., create_graph=True)` on the results of a compiled model, against eager in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fusion_patterns.rows import higher
from scaffolds import Body, ConvBlock, images
from support import DEVICE, compiled, launches_on, needs_cuda_build, ops_run
from torch import nn

from fusion_backend.pattern import Gpu
from fusion_backend.rows.text import recipe
from fusion_backend.runtime.nvrtc import compile_kernel

FUSED = {"fuse": "always"}


def grad(y, *inputs):
    return torch.autograd.grad(y, inputs, torch.ones_like(y), create_graph=True)


def net(body, width=12):
    layers = {"a": nn.Linear(3, width), "b": nn.Linear(width, width), "c": nn.Linear(width, 1)}
    stack = nn.Parameter(torch.randn(4, 3, 5)), nn.Parameter(torch.randn(4, 5, 1))
    others = {"norm": nn.LayerNorm(width), "scale": nn.Parameter(torch.tensor(0.7)), "stack": nn.ParameterList(stack)}
    return Body(body, **layers, **others).to(DEVICE)


def mlp(activation):
    return lambda m, x, t: m.c(activation(m.b(activation(m.a(torch.cat([x, t], -1))))))


TANH = mlp(torch.tanh)


def points(rows=9):
    return torch.randn(rows, 2, device=DEVICE), torch.randn(rows, 1, device=DEVICE)


def derivatives(run, model, x, t, order):
    """Those by x and t up to that order, and the gradients of a loss that reads them all."""
    found = [u := run(x, t)]
    for _ in range(order):
        u_x, u_t = torch.autograd.grad(u.sin().sum(), (x, t), create_graph=True, materialize_grads=True)
        found += [u := u_x, u_t]
    leaves = [x, t, *(p for p in model.parameters() if p.requires_grad)]
    loss = sum(y.square().mean() for y in found)
    return [*found, *torch.autograd.grad(loss, leaves, allow_unused=True)]


def assert_near(actual, expected, tolerance=1e-4):
    assert [x is None for x in actual] == [x is None for x in expected]
    for i, (got, true) in enumerate(zip(actual, expected)):
        if true is not None:
            assert got.shape == true.shape and (got - true).norm() <= tolerance * max(true.norm(), 1e-2), i


def check(model, inputs, order=2, run=None, observe=derivatives, tolerance=1e-4):
    run = compiled(model, FUSED) if run is None else run
    exact = copy.deepcopy(model).double()
    expected = observe(exact, exact, *(x.double().requires_grad_() for x in inputs), order)
    actual = observe(run, model, *(x.clone().requires_grad_() for x in inputs), order)
    assert_near(actual, expected, tolerance)


@pytest.mark.parametrize("order", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_each_order_and_the_gradients_through_it(order):
    check(net(TANH), points(), order)


ACTIVATIONS = {
    "sin": torch.sin,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "steep softplus": lambda x: F.softplus(x, beta=400),
    "elu of large values": lambda x: F.elu(300 * x) / 300,
    "mish of large values": lambda x: F.mish(300 * x) / 300,
    "log_sigmoid": F.logsigmoid,
    "a detached factor": lambda x: x.tanh() * x.sin().detach(),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    check(net(mlp(ACTIVATIONS[name])), points(), tolerance=1e-3)


def hidden(m, x, t):
    return m.a(torch.cat([x, t], -1)).tanh()


def normed(norm, h):
    """The truth is written out, since the third derivative of PyTorch's op takes its statistics for constants."""
    if h.dtype == torch.float32:
        return norm(h)
    return (h - h.mean(1, True)) * (h.var(1, False, True) + norm.eps).rsqrt() * norm.weight + norm.bias


def ensemble(m, x, t):
    return (torch.cat([x, t], -1) @ m.stack[0]).tanh() @ m.stack[1]


BODIES = {
    "a tied layer": lambda m, x, t: m.c(m.b(m.b(hidden(m, x, t)).tanh()).tanh()),
    "a residual": lambda m, x, t: m.c((h := hidden(m, x, t)) + m.b(h).sin()),
    "a learnt scale": lambda m, x, t: m.c((m.scale * m.b(hidden(m, x, t))).tanh()),
    "a hard constraint": lambda m, x, t: t * TANH(m, x, t) + x[:, :1].sin(),
    "an input as a factor": lambda m, x, t: m.c(m.b(hidden(m, x, t) * t).tanh()),
    "a layer norm": lambda m, x, t: m.c(normed(m.norm, m.b(hidden(m, x, t))).tanh()),
    "a softmax": lambda m, x, t: m.c(m.b(hidden(m, x, t)).softmax(1)),
    "a mean": lambda m, x, t: TANH(m, x, t).square().mean().exp(),
    "a squeezed result": lambda m, x, t: TANH(m, x, t).squeeze(1),
    "a sliced result": lambda m, x, t: m.b(hidden(m, x, t))[1:, 2],
    "a detached input": lambda m, x, t: TANH(m, x.detach(), t) * x[:, 1:],
    "a detached bias": lambda m, x, t: m.c(F.linear(hidden(m, x, t), m.b.weight, m.b.bias.detach()).tanh()),
    "stacked columns": lambda m, x, t: m.c(m.a(torch.stack([x[:, 1], x[:, 0], t[:, 0]], 1)).tanh()),
    "a gate": lambda m, x, t: m.c((h := m.b(hidden(m, x, t))).flip(1) * h.sigmoid()),
    "a largest value": lambda m, x, t: m.b(hidden(m, x, t)).sin().amax(1, keepdim=True),
    "an ensemble": ensemble,
    "a last sigmoid": lambda m, x, t: TANH(m, x, t).sigmoid(),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", BODIES)
def test_networks(name):
    check(net(BODIES[name]), points())


@pytest.mark.parametrize("width", [160, 264], ids=["stored layers", "an op for each layer"])
def test_wider_networks(width):
    check(net(TANH, width), points())


@pytest.mark.parametrize("width", [12, 160])
def test_frozen_weights_and_a_large_input_that_is_no_leaf(width, monkeypatch):
    monkeypatch.setattr("fusion_backend.runtime.pullback._HELD_BYTES", 0)
    model = net(TANH, width).requires_grad_(False)
    check(model, points(), observe=lambda run, *rest: derivatives(lambda x, t: run(x * t, t), *rest))


def test_a_deep_network_is_cut_into_stages():
    layers = [x for n in (3, *[8] * 11) for x in (nn.Linear(n, 8), nn.Tanh())]
    check(Body(lambda m, x, t: m.net(torch.cat([x, t], 1)), net=nn.Sequential(*layers)).to(DEVICE), points(), 3)


def test_leading_axes():
    check(net(TANH), [x.view(3, 4, -1) for x in points(12)])


def test_batch_sizes_that_change():
    run = compiled(model := net(TANH), FUSED)
    for rows in (9, 5, 14):
        check(model, points(rows), run=run)


def test_a_derivative_by_the_parameters():
    def hessian_products(run, model, x, t, order):
        found, leaves = [run(x, t)], [p for layer in (model.a, model.b, model.c) for p in layer.parameters()]
        for _ in range(order):
            found = grad(sum(y.sin().sum() for y in found), *leaves, x, model.scale)
        return found

    check(net(BODIES["a learnt scale"]), points(), 3, observe=hessian_products)


def test_dropout_keeps_its_mask():
    run = compiled(net(lambda m, x, t: F.dropout(m.b(hidden(m, x, t)).exp(), 0.5)), FUSED)
    x, t = (x.requires_grad_() for x in points(40))
    y = run(x, t)
    (slope,) = grad(y[:, 0], x)
    for derivative in (slope, *grad(slope, x)):
        assert torch.equal(derivative.any(1), y[:, 0] != 0)


def test_under_autocast():
    run = compiled(model := net(TANH), FUSED)
    check(model, points(64), run=torch.autocast(DEVICE, torch.bfloat16)(run), tolerance=0.1)


def test_a_write_to_a_bias_after_the_forward_pass():
    def writing(run, model, *rest):
        def forward(x, t):
            u = run(x, t)
            model.a.bias.data.add_(1)
            return u

        return derivatives(forward, model, *rest)

    check(net(TANH), points(), observe=writing)


def test_a_burgers_step_runs_a_few_ops_and_nothing_else():
    run, (x, t) = compiled(net(TANH), FUSED), (x.requires_grad_() for x in points())

    def step():
        u_x, u_t = grad(run(x, t), x, t)
        (u_t + grad(u_x, x)[0]).sum().backward()

    step()
    names = ops_run(step)
    assert (names.count("fusion::linear_forward"), names.count("fusion::linear_backward")) == (1, 4)
    assert not {"aten::mm", "aten::addmm", "aten::tanh_backward"} & set(names)


def test_an_input_that_is_changed_in_place_is_an_error():
    run, (x, t) = compiled(net(TANH).requires_grad_(False), FUSED), points()
    u = run(y := x.requires_grad_() * 2, t)
    y.mul_(3)
    with pytest.raises(RuntimeError, match="changed in place"):
        grad(u, x)


def two_heads(m, x, t):
    return m.c(h := hidden(m, x, t)), m.b(h)


def penalised(u, x, model, order=1):
    """The gradients of a loss on a derivative."""
    for _ in range(order):
        (u,) = grad(u, x)
    u.square().sum().backward()
    return [x.grad, *(p.grad for p in model.parameters())]


@pytest.mark.parametrize("width", [12, 264], ids=["one op", "an op for each layer"])
@pytest.mark.parametrize("head", [0, 1])
def test_the_other_head_gets_no_gradient(head, width):
    check(net(two_heads, width), points(), observe=lambda run, model, x, t, _: penalised(run(x, t)[head], x, model))


def test_the_other_outputs_infinite_slope_does_not_matter():
    model = net(lambda m, x, t: (m.c(h := hidden(m, x, t)), ((y := m.b(h)) * (y > 0)).sqrt()))
    check(model, points(), observe=lambda run, model, x, t, _: penalised(run(x, t)[0], x, model))


@pytest.mark.parametrize("body", [TANH, two_heads])
@pytest.mark.parametrize("first_order", [False, True])
def test_a_parameters_hooks_are_called_only_with_a_gradient(body, first_order):
    def hooked(run, model, x, t, order):
        calls = torch.zeros(len(leaves := list(model.parameters())), device=DEVICE)
        for count, p in zip(calls, leaves):
            p.register_hook(lambda g: g.clamp(-0.5, 0.5))
            p.register_post_accumulate_grad_hook(
                lambda p, count=count: (count.add_(1 + p.grad.detach().norm()), None)[1]
            )
        u = run(x, t) if body is TANH else run(x, t)[0]
        if first_order:
            return [*torch.autograd.grad(u.sum(), leaves, create_graph=True, allow_unused=True), calls]
        return [*penalised(u, x, model), calls]

    check(net(body), points(), observe=hooked)


def test_an_input_that_the_derivative_does_not_depend_on_is_not_reached():
    def hooked(run, model, x, t, order):
        (shift := 2 * t).register_hook(lambda g: g.clamp(-1, 1))
        return [*penalised(run(x, shift), x, model), t.grad]

    check(net(lambda m, x, t: TANH(m, x, x[:, :1]) + t), points(), observe=hooked)


def test_a_hook_on_an_input_that_only_another_derivative_depends_on_gets_a_tensor():
    def hooked(run, model, x, t, order):
        (later := 2 * t).register_hook(lambda g: seen.append(g.norm()))
        slope, _ = grad(run(x, later), x, later)
        slope.square().sum().backward()
        return [x.grad, t.grad]

    seen = []
    check(net(lambda m, x, t: TANH(m, x, x[:, :1]) + t.sin()), points(), observe=hooked)


def frozen_meanwhile(first, thaw=True):
    """From the derivative of that order on."""

    def observe(run, model, x, t, order):
        u = run(x, t)
        for i in range(1, order + 1):
            model.requires_grad_(i < first)
            (u,) = grad(u, x)
        return penalised(u, x, model.requires_grad_(thaw), 0)

    return observe


@pytest.mark.parametrize("width", [12, 264])
@pytest.mark.parametrize("first", [1, 2])
def test_layers_that_are_frozen_while_a_derivative_is_taken(first, width):
    check(net(TANH, width), points(), observe=frozen_meanwhile(first))


def test_a_frozen_parameter_of_which_eager_would_lose_a_part_of_the_gradient_is_an_error():
    check(net(BODIES["a learnt scale"]), points(), 1, observe=frozen_meanwhile(1, thaw=False))
    with pytest.raises(RuntimeError, match=r"was frozen.*Leave its requires_grad"):
        check(net(BODIES["a learnt scale"]), points(), 1, observe=frozen_meanwhile(1))


def through_the_output(run, model, x, t, order):
    u = slope = run(x, t)
    for _ in range(order):
        (slope,) = grad(slope, x)
    u.register_hook(lambda g: g.flip(0))
    u.retain_grad()
    (100 * slope.square().sum() + u.sum()).backward()
    return [u.grad, x.grad, *(p.grad for p in model.parameters())]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "reciprocal", "relu", "rsqrt", "sigmoid", "sqrt", "tan", "tanh", "sin"]
)
def test_a_derivative_that_reads_the_output_passes_through_its_hooks(name):
    model = net(lambda m, x, t: getattr(torch, name)(TANH(m, x, t) / 4 + 0.75))
    check(model, points(), observe=through_the_output)


ENDINGS = {
    "leading axes": lambda: (net(lambda m, x, t: TANH(m, x, t).sigmoid()), [x.view(3, 4, -1) for x in points(12)]),
    "an op for each layer": lambda: (net(lambda m, x, t: m.b(hidden(m, x, t)).tanh(), 264), points()),
    "a squeezed result": lambda: (net(lambda m, x, t: TANH(m, x, t).squeeze(1).tanh()), points()),
    "a view of the result": lambda: (net(lambda m, x, t: TANH(m, x, t).tanh().squeeze(1)), points()),
    "a loss": lambda: (net(lambda m, x, t: TANH(m, x, t).square().mean().sqrt()), points()),
    "an ensemble": lambda: (net(lambda m, x, t: ensemble(m, x, t).tanh()), points()),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ENDINGS)
def test_the_hooks_of_other_outputs(name):
    check(*ENDINGS[name](), observe=through_the_output)


def test_the_hooks_of_an_output_under_autocast():
    def observe(run, model, x, t, order):
        return through_the_output(torch.autocast(DEVICE, torch.bfloat16)(run), model, x, t, order)

    check(net(lambda m, x, t: TANH(m, x, t).sigmoid()), points(64), 1, observe=observe, tolerance=0.05)


def test_a_hook_on_a_softmax_that_a_higher_derivative_would_pass_by_is_an_error():
    run = compiled(model := net(lambda m, x, t: m.b(hidden(m, x, t)).softmax(1)), FUSED)
    check(model, points(), run=run)
    with pytest.raises(RuntimeError, match=r"has a hook.*outside the compiled"):
        check(model, points(), 1, run, through_the_output)


def test_so_it_is_after_the_softmax_was_freed():
    run = compiled(net(lambda m, x, t: m.b(hidden(m, x, t)).softmax(1)).to(DEVICE), FUSED)
    x, t = (x.to(DEVICE).requires_grad_() for x in points())
    u = run(x, t)
    u.register_hook(lambda g: 2 * g)
    u = u[:, 0].sum()
    with pytest.raises(RuntimeError, match=r"has a hook.*outside the compiled"):
        grad(u, x)[0].square().sum().backward()


REFUSED = {
    "fusion::conv_norm has only a first": lambda: (ConvBlock(lambda m, x: m.bn(x).tanh()), images(3, 8, 4, 4), FUSED),
    "a product along a row": lambda: (net(lambda m, x, t: m.b(hidden(m, x, t)).prod(1)), points(), FUSED),
    "not fused whole": lambda: (net(TANH), points(), {"fuse": "never", "remainder": "eager"}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_where_it_cannot_work_the_first_derivative_is_right_and_the_second_says_what_to_do(reason):
    model, inputs, options = REFUSED[reason]()
    x, *others = (x.to(DEVICE).requires_grad_() for x in inputs)
    run = compiled(model.to(DEVICE), options)
    (slope,), (expected,) = (grad(each(x, *others).sin(), x) for each in (run, model))
    torch.testing.assert_close(slope, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match=f"{reason}.*torch.func.grad"):
        grad(slope * x, x)


@needs_cuda_build
@pytest.mark.slow
@pytest.mark.parametrize("rows", [100, 1 << 16])
@pytest.mark.parametrize("name", ["a tied layer", "a mean", "a layer norm", "an ensemble", "a last sigmoid"])
def test_the_kernels_compile_and_fit_the_device(name, rows, monkeypatch):
    gpu, launches = Gpu(90, 132, 227 << 10), []

    def planning(stage, text):
        inputs = [torch.empty(x.sized(rows), dtype=x.dtype, device="meta") for x in stage.inputs]
        launches.extend(launches_on(gpu, lambda: torch.ops.fusion.linear_backward(inputs, [rows, 1], text)))
        return text

    higher._derived.cache_clear()
    monkeypatch.setattr(higher, "recipe", lambda stage: planning(stage, recipe(stage)))
    check(net(BODIES[name]), points(), 1)
    assert launches
    for launch in launches:
        assert launch.kernel.name.encode() in compile_kernel(launch.kernel, gpu.architecture)
        assert launch.shared_bytes <= gpu.shared_bytes and 8 * len(launch.arguments) <= 32764
