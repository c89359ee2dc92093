"""JAX's side of the benchmark computes what PyTorch's does."""

import fields
import numpy as np
import pytest
import torch
from suites.against_jax import JAX, MODELS, PortedModel

from fusion_backend.bench import benchmark
from fusion_backend.bench.task import STEP

pytest.importorskip("jax", reason="needs the extra `jax`")

from harness import jax_runner
from suites import jax_models

RATE = 1e-3  # the benchmark's own would hardly move the weights


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(fields, "SMALL", True)
    monkeypatch.setattr(benchmark, "default_device", lambda: "cpu")  # JAX may lack its plugin for CUDA


@pytest.mark.parametrize("name", MODELS)
def test_steps_give_pytorchs_losses_gradients_and_weights(name, monkeypatch):
    monkeypatch.setattr("fusion_backend.bench.task.LEARNING_RATE", RATE)
    monkeypatch.setattr(jax_runner, "LEARNING_RATE", RATE)
    task = PortedModel(name, STEP)
    model, inputs = task.build("cpu")
    eager, twin = (task.runner(variant, model, inputs, {}) for variant in ("eager", JAX))
    torch.testing.assert_close(twin.results(), eager.results(), rtol=1e-4, atol=1e-5)
    for _ in range(4):
        assert float(twin()) == pytest.approx(float(eager()), rel=1e-4, abs=1e-5)  # ppo's terms nearly cancel
    # Adam makes a whole step of a gradient that is only rounding, so single weights may differ.
    for (key, first), last in zip(model.named_parameters(), eager.model.parameters(), strict=True):
        error = torch.from_numpy(np.array(twin.state.weights[key])) - last
        assert error.norm() < 1e-2 * (last - first).norm(), key


@pytest.mark.parametrize("name", MODELS)
def test_inference_gives_pytorchs_outputs(name):
    task = PortedModel(name, "infer")
    with task.settings():
        runners = benchmark.prepare(task, ["eager", JAX])
        torch.testing.assert_close(runners[JAX].results(), runners["eager"].results(), rtol=1e-4, atol=1e-5)


def test_a_twin_that_differs_is_not_timed(monkeypatch):
    monkeypatch.setattr(jax_models, "LOG_TWO_PI", 1.8)
    with pytest.raises(benchmark.WrongResult, match="jax: output 0 is off"):
        benchmark.prepare(PortedModel("ppo", STEP), [JAX])
