"""Batch sizes that change between calls."""

import pytest
import torch
from mutations import traced
from reference_models import FAMILIES, ran_fused, tiny
from support import ALWAYS, DEVICE, check_agrees, compiled, forward_ops, ops_run
from torch import nn


def compilations(name, **keywords):
    """How often Dynamo compiles for twenty batch sizes, and the ops of one more call."""
    torch.compiler.reset()
    model, inputs = tiny(name, rows=64)
    run, frames = torch.compile(model.to(DEVICE), **keywords), torch._dynamo.utils.counters["frames"]
    frames.clear()

    def call(rows):
        return run(*(x[:rows].to(DEVICE, copy=True) for x in inputs))

    for rows in range(5, 65, 3):
        call(rows)
    return frames["total"], ops_run(lambda: call(33))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_twenty_batch_sizes_compile_no_more_often_than_under_inductor(name, dynamic):
    ours, names = compilations(name, backend="fusion", options={"fuse": "always"}, dynamic=dynamic)
    assert ran_fused(names, name)
    assert 0 < ours <= compilations(name, dynamic=dynamic)[0]


def test_rows_whose_size_is_a_quotient():
    model = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0)
    inputs = [torch.randn(2, 2, 32)]  # equal sizes get one symbol
    check_agrees(model, inputs, dynamic=True)
    assert "fusion::linear_forward" in forward_ops(model, inputs, ALWAYS, dynamic=True)


@pytest.mark.parametrize("shape", [(3, 3, 2, 6), (3, 4, 5, 2, 6)], ids=["square", "three_symbols"])
def test_rows_whose_size_is_a_product(shape):
    model = nn.Sequential(nn.Flatten(0, -3), nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 7))
    check_agrees(model, [torch.randn(shape)], dynamic=True)
    assert "fusion::linear_forward" in forward_ops(model, [torch.randn(shape)], dynamic=True)


class Hooked(nn.Sequential):
    def forward(self, x):
        hidden = self[0](x).relu()
        hidden.register_hook(lambda gradient: 3 * gradient)
        return self[1](hidden)


def test_a_size_that_dynamo_declares_after_the_match():
    model, inputs = Hooked(nn.Linear(6, 8), nn.Linear(8, 3)), [torch.randn(9, 6)]
    check_agrees(model, inputs, dynamic=True)
    assert "fusion::linear_forward" in forward_ops(model, inputs, dynamic=True)


class OverPixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(32, 4), nn.LayerNorm(32)

    def forward(self, x):
        tokens = x.flatten(2).permute(2, 0, 1)
        return self.norm(tokens + self.attention(tokens, tokens, tokens)[0]).permute(1, 2, 0).reshape(x.shape)


def test_a_size_that_a_guard_fixes_and_that_still_reads_as_a_square():
    inputs = [torch.randn(3, 32, 2, 2)]
    model = traced(OverPixels(), inputs)  # which writes the sizes into the views
    check_agrees(model, inputs, dynamic=True)
    assert ran_fused(forward_ops(model, inputs, dynamic=True), "cvit")


STACK, CORE = "fusion::attention_encoder_forward", "fusion::attention_forward"


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, device=DEVICE, **options).eval()


def fused_on(run, model, rows, tokens, masks=""):
    """The fused ops of a call, whose result must be eager's."""
    x, places = torch.randn(rows, tokens, 32, device=DEVICE), torch.arange(tokens, device=DEVICE)
    causal = places > places[:, None] if "causal" in masks else None
    padding = places > torch.randint(tokens, (rows, 1), device=DEVICE) if "padding" in masks else None

    def call(function):
        return function(x, causal, padding, is_causal=causal is not None)

    torch.testing.assert_close(call(run), call(model), rtol=1e-4, atol=1e-4)
    return [name for name in ops_run(lambda: call(run)) if name.startswith("fusion::")]


@pytest.mark.parametrize(
    ("mode", "layers", "masks", "options"),
    [
        (torch.no_grad, 1, "", {}),
        (torch.inference_mode, 1, "padding", {"norm_first": True, "activation": "gelu"}),
        (torch.no_grad, 2, "causal", {"activation": "gelu"}),
        (torch.inference_mode, 2, "causal padding", {"norm_first": True}),
    ],
)
def test_encoder_layers_at_inference_are_one_stack_for_every_batch_size(mode, layers, masks, options):
    layer = encoder_layer(**options)
    model = layer if layers == 1 else nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).eval()
    run = compiled(model, dynamic=True, fullgraph=True)
    with mode():
        assert fused_on(run, model, 5, 6, masks) == [STACK]
        with torch.compiler.set_stance("fail_on_recompile"):
            for rows in (2, 6, 33):
                assert fused_on(run, model, rows, 6, masks) == [STACK]


@torch.no_grad()
def test_a_number_of_tokens_that_changes_costs_one_compilation():
    model = encoder_layer()
    run = compiled(model, dynamic=True)
    assert fused_on(run, model, 5, 6) == [STACK]
    assert CORE in fused_on(run, model, 5, 7)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert CORE in fused_on(run, model, 3, 11)


@torch.no_grad()
def test_a_number_of_tokens_that_is_marked_dynamic_is_not_held():
    model, x = encoder_layer(), torch.randn(5, 6, 32, device=DEVICE)
    torch._dynamo.mark_dynamic(x, 1)
    run = compiled(model, dynamic=True)
    torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)
    assert CORE in ops_run(lambda: run(x))


@torch.no_grad()
def test_tokens_that_are_an_images_pixels_and_a_class_token():
    layer, token = encoder_layer(), nn.Parameter(torch.randn(1, 1, 32, device=DEVICE))

    def model(x):
        return layer(torch.cat([token.expand(len(x), 1, 32), x.flatten(2).mT], 1))[:, 0]

    run = compiled(model, dynamic=True)
    for rows in (3, 5, 7):  # at first, the batch size shares its symbol with the height
        x = torch.randn(rows, 32, 3, 4, device=DEVICE)
        with torch.compiler.set_stance("fail_on_recompile" if rows == 7 else "default"):
            torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)
        assert STACK in ops_run(lambda: run(x))  # noqa: B023


@torch.no_grad()
def test_the_length_of_a_bag_is_held_until_it_changes():
    model = nn.Sequential(nn.EmbeddingBag(50, 8), nn.Linear(8, 16), nn.Tanh()).to(DEVICE)
    run = compiled(model, dynamic=True)
    for shape, compiles in ((7, 5), True), ((9, 5), False), ((9, 6), True), ((3, 4), False):
        words = torch.randint(50, shape, device=DEVICE)
        with torch.compiler.set_stance("default" if compiles else "fail_on_recompile"):
            torch.testing.assert_close(run(words), model(words), rtol=1e-4, atol=1e-4)
        ops = ops_run(lambda: run(words))  # noqa: B023
        assert not any("embedding" in name for name in ops)
        assert ("fusion::linear_bags_forward" in ops) == (shape[1] != 5)


def test_a_derived_size_that_is_one():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(DEVICE)

    def forward(x):
        return model(x.view(-1, 8)).view(-1)

    run = compiled(forward)
    for size in 16, 8, 24:
        x = torch.randn(size, device=DEVICE)
        torch.testing.assert_close(run(x), forward(x))
    assert "fusion::linear_forward" in ops_run(lambda: run(x))
