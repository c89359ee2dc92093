"""Graphs of fused ops alone, which run without AOTAutograd and Inductor."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from models import planar
from support import DEVICE, check_agrees, compiled, forward_ops, fused_calls, needs_cuda_build, ops_run
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fusion_backend.bench.task import Runner, Task
from fusion_backend.bench.workloads import upsample_block
from fusion_backend.runtime import direct as direct_module
from fusion_backend.runtime import ops

FUSED = {"fuse": "always"}
pytestmark = pytest.mark.usefixtures("executable")


@pytest.fixture(params=["as it is", *[pytest.param("taped", marks=needs_cuda_build)] * (DEVICE == "cpu")])
def executable(request, monkeypatch):
    """A GPU's graphs run on a tape, which can be tried on the CPU too."""
    if request.param == "taped":
        monkeypatch.setattr(direct_module, "Interpreted", direct_module.taped)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_a_graph_of_fused_ops_alone_runs_without_inductor(grad_mode):
    model, (z,) = planar()
    model, z = model.to(DEVICE), z.to(DEVICE)
    run = compiled(model, {"fuse": "always"})
    with grad_mode():
        result, generated = run_and_get_code(run, z)
        torch.testing.assert_close(result, model(z))
        names = ops_run(lambda: run(z))
        assert not generated and fused_calls(names) == 1
        assert "fusion::planar_flow" not in names
    assert all(x.requires_grad for x in run(z))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("workload", ["cvae-small", "cvit-small", "mlp-small", "planar-small"])
def test_the_reference_models_train_without_inductor(workload):
    task = Task(workload, "train")
    names = ops_run(Runner(task, *task.build(DEVICE), backend="fusion", options=FUSED))
    assert names.count("FusedGraphBackward") == 1 and "CompiledFunctionBackward" not in names


@pytest.mark.parametrize(("outputs", "direct"), [(16, True), (15, False)], ids=["aligned", "may be padded"])
def test_a_plain_layer_beside_the_fused_ops(outputs, direct):
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), nn.Linear(16, outputs))
    inputs, options = (torch.randn(4, 2, 16),), {**FUSED, "remainder": "eager", "skip": ["linear"]}
    names = forward_ops(model, inputs, options)
    assert "aten::addmm" in names and ("FusedGraph" in names) == direct
    check_agrees(model, inputs, options=options)


def block_and_images(*more):
    return nn.Sequential(upsample_block(8, 16, 4, 2, 4), *more), (torch.randn(4, 8, 6, 6),)


@pytest.mark.usefixtures("eagers_noise_and_precision")
@pytest.mark.parametrize("grad", [False, True])
def test_a_convolution_and_its_batch_norm_s_counter(grad):
    model, (x,) = block_and_images()
    check_agrees(model, (x,), grad, FUSED)
    run, x = compiled(model.to(DEVICE), FUSED), x.to(DEVICE)
    with torch.set_grad_enabled(grad):
        _, generated = run_and_get_code(run, x)
        assert not generated and "fusion::conv_norm_group" in ops_run(lambda: run(x))
    assert model[0][1].num_batches_tracked == 2


@pytest.fixture
def raw_writes(monkeypatch):
    """On the CPU too, the fused ops write as a kernel does, which changes no version."""

    class Raw(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.copy_:
                args = args[0].data, *args[1:]
            return function(*args, **kwargs or {})

    monkeypatch.setattr(ops, "without_autocast", lambda arguments: Raw())


@pytest.mark.usefixtures("raw_writes")
@pytest.mark.parametrize("grad", [False, True])
def test_running_statistics_get_a_new_version_and_an_earlier_call_keeps_its_own(grad):
    model, (x,) = block_and_images()
    run, x = compiled(model.to(DEVICE).eval(), FUSED), x.to(DEVICE)
    expected = torch.autograd.grad(run(x).sum(), list(model.parameters()))
    loss, stale = run(x).sum(), torch.ones((), requires_grad=True) * next(model.buffers())
    model.train()
    with torch.set_grad_enabled(grad):
        _, generated = run_and_get_code(run, x)
    assert not generated
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.sum().backward()


@pytest.mark.usefixtures("raw_writes", "eagers_noise_and_precision")
def test_running_statistics_that_are_updated_and_then_read():
    class Twice(nn.BatchNorm2d):
        def forward(self, x, y):
            tensors = self.running_mean, self.running_var, self.weight, self.bias
            return [F.batch_norm(images, *tensors, images is x).tanh() for images in (x, y)]

    inputs = tuple(torch.randn(4, 8, 6, 6).contiguous(memory_format=torch.channels_last) for _ in range(2))
    check_agrees(Twice(8), inputs, options=FUSED)
    assert {"FusedGraph", "fusion::conv_norm_statistics"} <= set(forward_ops(Twice(8), inputs, FUSED))


@pytest.mark.parametrize("bias", [False, True])
def test_a_convolution_that_inductor_may_improve_is_left_to_it(bias):
    model, inputs = block_and_images(nn.Conv2d(16, 8, 1, bias=True))
    if not bias:
        model = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), model[0])
    names = forward_ops(model, inputs, {**FUSED, "remainder": "eager"})
    assert "fusion::conv_norm_group" in names and "FusedGraph" not in names


