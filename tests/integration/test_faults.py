"""A broken toolchain or cache ends in a right result, and at most one warning."""

import ctypes
import shutil
import signal
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ninja
import pytest
import torch
from support import DEVICE, compiled, needs_cuda_build, ops_run
from torch import nn
from torch._dynamo.utils import counters

from fusion_backend import building, registry, selection
from fusion_backend.debug.doctor import doctor
from fusion_backend.kernel_calls import KernelCalls
from fusion_backend.match.checks import SafetyWarning
from fusion_backend.runtime import cache, driver, launcher, nvrtc, snapshot, support, toolchain
from fusion_backend.runtime.launcher import build_launcher
from fusion_backend.runtime.ops import planner_of
from fusion_backend.runtime.plan import Gpu
from fusion_backend.runtime.toolchain import BuildError

pytestmark = needs_cuda_build

CUDA = torch.device("cuda", 0)
SOURCE = 'extern "C" __global__ void fill(int* x) { *x = 1; }'


@pytest.fixture
def on_a_gpu(monkeypatch):
    """Without a GPU, the backend is told that its tensors are on one."""
    if DEVICE == "cpu":
        monkeypatch.setattr("fusion_backend.backend.example_tensors", lambda module: [mock.Mock(is_cuda=True)])
        monkeypatch.setattr(selection, "why_no_kernels", lambda device, build: support.why_no_kernels(CUDA, build))
        monkeypatch.setattr(selection, "require_kernels", lambda device: support.require_kernels(CUDA))
    for name in ("_fault", "warn_once"):
        getattr(support, name).cache_clear()
    yield
    support._fault.cache_clear()


def no_compiler(monkeypatch, folder):
    monkeypatch.setenv("FUSION_CACHE", str(folder))
    monkeypatch.setenv("CXX", "no-such-compiler")
    return "set CXX"


def no_nvrtc(monkeypatch, folder):
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", mock.Mock(side_effect=RuntimeError("no libnvrtc.so")))
    return "NVRTC is missing .* install a CUDA build of PyTorch"


def old_pathfinder(monkeypatch, folder):
    monkeypatch.delattr("cuda.pathfinder.find_nvidia_header_directory")
    toolchain.cuda_headers.cache_clear()
    return "pip install -U cuda-pathfinder"


def no_ninja(monkeypatch, folder):
    monkeypatch.setenv("FUSION_CACHE", str(folder))
    monkeypatch.setattr(ninja, "BIN_DIR", str(folder))
    return "the launcher needs ninja"


def foreign_launcher(monkeypatch, folder):
    name, content = build_launcher().name, b"a library for another machine"
    monkeypatch.setenv("FUSION_CACHE", str(folder))
    (folder / name).write_bytes(content + cache._checksum(content))
    return "the launcher does not load"


def old_gpu(monkeypatch, folder):
    monkeypatch.setattr(Gpu, "of", lambda index: Gpu(75, 40, 64 << 10))
    return "is sm_75; use a newer GPU"


def unknown_gpu(monkeypatch, folder):
    monkeypatch.setattr(Gpu, "of", lambda index: Gpu(990, 132, 227 << 10))
    return "has no sm_990; install a PyTorch built for a newer CUDA"


def broken_kernel(monkeypatch, folder):
    files, library = nvrtc._files, build_launcher()
    monkeypatch.setenv("FUSION_CACHE", str(folder))
    shutil.copy(library, folder)
    monkeypatch.setattr(nvrtc, "_files", lambda kernel: (folder / "broken.cu", "#error broken", files(kernel)[2]))
    return "(?s)a kernel does not build.*the option skip.*broken"


def refused_launch(monkeypatch, folder):
    library = build_launcher()
    monkeypatch.setenv("FUSION_CACHE", str(folder))
    shutil.copy(library, folder)
    planned = KernelCalls._planned
    monkeypatch.setattr(KernelCalls, "_planned", lambda self: [(launch, CUDA) for launch, _ in planned(self)])
    monkeypatch.setattr("fusion_backend.kernel_calls.compile_kernels", mock.Mock())
    monkeypatch.setattr(driver, "require_launch", mock.Mock(side_effect=driver.DriverError("it has no room")))
    return "since it has no room"


SETUP_FAULTS = [no_compiler, no_nvrtc, old_pathfinder, no_ninja, foreign_launcher, old_gpu]


