"""Compiles a rewritten graph, and builds its kernels while the graph can still do without them.

A graph from AOTAutograd's cache is not traced, which hides its kernels. So each graph is filed there under a random
tag, and our cache keeps that tag only once the kernels are known to work. Without it, the graph is traced again.
"""

import contextlib
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from . import registry, torch_private
from .finders import is_built_in
from .kernel_calls import KernelCalls
from .pipeline import Outcome, example_tensors
from .runtime import cache, driver
from .runtime.ops import watching
from .runtime.plan import Gpu
from .runtime.support import warn_once
from .runtime.toolchain import BuildError, nvrtc_version

_TAG = "graph.tag"

_Call = Callable[..., Any]


def with_kernels(module: fx.GraphModule, outcome: Outcome, make: Callable[[], _Call], check: bool) -> _Call | None:
    """What `make` compiles from the rewritten `module`. With `check`, a kernel that fails gives None and a warning."""
    if not check:
        with registry.tagged_caches(), _cache_policy(outcome):
            return make()
    key, kernels = _key(module), KernelCalls(begins_builds=True)
    known = cache.find(_TAG, key)
    tag = known.content.decode() if known else uuid.uuid4().hex
    with watching(kernels.add), registry.tagged_caches(tag), _cache_policy(outcome):
        call = make()
    try:
        kernels.build()
    except BuildError as error:
        warn_once(f"a kernel does not build. Please report this; the option skip leaves its family out.\n{error}")
    except driver.DriverError as error:
        warn_once(str(error))
    else:
        cache.cached(_TAG, key, lambda path: path.write_text(tag))
        return call
    cache.forget(_TAG, key)  # AOTAutograd tells more graphs apart than the key does
    return None


def _key(module: fx.GraphModule) -> list[str]:
    """The graph, and what else decides its kernels and whether they work. Machines may share the caches."""
    tensors = example_tensors(module)
    return [
        registry.fingerprint(),
        *(each.code for each in module.modules() if isinstance(each, fx.GraphModule)),
        repr([(x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors]),
        repr((torch.is_grad_enabled(), Gpu.allows_tf32("tf32"))),
        *sorted(map(_machine, {x.device for x in tensors if x.is_cuda})),
    ]


def _machine(device: torch.device) -> str:
    return repr((torch.cuda.get_device_name(device), Gpu.of(device.index), driver.version(), nvrtc_version()))


def _cache_policy(outcome: Outcome) -> contextlib.AbstractContextManager[None]:
    """No key holds the code behind an outside pattern's ops."""
    outside = not all(is_built_in(match.pattern) for match in outcome.applied)
    return torch_private.tracing_anew() if outside else contextlib.nullcontext()
