"""The option `verify`: it catches patterns that are wrong on purpose, and passes the five families."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import ALWAYS, DEVICE, check_agrees, compiled, ops_run
from test_explain import line_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusion_backend import VerificationError, explain
from fusion_backend.bench.task import Task
from fusion_backend.pattern import SequencePattern, register, replaces
from fusion_backend.verify import verifier

VERIFY = {**ALWAYS, "verify": True}

pytestmark = pytest.mark.usefixtures("own_registry")


def softened(x, gain):
    return torch.tanh(x * gain)


def model(x, gain):
    return (gain * x.log()).tanh().sum(0)


def replace_with(replacement):
    replaces(softened, {"x": "*rows width", "gain": "width"})(replacement)
    return [torch.rand(shape, device=DEVICE).requires_grad_() for shape in ((7, 5), 5)]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x, gain: softened(x, gain) + 0.002, r"the result `tanh\w*` is off by up to 0.002,"),
        (lambda x, gain: softened(x, gain.detach() + 0 * gain), "the gradient of `l_gain_` is off by up to"),
        (lambda x, gain: softened(x + 0.01 * (x - x.detach()), gain), r"the gradient of `log\w*` is off"),
        (lambda x, gain: softened(x, gain) + 0 * x.sqrt(), "35 values that are NaN or infinite"),
    ],
    ids=["result", "lost gradient", "gradient", "NaN"],
)
def test_a_wrong_pattern_is_caught_with_its_family_line_and_error(replacement, message):
    inputs, run = replace_with(replacement), compiled(model, VERIFY)
    for _ in range(2):
        with pytest.raises(VerificationError, match=message) as caught:
            run(*inputs)
        assert str(caught.value).startswith(f"softened at {line_of(model, 'tanh')} (rows 7, width 5)")


def test_the_inputs_are_the_real_ones():
    x, gain = replace_with(lambda x, gain: softened(x.nan_to_num(), gain))
    compiled(model, VERIFY)(x, gain)
    with pytest.raises(VerificationError, match="35 other values where the model's are NaN"):
        compiled(model, VERIFY)(-x, gain)


@pytest.mark.parametrize(
    ("fill", "dtype", "spoil"),
    [
        (-1e9, torch.float32, lambda y: y.where(y < 0, y * 1.01)),
        (-torch.inf, torch.float32, lambda y: y.abs()),
        (-torch.inf, torch.bfloat16, lambda y: y.nan_to_num(neginf=0)),
        (0.0, torch.bfloat16, lambda y: F.pad(y[:-1], (0, 0, 0, 1))),
    ],
    ids=["beside a mask", "an infinity's sign", "a lost infinity", "the last row"],
)
def test_an_error_is_not_hidden_by_the_other_values(fill, dtype, spoil):
    def masked(x):
        return torch.where(x > 0, 2 * x, fill)

    replaces(masked, {"x": "rows width"})(lambda x: spoil(masked(x)))
    with pytest.raises(VerificationError):
        explain(masked, torch.randn(1024, 16, dtype=dtype, device=DEVICE), fusion_options=VERIFY)


def test_a_replacement_may_be_more_exact_than_the_model():
    def naive(x):
        return torch.log(1 + x.exp()) * (1 - x.tanh() ** 2)

    replaces(naive, {"x": "elements"})(lambda x: F.softplus(x) / x.cosh() ** 2)
    x = torch.linspace(9, 12, 50, device=DEVICE, requires_grad=True)
    assert explain(naive, x, fusion_options=VERIFY).matches


def test_autocast_does_not_lower_the_bar_for_float32():
    inputs = replace_with(lambda x, gain: 1.02 * softened(x, gain))
    with torch.autocast(DEVICE, torch.bfloat16), pytest.raises(VerificationError):
        explain(model, *inputs, fusion_options=VERIFY)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_disagreement_leaves_the_models_with_blocks(checkpointed):
    """An autocast that stayed open would keep its casts of the weights, and later steps would not learn."""

    def in_blocks(x, gain):
        with torch.autocast(DEVICE, torch.bfloat16), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return checkpoint(model, x, gain, use_reentrant=False) if checkpointed else model(x, gain)

    inputs = replace_with(lambda x, gain: 1.02 * softened(x, gain))
    with pytest.raises(VerificationError):
        compiled(in_blocks, VERIFY, fullgraph=True)(*inputs)
    assert not torch.is_autocast_enabled(DEVICE) and torch.backends.cuda.flash_sdp_enabled()


def test_precision_may_be_set_for_each_backend(request):
    """PyTorch's older getters raise after that."""
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = "tf32", "ieee"
    block = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU()).to(DEVICE)
    run, x = compiled(block, VERIFY), torch.randn(4, 3, 6, 6, device=DEVICE)
    torch.testing.assert_close(run(x), block(x), atol=1e-4, rtol=1e-4)
    assert "fusion::conv_norm_forward" in ops_run(lambda: run(x))
    with Task("mlp-small", "infer").settings():
        assert torch.get_float32_matmul_precision() == "highest"


