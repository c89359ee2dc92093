"""Runs both passes of a whole graph on the inputs of one call, and notes all that a caller could observe."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import torch_private as private
from ...graph.trace import is_plain, storage_of
from ...runtime import copies
from .noisy import NoiseTracker, states
from .runnable import Runnable, Step
from .spares import Change, Spares, aside, generators, unchanged, writes_undone

GRADIENT = "the gradient of"


@dataclass(frozen=True)
class Observed:
    values: dict[str, Tensor]  # the outputs, the inputs as they are left, and the gradients, by names for a message
    shared: set[tuple[str, str]]  # each output with each input or earlier output that it overlaps
    written: set[int]  # the ids of the tensors whose spares have a new version
    drew: bool  # any random numbers
    noisy: set[str]  # the values that depend on those, if they were tracked
    backward_error: Exception | None


class Call:
    def __init__(self, inputs: Mapping[str, Any], attributes: Mapping[str, Tensor], outputs: Sequence[str]) -> None:
        self._inputs, self._attributes, self._outputs = list(inputs.values()), list(attributes.values()), outputs
        self.tensors = {name: x for name, x in {**inputs, **attributes}.items() if isinstance(x, Tensor)}
        self.devices = list({x.device for x in self.tensors.values()})
        self.generators = generators(self.devices)

    def interpreted(
        self,
        graph: Runnable,
        seed: int = 0,
        change: Change = unchanged,
        step: Step | None = None,
        tracker: NoiseTracker | None = None,
    ) -> Observed:
        """The graph runs on copies."""
        spares = Spares(self.tensors.values(), change)
        return self._observe(
            lambda: graph(*spares.of(self._inputs), spares=spares.by_id, step=step), spares, seed, True, tracker
        )

    def compiled(self, function: Callable[..., Any], seed: int = 0) -> Observed:
        """It runs in the real memory, where it finds its attributes in any case.

        A backward pass that is first run without `retain_graph` is compiled to overwrite its saved tensors, and would
        refuse the user's `retain_graph` later. One that has been compiled that way already refuses ours.
        """
        for retain in (True, False):
            spares = Spares(self._inputs, None)
            spares.leaves |= {id(x): x for x in self._attributes if self._is_graded(x)}
            with writes_undone(self.tensors.values()):
                found = self._observe(lambda s=spares: function(*s.of(self._inputs)), spares, seed, retain, None)  # type: ignore[misc]
            if "donated buffer" not in str(found.backward_error):
                break
        return found

    def _is_graded(self, x: Tensor) -> bool:
        """An attribute has no spare in the compiled graph, and its hooks must not see a made-up gradient."""
        if any(x is attribute for attribute in self._attributes):
            return x.requires_grad and x.is_leaf and not private.has_gradient_hooks([x])
        return x.requires_grad

    def _observe(
        self, forward: Callable[[], Any], spares: Spares, seed: int, retain: bool, tracker: NoiseTracker | None
    ) -> Observed:
        tensors = dict(zip(self.tensors, spares.of(self.tensors.values()), strict=True))
        leaves = {name: spares.leaves[id(x)] for name, x in self.tensors.items() if self._is_graded(x)}
        versions = {key: private.version(x) for key, x in spares.by_id.items()}
        histories = [x.grad_fn for x in tensors.values()]
        with aside(self.devices), tracker or contextlib.nullcontext():
            before = states([generator.manual_seed(seed) for generator in self.generators])
            results = zip(self._outputs, private.tree_leaves(forward()), strict=True)
            outputs = {f"the result `{name}`": _as_tensor(y) for name, y in results if _is_comparable(y)}
            left = {f"`{name}` after the call": x for name, x in tensors.items()}
            values = {name: _kept(x) for name, x in (outputs | left).items()}
            shared = _overlaps(outputs, {f"`{name}`": x for name, x in tensors.items()})

            rewritten = [
                x if x.grad_fn is not old else None for x, old in zip(tensors.values(), histories, strict=True)
            ]
            error = None
            try:
                values |= _gradients([*outputs.values(), *rewritten], leaves, retain)
            except Exception as caught:
                error = caught.with_traceback(None)  # which would keep the outputs alive
            drew = states(self.generators) != before
        written = {key for key, x in spares.by_id.items() if private.version(x) != versions[key]}
        noisy = {name for name, x in values.items() if tracker and tracker.reaches(x)}
        return Observed(values, shared, written, drew, noisy, error)


def _gradients(ends: Sequence[Tensor | None], leaves: Mapping[str, Tensor], retain: bool) -> dict[str, Tensor]:
    """For random gradients of the `ends`, which are the same in each run."""
    graded = {i: y for i, y in enumerate(ends) if y is not None and y.grad_fn and y.layout == torch.strided}
    gradients: Sequence[Tensor | None] = [None] * len(leaves)
    if graded and leaves:
        weights = [
            torch.randn(y.shape, generator=torch.Generator(y.device).manual_seed(i), device=y.device).to(y.dtype)
            for i, y in graded.items()
        ]
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            gradients = torch.autograd.grad(
                [*graded.values()], [*leaves.values()], weights, retain_graph=retain, allow_unused=True
            )
    pairs = zip(leaves.items(), gradients, strict=True)
    return {f"{GRADIENT} `{name}`": _kept(torch.zeros_like(x) if grad is None else grad) for (name, x), grad in pairs}


def _is_comparable(value: Any) -> bool:
    return not (value.is_nested or value.is_meta) if isinstance(value, Tensor) else isinstance(value, int | float)


def _as_tensor(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")


def _kept(x: Tensor) -> Tensor:
    """A copy, since the next replay of a CUDA graph overwrites its outputs."""
    x = x.detach().to_dense().clone()
    return torch.view_as_real(x) if x.is_complex() else x.float() if x.is_floating_point() and x.itemsize == 1 else x


def _overlaps(outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> set[tuple[str, str]]:
    def span(x: Tensor) -> tuple[Any, int, int]:
        first = int(x.storage_offset()) * x.itemsize
        return storage_of(x), first, first + copies.span(x)

    spans = {name: span(x) for name, x in {**inputs, **outputs}.items() if is_plain(x) and x.numel()}
    return {
        (name, other)
        for (other, (memory, start, end)), (name, (its_memory, its_start, its_end)) in itertools.combinations(
            spans.items(), 2
        )
        if name in outputs and memory == its_memory and start < its_end and its_start < end
    }
