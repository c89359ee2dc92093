"""The kernel that convolves and pools, against float64, and when a model gets it."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fusion_patterns.common.tensors import dtype_name
from fusion_patterns.conv_norm import convolve, tiling
from fusion_patterns.conv_norm.convolve import Convolution
from fusion_patterns.conv_norm.stage import to_text
from stages import CHAINS, RELU, SILU, TANH, Chain, stage
from support import DEVICE, check_agrees, compiled, forward_ops, launches_on
from torch import nn

from fusion_backend.pattern import Gpu

OP = "fusion::conv_norm_convolve"
TOLERANCES = {"exact": 1e-5, "tf32": 2e-3, "float16": 3e-3, "bfloat16": 2.5e-2}
STAGES = {
    **{name: CHAINS[name] for name in ("upsampling", "upsampling, evaluated", "vgg", "no norm")},
    "not monotone": [stage("running", SILU, TANH, window=(2, 2), ceil_mode=True)],
    "average": [stage("running", SILU, window=(2, 2), pool="mean", ceil_mode=True)],
    "wide window": [stage("batch", RELU, window=(2, 4), ceil_mode=True)],
}
# Whether it is transposed, the taps, and then the stride, padding, dilation and output padding.
FILTERS = {
    "3 x 3": (False, (3, 3), (1, 1), (1, 1), (1, 1), (0, 0)),
    "uneven": (False, (2, 3), (2, 1), (0, 3), (1, 2), (0, 0)),
    "1 x 1": (False, (1, 1), (1, 1), (0, 0), (1, 1), (0, 0)),
    "upsampling": (True, (4, 4), (2, 2), (1, 1), (1, 1), (0, 0)),
    "transposed, uneven": (True, (3, 2), (2, 1), (1, 0), (1, 2), (1, 0)),
    "transposed, with gaps": (True, (1, 3), (2, 1), (0, 1), (1, 1), (1, 0)),
}


class Case:
    def __init__(self, stages, filters, shape, outputs, precision="exact", device=DEVICE):
        transposed, taps, *options = FILTERS[filters]
        self.precision, dtype = precision, getattr(torch, precision, torch.float32)
        self.convolution = Convolution(dtype_name(dtype), transposed, *options)
        self.x = torch.randn(shape, device=device)
        sides = (shape[1], outputs) if transposed else (outputs, shape[1])
        self.filters = torch.randn(*sides, *taps, device=device) / (shape[1] * taps[0] * taps[1]) ** 0.5
        self.chain = Chain(STAGES[stages], self.convolution.empty_result(self.x, self.filters).shape, dtype, device)

    @torch.no_grad()
    def fused(self, channels_last=True):
        running, chain = [x.clone() for x in self.chain.running], self.chain
        arguments = self.x, self.filters, str(self.convolution), chain.tensors, running, to_text(chain.stages)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=self.precision == "tf32"):
            return [*torch.ops.fusion.conv_norm_convolving(*arguments, channels_last), *running]

    @torch.no_grad()
    def check(self, channels_last=True):
        actual, (_, transposed, *options, extra, _) = self.fused(channels_last), self.convolution
        assert actual[0].is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        x, filters = self.x.cpu().double(), self.filters.cpu().double()
        self.chain.x = torch.convolution(x, filters, None, *options, transposed, extra, 1).to(DEVICE)
        for got, true in zip(actual, self.chain.exact(), strict=True):
            assert got.shape == true.shape and torch.equal(got.isnan(), true.isnan())
            error = (got - true).nan_to_num(0, 0, 0).norm()
            assert error <= TOLERANCES[self.precision] * true.nan_to_num(0, 0, 0).norm()


@pytest.mark.parametrize("stages", STAGES)
@pytest.mark.parametrize("filters", ["3 x 3", "upsampling"])
def test_stages(stages, filters):
    if (stages, filters) == ("no norm", "upsampling"):  # its window of 2 x 1 is no multiple of the stride
        filters = "transposed, uneven"
    Case(stages, filters, (3, 5, 21, 37), 22).check(channels_last=filters == "3 x 3")


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_filters(filters, precision):
    Case("vgg", filters, (2, 19, 13, 35), 40, precision).check()


@pytest.mark.parametrize("precision", TOLERANCES)
def test_thread_blocks_with_several_tiles(precision):
    Case("upsampling", "upsampling", (70 if DEVICE == "cuda" else 2, 32, 20, 32), 64, precision).check()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_any_tiling_gives_the_same(seed):
    def any_tiling(gpu, problem):
        return random.Random(seed).choice([x for x in tiling.tilings(gpu, problem) if not x.spills])

    case = Case("vgg", list(FILTERS)[seed % 4], (9 + seed, 40, 37, 70), 72, list(TOLERANCES)[seed % 3])
    with mock.patch.object(convolve, "best_tiling", any_tiling):
        case.check()


LAYOUTS = {
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "misaligned": lambda x: torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last)[:, 1 : 1 + x.shape[1]],
    "transposed": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:, :1, :1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", ["exact", "bfloat16"])
def test_strided_images_and_filters(layout, precision):
    case = Case("vgg", "3 x 3", (2, 24, 9, 12), 8, precision)
    case.x, case.filters = (LAYOUTS[layout](x.to(case.chain.x.dtype)) for x in (case.x, case.filters))
    case.check()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_only_its_neighbours(value):
    case = Case("upsampling, evaluated", "upsampling", (3, 4, 9, 9), 8)
    case.x[1, 2, 8, 0] = value
    case.check()


def test_the_variance_survives_a_large_mean():
    case = Case("vgg", "1 x 1", (8, 1, 40, 40), 4)
    case.x += 1000
    case.chain.running[1].zero_()
    variance = F.conv2d(case.x.double(), case.filters.double()).var((0, 2, 3))
    torch.testing.assert_close(case.fused()[2], 0.25 * variance.float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@torch.no_grad()
def test_flat_images_in_half_precision_stay_flat(dtype):
    model, x = block(nn.Conv2d(3, 16, 3)).to(DEVICE, dtype), torch.full((4, 3, 16, 16), 2.6, device=DEVICE, dtype=dtype)
    assert OP in forward_ops(model, [x]) and compiled(model)(x).abs().max() < 1e-3


@pytest.mark.parametrize("gpu", [Gpu(80, 108, 163 << 10), Gpu(86, 82, 99 << 10), Gpu(90, 132, 227 << 10)], ids=str)
def test_the_plan_follows_cudnns_precision_and_fits_the_gpu(gpu):
    for precision in "exact", "tf32":
        case = Case("vgg", "upsampling", (128, 32, 32, 32), 64, precision, "meta")
        first, *_ = launches_on(gpu, case.fused)
        assert first.shared_bytes < gpu.shared_bytes and first.grid[0] <= gpu.multiprocessors
        assert f"kExact = {str(precision == 'exact').lower()}" in first.kernel.config


def block(convolution):
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(), nn.MaxPool2d(2))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "convolution",
    [
        nn.Conv2d(3, 8, 3, padding="same"),
        nn.Conv2d(3, 8, (1, 3), padding="valid", bias=False),
        nn.ConvTranspose2d(3, 8, 3, 2, 1, 1),
    ],
    ids=["same", "valid", "transposed"],
)
def test_a_model_without_gradients_gets_the_kernel(convolution, training, eagers_noise_and_precision):
    model, inputs = block(convolution).train(training), (torch.randn(4, 3, 11, 14),)
    with torch.no_grad():
        names = forward_ops(model, inputs)
    assert OP in names and "aten::convolution" not in names
    check_agrees(model.cpu(), inputs, grad=False)


@pytest.mark.parametrize(
    ("convolution", "grad"),
    [
        (nn.Conv2d(4, 8, 3), True),
        (nn.Conv2d(4, 8, 3, groups=2), False),
        (nn.Conv2d(4, 8, 2, padding="same"), False),
        (nn.ConvTranspose2d(4, 8, 3, 3), False),
        (nn.Conv2d(512, 8, 3), False),
    ],
    ids=["training", "groups", "uneven padding", "a stride that the window does not fit", "large filters"],
)
def test_other_convolutions_stay_in_cudnn(convolution, grad):
    with torch.set_grad_enabled(grad):
        names = forward_ops(block(convolution), (torch.randn(2, convolution.in_channels, 8, 8),))
    assert "fusion::conv_norm_statistics" in names and OP not in names


def test_dynamic_images_take_one_graph(eagers_noise_and_precision):
    model = block(nn.ConvTranspose2d(3, 8, 4, 2, 1)).append(nn.Flatten()).to(DEVICE).eval()
    run = compiled(model, dynamic=True)
    with torch.no_grad():
        assert OP in forward_ops(model, (torch.randn(4, 3, 9, 12),), dynamic=True)
        run(torch.randn(4, 3, 9, 12, device=DEVICE))
        with torch.compiler.set_stance("fail_on_recompile"):
            x = torch.randn(5, 3, 21, 18, device=DEVICE)
            torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@torch.no_grad()
def test_a_compiled_model_follows_a_later_change_of_cudnns_precision():
    model, x = block(nn.Conv2d(16, 8, 3)).cuda().eval(), torch.randn(4, 16, 12, 12, device="cuda")
    run, errors = compiled(model), []
    for allowed in True, False, True:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            y = run(x)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            errors.append(float((y - model(x)).norm() / y.norm()))
    assert errors[1] < 1e-5 < errors[0] == errors[2] < 2e-3
