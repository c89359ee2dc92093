"""`explain`: what it reports, and what it leaves alone."""

import contextlib
import copy
import inspect
import logging
import random

import pytest
import torch
from models import chain, plain_step, planar
from support import ALWAYS, DEVICE, check_agrees, forward_ops, fused_calls, report_on
from torch import nn

import fusion_backend
from fusion_backend.debug import undo


def of_planar_flow(items):
    """The dot product in a step that is not fused is still a linear layer."""
    return [item for item in items if item.family == "planar_flow"]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getfile(function)}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def test_a_match_has_its_family_and_the_users_line():
    report = report_on(*planar())
    (match,) = report.matches
    assert (match.family, match.applied, match.reason) == ("planar_flow", True, "")
    assert match.source == line_of(plain_step, "return z +")
    assert not report.misses
    assert f"planar_flow at {match.source} (3 steps, rows 10, dim 6)" in str(report)


def test_a_model_that_is_compiled_already_is_explained():
    model, inputs = planar()
    assert len(report_on(torch.compile(model), inputs).matches) == 1
    model.compile(backend="fusion")
    assert len(report_on(model, inputs).matches) == 1


def test_a_match_says_what_it_lacks_and_what_cut_it():
    def step(z, w, u, b):
        z = plain_step(z, w, u, b)[0]
        z.data.clamp_(-3, 3)
        return z, b

    first, second = report_on(*planar(step, steps=2)).matches
    assert first.summary.endswith("without log_det") and "`clamp_` at" in second.summary


def test_off_the_gpu_a_match_is_listed_and_not_applied():
    model, inputs = planar()
    (match,) = fusion_backend.explain(model, *inputs).matches
    assert not match.applied
    assert match.reason == "the kernels need an NVIDIA GPU, and its tensors are on cpu"


@pytest.mark.parametrize("options", [{"fuse": "never"}, {"skip": ["planar_flow"]}, {"only": ["vae"]}], ids=str)
def test_an_option_that_rules_a_match_out_is_named(options):
    (match,) = of_planar_flow(report_on(*planar(), options).matches)
    assert not match.applied and f"the option {next(iter(options))}" in match.reason


@pytest.mark.parametrize(("steps", "grad", "applied"), [(1, False, False), (1, True, True), (2, False, True)])
def test_auto_leaves_to_inductor_what_it_runs_as_fast(steps, grad, applied, monkeypatch):
    monkeypatch.setattr("fusion_backend.selection.why_no_kernels", lambda device, build: "")
    with torch.set_grad_enabled(grad):
        (match,) = report_on(*planar(steps=steps), None).matches
        assert report_on(*planar(steps=steps)).matches[0].applied
    assert match.applied == applied and ("under Inductor too" in match.reason) != applied


def returns_its_activation(z, w, u, b):
    h = torch.tanh(z @ w + b)
    return z + h[:, None] * u, h.cumsum(0) + (z @ w).cumsum(0)


def has_an_activation_without_cuda_code(z, w, u, b):
    return z + torch.special.i0e(z @ w + b)[:, None] * u, b


def switches_grad_mode(z, w, u, b):
    height = z @ w + b
    with torch.no_grad():
        h = (height + z @ u).tanh()
    return z + h[:, None] * u, b


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dim": 2048}, "dim 2048 is above the limit of 1024"),
        ({"step": returns_its_activation}, "is also needed by `cumsum`"),
        ({"step": has_an_activation_without_cuda_code}, "for which there is no CUDA code"),
        ({"step": switches_grad_mode}, "comes in the middle of it"),
    ],
    ids=["dim", "outside use", "function", "barrier"],
)
def test_a_near_miss_gives_its_reason_and_runs_unfused(change, reason):
    model, inputs = planar(**change, steps=1)
    report = report_on(model, inputs)
    (miss,) = of_planar_flow(report.misses)
    assert not of_planar_flow(report.matches)
    assert reason in miss.reason and miss.reason in str(report)
    assert fused_calls(forward_ops(model, inputs)) == 0
    check_agrees(model, inputs)


def test_float64_is_a_near_miss():
    model, (z,) = planar()
    (miss,) = of_planar_flow(report_on(model.double(), (z.double(),)).misses)
    assert "torch.float64" in miss.reason


