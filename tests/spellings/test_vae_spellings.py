"""More ways to write sampling and losses, what is refused, and where the noise comes from."""

import math

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from support import ALWAYS, DEVICE, check_agrees, compiled, forward_ops, report_on
from torch import nn
from torch.distributions import Bernoulli, Independent, Normal, kl_divergence

from fusion_backend.bench.workloads import ConditionalVAE, labelled_images

pytestmark = [pytest.mark.sampled(4), pytest.mark.usefixtures("eagers_noise_and_precision")]


def divergence(mean, logvar):
    return -0.5 * (1 + logvar - mean.pow(2) - logvar.exp())


def usual_sample(mean, logvar):
    return mean + (0.5 * logvar).exp() * torch.randn_like(mean)


def usual_loss(m, y, x, mean, logvar):
    return F.mse_loss(y, x) + divergence(mean, logvar).mean()


class Vae(nn.Module):
    def __init__(self, sample=usual_sample, loss=usual_loss, hidden=16):
        super().__init__()
        self.sample, self.loss = sample, loss
        self.encode = nn.Sequential(nn.Linear(12, hidden), nn.Tanh())
        self.mean, self.logvar = nn.Linear(hidden, 5), nn.Linear(hidden, 5)
        self.decode = nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 12))
        self.log_sigma = nn.Parameter(torch.tensor(0.2))
        self.register_buffer("weights", torch.rand(12))

    def forward(self, x):
        h = self.encode(x)
        mean, logvar = self.mean(h), self.logvar(h)
        return self.loss(self, self.decode(self.sample(mean, logvar)), x, mean, logvar)


class ConvVae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Conv2d(2, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 4, 2, 1)
        self.mean, self.logvar, self.expand = nn.Linear(36, 5), nn.Linear(36, 5), nn.Linear(5, 36)

    def forward(self, x):
        h = self.encode(x).flatten(1)
        mean, logvar = self.mean(h), self.logvar(h)
        y = self.decode(self.expand(usual_sample(mean, logvar)).view(-1, 4, 3, 3)).sigmoid()
        error = F.binary_cross_entropy(y, x, reduction="none").sum((1, 2, 3)).mean()
        return error + divergence(mean, logvar).sum(1).mean(), y


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


SAMPLES = {
    "softplus": lambda m, s: m + (F.softplus(s) + 1e-4) * torch.randn_like(s),
    "addcmul": lambda m, s: torch.addcmul(m, s.mul(0.5).exp(), torch.randn(m.shape, device=m.device)),
    "in place": lambda m, s: torch.empty_like(m).normal_().mul_(s.div(2).exp_()).add_(m),
    "temperature": lambda m, s: 0.7 * torch.randn_like(m) * s.clamp(-1, 1).exp().sqrt() + m,
    "drawn on the host": lambda m, s: m + torch.randn(m.shape).to(m.device) * s.exp(),
    "one draw for all rows": lambda m, s: m - s.exp() * torch.randn(5, device=m.device),
    "constant scale": lambda m, s: Normal(m, 0.3).rsample(),
}
LOSSES = {
    "per sample, then the mean": lambda m, y, x, *s: ((y - x).pow(2).sum(1) + 4 * divergence(*s).sum(-1)).mean(),
    "a constant for each sample": lambda m, y, x, *s: (
        -(-0.5 * (y - x).square().sum(1) - 6 * math.log(2 * math.pi) - divergence(*s).sum(1)).sum()
    ),
    "separate sums": lambda m, y, x, mean, logvar: (
        F.l1_loss(y, x) + 0.5 * (mean.square().sum() + logvar.exp().sum() - logvar.sum() - mean.numel())
    ),
    "free bits": lambda m, y, x, *s: F.huber_loss(y, x, delta=0.3) + divergence(*s).clamp_min(0.01).sum(1).mean(),
    "capacity": lambda m, y, x, *s: F.smooth_l1_loss(y, x, beta=0.4) + 3 * (divergence(*s).sum(1).mean() - 2).abs(),
    "weights": lambda m, y, x, *s: F.binary_cross_entropy(y.sigmoid(), x, m.weights) + divergence(*s).sum(),
    "positive weights": lambda m, y, x, *s: torch.add(
        F.binary_cross_entropy_with_logits(y, x, pos_weight=m.weights), divergence(*s).mean(), alpha=0.1
    ),
    "learned variance": lambda m, y, x, *s: (
        (0.5 * ((x - y) / m.log_sigma.exp()) ** 2 + m.log_sigma).sum() + divergence(*s).sum()
    ),
    "log_prob": lambda m, y, x, *s: (
        divergence(*s).sum(1)
        - Independent(Bernoulli(logits=y, validate_args=False), 1, validate_args=False).log_prob(x)
        - Normal(y, 0.5, validate_args=False).log_prob(x).sum(1)
    ).mean(),
    "xlogy": lambda m, y, x, *s: -(torch.xlogy(x, y.sigmoid()) + torch.xlogy(1 - x, 1 - y.sigmoid())).sum(),
    "as images": lambda m, y, x, *s: (
        F.mse_loss(y.view(-1, 3, 4), x.view(-1, 3, 4), reduction="none").sum(2).sum(1).mean()
        + divergence(*s).flatten().sum()
    ),
    "root of the mean": lambda m, y, x, *s: F.mse_loss(y, x).sqrt() * m.log_sigma + divergence(*s).mean().log(),
    "each sample": lambda m, y, x, *s: (y - x).abs().mean(1) + 0.5 * divergence(*s).sum(1),
}
IMAGES = torch.rand(9, 12)


