"""What people write between and after their layers. Each is one fused op."""

import torch
import torch.nn.functional as F
from along_rows import WIDTH, Between, grid, inputs
from casebook import entry, variant, variants
from expectations import LINEAR, never, only_views, runs
from scaffolds import Net
from torch import distributions as D
from torch import nn
from torch.nn.utils import parametrizations

WHOLE = [runs("fusion::(linear|vae)_forward", 1), only_views("chunk", "split", "split_with_sizes", "narrow", "flatten")]
PLAIN = {"validate_args": False}


def _assigned(h):
    y = h.clone()
    y[:, 3:7] = h[:, :4].exp() + y[:, 3:7]
    y[:, 0] = h[:, 1].sin()
    return y


def _filled(h):
    y = torch.empty_like(h)
    y[:, :5], y[:, 5:] = h[:, 7:].tanh(), h[:, :7]
    return y


def _interleaved(h):
    y = h.new_zeros(len(h), 3, 8)
    y[..., ::2], y[..., 1::2] = grid(h).sin(), grid(h).cos()
    return y


def _updated(h):
    y = h * 2
    y[..., -1] += 0.5
    y[:, 5] = -3.0
    y[:, 2:4] -= h[:, :2].square()
    return y.tanh()


def _ends(x, edges):
    k = ((x > edges).sum(1, keepdim=True) - 3) % 11
    return torch.stack([k, k + 1])


def _straight_through(h):
    soft = h.softmax(1)
    return torch.zeros_like(h).scatter_(1, soft.argmax(1, keepdim=True), 1.0) - soft.detach() + soft


