"""The printer of config.h, which also collects a kernel's arguments."""

import pytest
import torch
from support import needs_cuda_build

from fusion_backend.pattern import Config, Expression
from fusion_backend.runtime.nvrtc import compile_kernel

SOURCE = """
#include "common/types.cuh"
#include "config.h"

static_assert(kSame<Output, __half> && kSame<Absent, void> && kSame<Input, Matrix<__half>>);
static_assert(kWidth == 3 && kSame<decltype(kWide), const bool> && !kWide && kSame<decltype(Shape::kEps), const float>);

extern "C" __global__ void scaled(const Input x, Output* y) {
  *y = Output(Shape::times()({x(0, kPlaces[threadIdx.x]), Shape::twice(FACTOR)})[0]);
}
"""


@needs_cuda_build
def test_every_kind_of_definition_compiles_as_what_it_is(tmp_path):
    config = Config(Output=torch.float16, Absent=None, Input="Matrix<Output>", kWidth=3, kWide=False)
    config.table("kPlaces", [2, 0, 1])
    config.macros(FACTOR="0.5f")
    with config.struct("Shape"):
        config.define(kEps=1e-5, times=Expression.parse("(a, b) t0 = mul(a, b); return t0"))
        config.function("static float twice(float x)", ["return 2 * x;"])
    (tmp_path / "scaled.cu").write_text(SOURCE)
    assert b"scaled" in compile_kernel(config.kernel(tmp_path / "scaled.cu", "scaled"), 90)


@pytest.mark.parametrize(
    ("x", "strides"),
    [
        (torch.empty(2, 3, 4).transpose(0, 2), [1, 4, 12]),
        (torch.empty(5, 1, 4), [4, 0, 1]),
        (torch.empty(8)[::2], [0, 0, 2]),
        (torch.empty(()), [0, 0, 0]),
        (None, [0, 0, 0]),
    ],
    ids=["transposed", "size one", "fewer dims", "scalar", "absent"],
)
def test_a_strided_argument_broadcasts(x, strides):
    config = Config(7)
    config.strided(x, 3)
    first, tensor, *rest = config.arguments
    assert first == 7 and tensor is x and rest == strides


def test_a_tensor_with_too_many_dims_does_not_shift_the_later_arguments():
    with pytest.raises(ValueError, match="3 dims does not fit"):
        Config().strided(torch.empty(2, 3, 4), 2)
