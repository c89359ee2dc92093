"""A batch may be empty, also after a full one."""

import copy

import encoders
import pytest
import torch
from networks import DROPPED, Net, planned_launches
from support import DEVICE, compiled, launches_on
from test_build import GPUS, launches_of
from torch import nn


def attention(gpu):
    x, gain = (torch.empty(shape, device="meta", requires_grad=True) for shape in ((0, 2, 20, 24), 24))
    calls = [
        lambda: torch.ops.fusion.attention(x, x, x, [], str(encoders.make_scores()), [0, 1, 2, 3], "float32"),
        lambda: torch.ops.fusion.attention_norm(x, x, gain, gain, 0.1, "float32"),
        encoders.Encoder((0, 7, 32), dropout=0.1, scores="masked", device="meta").fused,
        *(encoders.Patches((0, 3, 8, 8), 4, 64, 24, folds, device="meta").fused for folds in (False, True)),
    ]
    return [launches_on(gpu, call) for call in calls]


def linear(gpu):
    nets = [
        Net(0, "float32", device="meta").mlp(20, 32, 300, 3, text=DROPPED),
        Net(0, "tf32", device="meta").mlp(512, 2048, 512),
        Net(0, "bfloat16", device="meta").normed(20, 50, 300, 3),
        Net(0, "bfloat16", device="meta").vae(784, 400, 20),
    ]
    return [planned_launches(gpu, net, recompute) for net in nets for recompute in (False, True)]


def planar_flow(gpu):
    return launches_of(gpu, {"rows": 0, "dim": 32, "steps": 8})


@pytest.mark.parametrize("family", [attention, linear, planar_flow])  # conv_norm refuses an empty batch
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_both_passes_have_plans_for_no_rows(gpu, family):
    launches = [launch for each in family(gpu) for launch in each]
    assert all(min(launch.grid) >= 0 and launch.shared_bytes <= gpu.shared_bytes for launch in launches)
    assert any(all(launch.grid) for launch in launches)  # the parameters' gradients are cleared


def check_full_then_empty(options, training, batch_first=True, dtype=torch.float32):
    model = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=batch_first).to(DEVICE, dtype).train(training)
    eager, run = copy.deepcopy(model), compiled(model, options)
    for batch in (5, 0, 6, 0):
        x = torch.randn((batch, 7, 32) if batch_first else (7, batch, 32), device=DEVICE, dtype=dtype)
        results = []
        for module, call in ((eager, eager), (model, run)):
            with torch.set_grad_enabled(training):
                y = call(x)
            results.append([y, *(torch.autograd.grad(y, module.parameters(), x) if training else ())])
        if batch == 0 or dtype == torch.float32:
            torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)  # the sums have another order


@pytest.mark.sampled(2)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_an_encoder_layer_takes_an_empty_batch_after_a_full_one(training):
    check_full_then_empty({"fuse": "always", "remainder": "eager"}, training)


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", ["auto", "always"])
@pytest.mark.parametrize(
    ("training", "batch_first", "dtype"),
    [
        (True, True, torch.float32),
        (True, False, torch.float32),
        (False, True, torch.float32),
        (False, True, torch.float16),
    ],
    ids=["train", "tokens first", "eval", "eval in float16"],
)
def test_it_does_so_with_inductor(training, batch_first, dtype, fuse):
    check_full_then_empty({"fuse": fuse}, training, batch_first, dtype)