def regions_run(names):
    return sum(name in ("fusion::vae_forward", "fusion::linear_forward") for name in names)


def has_fused_sums(model, inputs, **keywords):
    summaries = [x.summary for x in report_on(model, inputs).matches if x.applied]
    return regions_run(forward_ops(model, inputs, **keywords)) and any(" sum" in x for x in summaries)


def check_fused(model, inputs, regions=1, **keywords):
    """Nothing is computed outside of the ops, except for the noise and any convolutions."""
    check_agrees(model, inputs, **keywords)
    names = forward_ops(model, inputs, dynamic=keywords.get("dynamic"))
    assert regions_run(names) == regions and ("fusion::vae_forward" in names or not isinstance(model, Vae))
    assert not {"aten::exp", "aten::sum", "aten::mean", "aten::mul", "aten::addmm", "aten::div"} & set(names)


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(name):
    check_fused(Vae(sample=SAMPLES[name]), [IMAGES])


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    check_fused(Vae(loss=LOSSES[name]), [IMAGES])


@pytest.mark.parametrize("hidden", [16, 260])
def test_one_graph_serves_every_batch_size(hidden):
    def loss(m, y, x, *statistics):
        return F.mse_loss(y, x) + divergence(*statistics).sum(1).mean() + (y - x).abs().sum() / x.shape[0]

    check_fused(Vae(loss=loss, hidden=hidden), [torch.rand(40, 12)], dynamic=True, batches=(9, 40))
    run = compiled(Vae(loss=loss, hidden=hidden).to(DEVICE), dynamic=True)
    run(torch.rand(9, 12, device=DEVICE)).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        run(torch.rand(70, 12, device=DEVICE)).backward()


@pytest.mark.parametrize("shape", [(2, 3, 5, 5), (4, 3, 5, 7)], ids=str)
def test_a_mean_over_several_sizes_that_may_change(shape):
    check_fused(Function(F.mse_loss), torch.randn(2, *shape).unbind(), dynamic=True)


def test_rows_with_two_equal_sizes_that_may_change():
    check_agrees(Vae(), [torch.rand(4, 4, 12)], dynamic=True)
    assert has_fused_sums(Vae(), [torch.rand(4, 4, 12)], dynamic=True)


def test_large_sums_that_cancel_are_subtracted_term_by_term():
    model = Function(lambda x, p, q: ((x - p).square().sum(1) - (x - q).square().sum(1)).mean())
    x, p = torch.randn(2, 512, 20)
    inputs = [each.to(DEVICE) for each in (x, p, p + 1e-4 * torch.randn(512, 20))]
    assert has_fused_sums(model, inputs)
    # Either mean is near 40, where float32 has steps of 4e-6.
    assert abs(compiled(model)(*inputs) - model(*(each.double() for each in inputs))) < 4e-7


