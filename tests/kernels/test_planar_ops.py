"""The planar-flow ops against autograd over plain PyTorch. With a GPU, this is the kernels' sweep."""

import pytest
import torch
from flows import leaves, make_flow, plain
from support import DEVICE

planar_flow = torch.ops.fusion.planar_flow

# What rounding to the dtype costs, relative to a tensor's norm. Beyond that, eager's own error sets the scale.
FLOOR = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def flat(outputs):
    z, log_det, kept = outputs
    return [z, *kept, log_det]


def results(flow, outputs):
    generator = torch.Generator().manual_seed(1)
    outputs = [x for x in flat(outputs) if x.requires_grad]
    grads = [torch.randn(x.shape, generator=generator).to(flow.z_dtype).to(x) for x in outputs]
    wanted = [x for x in leaves(flow) if x.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, grads, materialize_grads=True))
    groups = [[flow.z] * flow.z.requires_grad, *flow.parameters]
    joined = [torch.cat([next(found).flatten() for _ in group]) for group in groups if group]
    return [x.detach().double() for x in (*outputs[: 1 + len(flow.kept) + (flow.log_det != "none")], *joined)]


def check(flow):
    outputs = planar_flow(*flow)
    truth = plain(flow, torch.float64)
    assert [x.shape for x in flat(outputs)] == [x.shape for x in flat(truth)]
    assert [x.dtype for x in flat(outputs)] == [flow.z_dtype] * (1 + len(flow.kept)) + [flow.log_det_dtype]
    with torch.no_grad():
        for inferred, trained in zip(planar_flow(*flow), outputs):
            torch.testing.assert_close(inferred, trained, rtol=0, atol=0, equal_nan=True)
    found = results(flow, outputs), results(flow, plain(flow, torch.float32)), results(flow, truth)
    floor = max(FLOOR[x.dtype] for x in leaves(flow))
    for i, (got, eager, true) in enumerate(zip(*found, strict=True)):
        assert torch.equal(got.isnan(), eager.isnan()), i
        error, eager_error, size = ((x.nan_to_num(0)).norm() for x in (got - true, eager - true, true))
        assert error <= max(4 * eager_error, floor * size), f"result {i}: error {error:.2e} of {size:.2e}"


@pytest.mark.parametrize("by_row", ["", "wubc"])
@pytest.mark.parametrize("dim", [1, 2, 3, 5, 8, 12, 31, 32, 33, 50, 64, 100, 128, 257, 512, 1023, 1024])
def test_any_dim(dim, by_row):
    check(make_flow(77, dim, 3, by_row=by_row, device=DEVICE))


@pytest.mark.parametrize("by_row", ["", "wubc"])
@pytest.mark.parametrize("rows", [0, 1, 2, 31, 33, 129, 1025])
def test_any_number_of_rows(rows, by_row):
    check(make_flow(rows, 12, 3, by_row=by_row, device=DEVICE))


