"""What the CUDA graphs of one `train_step` share, and how one is captured with no harm to the rest of the process."""

import contextlib
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator

import torch

from ..runtime import driver
from .gradients import GradientBuffers
from .loop import CannotCapture

_one_capture = threading.Lock()  # PyTorch allows no more at a time


class _CaptureStream:
    """A stream that no other code uses, with a pool for its cuBLAS workspaces.

    A graph keeps the address of a workspace, and any code may have PyTorch free all of them. Nothing else is ever put
    in this pool, so the address stays good. Freeing them ourselves would break the user's own graphs.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.ExternalStream(driver.new_stream(device.index), device)
        self._workspaces, self._matrices = (
            torch.cuda.MemPool(),
            torch.zeros(2, 16, 16, dtype=torch.float32, device=device),
        )

    def make_workspaces(self) -> None:
        """Those of this thread, for cuBLAS and for cuBLASLt."""
        x, y = self._matrices
        with torch.cuda.stream(self.stream), torch.cuda.use_mem_pool(self._workspaces):
            torch.mm(x, x, out=y)
            torch.addmm(x[0], x, x, out=y)


_idle: dict[torch.device, list[_CaptureStream]] = defaultdict(list)  # of steps that are gone


class Memory:
    """No graph's results are read after another has run."""

    def __init__(self) -> None:
        self.gradients = GradientBuffers()
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()
        self._streams: dict[torch.device, _CaptureStream] = {}

    @contextlib.contextmanager
    def capturing(self, device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs), None)
        # Autograd's own thread would have other workspaces.
        with _one_capture, torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
            own = self._stream(device)
            torch.cuda.synchronize()
            own.make_workspaces()
            own.stream.synchronize()
            torch.cuda.empty_cache()
            with torch.cuda.stream(own.stream):
                # In relaxed mode, kernels may be loaded meanwhile, and other threads may wait for their own streams.
                graph.capture_begin(pool, capture_error_mode="relaxed")
                try:
                    yield graph
                finally:
                    _end_capture(graph, own.stream)
        self._graphs.add(graph)

    def _stream(self, device: torch.device) -> _CaptureStream:
        if device not in self._streams:
            own = self._streams[device] = _idle[device].pop() if _idle[device] else _CaptureStream(device)
            weakref.finalize(self, _idle[device].append, own)
        return self._streams[device]


def _end_capture(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """PyTorch cannot end a capture that CUDA gave up, and would leave its allocator and its generator in the middle."""
    if not driver.restart_broken_capture(stream.cuda_stream, stream.device.index):
        return graph.capture_end()
    with warnings.catch_warnings(action="ignore"):  # that the graph is empty
        graph.capture_end()
    raise CannotCapture("its capture failed: a call waits for the GPU")
