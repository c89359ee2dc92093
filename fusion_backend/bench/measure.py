"""Times calls on a GPU. docs/benchmark.md describes the method."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from .task import STEP, Runner, Task, tensors_in

Call = Callable[[], Any]

_BLOCKS = 9
_BLOCK_SECONDS = 0.05
_PROFILED_CALLS = 20
_RECOVERY_SECONDS = 1.0  # of the clock, which a GPU lowers when large products take it to its power limit


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _seconds_per_call(call: Call, count: int) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    if isinstance(call, Runner):
        call.flush()
    synchronize()
    return (time.perf_counter() - start) / count


def call_times(calls: Mapping[str, Call]) -> dict[str, float]:
    """Wall time in µs of calls made back to back. The variants take turns, since the host's speed drifts."""
    counts = {name: max(5, int(_BLOCK_SECONDS / _seconds_per_call(call, 5))) for name, call in calls.items()}
    blocks = [{name: _seconds_per_call(call, counts[name]) for name, call in calls.items()} for _ in range(_BLOCKS)]
    return {name: 1e6 * statistics.median(block[name] for block in blocks) for name in calls}


def gpu_time(call: Call) -> tuple[float, float]:
    """The time in µs of one call's kernels and copies, and their number."""
    _seconds_per_call(call, _PROFILED_CALLS)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        _seconds_per_call(call, _PROFILED_CALLS)
    events = [e for e in profiler.events() if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    return sum(event.device_time for event in events) / _PROFILED_CALLS, len(events) / _PROFILED_CALLS


@functools.cache
def start_profiler() -> None:
    """Its first use in a process takes seconds."""
    gpu_time(torch.cuda.synchronize)


def peak_memory(runner: Runner) -> int:
    """The most bytes that one call holds at once, beyond the model and its inputs."""
    runner.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    runner()
    return torch.cuda.max_memory_allocated() - before


def _best_seconds(call: Call) -> float:
    return min(_seconds_per_call(call, 10) for _ in range(3))


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written each second by a large copy."""
    source = torch.rand(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / _best_seconds(lambda: target.copy_(source))


@functools.cache
def tensor_core_rate() -> float:
    """Operations each second in a large bfloat16 product."""
    a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    seconds = _best_seconds(lambda: a @ a)
    time.sleep(_RECOVERY_SECONDS)
    return 2 * len(a) ** 3 / seconds


def hardware_limit(task: Task, eager: Runner) -> float:
    """The time in µs that the task's unavoidable bytes or its products need, whichever is more."""
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:  # fast paths would hide products
        counter.mod_tracker.__exit__()  # its hooks on modules raise under torch.func.vjp, and only the total is needed
        outputs = eager()
    moved = sum(tensor.nbytes for tensor in (*eager.model.parameters(), *tensors_in((eager.inputs, outputs))))
    # Backward reads the inputs again and the outputs' gradients, and writes the parameters'.
    moved *= 1 if task.run == "infer" else 2
    # Adam reads a parameter, its gradient and two averages, and writes all but the gradient.
    moved += 7 * sum(x.nbytes for x in eager.model.parameters()) * (task.run == STEP)
    # TF32 runs at half of bfloat16's rate, and full precision takes three TF32 products.
    rate = tensor_core_rate() / {"bf16": 1, "tf32": 2, "fp32": 6}[task.precision]
    # By default, cuDNN convolves in TF32 at any matmul precision.
    seconds = sum(
        flops / (max(rate, tensor_core_rate() / 2) if "convolution" in str(op) else rate)
        for op, flops in counter.get_flop_counts().get("Global", {}).items()
    )
    return 1e6 * max(moved / copy_bandwidth(), seconds)
