"""The option `verify`: it catches patterns and compilers that are wrong on purpose, and passes the five families."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, check_agrees, compiled, ops_run
from test_explain import line_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusion_backend import VerificationError, explain, pipeline, torch_private
from fusion_backend.bench.task import Task
from fusion_backend.debug.verify import verifier
from fusion_backend.pattern import SequencePattern, register, replaces

VERIFY = {**ALWAYS, "verify": True}

pytestmark = pytest.mark.usefixtures("own_registry")


def softened(x, gain):
    return torch.tanh(x * gain)


def model(x, gain):
    return (gain * x.log()).tanh().sum(0)


def replace_with(replacement):
    replaces(softened, {"x": "*rows width", "gain": "width"})(replacement)
    return [torch.rand(shape, device=DEVICE).requires_grad_() for shape in ((7, 5), 5)]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x, gain: softened(x, gain) + 0.002, r"the result `tanh\w*` is off by up to 0.002,"),
        (lambda x, gain: softened(x, gain.detach() + 0 * gain), "the gradient of `l_gain_` is off by up to"),
        (lambda x, gain: softened(x + 0.01 * (x - x.detach()), gain), r"the gradient of `log\w*` is off"),
        (lambda x, gain: softened(x, gain) + 0 * x.sqrt(), "35 values that are NaN or infinite"),
    ],
    ids=["result", "lost gradient", "gradient", "NaN"],
)
def test_a_wrong_pattern_is_caught_with_its_family_line_and_error(replacement, message):
    inputs, run = replace_with(replacement), compiled(model, VERIFY)
    for _ in range(2):
        with pytest.raises(VerificationError, match=message) as caught:
            run(*inputs)
        assert str(caught.value).startswith(f"softened at {line_of(model, 'tanh')} (rows 7, width 5)")


def test_the_inputs_are_the_real_ones():
    x, gain = replace_with(lambda x, gain: softened(x.nan_to_num(), gain))
    compiled(model, VERIFY)(x, gain)
    with pytest.raises(VerificationError, match="35 other values where the model's are NaN"):
        compiled(model, VERIFY)(-x, gain)


@pytest.mark.parametrize(
    ("fill", "dtype", "spoil"),
    [
        (-1e9, torch.float32, lambda y: y.where(y < 0, y * 1.01)),
        (-torch.inf, torch.float32, lambda y: y.abs()),
        (-torch.inf, torch.bfloat16, lambda y: y.nan_to_num(neginf=0)),
        (0.0, torch.bfloat16, lambda y: F.pad(y[:-1], (0, 0, 0, 1))),
    ],
    ids=["beside a mask", "an infinity's sign", "a lost infinity", "the last row"],
)
def test_an_error_is_not_hidden_by_the_other_values(fill, dtype, spoil):
    def masked(x):
        return torch.where(x > 0, 2 * x, fill)

    replaces(masked, {"x": "rows width"})(lambda x: spoil(masked(x)))
    with pytest.raises(VerificationError):
        explain(masked, torch.randn(1024, 16, dtype=dtype, device=DEVICE), fusion_options=VERIFY)


def test_a_replacement_may_be_more_exact_than_the_model():
    def naive(x):
        return torch.log(1 + x.exp()) * (1 - x.tanh() ** 2)

    replaces(naive, {"x": "elements"})(lambda x: F.softplus(x) / x.cosh() ** 2)
    x = torch.linspace(9, 12, 50, device=DEVICE, requires_grad=True)
    assert explain(naive, x, fusion_options=VERIFY).matches


def test_autocast_does_not_lower_the_bar_for_float32():
    inputs = replace_with(lambda x, gain: 1.02 * softened(x, gain))
    with torch.autocast(DEVICE, torch.bfloat16), pytest.raises(VerificationError):
        explain(model, *inputs, fusion_options=VERIFY)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_disagreement_leaves_the_models_with_blocks(checkpointed):
    """An autocast that stayed open would keep its casts of the weights, and later steps would not learn."""

    def in_blocks(x, gain):
        with torch.autocast(DEVICE, torch.bfloat16), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return checkpoint(model, x, gain, use_reentrant=False) if checkpointed else model(x, gain)

    inputs = replace_with(lambda x, gain: 1.02 * softened(x, gain))
    with pytest.raises(VerificationError):
        compiled(in_blocks, VERIFY, fullgraph=True)(*inputs)
    assert not torch.is_autocast_enabled(DEVICE) and torch.backends.cuda.flash_sdp_enabled()


def test_precision_may_be_set_for_each_backend(request):
    """PyTorch's older getters raise after that."""
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = "tf32", "ieee"
    block = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU()).to(DEVICE)
    run, x = compiled(block, VERIFY), torch.randn(4, 3, 6, 6, device=DEVICE)
    torch.testing.assert_close(run(x), block(x), atol=1e-4, rtol=1e-4)
    assert "fusion::conv_norm_forward" in ops_run(lambda: run(x))
    with Task("mlp-small", "infer").settings():
        assert torch.get_float32_matmul_precision() == "highest"


