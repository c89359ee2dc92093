"""Ways in which people write a VAE's reparameterisation and its KL and reconstruction losses."""

import math

import torch
import torch.nn.functional as F
from casebook import case, variant, variants
from expectations import FUSED_SUMS, ONE_VAE, families, regions, summaries
from scaffolds import Function, SmallVae, divergence, on_heads, pixels, usual_sample
from torch import nn
from torch.distributions import Bernoulli, Independent, Normal, kl_divergence

from fusion_backend.bench.workloads import ConditionalVAE, labelled_images


class TwoHeads(nn.Module):
    """The layers of a small VAE; subclasses supply the sampling and the loss."""

    def __init__(self, features=36, hidden=24, latent=6):
        super().__init__()
        self.trunk = nn.Sequential(nn.Flatten(), nn.Linear(features, hidden), nn.ReLU())
        self.first_head = nn.Linear(hidden, latent)
        self.second_head = nn.Linear(hidden, latent)
        self.decode = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, features))

    def encode(self, x):
        hidden = self.trunk(x)
        return self.first_head(hidden), self.second_head(hidden)


class OneHead(nn.Module):
    """The layers of a small VAE whose encoder gives both statistics in one tensor."""

    def __init__(self, features=40, hidden=32, latent=10):
        super().__init__()
        self.latent = latent
        self.encode = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent))
        self.decode = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, features))


class SummedBernoulli(TwoHeads):
    def forward(self, image):
        mean, logvar = self.encode(image)
        spread = torch.exp(0.5 * logvar)
        pixels = torch.sigmoid(self.decode(mean + torch.randn_like(spread) * spread))
        error = F.binary_cross_entropy(pixels, image.view(-1, 36), reduction="sum")
        return error + -0.5 * (1 + logvar - mean.pow(2) - logvar.exp()).sum(), pixels


@case(fuses="vae")
def summed_bce_after_a_sigmoid():
    """Both terms are plain sums, and the decoder's probabilities are returned too."""
    return SummedBernoulli(), (torch.rand(8, 1, 6, 6),)


class WeightedKl(TwoHeads):
    beta = 4.0

    def forward(self, x):
        mean, logvar = self.encode(x)
        spread = (0.5 * logvar).exp()
        error = F.mse_loss(self.decode(torch.randn_like(spread) * spread + mean).tanh(), x)
        per_sample = -0.5 * (1 + logvar - mean**2 - logvar.exp()).sum(dim=1)
        kl = per_sample.mean(dim=0)
        return error + self.beta * kl, error.detach(), -kl.detach()


@case(fuses="vae")
def beta_weight_and_mean_squared_error():
    """The KL is summed per sample, averaged and weighted; the parts are detached for logging."""
    return WeightedKl(), (2 * torch.rand(8, 36) - 1,)


class SlicedHead(OneHead):
    def forward(self, x):
        both = self.encode(x)
        mean, logvar = both[:, : self.latent], both[:, self.latent :]
        spread = logvar.div(2).exp()
        logits = self.decode(mean + spread * spread.new_empty(spread.size()).normal_())
        error = F.binary_cross_entropy_with_logits(logits, x, reduction="sum").div(x.size(0))
        terms = -0.5 * (1 + logvar - mean.pow(2) - logvar.exp())
        return error + 4 * terms.sum(1).mean(0, True), terms.mean(0)


@case(fuses="vae")
def sliced_head_with_logits():
    """The statistics are slices, noise comes from normal_, and the KL is also given by latent."""
    return SlicedHead(), (torch.rand(8, 40),)


class WithDistributions(TwoHeads):
    def forward(self, x):
        mean, logvar = self.encode(x)
        spread = torch.exp(logvar / 2)
        posterior = Normal(mean, spread)
        prior = Normal(torch.zeros_like(mean), torch.ones_like(spread))
        error = F.mse_loss(self.decode(posterior.rsample()), x, reduction="mean")
        return 0.1 * kl_divergence(posterior, prior).mean() + error


@case(fuses="vae")
def rsample_and_kl_divergence():
    """The sample and the KL against a unit normal both come from torch.distributions."""
    # Dynamo cannot trace the first lookup of a KL rule, only a cached one.
    kl_divergence(Normal(0.0, 1.0), Normal(0.0, 1.0))
    return WithDistributions(), (torch.randn(8, 36),)


class RootOfVariance(OneHead):
    def forward(self, x):
        mean, logvar = self.encode(x).chunk(2, dim=-1)
        z = mean + torch.randn_like(mean) * logvar.exp().sqrt()
        error = ((x - self.decode(z)) ** 2).sum(dim=1).mean()
        kl = 0.5 * (mean.square() + logvar.exp() - logvar - 1).sum(dim=1).mean()
        return error + kl, error, kl


@case(fuses="vae")
def root_of_the_variance():
    """The deviation is exp then sqrt of a chunk, and the squared error is written out."""
    return RootOfVariance(), (torch.randn(8, 40),)


class SamplingOnly(TwoHeads):
    def forward(self, x):
        mean, logvar = self.encode(x)
        spread = torch.exp(0.5 * logvar)
        noise = torch.randn_like(spread)
        return torch.sigmoid(self.decode(noise.mul(spread).add_(mean))), mean, logvar


@case(fuses="vae")
def loss_left_to_the_caller():
    """The module only samples and decodes; it returns the statistics for a loss outside it."""
    return SamplingOnly(), (torch.rand(8, 36),)


class Annealed(TwoHeads):
    def forward(self, x, kl_weight):
        mean, logvar = self.encode(x)
        z = mean + torch.exp(0.5 * logvar) * torch.randn_like(logvar)
        error = F.binary_cross_entropy_with_logits(self.decode(z), x)
        kl = -0.5 * torch.mean(1 + logvar - mean.pow(2) - logvar.exp())
        return error + kl_weight * kl


