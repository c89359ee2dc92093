"""Expressions: their text, and that lowering and differentiating them changes nothing."""

import math

import pytest
import torch
from support import DEVICE, needs_cuda_build

from fusion_backend.expression.functions import FUNCTIONS
from fusion_backend.expression.tracing import lowered
from fusion_backend.pattern import Expression, Kernel, Launch, device_function, kernel_op, vjp
from fusion_backend.runtime.nvrtc import compile_kernel

SPECIAL = [0.0, 1.0, -1.0, 0.5, -0.3, 2.5, 3.0, -3.0, 19.0, 21.0, -30.0, 95.0, -95.0, math.inf, -math.inf, math.nan]
CONSTANTS = {
    "clamp": ", -0.3, 1.0",
    "clamp_max": ", 0.5",
    "clamp_min": ", 0.5",
    "drop": ", 0.4",
    "elu": ", 0.7, 1.0, 1.0",
    "elu_backward": ", 0.7, 1.0, 1.0, 0.0",
    "fmod": ", 0.75",
    "hardshrink": ", 0.5",
    "hardtanh": ", -1.0, 1.0",
    "hardtanh_backward": ", -1.0, 1.0",
    "huber": ", 0.5",
    "leaky_relu": ", 0.1",
    "leaky_relu_backward": ", 0.1, 0.0",
    "nan_to_num": ", 0.5, 7.0, -7.0",
    "polygamma": ", 1.0",
    "power": ", 4.0",
    "remainder": ", 0.75",
    "smooth_l1": ", 0.5",
    "softplus": ", 2.0, 20.0",
    "softplus_backward": ", 2.0, 20.0",
    "softshrink": ", 0.5",
    "threshold": ", 0.5, -2.0",
    "threshold_backward": ", 0.5",
}


def calling(name):
    """An expression of x and y around one call of the function."""
    if name == "bce":  # which raises unless both are in [0, 1]
        unit = "t2 = tanh(x); t3 = where(t0, t2, 0.0); t4 = sigmoid(y); t5 = where(t1, t4, 1.0)"
        return Expression.parse(f"(x, y) t0 = gt(x, 0.0); t1 = lt(y, 1.0); {unit}; t6 = bce(t3, t5); return t6")
    if name in ("where", "real", "logical_and", "logical_or", "logical_not"):
        call = {"where": "t0, x, y", "real": "t0", "logical_not": "t0"}.get(name, "t0, t1")
    else:
        call = ", ".join(["x", "y", "0.25"][: FUNCTIONS[name].operands]) + CONSTANTS.get(name, "")
    last = "t3 = where(t2, x, 2.0); return t3" if FUNCTIONS[name].boolean else "return t2"
    return Expression.parse(f"(x, y) t0 = gt(x, 0.0); t1 = lt(y, 1.0); t2 = {name}({call}); {last}")


def grid(device):
    values = torch.tensor(SPECIAL, device=device)
    x, y = torch.cartesian_prod(values, values).t().contiguous()
    return x, y, torch.full_like(x, 0.75)


def by_autograd(expression, x, y, grad):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    (value,) = expression(x, y)
    if not value.requires_grad:
        return torch.zeros_like(x), torch.zeros_like(y), value
    return *torch.autograd.grad(value, (x, y), grad, materialize_grads=True), value.detach()


