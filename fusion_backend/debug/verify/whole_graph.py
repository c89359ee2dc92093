"""Holds a whole compiled graph against the captured one."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ... import torch_private as private
from ...graph.trace import TensorMeta, is_plain, storage_of
from ...pipeline import Outcome
from .compare import deviation, error_in, move, rounding_of, special_values, widened
from .noisy import NoiseTracker
from .observe import GRADIENT, Call, Observed
from .runnable import Runnable, Step, copied
from .same_noise import with_fused_noise

_CPU = torch.device("cpu")
_PAIRS = 8  # of moved runs, at most. An argmax or a router far down the graph may fall to the other side in few.
_SEEDS = 3  # under each of which a gradient that depends on noise has to be off
_SAME_NOISE = 100  # how much closer outputs are if their noise is the same than if it is not, at least


class WholeGraph:
    """Make it while the graph is being compiled. It keeps no fake tensors."""

    def __init__(self, outcome: Outcome) -> None:
        self._captured = Runnable.of(outcome, lambda each: copied(each.captured))
        self._rewritten = Runnable.of(outcome, lambda x: copied(x.rewritten.graph if x.rewritten else x.captured))
        self._with_fused_noise = Runnable.of(outcome, with_fused_noise)
        self._inputs = [node.name for node in outcome.captured.find_nodes(op="placeholder")]
        results = private.tree_leaves(outcome.captured.output_node().args[0])
        self._outputs = [y.name if isinstance(y, fx.Node) else str(i) for i, y in enumerate(results)]
        programs = [each.findings.trace for each in outcome.with_bodies() if each.findings]
        meta = private.tree_leaves([list(trace.meta.values()) for trace in programs])
        self._dtypes = {x.dtype for x in meta if isinstance(x, TensorMeta)}
        self._targets = {node.target for trace in programs for node in trace.graph.nodes}

    def disagreement(self, compiled: Callable[..., Any] | None, inputs: Sequence[Any]) -> str:
        """The first thing that is off, or "". Without a compiled graph, the rewritten one is checked as it stands."""
        call = Call(dict(zip(self._inputs, inputs, strict=True)), self._captured.attributes(), self._outputs)
        plain = all(isinstance(x, Tensor | int | float) for x in inputs) and all(map(is_plain, call.tensors.values()))
        if not plain:
            return ""
        expected = call.interpreted(self._captured)
        if _writes_to_shared_input(call, expected):
            return ""
        rounding = max(rounding_of(self._dtypes, self._targets, device) for device in call.devices or [_CPU])
        run = functools.partial(call.compiled, compiled) if compiled else None
        actual = run() if run else call.interpreted(self._rewritten)
        if pairs := sorted(actual.shared - expected.shared):
            return "{} shares memory with {}, and should not".format(*pairs[0])
        if pairs := sorted(expected.shared - actual.shared):
            return "{} should share memory with {}".format(*pairs[0])
        if actual.backward_error and not expected.backward_error:
            return f"its backward pass raises {actual.backward_error!r}"

        noisy = self._noisy(call, expected)
        quiet = [name for name in expected.values if name not in noisy]
        problem = _off(actual, expected, quiet, _nearby(call, self._captured, rounding), rounding)
        if noisy:
            problem = problem or self._under_one_noise(call, rounding)
        if noisy and run:
            problem = problem or self._under_one_seed(call, run, actual, noisy, rounding)
        return problem

    def _noisy(self, call: Call, expected: Observed) -> set[str]:
        if not expected.drew:
            return set()
        with contextlib.suppress(Exception):  # higher-order ops refuse to be tracked
            tracked = call.interpreted(self._captured, tracker=NoiseTracker(call.generators))
            return tracked.noisy | (expected.values.keys() - tracked.values.keys())
        return set(expected.values)

    def _under_one_noise(self, call: Call, rounding: float) -> str:
        """The rewritten graph against the model's. Each node starts from one seed, so their order does not matter."""

        def reseeded(run: Callable[[], Any]) -> Any:
            for generator in call.generators:
                generator.manual_seed(0)
            return run()

        expected, actual = (call.interpreted(x, step=reseeded) for x in (self._with_fused_noise, self._rewritten))
        nearby = _nearby(call, self._with_fused_noise, rounding, step=reseeded)
        problem = _off(actual, expected, expected.values, nearby, rounding)
        return problem and f"with the same noise, {problem}"

    def _under_one_seed(
        self, call: Call, run: Callable[[int], Observed], actual: Observed, noisy: set[str], rounding: float
    ) -> str:
        """The compiled graph's gradients against the rewritten graph's, if its outputs show that the two draw alike."""
        outputs = [name for name in noisy if not name.startswith(GRADIENT)]
        expected, problem = call.interpreted(self._rewritten), ""
        for seed in range(_SEEDS):
            other = call.interpreted(self._rewritten, seed + 1)
            actual = run(seed) if seed else actual
            spreads = [(_distance(actual, expected, name), _distance(other, expected, name)) for name in outputs]
            if not any(far for _, far in spreads) or any(_SAME_NOISE * near > far for near, far in spreads):
                return ""
            gradients = [name for name in expected.values if name.startswith(GRADIENT)]
            problem = _off(actual, expected, gradients, _nearby(call, self._rewritten, rounding, seed), rounding)
            if not problem:
                return ""
            expected = other
        return f"with the same noise, {problem}"


