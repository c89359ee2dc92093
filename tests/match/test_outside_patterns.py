"""Patterns that a user writes as plain functions, and the example that the tutorial walks through."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, check_agrees, compiled, forward_ops, needs_cuda_build, ops_run, report_on
from torch import nn

from fusion_backend import explain, registry
from fusion_backend.pattern import Gpu, register, replaces
from fusion_backend.runtime.nvrtc import compile_kernel
from fusion_backend.testing import assert_fuses

ROOT = Path(__file__).parents[2]
ROWS = {"x": "*rows width"}

pytestmark = pytest.mark.usefixtures("own_registry")


@pytest.fixture
def example(monkeypatch, own_registry):
    monkeypatch.syspath_prepend(ROOT / "examples")
    module = importlib.import_module("rms_norm")
    register(module.PATTERN)
    return module


class Norm(nn.Module):
    def __init__(self, function, width=24):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.randn(width))

    def forward(self, x):
        return self.function(x, self.gain)


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def upcast(x, gain):
    wide = x.to(torch.float32)
    return gain * (wide * torch.rsqrt(mean_square(wide) + 1e-6)).to(x.dtype)


def in_place(x, gain):
    return (x * mean_square(x).add_(1e-3).rsqrt_()).mul_(gain)


SPELLINGS = {
    "plain": lambda x, g: x * torch.rsqrt(mean_square(x) + 1e-6) * g,
    "divided": lambda x, g: g * (x / torch.sqrt(0.25 + (x * x).mean(-1, keepdim=True))),
    "gain first": lambda x, g: (x * g) / (mean_square(x) + 1e-5) ** 0.5,
    "scale and gain": lambda x, g: x * (g * (1 / (mean_square(x) + 1e-5).sqrt())),
    "reciprocal count": lambda x, g: x * ((x**2).sum(-1)[..., None] * (1 / 24) + 1e-3) ** -0.5 * g,
    "einsum": lambda x, g: x * (torch.einsum("abw,abw->ab", x, x) / x.shape[-1] + 0.1).rsqrt().unsqueeze(-1) * g,
    "transposed": lambda x, g: x.mT * (x.mT.square().mean(1, keepdim=True) + 0.1).rsqrt() * g[:, None],
    "built in": lambda x, g: F.rms_norm(x, g.shape, g),
    "upcast": upcast,
    "in place": in_place,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_example_takes_every_spelling(example, name):
    model, inputs = Norm(SPELLINGS[name]), (torch.randn(3, 5, 24),)
    assert forward_ops(model, inputs).count("fusion::rms_norm_forward") == 1
    check_agrees(model, inputs)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, g: x * (x.square().sum(-1, keepdim=True) / 23 + 1).rsqrt() * g, "23 in the place of the size of"),
        (lambda x, g: (x * (r := (mean_square(x) + 1).rsqrt()) * g, r), "also needed by the graph's output"),
        (lambda x, g: x * (mean_square(x) + g[0] ** 2).rsqrt() * g, "it needs a number"),
        (lambda x, g: (x * (mean_square(x) + 1).rsqrt()).half() * g, "computes a part of it in torch.float16"),
    ],
    ids=["count", "outside use", "eps", "rounding"],
)
def test_a_look_alike_has_a_reason(example, function, reason):
    report = report_on(Norm(function), (torch.randn(5, 24),))
    assert not report.matches and any(reason in miss.reason for miss in report.misses)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, g: x * (mean_square(x) + 1).sqrt() * g,
        lambda x, g: x * (mean_square(x) + 1).rsqrt() / g,
        lambda x, g: x * (mean_square(x) + 1).rsqrt().detach() * g,
        lambda x, g: x * (x.square().mean(0, keepdim=True) + 1).rsqrt() * g,
        lambda x, g: x * (mean_square(x) + 1).rsqrt().T * g,
        lambda x, g: x * (1 - mean_square(x) / 24).rsqrt() * g,
    ],
    ids=["root", "divided by the gain", "detached", "other axis", "transposed scale", "subtracted"],
)
def test_something_else_is_no_match(example, function):
    assert not report_on(Norm(function), (torch.randn(24, 24),)).matches


def test_the_examples_check_is_asked(example):
    report = report_on(Norm(SPELLINGS["plain"]).double(), (torch.randn(5, 24, dtype=torch.float64),))
    assert "is for float32 and half precision" in report.misses[0].reason


def test_a_result_is_not_made_less_precise(example):
    report = report_on(Norm(upcast), (torch.randn(5, 24, dtype=torch.bfloat16),))
    assert not report.matches and "the replacement's only in torch.bfloat16" in report.misses[0].reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(33,), (19, 111), (2, 3, 4100)], ids=str)
def test_the_examples_kernel(example, shape, dtype):
    x = torch.randn(*shape, 2, device=DEVICE, dtype=dtype)[..., 1].requires_grad_()
    assert_fuses("rms_norm", Norm(upcast, shape[-1]).to(DEVICE, dtype), x)


def test_the_example_beside_the_built_in_families_and_inductor(example):
    model = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.RMSNorm(24, 1e-5), nn.Linear(24, 4), nn.Tanh())
    assert [x.family for x in report_on(model, (torch.randn(9, 8),)).matches] == ["linear", "rms_norm", "linear"]
    check_agrees(model, (torch.randn(9, 8),), options={"fuse": "always"}, batches=(9, 7, 0))


def test_an_rms_norm_between_layers_is_right_without_the_example():
    model = nn.Sequential(nn.Linear(8, 24), nn.RMSNorm(24), nn.Linear(24, 4), nn.RMSNorm(4, 0.1, False), nn.Tanh())
    assert forward_ops(model, (torch.randn(9, 8),)).count("fusion::linear_forward") == 1
    check_agrees(model, (torch.randn(9, 8),))


@needs_cuda_build
@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_the_examples_kernel_compiles(example, architecture):
    x = torch.empty(3, 100, dtype=torch.bfloat16, device="meta")
    (launch,) = example.plan(Gpu(architecture, 100, 99 << 10), x, x, x[0].float(), 1e-6)
    assert compile_kernel(launch.kernel, architecture).startswith(b"\x7fELF")


def test_the_tutorial_runs_and_shows_the_example_as_it_is(tmp_path):
    source = (ROOT / "examples/rms_norm.py").read_text()
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    own = [block for block in blocks if block not in source]
    assert len(source.splitlines()) <= 30 and len(own) < len(blocks)
    script = tmp_path / "tutorial.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT / 'examples')!r})\n" + "\n".join(own))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "rms_norm at" in done.stdout and "swiglu at" in done.stdout


def test_an_entry_point_registers_a_pattern_once(example, tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fusion_backend.patterns]\nrms_norm = rms_norm:PATTERN\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_installed", registry._installed.__wrapped__)
    assert [x.family for x in registry.patterns()].count("rms_norm") == 1
    registry._registered.clear()
    assert "rms_norm" in registry.families()
    (info / "entry_points.txt").write_text("[fusion_backend.patterns]\nrms_norm = rms_norm:check\n")
    with pytest.raises(TypeError, match="rms_norm:check does not name a pattern"):
        registry.patterns()


def gated(x, w, v):
    return F.silu(x @ w.T) * (x @ v.T)


def add_norm(x, y, gain, shift, eps):
    total = x + y
    return F.layer_norm(total, gain.shape, gain, shift, eps), total


def cooled(x, temperature):
    return (x / temperature).softmax(-1)


def energy(x):
    return -x.exp().sum(-1, keepdim=True).log()


@pytest.mark.parametrize(
    ("function", "axes", "model", "shapes"),
    [
        (
            gated,
            {"x": "*rows inputs", "w": "outputs inputs", "v": "outputs inputs"},
            lambda x, w, v: torch.einsum("abi,io->abo", x, v) * F.silu(F.linear(x, w)),
            [(2, 3, 8), (6, 8), (8, 6)],
        ),
        (
            add_norm,
            {"x": "*rows width", "y": "*rows width", "gain": "width", "shift": "width"},
            lambda x, y, g, b: F.layer_norm(s := y + x, [8], g, b, 0.01) * s,
            [(5, 8), (5, 8), (8,), (8,)],
        ),
        (cooled, ROWS, lambda x: F.softmax(0.3 * x, 0), [(5, 8)]),
        (energy, ROWS, lambda x: torch.log(torch.exp(x).sum((1, 2))).neg(), [(5, 3, 2)]),
    ],
    ids=["products", "two results", "softmax", "a result with fewer axes"],
)
def test_what_a_function_may_use(function, axes, model, shapes):
    replaces(function, axes)(function)
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    assert sum(match.applied for match in assert_fuses(function.__name__, model, *inputs).matches) == 1


@torch.library.custom_op("outside::cooled", mutates_args=())
def cooled_op(x: torch.Tensor, temperature: float) -> torch.Tensor:
    return cooled(x, temperature)


cooled_op.register_fake(lambda x, temperature: torch.empty_like(x))
LIBRARY = torch.library.Library("outside", "FRAGMENT")
LIBRARY.define("bare(Tensor x, float temperature) -> Tensor")
LIBRARY.impl("bare", lambda x, temperature: cooled(x.detach(), temperature), "CompositeExplicitAutograd")


@pytest.mark.parametrize("op", [cooled_op, torch.ops.outside.bare], ids=["custom_op", "Library"])
def test_an_op_without_a_derivative_serves_inference_alone(op):
    replaces(cooled, ROWS)(op)
    x = torch.randn(4, 6, device=DEVICE)
    assert_fuses("cooled", lambda x: cooled(x, 2), x)
    with pytest.raises(AssertionError, match="has no derivative for x"):
        assert_fuses("cooled", lambda x: cooled(x, 2), x.requires_grad_())


def test_an_autograd_function_keeps_its_backward_and_no_cache_keeps_an_old_one():
    class Cooled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, temperature):
            return cooled_op(x, temperature) * torch.tensor(1.0)

        @staticmethod
        def backward(ctx, gradient):
            return factor * gradient, None

    replaces(cooled, ROWS)(Cooled.apply)
    for factor in (3, 5):
        x = torch.randn(4, 6, device=DEVICE, requires_grad=True)
        compiled(lambda x: cooled(x, 2), {"fuse": "always"})(x).sum().backward()
        assert x.grad.unique().tolist() == [factor]


@pytest.mark.parametrize("norm", [upcast, lambda x, g: F.rms_norm(x, g.shape, g)], ids=["written out", "built in"])
def test_a_function_without_casts_gets_float32_where_the_model_has_it(norm):
    def naive(x, gain, eps):
        return x * torch.rsqrt(mean_square(x) + eps) * gain

    replaces(naive, {**ROWS, "gain": "width"})(naive)
    x = torch.tensor([[300, 1, 2, 3], [1e-3, 0, 0, 0]], dtype=torch.float16, device=DEVICE)
    assert_fuses("naive", Norm(norm, 4).to(x), x)


def test_a_mean_over_a_dynamic_axis():
    def error(x, y):
        return (x - y).square().mean()

    replaces(error, {"x": "elements", "y": "elements"})(lambda x, y: torch.dist(x, y) ** 2 / x.shape[0])
    run = compiled(F.mse_loss, dynamic=True)
    for rows in (5, 7):
        x, y = torch.randn(rows, 3, device=DEVICE), torch.randn(rows, 3, device=DEVICE)
        torch.testing.assert_close(run(x, y), F.mse_loss(x, y))
    assert "aten::dist" in ops_run(lambda: run(x, y))


def test_a_whole_number_arrives_as_one():
    def scaled(x, times: int):
        return x.sin() * times

    replaces(scaled, ROWS)(lambda x, times: sum(x.sin() for _ in range(times)))
    x = torch.randn(4, 6, device=DEVICE)
    assert_fuses("scaled", lambda x: scaled(x, 3), x)
    assert "has to be whole" in explain(lambda x: scaled(x, 2.5), x).misses[0].reason


def test_a_replacement_may_not_write_to_its_arguments():
    replaces(cooled, ROWS)(lambda x, temperature: x.div_(temperature).softmax(-1))
    with pytest.raises(RuntimeError, match="writes to x"):
        explain(lambda x: cooled(x, 2), torch.randn(4, 6))


def test_a_check_of_a_dynamic_size_holds_for_later_calls():
    replaces(cooled, ROWS, check=lambda x, _: "too many rows" if x.shape[0] > 8 else None)(
        lambda x, temperature: F.pad(cooled(x, temperature), (0, 0, 0, 8 - x.shape[0]))[: x.shape[0]]
    )
    run = torch.compile(lambda x: cooled(x, 2), backend="fusion", options=ALWAYS, dynamic=True)
    for rows in (5, 7, 12):
        x = torch.randn(rows, 6, device=DEVICE)
        torch.testing.assert_close(run(x), cooled(x, 2))


def test_defining_a_pattern_again_replaces_it():
    replaces(cooled, {"x": "rows width"}, check=lambda *_: "other axes", family="mine")(cooled)
    for reason in ("first", "second"):
        replaces(cooled, ROWS, check=lambda *_, reason=reason: reason, family="mine")(cooled)
    assert registry.families().count("mine") == 1 and len(registry._registered) == 2
    report = explain(lambda x: cooled(x, 2), torch.randn(4, 6))
    assert [(miss.family, miss.reason) for miss in report.misses] == [("mine", "second")]


def test_a_replacement_of_the_wrong_shape_is_named():
    replaces(energy, ROWS)(lambda x: energy(x)[:, 0])
    with pytest.raises(RuntimeError, match=r"gives a tensor of shape \[4\], and its function \[4, 1\]"):
        explain(energy, torch.randn(4, 6))


@pytest.mark.parametrize(
    ("function", "axes", "message"),
    [
        (lambda x: x.exp(), {"y": "rows"}, "axes are given for"),
        (lambda x: x.cumsum(1).exp(), ROWS, "calls `cumsum`"),
        (lambda x: x.flatten().exp(), ROWS, "merges or repeats an axis"),
        (lambda x: x / x.shape[1] ** 0.5, ROWS, "Python arithmetic on a size"),
        (lambda x, eps: x.exp(), ROWS, "does not depend on eps"),
        (lambda x: x + torch.finfo(x.dtype).eps, ROWS, "a size, a dtype"),
        (lambda x, p: x.tanh() * p if p < 1 else x * p, ROWS, "may not branch"),
        (lambda x, *, p: x * p, ROWS, "only have positional"),
        (lambda x: x.T, ROWS, "only a view"),
        (lambda x: x.exp().sum(), ROWS, "one name may stand for both"),
        (lambda x: x.exp(), {"x": "rows?"}, "none optional"),
    ],
)
def test_mistakes_in_a_function_are_named(function, axes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replaces(function, axes)