def assert_same(name, got, expected, x, y):
    if name.endswith("_backward"):  # which takes a gradient first
        name, x = name.removesuffix("_backward"), y
    # At NaN and infinity, PyTorch's own CPU and CUDA kernels for these differ from each other.
    vague = name in ("elu", "gelu", "hardswish", "hardtanh", "log_sigmoid", "softplus") or name.endswith("shrink")
    keep = x.isfinite() if vague else torch.ones_like(x, dtype=torch.bool)
    if name in ("digamma", "polygamma"):  # at whose poles eager has large numbers of no meaning
        keep = x.isfinite() & ((x >= 0) | (x != x.round()))
    torch.testing.assert_close(
        [t[keep] for t in got], [t[keep] for t in expected], equal_nan=True, rtol=2e-5, atol=1e-6
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_recorded_values_and_derivatives_are_eagers(name):
    expression, (x, y, grad) = calling(name), grid(DEVICE)
    assert_same(name, lowered(expression)(x, y), expression(x, y), x, y)
    assert_same(name, vjp(expression)(x, y, grad), by_autograd(expression, x, y, grad), x, y)


def kernel_for(expressions, folder):
    source = folder / "evaluate.cu"
    calls = "".join(
        f"{{ const auto r = f{i}({{x[i]}})({{y[i], grad[i]}});"
        f"  for (int j = 0; j < 3; ++j) out[({i} * 3 + j) * n + i] = r[j]; }}\n"
        for i in range(len(expressions))
    )
    source.write_text(
        '#include "common/types.cuh"\n#include "config.h"\n'
        'extern "C" __global__ void evaluate(i64 n, const float* x, const float* y, const float* grad, float* out) {\n'
        f"const int i = threadIdx.x;\n{calls}}}"
    )
    return Kernel(source, "evaluate", "".join(device_function(f"f{i}", vjp(e), 1) for i, e in enumerate(expressions)))


@needs_cuda_build
def test_every_function_compiles(tmp_path):
    assert b"evaluate" in compile_kernel(kernel_for([calling(name) for name in FUNCTIONS], tmp_path), 80)


@pytest.mark.gpu
def test_printed_values_and_derivatives_are_eagers(tmp_path):
    kernel = kernel_for([calling(name) for name in FUNCTIONS], tmp_path)
    evaluate = kernel_op(
        "test_evaluate(Tensor x, Tensor y, Tensor grad) -> Tensor",
        fake=lambda x, y, grad: x.new_empty(len(FUNCTIONS), 3, len(x)),
        reference=None,
        plan=lambda gpu, out, x, y, grad: [Launch(kernel, (1,), len(x), [len(x), x, y, grad, out])],
    )
    x, y, grad = grid("cuda")
    for name, got in zip(FUNCTIONS, evaluate(x, y, grad)):
        try:
            assert_same(name, got, by_autograd(calling(name), x, y, grad), x, y)
        except AssertionError as error:
            raise AssertionError(name) from error

    angles = x * 1.01 ** torch.linspace(900, 8000, len(x), device="cuda")  # of which most take the long reduction
    found = dict(zip(FUNCTIONS, evaluate(angles, y, grad)))
    for name in ("sin", "cos"):
        assert_same(name, found[name], by_autograd(calling(name), angles, y, grad), angles, y)


def test_text_round_trips():
    text = "(x, b) t0 = add(x, -inf); t1 = softplus(t0, 1.0, 20.0); t2 = mul(t1, 1e-08); return t2, b, nan"
    assert str(Expression.parse(text)) == text


@pytest.mark.parametrize(
    "text",
    ["x", "(x) t0 = system(x); return t0", "(x) return y", "(x) return t0", "(x) return 1); exit(", "(x;) return x"],
)
def test_other_text_never_reaches_a_kernel(text):
    with pytest.raises(ValueError):
        Expression.parse(text)


def test_joined_expressions_share_their_work():
    first = Expression.parse("(x) t0 = tanh(x); return t0")
    second = Expression.parse("(b, x) t0 = exp(b); t1 = tanh(x); t2 = mul(t1, t0); return t2")
    assert str(Expression.join(["x", "b"], first, second, 0)) == (
        "(x, b) t0 = tanh(x); t1 = exp(b); t2 = mul(t0, t1); return t0, t2, 0.0"
    )


def test_derivatives_are_found_where_autograd_is_off():
    with torch.inference_mode():
        derivative = vjp(Expression.parse("(x) t0 = mul(x, 7.0); return t0"))
    assert derivative(torch.tensor(1.0), torch.tensor(2.0))[0] == 14