def test_an_unrelated_model_has_no_near_miss():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    report = report_on(layer, (torch.randn(3, 5, 8),), {"only": ["planar_flow"]})
    assert not of_planar_flow([*report.matches, *report.misses])


def test_a_family_that_is_skipped_leaves_its_layers_to_the_linear_family():
    model, inputs = planar(steps=1)
    assert [match.family for match in report_on(model, inputs).matches] == ["planar_flow"]
    options = {**ALWAYS, "skip": ["planar_flow"]}
    assert [match.family for match in report_on(model, inputs, options).matches if match.applied] == ["linear"]
    assert any(name.startswith("fusion::linear") for name in forward_ops(model, inputs, options))


def test_a_graph_break_is_listed_with_the_pieces_that_it_leaves():
    def run(z, steps):
        z, _ = chain(z, steps[:2])
        print("halfway")
        return chain(z, steps[2:])

    report = report_on(*planar(run=run))
    assert [each.source for each in report.graph_breaks] == [line_of(run, "halfway")]
    assert report.graphs == 2 and [match.summary.split(",")[0] for match in report.matches] == ["2 steps", "1 step"]


LOG = logging.getLogger(__name__)


def logged(x, cured):
    if not (cured and torch.compiler.is_compiling()):
        LOG.debug("halfway")
    return x


def printed(x, cured):
    if not (cured and torch.compiler.is_compiling()):
        print("halfway")
    return x


NORMS = nn.BatchNorm1d(4, momentum=None), nn.BatchNorm1d(4)
BREAKS = {
    "validate_args": lambda x, cured: torch.distributions.Normal(x, x.exp(), validate_args=not cured).log_prob(x),
    "a momentum": lambda x, cured: NORMS[1 if cured else 0](x),
    "keep the value a tensor": lambda x, cured: x * (x.max() if cured else x.max().item()),
    "keep the shape": lambda x, cured: (x.where(x > 0, 0) if cured else x[x > 0]).sum(),
    "choose with torch.where": lambda x, cured: x.where(x.sum() > 0, -x) if cured else x if x.sum() > 0 else -x,
    "log outside": logged,
    "print outside": printed,
}


@pytest.mark.parametrize("words", BREAKS)
def test_a_known_graph_break_comes_with_a_cure_that_works(words):
    broken, cured = (
        fusion_backend.explain(lambda x, flag: BREAKS[words](x.sin(), flag).cos(), torch.randn(3, 4), flag)
        for flag in (False, True)
    )
    assert broken.graph_breaks and all(words in each.cure for each in broken.graph_breaks)
    assert f"cure: {broken.graph_breaks[0].cure}" in str(broken)
    assert cured.graphs == 1 and not cured.graph_breaks


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("first", [False, True], ids=["after a layer", "first"])
def test_an_rnn_is_named_as_the_break_and_its_cure_works(kind, first):
    layer, rnn, head = nn.Linear(4, 4), kind(4, 4), nn.Linear(4, 2)

    def run(x):
        x = x if first else layer(x).tanh()
        return head(rnn(x)[0]).relu()

    report = fusion_backend.explain(run, torch.randn(3, 5, 4), fusion_options=ALWAYS)
    (found,) = report.graph_breaks
    assert "LSTM" in found.reason and "allow_rnn" in found.cure
    assert first or (found.source == line_of(run, "rnn(x)") and "outside its graphs is not counted" in str(report))
    with torch._dynamo.config.patch(allow_rnn=True):
        cured = fusion_backend.explain(run, torch.randn(3, 5, 4), fusion_options=ALWAYS)
    assert not cured.graph_breaks and len(cured.matches) == 3 - first


@pytest.mark.parametrize("through_function", [False, True])
def test_buffers_arguments_and_random_state_are_left_alone(through_function):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout()).to(DEVICE)
    x = torch.randn(5, 4, device=DEVICE)

    def state():
        generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        return [each.clone() for each in (x, *model.buffers(), *generators)]

    before = state()
    assert fusion_backend.explain((lambda x: model(x)) if through_function else model, x).graphs == 1
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


