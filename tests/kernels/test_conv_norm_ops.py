"""The conv_norm ops against float64. On a GPU, the sizes take each kernel through each of its layouts."""

import math
import random

import pytest
import torch
from fusion_patterns.conv_norm.stage import Stage, channels_last_format, to_text
from stages import BLOCKS, CHAINS, RELU, SILU, TANH, Chain, planned_launches, stage
from support import DEVICE

from fusion_backend import registry
from fusion_backend.pattern import Expression, Gpu

registry.patterns()

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
every_chain = pytest.mark.parametrize("name", CHAINS)
either_layout = pytest.mark.parametrize("channels_last", [True, False], ids=["NHWC", "NCHW"])


def make(stages, shape, dtype=torch.float32, **options):
    return Chain((CHAINS | BLOCKS)[stages] if isinstance(stages, str) else stages, shape, dtype, DEVICE, **options)


def results(chain, channels_last=True, layout=lambda grad: grad):
    """Pairs of ours and the exact ones: the outputs, the output without gradients, and the gradients."""
    actual, expected = chain.fused(channels_last), chain.exact()
    memory_format = channels_last_format(chain.x) if channels_last else torch.contiguous_format
    assert actual[0].is_contiguous(memory_format=memory_format)
    with torch.no_grad():
        outputs = [*zip(actual, expected, strict=True), (chain.fused(channels_last)[0], expected[0])]
    given = [layout(torch.randn_like(y)) for y in actual if y.requires_grad]
    grads = (
        torch.autograd.grad(ys[: len(given)], chain.leaves, [grad.to(ys[0].dtype) for grad in given])
        for ys in (actual, expected)
    )
    return outputs, list(zip(*grads))


def check(chain, *options, tolerance=None):
    outputs, grads = results(chain, *options)
    # A gradient that is zero on paper is the rounding noise of the others.
    noise = max(true.nan_to_num().double().norm() for _, true in grads)
    for i, (got, true) in enumerate(outputs + grads):
        assert got.shape == true.shape and torch.equal(got.isnan(), true.isnan()), i
        size = max(true.nan_to_num().double().norm(), noise * (i > len(outputs)))
        assert (got.double() - true).nan_to_num().norm() <= (tolerance or TOLERANCE[chain.x.dtype]) * size, i


@every_chain
@either_layout
def test_even_sizes(name, channels_last):
    check(make(name, (3, 16, 12, 6)), channels_last)


@every_chain
@either_layout
def test_odd_sizes_and_channels_that_fill_no_chunk(name, channels_last):
    check(make(name, (5, 42, 11, 13)), channels_last)


@pytest.mark.parametrize("name", ["upsampling", "vgg", "diffusion"])
@either_layout
def test_many_thread_blocks(name, channels_last):
    check(make(name, (70 if DEVICE == "cuda" else 2, 72, 34, 38)), channels_last)


@pytest.mark.parametrize("name", ["upsampling", "upsampling, evaluated", "diffusion", "average"])
@pytest.mark.parametrize(("dtype", "channels"), [(torch.bfloat16, 64), (torch.float16, 6)], ids=str)
def test_half_precision(name, dtype, channels):
    parameters = torch.float32 if dtype == torch.bfloat16 else dtype
    check(make(name, (4, channels, 9, 10), dtype, parameter_dtype=parameters), dtype == torch.float16)


@either_layout
@pytest.mark.parametrize("name", ["upsampling", "diffusion"])
def test_groups_that_shared_memory_cannot_hold(name, channels_last):
    check(make(name, (2, 8, 150, 200)), channels_last)


@pytest.mark.parametrize("shape", [(2, 1, 2, 2), (300, 3, 3, 2), (1, 520, 4, 4), (2, 1, 70, 90)], ids=str)
@either_layout
def test_extreme_shapes(shape, channels_last):
    check(make([stage("batch", TANH, window=(2, 1)), stage(1)], shape), channels_last, tolerance=1e-4)


