"""The five models with a few random changes. Whatever still fuses, the result is eager's.

SEEDS=200 tries more of them.
"""

import os
from random import Random

import pytest
from agreement import observe
from mutations import MUTATIONS, mutated, traced
from reference_models import FAMILIES, ran_fused, tiny
from support import DEVICE, check_agrees, forward_ops
from torch.nn.attention import SDPBackend, sdpa_kernel

SEEDS = range(int(os.environ.get("SEEDS", 2)))

pytestmark = pytest.mark.usefixtures("eagers_noise_and_precision")


@pytest.fixture(autouse=True)
def plain_attention():
    """PyTorch's own CUDA kernels for it need aligned memory, and give other strides than the float64 run gets."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.mark.parametrize("name", FAMILIES)
def test_the_unchanged_trace_fuses(name):
    model, inputs = tiny(name)
    assert ran_fused(forward_ops(traced(model, inputs), inputs), name)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.__name__)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_changed_model_agrees(name, mutation, seed):
    random = Random(f"{name} {mutation.__name__} {seed}")
    grad, dynamic = random.random() < 0.7, random.choice([None, None, True])
    model, inputs = tiny(name)
    graph = original = traced(model, inputs)
    for each in (mutation, *random.sample(MUTATIONS, random.randint(0, 2))):
        graph = mutated(graph, each, random, lambda changed: observe(changed, inputs, grad, DEVICE)) or graph
    if graph is original:
        pytest.skip("the model has nothing that this changes")
    print(graph.code)  # shown if the test fails
    check_agrees(graph, inputs, grad, dynamic=dynamic)
