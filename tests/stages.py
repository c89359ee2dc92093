"""Chains for the conv_norm ops, and what PyTorch computes for them in float64."""

from unittest import mock

import torch
import torch.nn.functional as F
from fusion_patterns.conv_norm import chain, ops
from fusion_patterns.conv_norm.stage import Norm, Stage, to_text

from fusion_backend.pattern import Expression


def activation(name):
    return Expression.parse(f"(x) t0 = {name}(x); return t0")


RELU, SILU, TANH = map(activation, ("relu", "silu", "tanh"))


def stage(norm="none", before=None, after=None, **options):
    """`norm` may also be "none", "running", or a number of groups."""
    return norm, {key: value for key, value in {"before": before, "after": after, **options}.items() if value}


CHAINS = {
    "upsampling": [stage("batch", TANH, window=(2, 2)), stage(2)],
    "upsampling, evaluated": [stage("running", TANH, window=(2, 2)), stage(2)],
    "vgg": [stage("batch", RELU, window=(2, 2))],
    "dcgan": [stage("batch", RELU)],
    "diffusion": [stage(2, SILU)],
    "not monotone": [stage("batch", SILU, TANH, window=(2, 2), ceil_mode=True)],
    "no norm": [stage("none", TANH, window=(2, 1))],
    "average": [stage("batch", SILU, window=(2, 3), pool="mean", ceil_mode=True), stage(1, TANH)],
    "group first": [stage(2, TANH, window=(3, 3)), stage("batch", SILU)],
}


class Chain:
    def __init__(self, stages, shape, dtype=torch.float32, device="cpu", parameter_dtype=torch.float32):
        def vector(grad=True):
            return torch.randn(shape[1], device=device, dtype=parameter_dtype).requires_grad_(grad)

        self.x = torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
        self.x.requires_grad_()
        self.stages, self.norms, self.running = [], [], []
        for kind, options in stages:
            groups = kind if isinstance(kind, int) else 0
            source = "group" if groups else "batch" if kind == "batch" else "given"
            self.stages.append(Stage(dtype, source, groups, 1e-3, 0.25 if kind == "batch" else None, **options))
            self.running += [vector(False), vector(False)] if kind == "batch" else []
            statistics = (vector(False), vector(False).abs() + 0.5) if kind == "running" else (None, None)
            parameters = (None, None) if kind == "none" else (vector(), vector())
            self.norms.append(Norm(None if self.norms else vector(), *statistics, *parameters))

    @property
    def tensors(self):
        return [x for norm in self.norms for x in norm]

    @property
    def leaves(self):
        return [x for x in (self.x, *self.tensors) if x is not None and x.requires_grad]

    def fused(self, channels_last=True):
        """The result, and the running statistics after the call."""
        running = [x.clone() for x in self.running]
        return [
            torch.ops.fusion.conv_norm(self.x, self.tensors, running, to_text(self.stages), channels_last),
            *running,
        ]

    def exact(self):
        x, statistics = self.x.double(), []
        for each, norm in zip(self.stages, self.norms):
            bias, mean, variance, weight, shift = (None if t is None else t.double() for t in norm)
            x = x if bias is None else x + bias[:, None, None]
            if each.norm == "batch":
                statistics += [x.detach().mean((0, 2, 3)), x.detach().var((0, 2, 3))]
            if each.norm == "group":
                x = F.group_norm(x.contiguous(), each.groups, weight, shift, each.eps)
            elif each.norm == "batch" or mean is not None:
                x = F.batch_norm(x, mean, variance, weight, shift, mean is None, 0.0, each.eps)
            pool = F.max_pool2d if each.pool == "max" else F.avg_pool2d
            (x,) = each.after(pool(*each.before(x), each.window, ceil_mode=each.ceil_mode))
            if each is not self.stages[-1]:
                x = x + (x.to(each.dtype) - x).detach()
        return [x, *(0.75 * old.double() + 0.25 * new for old, new in zip(self.running, statistics))]


def planned_launches(gpu, its_chain, channels_last=True):
    """The launches of one call on that GPU, with any backward pass. The chain's tensors are on the meta device."""
    found = []

    def planning(name):
        def run(*arguments):
            outputs = getattr(ops, name)(*arguments)
            found.extend(ops.PLANS[name.removesuffix("_op")](gpu, outputs, *arguments))
            return outputs

        return run

    names = ("statistics_op", "forward_op", "group_op", "totals_op", "backward_op")
    with mock.patch.multiple(chain, **{name: planning(name) for name in names}):
        y = its_chain.fused(channels_last)[0]
        if y.requires_grad:
            y.backward(torch.empty_like(y))
    return found