REARRANGING = {
    "a slice": lambda h: h[:, 2:9].tanh(),
    "a strided slice": lambda h: h[:, 1::3] * h[:, -4:],
    "one column": lambda h: h * h[:, 5, None],
    "three chunks": lambda h: (lambda a, b, c: a * b.sigmoid() + c)(*h.chunk(3, 1)),
    "uneven splits": lambda h: torch.cat(h.split([5, 4, 3], 1)[::-1], 1).sin(),
    "unbind and stack": lambda h: torch.stack([x * (i + 1) for i, x in enumerate(grid(h).unbind(1))], -1),
    "a cat with constants": lambda h: torch.cat([torch.ones_like(h[:, :1]), h, h.new_full((len(h), 2), 0.5)], 1),
    "a cat of many": lambda h: torch.cat([h[:, i : i + 2] * i for i in range(10)], 1),
    "a cat inside": lambda h: torch.cat([grid(h).tanh(), grid(h)[..., :1]], -1),
    "pad": lambda h: F.pad(h, (2, 1), value=0.25).exp(),
    **{
        f"{mode} pad": lambda h, mode=mode: F.pad(h, (3, 2), mode).exp()
        for mode in ("reflect", "replicate", "circular")
    },
    "flip": lambda h: h.flip(1) * h,
    "flip of two dims": lambda h: grid(h).flip(1, 2) - grid(h),
    "roll": lambda h: h.roll(5, 1) * h,
    "repeat": lambda h: h.repeat(1, 2).cos(),
    "repeat_interleave": lambda h: h[:, :3].repeat_interleave(4, 1) * h,
    "a transpose": lambda h: grid(h).transpose(1, 2).tanh(),
    "an expand": lambda h: h[:, :3, None].expand(-1, -1, 4).reshape(-1, WIDTH) + h,
    "an outer product": lambda h: h[:, :3, None] * h[:, None, 3:],
    "differences": lambda h: h[:, 1:] - h[:, :-1],
    "glu": F.glu,
    "diff": lambda h: h.diff(dim=1),
    "a second diff with ends": lambda h: torch.diff(grid(h), 2, 1, grid(h)[:, :1] * 2, torch.ones_like(grid(h))),
    "a diff of two": lambda h: h.view(-1, 6, 2).diff(),
    "a list": lambda h: h[:, [7, 0, -1, 0]].exp(),
    "lists of components": lambda h: grid(h)[..., [3, 1]] * grid(h)[:, [2]][:, :, :2],
    "a cross product": lambda h: torch.linalg.cross(h[:, :3], h[:, 3:6]),
    "assignments": _assigned,
    "an empty tensor that is filled": _filled,
    "interleaved assignments": _interleaved,
    "updates of some columns": _updated,
}
NAMES = "sum mean prod amax amin logsumexp var std softmax log_softmax cumsum cumprod"
REDUCING = {
    **{
        f"{name} along {dim}": lambda h, name=name, dim=dim: getattr(torch, name)(grid(h), dim)
        for name in NAMES.split()
        for dim in (1, 2)
    },
    "a centred row": lambda h: h - h.mean(1, keepdim=True),
    "two dims": lambda h: grid(h) / grid(h).abs().sum((1, 2), keepdim=True),
    "max": lambda h: grid(h).max(2).values,
    "min with its index": lambda h: (lambda found: found.values * found.indices)(grid(h).min(1)),
    "argmax": lambda h: h * F.one_hot(h.argmax(1), WIDTH),
    "a quotient of integers": lambda h: h * ((h.argmax(1, keepdim=True) - 5) // 3),
    "a mixture's mean": lambda h: (h[:, :3].softmax(1)[..., None] * h[:, 3:].view(-1, 3, 3)).sum(1),
    "expected returns": lambda h: (grid(h).softmax(2) * h[:, None, :4].detach()).sum(2),
    "ties": lambda h: grid(h.relu()).amin(2) + grid(h.relu()).min(2).values,
    "a product with zeros": lambda h: grid(h.relu()).prod(1) + grid(h.relu()).cumprod(2).sum(1),
    "var_mean": lambda h: (lambda var, mean: (h - mean) * var.rsqrt())(*torch.var_mean(h, 1, keepdim=True)),
    "std_mean": lambda h: torch.cat(torch.std_mean(grid(h), 2, correction=0), 1),
    "normalize": F.normalize,
    "an L1 norm": lambda h: F.normalize(h, p=1),
    "rms_norm": lambda h: F.rms_norm(h, [WIDTH]),
    "RMS by hand": lambda h: h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6),
    "a layer norm by hand": lambda h: (h - h.mean(-1, True)) / (h.var(-1, False, keepdim=True) + 1e-5).sqrt(),
    "a layer norm of components": lambda h: F.layer_norm(grid(h), [4]),
    "a masked softmax": lambda h: h.masked_fill(h < h.mean(1, True), -torch.inf).softmax(1),
    "a count": lambda h: h * (h > 0).sum(1, keepdim=True),
    "a bin": lambda h: h.gather(1, ((h[:, :1] > h).sum(1, keepdim=True) - 1).clamp(0, 5) + 1),
    "a truncation": lambda h: h.gather(1, (3 * h[:, :4]).long().clamp(0, WIDTH - 1)),
    "take_along_dim": lambda h: grid(h).take_along_dim(h[:, :4].argmax(1)[:, None, None] - 2, 2),
    "searchsorted": lambda h: h.gather(1, torch.searchsorted(h[:, :8].exp().cumsum(1), 5 * h[:, 8:])),
    "searchsorted with ties": lambda h: h[:, :4] * torch.searchsorted(h.relu().cumsum(1), h[:, :4] * 0, right=True),
    "both ends of a bin": lambda h: h.expand(2, -1, -1).gather(2, _ends(h[:, :1], h)).prod(0),
    "any and all": lambda h: h * (h > 1).any(1, keepdim=True) + (h > -1).all(1)[:, None],
    "cosine_similarity": lambda h: F.cosine_similarity(grid(h), grid(h)[:, :1].relu(), 2, eps=0.1),
    "pairwise_distance": lambda h: F.pairwise_distance(grid(h), grid(h).flip(1) * 2),
    "a straight-through choice": _straight_through,
    "scatter_add": lambda h: h.scatter_add(1, (3 * h[:, :5]).long().clamp(0, 3), h[:, 7:].exp()),
    "scatter": lambda h: grid(h).scatter(1, grid(h).argmin(1, keepdim=True), grid(h)[:, :1].sin()),
    "special functions": lambda h: torch.atan2(h, h.flip(1)) + h.sigmoid().logit(0.2) + (5 * h) % 1.5,
    "nan_to_num": lambda h: h * h.detach().log().nan_to_num(2.0) + h.where(h.detach().sqrt().isfinite(), 0.5),
    "small products": lambda h: torch.bmm(grid(h), grid(h).mT),
    "a dueling head": lambda h: h[:, :1] + h[:, 1:] - h[:, 1:].mean(1, keepdim=True),
}


@variants(REARRANGING | REDUCING, WHOLE)
def along_a_row(function):
    return Between(lambda net, h, x, label: function(h)), inputs()


def _mixture(net, h, x, label):
    parts = D.Normal(h[:, :4], F.softplus(h[:, 4:8]), **PLAIN)
    return -D.MixtureSameFamily(D.Categorical(logits=h[:, 8:], **PLAIN), parts, **PLAIN).log_prob(x[:, 0]).mean()


def _policy_loss(net, h, x, label):
    policy = D.Categorical(logits=h, **PLAIN)
    return -(policy.log_prob(label) * x[:, 0]).mean() - 0.01 * policy.entropy().mean()


