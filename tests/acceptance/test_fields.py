"""Each field model agrees with eager, and runs as a few fused ops with next to nothing between them.

Runs on the GPU if there is one, with small batches.
"""

from collections import Counter

import fields
import pytest
import torch
from agreement import assert_agrees
from support import DEVICE, compiled

models = [pytest.param(name, id=f"{group}::{name}") for name, (group, _) in fields.GROUPS.items()]

MOST_OTHER_CALLS = 6  # such as the mean and deviation that PPO takes across its rows
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "linear", "matmul", "convolution", "gru_cell", "lstm_cell"}
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "_reshape_alias"}

pytestmark = pytest.mark.usefixtures("eagers_noise_and_precision")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(fields, "B", lambda full, small=32: small)


def is_fused(name):
    return name.startswith("fusion::") and bool(torch._C._jit_get_schemas_for_operator(name))


def is_view(name):
    op = getattr(torch.ops.aten, name, None)
    return op is not None and any(getattr(op, overload).is_view for overload in op.overloads())


def outermost_ops(event):
    """Fused ops and ATen calls that no other has called. A composite view, such as `to`, stands for what it calls."""
    if is_fused(event.name) or (event.name.startswith("aten::") and not is_view(event.name[6:])):
        return [event.name]
    return [name for child in event.cpu_children for name in outermost_ops(child)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("grad", [False, True], ids=["infer", "train"])
@pytest.mark.parametrize("name", models)
def test_agrees(name, grad):
    model, inputs = fields.WORKLOADS[name]()
    assert_agrees(model.train(grad), inputs, grad, DEVICE, lambda model: compiled(model, {"fuse": "always"}))


@pytest.mark.parametrize("grad", [False, True], ids=["infer", "train"])
@pytest.mark.parametrize("name", models)
def test_is_whole(name, grad):
    model, inputs = fields.WORKLOADS[name]()
    # In eval mode, since a batch norm that trains joins all rows.
    run, inputs = compiled(model.eval().to(DEVICE)), [x.to(DEVICE) for x in inputs]
    with torch.set_grad_enabled(grad):
        run(*inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run(*inputs)
    calls = [op for event in profile.events() if event.cpu_parent is None for op in outermost_ops(event)]
    fused = [op for op in calls if is_fused(op)]
    others = Counter(op[6:] for op in calls if not is_fused(op) and op[6:] not in FREE)
    found = f"{len(fused)} fused ops, {others.total()} other calls: {dict(others.most_common(6))}"
    assert 1 <= len(fused) <= fields.GROUPS[name][1], found
    assert not PRODUCTS & set(others) and others.total() <= MOST_OTHER_CALLS, found