def test_autocast_around_the_backward_pass_changes_nothing():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), nn.Linear(16, 16)).to(DEVICE)
    run, x = compiled(model, {**FUSED, "skip": ["linear"]}), torch.randn(4, 2, 16, device=DEVICE)
    loss = run(x).square().sum()
    expected = torch.autograd.grad(loss, model[1].weight, retain_graph=True)
    with torch.autocast(DEVICE):
        assert torch.equal(*torch.autograd.grad(loss, model[1].weight), *expected)


def test_under_a_default_device():
    model, fast, x = both()
    with torch.device(DEVICE):
        assert "FusedGraph" in ops_run(lambda: fast(x))
        torch.testing.assert_close(gradients(fast, x, fast(x).sum()), gradients(model, x, model(x).sum()))


class Head(nn.Module):
    def __init__(self, finish=lambda x, y: y):
        super().__init__()
        self.layers, self.finish = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)), finish
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.finish(x, self.layers(x))


def both(finish=lambda x, y: y):
    """The model and its compiled twin, and an input."""
    model = Head(finish).to(DEVICE)
    return model, compiled(copy.deepcopy(model), FUSED), torch.randn(5, 3, 6, device=DEVICE, requires_grad=True)


def gradients(model, x, loss, **options):
    return torch.autograd.grad(loss, [x, *model.layers.parameters()], **options)


@pytest.mark.parametrize(
    ("finish", "direct"),
    [
        (lambda x, y: y.transpose(0, 1), True),
        (lambda x, y: y[:, 1], True),
        (lambda x, y: y.expand(2, -1, -1, -1), True),
        (lambda x, y: (y, y.detach()), False),
        (lambda x, y: (y, y.view(-1)), False),
        (lambda x, y: (y, x.view(-1)), False),
    ],
    ids=["transposed", "sliced", "repeated", "also detached", "two views", "a view of the input"],
)
def test_views_as_outputs(finish, direct):
    check_agrees(Head(finish), (torch.randn(5, 3, 6),), options={**FUSED, "remainder": "eager"})
    names = forward_ops(Head(finish), (torch.randn(5, 3, 6),), {**FUSED, "remainder": "eager"})
    assert "fusion::linear_forward" in names and ("FusedGraph" in names) == direct


@pytest.mark.parametrize(
    "loss",
    [torch.sum, lambda y: y.mT.square().sum(), lambda y: y.mul_(y.detach().sin()).sum()],
    ids=["a repeated gradient", "a strided gradient", "written in place"],
)
def test_what_follows_the_graph(loss):
    model, fast, x = both()
    torch.testing.assert_close(gradients(fast, x, loss(fast(x))), gradients(model, x, loss(model(x))))


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize(
    "finish",
    [lambda x, y: y, lambda x, y: y.transpose(0, 1), lambda x, y: y.square().mean(), lambda x, y: y.view(-1, 2)],
    ids=["rows", "transposed", "a mean", "other rows"],
)
def test_dynamic_sizes(finish, training):
    model = Head(finish).to(DEVICE)
    fast = compiled(copy.deepcopy(model), FUSED, dynamic=True)

    def results(run, x):
        y = run(x)
        return (y, gradients(run, x, y.sin().sum())) if training else y

    with torch.set_grad_enabled(training):
        for call, shape in enumerate([(5, 3), (4, 7), (40, 2), (5, 3)]):
            x = torch.randn(*shape, 6, device=DEVICE, requires_grad=True)
            with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
                found, generated = run_and_get_code(results, fast, x) if call == 0 else (results(fast, x), [])
            torch.testing.assert_close(found, results(model, x))
            assert not generated
        assert "fusion::linear_forward" in ops_run(lambda: fast(x))


