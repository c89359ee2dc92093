"""Ways in which people write self-attention over two to eight tokens."""

import math

import torch
import torch.nn.functional as F
from casebook import case, entry, variant, variants
from expectations import CORE, ENCODER, attention_ops, never, runs
from scaffolds import Function, Model, encoder, qkv, sdpa, through
from torch import nn

from fusion_backend.bench.workloads import ConvViT


class TwoModalities(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.from_image = nn.Linear(20, width)
        self.from_text = nn.Linear(12, width)
        self.mix = nn.TransformerEncoderLayer(width, 6, 96, dropout=0.0, batch_first=True)

    def forward(self, image, text):
        pair = torch.stack([self.from_image(image), self.from_text(text)], dim=1)
        return self.mix(pair).mean(dim=1)


@case(fuses="attention")
def post_norm_layer_over_two_modalities():
    """Two feature vectors are stacked as tokens for a post-norm layer with six heads."""
    return TwoModalities(), (torch.randn(5, 20), torch.randn(5, 12))


class PixelsAsTokens(nn.Module):
    def __init__(self, channels=32):
        super().__init__()
        self.attend = nn.MultiheadAttention(channels, 4)
        self.norm = nn.LayerNorm(channels)

    def forward(self, maps):
        pixels = maps.flatten(2).permute(2, 0, 1)
        mixed, _ = self.attend(pixels, pixels, pixels)
        return self.norm(mixed + pixels).permute(1, 2, 0).reshape(maps.shape)


@case(fuses="attention")
def multihead_attention_with_weights_discarded():
    """The pixels of a 2x2 map are the tokens; the weights are computed by default and dropped."""
    return PixelsAsTokens(), (torch.randn(3, 32, 2, 2),)


class ResidualMultihead(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attend = nn.MultiheadAttention(width, 2, batch_first=True)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.attend(normed, normed, normed, need_weights=False)[0]


@case(fuses="attention")
def multihead_attention_without_weights():
    """A batch-first nn.MultiheadAttention is told not to return its weights."""
    return ResidualMultihead(), (torch.randn(5, 2, 64),)


class PackedSdpa(nn.Module):
    def __init__(self, width=48, heads=3):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.packed = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)

    def forward(self, x):
        batch, tokens, _ = x.shape
        packed = self.packed(self.norm(x)).reshape(batch, tokens, 3, self.heads, -1)
        mixed = F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4).unbind(0))
        return x + self.merge(mixed.transpose(1, 2).reshape(x.shape))


@case(fuses="attention")
def packed_projection_with_sdpa():
    """One projection is reshaped to five axes, permuted and unbound for SDPA with three heads."""
    return PackedSdpa(), (torch.randn(4, 2, 48),)