LAYOUTS = {
    "expanded": lambda x: x[:1, :1, :1].expand(x.shape),
    "transposed": lambda x: x.mT.contiguous().mT,
    "a slice of the channels": lambda x: torch.cat([x, x], 1)[:, 1 : 1 + x.shape[1]],
    "misaligned": lambda x: x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_gradients(layout):
    check(make("vgg", (3, 8, 7, 10)), True, LAYOUTS[layout])


@pytest.mark.parametrize("layout", ["transposed", "a slice of the channels", "misaligned"])
def test_strided_images(layout):
    chain = make("upsampling", (3, 40, 7, 10))
    chain.x = LAYOUTS[layout](chain.x.detach()).requires_grad_()
    check(chain)


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name):
    check(make(name, (5, 40, 11, 14)))


def as_nchw(chain):
    chain.x = chain.x.detach().contiguous().requires_grad_()
    for i, (residual, _) in enumerate(chain.operands):
        if residual is not None:
            chain.operands[i] = chain.operands[i]._replace(residual=residual.detach().contiguous().requires_grad_())
    return chain


@pytest.mark.parametrize("name", ["residual", "time embedding", "skip", "resnet stem"])
def test_blocks_on_nchw_images_in_half_precision(name):
    chain = as_nchw(make(name, (40 if DEVICE == "cuda" else 2, 72, 30, 34), torch.bfloat16))
    check(chain, False, torch.Tensor.contiguous)


def test_a_bias_for_each_sample_in_groups_that_shared_memory_cannot_hold():
    check(as_nchw(make("time embedding", (3, 8, 150, 200))))


def test_a_skip_takes_its_gradient_from_a_slice_of_a_cat():
    check(make("skip", (5, 40, 11, 14)), True, lambda x: torch.cat([x, x], 1)[:, x.shape[1] :])


@pytest.mark.parametrize("name", ["resnet stem", "alexnet", "skip", "residual"])
def test_blocks_with_ties_and_nan(name):
    chain = make(name, (5, 40, 11, 14))
    with torch.no_grad():
        chain.x.round_()
        chain.x[0, 0, 0, 0] = chain.x[1, 1, 4, 5] = chain.x[2, 2, 10, 13] = math.nan
    check(chain)


VOLUMES = {
    "max": [stage("batch", RELU, window=(2, 2, 2)), stage(2)],
    "average with a skip": [stage(2, SILU, window=(2, 1, 2), pool="mean", ceil_mode=True, skip=True)],
}


@pytest.mark.parametrize("name", VOLUMES)
def test_volumes(name):
    check(make(VOLUMES[name], (3, 12, 5, 6, 7)), name == "max")


@pytest.mark.parametrize("seed", range(10))
def test_random_chains(seed):
    pick = random.Random(seed)
    groups = pick.choice([1, 3, 4, 32])
    stages = [
        stage(
            pick.choice(["batch", "running", groups]),
            *pick.choices([None, SILU, TANH], k=2),
            window=pick.choice([None, (2, 2), (1, 3), (4, 4)]),
            pool=pick.choice(["max", "mean"]),
            ceil_mode=pick.random() < 0.5,
        )
        for _ in range(pick.randint(1, 2))
    ]
    shape = pick.randint(2, 6), groups * pick.choice([1, 2, 5]), pick.randint(32, 40), pick.randint(32, 40)
    check(make(stages, shape), pick.random() < 0.5)


CLAMP = Expression.parse("(x) t0 = clamp_min(x, 0.0); return t0")


@pytest.mark.parametrize("before", [RELU, SILU, CLAMP, None], ids=["relu", "silu", "clamp", "none"])
def test_the_first_of_tied_maxima_gets_the_gradient(before):
    chain = make([stage("none", before, window=(2, 2))], (3, 8, 8, 8))
    with torch.no_grad():
        chain.x.round_()
        chain.norms[0].input_bias.zero_()
    check(chain)


@pytest.mark.parametrize("norm", ["batch", "running", 2])
def test_negative_and_zero_scales_with_ties(norm):
    chain = make([stage(norm, TANH, window=(2, 2))], (3, 8, 8, 8))
    with torch.no_grad():
        chain.x.round_()
        chain.norms[0].weight.copy_(torch.tensor([1.0, -1.0, 0.0, -0.0]).repeat(2))
    check(chain)


@pytest.mark.parametrize("norm", ["batch", 2])
def test_the_variance_survives_a_large_mean(norm):
    chain = make([stage(norm)], (6, 8, 40, 40))
    with torch.no_grad():
        chain.x += 3000
    check(chain, tolerance=3e-4)  # the mean is rounded to float32, in steps of 2.4e-4


