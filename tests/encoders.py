"""Random inputs for the attention ops, what they should give, and the launches that a GPU would make for them."""

import math

import torch
import torch.nn.functional as F
from fusion_patterns.attention import patch_kernels, stack_reference
from fusion_patterns.attention.heads import Heads, Place
from fusion_patterns.attention.rotation import Rotation
from fusion_patterns.attention.scores import Scores
from fusion_patterns.attention.stack import Stack, Sublayer, Tensors
from support import launches_on

from fusion_backend.pattern import Expression

SCORES = {
    "scaled": "(product, query, key) t0 = mul(product, 0.3); return t0",
    "causal": "(product, query, key) t0 = le(key, query); t1 = where(t0, product, -inf); return t1",
    "masked": "(product, query, key, a0) t0 = mul(product, 0.3); t1 = where(a0, t0, -inf); return t1",
    "biased": "(product, query, key, a0, a1) t0 = tanh(product); t1 = mul(t0, a0); t2 = add(t1, a1); return t2",
}
# It treats q and k differently, so that a mix-up shows.
ROTATION = Expression.parse(
    "(q0, q1, k0, k1, a0, a1) t0 = mul(q0, a0); t1 = mul(q1, a1); t2 = sub(t0, t1); t3 = mul(q1, a0); "
    "t4 = mul(q0, a1); t5 = add(t3, t4); t6 = mul(k0, a1); t7 = add(t6, k1); t8 = mul(k1, a0); t9 = sub(t8, k0); "
    "return t2, t5, t7, t9"
)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def make_scores(name="scaled", softmax="plain", dtype=torch.float32):
    return Scores(softmax, name_of(dtype), Expression.parse(SCORES[name]))


def dropped(x, noise, probability):
    return x * (noise >= probability) / (1 - probability) if probability else x


def exact_attention(scores, q, k, v, operands, noise=None):
    """The output and the weights, in float64."""
    query, key = (torch.arange(x.shape[-2], dtype=torch.float64, device=x.device) for x in (q, k))
    (x,) = scores.function(q.double() @ k.double().mT, query[:, None], key, *(x.double() for x in operands))
    weights = torch.ops.aten._safe_softmax(x, -1) if scores.softmax == "safe" else x.softmax(-1)
    weights = dropped(weights, noise, scores.dropout)
    return weights @ v.double(), weights


class Encoder:
    """`packing` says how q, k and v share weights: "packed", "interleaved" or "separate". So does `gate`.

    `shared` heads have one k and v. `rotation` has a `Rotation`'s pairs and layout.
    """

    def __init__(
        self,
        shape,
        heads=4,
        hidden=48,
        layers=2,
        *,
        size=None,
        norm="after",
        activation="gelu",
        packing="packed",
        scores="scaled",
        precision="float32",
        dtype=torch.float32,
        pieces=None,
        picked=None,
        biased=True,
        gate=None,
        dropout=0.0,
        centres=True,
        gain_offset=0.0,
        shared=1,
        rotation=None,
        layout=lambda x: x,
        device="cpu",
    ):
        batch, tokens, width = shape
        size = size or width // heads
        mixed, half = heads * size, precision if "16" in precision else "float32"

        def random(*sizes, scale=1.0, around=0.0):
            return layout((around + scale * torch.randn(sizes, device=device)).to(dtype)).requires_grad_()

        def tensors(expanded, middle, operands=()):
            vectors = [random(width, scale=0.3, around=around) if biased else None for around in (0.0, 1.0, 0.0)]
            return Tensors(
                [random(rows, width, scale=width**-0.5) for rows in expanded],
                [random(rows, scale=0.3) if biased and i != 1 else None for i, rows in enumerate(expanded)],
                random(width, middle, scale=middle**-0.5),
                *(vectors if norm != "nowhere" else [vectors[0], None, None]),
                operands,
            )

        own, keys = shared * size, mixed // shared  # the rows of q in a group, and those of k in all
        places, expanded = {
            "packed": ([(0, 0, own), (0, mixed, size), (0, mixed + keys, size)], [mixed + 2 * keys]),
            "interleaved": ([(0, start, own + 2 * size) for start in (0, own, own + size)], [mixed + 2 * keys]),
            "separate": ([(0, 0, own), (1, 0, size), (2, 0, size)], [mixed, keys, keys]),
        }[packing]
        places = Place(*places[0], size * (shared > 1)), *(Place(*x) for x in places[1:])
        function = make_scores(scores)._replace(precision=half, dropout=dropout)
        middles = [Heads(heads, size, function, places, shared, rotation and Rotation(*rotation, ROTATION))]
        shapes = [(1, 1, tokens, rotation[0]), (batch, heads, tokens, rotation[0])] if rotation else []
        tables = [random(*shape, scale=0.7).detach() for shape in shapes]
        text = "(x, g) t0 = {}(g); t1 = mul(x, t0); return t1" if gate else "(x) t0 = {}(x); return t0"
        middles += [Expression.parse(text.format(activation))] * bool(hidden)
        inner = {None: [hidden], "packed": [2 * hidden], "separate": [hidden] * 2}[gate]
        self.seed = torch.randint(1 << 62, (), device=device) if dropout else None
        self.pieces = [random(1 if i == 0 and pieces else batch, n, width) for i, n in enumerate(pieces or [tokens])]
        lengths = tuple((x.shape[1], name_of(dtype)) for x in self.pieces)
        sublayers = tuple(
            Sublayer(norm, 1e-3, middle, dropout / 2, dropout / 3, centres, gain_offset) for middle in middles
        )
        self.stack = Stack(precision, sublayers, layers, lengths, name_of(dtype), picked)
        self.tensors = []
        for _ in range(layers):
            mask = (torch.rand(batch, heads, 1, tokens, device=device) < 0.7) | (
                torch.arange(tokens, device=device) < 1
            )
            self.tensors += [tensors(expanded, mixed, [mask] * (scores == "masked") + tables)]
            self.tensors += [tensors(inner, hidden)] if hidden else []

    @property
    def flat(self):
        return [x for each in self.tensors for x in each.flat()]

    @property
    def leaves(self):
        return [x for x in (*self.pieces, *self.flat) if x is not None and x.requires_grad]

    def fused(self):
        return [torch.ops.fusion.attention_encoder(self.pieces, self.flat, str(self.stack), self.seed)]

    def exact(self):
        x = torch.cat([piece.double().expand(len(self.pieces[-1]), -1, -1) for piece in self.pieces], 1)
        for i, (kind, each) in enumerate(zip(self.stack.all_sublayers, self.tensors)):
            sizes = enumerate(each.outer.shape[::-1] if self.seed is not None else ())
            noise = [stack_reference.draw(self.stack, i, j, self.seed, len(x), n).squeeze(1) for j, n in sizes]
            x = _exact_sublayer(kind, Tensors.of([t if t is None else t.double() for t in each.flat()]), x, *noise)
        return [x if self.stack.picked is None else x[:, self.stack.picked, None]]