def test_explain_verifies_too():
    inputs = replace_with(lambda x, gain: 2 * softened(x, gain))
    assert explain(model, *inputs, fusion_options=ALWAYS).matches
    with pytest.raises(VerificationError):
        explain(model, *inputs, fusion_options=VERIFY)


def test_a_write_that_a_replacement_forgets_is_caught():
    def rewrite(sequence, x):
        return F.batch_norm(x, None, None, training=True).softmax(1)

    register(SequencePattern("forgetful", ["batch_norm"], ["softmax"], lambda sequence: None, rewrite))
    layers = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Softmax(1)).to(DEVICE)
    with pytest.raises(VerificationError, match=r"running_\w+` after the call is off"):
        compiled(layers, VERIFY)(torch.randn(8, 3, device=DEVICE))


def test_only_the_first_call_is_checked():
    inputs, run = replace_with(lambda x, gain: 2 * torch.sigmoid(2 * x * gain) - 1), compiled(model, VERIFY)
    assert "aten::tanh" in ops_run(lambda: run(*inputs))
    later = ops_run(lambda: run(*inputs))
    assert "aten::sigmoid" in later and "aten::tanh" not in later


@pytest.mark.parametrize(("run", "precision"), [("train", "fp32"), ("infer", "bf16")])
@pytest.mark.parametrize("name", ["cvae", "cvit", "convt", "planar", "mlp"])
@pytest.mark.sampled(2)
def test_the_five_models_pass(name, run, precision):
    task = Task(f"{name}-small", run, precision)
    model, inputs = task.build(DEVICE)
    spy = mock.patch.object(verifier, "disagreement", wraps=verifier.disagreement)
    with task.settings(), torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"), spy as compare:
        report = explain(model, *(x[:6] for x in inputs), fusion_options=VERIFY)
    assert compare.call_count == len(report.matches) > 0


def test_buffers_inputs_and_random_numbers_are_as_without_it():
    layers = nn.LeakyReLU(inplace=True), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 2)
    inputs = (torch.randn(10, 3, 6, 6),)
    check_agrees(nn.Sequential(*layers), inputs, grad=False, options=VERIFY, dynamic=True, batches=(10, 7))
    check_agrees(nn.Sequential(*layers[1:]), inputs, options=VERIFY)


def test_what_the_model_computes_twice_raises_no_false_alarm():
    def twice(x, w):
        return torch.tanh(F.linear(x.sort().values.exp(), w[0])) @ w[0] + F.linear(x.exp(), w[1]).sin() * x.exp()

    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((5, 4), (2, 4, 4))]
    assert any(match.applied for match in explain(twice, *inputs, fusion_options=VERIFY).matches)


def test_it_works_inside_a_checkpoint():
    x, gain = replace_with(softened)
    actual = torch.autograd.grad(checkpoint(compiled(model, VERIFY), x, gain, use_reentrant=False).sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(model(x, gain).sum(), x))


def test_the_option_is_a_bool():
    with pytest.raises(ValueError, match="'verify' must be True or False"):
        explain(model, fusion_options={"verify": "no"})
