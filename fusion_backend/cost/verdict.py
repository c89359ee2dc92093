"""Decides whether a match pays, in one way for all families. docs/cost.md explains it."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from .. import registry
from ..finders import code_of
from ..graph import sizes
from ..graph.trace import TensorMeta
from ..match.excerpt import Excerpt, Surroundings
from ..runtime import cache
from ..runtime.driver import DriverError
from ..runtime.nvrtc import compile_kernels
from ..runtime.plan import Gpu
from ..runtime.toolchain import BuildError
from ..torch_private import tree_leaves
from . import stopwatch
from .cards import Card, published
from .estimate import Estimate, Part, estimate, in_parts
from .libraries import launch_count
from .passes import Joint, joint

_FILE = "verdict.json"
_CAUTION = 0.3  # the share of the estimates' errors by which a match has to win
_HOPE = 0.3  # the share of its error by which a match may be expected to lose, and still be built for timing
_BOUND_SHARE = 0.5  # of its time, that counts for a call with a lower bound. Our kernels may go untimed against it.
_SPARE_SECONDS = 2.0  # that timing may waste on one graph. A cold start under Inductor takes five times that or more.
_MEMORY_SHARE, _MEMORY_BYTES = 1.1, 16 << 20  # up to which more memory than Inductor's is free
_FEWER = 16  # a dynamic size is also tried at this fraction of its value,
_MANY_BYTES = 1 << 27  # and at one that makes the largest tensor this large
_SLOW_TENSOR_CORES = 2.5  # times float32's rate, below which a split product in TF32 gains nothing

_Values = Mapping[sympy.Symbol, int]
_Pair = tuple[Estimate, Estimate]  # fused and unfused
_Layers = Callable[[], Sequence[Excerpt]]

_untimed: dict[str, "Verdict"] = {}  # by the digest of their keys


class Verdict(NamedTuple):
    fused: float  # µs of GPU time, in both passes
    unfused: float
    reason: str = ""  # why it does not pay
    shortfall: float | None = None  # the µs by which it may be slower, if that is the reason


class _Case(NamedTuple):
    """What both a verdict and its key are made from."""

    excerpt: Excerpt
    original: fx.GraphModule
    around: Surroundings
    other_sizes: list[_Values]

    @classmethod
    def of(cls, excerpt: Excerpt) -> "_Case":
        return cls(excerpt, excerpt.original(), excerpt.surroundings(), list(_other_sizes(excerpt)))


class Judge:
    """For the matches of one graph. Without `may_time`, it times none of them, but still heeds an earlier verdict.

    If the graph is `sealed`, nobody writes between its two passes.
    """

    def __init__(self, may_time: bool, sealed: bool) -> None:
        self._may_time, self._sealed, self._wasted = may_time, sealed, 0.0
        self._estimated: dict[str, _Pair] = {}

    def __call__(self, excerpt: Excerpt, layers: _Layers | None = None) -> Verdict:
        """`layers` gives the smaller matches that could be fused in its place. It has to beat those too."""
        if any(0 in map(sizes.example, x.shape) for x in excerpt.all_meta() if x.requires_grad):
            return Verdict(0.0, 0.0)  # some of PyTorch's derivatives divide by the size, and cannot be traced
        measures = _may_measure(excerpt.device)
        card = (
            stopwatch.measured(excerpt.device, _allows_tf32())
            if measures
            else published(Gpu.for_reports(excerpt.device))
        )
        case = _Case.of(excerpt)
        key = [*_key(case, card), repr((self._sealed, bool(layers)))]

        def write(path: Path) -> None:
            path.write_text(json.dumps(self._decide(case, card, layers, may_time=True)))

        if measures and (entry := cache.cached(_FILE, key, write) if self._may_time else cache.find(_FILE, key)):
            return Verdict(*json.loads(entry.content))
        if (name := cache.digest(key)) not in _untimed:
            _untimed[name] = self._decide(case, card, layers, may_time=False)
        return _untimed[name]

    def _decide(self, case: _Case, card: Card, layers: _Layers | None, may_time: bool) -> Verdict:
        ours, theirs = self._estimates(case, card, {})
        may_time, device = may_time and not case.other_sizes, case.excerpt.device  # a dynamic graph has other kernels
        pairs = [self._estimates(_Case.of(x), card, {}) for x in layers()] if layers else []
        winners = [pair for pair in pairs if not _compare(card, *pair).reason]
        loss = self._against_layers(ours, theirs, winners, card, device if may_time else None) if winners else None
        if loss and loss.shortfall:
            return loss
        if may_time:
            ours, theirs = self._timed(ours, theirs, card, device)
        verdict = _compare(card, ours, theirs)
        for values in case.other_sizes if not verdict.reason else ():
            try:
                other = _compare(card, *self._estimates(case, card, values))
            except (RuntimeError, ValueError):  # the graph's guards keep it from those sizes
                continue
            if other.reason and other.fused > other.unfused:
                (size,) = values.values()
                return verdict._replace(reason=f"the batch may change, and at a size of {size} {other.reason}")
        return verdict if verdict.reason else loss or verdict

    def _against_layers(
        self, whole: Estimate, unfused: Estimate, layers: Sequence[_Pair], card: Card, timed_on: torch.device | None
    ) -> Verdict | None:
        """The verdict on a match that is slower than its layers alone. Within the errors, its shortfall is 0."""
        split = in_parts(unfused, layers)
        if timed_on and all(part.call for x in (whole, split) for part in x.parts if part.launches):
            whole, split = self._timed(whole, split, card, timed_on)
        if (loss := whole.microseconds - split.microseconds) <= 0:
            return None
        reason = f"with only its layers fused it is expected to take {split.microseconds:.1f} µs"
        shortfall = max(0.0, loss - _CAUTION * (whole.error + split.error))
        return Verdict(whole.microseconds, unfused.microseconds, reason, shortfall)

    def _estimates(self, case: _Case, card: Card, values: _Values) -> _Pair:
        if (name := cache.digest([*_key(case, card), repr(values)])) not in self._estimated:
            excerpt, original, around, _ = case
            modules = excerpt.rewritten(any_layout=True), original
            with excerpt.modes():
                fused, unfused = (joint(module, excerpt.examples(values), around) for module in modules)
            protected = () if self._sealed else _protected(fused, unfused, around)
            self._estimated[name] = estimate(fused, card, protected), estimate(unfused, card)
        return self._estimated[name]

    def _timed(self, ours: Estimate, theirs: Estimate, card: Card, device: torch.device) -> _Pair:
        """While it is close, times the libraries' calls and then our kernels. A loss to a lower bound is close.

        Those take seconds to build, which only a win makes up for. So they are not tried if a loss is likely.
        Unless the estimate alone would have them built, it waits for them only as long as it may waste.
        A call with a lower bound is not timed if both forms make it alike, and always if they make it in other layouts.
        """
        bounds_differ, both_bounded = ours.bounded_calls != theirs.bounded_calls, bool(ours.bounded_calls)
        for builds in (False, True):
            is_close = abs(theirs.microseconds - ours.microseconds) < theirs.error + ours.error
            is_close |= bounds_differ and not builds and (both_bounded or bool(_compare(card, ours, theirs).reason))
            may_lose = builds and ours.microseconds - _HOPE * ours.error > theirs.microseconds
            if not is_close or may_lose or self._wasted >= _SPARE_SECONDS:
                break

            def time_of(part: Part, builds: bool = builds) -> float | None:
                if part.call is None or (part.launches and not builds) or (part.is_least and not bounds_differ):
                    return None
                launches = len(part.launches) or launch_count(part.call)
                its = stopwatch.call_microseconds(part.call, launches, part.microseconds, card, device)
                return max(part.microseconds, _BOUND_SHARE * its) if part.is_least and not both_bounded else its

            began = built = time.perf_counter()
            try:
                if builds:
                    launches = (x for part in (*ours.parts, *theirs.parts) for x in part.launches)
                    kernels = ((x.kernel, card.gpu.architecture) for x in launches)
                    is_a_bet = _compare(card, ours, theirs).reason or any(part.launches for part in theirs.parts)
                    compile_kernels(kernels, _SPARE_SECONDS - self._wasted if is_a_bet else None)
                    built = time.perf_counter()
                ours, theirs = ours.timed(time_of), theirs.timed(time_of)
            except (TimeoutError, torch.OutOfMemoryError, BuildError, DriverError):
                break  # a kernel's fault warns when the graph is built
            finally:
                self._wasted += time.perf_counter() - (began if _compare(card, ours, theirs).reason else built)
        return ours, theirs


def _protected(fused: Joint, unfused: Joint, around: Surroundings) -> list[fx.Node]:
    """The caller's tensors that only the fused backward pass reads."""
    ours, theirs = fused.saved, unfused.saved
    inputs = zip(*(x.graph.find_nodes(op="placeholder") for x in (fused, unfused)), around.exposed, strict=True)
    return [x for x, twin, exposed in inputs if exposed and x in ours and twin not in theirs]