def _writes_to_shared_input(call: Call, expected: Observed) -> bool:
    """AOTAutograd then runs the graph on the tensor that the inputs are views of, which their spares do not have."""
    users = collections.Counter(storage_of(x) for x in {id(x): x for x in call.tensors.values()}.values())
    return any(
        id(x) in expected.written or not torch.equal(x, expected.values[f"`{name}` after the call"].to(x.dtype))
        for name, x in call.tensors.items()
        if users[storage_of(x)] > 1
    )


def _distance(first: Observed, second: Observed, name: str) -> float:
    a, b = first.values[name], second.values[name]
    return float(torch.linalg.vector_norm(deviation(a, b))) if a.shape == b.shape else torch.inf


def _off(
    actual: Observed, expected: Observed, names: Iterable[str], nearby: Iterator[Observed], rounding: float
) -> str:
    """Takes `nearby` runs only for as long as some value is further off than those so far explain."""
    got, true = actual.values, expected.values
    suspects = {}
    for name in (name for name in names if name in got):
        if problem := special_values(got[name], true[name], strict=False):
            return f"{name} {problem}"
        moved = true[name].new_zeros((), dtype=torch.float64).expand(true[name].shape)
        if error_in(got[name], true[name], moved, rounding):
            suspects[name] = moved
    while suspects and (run := next(nearby, None)):
        for name in [name for name in suspects if name in run.values and run.values[name].shape == true[name].shape]:
            suspects[name] = suspects[name].maximum(deviation(run.values[name], true[name]))
            if not error_in(got[name], true[name], suspects[name], rounding):
                del suspects[name]
    return next((f"{name} {error_in(got[name], true[name], moved, rounding)}" for name, moved in suspects.items()), "")


def _nearby(
    call: Call, graph: Runnable, rounding: float, seed: int = 0, step: Step | None = None
) -> Iterator[Observed]:
    """Runs that show what rounding can do: on moved inputs, and in float64. One that the model refuses is left out."""

    def moved(values: Tensor, side: bool, generator: torch.Generator) -> Tensor:
        # Whole numbers are exact, and may be labels or a mask.
        if values.is_floating_point() and values.itemsize > 1 and not torch.equal(values, values.round()):
            move(values, side, generator, rounding)
        return values

    def in_float64(run: Callable[[], Any]) -> Any:
        value = step(run) if step else run()
        return value.to(widened(value.dtype)) if isinstance(value, Tensor) else value

    device = next((device for device in call.devices if device != _CPU), _CPU)
    for pair in range(_PAIRS):
        for side in (False, True):
            change = functools.partial(moved, side=side, generator=torch.Generator(device).manual_seed(pair))
            with contextlib.suppress(Exception):
                yield call.interpreted(graph, seed, change, step)
    with contextlib.suppress(Exception):
        exact = call.interpreted(graph, seed, widened, in_float64)
        if not exact.drew:  # other numbers, in that dtype
            yield exact
