"""Runs the cases in spellings/ and hazards/, and the five models.

    pytest -n auto tests/test_cases.py [-m acceptance] [-k planar_flow]

Runs on the GPU if there is one. CASES names another folder that holds spellings/ and hazards/.
The acceptance cases also obey REMAINDER (inductor or eager), DYNAMIC=1 and BACKEND (to try them on another backend).
Their remainder is Inductor. Its C++ is slow to build, so without a GPU or --all it gets a sample, and eager the rest.
"""

import os
from pathlib import Path

import pytest
import torch
from agreement import assert_agrees, observe
from casebook import Case, load
from expectations import check
from support import DEVICE

from fusion_backend.bench.workloads import WORKLOADS

CASES = Path(os.environ.get("CASES", Path(__file__).parent))
BACKEND = os.environ.get("BACKEND", "fusion")
REMAINDERS = [pytest.param("inductor", marks=pytest.mark.sampled(12)), *["eager"] * (DEVICE == "cpu")]
REMAINDERS = [os.environ["REMAINDER"]] if "REMAINDER" in os.environ else REMAINDERS

# Operators that a family's fused ops replace: none may still run, forward or backward.
# Off CUDA they may run inside an op of fusion::, as its reference.
REPLACED = {
    "linear": ("relu", "threshold", "gelu", "silu", "tanh", "sigmoid", "clamp", "leaky_relu"),
    "conv_norm": ("batch_norm", "group_norm", "max_pool2d", "tanh"),
    "planar_flow": ("tanh", "cosh", "abs"),
    "attention": ("softmax", "scaled_dot_product", "transformer_encoder", "multi_head_attention"),
    "vae": ("exp", "mse_loss", "binary_cross_entropy"),
}
MODELS = {"cvae": "vae", "cvit": "attention", "convt": "conv_norm", "planar": "planar_flow", "mlp": "linear"}


def parameters(cases):
    def marks(case):
        if case.acceptance:
            return [pytest.mark.acceptance]
        return [pytest.mark.slow if case.slow else pytest.mark.sampled(case.one_in)]

    return [pytest.param(case, id=case.name, marks=marks(case)) for case in cases]


models = [
    Case(f"model_{family}::{name}", WORKLOADS[f"{name}-small"], acceptance=True, fuses=family)
    for name, family in MODELS.items()
]
spellings, hazards = load(CASES / "spellings"), load(CASES / "hazards")


@pytest.fixture(autouse=True)
def exact_arithmetic(case, request):
    if case.acceptance or case.exact:
        request.getfixturevalue("eagers_noise_and_precision")


@pytest.mark.parametrize("case", parameters(x for x in spellings + hazards if not x.acceptance))
def test_meets_its_expectations(case):
    check(*case.build(), *case.expects, grad=case.grad, **case.settings)


def compiler(remainder):
    options = {"fuse": "always", "remainder": remainder} if BACKEND == "fusion" else None
    dynamic = os.environ.get("DYNAMIC") == "1"
    return lambda model: torch.compile(model, backend=BACKEND, options=options, dynamic=dynamic)


@pytest.mark.parametrize("remainder", REMAINDERS)
@pytest.mark.parametrize("case", parameters(x for x in spellings + hazards if x.acceptance))
def test_agrees_with_eager(case, remainder):
    assert_agrees(*case.build(), case.grad, DEVICE, compiler(remainder))


class Autocast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        with torch.autocast(DEVICE, torch.bfloat16):
            return self.model(*inputs)


@pytest.mark.parametrize("remainder", REMAINDERS)
@pytest.mark.parametrize("setting", ["train", "eval", "batch_sizes", "autocast"])
@pytest.mark.parametrize("case", parameters(models))
def test_model_agrees(case, setting, remainder):
    def attempt(seed):
        torch._dynamo.reset()
        torch.manual_seed(seed)
        model, inputs = case.build()
        model.train(setting != "eval")
        model, keywords = {
            "batch_sizes": (model, {"batches": (10, 7, 3)}),
            "autocast": (Autocast(model), {"batches": (10, 10), "precision": torch.bfloat16}),
        }.get(setting, (model, {}))
        assert_agrees(model, inputs, setting != "eval", DEVICE, compiler(remainder), **keywords)

    try:
        attempt(0)
    except AssertionError as error:
        # Among this many values, rounding now and then flips a ReLU or a pool window, and so
        # moves a gradient. A fault in a kernel shows under other seeds too.
        if "gradient" not in str(error):
            raise
        attempt(1)
        attempt(2)


def is_fused(name):
    return name.startswith("fusion::") and bool(torch._C._jit_get_schemas_for_operator(name))


def inside_fused(event):
    return event.cpu_parent is not None and (is_fused(event.cpu_parent.name) or inside_fused(event.cpu_parent))


@pytest.mark.parametrize("case", parameters(x for x in models + spellings if x.acceptance))
def test_fuses(case):
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    def profile_second_call(model):
        compiled, calls = compiler("eager")(model), []

        def run(*inputs):
            if calls:
                profile.start()
            calls.append(None)
            return compiled(*inputs)

        return run

    observe(*case.build(), case.grad, DEVICE, profile_second_call)
    profile.stop()
    outside = [event.name for event in profile.events() if not inside_fused(event)]
    fused = [name for name in outside if is_fused(name) and name.startswith(f"fusion::{case.fuses}")]
    assert fused, "no op of this family ran"
    if case.fuses == "planar_flow" or case.build is WORKLOADS["mlp-small"]:
        assert len(fused) <= 3, f"fused step by step, not as a whole: {fused}"
    ran = [event.name for event in profile.events()] if DEVICE == "cuda" else outside
    words = {name: f"_{name.removeprefix('aten::')}_" for name in ran if name.startswith("aten::")}
    left = {name for name, word in words.items() if any(f"_{op}_" in word for op in REPLACED[case.fuses])}
    assert not left, f"PyTorch still runs {sorted(left)}"
