"""What a case may expect besides eager's results. An expectation asserts on an `Outcome`, or is a list of others.

Ops and summaries are given as regular expressions for the whole text, and reasons as a part of the text.
"""

import re
from dataclasses import dataclass
from functools import cached_property

import torch
from support import ALWAYS, check_agrees, forward_ops, report_on
from torch.utils import _pytree as pytree


@dataclass
class Outcome:
    """The model is only compiled for what an expectation reads."""

    model: torch.nn.Module
    inputs: tuple
    grad: bool
    dynamic: bool | None

    @cached_property
    def ops(self):
        with torch.set_grad_enabled(self.grad):
            return forward_ops(self.model, self.inputs, dynamic=self.dynamic)

    @cached_property
    def report(self):
        return report_on(self.model, self.inputs)

    def reasons(self, family=None):
        return [miss.reason for miss in self.report.misses if family in (None, miss.family)]


def check(model, inputs, *expects, agrees=True, grad=True, options=ALWAYS, dynamic=None, **keywords):
    """`options` and `keywords` (`batches`, `precision`) are for the comparison with eager."""
    if agrees:
        check_agrees(model, inputs, grad, options, dynamic, **keywords)
    outcome = Outcome(model, inputs, grad, dynamic)
    for expect in pytree.tree_leaves(expects):
        expect(outcome)


# The ops of a forward pass


def runs(op, times=None):
    """So many times, or else at least once."""

    def expect(outcome):
        count = sum(bool(re.fullmatch(op, name)) for name in outcome.ops)
        assert count > 0 if times is None else count == times, f"{op} ran {count} times in {outcome.ops}"

    return expect


def never(*ops):
    return [runs(op, 0) for op in ops]


_VIEWS = (
    "_reshape_alias _to_copy _unsafe_view alias as_strided clone copy_ detach empty empty_like empty_strided expand "
    "permute reshape select slice squeeze t to transpose unbind unsqueeze view"
)


def only_views(*others):
    """Nothing is left to PyTorch but views, copies and these ops."""

    def expect(outcome):
        left = {name.removeprefix("aten::") for name in outcome.ops if name.startswith("aten::")}
        assert left <= {*_VIEWS.split(), *others}, outcome.ops

    return expect


# The report


def families(*names):
    """The family of each match."""

    def expect(outcome):
        assert tuple(match.family for match in outcome.report.matches) == names, outcome.report

    return expect


def finds(family):
    def expect(outcome):
        assert family in {match.family for match in outcome.report.matches}, outcome.report

    return expect


def summaries(*texts):
    """The summary of each match."""

    def expect(outcome):
        found = [match.summary for match in outcome.report.matches]
        assert len(found) == len(texts) and all(map(re.fullmatch, texts, found)), outcome.report

    return expect


def layers(*counts):
    """The number of layers in each match."""
    return summaries(*(f"{count} .*" for count in counts))


def misses(*reasons, family=None):
    """The reason for each miss."""

    def expect(outcome):
        found = outcome.reasons(family)
        assert len(found) == len(reasons) and all(part in text for part, text in zip(reasons, found)), outcome.report

    return expect


def first_miss(reason):
    def expect(outcome):
        assert reason in outcome.reasons()[0], outcome.report

    return expect


def says(reason, family=None):
    """Some miss has this reason."""

    def expect(outcome):
        assert any(reason in text for text in outcome.reasons(family)), outcome.report

    return expect


def nothing_left(outcome):
    assert not outcome.report.coverage.left, outcome.report


def _applies_a_sum(outcome):
    assert any(match.applied and " sum" in match.summary for match in outcome.report.matches), outcome.report


# What it means for each family to fuse

CORE, ENCODER, NORM = (f"fusion::attention{part}_forward" for part in ("", "_encoder", "_norm"))
LINEAR = "fusion::linear.*"
_REGION = "fusion::(vae|linear)_forward"


def attention_ops(cores=0, stacks=0, norms=0):
    unfused = never("aten::_softmax", "aten::scaled_dot_product_attention", "aten::_transformer_encoder_layer_fwd")
    return [runs(CORE, cores), runs(ENCODER, stacks), runs(NORM, norms), unfused]


def chains(count):
    """So many conv_norm matches, no miss, and no norm, pool or activation outside of them."""
    unfused = never(".*(batch_norm|group_norm|instance_norm|pool2d|tanh|relu|silu).*")
    return [families(*["conv_norm"] * count), misses(), runs("fusion::conv_norm.*"), unfused]


def flows(count):
    return runs("fusion::planar_flow_forward", count)


def regions(count):
    """Nothing is computed outside of so many ops, except for the noise and any convolutions."""
    return [runs(_REGION, count), never("aten::(exp|sum|mean|mul|addmm|div)")]


ONE_NETWORK = [runs(LINEAR, 1), only_views()]
ONE_VAE = [regions(1), runs("fusion::vae_forward")]
FUSED_SUMS = [runs(_REGION), _applies_a_sum]
