"""The matcher knows no family: these patterns are the tests' own, written with the public API."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, compiled, ops_run

import fusion_backend
from fusion_backend import registry
from fusion_backend.pattern import Pattern, constant, either, formula, free


@formula(x="*rows width", gain="width", shift="width")
def rms_norm(x, gain, shift):
    y = x * torch.rsqrt((x * x).sum("width") / constant("count") + constant("eps")) * gain
    return {"y": either(y + shift, y)}


def check_rms_norm(match):
    return None if match.constant("count") == match.size("width") else "it does not take the mean"


def rewrite_rms_norm(match, x, gain, shift):
    y = F.rms_norm(x, gain.shape, gain, match.constant("eps"))
    return {"y": y + shift if match.has("shift") else y}


@formula(x="*rows width")
def energy(x):
    return {"total": free("term", "rows width", x=x).sum("width")}


def rewrite_energy(match, x):
    return {"total": match.expression("term")(x)[0].cumsum(1)[:, -1]}


RMS_NORM = Pattern("rms_norm", rms_norm, check_rms_norm, rewrite_rms_norm)
ENERGY = Pattern("energy", energy, lambda match: None, rewrite_energy)


@pytest.fixture
def run_with(monkeypatch):
    """Checks a function against eager under these patterns. Gives its report and the ops that it ran."""

    def run(patterns, function):
        monkeypatch.setattr(registry, "patterns", lambda: patterns)
        inputs = [torch.randn(shape, device=DEVICE) for shape in ((3, 5, 8), 8, 8)]
        report = fusion_backend.explain(function, *inputs, fusion_options={"fuse": "always"})
        fast = compiled(function)
        torch.testing.assert_close(fast(*inputs), function(*inputs))
        return report, ops_run(lambda: fast(*inputs))

    return run


def scale(x, eps=1e-3):
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gain, shift: x * scale(x) * gain,
        lambda x, gain, shift: x * scale(x, 0.5) * gain,
        lambda x, gain, shift: shift + gain * (scale(x) * x),
        lambda x, gain, shift: (x.mT * (0.1 + torch.einsum("abw,abw->ab", x, x) / 8)[:, None] ** -0.5) * gain[:, None],
    ],
    ids=["plain", "captured constant", "commuted, with the optional part", "transposed"],
)
def test_one_formula_covers_its_spellings(run_with, function):
    report, _ = run_with([RMS_NORM], function)
    assert [(match.family, match.applied) for match in report.matches] == [("rms_norm", True)]
    assert not report.misses


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, gain, _: x * (x.square().sum(-1, keepdim=True) / 7 + 1).rsqrt() * gain, "does not take the mean"),
        (lambda x, gain, _: (x * scale(x) * gain, scale(x)), "is also needed by the graph's output"),
        (lambda x, gain, shift: x * scale(x, shift[0] ** 2) * gain, "it needs a number"),
    ],
    ids=["check", "outside use", "constant"],
)
def test_a_refusal_has_a_reason(run_with, function, reason):
    report, _ = run_with([RMS_NORM], function)
    assert not report.matches and reason in report.misses[0].reason


def test_a_free_expression_is_what_the_model_wrote(run_with):
    _, names = run_with([ENERGY], lambda x, *_: torch.where(x > 0, x.exp(), -2 * x).sum(-1))
    assert "aten::cumsum" in names and "aten::sum" not in names


def test_the_larger_of_two_overlapping_matches_wins_and_the_rest_is_matched_again(run_with):
    report, _ = run_with([ENERGY, RMS_NORM], lambda x, gain, _: (x * scale(x) * gain).cos().sum(-1))
    assert [match.family for match in report.matches] == ["rms_norm", "energy"]


def test_mistakes_in_a_formula_are_named():
    with pytest.raises(TypeError, match="axes are given for"):
        formula(x="rows")(lambda x, y: {"z": x + y})
    with pytest.raises(ValueError, match="cannot sum over 'width'"):
        formula(x="rows")(lambda x: {"z": x.sum("width")})
    with pytest.raises(TypeError, match="cannot call cumsum"):
        formula(x="rows")(lambda x: {"z": torch.cumsum(x, 0)})
