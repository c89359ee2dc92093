"""Under max-autotune, networks are timed against Inductor. Off the GPU, a stand-in gives the times."""

import json

import pytest
import torch
from support import DEVICE, ops_run
from torch import nn

import fusion_backend
from fusion_backend import selection
from fusion_backend.bench.workloads import ConditionalVAE
from fusion_backend.cost import autotune
from fusion_backend.kernel_calls import KernelCalls
from fusion_backend.options import Options

TUNE = {"max_autotune": True}


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(DEVICE)


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """Sets the times that the candidates take. Gives the list that the ops of each timed step go to."""
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path))
    monkeypatch.setattr(selection, "why_no_kernels", lambda device, build: "")
    monkeypatch.setattr(KernelCalls, "build", lambda self: None)

    def timed(fused, inductor):
        steps = []

        def timer(step, device):
            steps.append(ops_run(step))
            return fused if any(name.startswith("fusion::") for name in steps[-1]) else inductor

        monkeypatch.setattr(autotune, "gpu_microseconds", timer)
        return steps

    return timed


def verdict(model, x):
    (match,) = fusion_backend.explain(model, x, fusion_options=TUNE).matches
    return match.applied, match.reason


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_only_the_autotuning_modes_time_anything(mode):
    assert Options.parse(None, [], mode).tune == ("autotune" in str(mode))


def test_a_slower_network_is_left_to_inductor_and_the_times_are_kept(timed):
    steps, x = timed(30.0, 20.0), torch.randn(6, 8, device=DEVICE)
    expected = False, "it took 30.0 µs on this GPU, and Inductor 20.0 µs"
    assert verdict(mlp(), x) == expected
    assert len(steps) == 2 and all(any("Backward" in name for name in names) for names in steps)
    assert verdict(mlp(), x) == expected and len(steps) == 2


def test_other_rows_are_timed_again_and_without_gradients_only_forwards(timed):
    steps, model = timed(10.0, 20.0), mlp()
    with torch.no_grad():
        assert [verdict(model, torch.randn(rows, 8, device=DEVICE)) for rows in (6, 7)] == [(True, "")] * 2
    assert len(steps) == 4 and not any("Backward" in name for names in steps for name in names)


def test_symbolic_sizes_and_autocast_are_timed_as_they_are_in_the_call(timed):
    def run(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(x.view(-1, 8)).view(*x.shape[:2], 4).relu() + x[..., :4]

    steps, model, x = timed(10.0, 20.0), mlp(), torch.randn(3, 5, 8, device=DEVICE)
    with torch.no_grad(), torch._dynamo.config.patch(assume_static_by_default=False):
        assert verdict(run, x) == (True, "") and len(steps) == 2


def test_a_sample_and_its_losses_are_timed_with_the_layers(timed):
    steps, model = timed(10.0, 20.0), ConditionalVAE(8, 3, 16, 4).to(DEVICE)
    inputs = torch.rand(6, 8, device=DEVICE), torch.rand(6, 3, device=DEVICE)
    (match,) = fusion_backend.explain(model, *inputs, fusion_options=TUNE).matches
    assert (match.family, match.applied, len(steps)) == ("vae", True, 2) and "fusion::vae_forward" in steps[0]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["max-autotune", "max-autotune-no-cudagraphs"])
def test_timing_on_the_gpu_changes_neither_results_nor_random_state(mode, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path))
    model, x = mlp(), torch.randn(512, 8, device="cuda", requires_grad=True)
    state, fast = torch.cuda.get_rng_state(), torch.compile(model, backend="fusion", mode=mode)
    got, expected = ([y := run(x), *torch.autograd.grad(y.sum(), x)] for run in (fast, model))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    (times,) = tmp_path.glob("*times.json")
    assert all(1 < time < 1000 for time in json.JSONDecoder().raw_decode(times.read_text("latin-1"))[0])
