"""What is fused in each of the five models, what remains, and how the report and the log say so."""

import json
import logging
import subprocess
import sys
from collections import Counter

import pytest
import torch
from support import ALWAYS, DEVICE, compiled, report_on
from torch import nn

from fusion_backend import explain
from fusion_backend.bench.workloads import WORKLOADS

VAE = "cat*2 linear*5 relu*2 mul*3 exp*2 add*3 sub*2 pow sum mse_loss truediv*2"
PATCHES = ("attention_patches", "conv2d flatten linear")
LAYERS = "transpose*12 multi_head_attention_forward*6 add*12 layer_norm*12 linear*12 relu*6"
AROUND_LAYERS = "unsqueeze expand cat getitem"
FRAGMENT = "conv_transpose2d batch_norm tanh max_pool2d group_norm"
FLOW = "zeros mul*32 sum*16 softplus*8 add*56 sub*16 pow*16 truediv*8 matmul*16 tanh*8 unsqueeze*32 abs*8 log*8"

# For each match: the ops that run, and the captured calls that they replace. Then the calls that remain.
PINNED = {
    "cvae train": ([("snapshot vae", VAE)], "randn"),
    "cvae eval": ([("vae", VAE)], "randn"),
    "cvit train": ([PATCHES, ("attention_encoder", f"{AROUND_LAYERS} {LAYERS}"), ("linear", "linear")], ""),
    "cvit eval": (
        [PATCHES, ("attention_encoder", f"{AROUND_LAYERS} _transformer_encoder_layer_fwd*6"), ("linear", "linear")],
        "",
    ),
    "convt train": ([("conv_transpose2d snapshot conv_norm", FRAGMENT)], "add_"),  # which counts the batches
    "convt eval": ([("conv_norm_convolving", FRAGMENT)], ""),
    "planar": ([("planar_flow", FLOW)], ""),
    "mlp": ([("linear", "linear*5 relu*4")], ""),
}
LAYOUT = {"getitem", "expand", "reshape", "unsqueeze", "permute", "detach", "_unsafe_view", "to"}


def counted(text):
    return Counter({name: int(count or 1) for name, _, count in (word.partition("*") for word in text.split())})


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("name", ["cvae", "cvit", "convt", "planar", "mlp"])
def test_which_ops_replace_what_and_which_nodes_remain(name, mode, tmp_path):
    model, inputs = WORKLOADS[f"{name}-small"]()
    with torch.set_grad_enabled(mode == "train"):
        report = report_on(model.train(mode == "train"), inputs, {**ALWAYS, "dump": tmp_path})
    (stages,) = (json.loads(path.read_text()) for path in tmp_path.glob("*/nodes.json"))

    def calls(stage, match):
        return [x["op"] for x in stages[stage] if x["kind"] == "call" and x["match"] == match]

    def names(ops, without=()):
        return Counter(name for op in ops if (name := op.rpartition(".")[2]) not in without)

    matches, remaining = PINNED.get(name) or PINNED[f"{name} {mode}"]
    assert len(report.matches) == len(matches)
    for i, (running, replaced) in enumerate(matches):
        assert names(calls("rewritten", i), LAYOUT) == counted(running)
        assert any(op.startswith(f"fusion.{report.matches[i].family}") for op in calls("rewritten", i))
        assert names(calls("captured", i)) == counted(replaced)
    assert names(calls("rewritten", None)) == counted(remaining)
    in_cudnn = " conv_transpose2d" * ((name, mode) == ("convt", "train"))
    assert names(part.op for part in report.coverage.left) == counted(remaining + in_cudnn)


def partly(x, w):
    y = (x @ w).relu()
    print(end="")
    for _ in range(2):
        y = y.T.cumsum(0)
    return y[:1].sort().values


def test_coverage_counts_nodes_and_bytes_over_all_graphs():
    inputs = torch.randn(10, 4, device=DEVICE), torch.randn(4, 6, device=DEVICE)
    report = explain(partly, *inputs, fusion_options=ALWAYS)
    coverage, fused = report.coverage, 4 * (40 + 24 + 60) + 4 * (60 + 60)
    assert (coverage.fused_nodes, coverage.nodes) == (2, 8)
    assert (coverage.fused_traffic, coverage.traffic) == (fused, fused + 960 + 96)
    assert [(x.op, x.nodes, x.traffic) for x in coverage.left] == [("cumsum", 2, 960), ("sort", 1, 96)]
    assert "2 of 8 nodes (25%) and 48% of the memory traffic are fused\n    left: cumsum at" in str(report)
    assert explain(partly, *inputs, fusion_options={"fuse": "never"}).coverage.fused_traffic == 0


def network(width=16):
    return nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()).to(DEVICE)


def coverage_of(function, *inputs):
    return explain(function, *(x.to(DEVICE) for x in inputs), fusion_options=ALWAYS).coverage


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin().sin().sin()

    @staticmethod
    def backward(ctx, grad):
        return grad.cos()


def pulled_back(net, x):
    y, pull = torch.func.vjp(net, x)
    return pull(y)


# With how many times the layers' traffic is left, at the least.
TRANSFORMS = {
    "vmap": (lambda net, x: torch.vmap(net)(x), 1),
    "grad": (lambda net, x: torch.func.grad(lambda x: net(x).sum())(x), 2),
    "vjp": (pulled_back, 2),
    "jvp": (lambda net, x: torch.func.jvp(net, (x,), (x,)), 1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_work_under_a_transform_that_is_not_searched_counts_as_left(name):
    net, x, (transformed, times) = network(), torch.randn(64, 2), TRANSFORMS[name]

    def opaque(x):
        with torch.autocast("cpu", enabled=False):
            return net(x)

    plain, coverage = coverage_of(net, x), coverage_of(lambda x: transformed(opaque, x), x)
    assert coverage.fused_traffic == 0 and times <= coverage.traffic / plain.traffic < times + 0.5
    assert coverage.nodes <= plain.nodes + 2
    assert all("not searched" in part.reason and "unknown" not in part.reason for part in coverage.left)


def test_the_body_of_a_function_counts_with_its_forward_pass():
    coverage = coverage_of(lambda x: Opaque.apply(x), torch.randn(10, requires_grad=True))
    assert coverage.traffic == 3 * 80 and "write it in plain ops" in coverage.left[0].reason


def test_calls_that_only_lend_their_shape_do_not_count():
    net, scale = network(), nn.Parameter(torch.ones(16, device=DEVICE))

    def policy(x):
        mean = net(x)
        lent = torch.zeros_like(mean.sort().values)
        mean.cumsum(0)
        return mean * scale.expand_as(mean).exp() + lent

    coverage = coverage_of(policy, torch.randn(8, 2))
    assert coverage.fused_nodes >= 4 and {x.op for x in coverage.left}.isdisjoint({"linear", "tanh", "sort", "cumsum"})


def test_the_log_has_each_graphs_report(caplog):
    with caplog.at_level(logging.INFO, "fusion_backend"):
        compiled(nn.Sequential(nn.Linear(3, 3), nn.ReLU()), {"remainder": "eager"})(torch.ones(2, 3))
    (record,) = (record for record in caplog.records if record.name.startswith("fusion_backend"))
    assert "linear at module 0" in record.getMessage() and "need an NVIDIA GPU" in record.getMessage()


def test_nothing_is_printed_by_default():
    code = f"import torch; torch.compile(torch.nn.Linear(2, 2), backend='fusion', options={ALWAYS})(torch.ones(3, 2))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not done.stdout and "linear" not in done.stderr and "fusion_backend" not in done.stderr
