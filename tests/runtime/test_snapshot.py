"""The copy that Inductor cannot remove."""

import pytest
import torch
from support import DEVICE, needs_cuda_build
from test_build import GPUS, check_compiles

from fusion_backend.runtime import snapshot


def tensors():
    memory = torch.randn(40_000, device=DEVICE)
    sized = [memory[start : start + size] for start in (0, 1, 4) for size in (0, 1, 3, 1024, 1025, 30_001)]
    typed = [memory.to(dtype)[1:5002] for dtype in (torch.bool, torch.bfloat16, torch.float64, torch.int64)]
    matrix = memory.view(200, 200)
    laid_out = [matrix.T, matrix[:, 3], matrix[::2, 5:9], matrix[0].expand(7, 200), memory[0], memory.unfold(0, 9, 4)]
    return [*sized, *typed, *laid_out]


@pytest.mark.parametrize("times", [1, 3])  # which takes more than one launch
def test_each_copy_has_the_values_and_memory_of_its_own(times):
    given = tensors() * times
    copies = snapshot.snapshot(given, 0)
    torch.testing.assert_close(copies, given, rtol=0, atol=0)
    memories = [x.untyped_storage().data_ptr() for x in copies if x.numel()]
    assert len(set(memories)) == len(memories) and not {x.untyped_storage().data_ptr() for x in given} & set(memories)


def test_a_broadcast_tensor_is_copied_once_and_a_transposed_one_stays_so():
    x = torch.randn(3, 5, device=DEVICE)
    assert [y.stride() for y in snapshot.snapshot([x[0].expand(9, 5), x.T], 0)] == [(0, 1), (1, 5)]


def test_gradients_pass_through_and_none_stays_none():
    a, b = (torch.randn(4, device=DEVICE, requires_grad=True) for _ in range(2))
    wide, _, steady = snapshot.snapshot([a.expand(3, 4), b, a.detach()], 0)
    wide.sum().backward()
    assert a.grad.tolist() == [3] * 4 and b.grad is None and not steady.requires_grad


def test_opcheck():
    torch.library.opcheck(snapshot.forward_op, ([torch.randn(3, 5, device=DEVICE).T], 1))


@needs_cuda_build
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_the_kernel_compiles(gpu):
    given = [torch.empty(size, device="meta") for size in (1, 1025, 7)]
    (launch,) = snapshot._plan(gpu, given, given, 0)
    assert launch.grid == (4,)
    check_compiles(gpu, launch)