def _gaussian_loss(net, h, x, label):
    policy = D.Independent(D.Normal(h[:, :6], net.vector[:6].exp(), **PLAIN), 1, **PLAIN)
    return -(policy.log_prob(x).exp() * x[:, 0]).mean() - net.scalar.exp() * policy.entropy().mean()


def _focal_loss(net, h, x, label):
    loss = F.cross_entropy(h, label, reduction="none")
    return ((1 - torch.exp(-loss)) ** 2 * loss).mean()


def _target_for_one_action(net, h, x, label):
    target = h.detach().clone()
    target[range(len(h)), label] = x[:, 0]
    return F.mse_loss(h, target)


def _merged(net, h, x, label):
    y, order = h.new_empty(h.shape), net.order
    y[..., order[:6]] = x.tanh()
    y[..., order[6:]] = h[..., order[6:]].exp()
    return y


WITH_MORE = {
    "assignments by an index": _merged,
    "an expectation for each component": lambda net, h, x, label: (grid(h).softmax(2) * net.weights[:4]).sum(2),
    "a layer on each component": lambda net, h, x, label: (
        (grid(h).tanh() @ net.vector[:8].view(4, 2)).exp() + h[:, :1, None]
    ),
    "bucketize": lambda net, h, x, label: h.gather(1, torch.bucketize(x + h[:, :6], net.edges)),
    "poisson_nll_loss": lambda net, h, x, label: F.poisson_nll_loss(h[:, :6], x.abs()),
    "margin_ranking_loss": lambda net, h, x, label: F.margin_ranking_loss(h[:, 0], h[:, 1], x[:, 0].sign(), 0.3),
    "group_norm": lambda net, h, x, label: F.group_norm(h, 3, net.vector, net.weights),
    "a fixed permutation": lambda net, h, x, label: h[:, net.order].tanh(),
    "index_select": lambda net, h, x, label: h.index_select(1, net.order[:5].clamp(0, 8)),
    "radial bases": lambda net, h, x, label: torch.exp(-((h[..., None] - net.vector[:5]) ** 2)),
    "a softmax of parameters": lambda net, h, x, label: h * net.vector.softmax(0),
    "a broadcast input": lambda net, h, x, label: grid(h) * x[:, None, :4],
    "one-hot labels": lambda net, h, x, label: torch.cat([h, F.one_hot(label, 4).float()], 1),
    "a label as a number": lambda net, h, x, label: h * label[:, None] + (label[:, None] == 2),
    "a Q value": lambda net, h, x, label: F.smooth_l1_loss(h.gather(1, label[:, None]).squeeze(1), x[:, 0]),
    "a Q value by index": lambda net, h, x, label: F.huber_loss(
        h[torch.arange(len(h), device=h.device), label], x[:, 0]
    ),
    "a Q value by range": lambda net, h, x, label: F.mse_loss(h[range(len(h)), label], x[:, 0]),
    "a target for one action": _target_for_one_action,
    "a Q distribution": lambda net, h, x, label: h.view(-1, 4, 3)[torch.arange(len(h), device=h.device), label].exp(),
    "a permutation of components": lambda net, h, x, label: grid(h)[..., net.order[:3].clamp(-4, 3)],
    "a value for each row": lambda net, h, x, label: (h.square().sum(1) + x[:, 0]).log1p().abs().sum(0, keepdim=True),
    "accuracy": lambda net, h, x, label: (F.cross_entropy(h, label), (h.argmax(1) == label).float().mean()),
    "a masked mean": lambda net, h, x, label: (h.logsumexp(1) * (label > 0)).sum() / (label > 0).sum(),
    "nll_loss": lambda net, h, x, label: F.nll_loss(h.log_softmax(1), label, net.weights, ignore_index=1),
    "kl_div": lambda net, h, x, label: F.kl_div(h[:, :6].log_softmax(1), x.softmax(1), reduction="batchmean"),
    "classes in the middle": lambda net, h, x, label: F.cross_entropy(grid(h).mT, (x[:, :3] > 0).long()),
    "a focal loss": _focal_loss,
    "a categorical policy": _policy_loss,
    "a Gaussian policy": _gaussian_loss,
    "a mixture": _mixture,
    "Bernoulli": lambda net, h, x, label: D.Bernoulli(logits=h, **PLAIN).entropy().sum(1).exp().mean(),
    "Laplace": lambda net, h, x, label: D.Laplace(h[:, :6], h[:, 6:].exp(), **PLAIN).log_prob(x).sum(1),
}


@variants(WITH_MORE, WHOLE, one_in=2)
def with_other_tensors(body):
    return Between(body), inputs()


