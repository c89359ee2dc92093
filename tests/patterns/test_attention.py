"""What the attention family refuses, and how it treats scales, views and symbolic sizes."""

import math

import pytest
import torch
import torch.nn.functional as F
from expectations import CORE, ENCODER, check, never, says
from scaffolds import Function, Model, encoder, qkv, sdpa, through
from support import ALWAYS, DEVICE, compiled, forward_ops, ops_run

pytestmark = pytest.mark.sampled(4)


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
    check(Function(function), inputs, says(reason, "attention"), never(CORE), agrees=False)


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
    model, (q, k, v) = Function(lambda q, k, v: ((q / 1e6).half() @ k.mT).softmax(-1) @ v), qkv()
    inputs = [x.to(DEVICE) for x in (1e6 * q, k.half(), v.half())]
    torch.testing.assert_close(compiled(model)(*inputs), model(*inputs), atol=1e-2, rtol=1e-2)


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


def test_one_graph_serves_every_number_of_tokens_up_to_the_limit():
    run = torch.compile(lambda x: sdpa(x, x, x), backend="fusion", options=ALWAYS, dynamic=True)
    run(torch.randn(3, 5, 4, 8, device=DEVICE))
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (2, 9, 32):
            x = torch.randn(count + 1, 5, count, 8, device=DEVICE)
            torch.testing.assert_close(run(x), sdpa(x, x, x))
    x = torch.randn(3, 5, 33, 8, device=DEVICE)
    torch.testing.assert_close(run(x), sdpa(x, x, x))