def test_a_long_chain_between_two_sums():
    def loss(y, x):
        each = (y - x).square().mean(1)
        for _ in range(40):
            each = each + 0.01 * each
        return each.mean()

    check_fused(Function(loss), torch.randn(2, 5, 7).unbind())


def test_no_rows_divided_by_their_number_sum_to_zero():
    check_agrees(Function(lambda y, x: ((y - x).square().sum(1) / len(x)).sum()), torch.ones(2, 0, 3).unbind())


def test_a_loss_that_is_computed_three_times_stays_three_tensors_under_inductor():
    def losses(y, x):
        return 0.1 * F.mse_loss(y, x), (0.1 * F.mse_loss(y, x)).detach(), 0.1 * F.mse_loss(y, x)

    results = compiled(losses, {"fuse": "always"})(*torch.randn(2, 4, 5, device=DEVICE, requires_grad=True))
    assert [x.requires_grad for x in results] == [True, False, True] and len({x.data_ptr() for x in results}) == 3


def test_sums_of_every_kind_at_once():
    def loss(m, y, x, *statistics):
        terms = divergence(*statistics)
        return F.mse_loss(y, x) + terms.mean(), terms.sum(1), terms.mean(0), terms, y

    check_fused(Vae(loss=loss), [IMAGES])


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, y, x, *s: ((y - x).square().sum(1) + divergence(*s).sum(1)).sqrt().mean(),
        lambda m, y, x, *s: ((y - x).square().sum(1) * x[:, 0]).sum() + divergence(*s).mean(0).clamp_min(0.01).sum(),
        lambda m, y, x, *s: (y - x).square().view(-1, 3, 4).sum(2) + divergence(*s).sum(),
        lambda m, y, x, *s: F.mse_loss(y / (y - x).square().mean(1, keepdim=True), x),
        lambda m, y, x, *s: F.mse_loss(y, x).detach() * (y - x).abs().sum(1).detach() + divergence(*s).sum(1),
    ],
    ids=["a root between two sums", "weights and limits", "part of a side", "broadcast again", "detached"],
)
def test_sums_that_do_not_fold_into_one(loss):
    check_agrees(Vae(loss=loss), [IMAGES])
    assert has_fused_sums(Vae(loss=loss), [IMAGES])


def test_a_convolutional_vae():
    check_fused(ConvVae(), [torch.rand(5, 2, 6, 6)], regions=2)
    assert [(x.family, x.summary) for x in report_on(ConvVae(), [torch.rand(5, 2, 6, 6)]).matches] == [
        ("vae", "3 layers and 1 sum, 36 → 5 → 5 → 36, 5 rows"),
        ("linear", "1 sum, 36, 10 rows"),
    ]


def test_a_loss_function_by_itself_is_one_op():
    def loss(y, x, mean, logvar):
        error, kl = F.binary_cross_entropy(y, x, reduction="sum"), divergence(mean, logvar).sum()
        return error + kl, error, kl

    check_fused(Function(loss), [*torch.rand(2, 6, 1, 5, 5), *torch.randn(2, 6, 4)])


@pytest.mark.parametrize(
    "shapes",
    [[(50,), (50,)], [(3, 4, 5), (3, 4, 5), (3, 1, 5)], [(6, 7), (6, 7), (6, 1)], [(0, 3), (0, 3)]],
    ids=str,
)
def test_a_loss_of_any_shape(shapes):
    model = Function(lambda y, x, weight=2.0: (weight * (y - x) ** 2).mean())
    check_fused(model, [torch.randn(shape) for shape in shapes])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(dtype):
    model, x = Vae(lambda m, s: m + s.exp() * 0.1).to(DEVICE, dtype), IMAGES.to(DEVICE, dtype)
    torch.testing.assert_close(compiled(model)(x), model(x), rtol=2e-2, atol=0)
    assert has_fused_sums(model, [x])


def test_inductor_compiles_around_it():
    check_agrees(ConditionalVAE(20, 10, 260, 5), [torch.rand(9, 20), labelled_images(9)[1]], options={"fuse": "always"})


