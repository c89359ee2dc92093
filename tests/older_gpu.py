"""Has a newer GPU run the kernels of the oldest that is supported: sm_80's code, in a GeForce card's limits."""

import contextlib
import dataclasses
import os
from unittest import mock

from fusion_backend.runtime.plan import Gpu
from fusion_backend.training import threads


@contextlib.contextmanager
def as_sm80(cache):
    """NVRTC stops at PTX, which the driver compiles for the real GPU. That must stay out of the usual cache."""
    from cuda.bindings import nvrtc

    real, compile_program = Gpu.of, nvrtc.nvrtcCompileProgram

    def limited(device):
        gpu = real(device)
        if Gpu.is_assumed() or not gpu.gigabytes:  # which only a real one has
            return gpu
        return dataclasses.replace(gpu, architecture=80, shared_bytes=99 << 10, slow_tensor_cores=True)

    def to_ptx(program, count, options):
        return compile_program(program, count, [x.replace(b"=sm_", b"=compute_") for x in options])

    ptx = {
        "nvrtcCompileProgram": to_ptx,
        "nvrtcGetCUBINSize": nvrtc.nvrtcGetPTXSize,
        "nvrtcGetCUBIN": nvrtc.nvrtcGetPTX,
    }
    with (
        mock.patch.object(Gpu, "of", staticmethod(limited)),
        mock.patch.multiple(nvrtc, **ptx),
        mock.patch.object(threads, "_LIBRARIES", (*threads._LIBRARIES, __file__)),  # `to_ptx` is no user's code
        mock.patch.dict(os.environ, FUSION_CACHE=str(cache)),
    ):
        yield