def _compare(card: Card, ours: Estimate, theirs: Estimate) -> Verdict:
    verdict = Verdict(ours.microseconds, theirs.microseconds)
    if (shortfall := verdict.fused + _CAUTION * (ours.error + theirs.error) - verdict.unfused) >= 0:
        splits = any(x.work.tf32_products and x.work.half_products for part in ours.parts for x in part.launches)
        is_slow = splits and card.rates.tf32 < _SLOW_TENSOR_CORES * card.rates.float32
        cause = ", since this GPU's tensor cores are slow for float32" * is_slow
        return verdict._replace(reason=f"Inductor is expected to be as fast{cause}", shortfall=shortfall)
    # Beyond the limit, it has to gain as much in time as it loses in memory.
    allowed = max(_MEMORY_SHARE * theirs.peak_bytes, theirs.peak_bytes + _MEMORY_BYTES)
    if ours.peak_bytes * verdict.fused > allowed * verdict.unfused:
        needs = f"{ours.peak_bytes >> 20} MiB to Inductor's {theirs.peak_bytes >> 20}"
        return verdict._replace(reason=f"it would need {needs}, which its speed does not make up for")
    return verdict


def _other_sizes(excerpt: Excerpt) -> Iterator[_Values]:
    """Values for the first dynamic size of the results, which is usually the batch."""
    if (symbol := excerpt.first_dynamic_size()) is None:
        return
    present, tensors = sizes.size_hint(symbol), (x for x in excerpt.all_meta() if sizes.symbols(x.shape))
    largest = max(math.prod(map(sizes.size_hint, x.shape)) * x.dtype.itemsize for x in tensors)
    for size in dict.fromkeys((max(2, present // _FEWER), max(present, present * _MANY_BYTES // max(1, largest)))):
        yield {sizes.symbolic(symbol): size}


def _may_measure(device: torch.device) -> bool:
    """Not if another run or another rank has to come to the same verdict, which no measurement ensures."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    if has_ranks or torch.are_deterministic_algorithms_enabled():
        return False
    return device.type == "cuda" and not Gpu.is_assumed() and not torch.cuda.is_current_stream_capturing()


def _allows_tf32() -> bool:
    return Gpu.allows_tf32(torch.backends.cuda.matmul.fp32_precision)


def _key(case: _Case, card: Card) -> list[str]:
    """It is the same for equal layers."""
    excerpt, places = case.excerpt, {node: i for i, node in enumerate(case.original.graph.nodes)}
    calls = (
        f"{x.target} {fx.map_arg((x.args, x.kwargs), places.__getitem__)}" for x in places if x.op != "placeholder"
    )
    examples = tree_leaves(excerpt.examples({}))
    inputs = ((x.shape, x.strides, x.dtype, x.requires_grad) if isinstance(x, TensorMeta) else x for x in examples)
    cudnn: Any = torch.backends.cudnn
    settings = _allows_tf32(), cudnn.enabled, cudnn.conv.fp32_precision, torch.are_deterministic_algorithms_enabled()
    rewriter = code_of(excerpt.pattern).__module__  # a family may have several for the same calls
    context = rewriter, excerpt.description(), case.around, case.other_sizes, excerpt.device.type
    return [torch.__version__, registry.fingerprint(), repr((card, settings, context, *inputs)), *calls]
