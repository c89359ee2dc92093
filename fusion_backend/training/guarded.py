"""One compiled step, behind Dynamo's guards. It checks what those do not, and captures its CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import torch_private as private
from ..runtime.driver import DriverError
from ..runtime.toolchain import BuildError
from .capture import Capture, why_not_leaves
from .loop import CannotCapture, Loop
from .loss_graph import LossGraph
from .memory import Memory
from .threads import busy_thread

_COPIED_BYTES = 1 << 24  # a larger argument, such as a whole data set, is read in place until it is seen to move
_FEW_REPLAYS = 4
_MAX_SHORT_LIVES = 8  # captures in a row that had few replays
_QUIET_DELAYS = 16  # steps for which a capture waits for another thread, before a warning says so


class GuardedStep:
    """A call that no capture fits is a step of the plain loop, and a capture follows it.

    That step has the optimizer make its state and the libraries theirs. Capturing runs nothing.
    """

    def __init__(self, graph: LossGraph, forward: Callable[..., Any], loop: Loop, memory: Memory) -> None:
        self._graph, self._forward, self._loop, self._memory = graph, forward, loop, memory
        self._capture: Capture | None = None
        self._moved: set[int] = set()  # the inputs that have been seen at two addresses
        self._short_lives = self._delays = 0
        self._refusal = ""

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        capture = self._capture
        outputs = capture.replay(inputs) if capture and capture.fits(inputs) else self._step_and_capture(inputs)
        return list(map(outputs.__getitem__, self._graph.order))

    def _step_and_capture(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        written: set[int] = set()

        def forward() -> tuple[Tensor, ...]:
            before, addresses = list(map(_version, inputs)), list(map(Tensor.data_ptr, inputs))
            outputs = tuple(self._forward(*inputs))
            written.update(i for i, x in enumerate(inputs) if _version(x) != before[i])
            if list(map(Tensor.data_ptr, inputs)) != addresses:
                self._refusal = "the loss function assigns to a tensor's `.data`. Use `copy_`"
            return outputs

        outputs: Sequence[Tensor] = self._loop.step(forward)
        if reason := self._refusal or why_not_leaves([x for x in inputs if x.requires_grad]):
            self._loop.warn(reason)
            return outputs
        try:
            self._retire(inputs)
            if self._waits():
                return outputs
            copied = {i for i, x in enumerate(inputs) if self._is_copied(i, x)}
            self._capture = Capture(self._graph, self._forward, inputs, copied, written, self._loop, self._memory)
        except (CannotCapture, BuildError, DriverError) as error:
            self._refusal = str(error)
            self._loop.warn(self._refusal)
        return outputs

    def _retire(self, inputs: Sequence[Tensor]) -> None:
        if capture := self._capture:
            self._capture = None
            self._moved |= capture.moved(inputs)
            self._short_lives = self._short_lives + 1 if capture.replays < _FEW_REPLAYS else 0
        if self._short_lives >= _MAX_SHORT_LIVES:
            raise CannotCapture(
                "a parameter's memory, the optimizer's state or a number on the CPU is replaced at nearly every step"
            )

    def _waits(self) -> bool:
        """Whether the capture is left to a later step."""
        self._delays = self._delays + 1 if (thread := busy_thread()) else 0
        if self._delays == _QUIET_DELAYS:
            self._loop.warn(
                f"the thread {thread!r} is running, and a capture would break its random draws and its synchronize(). "
                "Have it wait on a queue or an event, with no timeout, for one step"
            )
        return self._delays > 0

    def _is_copied(self, place: int, x: Tensor) -> bool:
        """Into memory of the graph's own, before each replay. The other inputs are read where they lie."""
        if x.is_cpu or any(x is parameter for parameter in self._loop.trained):
            return False
        return place in self._moved or (place in self._graph.arguments and x.nbytes <= _COPIED_BYTES)


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else private.version(x)