class PackedByHand(nn.Module):
    def __init__(self, width=32, heads=4):
        super().__init__()
        self.heads, self.factor = heads, (width // heads) ** -0.5
        self.packed = nn.Linear(width, 3 * width, bias=False)
        self.drop = nn.Dropout(0.0)
        self.merge = nn.Linear(width, width)

    def forward(self, x):
        parts = self.packed(x).reshape(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = (parts[0] @ parts[1].transpose(-2, -1)) * self.factor
        mixed = self.drop(scores.softmax(dim=-1)) @ parts[2]
        return self.merge(mixed.transpose(1, 2).reshape(x.shape))


@case(fuses="attention")
def packed_projection_indexed_and_written_out():
    """Q, K and V are picked by index, and five tokens' scores are scaled after the product."""
    return PackedByHand(), (torch.randn(3, 5, 32),)


class SeparateProjections(nn.Module):
    def __init__(self, width=64, heads=4):
        super().__init__()
        self.heads, self.size = heads, width // heads
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width, eps=1e-12)

    def by_head(self, x):
        return x.view(x.size(0), -1, self.heads, self.size).transpose(1, 2)

    def forward(self, x):
        q, k, v = (self.by_head(layer(x)) for layer in (self.query, self.key, self.value))
        weights = F.softmax(torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(self.size), dim=-1)
        mixed = torch.matmul(weights, v).transpose(1, 2).contiguous().view(x.shape)
        return self.norm(self.merge(mixed) + x)


@case(fuses="attention")
def three_linears_and_division_by_a_root():
    """Q, K and V have a layer each, and the scores are divided by the root of the head size."""
    return SeparateProjections(), (torch.randn(6, 2, 64),)


class SingleHead(nn.Module):
    def __init__(self, width=40):
        super().__init__()
        self.temperature = width**0.5
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.softmax = nn.Softmax(dim=2)

    def forward(self, x):
        q, k, v = self.query(x), self.key(x), self.value(x)
        return torch.bmm(self.softmax(torch.bmm(q, k.transpose(1, 2)) / self.temperature), v)


@case(fuses="attention")
def single_head_with_bmm():
    """There is no head axis and no output projection, only two bmm calls around a softmax."""
    return SingleHead(), (torch.randn(6, 2, 40),)


class InterleavedHeads(nn.Module):
    def __init__(self, width=32, heads=4):
        super().__init__()
        self.heads = heads
        self.packed = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)

    def forward(self, x):
        per_head = self.packed(x).reshape(*x.shape[:2], self.heads, -1).permute(0, 2, 1, 3)
        q, k, v = per_head.chunk(3, dim=-1)
        scores = torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(q.size(-1))
        mixed = torch.matmul(F.softmax(scores, dim=-1), v)
        return self.merge(mixed.permute(0, 2, 1, 3).reshape(x.shape))


@case(fuses="attention")
def projection_grouped_by_head():
    """The packed features are cut into heads first, and each head into its Q, K and V."""
    return InterleavedHeads(), (torch.randn(5, 2, 32),)


def shifted_softmax(x, largest):
    powers = (x - largest).exp()
    return powers / powers.sum(-1, keepdim=True)


def merged_heads(q, k, v):
    weights = torch.baddbmm(q.new_zeros(1), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=0.3).softmax(2)
    return torch.bmm(weights, v.flatten(0, 1)).view_as(q)


def filled_in_place(q, k, v):
    scores = q @ k.mT
    scores.div_(3).masked_fill_(torch.ones(3, 5, dtype=torch.bool, device=q.device).triu(1), -1e9)
    return scores.softmax(-1) @ v


