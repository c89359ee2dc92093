"""Loads compiled kernels onto a device. They stay loaded, since plans and CUDA graphs point at them."""

import functools
from typing import Any

from .nvrtc import Kernel, compile_kernel
from .plan import Gpu


def _check(status: Any, *results: Any) -> Any:
    if status:
        raise RuntimeError(f"fusion: the CUDA driver reports {status.name}")
    return results[0] if results else None


@functools.cache
def primary_context(device: int) -> int:
    """The context that PyTorch uses on this device."""
    from cuda.bindings import driver

    return int(_check(*driver.cuDevicePrimaryCtxRetain(_check(*driver.cuDeviceGet(device)))))


@functools.cache
def load_kernel(kernel: Kernel, device: int) -> int:
    """The kernel's handle, allowed as much shared memory as the device has."""
    from cuda.bindings import driver

    gpu = Gpu.of(device)
    cubin = compile_kernel(kernel, gpu.architecture)
    attribute = driver.CUfunction_attribute
    _check(*driver.cuCtxPushCurrent(driver.CUcontext(primary_context(device))))
    try:
        function = _check(*driver.cuModuleGetFunction(_check(*driver.cuModuleLoadData(cubin)), kernel.name.encode()))
        static = _check(*driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check(*driver.cuFuncSetAttribute(function, dynamic, gpu.shared_bytes - static))
    finally:
        _check(*driver.cuCtxPopCurrent())
    return int(function)
