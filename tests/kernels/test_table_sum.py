"""The op that adds up a table's gradient, against float64."""

import pytest
import torch
from support import DEVICE, launches_on, needs_cuda_build
from test_build import GPUS, check_compiles

from fusion_backend import registry

registry.patterns()


def table_sum(places, rows, height, paddings=None):
    return torch.ops.fusion.linear_table_sum(
        [height], [0] * len(places), places, rows, paddings or [-1] * len(places), [], []
    )[0]


def exact(places, rows, height, paddings=None):
    total = torch.zeros(height, rows[0].shape[-1], dtype=torch.float64, device=DEVICE)
    for index, terms, padding in zip(places, rows, paddings or [-1] * len(places), strict=True):
        total.index_put_([index], terms.double().masked_fill(index[..., None] % height == padding, 0), accumulate=True)
    return total


def uses(height, width, shapes, dtype=torch.float32):
    torch.manual_seed(0)
    places = [torch.randint(-height, height, shape, device=DEVICE) for shape in shapes]
    return places, [torch.randn(*shape, width, device=DEVICE).to(dtype) for shape in shapes]


HEIGHTS = pytest.mark.parametrize("height", [5, 3001], ids=["low", "high"])


@HEIGHTS
@pytest.mark.parametrize(
    ("width", "shapes", "dtype"),
    [
        (1, [(1, 1)], torch.float32),
        (7, [(300, 3), (0, 2), (11, 1)], torch.float32),
        (16, [(9, 2)] * 35, torch.bfloat16),
        (200, [(41, 1)], torch.float16),
        (3, [(0, 1)], torch.float32),
    ],
)
def test_sums(height, width, shapes, dtype):
    places, rows = uses(height, width, shapes, dtype)
    paddings = [i % 3 - 1 for i in range(len(shapes))]
    found, expected = (run(places, rows, height, paddings) for run in (table_sum, exact))
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-5)


@HEIGHTS
def test_many_tables_of_different_heights(height):
    places, rows = uses(height, 3, [(70 + i, 1) for i in range(40)])
    heights, tables = [height + i % 5 for i in range(31)], [i % 31 for i in range(40)]
    found = torch.ops.fusion.linear_table_sum(heights, tables, places, rows, [-1] * 40, [], [])
    for i, total in enumerate(found):
        torch.testing.assert_close(total, exact(places[i::31], rows[i::31], heights[i]).float())


@HEIGHTS
def test_strided_and_broadcast_arguments(height):
    (places,), (rows,) = uses(height, 12, [(6, 40)])
    places, rows = (
        [places.T, places[:1].expand(6, -1)],
        [rows.transpose(0, 1)[..., ::2], rows[..., :1].expand(-1, -1, 6)],
    )
    torch.testing.assert_close(table_sum(places, rows, height), exact(places, rows, height).float())


@HEIGHTS
def test_each_element_is_precise_at_its_own_scale(height):
    scales = torch.tensor([1e-37, 1e-20, 1.0, 1e20, 1e35], device=DEVICE)
    places = torch.arange(500, device=DEVICE).view(100, 5) % 5
    rows = (1 + torch.rand(100, 5, 5, device=DEVICE)) * scales[(places[..., None] + places[0]) % 5]
    found, expected = (run([places], [rows], height) for run in (table_sum, exact))
    torch.testing.assert_close(found, expected.float(), atol=0, rtol=1e-6)


@HEIGHTS
def test_terms_that_are_not_finite(height):
    inf, nan = float("inf"), float("nan")
    terms = [[inf, -inf, inf, nan, 3e38, 1], [inf, 2, -inf, inf, 3e38, 2], [-1, -inf, 1, 1, 0, 3]]
    arguments = [torch.full((1, 3), 2, device=DEVICE)], [torch.tensor([terms], device=DEVICE)], height
    torch.testing.assert_close(table_sum(*arguments), exact(*arguments).float(), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("height", [50, 1_000_000])
def test_the_order_of_the_terms_changes_no_bit(height):
    (places,), (rows,) = uses(50, 8, [(20_000, 1)])
    order = torch.randperm(len(places), device=DEVICE)
    assert torch.equal(table_sum([places], [rows], height), table_sum([places[order]], [rows[order]], height))


def test_rows_that_do_not_fit_their_places_are_refused():
    places, rows = uses(5, 4, [(3, 2)])
    with pytest.raises(ValueError, match="each place needs a row"):
        table_sum(places, [rows[0][:2]], 5)


@needs_cuda_build
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_the_kernel_compiles_and_fits_the_device(gpu):
    places, rows = ([x.to("meta") for x in each] for each in uses(5, 6, [(3, 2)] * 40, torch.bfloat16))
    check_compiles(gpu, launches_on(gpu, lambda: [table_sum(places, rows, 5)])[0])
