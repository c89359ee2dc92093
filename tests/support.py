"""Helpers that several test files share."""

import importlib.util
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from agreement import assert_agrees

import fusion_backend
from fusion_backend import registry
from fusion_backend.runtime.ops import watching

registry.patterns()  # defines the ops, which some tests call by name

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ALWAYS = {"fuse": "always", "remainder": "eager"}

needs_cuda_build = pytest.mark.skipif(
    torch.version.cuda is None or importlib.util.find_spec("cuda") is None,
    reason="NVRTC and the CUDA headers come with PyTorch's CUDA wheels",
)


def ops_run(call):
    """The names of the ops that `call` runs, apart from those inside a fused op."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        call()

    def nested(event):
        return event.cpu_parent is not None and (
            event.cpu_parent.name.startswith("fusion::") or nested(event.cpu_parent)
        )

    return [event.name for event in profile.events() if not nested(event)]


def compiled(model, options=ALWAYS, **keywords):
    torch.compiler.reset()
    return torch.compile(model, backend="fusion", options=options, **keywords)


def forward_ops(model, inputs, options=ALWAYS, **keywords):
    """The ops of one compiled forward pass."""
    run = compiled(model.to(DEVICE), options, **keywords)

    def call():
        return run(*(x.to(DEVICE, copy=True) for x in inputs))

    call()
    return ops_run(call)


def fused_calls(names):
    return names.count("fusion::planar_flow_forward")


def check_agrees(model, inputs, grad=True, options=ALWAYS, dynamic=None, **keywords):
    """Outputs, gradients, buffers and inputs are eager's."""
    assert_agrees(model, inputs, grad, DEVICE, lambda module: compiled(module, options, dynamic=dynamic), **keywords)


def launches_on(gpu, call):
    """The launches on that GPU for `call`, which gives tensors on the meta device, and for any backward pass."""
    found = []
    with watching(lambda planner, arguments: found.extend(planner(gpu, *arguments))):
        if results := [y for y in call() if y.requires_grad]:
            torch.autograd.backward(results, list(map(torch.empty_like, results)))
    return found


def report_on(model, inputs, options=ALWAYS):
    return fusion_backend.explain(model.to(DEVICE), *(x.to(DEVICE) for x in inputs), fusion_options=options)


def fails_for_its_index(function, *arguments, error=IndexError):
    """An assertion leaves a GPU unusable for its process, so there the function runs in another."""
    if DEVICE == "cpu":
        with pytest.raises(error, match="out of"):
            function(*arguments)
        return
    paths = [str(Path(inspect.getfile(function)).parent), *sys.path]
    code = f"import sys; sys.path = {paths}; import {function.__module__} as m; m.{function.__name__}(*{arguments})"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode and "device-side assert" in run.stderr and "index out of bounds" in run.stdout + run.stderr
