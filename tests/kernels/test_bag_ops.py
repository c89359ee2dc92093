"""The op for several calls of `embedding_bag`, against those calls in float64."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, fails_for_its_index, launches_on, needs_cuda_build
from test_build import GPUS, check_compiles

from fusion_backend import registry

registry.patterns()

CASES = {  # the calls, the width, the bags and the places of the first call, and the dtypes
    "one": (1, 1, 1, 1, torch.float32, torch.int64),
    "no places": (1, 4, 3, 0, torch.float32, torch.int64),
    "odd": (5, 7, 37, 150, torch.float32, torch.int32),
    "many calls": (31, 16, 20, 30, torch.bfloat16, torch.int64),
    "wide and long": (3, 522, 2, 90, torch.float16, torch.int64),
}


class Case:
    """Each table serves two calls, and the second is frozen. The calls differ in their sizes and their options."""

    def __init__(self, calls, width, bags, count, dtype, index, device=DEVICE):
        torch.manual_seed(0)
        tables = [torch.randn(9 + 300 * (i % 2), width, dtype=dtype) for i in range((calls + 1) // 2)]
        self.tables = [x.to(device).requires_grad_(i != 1) for i, x in enumerate(tables)]
        self.calls = [(i // 2, i % 3 == 1, (None, 2, -1, None)[i % 4]) for i in range(calls)]
        places = [torch.randint(len(tables[i // 2]), (count + i,), dtype=index) for i in range(calls)]
        starts = (torch.randint(count + 1, (bags + i - 1,), dtype=index).sort().values for i in range(calls))
        self.places, self.offsets = [x.to(device) for x in places], [F.pad(x, (1, 0)).to(device) for x in starts]
        self.weights = [torch.rand(count + i, dtype=dtype).to(device) if i % 3 == 2 else None for i in range(calls)]

    def fused(self):
        return torch.ops.fusion.linear_bags(
            self.tables, self.places, self.offsets, self.weights, json.dumps(self.calls)
        )

    def exact(self):
        tables = [x.double() for x in self.tables]
        return [
            F.embedding_bag(
                places,
                tables[table],
                offsets,
                mode="mean" if averages else "sum",
                per_sample_weights=None if weights is None else weights.double(),
                padding_idx=padding,
            )
            for (table, averages, padding), places, offsets, weights in zip(
                self.calls, self.places, self.offsets, self.weights, strict=True
            )
        ]

    def with_gradients(self, sums):
        loss = sum((y * (torch.arange(y.numel(), device=DEVICE) % 7 - 3).view_as(y)).sum() for y in sums)
        return [*sums, *torch.autograd.grad(loss, [x for x in self.tables if x.requires_grad])]


@pytest.mark.parametrize("name", CASES)
def test_sums_and_gradients(name):
    case = Case(*CASES[name])
    for found, exact in zip(case.with_gradients(case.fused()), case.with_gradients(case.exact()), strict=True):
        torch.testing.assert_close(found, exact.to(found.dtype), atol=1e-5, rtol=4 * torch.finfo(found.dtype).eps)


def test_a_padding_row_that_is_not_finite_is_left_out():
    case = Case(*CASES["odd"])
    case.calls = [(table, averages, 2) for table, averages, _ in case.calls]
    with torch.no_grad():
        for table in case.tables:
            table[2] = torch.nan
        torch.testing.assert_close(case.fused(), [y.float() for y in case.exact()])


def test_a_table_whose_sums_get_no_gradient_gets_none():
    case = Case(*CASES["odd"])
    case.fused()[0].sum().backward()
    assert [x.grad is None for x in case.tables] == [False, True, True]


def test_each_gradient_has_memory_of_its_own():
    case = Case(*CASES["odd"])
    grads = case.with_gradients(case.fused())[len(case.calls) :]
    assert [x.untyped_storage().nbytes() for x in grads] == [x.nbytes for x in grads]


def bags_with_a_place_of(place):
    case = Case(*CASES["odd"])
    case.places[3][5] = place
    case.fused()[3].cpu()


@pytest.mark.parametrize("place", [-1, 309])
def test_a_place_out_of_range_fails(place):
    fails_for_its_index(bags_with_a_place_of, place)


@needs_cuda_build
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_kernels_compile_and_fit_the_device(gpu):
    for launch in launches_on(gpu, Case(*CASES["many calls"], device="meta").fused):
        check_compiles(gpu, launch)
        assert 8 * len(launch.arguments) <= 4096
