"""`fusion-backend doctor`: tries each thing that the kernels need, and says how to mend what is missing."""

import platform
import shlex
import tempfile
import textwrap
from collections.abc import Callable

import torch

from .. import registry
from ..runtime.cache import cache_folder
from ..runtime.launcher import build_launcher, compiler_command, compiler_version, load_launcher
from ..runtime.plan import Gpu
from ..runtime.support import OLDEST_ARCHITECTURE
from ..runtime.toolchain import BuildError, cuda_headers, nvrtc_version

_CUDA_WHEEL = "install a CUDA build of PyTorch (https://pytorch.org/get-started); it brings NVRTC and the headers"


def _pytorch() -> str:
    if torch.version.cuda is None:
        raise BuildError(f"{torch.__version__} is built without CUDA")
    return f"{torch.__version__} for CUDA {torch.version.cuda}, on Python {platform.python_version()}"


def _gpus() -> str:
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise BuildError("PyTorch sees none of NVIDIA's")
    architectures = [Gpu.of(i).architecture for i in range(torch.cuda.device_count())]
    text = "\n".join(f"cuda:{i}: {torch.cuda.get_device_name(i)}, sm_{x}" for i, x in enumerate(architectures))
    if max(architectures) < OLDEST_ARCHITECTURE:
        raise BuildError(text)
    return text


def _nvrtc() -> str:
    major, minor = nvrtc_version()
    return f"{major}.{minor}, with the headers in {cuda_headers()}"


def _compiler() -> str:
    return f"{shlex.join(compiler_command())}: {compiler_version()}"


def _launcher() -> str:
    load_launcher(path := build_launcher())
    return str(path)


def _cache() -> str:
    (folder := cache_folder()).mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    sizes = [path.stat().st_size for path in folder.iterdir() if path.is_file()]
    return f"{folder}, {len(sizes)} files, {sum(sizes) / 2**20:.1f} MiB"


# For each part: what describes it or raises, the cure, and the parts without which it is not tried.
_PARTS: dict[str, tuple[Callable[[], object], str, tuple[str, ...]]] = {
    "PyTorch": (_pytorch, _CUDA_WHEEL, ()),
    "GPU": (
        _gpus,
        "the kernels need an NVIDIA GPU from sm_80 on; check nvidia-smi and CUDA_VISIBLE_DEVICES. Without one,"
        " Inductor runs everything, and explain still works",
        (),
    ),
    "NVRTC": (_nvrtc, _CUDA_WHEEL, ()),
    "Compiler": (_compiler, "install g++ 10 or newer, or set CXX to a C++20 compiler", ()),
    "Cache": (_cache, "set FUSION_CACHE to a folder that you can write to", ()),
    "Launcher": (
        _launcher,
        "do as it says, or set CXX to another C++20 compiler",
        ("PyTorch", "NVRTC", "Compiler", "Cache"),
    ),
    "Patterns": (
        lambda: ", ".join(registry.families()),
        "reinstall or remove the package that has this entry point",
        (),
    ),
}


def doctor() -> bool:
    """Prints a line for each part, and says whether all are there."""
    missing: list[str] = []
    for name, (describe, cure, needs) in _PARTS.items():
        if lacking := [other for other in needs if other in missing]:
            state, text = "skipped", f"it needs {' and '.join(lacking)}"
        else:
            try:
                state, text = "ok", str(describe())
            except Exception as error:  # whatever a broken installation raises is the diagnosis
                state, text = "MISSING", f"{error}\nto mend: {cure}"
                missing.append(name)
        print(f"{name:<10}{state:<9}{textwrap.indent(text, ' ' * 19).lstrip()}", flush=True)
    return not missing