def _exact_rotation(rotation, q, k, tables):
    """It gives the columns in another order, which the scores do not notice."""
    width = 2 * rotation.pairs
    pairs = [x[..., :width].unflatten(-1, (-1, 2) if rotation.interleaved else (2, -1)) for x in (q, k)]
    results = rotation.function(
        *(x for each in pairs for x in each.unbind(-1 if rotation.interleaved else -2)), *tables
    )
    return torch.cat([*results[:2], q[..., width:]], -1), torch.cat([*results[2:], k[..., width:]], -1)


def _exact_sublayer(kind, tensors, x, in_middle=None, at_output=None):
    def normed(x, where):
        if kind.norm != where:
            return x
        y = (F.layer_norm if kind.centres else F.rms_norm)(x, x.shape[-1:], eps=kind.eps)
        return y if tensors.norm_weight is None else y * (tensors.norm_weight + kind.gain_offset) + tensors.norm_bias

    expanded = [F.linear(normed(x, "before"), *pair) for pair in zip(tensors.inner, tensors.inner_biases)]
    if heads := kind.heads:
        head, column = torch.arange(heads.number, device=x.device)[:, None], torch.arange(heads.size, device=x.device)
        q, k, v = (
            expanded[i][..., start + head // heads.group * stride + head % heads.group * step + column].transpose(1, 2)
            for i, start, stride, step in heads.places
        )
        operands, tables = heads.split(tensors.operands)
        if heads.rotation:
            q, k = _exact_rotation(heads.rotation, q, k, tables)
        mixed = exact_attention(heads.scores, q, k, v, operands, in_middle)[0].transpose(1, 2).flatten(2)
    else:
        mixed = dropped(kind.middle(*torch.cat(expanded, 2).chunk(kind.parts, 2))[0], in_middle, kind.hidden_dropout)
    return normed(
        x + dropped(F.linear(mixed, tensors.outer, tensors.outer_bias), at_output, kind.output_dropout), "after"
    )


class Patches:
    def __init__(self, shape, window, channels, outputs, folds, dtype=torch.float32, biased=True, device="cpu"):
        def random(*sizes):
            return (torch.randn(sizes, device=device) / math.sqrt(sizes[-1])).to(dtype).requires_grad_()

        batch, planes, height, width = shape
        dims = (planes, False), (height // window, True), (window, False), (width // window, True), (window, False)
        self.shape, self.window, self.folds = shape, window, folds
        self.tiling = tiling = patch_kernels.Tiling(name_of(dtype), dims, channels, False)
        self.tensors = [
            random(batch, planes * height * width),
            random(channels, tiling.pixels),
            random(channels) if biased else None,
            random(outputs, channels * tiling.patches),
            random(outputs) if biased else None,
        ]
        self.leaves = [x for x in self.tensors if x is not None]

    def fused(self):
        return [torch.ops.fusion.attention_patches(*self.tensors, str(self.tiling), self.tiling.precision, self.folds)]

    def exact(self):
        x, weight, bias, projection, shift = (t if t is None else t.double() for t in self.tensors)
        weight = weight.view(len(weight), -1, self.window, self.window)
        return [F.linear(F.conv2d(x.view(self.shape), weight, bias, self.window).flatten(1), projection, shift)]


def planned_launches(gpu, call):
    """Without those that the linear family makes for it."""
    return [launch for launch in launches_on(gpu, call) if launch.kernel.name.startswith("attention")]