@pytest.mark.parametrize("norm", ["batch", "running", "none"])
@pytest.mark.parametrize("before", [TANH, RELU, SILU], ids=["tanh", "relu", "silu"])
def test_nan_passes_through_the_pool(norm, before):
    chain = make([stage(norm, before, window=(2, 2))], (6, 8, 5, 5))
    with torch.no_grad():
        for i, place in enumerate([(0, 0), (0, 1), (1, 0), (1, 1), (4, 4), (slice(2), slice(2))]):
            chain.x[i, i][place] = math.nan
        if chain.norms[0].weight is not None:
            chain.norms[0].weight[3] = 0
    check(chain)


@pytest.mark.gpu
def test_every_bit_repeats():
    chain = make("upsampling", (70, 72, 34, 38))
    grad = torch.randn_like(chain.fused()[0])
    first, *others = ([y := chain.fused()[0], *torch.autograd.grad(y, chain.leaves, grad)] for _ in range(4))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))


@pytest.mark.gpu
def test_deterministic_mode_repeats_every_bit_of_inference():
    chain = make("upsampling", (70, 72, 34, 38))
    trained = chain.fused()
    torch.use_deterministic_algorithms(True)
    try:
        with torch.no_grad():
            inferred = chain.fused()
            planned = planned_launches(Gpu.of(0), Chain(CHAINS["upsampling"], chain.x.shape, device="meta"))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, trained, inferred))
    assert planned[0].kernel.name == "conv_norm_moments"


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free memory")
    chain, copies = make("vgg", (2, 64, 32, 32), torch.bfloat16), (1 << 14) + 10

    def last_samples():
        y = chain.fused(False)[0]
        return y[-2:].clone(), torch.autograd.grad(y, chain.x, y)[0][-2:].clone()

    expected = last_samples()
    chain.x = chain.x.detach().permute(0, 2, 3, 1).repeat(copies, 1, 1, 1).permute(0, 3, 1, 2).requires_grad_()
    torch.testing.assert_close(last_samples(), expected, rtol=2e-2, atol=2e-2)


def test_the_ops_follow_the_rules_for_custom_ops():
    chain, fusion = make("upsampling", (2, 4, 4, 6)), torch.ops.fusion
    torch.library.opcheck(fusion.conv_norm, (chain.x, chain.tensors, chain.running, to_text(chain.stages), False))
    x, norm, first = (
        chain.x.detach(),
        [t if t is None else t.detach() for t in chain.norms[0]],
        to_text(chain.stages[:1]),
    )
    torch.library.opcheck(fusion.conv_norm_statistics, (x, *norm, first, *chain.running))
    norm[1:3] = fusion.conv_norm_statistics(x, *norm, first, *chain.running)[:2]
    torch.library.opcheck(fusion.conv_norm_forward, (x, *norm, first, None, None, True, False))
    torch.library.opcheck(fusion.conv_norm_group, (x, *norm, to_text(chain.stages), None, None, False, True))
    grad = torch.randn(2, 4, 2, 3, device=DEVICE)
    torch.library.opcheck(fusion.conv_norm_totals, (x, *norm, first, None, None, grad, None, None))
    torch.library.opcheck(fusion.conv_norm_backward, (x, *norm, first, None, None, grad, None, None, None, True, True))


@pytest.mark.parametrize(
    ("shape", "bias", "options", "problem"),
    [
        ((2, 4, 6), 4, {}, "batch of images"),
        ((2, 4, 6, 6), 3, {}, r"must have the shape \[4\]"),
        ((0, 4, 6, 6), 4, {}, "empty"),
        ((2, 4, 6, 6), 4, {"window": (5, 5)}, "1 to 16 pixels"),
        ((2, 4, 6, 6), 4, {"norm": "group", "groups": 3}, "divide"),
    ],
)
def test_tensors_that_do_not_fit_the_stage_are_refused(shape, bias, options, problem):
    x, bias, text = (
        torch.zeros(shape, device=DEVICE),
        torch.zeros(bias, device=DEVICE),
        to_text([Stage(torch.float32, **options)]),
    )
    with pytest.raises((ValueError, RuntimeError), match=problem):
        torch.ops.fusion.conv_norm_forward(x, bias, None, None, None, None, text, None, None, True, False)
