"""Writes, hooks and copies around every family, with Inductor as the remainder. The result is eager's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from reference_models import FAMILIES, loss_of, ran_fused, tiny
from support import DEVICE, compiled, ops_run, report_on
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusion_backend import backend
from fusion_backend.match import choose, protect
from fusion_backend.match.checks import SafetyWarning

OPTIONS = {"fuse": "always"}


def linear(*widths):
    return nn.Linear(*widths).to(DEVICE)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def gradients(run, model, inputs, between=lambda: None):
    model.zero_grad()
    torch.manual_seed(0)
    outputs = run(*inputs)
    loss = loss_of(outputs)
    between()
    loss.backward()
    return {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_parameter_that_eager_does_not_read_may_change_before_the_backward_pass(name, autocast):
    model, inputs = tiny(name)
    model, inputs = model.to(DEVICE), [x.to(DEVICE) for x in inputs]
    state = copy.deepcopy(model.state_dict())

    def forward(*inputs):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            return model(*inputs)

    def after_changing(run, parameters):
        model.load_state_dict(state)
        return gradients(run, model, inputs, lambda: [x.data.add_(1) for x in parameters])

    def is_unread(parameter):
        return all(map(torch.equal, expected.values(), after_changing(forward, [parameter]).values()))

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected, run = after_changing(forward, []), compiled(forward, OPTIONS)
        unread = list(filter(is_unread, model.parameters()))
        torch.testing.assert_close(after_changing(run, unread), after_changing(run, []), rtol=1e-4, atol=1e-4)
    assert unread and ran_fused(ops_run(lambda: run(*inputs)), name)


def test_layers_before_a_detach_may_be_trained_before_the_backward_pass():
    model = nn.ModuleList(linear(8, 8) for _ in range(3))

    def forward(x):
        return model[2](model[1](model[0](x).tanh()).tanh().detach())

    x, run = randn(64, 8), compiled(forward, OPTIONS)
    expected = gradients(forward, model[2], [x])
    torch.testing.assert_close(gradients(run, model[2], [x], lambda: model[1].weight.data.neg_()), expected)


def test_parameters_in_one_buffer_count_as_separate():
    model, x = nn.Sequential(linear(8, 8), nn.Tanh(), linear(8, 8)), randn(64, 8)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    expected = gradients(model, model, [x])
    found = gradients(compiled(model, OPTIONS), model, [x], lambda: model[0].bias.data.add_(1))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rest", [lambda y: y, lambda y: y.cumsum(-1)], ids=["direct", "inductor"])
@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.data.add_(1)], ids=["seen", "through data"])
def test_a_large_input_may_be_written_before_the_backward_pass(rest, write):
    layer = linear(16, 8)

    def forward(a, b):
        return rest(layer(torch.cat([a, b], -1)).tanh())

    def gradient(run):
        x = start.clone()
        y = run(x, -x)
        write(x)
        return torch.autograd.grad(y.mean(), layer.weight)

    start, run = randn(2, 20_000, 8), compiled(forward, OPTIONS)
    torch.testing.assert_close(gradient(run), gradient(forward), rtol=1e-4, atol=1e-4)
    assert ran_fused(ops_run(lambda: run(start, -start)), "mlp")


def assigned(x):
    result = torch.zeros_like(x)
    result[:] = x
    return result


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "copy_of",
    [torch.clone, lambda x: x * 1, lambda x: x[:].repeat(1, 1), lambda x: torch.empty_like(x).copy_(x), assigned],
    ids=range(5),
)
def test_a_copy_that_the_model_makes_of_its_state_lasts(copy_of):
    model = nn.Sequential(linear(8, 8), nn.Tanh(), linear(8, 8))

    def forward(state):
        y = model(copy_of(state))
        state.copy_(y.detach())
        return y

    state = randn(64, 8)
    found = gradients(compiled(forward, OPTIONS), model, [state.clone()])
    torch.testing.assert_close(found, gradients(forward, model, [state]), rtol=1e-4, atol=1e-4)


def test_equal_calls_on_both_sides_of_a_barrier_give_separate_results():
    layer = linear(8, 8)

    def forward(x):
        first = layer(x).tanh()
        with torch.enable_grad():
            x = x.view_as(x)
        return first, layer(x).tanh(), first.cumsum(1)

    with torch.no_grad():
        first, second, _ = compiled(forward, OPTIONS)(randn(64, 8))
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()


def hooks_a_view(first, second, x):
    y = second(flat := first(x).relu().flatten(0, 1))
    flat.register_hook(lambda grad: 3 * grad)
    return y


def hooks_one_of_two_equal_values(first, second, x):
    a, b = first(x).relu(), first(x).relu()
    y = second(a) + second(b).square()
    a.register_hook(lambda grad: 3 * grad)
    return y


def hooks_a_residual_before_its_norm(first, second, x):
    y = F.layer_norm(total := second(x) + first(x).sin(), [8])
    total.register_hook(lambda grad: 3 * grad)
    return y


@pytest.mark.parametrize("body", [hooks_a_view, hooks_one_of_two_equal_values, hooks_a_residual_before_its_norm])
def test_a_hook_sees_the_gradient_of_its_own_tensor(body):
    model, x = nn.ModuleList([linear(8, 8), linear(8, 8)]), randn(2, 16, 8)
    run = compiled(lambda x: body(*model, x))
    torch.testing.assert_close(gradients(run, model, [x]), gradients(lambda x: body(*model, x), model, [x]))
    assert "fusion::linear_forward" in ops_run(lambda: run(x))


def test_a_hook_on_a_result_without_a_gradient_is_not_called():
    model, x = nn.ModuleList([linear(8, 8), linear(8, 8)]), randn(16, 8)

    def forward(x):
        y = model[1](h := model[0](x).tanh())
        y.register_hook(lambda grad: 3 * grad)
        return h * y.detach().cumsum(0)

    run = compiled(forward)
    torch.testing.assert_close(gradients(run, model, [x]), gradients(forward, model, [x]))
    assert "fusion::linear_forward" in ops_run(lambda: run(x))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(x):
    x.register_hook(lambda grad: -grad)
    return x


@pytest.mark.parametrize("turn", [Reversal.apply, hooked], ids=["function", "hook"])
@pytest.mark.parametrize(
    "outputs",
    [lambda turn, h: (y := turn(h), y[0]), lambda turn, h: (h, turn(h)[0])],
    ids=["with a view", "with its input"],
)
def test_a_turned_gradient_among_outputs_that_share_memory(outputs, turn):
    layer, x = linear(8, 8), randn(4, 8)

    def forward(x):
        return outputs(turn, layer(x).tanh())

    torch.testing.assert_close(gradients(compiled(forward), layer, [x]), gradients(forward, layer, [x]))


def test_a_gradient_reversal_between_layers_is_compiled():
    first, second, x = linear(8, 8), linear(8, 8), randn(4, 8)
    run = compiled(lambda x: (h := first(x).tanh(), second(Reversal.apply(h))))
    assert "fusion::linear_forward" in ops_run(lambda: run(x))


def residual_with_a_norm():
    branch = nn.Sequential(linear(32, 64), nn.ReLU(), nn.Dropout(), linear(64, 32))
    return lambda x: (h := x + branch(x), F.layer_norm(h, [32]))


def test_cheap_calls_that_run_twice_are_reported():
    report = pipeline_report(residual_with_a_norm(), randn(32, 32))
    assert [x.applied for x in report.matches] == [True, True]
    assert sum(x.summary.endswith("; 1 cheap call recomputed outside") for x in report.matches) == 2


def pipeline_report(function, x):
    module = nn.Module()
    module.forward = function
    return report_on(module, [x])


def test_a_layer_that_would_run_twice_leaves_the_graph_unfused(monkeypatch):
    monkeypatch.setattr(choose, "_note_reads", lambda site: None)
    with pytest.warns(SafetyWarning, match="would run both in linear"):
        report = pipeline_report(model := residual_with_a_norm(), randn(32, 32))
        total, normed = compiled(model)(randn(32, 32))
    assert all("fails a check" in x.reason and not x.applied for x in report.matches)
    torch.testing.assert_close(normed, F.layer_norm(total, [32]))


def test_a_copy_that_is_missing_leaves_the_graph_unfused(monkeypatch):
    monkeypatch.setattr(protect._Editor, "snapshot", lambda *_: None)
    with pytest.warns(SafetyWarning, match="a write could reach"):
        report = report_on(nn.Sequential(linear(8, 8), nn.Tanh(), linear(8, 8)), [randn(64, 8)])
    assert [x.applied for x in report.matches] == [False]


def test_a_graph_under_a_memory_budget_is_left_to_inductor_if_it_trains():
    model, x = nn.Sequential(linear(16, 32), nn.ReLU(), nn.Dropout(), linear(32, 8)), randn(64, 16)
    with torch._functorch.config.patch(activation_memory_budget=0.9):
        assert "memory budget" in report_on(model, [x]).skipped[0]
        assert report_on(model.requires_grad_(False), [x]).matches[0].applied


def test_a_graph_that_compiles_only_as_it_was_captured_runs_so(monkeypatch):
    monkeypatch.setattr(backend, "direct_call", lambda *_: 1 / 0)
    layer, x = linear(8, 8), randn(64, 8)
    run = compiled(lambda x: layer(x).tanh())
    with pytest.warns(SafetyWarning, match="does not compile .ZeroDivisionError"):
        assert "aten::addmm" in ops_run(lambda: run(x))
    torch.testing.assert_close(run(x), layer(x).tanh())


def test_what_one_checkpoint_hands_to_the_next_is_saved():
    model, x = nn.ModuleList(nn.Sequential(linear(8, 8), nn.ReLU(), linear(8, 8)) for _ in range(2)), randn(64, 8)

    def forward(x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    expected, run = gradients(forward, model, [x]), compiled(forward, OPTIONS)
    found = gradients(run, model, [x], lambda: model[0][2].bias.data.add_(1))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert ops_run(lambda: run(x)).count("fusion::linear_forward") == 2


def test_two_equal_checkpoints():
    model, x = nn.Sequential(linear(8, 8), nn.Tanh(), linear(8, 8)), randn(64, 8)

    def forward(x):
        return tuple(checkpoint(model, x, use_reentrant=False) for _ in range(2))

    run = compiled(forward)
    torch.testing.assert_close(gradients(run, model, [x]), gradients(forward, model, [x]))
    assert "fusion::linear_forward" in ops_run(lambda: run(x))


def test_unfused_calls_do_not_read_a_state_that_was_overwritten():
    layer, state = linear(8, 8), randn(8)

    def forward(x, state):
        h = (layer(x).tanh().cumsum(1) * state.clone() - state).sin()
        return (h * state.mul_(-2).clone()).cos()

    x = randn(64, 8)
    found = gradients(compiled(forward, OPTIONS), layer, [x, state.clone()])
    torch.testing.assert_close(found, gradients(forward, layer, [x, state]), rtol=1e-4, atol=1e-4)


def test_a_checkpoints_last_bias_may_change_before_the_backward_pass():
    model, x = nn.ModuleList(linear(8, 8) for _ in range(3)), randn(64, 8)

    def forward(x):
        return model[2](model[1](checkpoint(model[0], x, use_reentrant=False)).tanh())

    found = gradients(compiled(forward), model, [x], lambda: model[0].bias.data.add_(1))
    model[0].bias.data.sub_(1)
    torch.testing.assert_close(found, gradients(forward, model, [x]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("budget", [1.0, 0.9])
def test_so_may_that_of_a_checkpoint_with_several_layers(budget):
    model, x = nn.ModuleList(linear(8, 8) for _ in range(3)), randn(64, 8)

    def forward(x):
        return model[2](checkpoint(lambda x: model[1](model[0](x).tanh()), x, use_reentrant=False)).tanh()

    expected = gradients(forward, model, [x])
    with torch._functorch.config.patch(activation_memory_budget=budget):
        found = gradients(compiled(forward, {"fuse": "never"}), model, [x], lambda: model[1].bias.detach().add_(1))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [OPTIONS, {"fuse": "never"}], ids=["fused", "unfused"])
def test_running_statistics_may_change_before_the_backward_pass(options):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2)).to(DEVICE).eval()
    x, norm = randn(4, 8, 10, 10), model[1]

    def write():
        norm.running_mean.data.add_(1)
        norm.running_var.data.add_(1)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = gradients(model, model, [x])
        found = gradients(compiled(model, options), model, [x], write)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("view", [torch.t, lambda h: h.unflatten(1, (2, 4)).mT, lambda h: h[1:]])
def test_a_view_and_its_detached_twin(view):
    def forward(x):
        y = view(layer(x))
        return y, y.detach()

    layer, x = linear(8, 8), randn(8, 8)
    torch.testing.assert_close(compiled(forward, {"fuse": "never"})(x), forward(x))


def test_a_large_input_that_was_made_in_inference_mode():
    layer, x = linear(16, 8), randn(40_000, 8)
    with torch.inference_mode():
        features = x.tanh()

    def forward(x, features):
        return layer(torch.cat([x, features], 1)).tanh()

    found = gradients(compiled(forward), layer, [x, features])
    torch.testing.assert_close(found, gradients(forward, layer, [x, features]), rtol=1e-4, atol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("options", [{}, {"fallback_random": True}, {"remainder": "eager"}], ids=str)
@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_both_passes_see_one_mask_under_budgets_at_which_inductor_draws_again(budget, options):
    model = nn.Sequential(nn.Linear(16, 32, False), nn.ReLU(), nn.Dropout(), nn.Linear(32, 8, False)).to(DEVICE)
    x = randn(64, 16).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = compiled(lambda x: model(x).cumsum(1).relu(), OPTIONS | options)(x).sum(1)
        y.sum().backward()
    torch.testing.assert_close((x * x.grad).sum(1), y, rtol=1e-3, atol=1e-3)  # which holds for one mask and no bias


STATE_READS = {
    "clone": lambda state: state.clone(),
    "view of a clone": lambda state: state.clone().t()[0],
    "clone of a piece": lambda state: state.chunk(2, 1)[1][:, 0].clone(),
    "arithmetic": lambda state: state[:, 0] + 1,
}


@pytest.mark.parametrize("remainder", ["inductor", "eager"])
@pytest.mark.parametrize(("read", "budget"), [*zip(STATE_READS, (1.0, 0.5, 1.0, 0.0), strict=True), ("clone", 0.5)])
def test_an_unfused_backward_pass_reads_a_state_as_it_was_before_a_write(read, budget, remainder):
    model, x, state = linear(8, 8), randn(8, 8), randn(8, 8)

    def forward(x, state):
        y = (model(x) * STATE_READS[read](state)).tanh()
        state.mul_(-0.5)
        return y

    ours = state.clone()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        found = gradients(compiled(forward, {"fuse": "never", "remainder": remainder}), model, [x, ours])
    torch.testing.assert_close((found, ours), (gradients(forward, model, [x, state]), state), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="needs a newer torch")
@pytest.mark.parametrize("remainder", ["inductor", "eager"])
def test_both_passes_see_one_mask_in_a_region_with_a_budget(remainder):
    def forward(x):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return F.dropout(x).cumsum(1).relu()

    x = randn(64, 16).requires_grad_()
    y = compiled(forward, {"remainder": remainder})(x).sum(1)
    y.sum().backward()
    torch.testing.assert_close((x * x.grad).sum(1), y, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_a_write_between_the_passes_under_a_memory_budget(budget):
    model = nn.Sequential(nn.Embedding(999, 8), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.GELU()).to(DEVICE)
    rows, saved = torch.randint(999, (64,), device=DEVICE), []
    expected = gradients(model, model, [rows])

    def forward(rows):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
            return run(rows)

    def write():
        for x in (model[0].weight, model[1].bias, model[3].bias):
            x.data.add_(1)

    run = compiled(model, OPTIONS)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        torch.testing.assert_close(gradients(forward, model, [rows], write), expected, rtol=1e-4, atol=1e-4)
    assert saved and model[0].weight.shape not in saved


@pytest.mark.parametrize("remainder", ["inductor", "eager"])
@pytest.mark.parametrize("written", ["biases", "input", "output"])
def test_a_write_between_the_passes_does_not_reach_unfused_calls(written, remainder):
    model = nn.ModuleList([nn.GroupNorm(2, 8), nn.LayerNorm(6), linear(6, 6)]).to(DEVICE)

    def forward(x, scale):
        h = model[1](F.gelu(model[0](x)))
        return h, model[2]((h * 2).sin()).square() * (scale + 1)

    def gradient(run):
        model.load_state_dict(state)
        scale = start.clone()
        h, y = run(x, scale)
        for tensor in {"biases": [model[0].bias, model[1].bias], "input": [scale], "output": [h]}[written]:
            tensor.data.add_(1)
        return torch.autograd.grad(y.mean(), list(model.parameters()))

    x, start, state = randn(4, 8, 6), randn(4, 8, 6), copy.deepcopy(model.state_dict())
    found = gradient(compiled(forward, {"fuse": "never", "remainder": remainder}))
    torch.testing.assert_close(found, gradient(forward), rtol=1e-4, atol=1e-4)


UPDATES = {
    "a slice": lambda queue, x: queue[:1].copy_(x),
    "an index": lambda queue, x: queue.index_put_((torch.arange(1, device=DEVICE),), x),
    "foreach": lambda queue, x: torch._foreach_add_([queue], [x.expand(4, 4)]),
}


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_copy_of_an_updated_buffer_outlasts_the_next_call(update, training):
    def forward(queue, x):
        update(queue, x)
        return weight @ queue.clone(), queue[:2].clone(), queue

    def results(run):
        queue = torch.ones(4, 4, device=DEVICE)
        calls = [run(queue, torch.full((1, 4), value, device=DEVICE)) for value in (2.0, 3.0)]
        assert calls[0][2] is queue
        return calls, torch.autograd.grad(calls[0][0].sum(), weight) if training else ()

    weight = randn(4, 4).requires_grad_(training)
    torch.testing.assert_close(results(compiled(forward, {"fuse": "never"})), results(forward))


def test_the_rows_of_a_table_are_saved_rather_than_a_copy_of_it():
    table, rows, saved = nn.Parameter(randn(999, 8)), torch.arange(16, device=DEVICE), []
    run = compiled(lambda rows: table[rows].sin(), {"fuse": "never"})
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        run(rows)
    assert saved and table.shape not in saved


def test_a_sum_is_saved_rather_than_copies_of_both_terms():
    x, branch, saved = nn.Parameter(randn(64, 32)), nn.Parameter(randn(64, 32).bfloat16()), []
    run = compiled(lambda: (x + branch).sin(), {"fuse": "never"})
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        y = run()
    expected = (x + branch).cos().detach()
    x.data.zero_()
    y.sum().backward()
    assert saved == [x.nbytes]
    torch.testing.assert_close(x.grad, expected)


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("remainder", ["inductor", "eager"])
def test_unfused_outputs_share_memory_as_in_eager(remainder, training):
    def forward(x):
        h, again = x.sin(), x.sin()
        product = h * 1
        return product, h, h.view(-1), product[1:], again, again.chunk(2)[1], x + 0, x[0], x.topk(2)[0], x.topk(2)[0]

    def sharing(run):
        x = torch.arange(32.0, device=DEVICE).view(4, 8).requires_grad_(training)
        tensors = x, *run(x)
        if training:
            sum(y.sum() for y in tensors).backward()
        return tensors, x.grad, [[a.untyped_storage() is b.untyped_storage() for a in tensors] for b in tensors]

    torch.testing.assert_close(sharing(compiled(forward, {"fuse": "never", "remainder": remainder})), sharing(forward))


def test_a_state_that_is_overwritten_under_a_memory_budget():
    model, x, state = nn.Sequential(linear(8, 8), nn.Tanh(), linear(8, 8)), randn(64, 8), randn(8)

    def forward(x, state):
        y = model(x - state)
        state.add_(1)
        return y

    with torch._functorch.config.patch(activation_memory_budget=0.0):
        found = gradients(compiled(forward, OPTIONS), model, [x, state.clone()])
    torch.testing.assert_close(found, gradients(forward, model, [x, state]), rtol=1e-4, atol=1e-4)


def test_a_write_to_a_view_of_a_parameter_without_gradients():
    model, x = nn.Sequential(linear(8, 8), nn.Tanh(), linear(8, 8)), randn(64, 8)
    twin = copy.deepcopy(model)

    def forward(model, x):
        with torch.no_grad():
            model[0].bias[:1].add_(1)
        return model(x)

    run = compiled(forward, OPTIONS)
    found = gradients(lambda x: run(model, x), model, [x])
    torch.testing.assert_close(found, gradients(lambda x: forward(twin, x), twin, [x]), rtol=1e-4, atol=1e-4)
    assert "fusion::linear_forward" in ops_run(lambda: run(model, x))
