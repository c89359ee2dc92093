"""Training loops follow eager's loss, and batch sizes recompile no more often than under Inductor."""

import copy

import pytest
import torch
from reference_models import FAMILIES, loss_of, ran_fused, tiny
from support import DEVICE, compiled, ops_run

pytestmark = pytest.mark.sampled(5)

STEPS = 200


def train(model, call, inputs, *, half, accumulated):
    """The loss of each step. Every 50 steps, the model is evaluated."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01, momentum=0.5)
    scaler, losses = torch.amp.GradScaler(DEVICE, 1024, enabled=half), []
    autocast = torch.autocast(DEVICE, torch.float16, enabled=half)
    for step in range(STEPS):
        for batch in zip(*(x.chunk(accumulated) for x in inputs)):
            with autocast:
                losses.append(loss_of(call(*batch)))
            scaler.scale(losses[-1] / accumulated).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step % 50 == 49:
            with torch.no_grad(), autocast:
                model.eval()
                losses.append(loss_of(call(*batch)))
                model.train()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("half", [False, True], ids=["plain", "scaled, accumulated and partly frozen"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_training_loop_follows_eagers_loss(name, half):
    eager, inputs = tiny(name)
    eager, inputs = eager.to(DEVICE), [x.to(DEVICE) for x in inputs]
    for parameter in list(eager.parameters())[1::3] if half else ():
        parameter.requires_grad_(False)
    fused, settings = copy.deepcopy(eager), {"half": half, "accumulated": 1 + half}
    run = compiled(fused)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, actual = train(eager, eager, inputs, **settings), train(fused, run, inputs, **settings)
    assert expected[-20:].mean() < expected[:20].mean()
    torch.testing.assert_close(actual, expected, rtol=1e-2 if half else 1e-4, atol=0)
    with torch.autocast(DEVICE, torch.float16, enabled=half):
        assert ran_fused(ops_run(lambda: run(*(x.chunk(1 + half)[0] for x in inputs))), name)


@pytest.mark.parametrize("name", FAMILIES)
def test_twenty_batch_sizes_need_two_compilations(name):
    model, inputs = tiny(name, 300)
    run = compiled(model.to(DEVICE))
    for i, rows in enumerate([5, 7, *range(2, 300, 17)]):
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            names = ops_run(
                lambda rows=rows: loss_of(run(*(x[:rows].to(DEVICE, copy=True) for x in inputs))).backward()
            )
        assert ran_fused(names, name)
