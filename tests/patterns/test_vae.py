"""What the vae family refuses, how exact its sums are, and where its noise comes from."""

import pytest
import torch
import torch.nn.functional as F
from expectations import FUSED_SUMS, ONE_VAE, check
from scaffolds import Function, SmallVae, divergence, pixels
from support import ALWAYS, DEVICE, check_agrees, compiled, forward_ops, report_on

from fusion_backend.bench.workloads import ConditionalVAE, labelled_images

pytestmark = [pytest.mark.sampled(4), pytest.mark.usefixtures("eagers_noise_and_precision")]


@pytest.mark.parametrize("hidden", [16, 260])
def test_one_graph_serves_every_batch_size(hidden):
    def loss(m, y, x, *statistics):
        return F.mse_loss(y, x) + divergence(*statistics).sum(1).mean() + (y - x).abs().sum() / x.shape[0]

    check(SmallVae(loss=loss, hidden=hidden), [torch.rand(40, 12)], ONE_VAE, dynamic=True, batches=(9, 40))
    run = compiled(SmallVae(loss=loss, hidden=hidden).to(DEVICE), dynamic=True)
    run(torch.rand(9, 12, device=DEVICE)).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        run(torch.rand(70, 12, device=DEVICE)).backward()


def test_large_sums_that_cancel_are_subtracted_term_by_term():
    model = Function(lambda x, p, q: ((x - p).square().sum(1) - (x - q).square().sum(1)).mean())
    x, p = torch.randn(2, 512, 20)
    inputs = [each.to(DEVICE) for each in (x, p, p + 1e-4 * torch.randn(512, 20))]
    check(model, inputs, FUSED_SUMS, agrees=False)
    # Either mean is near 40, where float32 has steps of 4e-6.
    assert abs(compiled(model)(*inputs) - model(*(each.double() for each in inputs))) < 4e-7


def test_a_loss_that_is_computed_three_times_stays_three_tensors_under_inductor():
    def losses(y, x):
        return 0.1 * F.mse_loss(y, x), (0.1 * F.mse_loss(y, x)).detach(), 0.1 * F.mse_loss(y, x)

    results = compiled(losses, {"fuse": "always"})(*torch.randn(2, 4, 5, device=DEVICE, requires_grad=True))
    assert [x.requires_grad for x in results] == [True, False, True] and len({x.data_ptr() for x in results}) == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(dtype):
    model, x = SmallVae(lambda m, s: m + s.exp() * 0.1).to(DEVICE, dtype), pixels()[0].to(DEVICE, dtype)
    torch.testing.assert_close(compiled(model)(x), model(x), rtol=2e-2, atol=0)
    check(model, [x], FUSED_SUMS, agrees=False)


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
        compiled(SmallVae().to(DEVICE), {"fuse": "always", "triton.cudagraphs": True} if mode else ALWAYS),
        pixels()[0].to(DEVICE),
    )

    def losses():
        torch.manual_seed(1)
        return [run(x).item() for _ in range(4)]

    losses()
    first = losses()
    assert len(set(first)) == 4 and losses() == first


def test_without_vae_the_layers_go_to_linear():
    names = forward_ops(SmallVae(), pixels(), ALWAYS | {"skip": ["vae"]})
    assert "fusion::linear_forward" in names and not any(name.startswith("fusion::vae") for name in names)


def test_float64_is_refused_with_a_reason():
    model, inputs = SmallVae().double(), [pixels()[0].double()]
    check_agrees(model, inputs)
    report = report_on(model, inputs)
    assert not report.matches and any(x.family == "vae" and "float64" in x.reason for x in report.misses)
