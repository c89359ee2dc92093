"""What a sequence pattern is told about a graph. The pattern here is the tests' own, written with the public API."""

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, compiled, ops_run

import fusion_backend
from fusion_backend import registry
from fusion_backend.pattern import SequencePattern


@pytest.fixture
def run(monkeypatch):
    """Compares a function with eager under a pattern that repeats the calls. Gives the sequences and the report."""

    def run(function, check=lambda sequence: None):
        sequences = []

        def rewrite(sequence, x):
            sequences.append(sequence)
            for call in sequence.calls:
                given = call.arguments
                x = call.op(x, *given.values()) if call.op else given["expression"](x, *given["operands"])[0]
            return x

        pattern = SequencePattern("softmaxes", ["softmax"], ["log_softmax"], check, rewrite)
        monkeypatch.setattr(registry, "patterns", lambda: [pattern])
        inputs = torch.randn(3, 5, device=DEVICE), torch.randn(5, device=DEVICE)
        torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))
        return list(sequences), fusion_backend.explain(function, *inputs, fusion_options=ALWAYS)

    return run


def three_calls(x, scale):
    return F.log_softmax(x.softmax(0) * scale, 1)


def test_calls_come_with_their_arguments_and_operands(run):
    (sequence,), report = run(three_calls)
    first, pointwise, last = sequence.calls
    assert (first.name, dict(first.arguments), last.arguments["dim"]) == ("softmax", {"dim": 0, "dtype": None}, 1)
    assert str(pointwise.arguments["expression"]) == "(x, a0) t0 = mul(x, a0); return t0"
    assert [x.shape for x in pointwise.arguments["operands"]] == [(5,)]
    assert report.matches[0].summary == "softmax → mul → log_softmax, 3 x 5"


def test_a_refused_call_ends_the_sequence_with_its_reason(run):
    (sequence,), report = run(lambda *x: three_calls(*x).exp(), lambda x: "it is long" if len(x.calls) > 3 else None)
    assert len(sequence.calls) == 3
    assert [miss.reason.startswith("`exp`") and miss.reason.endswith("it is long") for miss in report.misses] == [True]


@pytest.mark.parametrize(
    ("use", "any_layout", "stored"),
    [(lambda y: y, False, True), (lambda y: y.sum(), True, False), (lambda y: y.T @ y, False, True)],
    ids=["returned", "summed", "multiplied"],
)
def test_it_is_told_how_the_result_is_used(run, use, any_layout, stored):
    (sequence,), _ = run(lambda *x: use(three_calls(*x)))
    assert (sequence.any_layout, sequence.stored, sequence.read_as) == (any_layout, stored, torch.float32)


@pytest.mark.parametrize("is_chain", [False, True])
def test_a_sequence_may_begin_at_a_call_with_several_results(is_chain):
    def norm(x):
        y = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[0]
        return y.relu() if is_chain else y

    x, run = torch.randn(5, 8, 9, 9, device=DEVICE), compiled(norm)
    torch.testing.assert_close(run(x), norm(x))
    assert ("fusion::conv_norm_forward" in ops_run(lambda: run(x))) == is_chain


@pytest.mark.parametrize("alone", [False, True])
def test_a_first_call_by_itself_is_a_sequence_only_if_the_pattern_says_so(alone, monkeypatch):
    pattern = SequencePattern("softmaxes", ["softmax"], [], lambda _: None, lambda _, x: x.softmax(0), alone=alone)
    monkeypatch.setattr(registry, "patterns", lambda: [pattern])
    report = fusion_backend.explain(lambda x: x.softmax(0), torch.randn(3, 5, device=DEVICE), fusion_options=ALWAYS)
    assert len(report.matches) == alone and not report.misses
