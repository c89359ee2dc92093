"""A fusion from outside the backend: y = x / sqrt(mean(x^2) + eps) * gain. Importing this file registers it."""

from pathlib import Path

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu, Kernel, Launch, differentiable_op, replaces


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain).to(x.dtype)


def check(x: Tensor, gain: Tensor, eps: float) -> str | None:
    return None if {x.dtype, gain.dtype} <= CUDA_TYPES.keys() else "the kernel is for float32 and half precision"


def plan(gpu: Gpu, y: Tensor, x: Tensor, gain: Tensor, eps: float) -> list[Launch]:
    config = f"using T = {CUDA_TYPES[x.dtype]}; using G = {CUDA_TYPES[gain.dtype]}; constexpr int kWidth = {len(gain)};"
    kernel = Kernel(Path(__file__).with_suffix(".cu"), "rms_norm", config)
    return [Launch(kernel, grid=(len(x),), threads=128, arguments=[y, x, gain, eps])]


schema = "rms_norm(Tensor x, Tensor gain, float eps) -> Tensor"
op = differentiable_op(schema, fake=lambda x, gain, eps: x.new_empty(x.shape), reference=rms_norm, plan=plan)
PATTERN = replaces(rms_norm, {"x": "*rows width", "gain": "width"}, check=check)(op)