@pytest.mark.parametrize("fault", [*SETUP_FAULTS, broken_kernel, refused_launch])
@pytest.mark.sampled(4)
def test_a_fault_warns_once_and_the_model_runs_through_inductor(fault, on_a_gpu, monkeypatch, tmp_path):
    message, model = fault(monkeypatch, tmp_path), nn.Sequential(nn.Linear(4, 8), nn.Tanh()).to(DEVICE)
    with pytest.warns(UserWarning, match=message) as caught:
        warnings.simplefilter("always")
        for _ in range(2):  # the second time, PyTorch's caches have the graphs
            run, x = compiled(model, {}), torch.randn(3, 4, device=DEVICE)
            results = [(y, *torch.autograd.grad(y.sum(), model.parameters())) for y in (run(x), model(x))]
            torch.testing.assert_close(*results)
    assert sum("fusion-backend" in str(each.message) for each in caught) == 1
    names = ops_run(lambda: run(x))
    assert "aten::tanh" not in names and not any(name.startswith("fusion::") for name in names)


@pytest.mark.parametrize("fault", [*SETUP_FAULTS, unknown_gpu])
def test_under_always_a_fault_raises(fault, on_a_gpu, monkeypatch, tmp_path):
    message = fault(monkeypatch, tmp_path)
    with pytest.raises(RuntimeError, match=f"(?s)the option fuse is 'always', but .*{message}"):
        compiled(nn.Sequential(nn.Linear(4, 8), nn.Tanh()).to(DEVICE))(torch.randn(3, 4, device=DEVICE))


def test_on_rocm_matching_asks_nothing_that_only_nvidias_gpus_have(on_a_gpu, monkeypatch):
    model = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True).to(DEVICE)
    x = torch.randn(3, 7, 32, device=DEVICE)
    with monkeypatch.context() as rocm:
        rocm.setattr(torch.version, "cuda", None)
        rocm.setattr(torch.cuda, "is_available", lambda: True)
        rocm.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(major=9, minor=4))
        assert Gpu.of(0) == Gpu.for_reports(CUDA) == Gpu.for_reports(torch.device("cpu"))
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.warns(UserWarning, match="need an NVIDIA GPU") as caught:
        torch.testing.assert_close(compiled(model, {"remainder": "eager"})(x), model(x))
    assert sum("fusion-backend" in str(each.message) for each in caught) == 1


def test_the_doctor_loads_the_launcher(monkeypatch, tmp_path, capsys):
    message = foreign_launcher(monkeypatch, tmp_path)
    assert not doctor() and f"Launcher  MISSING  {message}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("platform.machine", "riscv64"),
        ("platform.libc_ver", ("musl", "1")),
        (f"{launcher.__name__}.compiler_version", "0"),
    ],
)
def test_another_machine_has_a_launcher_of_its_own(name, other, monkeypatch):
    monkeypatch.setattr(launcher, "cached", lambda name, key, build: SimpleNamespace(path=cache.digest(key)))
    own = build_launcher()
    monkeypatch.setattr(name, lambda: other)
    assert build_launcher() != own


def test_ninja_is_looked_for_on_the_path_if_its_package_does_not_find_it(monkeypatch, tmp_path):
    (tmp_path / "ninja").write_text("#!/bin/sh\nprintf built > launcher.so")
    (tmp_path / "ninja").chmod(0o755)
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(ninja, "BIN_DIR", "")
    assert build_launcher().read_bytes().startswith(b"built")


@pytest.mark.parametrize("chosen", [True, False])
def test_the_cache_needs_no_home(chosen, monkeypatch, tmp_path):
    monkeypatch.setattr(Path, "home", mock.Mock(side_effect=RuntimeError("Could not determine home directory.")))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path) if chosen else "")
    entry = cache.cached("file", [], lambda target: target.write_text("whole"))
    assert entry.content == b"whole" and (entry.path.parent == tmp_path) == chosen


def test_a_failed_build_costs_only_its_own_graph_the_cache(on_a_gpu, monkeypatch, tmp_path):
    shutil.copy(build_launcher(), tmp_path)
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path))
    sound, broken = (nn.Sequential(nn.Linear(6, n), nn.Tanh()).to(DEVICE) for n in (8, 9))
    x, asked = torch.randn(5, 6, device=DEVICE), []

    def build(self):
        asked.append(bool(self.kernels()))
        if asked[-1] and model is broken:
            raise BuildError("broken")

    monkeypatch.setattr(KernelCalls, "build", build)
    fused = []
    with pytest.warns(UserWarning, match="does not build"), torch.no_grad():
        for model in (sound, broken, sound, broken, sound):
            if len(fused) == 4:  # on another machine
                key = building._key
                monkeypatch.setattr(building, "_key", lambda module, key=key: [*key(module), "another driver"])
            run = compiled(model, {"epilogue_fusion": False})  # which keeps the graph from being called directly
            torch.testing.assert_close(run(x), model(x))
            fused.append("fusion::linear_forward" in ops_run(partial(run, x)))
    assert fused == [True, False, True, False, True]
    assert asked == [True, True, False, True, True]


