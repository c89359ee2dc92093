"""Ways to write attention, encoder layers and what surrounds them. Each must agree with eager and run the fused op."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, check_agrees, compiled, forward_ops, ops_run, report_on
from torch import nn

from fusion_backend.bench.workloads import ConvViT

pytestmark = pytest.mark.sampled(4)

CORE, ENCODER, NORM = (f"fusion::attention{part}_forward" for part in ("", "_encoder", "_norm"))
UNFUSED = {"aten::_softmax", "aten::scaled_dot_product_attention", "aten::_transformer_encoder_layer_fwd"}


class Model(nn.Module):
    """Calls `function(self, *inputs)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        with torch.no_grad():
            for parameter in (x for x in self.parameters() if x.dim() == 1):
                parameter.add_(0.3 * torch.randn_like(parameter))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def check_runs(model, inputs, counts, grad=True, options=ALWAYS, **keywords):
    """`counts` says how often each of the family's ops runs in a forward pass."""
    check_agrees(model, inputs, grad, options, **keywords)
    with torch.set_grad_enabled(grad):
        names = forward_ops(model, inputs, options, dynamic=keywords.get("dynamic"))
    assert {name: names.count(name) for name in (CORE, ENCODER, NORM) if name in names} == counts
    assert UNFUSED.isdisjoint(names)
    return names


def reasons(model, inputs):
    return "\n".join(miss.reason for miss in report_on(model, inputs).misses if miss.family == "attention")


def qkv(queries=3, keys=5):
    return tuple(torch.randn(6, 4, count, 8) for count in (queries, keys, keys))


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


sdpa = F.scaled_dot_product_attention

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


@pytest.mark.parametrize("name", CORES)
def test_cores_fuse(name):
    check_runs(Model(lambda _, *inputs: CORES[name](*inputs)), qkv(), {CORE: 1})


def test_a_learned_bias_and_temperature_get_gradients():
    model = Model(
        lambda self, q, k, v: (q @ k.mT * self.temperature.exp() + self.bias).softmax(-1) @ v,
        temperature=nn.Parameter(-torch.rand(4, 1, 1)),
        bias=nn.Parameter(torch.randn(4, 3, 5)),
    )
    check_runs(model, qkv(), {CORE: 1})


def test_a_softmax_in_float32_between_half_precision_products():
    model = Model(lambda _, q, k, v: F.softmax(q @ k.mT / 3, -1, dtype=torch.float32).to(v.dtype) @ v)
    check_runs(model, [x.bfloat16() for x in qkv()], {CORE: 1})


@pytest.mark.parametrize("weights", [False, True])
def test_cross_attention_with_both_masks_copies_nothing(weights):
    def attend(self, x, memory, padding, mask):
        outputs = self.attend(x, memory, memory, padding, need_weights=weights, attn_mask=mask)
        return outputs if weights else outputs[0]

    padding = torch.zeros(6, 5).masked_fill(torch.arange(5) > torch.arange(6)[:, None], -math.inf)
    inputs = torch.randn(3, 6, 32), torch.randn(5, 6, 32), padding, torch.randn(3, 5)
    names = check_runs(Model(attend, attend=nn.MultiheadAttention(32, 4)), inputs, {CORE: 1})
    assert "aten::clone" not in names


@pytest.mark.parametrize(
    ("function", "inputs", "reason"),
    [
        (sdpa, qkv(3, 33), "33 keys, above the limit of 32"),
        (sdpa, qkv(40, 2), "40 queries"),
        (lambda *x: sdpa(*(y[:1].expand(6, -1, -1, -1) for y in x), dropout_p=0.1), qkv(), "only repeat along"),
        (lambda q, k, v: sdpa(q[:, :, :1].expand_as(q), k, v, dropout_p=0.1), qkv(), "only repeat along"),
        (sdpa, [torch.randn(2, 2, 130)] * 3, "size 130"),
        (sdpa, [x.double() for x in qkv()], "float64"),
        (lambda q, k, v: (F.dropout(p := (q @ k.mT).softmax(-1)) @ v, p), qkv(), "also needed by the graph's output"),
        (lambda q, k, v: (q @ k.mT).softmax(-1).clamp_min(0.1) @ v, qkv(), "changes the weights"),
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, qkv(), "does not run over the keys"),
        (lambda q, k, v: ((s := q @ k.mT).softmax(-1) @ v, s), qkv(), "also needed by the graph's output"),
    ],
)
def test_a_core_that_cannot_be_fused_says_why(function, inputs, reason):
    model = Model(lambda _, *inputs: function(*inputs))
    assert reason in reasons(model, inputs)
    assert CORE not in forward_ops(model, inputs)


def test_learned_queries_that_are_repeated_before_their_projection():
    model = Model(
        lambda self, x: self.pool(self.seeds.repeat(len(x), 1, 1), x, x, need_weights=False)[0],
        pool=nn.MultiheadAttention(16, 2, batch_first=True),
        seeds=nn.Parameter(torch.randn(1, 2, 16)),
    )
    check_runs(model, [torch.randn(3, 5, 16)], {CORE: 1})


@pytest.mark.parametrize(
    "scaled",
    [lambda q, k: q @ k.mT / math.sqrt(q.size(-1)), lambda q, k: q * q.size(-1) ** -0.5 @ k.mT],
    ids=["scores", "queries"],
)
def test_a_scale_made_of_a_symbolic_size(scaled):
    run = torch.compile(lambda q, k, v: scaled(q, k).softmax(-1) @ v, backend="fusion", options=ALWAYS, dynamic=True)
    for size in (8, 12):
        inputs = [torch.randn(6, 3, size, device=DEVICE) for _ in range(3)]
        torch.testing.assert_close(run(*inputs), sdpa(*inputs))
        assert CORE in ops_run(lambda inputs=inputs: run(*inputs))


def test_a_scale_stays_before_a_cast_that_could_overflow():
    model, (q, k, v) = Model(lambda _, q, k, v: ((q / 1e6).half() @ k.mT).softmax(-1) @ v), qkv()
    inputs = [x.to(DEVICE) for x in (1e6 * q, k.half(), v.half())]
    torch.testing.assert_close(compiled(model)(*inputs), model(*inputs), atol=1e-2, rtol=1e-2)


def test_values_get_no_gradient_from_the_weights_alone():
    check_agrees(Model(lambda _, q, k, v: (((p := (q @ k.mT).softmax(-1)) @ v).detach(), p)), qkv())


def encoder(layers=2, width=32, heads=4, hidden=48, **options):
    options = {"dropout": 0.0, "batch_first": True, **options}
    return nn.ModuleList(nn.TransformerEncoderLayer(width, heads, hidden, **options) for _ in range(layers))


def through(self, x, *masks):
    for layer in self.layers:
        x = layer(x, *masks)
    return x


@pytest.mark.parametrize("mode", ["train", "eval", "fast path"])
@pytest.mark.parametrize(
    "options",
    [{}, {"norm_first": True, "activation": "gelu", "layer_norm_eps": 0.1}, {"batch_first": False, "bias": False}],
    ids=str,
)
def test_encoder_layers_run_as_one_stack(mode, options):
    model = Model(through, layers=encoder(**options)).train(mode == "train")
    names = check_runs(model, [torch.randn(3, 5, 32)], {ENCODER: 1}, mode != "fast path")
    assert not {"aten::clone", "aten::addmm", "fusion::linear_forward"} & {*names}


@pytest.mark.parametrize("grad", [False, True], ids=["fast path", "eval"])
@pytest.mark.parametrize("kind", ["padding", "causal", "both", "finite"])
def test_masks_in_a_stack(grad, kind):
    padding, causal = torch.arange(5) > torch.tensor([[4], [0], [2]]), torch.ones(5, 5).triu(1).bool()
    masks = {"padding": (None, padding), "causal": (causal,), "both": (causal, padding), "finite": (-0.5 * causal,)}
    given = [mask for mask in masks[kind] if mask is not None]
    model = Model(lambda self, x, *rest: through(self, x, *[None] * (kind == "padding"), *rest), layers=encoder())
    if grad and kind == "finite":  # as an input, it would need a gradient
        model.register_buffer("mask", given.pop())
        model.function = lambda self, x: through(self, x, self.mask)
    check_runs(model.eval(), [torch.randn(3, 5, 32), *given], {ENCODER: 1}, grad)


def test_a_sequence_that_is_all_padding_on_the_fast_path():
    model = Model(lambda self, x, padding: through(self, x, None, padding), layers=encoder()).eval()
    check_runs(model, [torch.randn(3, 5, 32), torch.arange(5) > torch.tensor([[4], [-1], [2]])], {ENCODER: 1}, False)


@pytest.mark.parametrize("shape", [(1, 1, 32), (1, 4, 32), (4, 1, 32), (4, 32), (4, 4, 32), (32, 32, 32)], ids=str)
def test_sizes_of_one_and_equal_sizes(shape):
    check_runs(Model(through, layers=encoder(heads=4, hidden=32)), [torch.randn(shape)], {ENCODER: 1})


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


@pytest.mark.parametrize("shape", [(3, 4, 24), (2, 3, 4, 24)], ids=str)
def test_blocks_written_by_hand_run_as_one_stack(shape):
    check_runs(Model(through, layers=nn.ModuleList([Block(), Block()])), [torch.randn(shape)], {ENCODER: 1})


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


@pytest.mark.parametrize("gate", GATES)
def test_gated_blocks_run_as_one_stack(gate):
    model = Model(through, layers=nn.ModuleList(GatedBlock(GATES[gate]) for _ in range(2)))
    assert "fusion::linear_forward" not in check_runs(model, [torch.randn(3, 4, 24)], {ENCODER: 1})


@pytest.mark.parametrize(
    "end", [lambda norm, x: norm(x), lambda norm, x: norm(x)[:, 0], lambda norm, x: norm(x[:, 0] + x[:, 1])]
)
def test_a_norm_behind_a_pre_norm_stack_leaves_it_whole(end):
    model = Model(
        lambda self, x: end(self.norm, through(self, x)), layers=encoder(norm_first=True), norm=nn.LayerNorm(32)
    )
    check_agrees(model, [x := torch.randn(3, 4, 32)])
    names = forward_ops(model, [x])
    assert names.count(ENCODER) == 1 and not {CORE, "aten::addmm", "fusion::linear_forward"} & {*names}


def written_through_a_twin(y):
    first, second = y.view(-1, 32), y.view(-1, 32)
    first.mul_(2)
    return second + 0


def written_to_a_copy(y):
    copy = (token := y[:, 0]).contiguous()
    copy[0].zero_()
    return token + 0, copy


@pytest.mark.parametrize("use", [written_through_a_twin, written_to_a_copy, lambda y: y[:, 0]])
def test_views_of_the_output_share_memory_as_in_eager(use):
    model, x = (
        Model(lambda self, x: use(through(self, x)), layers=encoder(1)).to(DEVICE),
        torch.randn(3, 4, 32, device=DEVICE),
    )
    with torch.no_grad():
        torch.testing.assert_close(compiled(model)(x), model(x), check_stride=True)
    assert ENCODER in forward_ops(model, [x])


def test_one_layer_used_three_times():
    check_runs(Model(through, layers=nn.ModuleList([*encoder(1)] * 3)), [torch.randn(3, 2, 32)], {ENCODER: 1})


def test_frozen_layers_pass_the_gradient_on():
    model = Model(through, layers=encoder())
    model.layers[1].requires_grad_(False)
    model.layers[0].self_attn.in_proj_weight.requires_grad_(False)
    check_runs(model, [torch.randn(3, 2, 32)], {ENCODER: 1})


def test_a_hidden_state_that_is_returned_parts_the_stack():
    model = Model(lambda self, x: (h := self.layers[1](self.layers[0](x)), self.layers[2](h)), layers=encoder(3))
    check_runs(model, [torch.randn(3, 2, 32)], {ENCODER: 2})
    assert not reasons(model, [torch.randn(3, 2, 32)])


def test_layers_of_two_kinds_are_two_stacks():
    layers = nn.ModuleList([*encoder(2), *encoder(1, heads=2)])
    check_runs(Model(through, layers=layers), [torch.randn(3, 2, 32)], {ENCODER: 2})


@pytest.mark.parametrize(
    "pick",
    [lambda x: x[:, -1], lambda x: x[:, 1:3], lambda x: x[1], lambda x: x.flatten(1), lambda x: (x[:, 0], x[:, 2])],
)
def test_views_of_the_output(pick):
    check_runs(Model(lambda self, x: pick(through(self, x)), layers=encoder()), [torch.randn(3, 4, 32)], {ENCODER: 1})


@pytest.mark.parametrize("grad", [False, True], ids=["fast path", "eval"])
def test_a_wide_layer_is_fused_in_parts(grad):
    model, inputs = Model(through, layers=encoder(1, 272)).eval(), [torch.randn(3, 2, 272)]
    check_runs(model, inputs, {CORE: 1, NORM: 2}, grad)
    assert "width of 272 is above the limit of 256" in reasons(model, inputs)


@pytest.mark.parametrize("grad", [True, False])
def test_learned_latents_that_are_expanded_over_the_batch(grad):
    model = Model(lambda m, latents, x: through(m, latents.expand_as(x)) + x, layers=encoder(1)).eval()
    check_agrees(model, [torch.randn(8, 32), torch.randn(3, 8, 32)], grad)


def test_a_long_sequence_on_the_fast_path_agrees():
    check_agrees(Model(through, layers=encoder(activation="gelu")).eval(), [torch.randn(2, 40, 32)], grad=False)


@pytest.mark.parametrize("shape", [(3, 4, 32), (0, 4, 32)], ids=["dynamic", "empty"])
def test_sizes_that_change_or_are_zero(shape):
    model, inputs = Model(through, layers=encoder(1)), [torch.randn(shape)]
    if shape[0]:
        check_runs(model, inputs, {CORE: 1, NORM: 2}, dynamic=True)
    else:
        check_agrees(model, inputs)


def test_one_graph_serves_every_number_of_tokens_up_to_the_limit():
    run = torch.compile(lambda x: sdpa(x, x, x), backend="fusion", options=ALWAYS, dynamic=True)
    run(torch.randn(3, 5, 4, 8, device=DEVICE))
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (2, 9, 32):
            x = torch.randn(count + 1, 5, count, 8, device=DEVICE)
            torch.testing.assert_close(run(x), sdpa(x, x, x))
    x = torch.randn(3, 5, 33, 8, device=DEVICE)
    torch.testing.assert_close(run(x), sdpa(x, x, x))


NORMS = {
    "over two dims": lambda self, a, b: F.layer_norm(a + b, a.shape[1:]),
    "in place": lambda self, a, b: self.norm(a.clone().add_(b)),
    "sum returned": lambda self, a, b: (self.norm(total := a + b[:, :1]), total),
    "channels first": lambda self, a, b: F.layer_norm((a + b).mT, a.shape[1:2], eps=0.5).mT,
    "the same twice": lambda self, a, b: self.norm(a + a) * b,
}


@pytest.mark.parametrize("name", NORMS)
def test_residual_norms_fuse(name):
    check_runs(Model(NORMS[name], norm=nn.LayerNorm(20)), [torch.randn(4, 6, 20), torch.randn(4, 6, 20)], {NORM: 1})


@pytest.mark.parametrize("batch", [2, 50], ids=["direct", "folded"])
@pytest.mark.parametrize("grad", [False, True], ids=["infer", "train"])
def test_no_copy_is_left_in_the_conv_vit(batch, grad):
    model = ConvViT(10, 64, 2, 2, 4, 8).train(grad)
    names = check_runs(model, [torch.rand(batch, 3, 8, 8)], {ENCODER: 1}, grad)
    assert f"fusion::attention_patches_{'convolution' if batch == 2 else 'transpose'}" in names
    assert not {"aten::clone", "aten::cat", "aten::convolution", "aten::addmm"} & {*names}


@pytest.mark.parametrize("batch", [1, 40])
@pytest.mark.parametrize("layout", ["flattened channels last", "channels-last model", "no biases"])
def test_patch_projections_fuse(batch, layout):
    def project(self, x):
        maps = self.patches(x)
        return self.project((maps.permute(0, 2, 3, 1) if layout.startswith("flattened") else maps).flatten(1))

    biased, x = layout != "no biases", torch.randn(batch, 2, 6, 6)
    model = Model(project, patches=nn.Conv2d(2, 20, (2, 3), (2, 3), bias=biased), project=nn.Linear(120, 7, biased))
    if layout == "channels-last model":
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    assert any("attention_patches" in name for name in check_runs(model, [x], {}))