CORES = {
    "einsum": lambda q, k, v: torch.einsum("bhij,bhjd->bihd", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
    "broadcast": lambda q, k, v: (
        (q[..., None, :] * k[:, :, None]).mean(-1).softmax(-1)[..., None] * v[:, :, None]
    ).sum(-2),
    "transposed": lambda q, k, v: (v.mT @ (k @ q.mT / 3).softmax(-2)).mT,
    "both scaled": lambda q, k, v: ((q * 8**-0.25) @ (k / 8**0.25).mT).softmax(-1) @ v,
    "amax": lambda q, k, v: shifted_softmax(s := q @ k.mT, s.amax(-1, keepdim=True).detach()) @ v,
    "max": lambda q, k, v: shifted_softmax(s := q @ k.mT, s.max(-1, keepdim=True).values) @ v,
    "shifted first": lambda q, k, v: ((s := q @ k.mT) - s.amax(-1, keepdim=True).detach()).softmax(-1) @ v,
    "float64 mask": lambda q, k, v: (q @ k.mT).masked_fill(k[:, :, None, :, 0].double() > 1.5, -1e4).softmax(-1) @ v,
    "unshifted": lambda q, k, v: shifted_softmax(q @ k.mT, 0) @ v,
    "capped": lambda q, k, v: (5 * torch.tanh(q @ k.mT / 5)).softmax(-1) @ v,
    "merged heads": merged_heads,
    "filled in place": filled_in_place,
    "causal": lambda q, k, v: sdpa(q, k, v, is_causal=True),
    "one causal query": lambda q, k, v: sdpa(q[:, :, :1], k, v, is_causal=True),
    "one key": lambda q, k, v: sdpa(q, k[:, :, :1], v[:, :, :1]) + k.sum(),
    "grouped": lambda q, k, v: sdpa(q, k[:, :2], v[:, 2:], enable_gqa=True),
    "repeated heads": lambda q, k, v: sdpa(
        q, *(x[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    ),
    "shared keys": lambda q, k, v: (q @ k[0, 0].T).softmax(-1) @ v[0, 0],
    "stepped slices": lambda q, k, v: sdpa(q[..., ::2], k[:, :, 1:, 1::2], v[:, :, -4:, 3:6]),
    "one head": lambda q, k, v: sdpa(q[0, 0], k[0, 0], v[0, 0]),
    "last query": lambda q, k, v: sdpa(q, k, v, is_causal=True)[:, :, -1],
    "computed mask": lambda q, k, v: sdpa(q, k, v, (k[..., 0] > -1)[:, :, None] | (q[..., :1] > 0)),
    "bias from the keys": lambda q, k, v: (q @ k.mT + k.square().sum(-1)[:, :, None]).softmax(-1) @ v,
    "detached scores": lambda q, k, v: (q @ k.mT).detach().softmax(-1) @ v,
    "weights returned": lambda q, k, v: ((p := (q @ k.mT).softmax(-1)) @ v, p.mean(1)),
    "written to afterwards": lambda q, k, v: (q @ k.mT).softmax(-1).matmul(v).transpose(1, 2).add_(1),
}


@variants(CORES, attention_ops(cores=1))
def core(function):
    return Function(function), qkv()


@variant(attention_ops(cores=1))
def learned_bias_and_temperature():
    model = Model(
        lambda self, q, k, v: (q @ k.mT * self.temperature.exp() + self.bias).softmax(-1) @ v,
        temperature=nn.Parameter(-torch.rand(4, 1, 1)),
        bias=nn.Parameter(torch.randn(4, 3, 5)),
    )
    return model, qkv()


@variant(attention_ops(cores=1))
def softmax_in_float32_between_half_precision_products():
    model = Function(lambda q, k, v: F.softmax(q @ k.mT / 3, -1, dtype=torch.float32).to(v.dtype) @ v)
    return model, [x.bfloat16() for x in qkv()]


@variants({"without weights": False, "with weights": True}, attention_ops(cores=1), never("aten::clone"))
def cross_attention_with_both_masks(weights):
    def attend(self, x, memory, padding, mask):
        outputs = self.attend(x, memory, memory, padding, need_weights=weights, attn_mask=mask)
        return outputs if weights else outputs[0]

    padding = torch.zeros(6, 5).masked_fill(torch.arange(5) > torch.arange(6)[:, None], -math.inf)
    inputs = torch.randn(3, 6, 32), torch.randn(5, 6, 32), padding, torch.randn(3, 5)
    return Model(attend, attend=nn.MultiheadAttention(32, 4)), inputs


@variant(attention_ops(cores=1))
def learned_queries_repeated_before_their_projection():
    model = Model(
        lambda self, x: self.pool(self.seeds.repeat(len(x), 1, 1), x, x, need_weights=False)[0],
        pool=nn.MultiheadAttention(16, 2, batch_first=True),
        seeds=nn.Parameter(torch.randn(1, 2, 16)),
    )
    return model, [torch.randn(3, 5, 16)]


ONE_STACK = attention_ops(stacks=1)
LAYER_OPTIONS = {
    "default": {},
    "pre-norm": {"norm_first": True, "activation": "gelu", "layer_norm_eps": 0.1},
    "sequence first, no biases": {"batch_first": False, "bias": False},
}


@variants(
    {
        f"{name}, {mode}": entry(options, mode == "train", grad=mode != "fast path")
        for name, options in LAYER_OPTIONS.items()
        for mode in ("train", "eval", "fast path")
    },
    ONE_STACK,
    never("aten::clone", "aten::addmm", "fusion::linear_forward"),
)
def encoder_layers(options, training):
    return Model(through, layers=encoder(**options)).train(training), [torch.randn(3, 5, 32)]


EVAL_MODES = {"fast path": False, "eval": True}  # whether there are gradients


@variants(
    {
        f"{kind}, {mode}": entry(kind, grad, grad=grad)
        for kind in ("padding", "causal", "both", "finite")
        for mode, grad in EVAL_MODES.items()
    },
    ONE_STACK,
)
def masks_in_a_stack(kind, grad):
    padding, causal = torch.arange(5) > torch.tensor([[4], [0], [2]]), torch.ones(5, 5).triu(1).bool()
    masks = {"padding": (None, padding), "causal": (causal,), "both": (causal, padding), "finite": (-0.5 * causal,)}
    given = [mask for mask in masks[kind] if mask is not None]
    model = Model(lambda self, x, *rest: through(self, x, *[None] * (kind == "padding"), *rest), layers=encoder())
    if grad and kind == "finite":  # as an input, it would need a gradient
        model.register_buffer("mask", given.pop())
        model.body = lambda self, x: through(self, x, self.mask)
    return model.eval(), [torch.randn(3, 5, 32), *given]


@variant(ONE_STACK, grad=False)
def sequence_that_is_all_padding_on_the_fast_path():
    model = Model(lambda self, x, padding: through(self, x, None, padding), layers=encoder()).eval()
    return model, [torch.randn(3, 5, 32), torch.arange(5) > torch.tensor([[4], [-1], [2]])]


@variants([(1, 1, 32), (1, 4, 32), (4, 1, 32), (4, 32), (4, 4, 32), (32, 32, 32)], ONE_STACK)
def sizes_of_one_and_equal_sizes(shape):
    return Model(through, layers=encoder(heads=4, hidden=32)), [torch.randn(shape)]


class Block(nn.Module):
    """Pre-norm, with a weight for each of q, k and v, and weights that are stored as [inputs, outputs]."""

    def __init__(self, width=24, heads=3):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=i != 1) for i in range(4))
        self.up, self.down = (nn.Parameter(torch.randn(shape) / 5) for shape in ((width, 40), (40, width)))
        self.shift = nn.Parameter(torch.randn(width))

    def forward(self, x):
        q, k, v = (
            layer(self.norms[0](x)).unflatten(-1, (self.heads, -1)).transpose(-2, -3)
            for layer in (self.q, self.k, self.v)
        )
        x = self.out(sdpa(q, k, v, is_causal=True).transpose(-2, -3).flatten(-2)) + x
        h = self.norms[1](x) @ self.up
        return x + (h * torch.sigmoid(1.702 * h)) @ self.down + self.shift


@variants([(3, 4, 24), (2, 3, 4, 24)], ONE_STACK)
def blocks_written_by_hand(shape):
    return Model(through, layers=nn.ModuleList([Block(), Block()])), [torch.randn(shape)]


class GatedBlock(Block):
    def __init__(self, hidden):
        super().__init__()
        self.hidden, self.both, self.gate = hidden, nn.Linear(24, 80), nn.Linear(24, 40, bias=False)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (self.heads, -1)).transpose(-2, -3) for layer in (self.q, self.k, self.v))
        x = self.norms[0](x + self.out(sdpa(q, k, v).transpose(-2, -3).flatten(-2)))
        return x + self.hidden(self, self.norms[1](x)) @ self.down


