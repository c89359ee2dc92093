"""Loads compiled kernels onto a device, asks whether it can launch them, and launches those that belong to no op.

They stay loaded, since plans and CUDA graphs point at them.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..torch_private import raw_stream
from .nvrtc import Kernel, compile_kernel
from .plan import Gpu, Launch

_FIRST_WITH_CLUSTERS = 90
_FIRST_WITH_LARGE_PARAMETERS = 12010  # CUDA 12.1, which is driver R530
_SMALL_PARAMETER_BYTES, _LARGE_PARAMETER_BYTES = 4096, 32764


class DriverError(RuntimeError):
    """The driver does not take a kernel that compiles."""


def _check(status: Any, *results: Any) -> Any:
    if status:
        raise DriverError(f"the CUDA driver reports {status.name} for a fused kernel")
    return results[0] if results else None


def version() -> int:
    """The newest CUDA that the driver supports, such as 12010 for 12.1."""
    from cuda.bindings import driver

    return int(_check(*driver.cuDriverGetVersion()))


def max_parameter_bytes() -> int:
    return _LARGE_PARAMETER_BYTES if version() >= _FIRST_WITH_LARGE_PARAMETERS else _SMALL_PARAMETER_BYTES


@functools.cache
def primary_context(device: int) -> int:
    """The context that PyTorch uses on this device."""
    from cuda.bindings import driver

    return int(_check(*driver.cuDevicePrimaryCtxRetain(_check(*driver.cuDeviceGet(device)))))


@contextlib.contextmanager
def _in_context(device: int) -> Iterator[None]:
    from cuda.bindings import driver

    _check(*driver.cuCtxPushCurrent(driver.CUcontext(primary_context(device))))
    try:
        yield
    finally:
        _check(*driver.cuCtxPopCurrent())


@functools.cache
def load_kernel(kernel: Kernel, device: int) -> int:
    """The kernel's handle, allowed as much shared memory as the device has."""
    from cuda.bindings import driver

    gpu = Gpu.of(device)
    cubin = compile_kernel(kernel, gpu.architecture)
    attribute = driver.CUfunction_attribute
    with _in_context(device):
        function = _check(*driver.cuModuleGetFunction(_check(*driver.cuModuleLoadData(cubin)), kernel.name.encode()))
        static = _check(*driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check(*driver.cuFuncSetAttribute(function, dynamic, gpu.shared_bytes - static))
    return int(function)


def require_launch(launch: Launch, device: int) -> None:
    """Loads the kernel, and raises `DriverError` if the launch would be refused. Nothing runs."""
    if 8 * len(launch.arguments) > _SMALL_PARAMETER_BYTES and version() < _FIRST_WITH_LARGE_PARAMETERS:
        raise DriverError("a kernel has over 4 KB of parameters; update NVIDIA's driver to R530 or newer")
    handle = load_kernel(launch.kernel, device)
    if Gpu.of(device).architecture >= _FIRST_WITH_CLUSTERS and active_clusters(handle, launch, device) == 0:
        raise DriverError(f"cuda:{device} has no room for a kernel's cluster; use a larger GPU or MIG slice")


def active_clusters(handle: int, launch: Launch, device: int) -> int | None:
    """How many of the launch's clusters the device can run at once, or None if the kernel has no clusters."""
    from cuda.bindings import driver

    function, config = driver.CUfunction(handle), driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    width = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH
    with _in_context(device):
        if not _check(*driver.cuFuncGetAttribute(width, function)):
            return None
        status, count = driver.cuOccupancyMaxActiveClusters(function, config)  # with the kernel's own cluster size
    return 0 if status == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE else int(_check(status, count))


def new_stream(device: int) -> int:
    """One that is not among the 32 which PyTorch hands out in turn."""
    from cuda.bindings import driver

    with _in_context(device):
        return int(_check(*driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))


def restart_broken_capture(stream: int, device: int) -> bool:
    """Whether a call has made the stream's capture invalid. If so, an empty capture takes its place."""
    from cuda.bindings import driver

    handle = driver.CUstream(stream)
    with _in_context(device):
        status = _check(*driver.cuStreamIsCapturing(handle))
        if broken := status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
            driver.cuStreamEndCapture(handle)  # which reports the same
            _check(*driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    return bool(broken)


class PreparedLaunch:
    """A launch on real tensors, which the caller keeps alive. Its `arguments` may be changed between calls."""

    def __init__(self, launch: Launch, device: int) -> None:
        from cuda.bindings import driver

        require_launch(launch, device)
        values = [x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in launch.arguments]
        layout = "".join("d" if isinstance(x, float) else "q" for x in launch.arguments)
        self._buffer = ctypes.create_string_buffer(struct.pack(layout, *values), 8 * len(values))
        self.arguments = memoryview(self._buffer).cast("B")
        self._size = ctypes.c_size_t(len(self.arguments))
        extra = (
            *(driver.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, ctypes.addressof(self._buffer)),
            *(driver.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, ctypes.addressof(self._size)),
            driver.CU_LAUNCH_PARAM_END_AS_INT,
        )
        self._extra = (ctypes.c_size_t * len(extra))(*extra)
        function = driver.CUfunction(load_kernel(launch.kernel, device))
        shape = *(*launch.grid, 1, 1)[:3], launch.threads, 1, 1, launch.shared_bytes
        self._launch = functools.partial(driver.cuLaunchKernel, function, *shape)
        self._enter = functools.partial(driver.cuCtxPushCurrent, driver.CUcontext(primary_context(device)))
        self._leave, self._stream, self._device = driver.cuCtxPopCurrent, functools.cache(driver.CUstream), device

    def __call__(self) -> None:
        """On the device's current stream."""
        stream = self._stream(raw_stream(self._device))
        self._enter()
        (status,) = self._launch(stream, 0, ctypes.addressof(self._extra))
        self._leave()
        _check(status)