DISTRIBUTIONS = {
    "Beta": lambda a, b: D.Beta(a, b, **PLAIN),
    "Gamma": lambda a, b: D.Gamma(a, b, **PLAIN),
    "Dirichlet": lambda a, b: D.Dirichlet(a + b, **PLAIN),
    "StudentT": lambda a, b: D.StudentT(a + 2, a - b, b, **PLAIN),
    "Poisson": lambda a, b: D.Poisson(a * b, **PLAIN),
    "NegativeBinomial": lambda a, b: D.NegativeBinomial(a, logits=b, **PLAIN),
    "Gumbel": lambda a, b: D.Gumbel(a, b, **PLAIN),
}


@variants({name: entry(name) for name in DISTRIBUTIONS}, WHOLE, one_in=2)
def distribution(name):
    def body(net, h, x, label):
        found = DISTRIBUTIONS[name](*(F.softplus(h) + 0.5).chunk(2, 1))
        loss = -found.log_prob(x.sigmoid()).mean()
        return loss if name in ("Poisson", "NegativeBinomial") else loss - 0.1 * found.entropy().mean()

    return Between(body), inputs()


@variants(
    {
        f"{reduction}, {name}": entry(reduction, settings)
        for reduction in ("mean", "sum", "none")
        for name, settings in {
            "plain": {},
            "ignored": {"ignore_index": 2},
            "weighted": {"weight": True, "ignore_index": 0},
            "smoothed": {"label_smoothing": 0.1},
            "all of them": {"weight": True, "ignore_index": 3, "label_smoothing": 0.2},
            "soft": {"soft": True},
            "soft and weighted": {"soft": True, "weight": True, "label_smoothing": 0.2},
        }.items()
    },
    WHOLE,
)
def cross_entropy(reduction, settings):
    def body(net, h, x, label):
        target = x.repeat(1, 2).softmax(1) if settings.get("soft") else label
        others = {name: value for name, value in settings.items() if name not in ("soft", "weight")}
        return F.cross_entropy(
            h, target, net.weights if settings.get("weight") else None, reduction=reduction, **others
        )

    return Between(body), inputs()


class Encoded(nn.Module):
    def __init__(self, encode):
        super().__init__()
        self.encode, self.bands, self.mixing = encode, nn.Buffer(2.0 ** torch.arange(4)), nn.Buffer(torch.randn(3, 8))
        width = encode(self, torch.ones(2, 3)).shape[1]
        self.layers = nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, 2))

    def forward(self, x):
        return self.layers(self.encode(self, x))


def _both_waves(angle):
    return torch.cat([angle.sin(), angle.cos()], -1)


ENCODINGS = {
    "a list of frequencies": lambda net, x: torch.cat([x, *(_both_waves(2.0**i * x) for i in range(5))], -1),
    "a buffer of frequencies": lambda net, x: _both_waves(x[..., None] * net.bands).flatten(1),
    "Fourier features": lambda net, x: _both_waves(6.28 * x @ net.mixing),
    "radial bases": lambda net, x: torch.exp(-((x[..., None] - net.bands) ** 2)).flatten(1),
    "normalised inputs": lambda net, x: ((x - net.bands[:3]) / net.bands[1:]).clamp(-5, 5),
    "unit vectors": lambda net, x: F.normalize(x),
}


@variants(ENCODINGS, WHOLE, one_in=2)
def encoding(encode):
    return Encoded(encode), (torch.randn(21, 3),)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(6, 3)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 4)) for _ in range(3))

    def forward(self, x):
        return torch.einsum("be,bed->bd", self.gate(x).softmax(-1), torch.stack([f(x) for f in self.experts], 1))


@variant(*WHOLE, never("fusion::attention_forward"))
def a_mixture_of_experts():
    return Experts(), (torch.randn(21, 6),)