@pytest.mark.parametrize(
    ("dim", "steps", "by_row"),
    [(8, 1, ""), (2, 256, ""), (32, 256, ""), (200, 67, "b"), (1024, 23, ""), (4, 256, "wubc")],
)
def test_steps_beyond_one_chunk(dim, steps, by_row):
    check(make_flow(70, dim, steps, by_row=by_row, device=DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "dim", "steps", "by_row"),
    [
        (600_001, 1, 3, ""),
        (300_001, 2, 5, ""),
        (200_001, 3, 2, "b"),
        (150_001, 7, 4, "bc"),
        (100_001, 8, 8, ""),
        (130_001, 9, 12, "b"),
        (120_001, 20, 3, ""),
        (120_001, 32, 8, ""),
        (120_001, 32, 50, ""),
        (110_001, 50, 3, "c"),
        (60_001, 100, 30, ""),
        (30_001, 256, 3, ""),
        (30_001, 256, 8, ""),
        (15_001, 384, 9, ""),
        (15_001, 100, 4, "b"),
        (9_001, 1023, 3, ""),
        (9_001, 1024, 11, "b"),
        (50_001, 16, 3, "wubc"),
    ],
)
def test_blocks_that_take_several_tiles(rows, dim, steps, by_row):
    check(make_flow(rows, dim, steps, by_row=by_row, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["transposed", "shifted"])
def test_large_strided_batches(layout):
    check(make_flow(60_001, 64, 3, layout=layout, log_det="each", device="cuda"))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("by_row", ["", "b", "c", "w", "u", "wubc"])
def test_shared_and_per_sample_parameters_mix(by_row, stacked):
    check(make_flow(45, 8, 4, by_row=by_row, stacked=stacked, device=DEVICE))


@pytest.mark.parametrize("by_row", ["", "wubc"])
@pytest.mark.parametrize("log_det", ["each", "none"])
def test_other_log_determinant_outputs(log_det, by_row):
    check(make_flow(45, 8, 4, by_row=by_row, log_det=log_det, device=DEVICE))


@pytest.mark.parametrize("by_row", ["", "wubc"])
@pytest.mark.parametrize("layout", ["transposed", "shifted", "spaced"])
def test_strided_and_misaligned_tensors(layout, by_row):
    check(make_flow(45, 8, 4, by_row=by_row, stacked=layout == "transposed", layout=layout, device=DEVICE))


@pytest.mark.parametrize("by_row", ["", "wubc"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, by_row):
    check(make_flow(45, 12, 4, by_row=by_row, dtype=dtype, device=DEVICE))


def test_half_precision_samples_with_float_parameters():
    flow = make_flow(45, 12, 4, device=DEVICE)
    check(flow._replace(z=flow.z.detach().bfloat16().requires_grad_()))


@pytest.mark.parametrize("by_row", ["", "wubc"])
def test_results_may_be_wider_than_the_tensors(by_row):
    flow = make_flow(45, 12, 4, by_row=by_row, dtype=torch.bfloat16, device=DEVICE)
    check(flow._replace(log_det_dtype=torch.float32))
    wide = planar_flow(*flow._replace(z_dtype=torch.float32, log_det_dtype=torch.float32))
    torch.testing.assert_close(wide, plain(flow, torch.float32), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("by_row", ["", "wubc"])
@pytest.mark.parametrize("used", [0, 1], ids=["z", "log_det"])
def test_a_gradient_for_one_result_only(used, by_row):
    flow = make_flow(45, 12, 3, by_row=by_row, device=DEVICE)
    got, expected = (
        torch.autograd.grad(outputs[used].square().sum(), leaves(flow), allow_unused=True)
        for outputs in (planar_flow(*flow), plain(flow, torch.float64))
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "dim", "steps", "options"),
    [
        (77, 12, 4, {"kept": [0, 1, 2], "log_det": "each"}),
        (0, 12, 4, {"kept": [0, 1, 2], "log_det": "each"}),
        (77, 33, 5, {"kept": [1, 3], "by_row": "wubc"}),
        (45, 8, 3, {"kept": [1], "dtype": torch.bfloat16, "log_det": "none"}),
        (70, 200, 67, {"kept": range(0, 66, 5), "by_row": "b", "stacked": True}),
        pytest.param(40, 2, 256, {"kept": range(0, 255, 2)}, marks=pytest.mark.gpu),
        pytest.param(120_001, 32, 4, {"kept": [0, 1, 2]}, marks=pytest.mark.gpu),
        pytest.param(9_001, 1023, 5, {"kept": [0, 3]}, marks=pytest.mark.gpu),
    ],
)
def test_kept_steps(rows, dim, steps, options):
    check(make_flow(rows, dim, steps, device=DEVICE, **options))


@pytest.mark.parametrize("by_row", ["", "wubc"])
def test_kept_steps_take_strided_and_missing_gradients(by_row):
    flow = make_flow(45, 12, 5, by_row=by_row, kept=range(4), device=DEVICE)
    weights = torch.randn(12, 45, device=DEVICE)
    got, expected = (
        torch.autograd.grad(kept[0].sum() + (kept[2].T * weights).sum() + log_det.sum(), leaves(flow))
        for _, log_det, kept in (planar_flow(*flow), plain(flow, torch.float64))
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("last", "options"), [(0, {"stacked": True}), (1, {"stacked": True}), (1, {"by_row": "wubc"})])
def test_steps_after_the_last_kept_gradient_send_nothing_back(last, options):
    flow = make_flow(45, 12, 3, kept=[0, 1], device=DEVICE, **options)
    flow.by_step(flow.b)[2].data.fill_(float("nan"))
    got, expected = (
        torch.autograd.grad(sum(kept[: last + 1]).square().sum(), leaves(flow), allow_unused=True)
        for _, _, kept in (planar_flow(*flow), plain(flow, torch.float64))
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_samples_that_need_no_gradient():
    flow = make_flow(45, 12, 3, device=DEVICE)
    check(flow._replace(z=flow.z.detach()))


@pytest.mark.parametrize("by_row", ["", "wubc"])
def test_nan_stays_in_its_row(by_row):
    flow = make_flow(45, 12, 3, by_row=by_row, device=DEVICE)
    flow.z.data[7, 3] = float("nan")
    assert planar_flow(*flow)[1].isnan().nonzero().tolist() == [[7]]
    check(flow)


def test_expanded_incoming_gradients():
    flow = make_flow(45, 12, 3, device=DEVICE)
    got, expected = (
        torch.autograd.grad(z.sum() + log_det.mean(), leaves(flow))
        for z, log_det, _ in (planar_flow(*flow), plain(flow, torch.float64))
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_the_same_inputs_give_the_same_bits():
    flow = make_flow(120_001, 32, 8, device="cuda")
    first, second = (results(flow, planar_flow(*flow)) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    few = make_flow(64, 32, 2, dtype=torch.bfloat16, device="cuda")
    z = few.z.detach().repeat((1 << 20) + 1, 1).requires_grad_()
    moved, log_det, _ = planar_flow(*few._replace(z=z))
    (grad,) = torch.autograd.grad(moved, z, moved.detach())
    expected = planar_flow(*few)
    (expected_grad,) = torch.autograd.grad(expected[0], few.z, expected[0].detach())
    torch.testing.assert_close(
        (moved[-64:], log_det[-64:], grad[-64:]), (*expected[:2], expected_grad), rtol=2e-2, atol=2e-2
    )


@pytest.mark.parametrize(
    "options", [{}, {"by_row": "wubc"}, {"stacked": True, "log_det": "each", "kept": [0]}], ids=str
)
def test_opcheck(options):
    flow = make_flow(9, 6, 2, device=DEVICE, **options)
    torch.library.opcheck(planar_flow.default, tuple(flow))
    # The kernel ops have no derivative of their own, so they are checked without gradients.
    flow = type(flow)(*torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, tuple(flow)))
    forward, backward = torch.ops.fusion.planar_flow_forward.default, torch.ops.fusion.planar_flow_backward.default
    torch.library.opcheck(forward, (*flow, True))
    torch.library.opcheck(backward, (*flow, *forward(*flow, True)[:-1], True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda flow: {"w": flow.w[:2]}, "w must have an entry for each step"),
        (lambda flow: {"u": [u[:5] for u in flow.u]}, "u has the wrong shape"),
        (lambda flow: {"b": []}, "b must have an entry for each step"),
        (lambda flow: {"w": [flow.w[0].half(), *flow.w[1:]]}, "one dtype"),
        (lambda flow: {"log_det": "mean"}, "log_det must be"),
        (lambda flow: {"kept": [1, 0]}, "kept must list"),
        (lambda flow: {"kept": [2]}, "steps before the last"),
        (lambda flow: {"z": flow.z[0]}, r"z must be \[rows, dim\]"),
        (lambda flow: {"direction": "u"}, "not an expression"),
    ],
)
def test_bad_arguments_are_named(change, message):
    flow = make_flow(9, 6, 3, device=DEVICE)
    with pytest.raises(ValueError, match=message):
        planar_flow(*flow._replace(**change(flow)))
