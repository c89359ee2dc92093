"""The kernels that work on each pixel of a convolution, against float64, and when a model gets them."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from fusion_patterns.conv_norm.pixels import boxes, limits, op, plan, source
from support import DEVICE, compiled, forward_ops, ops_run, report_on
from torch import nn

import fusion_backend
from fusion_backend.cost.cards import CARDS
from fusion_backend.runtime.ops import watching

OP = "fusion::conv_norm_pixels"
TOLERANCES = {"exact": 1e-5, "tf32": 3e-3, "float16": 4e-3, "bfloat16": 3e-2, "autocast": 3e-2}

# With the size of the input.
CONVOLUTIONS = {
    "3 x 3": (lambda: nn.Conv2d(3, 16, 3), (19, 37)),
    "wide": (lambda: nn.Conv2d(16, 128, 3, padding="same"), (9, 12)),
    "uneven": (lambda: nn.Conv2d(9, 21, (2, 5), (2, 1), (0, 3), (1, 2), bias=False), (17, 23)),
    "one channel": (lambda: nn.Conv2d(1, 1, 3, padding=1), (8, 10)),
    "upsampling": (lambda: nn.ConvTranspose2d(8, 40, 3, 2, 1), (7, 11)),
    "with gaps": (lambda: nn.ConvTranspose2d(4, 8, (1, 3), (2, 1), (0, 1), (1, 0)), (5, 9)),
    "1-D": (lambda: nn.Conv1d(5, 24, 4, 2, 3), (301,)),
    "3-D": (lambda: nn.Conv3d(3, 24, 3, padding=(1, 0, 2)), (5, 9, 13)),
    "3-D, transposed": (lambda: nn.ConvTranspose3d(3, 16, 3), (3, 5, 8)),
    "3-D, upsampling": (lambda: nn.ConvTranspose3d(16, 32, 5, 2, 2, 1), (3, 4, 9)),
}

# Their results are stored, since they have groups or many channels.
IN_CUDNN = {
    "deep": (lambda: nn.Conv2d(64, 128, 3), (11, 15)),
    "depthwise": (lambda: nn.Conv2d(21, 21, 3, padding="same", groups=21), (9, 37)),
    "grouped, 1-D": (lambda: nn.ConvTranspose1d(4, 24, 4, 2, groups=2, bias=False), (150,)),
    "grouped, 3-D": (lambda: nn.Conv3d(4, 36, 3, padding=1, groups=2), (5, 9, 13)),
}


def pool(kind, y, *arguments, **options):
    return getattr(F, f"{kind}_pool{y.dim() - 2}d")(y, *arguments, **options)


def image_dims(y):
    return tuple(range(2, y.dim()))


def channel_norm(m, y):
    return F.layer_norm(y.movedim(1, -1), m.mean.shape, m.variance, m.mean).movedim(-1, 1)


TAILS = {
    "pointwise": lambda m, y: F.mish(y * m.scale) + y.clamp(-1, 1).sin() * m.number,
    "softmax": lambda m, y: y.softmax(1),
    "log_softmax, turned": lambda m, y: F.log_softmax(y.movedim(1, -1), -1) + m.mean,
    "min": lambda m, y: y.min(1, keepdim=True).values.tanh() * m.number,
    "max, without its dim": lambda m, y: torch.max(y, m.scale).amax(1),
    "logsumexp": lambda m, y: torch.logsumexp(F.hardswish(y), 1, keepdim=True),
    "sums": lambda m, y: y.sigmoid().mean(1, keepdim=True).sum(image_dims(y)),
    "layer norm, average pool": lambda m, y: F.gelu(pool("avg", channel_norm(m, y), 2)),
    "batch norm, max pool": lambda m, y: pool("max", F.batch_norm(y, m.mean, m.variance, m.mean).relu(), 2) - m.scale,
    "min, pool": lambda m, y: pool("max", y.amin(1, keepdim=True), 2),
    "pool, softmax": lambda m, y: pool("max", y, 4).softmax(1),
    "a vector for each sample": lambda m, y: (y + m.vectors).softmax(1) * m.weights,
    "a bias for each sample": lambda m, y: y + m.vectors,
    "mean": lambda m, y: F.gelu(y).mean(image_dims(y)),
    "pool, mean": lambda m, y: pool("adaptive_avg", F.hardtanh(pool("max", y, 2)), 1),
}


@pytest.fixture(autouse=True)
def small_images_too(monkeypatch):
    monkeypatch.setattr(limits, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(source, "STORED_BYTES", 0)


class Model(nn.Module):
    def __init__(self, convolution, tail):
        super().__init__()
        self.convolution, self.tail, channels = convolution, tail, convolution.out_channels
        self.scale = nn.Parameter(torch.randn(channels, *[1] * len(convolution.stride)))
        self.number = nn.Parameter(torch.tensor(0.7))
        self.mean, self.variance = nn.Buffer(torch.randn(channels)), nn.Buffer(torch.rand(channels) + 0.5)

    def forward(self, x):
        return self.tail(self, self.convolution(x))


def build(convolution, tail, samples=3):
    make, size = (CONVOLUTIONS | IN_CUDNN)[convolution]
    model = Model(make(), TAILS.get(tail, tail))
    model.vectors = nn.Buffer(torch.randn(samples, *model.scale.shape))
    model.weights = nn.Buffer(torch.randn(samples, *[1] * model.scale.dim()))
    model.to(DEVICE)
    return model, torch.randn(samples, model.convolution.in_channels, *size, device=DEVICE)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def jobs_of(model, x):
    """The different calls of the op, where every match is fused."""
    calls = {}

    def note(planner, arguments):
        if planner.fake is op._fake:
            calls[arguments[4]] = op._job(*arguments)

    with watching(note):
        report_on(model, [x])
    return list(calls.values())


@torch.no_grad()
def check(model, x, precision="exact", run=None, in_cudnn=False):
    """Gives the other ops that ran."""
    dtype = getattr(torch, precision) if "float" in precision else torch.float32
    model, x = model.to(dtype), x.to(dtype)
    truth, run = copy.deepcopy(model).cpu().double()(x.cpu().double()), compiled(model) if run is None else run
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"),
        torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast"),
    ):
        actual, eager = run(x), model(x)
        names = ops_run(lambda: run(x))
    assert OP in names and names.count("aten::convolution") == in_cudnn
    assert actual.dtype == eager.dtype and (eager._is_view() or not actual._is_view())
    limit = TOLERANCES[precision] * max(1.0, float(truth[truth.isfinite()].abs().max()))
    torch.testing.assert_close(actual.cpu().double(), truth, atol=limit, rtol=0, equal_nan=True)
    return names


@pytest.mark.parametrize("tail", ["pointwise", "logsumexp", "pool, mean"])
@pytest.mark.parametrize("convolution", CONVOLUTIONS)
def test_convolutions(convolution, tail):
    check(*build(convolution, tail))


@pytest.mark.parametrize("convolution", ["uneven", "3-D, upsampling"])
@pytest.mark.parametrize("tail", TAILS)
def test_a_tail_is_one_kernel(tail, convolution):
    model, x = build(convolution, tail)
    others = {name.partition("::")[2] for name in check(model, x) if name.startswith("aten::")}
    with torch.no_grad():
        assert not report_on(model, [x]).misses
    assert others <= {
        "view",
        "flatten",
        "squeeze",
        "permute",
        "as_strided",
        "detach",
        "reshape",
        "empty",
        "_unsafe_view",
    }


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("precision", [x for x in TOLERANCES if x != "exact"])
@pytest.mark.parametrize("convolution", ["wide", "3-D"])
def test_precisions_and_layouts(convolution, precision, is_channels_last):
    model, x = build(convolution, "pointwise" if is_channels_last else "softmax")
    check(model, channels_last(x) if is_channels_last else x, precision)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.flip(2).mT.contiguous().mT,
        lambda x: channels_last(x.repeat(1, 2, 1, 1))[:, 1:17],
        lambda x: x[:1].expand_as(x),
    ],
)
def test_strided_images(view):
    model, x = build("wide", "softmax")
    check(model, view(x))


@pytest.mark.parametrize("seed", range(12))
def test_any_box_gives_the_same(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(plan, "best_boxes", lambda *its: rng.choice(list(boxes.all_boxes(*its))))
    tail = rng.choice(["softmax", "min, pool", "mean", "layer norm, average pool"])
    model, x = build(rng.choice(list(CONVOLUTIONS)), tail, samples=5 + seed)  # since a plan is made once for a shape
    check(model, x, rng.choice(["exact", "tf32"]) if model.convolution.out_channels > 1 else "exact")


@pytest.mark.parametrize("tail", ["softmax", "min", "logsumexp", "min, pool", "mean"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_reaches_only_its_pixels(value, tail):
    model, x = build("3 x 3", tail)
    x[1, 2, 5, 7] = value
    check(model, x, "tf32")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("step", [torch.floor, lambda y: (y > 2050).to(y.dtype)], ids=["floor", "comparison"])
@pytest.mark.parametrize("between", [lambda y: y, lambda y: y.amax(1), lambda y: F.max_pool2d(y, 2)])
@torch.no_grad()
def test_a_16_bit_value_is_rounded_before_a_step(between, step, dtype):
    """Each result is 2050.5, or 10.999 for a floor, until it is rounded."""
    model = Model(nn.Conv2d(1, 8, (1, 3), bias=False), lambda m, y: step(between(y))).to(DEVICE, dtype)
    taps = [11, -(2**-10), 0] if step is torch.floor else [2048, 2, 0.5]
    model.convolution.weight.copy_(torch.tensor(taps))
    x, run = torch.ones(2, 1, 8, 18, device=DEVICE, dtype=dtype), compiled(model)
    assert torch.equal(run(x), model(x))
    assert any(name.startswith("fusion::conv_norm") for name in ops_run(lambda: run(x)))


def test_the_batch_may_change():
    model, x = build("upsampling", "pool, mean", samples=9)
    run = compiled(model)
    torch._dynamo.mark_dynamic(x, 0)
    for samples in (x, x[:2].clone(), x.repeat(7, 1, 1, 1)):
        check(model, samples, run=run)
    with torch.no_grad():
        assert run(x[:0]).shape == model(x[:0]).shape


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (lambda m, y: y.relu().softmax(2), "it is not over the channels alone"),
        (lambda m, y: y.relu().amax((2, 3)), "neither over the channels nor a sum over the image"),
        (lambda m, y: y.relu().sum(), "neither over the channels nor a sum over the image"),
        (lambda m, y: y.relu() * m.mean[:1].expand(35).cumsum(0), "neither one value nor one for each channel"),
        (lambda m, y: F.adaptive_max_pool2d(y.softmax(1), 1), "too large for the kernel"),
        (lambda m, y: F.max_pool2d(y.softmax(1), 3, 2), "do not tile the images"),
        (lambda m, y: F.max_pool2d(y.softmax(1), 2, ceil_mode=True), "reach beyond the images"),
        (lambda m, y: F.max_pool2d(y.softmax(1).transpose(2, 3), 2), "have been turned"),
        (lambda m, y: F.avg_pool2d(F.max_pool2d(y.softmax(1), 2), 2), "pools once"),
        (lambda m, y: F.instance_norm(y.softmax(1).transpose(0, 1)), "it is not over the channels alone"),
    ],
)
def test_the_tail_ends_before_what_the_kernel_cannot_do(tail, reason):
    model, x = build("3 x 3", tail)
    check(model, x)
    with torch.no_grad():
        assert reason in str(report_on(model, [x]))


@pytest.mark.parametrize("precision", ["exact", "tf32"])
def test_one_convolution_hands_on_to_the_next(precision):
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 24, 3), nn.Softmax(1)
    model, x = nn.Sequential(*layers).to(DEVICE), torch.randn(2, 3, 12, 21, device=DEVICE)
    names = check(model, x, precision)
    assert names.count(OP) == 2 and "aten::copy_" not in names


def test_a_frozen_convolution_takes_its_tail_as_far_as_that_has_no_gradient():
    model, x = build("3 x 3", "softmax")
    model.convolution.requires_grad_(False)
    model.tail = lambda m, y: y.softmax(1) * m.scale
    assert OP in forward_ops(model, [x])
    grads = (torch.autograd.grad(run(x).square().sum(), model.scale) for run in (compiled(model), model))
    torch.testing.assert_close(*grads, rtol=3e-3, atol=0)


def image_norm(kind, model, **options):
    its = model.convolution
    return getattr(nn, f"{kind}Norm{len(its.stride)}d")(its.out_channels, **options)


NORMS = {
    "batch": lambda m: image_norm("Batch", m, momentum=0.3),
    "batch, without buffers": lambda m: image_norm("Batch", m, affine=False, track_running_stats=False),
    "instance": lambda m: image_norm("Instance", m),
    "instance, with buffers": lambda m: image_norm("Instance", m, affine=True, track_running_stats=True),
    "one group": lambda m: nn.GroupNorm(1, m.convolution.out_channels),
    "groups": lambda m: nn.GroupNorm(3 if m.convolution.out_channels % 3 == 0 else 4, m.convolution.out_channels),
}
AROUND_A_NORM = {
    "softmax": lambda m, y: m.norm(y).softmax(1),
    "between": lambda m, y: m.norm(F.silu(y) + m.vectors).amin(1),
    "after a pool": lambda m, y: F.hardswish(m.norm(pool("max", y, 2))).mean(image_dims(y)),
    "twice": lambda m, y: pool("avg", F.group_norm(m.norm(y).tanh(), 1).softmax(1), 2),
}


def normed(convolution, norm, tail, samples=3):
    model, x = build(convolution, AROUND_A_NORM[tail], samples)
    model.norm = NORMS[norm](model).to(DEVICE)
    for each in model.norm.parameters():
        nn.init.normal_(each)
    return model, x


@pytest.mark.parametrize("convolution", ["uneven", "3-D, upsampling"])
@pytest.mark.parametrize("tail", AROUND_A_NORM)
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_s_statistics_come_from_a_convolution_of_their_own(norm, tail, convolution):
    names = check(*normed(convolution, norm, tail))
    assert names.count(OP) == 2 + (tail == "twice") and not any("_norm" in x for x in names if x != OP)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("norm", ["batch", "instance, with buffers"])
@torch.no_grad()
def test_running_statistics_follow_batches_of_any_size(norm, dtype):
    model, x = normed("1-D", norm, "softmax", samples=5)
    model, x, limit = model.to(dtype), x.to(dtype), 1e-3 if dtype == torch.float32 else 2e-2
    twin, run = copy.deepcopy(model), compiled(model)
    torch._dynamo.mark_dynamic(x, 0)
    for samples in (x, 3 + x[:2], x.repeat(7, 1, 1)):
        run(samples), twin(samples)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=limit, rtol=limit)
    assert ops_run(lambda: run(x)).count(OP) == 2


@pytest.mark.parametrize("convolution", ["3 x 3", "deep"])
@pytest.mark.parametrize(
    "tail",
    [
        lambda m, y: (m.norm(y).softmax(1), m.norm.running_mean.norm()),
        lambda m, y: (m.norm.running_var.clone(), m.norm(m.norm(y).softmax(1)).amin(1)),
        lambda m, y: m.norm(y).softmax(1) + m.norm.running_mean[:, None, None],
    ],
)
@torch.no_grad()
def test_other_code_may_use_the_running_statistics(tail, convolution):
    model, x = build(convolution, tail)
    model.norm = NORMS["batch"](model).to(DEVICE)
    twin, run = copy.deepcopy(model), compiled(model)
    for _ in range(2):
        torch.testing.assert_close((run(x), model.state_dict()), (twin(x), twin.state_dict()), atol=3e-3, rtol=3e-3)
    assert ops_run(lambda: run(x)).count(OP) == 2


@pytest.mark.parametrize("norm", ["batch", "instance", "groups"])
@torch.no_grad()
def test_the_variance_survives_a_large_mean(norm):
    model, x = normed("3 x 3", norm, "softmax")
    model.convolution.bias.add_(1000)
    true, run = copy.deepcopy(model).double()(x.double()), compiled(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(run(x).double(), true, atol=1e-3, rtol=0)
        assert ops_run(lambda: run(x)).count(OP) == 2


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_spoils_only_its_sample_s_statistics(value):
    model, x = normed("3 x 3", "groups", "softmax")
    x[1, 2, 5, 7] = value
    check(model, x, "tf32")


@pytest.mark.parametrize("seed", range(6))
def test_any_box_gives_the_same_statistics(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(plan, "best_boxes", lambda *its: rng.choice(list(boxes.all_boxes(*its))))
    convolution = rng.choice(["3 x 3", "wide", "upsampling", "1-D", "3-D"])
    check(*normed(convolution, rng.choice(list(NORMS)), rng.choice(["between", "after a pool"]), samples=5 + seed))


@torch.no_grad()
def test_a_deep_convolution_does_not_run_twice(monkeypatch):
    monkeypatch.undo()
    model = nn.Sequential(nn.Conv2d(48, 48, 5), nn.Softmax(1), nn.GroupNorm(4, 48))
    assert [job.filters for job in jobs_of(model, torch.randn(4, 48, 128, 128))] == [None, None]


@pytest.mark.parametrize("convolution", IN_CUDNN)
@pytest.mark.parametrize(
    "tail", [x for x in TAILS if x not in ("pointwise", "a bias for each sample", "batch norm, max pool")]
)
def test_after_cudnn_a_tail_is_one_pass(tail, convolution):
    names = check(*build(convolution, tail), in_cudnn=True)
    assert names.count(OP) == 1 and not any(x in name for name in names for x in ("pool", "max", "sum", "norm("))


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("precision", [x for x in TOLERANCES if x != "exact"])
@pytest.mark.parametrize("convolution", ["deep", "depthwise"])
def test_after_cudnn_in_any_precision_and_layout(convolution, precision, is_channels_last):
    model, x = build(convolution, "softmax")
    check(model, channels_last(x) if is_channels_last else x, precision, in_cudnn=True)


@pytest.mark.parametrize("convolution", ["deep", "grouped, 1-D", "grouped, 3-D"])
@pytest.mark.parametrize("tail", ["softmax", "between", "twice"])
@pytest.mark.parametrize("norm", ["batch", "instance, with buffers", "groups"])
@torch.no_grad()
def test_after_cudnn_a_norm_s_statistics_take_a_pass_of_their_own(norm, tail, convolution):
    model, x = normed(convolution, norm, tail)
    twin = copy.deepcopy(model)
    compiled(model)(x), twin(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=2e-3, rtol=2e-3)
    assert check(model, x, in_cudnn=True).count(OP) == 2 + (tail == "twice")


@torch.no_grad()
def test_after_cudnn_the_images_are_not_read_again_for_a_norm_behind_a_pool():
    model, x = build("deep", lambda m, y: F.group_norm(F.max_pool2d(y.softmax(1), 2), 4))
    assert "reading the images once more" in str(report_on(model, [x]))
    assert not any(job.tail.total for job in jobs_of(model, x))


@pytest.mark.parametrize("seed", range(8))
def test_after_cudnn_any_box_gives_the_same(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(plan, "best_boxes", lambda *its: rng.choice(list(boxes.all_boxes(*its))))
    convolution, tail = rng.choice(list(IN_CUDNN)), rng.choice(["softmax", "mean", "layer norm, average pool", None])
    made = build(convolution, tail, 5 + seed) if tail else normed(convolution, "groups", "between", 5 + seed)
    check(*made, in_cudnn=True)


@pytest.mark.parametrize("tail", ["softmax", "min, pool", "mean"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_after_cudnn_a_value_that_is_not_finite_reaches_only_its_pixels(value, tail):
    model, x = build("depthwise", tail)
    x[1, 20, 8, 36] = value
    check(model, x, in_cudnn=True)


def test_after_cudnn_the_batch_may_change():
    model, x = build("deep", "pool, mean", samples=9)
    run = compiled(model)
    torch._dynamo.mark_dynamic(x, 0)
    for samples in (x, x[:2].clone(), x.repeat(7, 1, 1, 1)):
        check(model, samples, run=run, in_cudnn=True)


@pytest.mark.parametrize("view", [torch.clone, lambda x: channels_last(x.repeat(1, 2, 1, 1))[:, 1:129]])
@torch.no_grad()
def test_stored_images_may_have_any_strides(view):
    (job,) = jobs_of(*build("deep", "pool, softmax"))
    job = job._replace(x=view(torch.randn(job.x.shape, device=DEVICE)), operands=[torch.ones(128, device=DEVICE)])
    torch.testing.assert_close(op.run(job), F.max_pool2d(job.x + 1, 4).softmax(1))


@torch.no_grad()
def on_an_h100(convolution, tail, x):
    with CARDS["h100"].gpu.assumed():
        return fusion_backend.explain(Model(convolution, tail), x)


def test_after_cudnn_what_inductor_does_as_well_is_left_to_it():
    def pointwise(m, y):
        return F.batch_norm(y, m.mean, m.variance).relu() * m.scale + m.number

    report = on_an_h100(nn.Conv2d(64, 64, 3), pointwise, channels_last(torch.randn(2, 64, 32, 32)))
    assert "Inductor makes one pass of pointwise code too" in str(report)
    report = on_an_h100(nn.Conv3d(64, 64, 3), lambda m, y: F.group_norm(y, 8).mean(1), torch.randn(2, 64, 8, 8, 8))
    assert "Inductor's norms and sums are as fast" in str(report)


def test_each_way_to_fuse_the_same_calls_is_judged_by_itself():
    """Our own convolution loses to cuDNN's here."""
    x = torch.empty(16, 32, 16, 32, 32)
    (match,) = on_an_h100(nn.Conv3d(32, 128, 3, padding=1), lambda m, y: F.max_pool3d(y.softmax(1), 2), x).matches
    assert match.applied and match.summary.startswith("conv3d → softmax → max_pool3d")