class Trainer:
    def __init__(self, **settings):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(DEVICE)
        self.average = [torch.zeros_like(x) for x in self.model.parameters()]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **settings)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 2])
        self.scaler = torch.amp.GradScaler(DEVICE, growth_interval=1)
        self.x = torch.randn(5, 4, device=DEVICE)

    def step(self, fails=False):
        self.optimizer.zero_grad(set_to_none=False)
        self.scaler.scale(self.model(self.x).sin().sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.average, list(self.model.parameters()), 0.5)
        if fails:
            raise KeyError(random.random())

    def state(self):
        parts = self.model, self.optimizer, self.scheduler, self.scaler
        tensors = [(x.grad, x.data_ptr(), id(x.grad), x._version, vars(x)) for x in self.model.parameters()]
        noise = torch.get_rng_state(), random.getstate()
        return repr(copy.deepcopy(([part.state_dict() for part in parts], tensors, self.average))), repr(noise)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    ("settings", "earlier_steps"),
    [({"foreach": False}, 0), ({"foreach": True, "lr": 0.1}, 1), ({"fused": True, "lr": torch.tensor(0.1)}, 1)],
    ids=["first step", "foreach", "fused"],
)
def test_a_training_step_is_undone(settings, earlier_steps):
    trainer, untouched = Trainer(**copy.deepcopy(settings)), Trainer(**copy.deepcopy(settings))
    for each in (trainer, untouched) * earlier_steps:
        torch.manual_seed(1)
        each.step()
    before = trainer.state()
    assert fusion_backend.explain(lambda: trainer.step()).graphs
    assert trainer.state() == before
    for each in (trainer, untouched):
        torch.manual_seed(2)
        each.step()
    torch.testing.assert_close(trainer.model.state_dict(), untouched.model.state_dict(), rtol=0, atol=0)


def test_a_training_step_that_fails_is_undone():
    trainer = Trainer(fused=True)
    before = trainer.state()
    with pytest.raises(KeyError):
        fusion_backend.explain(trainer.step, fails=True)
    assert trainer.state() == before


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_an_optimizers_step_is_undone_and_has_only_its_own_graph_breaks(kind, monkeypatch):
    weight = nn.Parameter(torch.ones(3, device=DEVICE))
    weight.grad, optimizer = torch.ones_like(weight), kind([weight])
    closure = [lambda: weight.sum()] * (kind is torch.optim.LBFGS)
    report = fusion_backend.explain(optimizer.step, *closure)
    assert weight.tolist() == weight.grad.tolist() == [1, 1, 1] and not optimizer.state

    monkeypatch.setattr(undo.Undo, "watching", lambda self: contextlib.nullcontext())
    bare = fusion_backend.explain(optimizer.step, *closure)
    assert (report.graphs, report.graph_breaks) == (bare.graphs, bare.graph_breaks)


def test_an_update_by_hand_is_undone_where_dynamo_leaves_the_frame_to_python():
    weight, bias = (nn.Parameter(torch.ones(3, device=DEVICE)) for _ in range(2))
    weight.grad, address = torch.ones_like(weight), bias.data_ptr()

    def step():
        for _ in range(2):
            (weight * bias).sum().backward()
            weight.data -= weight.grad
            bias.data = bias.data - bias.grad

    fusion_backend.explain(step)
    assert weight.tolist() == weight.grad.tolist() == bias.tolist() == [1, 1, 1]
    assert bias.grad is None and bias.data_ptr() == address


def test_parameters_are_not_copied_unless_an_optimizer_steps(monkeypatch):
    trainer, copied = Trainer(), []
    monkeypatch.setattr(undo, "_restored", lambda x, restored=undo._restored: copied.append(id(x)) or restored(x))
    fusion_backend.explain(lambda: trainer.model(trainer.x).sum().backward())
    assert id(trainer.model[1].running_mean) in copied
    assert not any(id(x) in copied or x.grad is not None for x in trainer.model.parameters())


def test_a_backward_pass_that_is_pending_still_runs():
    trainer = Trainer()
    hidden = trainer.model(trainer.x)
    fusion_backend.explain(lambda hidden: (hidden.sum().backward(), trainer.step()), hidden)
    hidden.sum().backward()
    assert trainer.model[0].weight.grad is not None


def test_keyword_arguments_reach_the_model():
    model, (z,) = planar()
    assert len(fusion_backend.explain(model, z=z).matches) == 1
