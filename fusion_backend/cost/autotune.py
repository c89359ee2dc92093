"""Under max-autotune, decides whether to rewrite a network by timing it against Inductor on the user's GPU."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import registry
from .. import torch_private as private
from ..graph.trace import TensorMeta
from ..match.excerpt import Excerpt
from ..rows.regions.match import RegionMatch
from ..runtime.cache import cached
from ..runtime.driver import DriverError
from ..runtime.plan import Gpu
from ..runtime.toolchain import BuildError
from .stopwatch import gpu_microseconds, random_like


def measured_slower(match: RegionMatch, excerpt: Excerpt, options: Mapping[str, Any]) -> str | None:
    """The reason why Inductor with these options does as well, "" if it does not, or None if there are no times.

    They are kept on disk.
    """
    # Their index could be out of range on made-up values.
    if any(map(match.region.program.find, ("gather", "scatter", "lookup", "index_reduce"))):
        return None
    candidates = [excerpt.rewritten(fixed=True), excerpt.original(fixed=True)]
    inputs = [x for x in excerpt.examples({}) if isinstance(x, TensorMeta)]
    device, autocast = match.device, excerpt.autocast
    settings = {**options, "max_autotune": True, "triton.cudagraphs": False}

    def measure(path: Path) -> None:
        with (
            private.separate_compilation(),
            registry.tagged_caches(),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.inference_mode(False),
            torch.set_grad_enabled(match.tracked),
            torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False),
        ):
            times = [gpu_microseconds(_step(each, inputs, settings, device), device) for each in candidates]
        path.write_text(json.dumps(times))

    ingredients = [
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        torch.__version__,
        registry.fingerprint(),
        repr((match.listing, match.region.sizes, match.tracked, autocast, sorted(settings.items()))),
        repr((torch.are_deterministic_algorithms_enabled(), Gpu.allows_tf32("tf32"))),
        *(repr((x.shape, x.strides, x.dtype, x.requires_grad)) for x in inputs),
        *(f"{node.target} {_constants(node)}" for each in candidates for node in each.graph.nodes),
    ]
    try:
        fused, inductor = json.loads(cached("times.json", ingredients, measure).content)
    except (
        torch.OutOfMemoryError,
        BuildError,
        DriverError,
    ):  # the model may still fit, and a kernel's fault warns later
        return None
    return f"it took {fused:.1f} µs on this GPU, and Inductor {inductor:.1f} µs" if fused >= inductor else ""


def _constants(node: torch.fx.Node) -> str:
    """Its arguments without the names of nodes, which differ between equal layers."""
    return repr(torch.fx.map_arg((node.args, node.kwargs), lambda _: None))


def _step(
    module: torch.fx.GraphModule, kinds: Sequence[TensorMeta], settings: Mapping[str, Any], device: torch.device
) -> Callable[[], None]:
    """Compiles the excerpt. The result runs it on random tensors, backwards too if there are gradients."""
    generator = torch.Generator(device).manual_seed(0)
    inputs = [random_like(x, generator).requires_grad_(x.requires_grad and torch.is_grad_enabled()) for x in kinds]
    function = private.inductor(None, settings)(module, inputs)
    leaves = [x for x in inputs if x.requires_grad]
    gradients = [torch.ones_like(y) for y in function(*inputs) if y.requires_grad]

    def step() -> None:
        outputs = [y for y in function(*inputs) if y.requires_grad]
        if outputs:
            torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)

    return step