def test_explain_verifies_too():
    inputs = replace_with(lambda x, gain: 2 * softened(x, gain))
    assert explain(model, *inputs, fusion_options=ALWAYS).matches
    with pytest.raises(VerificationError):
        explain(model, *inputs, fusion_options=VERIFY)


def test_a_write_that_a_replacement_forgets_is_caught():
    def rewrite(sequence, x):
        return F.batch_norm(x, None, None, training=True).softmax(1)

    register(SequencePattern("forgetful", ["batch_norm"], ["softmax"], lambda sequence: None, rewrite))
    layers = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Softmax(1)).to(DEVICE)
    with pytest.raises(VerificationError, match=r"running_\w+` after the call is off"):
        compiled(layers, VERIFY)(torch.randn(8, 3, device=DEVICE))


def test_only_the_first_call_is_checked():
    inputs, run = replace_with(lambda x, gain: 2 * torch.sigmoid(2 * x * gain) - 1), compiled(model, VERIFY)
    assert "aten::tanh" in ops_run(lambda: run(*inputs))
    later = ops_run(lambda: run(*inputs))
    assert "aten::sigmoid" in later and "aten::tanh" not in later


@pytest.mark.parametrize(("run", "precision"), [("train", "fp32"), ("infer", "bf16")])
@pytest.mark.parametrize("name", ["cvae", "cvit", "convt", "planar", "mlp"])
@pytest.mark.sampled(2)
def test_the_five_models_pass(name, run, precision):
    task = Task(f"{name}-small", run, precision)
    model, inputs = task.build(DEVICE)
    spy = mock.patch.object(verifier, "disagreement", wraps=verifier.disagreement)
    with task.settings(), torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"), spy as compare:
        report = explain(model, *(x[:6] for x in inputs), fusion_options=VERIFY)
    assert compare.call_count == len(report.matches) > 0


def test_buffers_inputs_and_random_numbers_are_as_without_it():
    layers = nn.LeakyReLU(inplace=True), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 2)
    inputs = (torch.randn(10, 3, 6, 6),)
    check_agrees(nn.Sequential(*layers), inputs, grad=False, options=VERIFY, dynamic=True, batches=(10, 7))
    check_agrees(nn.Sequential(*layers[1:]), inputs, options=VERIFY)


def test_what_the_model_computes_twice_raises_no_false_alarm():
    def twice(x, w):
        return torch.tanh(F.linear(x.sort().values.exp(), w[0])) @ w[0] + F.linear(x.exp(), w[1]).sin() * x.exp()

    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((5, 4), (2, 4, 4))]
    assert any(match.applied for match in explain(twice, *inputs, fusion_options=VERIFY).matches)


def test_it_works_inside_a_checkpoint():
    x, gain = replace_with(softened)
    actual = torch.autograd.grad(checkpoint(compiled(model, VERIFY), x, gain, use_reentrant=False).sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(model(x, gain).sum(), x))


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(DEVICE),
        torch.autocast_increment_nesting() + torch.autocast_decrement_nesting(),
        torch.backends.cuda.flash_sdp_enabled(),
    )


