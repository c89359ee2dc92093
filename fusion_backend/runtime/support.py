"""Whether our kernels can run on a device."""

import functools
import warnings

import torch

from .launcher import build_launcher
from .plan import Gpu
from .toolchain import BuildError

OLDEST_ARCHITECTURE = 80


@functools.cache
def why_no_kernels(device: torch.device, build: bool) -> str:
    """The reason, or "" if they can. With `build`, the launcher is built to find out, and a failure warns once."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the kernels need an NVIDIA GPU, and its tensors are on {device}"
    architecture = Gpu.of(device.index or 0).architecture
    if architecture < OLDEST_ARCHITECTURE:
        return f"the kernels need sm_{OLDEST_ARCHITECTURE} or newer, and {device} is sm_{architecture}"
    if build:
        try:
            build_launcher()
        except (BuildError, ImportError) as error:
            warnings.warn(f"fusion-backend runs everything through Inductor, since {error}", stacklevel=1)
            return str(error)
    return ""
