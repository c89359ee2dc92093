"""The C++ launcher, through a small op of the tests' own."""

import functools
import tempfile
import threading
from pathlib import Path

import pytest
import torch

from fusion_backend.pattern import Kernel, Launch, kernel_op

pytestmark = pytest.mark.gpu

SOURCE = """
#include "common/types.cuh"
extern "C" __global__ void scale(Vector<float> x, double factor, float* y) {
  extern __shared__ float far_end[];
  far_end[15000] = x[blockIdx.x];
  y[blockIdx.x] = far_end[15000] * float(factor);
}
"""
plans = []


@functools.cache
def scale_op():
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "scale.cu").write_text(SOURCE)

    def plan(gpu, y, x, other, factor, threads):
        plans.append(x.storage_offset())
        kernel, scratch = Kernel(Path(folder.name, "scale.cu"), "scale"), torch.empty(len(x) + 3, device="meta")[3:]
        return [
            Launch(kernel, (len(x),), threads, [x, x.stride(0), factor, scratch], 64 << 10),
            Launch(kernel, (len(x),), threads, [scratch, 1, 1.0, y], 64 << 10),
        ]

    schema = "test_scale(Tensor x, Tensor? other, float factor, int threads) -> Tensor"
    return kernel_op(schema, fake=lambda x, *_: x.new_empty(x.shape), reference=None, plan=plan)


def scale(x, factor, other=None, threads=1):
    return scale_op()(x, other, factor, threads)


def test_python_is_asked_once_for_each_signature():
    x = torch.randn(103, device="cuda")
    plans.clear()
    for _ in range(2):
        for view, factor in [
            (x[:50], 2.0),
            (x[:50], 3.0),
            (x[1:51], 2.0),
            (x[:100:2], 2.0),
            (x[4:54], 2.0),
            (x[:0], 2.0),
        ]:
            assert torch.equal(scale(view, factor), view * factor)
    assert plans == [0, 0, 1, 0, 0]


def test_old_plans_are_dropped():
    x = torch.randn(5, device="cuda")
    for factor in range(1100):
        scale(x, float(factor))
    plans.clear()
    assert torch.equal(scale(x, 1099.0), 1099 * x) and not plans
    assert torch.equal(scale(x, 1.0), x) and len(plans) == 1


def test_launches_wait_for_the_current_stream_and_never_block_the_host():
    x, stream = torch.zeros(7, device="cuda"), torch.cuda.Stream()
    scale(x.fill_(0.0), 2.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000_000)
        y = scale(x.fill_(1.0), 2.0)
        assert not stream.query()
    stream.synchronize()
    assert y.tolist() == [2.0] * 7


def test_a_first_call_can_be_captured_in_a_cuda_graph():
    x, graph = torch.zeros(11, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = scale(x, 5.0)
    x.fill_(2.0)
    graph.replay()
    assert y.tolist() == [10.0] * 11


def test_threads_without_a_context_can_launch():
    x, results = torch.ones(13, device="cuda"), []
    scale(x, 2.0)
    threads = [threading.Thread(target=lambda i=i: results.append(scale(x, float(i % 4)))) for i in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(y[0].item() for y in results) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_failed_launch_raises():
    with pytest.raises(RuntimeError, match="fusion::test_scale: CUDA error"):
        scale(torch.ones(3, device="cuda"), 1.0, threads=4096)


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(RuntimeError, match="all tensors on one device"):
        scale(torch.ones(3, device="cuda"), 1.0, other=torch.ones(3))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used():
    x = torch.ones(3, device="cuda:1")
    assert torch.equal(scale(x, 2.0), 2 * x) and torch.cuda.current_device() == 0