GATES = {
    "GEGLU": lambda self, x: (h := self.both(x).chunk(2, -1))[0] * F.gelu(h[1]),
    "ReGLU": lambda self, x: (h := self.both(x).unflatten(-1, (2, 40)))[..., 0, :].relu() * h[..., 1, :],
    "interleaved": lambda self, x: (h := self.both(x))[..., ::2] * F.silu(h[..., 1::2]),
    "two layers": lambda self, x: F.silu(self.gate(x)) * F.linear(x, self.both.weight[:40], self.both.bias[40:]),
}


@variants(GATES, ONE_STACK, never("fusion::linear_forward"))
def gated_blocks(gate):
    return Model(through, layers=nn.ModuleList(GatedBlock(gate) for _ in range(2))), [torch.randn(3, 4, 24)]


FINAL_NORMS = {
    "of all tokens": lambda norm, x: norm(x),
    "then one token": lambda norm, x: norm(x)[:, 0],
    "of a sum of tokens": lambda norm, x: norm(x[:, 0] + x[:, 1]),
}


@variants(FINAL_NORMS, runs(ENCODER, 1), never(CORE, "aten::addmm", "fusion::linear_forward"))
def norm_behind_a_pre_norm_stack(end):
    model = Model(
        lambda self, x: end(self.norm, through(self, x)), layers=encoder(norm_first=True), norm=nn.LayerNorm(32)
    )
    return model, [torch.randn(3, 4, 32)]


