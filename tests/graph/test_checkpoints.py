"""Patterns inside activation checkpoints fuse, and the checkpoint still spares memory."""

import functools

import pytest
import torch
from reference_models import FAMILIES, ran_fused, tiny
from support import ALWAYS, DEVICE, check_agrees, compiled, forward_ops, ops_run, report_on
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fusion_backend import VerificationError
from fusion_backend.pattern import replaces


class Checkpointed(nn.Module):
    def __init__(self, inner, half=False, **options):
        super().__init__()
        self.inner, self.is_half, self.options = inner, half, {"use_reentrant": False, **options}

    def forward(self, *inputs):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.is_half):
            return checkpoint(self.inner, *inputs, **self.options)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sampled(3)
def test_each_model_fuses_inside_a_checkpoint(name, eagers_noise_and_precision):
    model, inputs = tiny(name)
    assert ran_fused(forward_ops(Checkpointed(model), inputs), name)
    # Eager updates the running statistics a second time when it recomputes, and a compiled graph does not.
    for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
        norm.track_running_stats = False
    check_agrees(Checkpointed(model), inputs)


def block():
    return nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 6))


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
MODELS = {
    "nested": lambda: Checkpointed(nn.Sequential(block(), Checkpointed(block()))),
    "one block twice": lambda: nn.Sequential(shared := Checkpointed(block()), shared),
    "reentrant": lambda: nn.Sequential(block(), Checkpointed(block(), use_reentrant=True)),
    "selective": lambda: nn.Sequential(block(), Checkpointed(block(), context_fn=SELECTIVE)),
}


@pytest.mark.parametrize("name", MODELS)
def test_kinds_of_checkpoints(name):
    model, inputs = MODELS[name](), (torch.randn(10, 6),)
    report = report_on(model, inputs)
    assert (report.graphs, len(report.matches), report.skipped) == (1, 2, [])
    assert report.coverage.fused_nodes == report.coverage.nodes == 6
    check_agrees(model, inputs, options={**ALWAYS, "verify": True}, batches=(10, 7))


def test_the_body_has_the_autocast_around_it():
    model, inputs = Checkpointed(block(), half=True), (torch.randn(10, 6),)
    assert "fusion::linear_forward" in forward_ops(model, inputs)
    check_agrees(model, inputs, precision=torch.bfloat16)


def test_the_fused_op_is_computed_again_under_inductor():
    model = Checkpointed(nn.Sequential(block(), nn.Softmax(0))).to(DEVICE)
    run, x = compiled(model, {"fuse": "always"}), torch.randn(10, 6, device=DEVICE)
    torch.testing.assert_close(*(torch.autograd.grad(f(x)[0].sum(), model.parameters()) for f in (run, model)))
    loss = run(x)[0].sum()
    assert "fusion::linear_forward" in ops_run(loss.backward)


def test_verify_and_dumps_reach_the_body(own_registry, tmp_path):
    replaces(lambda x: x.sin().cos(), {"x": "elements"}, family="wrong")(lambda x: x.cos().sin())
    run = compiled(Checkpointed(lambda x: x.sin().cos()), {**ALWAYS, "verify": True, "dump": tmp_path})
    with pytest.raises(VerificationError, match="wrong at"):
        run(torch.randn(5, device=DEVICE, requires_grad=True))
    assert ["fusion.wrong" in path.read_text() for path in sorted(tmp_path.glob("*/rewritten.py"))] == [False, True]
