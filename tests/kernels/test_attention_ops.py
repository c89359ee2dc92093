"""The attention ops against float64. On a GPU, the sizes take each kernel through each of its layouts."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from encoders import Encoder, Patches, exact_attention, make_scores, name_of
from fusion_patterns.attention import core
from support import DEVICE

from fusion_backend.runtime.plan import Gpu

fusion = torch.ops.fusion

TOLERANCE = {"float32": 1e-5, "tf32": 4e-3, "float16": 4e-3, "bfloat16": 3e-2}
MANY = 1 if DEVICE == "cpu" else 1500  # sequences, with which no multiprocessor is left over for a cluster

LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
    "every other": lambda x: torch.stack([x, x], -1)[..., 0],
    "misaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
}


def check(fused, exact, leaves, precision="float32", layout=lambda grad: grad):
    """Outputs with and without gradients, and the gradients."""
    actual, expected = fused(), exact()
    with torch.no_grad():
        outputs = list(zip([*actual, *fused()], expected * 2, strict=True))
    given = [layout(torch.randn_like(y)) for y in actual]
    grads = [torch.autograd.grad(ys, leaves, [g.to(y.dtype) for g, y in zip(given, ys)]) for ys in (actual, expected)]
    # A gradient that is zero on paper is the rounding noise of the others.
    noise = 0.1 * max(true.nan_to_num().double().norm() for true in grads[1])
    for i, (got, true) in enumerate(outputs + list(zip(*grads))):
        assert got.shape == true.shape and torch.equal(got.isnan(), true.isnan()), i
        size = max(true.nan_to_num().double().norm(), noise * (i >= len(outputs)))
        assert (got.double() - true).nan_to_num().norm() <= TOLERANCE[precision] * size, i


def tokens(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def check_core(q, k, v, operands=(), scores=None, weights=False, order=None, layout=lambda grad: grad):
    scores, leaves = scores or make_scores(dtype=q.dtype), [x for x in (q, k, v, *operands) if x.is_floating_point()]
    options = str(scores), order or list(range(q.dim())), " ".join([name_of(q.dtype)] * (1 + weights))
    seed = torch.randint(1 << 62, (), device=DEVICE) if scores.dropout else None
    noise = core.draw(seed, (*q.shape[:-1], k.shape[-2])) if scores.dropout else None
    check(
        lambda: fusion.attention(q, k, v, operands, *options, seed),
        lambda: exact_attention(scores, q, k, v, operands, noise)[: 1 + weights],
        [x.requires_grad_() for x in leaves],
        scores.precision,
        layout,
    )


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 9, 16, 17, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_core_over_any_number_of_tokens(count, dtype):
    check_core(*(tokens(7, 3, count, 32, dtype=dtype) for _ in range(3)))


@pytest.mark.parametrize(
    ("queries", "keys", "size", "values", "dtype"),
    [
        (1, 7, 10, 10, torch.float32),
        (20, 3, 1, 5, torch.float32),
        (4, 29, 128, 40, torch.float32),
        (32, 32, 128, 128, torch.float16),
        (5, 2, 6, 7, torch.float16),
    ],
)
def test_core_with_unequal_lengths_and_odd_sizes(queries, keys, size, values, dtype):
    shapes = (queries, size), (keys, size), (keys, values)
    check_core(*(tokens(9, *shape, dtype=dtype) / 2 for shape in shapes), weights=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_core_reads_strided_tensors(layout):
    check_core(*(LAYOUTS[layout](tokens(5, 2, 3, 16)) for _ in range(3)), order=[2, 0, 1, 3], layout=LAYOUTS[layout])


@pytest.mark.parametrize(("queries", "keys"), [(2, 2), (3, 5), (20, 3), (32, 32)])
def test_core_with_dropout(queries, keys):
    inputs = (tokens(23, 3, count, 16) for count in (queries, keys, keys))
    check_core(*inputs, scores=make_scores()._replace(dropout=0.3), weights=keys > 3)


def test_core_with_keys_that_heads_share():
    check_core(tokens(3, 2, 4, 5, 8), tokens(3, 2, 1, 5, 8), tokens(1, 2, 1, 5, 8))


@pytest.mark.parametrize("count", [3, 20])
def test_core_with_a_causal_mask(count):
    check_core(*(tokens(7, n, 8) for n in (count, count + 2, count + 2)), scores=make_scores("causal"))


@pytest.mark.parametrize("softmax", ["plain", "safe"])
def test_a_row_with_every_key_masked(softmax):
    allowed = torch.rand(6, 1, 3, 3, device=DEVICE) < 0.6
    allowed[2, 0, 1] = False
    check_core(*(tokens(6, 2, 3, 8) for _ in range(3)), [allowed], make_scores("masked", softmax))


def test_operands_of_the_scores_get_gradients():
    check_core(*(tokens(6, 2, 4, 8) for _ in range(3)), [tokens(1, 2, 1, 1), tokens(1, 2, 4, 4)], make_scores("biased"))


def test_an_unshifted_softmax_overflows_as_written():
    q, k, v = (tokens(6, 3, 8) for _ in range(3))
    q[2] = k[2] = 10
    scores = make_scores(softmax="unshifted")
    (actual,) = fusion.attention(q, k, v, [], str(scores), [0, 1, 2], "float32")
    powers = (0.3 * q @ k.mT).exp()
    torch.testing.assert_close(actual, powers / powers.sum(-1, keepdim=True) @ v, equal_nan=True)
    assert actual[2].isnan().all()


@pytest.mark.parametrize("spoilt", range(3), ids="qkv".__getitem__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_stays_in_its_own_sequence(spoilt, dtype):
    inputs = [tokens(21, 2, 32, dtype=dtype) for _ in range(3)]
    inputs[spoilt][3, 1, 17] = math.nan
    check_core(*inputs)


def test_an_infinite_value_stays_in_its_own_sequence():
    q, k, v = (tokens(21, 2, 32) for _ in range(3))
    v[3, 1, 17] = math.inf
    (actual,) = fusion.attention(q, k, v, [], str(make_scores()), [0, 1, 2], "float32")
    assert torch.equal(actual.isfinite(), exact_attention(make_scores(), q, k, v, [])[0].isfinite())


def check_norm(a, b, parameters=True, total=False, layout=lambda grad: grad):
    gain, shift = (tokens(a.shape[-1]) if parameters else None for _ in range(2))
    dtypes = " ".join([name_of(torch.result_type(a, b))] * (1 + total))

    def exact():
        x, vectors = a.double() + b.double(), (t if t is None else t.double() for t in (gain, shift))
        return [F.layer_norm(x, x.shape[-1:], *vectors, 0.01), x][: 1 + total]

    leaves = [x.requires_grad_() for x in (a, b, gain, shift) if x is not None]
    check(lambda: fusion.attention_norm(a, b, gain, shift, 0.01, dtypes), exact, leaves, name_of(b.dtype), layout)


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (70, 30), (19, 111), (MANY * 6, 128), (33, 1024)])
def test_norm_of_any_width(rows, width):
    check_norm(tokens(rows, width), tokens(rows, width), total=width % 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_norm_reads_strided_and_broadcast_tensors(layout):
    check_norm(LAYOUTS[layout](tokens(5, 3, 32)), tokens(5, 1, 32), False, True, LAYOUTS[layout])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_norm_with_a_half_precision_branch(dtype):
    check_norm(tokens(40, 64, dtype=dtype), tokens(40, 64, dtype=torch.bfloat16))


def test_the_norms_variance_survives_a_large_mean():
    x = tokens(9, 64).round() + 4096
    (actual,) = fusion.attention_norm(x, x, None, None, 0.0, "float32")
    torch.testing.assert_close(actual, F.layer_norm(x.double(), [64], eps=0.0).float())


def check_encoder(*arguments, grad_layout=lambda grad: grad, **options):
    encoder = Encoder(*arguments, **options, device=DEVICE)
    check(encoder.fused, encoder.exact, encoder.leaves, encoder.stack.precision, grad_layout)


@pytest.mark.parametrize("batch", [10, MANY + 2], ids=["few", "many"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_encoder_with_a_class_token_that_is_picked(batch, precision):
    check_encoder((batch, 2, 128), 4, 512, pieces=[1, 1], picked=0, precision=precision)


ENCODERS = {
    "one token": ((9, 1, 32), {"norm": "before", "packing": "interleaved"}),
    "odd sizes": ((7, 3, 30), {"heads": 3, "hidden": 50, "packing": "separate", "scores": "causal"}),
    "masked": ((MANY + 2, 5, 48), {"heads": 6, "norm": "before", "scores": "masked", "precision": "tf32"}),
    "two blocks of tokens": ((3, 19, 64), {"heads": 2, "pieces": [1, 18], "picked": 7, "scores": "masked"}),
    "no norm, bias or block": ((5, 9, 16), {"hidden": 0, "size": 20, "norm": "nowhere", "biased": False}),
    "half": ((6, 4, 64), {"precision": "float16", "dtype": torch.float16, "layers": 3}),
    "widest": ((MANY // 8 + 2, 32, 256), {"heads": 4, "hidden": 1024, "layers": 1}),
    "dropout": ((MANY + 2, 2, 128), {"hidden": 512, "pieces": [1, 1], "picked": 0, "dropout": 0.3}),
    "dropout at odd sizes": ((7, 3, 30), {"heads": 3, "hidden": 50, "norm": "before", "dropout": 0.3}),
    "gated": ((10, 5, 64), {"hidden": 171, "gate": "packed", "layers": 1}),
    "gated with dropout": ((MANY // 8 + 2, 19, 64), {"hidden": 256, "gate": "separate", "dropout": 0.3}),
    "gated in bfloat16": ((MANY + 2, 9, 192), {"hidden": 256, "gate": "packed", "precision": "bfloat16", "layers": 1}),
    "many heads": ((3, 16, 96), {"heads": 12, "hidden": 300, "layers": 1}),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders(name):
    if name == "widest" and Gpu.of(0).shared_bytes < 100 << 10:
        pytest.skip("does not fit in this card's shared memory")
    check_encoder(ENCODERS[name][0], **ENCODERS[name][1])


LLAMA = {"norm": "before", "centres": False, "packing": "separate", "gate": "separate"}
DECODERS = {
    "RMS norm": ((7, 3, 30), {"heads": 3, "centres": False, "gain_offset": 1.0, "layers": 1}),
    "halves": (
        (MANY // 3 + 2, 16, 64),
        {**LLAMA, "hidden": 192, "rotation": (8, False), "biased": False, "scores": "causal"},
    ),
    "some pairs at odd sizes": ((7, 3, 30), {"heads": 2, "rotation": (5, True), "scores": "masked", "dropout": 0.3}),
    "halves across fragments": ((3, 19, 40), {"heads": 2, "size": 44, "rotation": (21, False), "picked": 18}),
    "pairs in float16": ((MANY + 2, 5, 48), {"heads": 2, "rotation": (12, True), "precision": "float16"}),
    "shared keys": ((MANY + 2, 5, 36), {"heads": 6, "shared": 3, "layers": 1}),
    "keys within their groups": ((5, 9, 32), {"heads": 4, "size": 7, "shared": 2, "packing": "interleaved"}),
    "one key for all heads": ((9, 1, 32), {"shared": 4, "packing": "separate", "rotation": (1, False)}),
    "all in bfloat16": (
        (MANY // 8 + 2, 32, 128),
        {**LLAMA, "heads": 8, "shared": 2, "rotation": (8, False), "precision": "bfloat16", "dtype": torch.bfloat16},
    ),
    "heads in chunks": ((MANY // 8 + 2, 17, 64), {"heads": 6, "size": 64, "shared": 2, "rotation": (32, False)}),
}


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(name):
    check_encoder(DECODERS[name][0], **DECODERS[name][1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"shared": 2, "rotation": (8, False)}], ids=["encoder", "decoder"])
def test_encoder_reads_strided_tensors(layout, options):
    check_encoder((5, 4, 32), 2, 32, 1, layout=LAYOUTS[layout], grad_layout=LAYOUTS[layout], **options)


@pytest.mark.parametrize("seed", range(3))
def test_random_encoders(seed):
    pick = random.Random(seed)
    check_encoder(
        (pick.choice([1, 13, MANY]), pick.randint(1, 32), pick.randint(8, 100)),
        pick.randint(1, 9),
        pick.randint(1, 200),
        size=pick.randint(1, 40),
        norm=pick.choice(["before", "after"]),
        packing=pick.choice(["packed", "interleaved", "separate"]),
    )


def test_nan_stays_in_its_own_sequence_of_an_encoder():
    encoder = Encoder((10, 2, 128), 4, 512, pieces=[1, 1], picked=0, device=DEVICE)
    with torch.no_grad():
        encoder.pieces[1][3, 0, 5] = math.nan
    (y,) = encoder.fused()
    (grad,) = torch.autograd.grad(y, encoder.pieces[1], torch.ones_like(y))
    assert [x.isnan().any(2).flatten().nonzero().tolist() for x in (y, grad)] == [[[3]]] * 2


def test_nan_in_a_table_stays_in_its_own_sequence():
    encoder = Encoder((10, 3, 32), 2, rotation=(8, False), device=DEVICE)
    encoder.tensors[0].operands[1][3, 1, 2, 5] = math.nan
    (y,) = encoder.fused()
    (grad,) = torch.autograd.grad(y, encoder.pieces[0], torch.ones_like(y))
    assert [x.isnan().flatten(1).any(1).nonzero().tolist() for x in (y, grad)] == [[[3]]] * 2


def test_a_decoder_takes_an_empty_batch():
    encoder = Encoder((0, 3, 32), shared=2, rotation=(4, True), centres=False, device=DEVICE)
    (y,) = encoder.fused()
    assert y.shape == (0, 3, 32) and not any(x.any() for x in torch.autograd.grad(y.sum(), encoder.leaves))


@pytest.mark.gpu
def test_every_bit_of_an_encoder_repeats():
    encoder = Encoder((10, 2, 128), 4, 512, pieces=[1, 1], picked=0, device=DEVICE)
    grad = torch.randn_like(encoder.fused()[0])
    first, *others = ([y := encoder.fused()[0], *torch.autograd.grad(y, encoder.leaves, grad)] for _ in range(4))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))


@pytest.mark.parametrize("folds", [False, True], ids=["direct", "folded"])
@pytest.mark.parametrize(
    ("shape", "window", "channels", "dtype", "biased"),
    [
        ((10, 3, 16, 16), 4, 64, torch.float32, True),
        ((3, 1, 9, 15), 3, 21, torch.bfloat16, False),
        ((17, 1, 46, 46), 2, 5, torch.float32, True),
    ],
)
def test_patches(folds, shape, window, channels, dtype, biased):
    case = Patches(shape, window, channels, 24, folds, dtype, biased, DEVICE)
    check(case.fused, case.exact, case.leaves, name_of(dtype))


def test_the_ops_follow_the_rules_for_custom_ops():
    q, k, v = (tokens(7, 3, 2, 32).requires_grad_() for _ in range(3))
    torch.library.opcheck(fusion.attention, (q, k, v, [], str(make_scores()), [0, 1, 2, 3], "float32"))
    torch.library.opcheck(fusion.attention_norm, (q, k, None, None, 0.01, "float32 float32"))
    encoder = Encoder((9, 1, 32), norm="before", packing="interleaved", device=DEVICE)
    torch.library.opcheck(fusion.attention_encoder, (encoder.pieces, encoder.flat, str(encoder.stack)))
    case = Patches((10, 3, 16, 16), 4, 64, 24, True, device=DEVICE)
    torch.library.opcheck(fusion.attention_patches, (*case.tensors, str(case.tiling), "float32", True))


@pytest.mark.parametrize(
    ("shapes", "problem"),
    [
        ([(2, 33, 8)] * 3, "1 to 32 tokens"),
        ([(2, 3, 130)] * 3, "1 to 128"),
        ([(2, 3, 8), (2, 3, 4), (2, 3, 8)], "do not fit"),
        ([(2, 3, 8), (3, 8), (2, 3, 8)], "same batch dims"),
    ],
)
def test_tensors_that_do_not_fit_the_core_are_refused(shapes, problem):
    with pytest.raises((ValueError, RuntimeError), match=problem):
        fusion.attention(*(tokens(*shape) for shape in shapes), [], str(make_scores()), [0, 1, 2], "float32")


def test_tensors_that_do_not_fit_the_stack_are_refused():
    encoder = Encoder((2, 2, 32), device=DEVICE)
    flat = [x if x is None or x.shape != (32, 48) else x[:, :40] for x in encoder.flat]
    with pytest.raises((ValueError, RuntimeError), match="weights do not fit"):
        fusion.attention_encoder(encoder.pieces, flat, str(encoder.stack))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda x: x._replace(rotation=x.rotation._replace(pairs=5)), "rotation does not fit"),
        (lambda x: x._replace(rotation=x.rotation._replace(pairs=2)), "broadcast"),
        (lambda x: x._replace(group=1), "each row of their weights"),
        (lambda x: x._replace(places=(*x.places[:2], x.places[2]._replace(step=8))), "each row of their weights"),
    ],
)
def test_heads_that_would_leave_their_tensors_are_refused(change, problem):
    encoder = Encoder((2, 2, 32), hidden=0, shared=2, rotation=(4, False), device=DEVICE)
    (kind,) = encoder.stack.sublayers
    encoder.stack = encoder.stack._replace(sublayers=(kind._replace(middle=change(kind.middle)),))
    with pytest.raises((ValueError, RuntimeError), match=problem):
        encoder.fused()