@variant(ONE_STACK)
def one_layer_used_three_times():
    return Model(through, layers=nn.ModuleList([*encoder(1)] * 3)), [torch.randn(3, 2, 32)]


@variant(ONE_STACK)
def frozen_layers():
    model = Model(through, layers=encoder())
    model.layers[1].requires_grad_(False)
    model.layers[0].self_attn.in_proj_weight.requires_grad_(False)
    return model, [torch.randn(3, 2, 32)]


VIEWS = {
    "last token": lambda x: x[:, -1],
    "some tokens": lambda x: x[:, 1:3],
    "one sequence": lambda x: x[1],
    "flattened": lambda x: x.flatten(1),
    "two tokens": lambda x: (x[:, 0], x[:, 2]),
}


@variants(VIEWS, ONE_STACK)
def view_of_the_output(pick):
    return Model(lambda self, x: pick(through(self, x)), layers=encoder()), [torch.randn(3, 4, 32)]


@variants({"dynamic": entry(3, expects=attention_ops(cores=1, norms=1), dynamic=True), "empty": 0})
def batch_that_changes_or_is_empty(batch):
    return Model(through, layers=encoder(1)), [torch.randn(batch, 4, 32)]


NORMS = {
    "over two dims": lambda self, a, b: F.layer_norm(a + b, a.shape[1:]),
    "in place": lambda self, a, b: self.norm(a.clone().add_(b)),
    "sum returned": lambda self, a, b: (self.norm(total := a + b[:, :1]), total),
    "channels first": lambda self, a, b: F.layer_norm((a + b).mT, a.shape[1:2], eps=0.5).mT,
    "the same twice": lambda self, a, b: self.norm(a + a) * b,
}


@variants(NORMS, attention_ops(norms=1))
def residual_norm(body):
    return Model(body, norm=nn.LayerNorm(20)), [torch.randn(4, 6, 20), torch.randn(4, 6, 20)]


@variants(
    {
        f"{op}, {mode}": entry(batch, grad, expects=runs(f"fusion::attention_patches_{op}"), grad=grad)
        for op, batch in (("convolution", 2), ("transpose", 50))
        for mode, grad in (("infer", False), ("train", True))
    },
    ONE_STACK,
    never("aten::clone", "aten::cat", "aten::convolution", "aten::addmm"),
)
def conv_vit(batch, training):
    return ConvViT(10, 64, 2, 2, 4, 8).train(training), [torch.rand(batch, 3, 8, 8)]


@variants(
    {
        f"{layout}, batch of {batch}": entry(layout, batch)
        for layout in ("flattened channels last", "channels-last model", "no biases")
        for batch in (1, 40)
    },
    attention_ops(),
    runs(".*attention_patches.*"),
)
def patch_projection(layout, batch):
    def project(self, x):
        maps = self.patches(x)
        return self.project((maps.permute(0, 2, 3, 1) if layout.startswith("flattened") else maps).flatten(1))

    biased, x = layout != "no biases", torch.randn(batch, 2, 6, 6)
    model = Model(project, patches=nn.Conv2d(2, 20, (2, 3), (2, 3), bias=biased), project=nn.Linear(120, 7, biased))
    if layout == "channels-last model":
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    return model, [x]