class Masked(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.mask = nn.Buffer(torch.ones(outputs, inputs).tril())

    def forward(self, x):
        return F.linear(x, self.mask * self.weight, self.bias)


class Factored(nn.Linear):
    """As in LoRA, and in Glow's invertible layers."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.down, self.up = nn.Parameter(torch.randn(2, inputs) / 3), nn.Parameter(torch.randn(outputs, 2) / 3)

    def forward(self, x):
        return x @ (self.weight + self.up @ self.down).T + self.bias


COMPUTED_WEIGHTS = {
    "a mask": Masked,
    "a product": Factored,
    "weight_norm": lambda *widths: parametrizations.weight_norm(nn.Linear(*widths)),
    "spectral_norm": lambda *widths: parametrizations.spectral_norm(nn.Linear(*widths)),
}


def _has_one_network(outcome):
    assert [x.summary for x in outcome.report.matches if "21 rows" in x.summary] == ["3 layers, 6 → 9 → 9 → 4, 21 rows"]


@variants(COMPUTED_WEIGHTS, _has_one_network)
def computed_weights(layer):
    return nn.Sequential(layer(6, 9), nn.Tanh(), layer(9, 9), nn.Tanh(), layer(9, 4)), (torch.randn(21, 6),)


def _with_a_target(net, h, x, label):
    value = h.tanh().sum(1)
    with torch.no_grad():
        target = x.sort().values[:, 0]
    return F.mse_loss(value, target)


@variant(runs(LINEAR, 1), never("aten::mse_loss"))
def a_target_without_gradients_before_the_loss():
    return Between(_with_a_target), inputs()


def _with_statistics(net, h, x, label):
    ratio = (h.log_softmax(1)[:, 0] - x[:, 0]).exp()
    with torch.no_grad():
        divergence, clipped = (ratio - 1 - ratio.log()).mean(), ((ratio - 1).abs() > 0.2).float().mean()
    return (ratio * x[:, 1]).mean(), divergence, clipped


@variant(WHOLE)
def statistics_without_gradients_before_the_loss():
    return Between(_with_statistics), inputs()


@variants({"no_grad": _with_statistics, "a lazy property": _policy_loss}, WHOLE, grad=False, one_in=1)
def switches_of_grad_mode_at_inference(body):
    return Between(body), inputs()


@variant(runs(LINEAR, 1), runs("aten::_foreach_mul", 1))
def many_masks_in_one_call():
    layers = [Masked(6, 9), nn.Tanh(), Masked(9, 9), nn.Tanh(), Masked(9, 7), nn.Tanh(), Masked(7, 4)]
    return nn.Sequential(*layers), (torch.randn(21, 6),)


SIAMESE = {
    "preferences": lambda a, b, c: -F.logsigmoid(a - b).mean(),
    "a triplet loss": F.triplet_margin_loss,
    "a triplet loss that swaps": lambda *x: F.triplet_margin_loss(*x, margin=0.2, p=1, swap=True, reduction="none"),
    "a cosine loss": lambda a, b, c: F.cosine_embedding_loss(a, b, c[:, 0].sign().detach(), margin=0.1),
}


@variants(SIAMESE, WHOLE, one_in=2)
def one_network_on_several_inputs(loss):
    def body(net, *given):
        return loss(*(net.second(net.first(x).tanh()) for x in given))

    return Net(body), tuple(torch.randn(3, 7, 6))


class Ensemble(nn.Module):
    """Five networks whose weights are stacked as [networks, inputs, outputs]."""

    def __init__(self, layer, end):
        super().__init__()
        self.layer, self.end, self.scale = layer, end, nn.Parameter(torch.tensor(0.7))
        shapes = (6, 20), (20, 7), (7, 1)
        self.weights = nn.ParameterList(torch.randn(5, *shape) / shape[0] ** 0.5 for shape in shapes)
        self.biases = nn.ParameterList(torch.randn(5, 1, shape[1]) for shape in shapes)

    def forward(self, x, target):
        h = self.layer(x.expand(5, -1, -1), self.weights[0], self.biases[0]).tanh()
        h = self.layer(h, self.weights[1], self.biases[1])
        return self.end(self, h, target)


def _values(net, h):
    return net.layer(F.layer_norm(h, [7]).relu(), net.weights[2], net.biases[2]).squeeze(-1)


LAYERS = {
    "baddbmm": lambda x, weight, bias: torch.baddbmm(bias, x, weight),
    "@": lambda x, weight, bias: x @ weight + bias,
    "einsum": lambda x, weight, bias: torch.einsum("nri,nio->nro", x, weight) + bias,
    "a shared bias": lambda x, weight, bias: torch.bmm(x, weight) + bias[0],
}
ENDS = {
    "values": lambda net, h, target: _values(net, h),
    "a loss": lambda net, h, target: net.scale * (_values(net, h) - target).square().mean(1).sum(),
    "a Gaussian": lambda net, h, target: (h[..., :3] * net.scale, h[..., 3:].logsumexp(-1) * target),
}


@variants(
    {
        f"{layer}, {end}, {'own' if networks else 'shared'} inputs": entry(LAYERS[layer], ENDS[end], networks)
        for layer in LAYERS
        for end in ENDS
        for networks in [(), (5,)]
    },
    WHOLE,
)
def ensemble(layer, end, networks):
    return Ensemble(layer, end), (torch.randn(*networks, 21, 6), torch.randn(*networks, 21))
