"""Graphs of op calls that run in C++."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, needs_cuda_build, ops_run
from torch.fx.experimental.proxy_tensor import make_fx

from fusion_backend.runtime.execution import can_execute, taped

pytestmark = needs_cuda_build
aten = torch.ops.aten


def tape_of(function, *inputs):
    return taped(make_fx(function, tracing_mode="fake")(*inputs).graph)


def convolution_gradients(x):
    options = [0], [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    return aten.convolution_backward(x[:, :2, :1, :1], x, x, *options, [False, True, False])[1]


CALLS = {
    "defaults": lambda x: aten.slice(x),
    "keywords": lambda x: aten.add(x, x, alpha=0.5),
    "an empty list": lambda x: x[0, 0, 0, 0].view([]),
    "an optional list": lambda x: x.sum((1, -1), keepdim=True),
    "a dtype and a device": lambda x: x.to("cpu", torch.float16),
    "a string": lambda x: aten.div(x, x.abs(), rounding_mode="floor"),
    "an infinite number": lambda x: x.clamp(-torch.inf, 0),
    "a number for a tensor": lambda x: aten.mul.Tensor(x[0, 0, 0, 0].half(), 2.5),
    "a list of tensors": lambda x: torch.cat([x, x.neg(), x]),
    "a list with gaps": lambda x: x[:, x[0, 0, 0].argsort()[:2] % 3],
    "a list of results": lambda x: x.unbind(1)[2],
    "a tuple of results": lambda x: x.max(1)[1],
    "results that are None": convolution_gradients,
    "no result": lambda x: (torch._foreach_neg_([y := x.clone()]), y)[1],
    "no tensor argument": lambda x: torch.full((2, 3), 7, dtype=torch.int16, device=x.device),
    "channels-last": lambda x: x.clone(memory_format=torch.channels_last),
    "channels-last in 3-D": lambda x: x[None].clone(memory_format=torch.channels_last_3d),
    "contiguous": lambda x: x.mT.clone(memory_format=torch.contiguous_format),
    "the same layout": lambda x: x.mT.clone(memory_format=torch.preserve_format),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_kind_of_argument_and_result(call):
    x = torch.randn(2, 3, 4, 5, device=DEVICE)
    (result,) = tape_of(lambda x: [call(x)], x).run([x])
    torch.testing.assert_close(result, call(x), check_stride=True)


@pytest.mark.parametrize(
    ("signature", "taken"),
    [
        ("(Tensor?[] x, int[]? sizes, str? name) -> (Tensor, Tensor[])", True),
        ("(Tensor[][] x) -> Tensor", False),
        ("(Tensor x, int[][] sizes) -> Tensor", False),
        ("(Tensor x, (int, int) pair) -> Tensor", False),
        ("(Tensor x) -> int", False),
    ],
)
def test_which_ops_a_tape_takes(signature, taken):
    with torch.library._scoped_library("test_tape_kinds", "FRAGMENT") as library:
        library.define(f"op{signature}")
        assert can_execute(torch.fx.Graph().call_function(torch.ops.test_tape_kinds.op.default)) == taken


def test_outputs_may_be_inputs_repeats_and_none():
    x = torch.randn(3, device=DEVICE)
    given, nothing, first, second = tape_of(lambda x: (x, None, y := x.neg(), y), x).run([x])
    assert given is x and nothing is None and first is second and torch.equal(first, -x)
    assert tape_of(lambda x: [x], x).run([x])[0] is x


def test_the_profiler_sees_each_call():
    x = torch.randn(3, device=DEVICE)
    tape = tape_of(lambda x: [x.neg().exp()], x)
    assert {"aten::neg", "aten::exp"} <= set(ops_run(lambda: tape.run([x])))


def test_a_tensor_is_freed_after_its_last_use():
    memory, alive = [], []

    @torch.library.custom_op("test_tape::probe", mutates_args=())
    def probe(x: torch.Tensor) -> torch.Tensor:
        alive.append([each() is not None for each in memory])
        memory.append(weakref.ref(x.untyped_storage()))
        return x + 1

    probe.register_fake(torch.empty_like)
    inputs = [torch.zeros(3, device=DEVICE)]
    (result,) = tape_of(lambda x: [probe(probe(probe(x)))], *inputs).consume(inputs)
    assert not inputs and alive == [[], [False], [False, False]] and result.tolist() == [3, 3, 3]


def test_an_error_leaves_the_tape_usable():
    x = torch.randn(6, device=DEVICE)
    tape = tape_of(lambda x: [x.view(2, 3)], x)
    with pytest.raises(RuntimeError, match="invalid for input of size 5"):
        tape.consume([x[:5]])
    assert torch.equal(tape.consume([x])[0], x.view(2, 3))


def test_threads_share_a_tape():
    inputs = torch.arange(400.0, device=DEVICE).unbind()
    tape = tape_of(lambda x: [x.neg() + 1], inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert [y.item() for (y,) in pool.map(lambda x: tape.consume([x]), inputs)] == [1 - i for i in range(400)]