@torch.no_grad()
def test_inference_needs_nothing_but_the_noise_and_one_op():
    model, inputs = ConditionalVAE(), labelled_images(3)
    names = forward_ops(model, inputs, {"fuse": "always"})
    assert [x for x in names if x.startswith("fusion::")] == ["fusion::vae_forward"]
    assert "aten::randn" in names and not any("CompiledFxGraph" in name for name in names)


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_the_seed_repeats_the_noise_and_each_call_draws_anew(mode):
    run, x = (
        compiled(Vae().to(DEVICE), {"fuse": "always", "triton.cudagraphs": True} if mode else ALWAYS),
        IMAGES.to(DEVICE),
    )

    def losses():
        torch.manual_seed(1)
        return [run(x).item() for _ in range(4)]

    losses()
    first = losses()
    assert len(set(first)) == 4 and losses() == first


def test_without_vae_the_layers_go_to_linear():
    names = forward_ops(Vae(), [IMAGES], ALWAYS | {"skip": ["vae"]})
    assert "fusion::linear_forward" in names and not any(name.startswith("fusion::vae") for name in names)


def test_float64_is_refused_with_a_reason():
    model, inputs = Vae().double(), [IMAGES.double()]
    check_agrees(model, inputs)
    report = report_on(model, inputs)
    assert not report.matches and any(x.family == "vae" and "float64" in x.reason for x in report.misses)


@pytest.mark.parametrize(
    "function",
    [lambda a, b: (a * b).sum(1), lambda a, b: (a + b) * (a + b).square().mean(1, keepdim=True).rsqrt()],
    ids=["a dot product", "a norm"],
)
def test_other_sums_are_no_losses(function):
    assert not report_on(Function(function), torch.randn(2, 4, 6)).matches


def on_heads(loss):
    """Of two heads and a target, with no sample."""
    return Vae(lambda mean, logvar: mean, lambda m, y, x, mean, logvar: loss(mean, logvar, x[:, :5]))


def between_normals(mean, logvar, x):
    return kl_divergence(Normal(mean, logvar.exp(), validate_args=False), Normal(x, 2.0, validate_args=False)).sum()


def clipped_surrogate(mean, logvar, x):
    ratio = (mean - x).exp()
    return -torch.min(ratio * x, ratio.clamp(0.8, 1.2) * x).mean() + (logvar - x).square().mean() - 0.01 * logvar.mean()


KL_TERMS = {
    "the usual": lambda m, v, x: divergence(m, v).sum(1).mean(),
    "separate sums": lambda m, v, x: m.square().sum() + v.exp().sum() - v.sum(),
    "a deviation": lambda m, v, x: ((s := F.softplus(v)) ** 2 + m**2 - 2 * torch.log(s + 1e-8) - 1).sum(),
    "its logarithm": lambda m, v, x: (0.5 * (v.exp() ** 2 + m * m - 1) - v).mean(),
    "two Gaussians": lambda m, v, x: (x - v + (v.exp() + (m - x) ** 2) / x.exp() - 1).sum(),
    "distributions": between_normals,
}
OTHER_LOSSES = {
    "squared error": lambda m, v, x: F.mse_loss(m, x) + v.square().mean(),
    "Gaussian likelihood": lambda m, v, x: (v + (m - x) ** 2 * (-v).exp()).mean(),
    "cross entropy": lambda m, v, x: -(x * (m.sigmoid() + 1e-8).log() + (1 - x) * (1 - m.sigmoid()).log()).sum(),
    "policy gradient": clipped_surrogate,
}


@pytest.mark.parametrize("name", KL_TERMS | OTHER_LOSSES)
def test_only_a_kl_term_or_a_sample_makes_a_vae(name):
    kl_divergence(Normal(0.0, 1.0), Normal(0.0, 1.0))  # Dynamo can only trace a lookup that is cached
    (match,) = report_on(on_heads((KL_TERMS | OTHER_LOSSES)[name]), [IMAGES]).matches
    assert match.family == ("vae" if name in KL_TERMS else "linear") and " sum" in match.summary