@torch.library.custom_op("test_verify::refuse", mutates_args=())
def refuse(x: torch.Tensor) -> torch.Tensor:
    raise IndexError("the model's own")


refuse.register_fake(torch.empty_like)


@pytest.mark.parametrize("explained", [False, True])
@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
def test_the_models_own_error_leaves_its_with_blocks(block, explained):
    def in_blocks(x, gain):
        with torch.autocast(DEVICE, torch.bfloat16), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            y = model(x, gain).detach()
            with block(), torch.autograd.graph.disable_saved_tensors_hooks("still off"):
                return refuse(y)

    inputs, before = replace_with(softened), modes()
    with pytest.raises(IndexError, match="the model's own"):
        explain(in_blocks, *inputs) if explained else compiled(in_blocks, VERIFY, fullgraph=True)(*inputs)
    with torch.autograd.graph.save_on_cpu():
        assert modes() == before


@pytest.fixture
def spoil_graphs(monkeypatch):
    """Has the remainder give `spoil(run, *inputs)`, where `run` is the rewritten graph."""

    def install(spoil):
        def remainder(module, inputs):
            return lambda *values: spoil(module.forward, *values)

        monkeypatch.setattr(torch_private, "aot_eager", lambda hooks: remainder)

    return install


def with_state(x, gain, state):
    y = model(x, gain)
    state.add_(y.detach())
    return y, y.clone(), y.detach()


def steeper(y):
    return y + 0.1 * (y - y.detach())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y, same, view, state: (y, same + 0.01, view), r"the result `clone` is off by up to 0.01,"),
        (lambda y, same, view, state: (y, steeper(same), view), r"the gradient of `l_\w+` is off"),
        (lambda y, same, view, state: (y, same.detach(), view), r"the gradient of `l_\w+` is off"),
        (lambda y, same, view, state: (y, y, view), "the result `clone` shares memory with the result `y`"),
        (lambda y, same, view, state: (y, same, view.clone()), "should share memory with the result `y`"),
        (lambda y, same, view, state: (y, same, view, state.add_(1))[:3], "`l_state_` after the call is off"),
    ],
    ids=["result", "gradient", "lost gradient", "shared", "separate", "write"],
)
def test_a_wrong_graph_is_caught_though_each_replacement_is_right(spoil, message, spoil_graphs):
    inputs, state = replace_with(softened), torch.ones(5, device=DEVICE)
    spoil_graphs(lambda run, *values: spoil(*run(*values), values[-1]))
    with pytest.raises(VerificationError, match=message) as caught:
        compiled(with_state, VERIFY)(*inputs, state)
    assert f"softened at {line_of(model, 'tanh')}" in str(caught.value)
    assert torch.equal(state, torch.ones_like(state))


def with_noise(x, gain):
    return F.dropout(model(x, gain).repeat(9), 0.5), gain.cumsum(0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda noisy, quiet: (noisy, quiet + 0.01), "the result `cumsum` is off"),
        (lambda noisy, quiet: (steeper(noisy), quiet), "with the same noise, the gradient of"),
    ],
    ids=["beside the noise", "behind the noise"],
)
def test_noise_does_not_hide_a_wrong_graph(spoil, message, spoil_graphs):
    inputs = replace_with(softened)
    spoil_graphs(lambda run, *values: spoil(*run(*values)))
    with pytest.raises(VerificationError, match=message):
        compiled(with_noise, VERIFY)(*inputs)


@pytest.mark.parametrize("p", [0.5, 0.001])
def test_a_compiler_may_draw_other_numbers(p, spoil_graphs):
    """A rare event occurs only in the compiled graph's run."""

    def rarely(x, gain):
        return (model(x, gain) * (torch.rand((), device=DEVICE) > p)).sum()

    def with_a_small_draw(run, *values):
        torch.manual_seed(next(seed for seed in range(9999) if torch.manual_seed(seed) and draw() < p))
        return run(*values)

    def draw():
        return torch.rand((), device=DEVICE)

    inputs = replace_with(softened)
    spoil_graphs(with_a_small_draw)
    assert compiled(rarely, VERIFY)(*inputs) == 0


