"""Programs for the linear ops, and what PyTorch computes for them in float64."""

from itertools import accumulate, pairwise
from unittest import mock

import torch
from fusion_patterns.linear import ops, plan
from fusion_patterns.linear.program import FACTOR_DTYPES, Program, Step, Term

from fusion_backend.pattern import Expression

BIAS = "(y, b) t0 = add(y, b); return t0"
RELU = "(y, b) t0 = add(y, b); t1 = relu(t0); return t1"
TANH = "(y, b) t0 = add(y, b); t1 = tanh(t0); return t1"
SILU = "(y, b) t0 = add(y, b); t1 = silu(t0); return t1"


class Net:
    """Collects layers. Values are the numbers that `input` and `layer` give. `dtype` is that of the inputs."""

    def __init__(self, rows, precision="float32", dtype=torch.float32, device="cpu"):
        self.rows, self.precision, self.dtype, self.device = rows, precision, dtype, device
        self.tensors, self.widths, self.steps, self.outputs = {}, [], [], ()

    def input(self, *shape, scale=1.0, layout=lambda x: x, grad=True):
        tensor = layout((scale * torch.randn(shape, device=self.device)).to(self.dtype))
        self.tensors[len(self.widths)] = tensor.requires_grad_(grad)
        self.widths.append(tensor.shape[-1] if shape else 1)
        return len(self.widths) - 1

    def layer(self, stream, width, text=TANH, operands=None, dtype=None, **weight):
        spans = list(pairwise(accumulate((self.widths[x] for x in stream), initial=0)))
        w = self.input(width, spans[-1][1], scale=spans[-1][1] ** -0.5, **weight)
        operands = [self.input(width, scale=0.3)] if operands is None else operands
        expression = Expression.parse(text)
        results = tuple(range(len(self.widths), len(self.widths) + len(expression.outputs)))
        self.widths += [width] * len(results)
        terms = tuple(Term(x, w, *span) for x, span in zip(stream, spans))
        dtypes = (dtype or FACTOR_DTYPES[self.precision],) * len(results)
        self.steps.append(Step(width, terms, tuple(operands), expression, results, dtypes))
        self.outputs = results
        return results[0] if len(results) == 1 else results

    def mlp(self, *widths, text=TANH, **first):
        x = self.input(self.rows, widths[0], **first)
        for width in widths[1:-1]:
            x = self.layer([x], width, text)
        self.layer([x], widths[-1], BIAS)
        return self

    def nerf(self):
        x = position = self.input(self.rows, 63, grad=False)
        for i in range(8):
            x = self.layer([position, x] if i == 5 else [x], 256)
        self.layer([x], 4, BIAS)
        return self

    @property
    def program(self):
        return Program(self.precision, tuple(self.tensors), tuple(self.steps), tuple(self.outputs))

    def fused(self, recompute=True):
        return torch.ops.fusion.linear(list(self.tensors.values()), str(self.program), recompute)

    def exact(self):
        values = {x: tensor.double() for x, tensor in self.tensors.items()}
        for step in self.steps:
            y = torch.cat([values[term.value] for term in step.terms], 1) @ values[step.terms[0].weight].T
            values |= zip(step.results, step.expression(y, *(values[x] for x in step.operands)))
        return [values[x] for x in self.outputs]


def planned_launches(gpu, net, recompute):
    """The launches of a training step on that GPU. The network's tensors are on the meta device."""
    found = []

    def planner(inputs, text, *options):
        program = Program.parse(text)
        results = program.empty_results(inputs)
        found.extend(plan.launches(gpu, program, inputs, results, *options))
        return results

    with mock.patch.multiple(ops, forward_op=planner, backward_op=planner):
        outputs = net.fused(recompute)
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    return found
