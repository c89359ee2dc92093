"""NVIDIA_TF32_OVERRIDE=0 turns TF32 off in cuBLAS and cuDNN whatever PyTorch's settings are, and so in our kernels."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from fusion_patterns.conv_norm.convolve import allows_tf32

from fusion_backend.index.element import precision_of


@pytest.mark.parametrize(("override", "allowed"), [("", True), ("1", True), ("0", False)])
def test_the_variable_overrules_the_settings(override, allowed, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    product = SimpleNamespace(matrix_product=True, node=SimpleNamespace(target=torch.ops.aten.mm.default))
    precision = precision_of(product, torch.float32, torch.device("cuda", 0))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert (precision, allows_tf32()) == ("tf32" if allowed else "float32", allowed)


ERROR = """
import torch
torch.set_float32_matmul_precision("high")
model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).cuda(), torch.randn(256, 64).cuda()
y = torch.compile(model, backend="fusion", options={"fuse": "always", "epilogue_fusion": False})(x)
print((y - model.double()(x.double())).abs().max().item())
"""


@pytest.mark.gpu
def test_a_warm_cache_does_not_bring_tf32_back():
    def error(**variables):
        return float(subprocess.check_output([sys.executable, "-c", ERROR], env=os.environ | variables))

    assert error() > 1e-4 and error(NVIDIA_TF32_OVERRIDE="0") < 2e-5  # TF32 has 11 bits, and float32 has 24