def test_calls_of_two_sizes_wait_for_their_backward_passes():
    model, inputs = Head().to(DEVICE), [torch.randn(n, 3, 6, device=DEVICE, requires_grad=True) for n in (5, 9)]
    fast = compiled(copy.deepcopy(model), FUSED, dynamic=True)
    found, expected = (gradients(run, inputs[0], sum(run(x).sum() for x in inputs)) for run in (fast, model))
    torch.testing.assert_close(found, expected)
    assert "FusedGraph" in ops_run(lambda: fast(inputs[0]))


def test_a_graph_after_a_break_learns_which_sizes_are_dynamic():
    model = Head().to(DEVICE)

    def forward(x):
        y = model(x)
        torch._dynamo.graph_break()
        return y.cumsum(0)

    run, x = compiled(forward, {**FUSED, "remainder": "eager"}), torch.randn(5, 6, device=DEVICE)
    torch._dynamo.mark_dynamic(x, 0)
    assert "FusedGraph" in ops_run(lambda: run(x))
    x = torch.randn(9, 6, device=DEVICE)
    torch._dynamo.mark_dynamic(x, 0)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(run(x), forward(x))


def test_a_detached_parameter_stays_detached():
    model = Head(lambda x, y: (y, model.unused.detach())).to(DEVICE)
    run, x = compiled(model, {**FUSED, "remainder": "eager"}), torch.randn(5, 6, device=DEVICE)
    with torch.no_grad():
        assert not run(x)[1].requires_grad and "fusion::linear_forward" in ops_run(lambda: run(x))


def test_a_retained_graph_runs_twice_and_a_freed_one_raises():
    _, fast, x = both()
    loss = fast(x).square().sum()
    torch.testing.assert_close(gradients(fast, x, loss, retain_graph=True), gradients(fast, x, loss))
    with pytest.raises(RuntimeError, match="second time"):
        gradients(fast, x, loss)


def test_a_gradient_penalty():
    model, fast, x = both()

    def penalised(run):
        (grad,) = torch.autograd.grad(y := run(x).square().sum(), x, create_graph=True)
        return gradients(run, x, y + grad.square().sum())

    torch.testing.assert_close(penalised(fast), penalised(model), rtol=1e-4, atol=1e-4)


def test_under_anomaly_detection():
    model, fast, x = both(lambda x, y: y.cosh())
    with torch.autograd.set_detect_anomaly(True):
        torch.testing.assert_close(gradients(fast, x, fast(x).sum()), gradients(model, x, model(x).sum()))
        assert torch.is_anomaly_enabled()


def test_a_write_to_a_saved_tensor_raises():
    _, fast, x = both()
    x = x.detach()
    loss = fast(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_backward_pass_frees_what_was_saved():
    _, fast, x = both()
    hidden = x * 2
    memory, loss = weakref.ref(hidden.untyped_storage()), fast(hidden).sum()
    del hidden
    assert memory() is not None
    loss.backward()
    assert memory() is None


def test_inside_a_checkpoint():
    model, fast, x = both()
    losses = [checkpoint(each, x, use_reentrant=False).square().sum() for each in (fast, model)]
    torch.testing.assert_close(gradients(fast, x, losses[0]), gradients(model, x, losses[1]))


def test_under_compiled_autograd():
    model, fast, x = both()
    loss = fast(x).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        found = gradients(fast, x, loss)
    torch.testing.assert_close(found, gradients(model, x, model(x).square().sum()))


@pytest.mark.parametrize(("samples", "direct"), [(1, True), (8, False)])
@torch.no_grad()
def test_in_inference_inductor_turns_large_images(samples, direct):
    model = nn.Sequential(nn.Conv2d(64, 8, 3, bias=False), nn.GroupNorm(2, 8), nn.ReLU()).to(DEVICE)
    x, run = torch.randn(samples, 64, 32, 32, device=DEVICE), compiled(model, {**FUSED, "remainder": "inductor"})
    _, generated = run_and_get_code(run, x)
    assert bool(generated) != direct and any(name.startswith("fusion::conv_norm") for name in ops_run(lambda: run(x)))