def test_a_search_that_fails_leaves_the_graph_to_inductor(on_a_gpu, monkeypatch):
    monkeypatch.setattr("fusion_backend.pipeline.select", mock.Mock(side_effect=KeyError("a slip")))
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh()).to(DEVICE), torch.randn(5, 6, device=DEVICE)
    with pytest.warns(SafetyWarning, match="its search failed .*a slip"):
        torch.testing.assert_close(compiled(model, {"remainder": "eager"})(x), model(x))


@pytest.mark.gpu
def test_under_always_a_kernel_that_does_not_build_raises(monkeypatch, tmp_path):
    broken_kernel(monkeypatch, tmp_path)
    with pytest.raises((BuildError, RuntimeError), match="does not compile"):
        compiled(nn.Sequential(nn.Linear(13, 23), nn.Mish()).to(DEVICE))(torch.randn(3, 13, device=DEVICE))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path / "cache"))
    (tmp_path / "fill.cu").write_text(SOURCE)
    return nvrtc.Kernel(tmp_path / "fill.cu", "fill")


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_entry_is_built_again(kernel, kept):
    whole = nvrtc.compile_kernel(kernel, 90)
    (path,) = cache.cache_folder().iterdir()
    path.write_bytes(path.read_bytes()[:kept])
    assert nvrtc.compile_kernel(kernel, 90) == whole and len(path.read_bytes()) > len(whole)


def test_the_launcher_loads_from_its_entry():
    assert ctypes.CDLL(str(build_launcher())).fusion_install


def test_a_read_only_cache_is_read_and_not_written(kernel, monkeypatch):
    first = cache.cached("old", [], lambda target: target.write_text("old"))
    # Permissions would not stop root.
    monkeypatch.setattr(cache.tempfile, "TemporaryFile", mock.Mock(side_effect=PermissionError))
    assert cache.cached("old", [], None) == first
    second = cache.cached("new", [], lambda target: target.write_text("new"))
    assert second.content == b"new" and cache.cached("new", [], None) == second
    assert list(cache.cache_folder().iterdir()) == [first.path]


@pytest.fixture
def upgraded(monkeypatch):
    """Changes one of our files, as far as the fingerprint can tell."""
    read = Path.read_bytes

    def upgrade(name):
        monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"# new" * path.match(name))
        registry.fingerprint.cache_clear()

    yield upgrade
    registry.fingerprint.cache_clear()


@pytest.mark.parametrize("name", ["rows/saving.py", "common/config.py", "expression/tracing.py", "common/row.cuh"])
def test_each_kind_of_source_is_in_the_fingerprint(upgraded, name):
    before = registry.fingerprint()
    upgraded(name)
    assert registry.fingerprint() != before


def test_an_upgrade_does_not_reuse_a_compiled_graph(upgraded, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path / "fusion"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh()).to(DEVICE), torch.randn(5, 6, device=DEVICE)

    def is_reused():
        counters.clear()
        with torch.no_grad():  # an option of Inductor's keeps the graph from being called directly
            torch.testing.assert_close(compiled(model, {"fuse": "always", "epilogue_fusion": False})(x), model(x))
        return bool(counters["aot_autograd"]["autograd_cache_hit"] or counters["inductor"]["fxgraph_cache_hit"])

    assert [is_reused(), is_reused()] == [False, True]
    upgraded("rows/saving.py")
    assert [is_reused(), is_reused()] == [False, True]


BUILDER = """
import os, runpy, sys, time
def build(target):
    target.write_text("half")
    if sys.argv[2] == "killed":
        os.kill(os.getpid(), 9)
    time.sleep(0.3)
    target.write_text("whole")
print(runpy.run_path(sys.argv[1])["cached"]("file", [], build).content.decode())
"""


def builder(fate):
    return subprocess.Popen([sys.executable, "-c", BUILDER, cache.__file__, fate], stdout=subprocess.PIPE, text=True)


def test_eight_processes_build_at_once_after_one_was_killed(kernel):
    with builder("killed") as killed:
        assert killed.wait() == -signal.SIGKILL
    assert [each.communicate(timeout=60)[0] for each in [builder("alive") for _ in range(8)]] == ["whole\n"] * 8


def test_strides_that_a_pass_of_inductors_only_tries_refuse_no_graph():
    """It may pad a product and slice the result, which a copy's kernel could not read."""
    planner, dense, calls = planner_of(snapshot.forward_op), torch.empty(4, 3), KernelCalls()
    with pytest.raises(ValueError, match="has gaps"):
        calls.add(planner, ([torch.empty(4, 4)[:, :3]], 0))
    calls.add(planner, ([dense], 0))
    calls.add(planner, ([torch.empty(4, 4)[:, :3]], 0))
    assert len(calls.kernels()) == 1