def test_a_rewrite_that_is_wrong_behind_a_fused_dropout_is_caught(monkeypatch):
    def wrong(*arguments, rewrite=pipeline.splice):
        program = rewrite(*arguments)
        (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.logcumsumexp.default)
        node.update_arg(1, 1)
        return program

    layers = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 4)).to(DEVICE)
    step, x = lambda x: layers(x).logcumsumexp(0).sin(), torch.randn(8, 6, device=DEVICE)
    assert "dropout" not in " ".join(part.op for part in explain(step, x, fusion_options=VERIFY).coverage.left)
    monkeypatch.setattr(pipeline, "splice", wrong)
    with pytest.raises(VerificationError, match="with the same noise, the result `sin` is off"):
        compiled(step, VERIFY)(x)


def test_a_checkpoints_body_is_compared_as_it_was_captured(monkeypatch):
    def wrong(*arguments, rewrite=pipeline.splice):
        program = rewrite(*arguments)
        (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.log.default)
        node.target = torch.ops.aten.log2.default
        return program

    inputs = replace_with(softened)
    monkeypatch.setattr(pipeline, "splice", wrong)
    with pytest.raises(VerificationError, match="the whole graph"):
        compiled(lambda x, gain: checkpoint(model, x, gain, use_reentrant=False), VERIFY)(*inputs)


def test_hooks_gradients_and_held_tensors_are_as_without_it():
    (x, gain), seen, total = replace_with(softened), [], torch.zeros(5, device=DEVICE)
    torch._dynamo.mark_static_address(total, guard=True)  # the graph then holds it, as it does an optimizer's state
    x.register_hook(seen.append)
    gain.register_post_accumulate_grad_hook(seen.append)
    y, *_ = compiled(lambda x, gain: with_state(x, gain, total), VERIFY)(x, gain)
    assert not seen and x.grad is None and gain.grad is None
    torch.testing.assert_close(total, y.detach())


def test_inputs_may_share_memory_that_is_written():
    inputs, memory = replace_with(softened), torch.zeros(3, 5, device=DEVICE)
    run = compiled(lambda x, gain, row, rows: with_state(x, gain, row)[0] + rows.sum(0), VERIFY)
    torch.testing.assert_close(run(*inputs, memory[1], memory[1:]), 2 * model(*inputs))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_inductor_passes_under_autocast_and_keeps_its_graph_if_asked(dynamic):
    layers = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 4), nn.Softmax(0)).to(DEVICE)
    run = compiled(lambda x: layers(x).logcumsumexp(0).sin(), {"fuse": "always", "verify": True}, dynamic=dynamic)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = run(torch.randn(8, 6, device=DEVICE)).sum()
    # With dynamic sizes the backward pass is compiled ahead, and never keeps its graph.
    with contextlib.suppress(RuntimeError) if dynamic else contextlib.nullcontext():
        torch.autograd.grad(loss, layers[0].weight, retain_graph=True)
    loss.backward()
    assert layers[0].weight.grad.any()


@pytest.mark.gpu
def test_training_in_cuda_graphs_is_as_without_it():
    first = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4), nn.BatchNorm1d(4)).cuda()
    second, x = copy.deepcopy(first), torch.randn(8, 6, device="cuda")
    for layers, verify in ((first, False), (second, True)):
        run = compiled(layers, {"fuse": "always", "verify": verify, "triton.cudagraphs": True})
        optimizer = torch.optim.SGD(layers.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            run(x).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(second.state_dict(), first.state_dict())


def test_the_option_is_a_bool():
    with pytest.raises(ValueError, match="'verify' must be True or False"):
        explain(model, fusion_options={"verify": "no"})
