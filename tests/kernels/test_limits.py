"""What is beyond a limit of CUDA's or of a kernel's is refused, and what is taken has launches within them.

The tensors are on the meta device, and so may have any size.
"""

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, compiled
from torch import nn

from fusion_backend import explain
from fusion_backend.bench.task import tensors_in
from fusion_backend.pattern import Gpu
from fusion_backend.runtime.ops import watching

H100 = Gpu(90, 132, 227 << 10)


@pytest.fixture(autouse=True)
def on_meta():
    with torch.device("meta"):
        yield


def planned(run, *inputs):
    """The launches of a training step, which must fit."""
    found = []

    def plan(planner, arguments):
        if all(type(x) is torch.Tensor or isinstance(x, nn.Parameter) for x in tensors_in(arguments)):
            found.extend(planner(H100, *arguments))

    with watching(plan):
        run(*inputs).sum().backward()
    for launch in found:
        assert 8 * len(launch.arguments) <= 32764
        assert launch.grid[0] < 1 << 31 and all(blocks <= 65535 for blocks in launch.grid[1:])
    return found


def reasons(model, *inputs):
    report = explain(model, *inputs, fusion_options=ALWAYS)
    return " ".join([*(x.reason for x in report.misses), *(x.summary for x in report.matches)])


class Dense(nn.Module):
    """Each layer reads the results of some before it, and has some gains."""

    def __init__(self, pieces, gains):
        super().__init__()
        self.pieces = pieces
        self.layers = nn.ModuleList(nn.Linear(32 * min(i + 1, pieces), 32) for i in range(32))
        self.gains = nn.ModuleList(nn.ParameterList(torch.ones(32) for _ in range(gains)) for _ in range(32))

    def forward(self, x):
        results = [x]
        for layer, gains in zip(self.layers, self.gains):
            y = layer(torch.cat(results[-self.pieces :], 1))
            for gain in gains:
                y = y.tanh() * gain
            results.append(y)
        return results[-1]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("pieces", "gains"), [(8, 1), (1, 8)])
def test_a_network_ends_before_its_kernels_have_too_many_parameters(pieces, gains):
    names = [launch.kernel.name for launch in planned(compiled(Dense(pieces, gains)), torch.empty(4096, 32))]
    assert names.count("linear_chain") >= 2


@pytest.mark.parametrize(("channels", "fused"), [(512, True), (1024, False)])
def test_the_size_of_a_patch(channels, fused):
    model, x = (
        nn.Sequential(nn.Conv2d(channels, 8, 32, 32), nn.Flatten(), nn.Linear(32, 10)),
        torch.empty(2, channels, 64, 64),
    )
    assert ("attention_patch_totals" in [launch.kernel.name for launch in planned(compiled(model), x)]) == fused
    assert ("a patch has 1048576 values" in reasons(model, x)) != fused


LARGE = {  # with the input's shape behind the batch, and the least batch that is too large
    "pixels": (lambda: nn.Sequential(nn.BatchNorm2d(1), nn.ReLU(), nn.MaxPool2d(2)), (1, 1024, 1024), 1 << 11),
    "rows": (lambda: lambda x: F.layer_norm(x + x.flip(0), (4,)), (4,), 1 << 31),
    "heads": (lambda: lambda x: F.scaled_dot_product_attention(x, x, x), (2, 2, 4), 1 << 30),
    "sequences": (lambda: nn.TransformerEncoderLayer(8, 1, 8, 0.0, batch_first=True), (2, 8), 1 << 31),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_batch_beyond_the_limit_is_refused(name):
    make, shape, too_many = LARGE[name]
    assert f"fewer than 2^31 {name}" in reasons(make(), torch.empty(too_many, *shape, requires_grad=True))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LARGE)
def test_a_declared_range_may_reach_beyond_the_limit(name):
    make, shape, too_many = LARGE[name]
    x = torch.empty(6, *shape, requires_grad=True)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=too_many)
    assert planned(compiled(make(), {**ALWAYS, "skip": ["linear"]}), x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LARGE)
def test_a_batch_that_grows_beyond_the_limit_is_compiled_again(name):
    make, shape, too_many = LARGE[name]
    run, x = compiled(make(), {**ALWAYS, "skip": ["linear"]}), torch.empty(6, *shape, requires_grad=True)
    torch._dynamo.mark_dynamic(x, 0)
    assert planned(run, x)
    assert not planned(run, torch.empty(too_many, *shape, requires_grad=True))