@case(fuses="vae")
def annealed_weight_and_mean_reductions():
    """Both terms are means over every element, and the KL's weight is a tensor argument."""
    return Annealed(), (torch.rand(8, 36), torch.tensor(0.3))


class HandwrittenLikelihood(TwoHeads):
    def forward(self, x):
        mean, logvar = self.encode(x)
        spread = torch.exp(logvar * 0.5)
        noise = torch.randn(spread.size(), device=x.device, dtype=x.dtype)
        p = torch.sigmoid(self.decode(noise * spread + mean))
        likelihood = torch.sum(x * torch.log(p + 1e-8) + (1 - x) * torch.log(1 - p + 1e-8))
        negative_kl = 0.5 * torch.sum(1 + logvar - mean * mean - torch.exp(logvar))
        return -(likelihood + negative_kl) / x.size(0)


@case(fuses="vae")
def negated_elbo_with_written_out_bce():
    """The Bernoulli likelihood is spelled with logs, and the whole bound is negated at the end."""
    return HandwrittenLikelihood(), (torch.rand(8, 36),)


SAMPLES = {
    "softplus": lambda m, s: m + (F.softplus(s) + 1e-4) * torch.randn_like(s),
    "addcmul": lambda m, s: torch.addcmul(m, s.mul(0.5).exp(), torch.randn(m.shape, device=m.device)),
    "in place": lambda m, s: torch.empty_like(m).normal_().mul_(s.div(2).exp_()).add_(m),
    "temperature": lambda m, s: 0.7 * torch.randn_like(m) * s.clamp(-1, 1).exp().sqrt() + m,
    "drawn on the host": lambda m, s: m + torch.randn(m.shape).to(m.device) * s.exp(),
    "one draw for all rows": lambda m, s: m - s.exp() * torch.randn(5, device=m.device),
    "constant scale": lambda m, s: Normal(m, 0.3).rsample(),
}


@variants(SAMPLES, ONE_VAE, exact=True)
def sampling(sample):
    return SmallVae(sample=sample), pixels()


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


@variants(LOSSES, ONE_VAE, exact=True)
def losses(loss):
    return SmallVae(loss=loss), pixels()


@variant(ONE_VAE, exact=True)
def sums_of_every_kind_at_once():
    def loss(m, y, x, *statistics):
        terms = divergence(*statistics)
        return F.mse_loss(y, x) + terms.mean(), terms.sum(1), terms.mean(0), terms, y

    return SmallVae(loss=loss), pixels()


@variant(FUSED_SUMS, dynamic=True, exact=True)
def rows_with_two_equal_sizes_that_may_change():
    return SmallVae(), [torch.rand(4, 4, 12)]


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


@variant(
    regions(2),
    families("vae", "linear"),
    summaries(r"3 layers and 1 sum, 36 → 5 \| 5 → 36, 5 rows", "1 sum, 36, 10 rows"),
    exact=True,
)
def convolutional():
    return ConvVae(), [torch.rand(5, 2, 6, 6)]


@variant(options={"fuse": "always"}, exact=True)
def wide_layers_with_inductor_around_them():
    return ConditionalVAE(20, 10, 260, 5), [torch.rand(9, 20), labelled_images(9)[1]]


@variant(regions(1), exact=True)
def loss_function_by_itself():
    def loss(y, x, mean, logvar):
        error, kl = F.binary_cross_entropy(y, x, reduction="sum"), divergence(mean, logvar).sum()
        return error + kl, error, kl

    return Function(loss), [*torch.rand(2, 6, 1, 5, 5), *torch.randn(2, 6, 4)]


@variants(
    [[(50,), (50,)], [(3, 4, 5), (3, 4, 5), (3, 1, 5)], [(6, 7), (6, 7), (6, 1)], [(0, 3), (0, 3)]],
    regions(1),
    exact=True,
)
def loss_of_any_shape(shapes):
    return Function(lambda y, x, weight=2.0: (weight * (y - x) ** 2).mean()), [torch.randn(shape) for shape in shapes]


@variants([(2, 3, 5, 5), (4, 3, 5, 7)], regions(1), dynamic=True, exact=True)
def mean_over_several_sizes_that_may_change(shape):
    return Function(F.mse_loss), torch.randn(2, *shape).unbind()


@variant(regions(1), exact=True)
def long_chain_between_two_sums():
    def loss(y, x):
        each = (y - x).square().mean(1)
        for _ in range(40):
            each = each + 0.01 * each
        return each.mean()

    return Function(loss), torch.randn(2, 5, 7).unbind()


def between_normals(mean, logvar, x):
    return kl_divergence(Normal(mean, logvar.exp(), validate_args=False), Normal(x, 2.0, validate_args=False)).sum()


KL_TERMS = {
    "the usual": lambda m, v, x: divergence(m, v).sum(1).mean(),
    "separate sums": lambda m, v, x: m.square().sum() + v.exp().sum() - v.sum(),
    "a deviation": lambda m, v, x: ((s := F.softplus(v)) ** 2 + m**2 - 2 * torch.log(s + 1e-8) - 1).sum(),
    "its logarithm": lambda m, v, x: (0.5 * (v.exp() ** 2 + m * m - 1) - v).mean(),
    "two Gaussians": lambda m, v, x: (x - v + (v.exp() + (m - x) ** 2) / x.exp() - 1).sum(),
    "distributions": between_normals,
}


@variants(KL_TERMS, families("vae"), summaries(".* sum.*"), agrees=False, exact=True)
def kl_term_without_a_sample(loss):
    kl_divergence(Normal(0.0, 1.0), Normal(0.0, 1.0))  # Dynamo can only trace a lookup that is cached
    return on_heads(loss), pixels()
