"""A graph with a dynamic batch has a few kernels, and all of them are built with it."""

import copy
import functools
import random
from collections import defaultdict

import pytest
import torch
from support import DEVICE, compiled, ops_run
from torch import nn

from fusion_backend import kernel_calls
from fusion_backend.bench.workloads import ConditionalVAE, PlanarFlow, mlp
from fusion_backend.graph import sizes
from fusion_backend.runtime import driver
from fusion_backend.runtime.ops import watching
from fusion_backend.runtime.plan import Gpu
from fusion_backend.torch_private import tracing_anew, tree_leaves


class Scaled(nn.Module):
    """It has a value for each row, and sums of every kind."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(24, 48), nn.LayerNorm(48), nn.Tanh(), nn.Linear(48, 6))

    def forward(self, x, scale):
        y = (self.layers(x) * scale).square()
        return y.mean(), y.sum(0), y.sum(1)


def encoder():
    return nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)


def norm_blocks():
    first = nn.Conv2d(8, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, nn.GroupNorm(4, 32), nn.Tanh(), nn.Conv2d(32, 16, 1), nn.GroupNorm(2, 16), nn.SiLU())


# The model, and the shape of each input after the batch.
MODELS = {
    "narrow": (lambda: mlp(32, 64, 64, 16), [(32,)]),
    "hidden 256": (lambda: mlp(17, 256, 256, 6), [(17,)]),
    "wide layer": (lambda: nn.Linear(512, 768), [(512,)]),
    "wider layer": (lambda: nn.Linear(4100, 2600), [(4100,)]),
    "sequences": (lambda: mlp(8, 32, 8), [(7, 8)]),
    "sums": (Scaled, [(24,), (1,)]),
    "vae": (ConditionalVAE, [(784,), (10,)]),
    "encoder": (encoder, [(12, 32)]),
    "flow": (lambda: PlanarFlow(8, 2), [(8,)]),
}


def batch_of(size, shapes):
    inputs = [torch.rand(size, *shape, device=DEVICE) for shape in shapes]
    for x in inputs:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    return inputs


def random_sizes(count, most):
    generator = random.Random(0)
    return [int(2 * (most / 2) ** generator.random()) for _ in range(count)]


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_each_call_has_three_forms_which_are_known_when_the_graph_is(name, autocast):
    (make, shapes), known, traced = MODELS[name], kernel_calls.KernelCalls(), []
    precision = torch.autocast(DEVICE, torch.bfloat16, enabled=autocast)
    with watching(known.add), watching(lambda *call: traced.append(call)), precision, tracing_anew():
        compiled(make().to(DEVICE))(*batch_of(50, shapes))
    dynamic = [(planner, x) for planner, x in traced if planner.rows and sizes.symbols([planner.rows(*x)])]
    assert dynamic

    forms, built = defaultdict(set), set(known.kernels())
    for planner, arguments in {repr(call): call for call in dynamic}.values():
        for size in [64, 511, 512, 8191, 8192, 65536, *random_sizes(12, 1 << 20)]:
            values = dict.fromkeys(sizes.symbols([planner.rows(*arguments)]), size)
            examples = kernel_calls._examples(arguments, functools.partial(sizes.size_with, values))
            kernels = frozenset(launch.kernel for launch, _ in kernel_calls._launches(planner, examples))
            assert kernels <= built, size
            forms[planner, repr(arguments)].add(kernels)
    assert max(map(len, forms.values())) <= 3


@pytest.mark.parametrize("grad", [True, False], ids=["training", "inference"])
def test_a_norm_s_kernels_serve_every_batch(grad):
    traced = []
    with watching(lambda *call: traced.append(call)), torch.set_grad_enabled(grad), tracing_anew():
        compiled(norm_blocks().to(DEVICE))(*batch_of(50, [(8, 4, 4)]))
    assert traced
    for planner, arguments in traced:
        kernels = set()
        for size in [2, 3, 50, 300, 70001]:
            values = dict.fromkeys(sizes.symbols(tree_leaves(arguments)[0].shape), size)
            examples = kernel_calls._examples(arguments, functools.partial(sizes.size_with, values))
            kernels.add(frozenset(launch.kernel for launch, _ in kernel_calls._launches(planner, examples)))
        assert len(kernels) == 1


@pytest.mark.gpu
@pytest.mark.usefixtures("eagers_noise_and_precision")
@pytest.mark.parametrize("grad", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("first", [2, 600])
def test_a_norm_s_kernels_are_right_far_from_the_batch_that_chose_them(first, grad):
    model = norm_blocks().cuda()
    run, exact = compiled(model), copy.deepcopy(model).double()

    def results(call, module, x):
        y = call(x)
        return y, *(torch.autograd.grad((y + 1).square().mean(), [*module.parameters()]) if grad else ())

    with torch.set_grad_enabled(grad):
        for size in [first, 3, 77, 2049]:
            (x,) = batch_of(size, [(8, 12, 12)])
            for ours, theirs in zip(results(run, model, x), results(exact, exact, x.double()), strict=True):
                assert (ours - theirs).norm() <= 2e-3 * theirs.norm() + 1e-5, size
        assert any(name.startswith("fusion::conv_norm") for name in ops_run(lambda: run(x)))


@pytest.mark.skipif(DEVICE == "cpu", reason="runs the kernels")
@pytest.mark.parametrize("name", ["narrow", "sums", "wide layer", "wider layer", "encoder", "flow"])
def test_later_batches_need_no_compiler_and_give_eagers_results(name):
    if name.startswith("wide") and Gpu.of(0).slow_tensor_cores:
        pytest.skip("is left to cuBLAS on this card")
    make, shapes = MODELS[name]
    model = make().cuda()
    run, exact = compiled(model, {}), copy.deepcopy(model).double()
    first = 2000 if name == "wider layer" else 50  # on a few rows, that one is left to cuBLAS

    def results(call, module, inputs):
        outputs = tree_leaves(call(*inputs))
        return *outputs, *torch.autograd.grad(sum((y + 1).square().mean() for y in outputs), [*module.parameters()])

    with tracing_anew():
        results(run, model, batch_of(first, shapes))
    assert any(x.startswith("fusion::") for x in ops_run(lambda: run(*batch_of(50, shapes))))
    loaded = driver.load_kernel.cache_info().misses
    for size in [2, 511, 512, 8191, 8192, 70001, *random_sizes(20, 1 << 16)]:
        inputs = batch_of(size, shapes)
        expected = results(exact, exact, [x.double() for x in inputs])
        for ours, theirs in zip(results(run, model, inputs), expected, strict=True):
            assert (ours - theirs).norm() <= 2e-3 * theirs.norm() + 1e-6, size
        assert driver.load_kernel.cache_info().misses == loaded, size