TRAINED = {
    "by itself": lambda m, y: y,
    "softmax": lambda m, y: (y * m.scale).softmax(1),
    "a chain": lambda m, y: pool("avg", F.group_norm(y, 1).tanh(), 2),
}


@pytest.mark.parametrize("precision", ["tf32", "float16", "autocast"])
@pytest.mark.parametrize("tail", TRAINED)
@pytest.mark.parametrize("convolution", [x for x in CONVOLUTIONS if x not in ("wide", "upsampling")])
def test_in_training_it_is_the_forward_pass_of_a_convolution_with_few_channels(convolution, tail, precision):
    model, x = build(convolution, TRAINED[tail])
    dtype = torch.float16 if precision == "float16" else torch.float32
    model, x = model.to(dtype), (channels_last(x) if tail == "softmax" else x).to(dtype).requires_grad_()
    twin, run = copy.deepcopy(model).cpu().double(), compiled(model)

    def results(call, module, x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast" and module is model):
            y = call(x)
        grad = torch.arange(y.numel()).sin().view(y.shape).half().to(y)
        return y, *torch.autograd.grad(y, [x, module.convolution.weight], grad)

    for ours, true in zip(results(run, model, x), results(twin, twin, x.cpu().double()), strict=True):
        assert (ours.cpu() - true).norm() <= TOLERANCES[precision] * true.norm() + 1e-4
    names = ops_run(lambda: results(run, model, x))
    assert OP in names and "aten::convolution_backward" in names


@pytest.mark.parametrize("tail", TRAINED)
def test_in_training_it_keeps_float32_s_precision_where_tf32_is_allowed(tail):
    model, x = build("3 x 3", TRAINED[tail])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert (jobs := jobs_of(model, x)) and all(job.filters.convolution.is_exact for job in jobs)
        actual = compiled(model)(x)
    torch.testing.assert_close(actual.double(), model.double()(x.double()), atol=1e-5, rtol=0)


def test_in_training_other_convolutions_stay_with_cudnn():
    model, x = build("wide", "softmax")
    assert OP not in forward_ops(model, [x]) and not report_on(model, [x]).misses


@pytest.mark.gpu
@pytest.mark.parametrize("norm", ["batch", "groups"])
def test_default_options_take_a_large_one_with_a_norm(norm, monkeypatch):
    monkeypatch.undo()
    model = Model(nn.Conv2d(8, 64, 3, padding=1), AROUND_A_NORM["softmax"])
    model.norm = NORMS[norm](model)
    check(model.to(DEVICE), torch.randn(16, 8, 128, 128, device=DEVICE), "tf32", compiled(model, None))


@pytest.mark.gpu
@pytest.mark.parametrize("tail", ["pointwise", "min", "pool, mean"])
def test_default_options_take_a_large_one(tail):
    model = Model(nn.Conv2d(8, 64, 3, padding=1), TAILS[tail]).to(DEVICE)
    check(model, torch.randn(16, 8, 128, 128, device=DEVICE), "tf32", compiled(model, None))


@pytest.mark.gpu
@pytest.mark.parametrize("tail", ["softmax, pool", "norm"])
def test_default_options_take_what_follows_cudnn(tail):
    tails = {
        "softmax, pool": lambda m, y: F.max_pool2d(y.softmax(1), 2),
        "norm": lambda m, y: F.group_norm(y, 8).sigmoid().mean((2, 3)),
    }
    model = Model(nn.Conv2d(64, 128, 3, padding=1), tails[tail]).to(DEVICE, memory_format=torch.channels_last)
    x = channels_last(torch.randn(16, 64, 64, 64, device=DEVICE))
    check(model, x, "tf32", compiled(model, None), in_cudnn=True)


@pytest.mark.parametrize("groups", [1, 8])
@torch.no_grad()
def test_a_3_d_chain_takes_filters_that_are_a_part_of_a_tensor(groups):
    def chain(x, both):
        return F.max_pool3d(F.conv3d(x, (2 * both)[72:], groups=groups), 2).cumsum(1)

    x, both = torch.randn(2, 8, 6, 6, 6, device=DEVICE), torch.randn(216, 8 // groups, 3, 3, 3, device=DEVICE)
    run = compiled(chain, {"fuse": "always", "remainder": "inductor"})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(run(x, both), chain(x, both), atol=1e-3, rtol=1e-4)
        assert "fusion::conv_norm_forward" in ops_run(lambda: run(x, both))
