"""The scan ops against float64. On a GPU, the sizes take the kernel through each of its layouts."""

from dataclasses import replace

import pytest
import torch
from fusion_patterns.rows.scan_pieces import scan_in_pieces
from support import DEVICE, launches_on, needs_cuda_build
from test_build import GPUS, check_compiles

from fusion_backend.rows.cell_scans import Layer, cell_scan
from fusion_backend.rows.scan import interpret_scan, parse, recipe

SETTINGS = {  # the tensors' dtype, and the error that is allowed
    "float32": (torch.float32, 3e-6),
    "tf32": (torch.float32, 3e-3),
    "bfloat16": (torch.bfloat16, 3e-2),
    "float16": (torch.float16, 4e-3),
}
SIZES = {  # by the layout that an H100 takes for them
    "one warp": (Layer("gru", 3, 9, True), 37),
    "one thread block": (Layer("lstm", 5, 40, True), 100),
    "a cluster of two": (Layer("lstm", 64, 128, True), 250),
    "a cluster of eight": (Layer("lstm", 256, 256, False), 10),
    "an uneven cluster": (Layer("lstm", 20, 200, True, 70), 33),
    "streams in a cluster": (Layer("gru", 200, 200, True), 1000),
    "streams in a thread block": (Layer("gru", 300, 256, True), 2000),
    "tall tiles": (Layer("lstm", 8, 64, True), 4000),
    "tall streams": (Layer("gru", 8, 250, True), 4001),
    "many rows": (Layer("lstm", 8, 32, True), 20001),
    "many wide rows": (Layer("gru", 8, 160, True), 9000),
}


def make(layer, rows, precision="float32", turns=7, reverse=False, device=DEVICE):
    scan = cell_scan(layer, turns, reverse, SETTINGS[precision][0], precision)

    def tensor(x):
        scale = 1 if x.has_rows else x.width**-0.5
        drawn = torch.randn((turns,) * (x in scan.varying) + x.sized(rows), device=device)
        return (scale * drawn).to(x.dtype).requires_grad_()

    return scan, list(map(tensor, scan.inputs))


def fused(scan, inputs):
    resolved, rows = scan_in_pieces(scan), inputs[0].shape[1]
    return resolved.run(lambda tensors: torch.ops.fusion.linear_scan(tensors, [rows], recipe(resolved.scan)), inputs)


def exact(scan, inputs):
    return interpret_scan(scan, [x.double() for x in inputs], [inputs[0].shape[1]], exact=True)


def check(scan, inputs, graded=None):
    found, true = fused(scan, inputs), exact(scan, inputs)
    seeds = {i: torch.randn_like(y) for i, y in enumerate(found) if graded is None or i in graded}
    tracked = [x for x in inputs if x.requires_grad]

    def gradients(results):
        return torch.autograd.grad([results[i] for i in seeds], tracked, [y.to(results[i]) for i, y in seeds.items()])

    for x, y in zip((*found, *gradients(found)), (*true, *gradients(true)), strict=True):
        assert x.shape == y.shape and (x - y).norm() <= SETTINGS[scan.body.precision][1] * y.double().norm()


@pytest.mark.parametrize("size", [pytest.param(x, marks=[pytest.mark.gpu] * (SIZES[x][1] > 250)) for x in SIZES])
def test_each_layout(size):
    check(*make(*SIZES[size], reverse=len(size) % 2 == 0))


@pytest.mark.parametrize("precision", list(SETTINGS)[1:])
@pytest.mark.parametrize(
    "size", ["a cluster of eight", pytest.param("streams in a thread block", marks=pytest.mark.gpu)]
)
def test_other_precisions(size, precision):
    check(*make(*SIZES[size], precision))


@pytest.mark.parametrize("graded", [[0], [1], [2], [1, 2]], ids=str)
def test_some_outputs_get_no_gradient(graded):
    check(*make(*SIZES["one thread block"]), graded)


@pytest.mark.parametrize("tracked", [0, 1, 4, 6])
def test_one_input_needs_a_gradient(tracked):
    scan, inputs = make(*SIZES["one thread block"])
    check(scan, [x.requires_grad_(i == tracked) for i, x in enumerate(inputs)])


@pytest.mark.parametrize(("rows", "turns"), [(0, 3), (1, 1)])
def test_the_least_sizes(rows, turns):
    check(*make(Layer("rnn_tanh", 3, 5, True), rows, turns=turns))


@pytest.mark.parametrize(
    "layer", [Layer("rnn_tanh", 8, 64, True), Layer("lstm", 8, 128, True), Layer("gru", 8, 256, True)]
)
def test_two_hundred_turns_are_nearly_as_exact_as_eager(layer):
    scan, inputs = make(layer, 32, turns=200)
    with torch.no_grad():
        true, eager = exact(scan, inputs), interpret_scan(scan, inputs, [32])
        assert (fused(scan, inputs)[0] - true[0]).norm() <= 4 * (eager[0] - true[0]).norm()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", ["one warp", "a cluster of eight", "an uneven cluster"])
def test_each_network_of_an_ensemble_has_its_own_result(size, precision):
    scans, inputs = zip(*(make(*SIZES[size], precision, turns=20) for _ in range(3)), strict=True)
    scan, rows = scans[0], SIZES[size][1]
    resolved = scan_in_pieces(replace(scan, body=replace(scan.body, ensemble=3)))
    stacked = [torch.stack(parts, int(x in scan.varying)) for x, *parts in zip(scan.inputs, *inputs, strict=True)]

    def run():
        return resolved.run(lambda x: torch.ops.fusion.linear_scan(x, [rows], recipe(resolved.scan)), stacked)

    with pytest.raises(ValueError, match="has no derivative"):
        run()
    with torch.no_grad():
        for y, *parts in zip(run(), *(exact(scan, x) for x in inputs), strict=True):
            true = torch.stack(parts, -3)
            assert (y - true).norm() <= SETTINGS[precision][1] * true.norm()


def test_the_kernel_does_not_depend_on_the_turns():
    short, long = (make(*SIZES["a cluster of two"], turns=turns, device="meta") for turns in (50, 5000))
    with torch.no_grad():
        kernels = [[x.kernel for x in launches_on(GPUS[1], lambda x=x: fused(*x))] for x in (short, long)]
    assert kernels[0][-1] == kernels[1][-1]


@needs_cuda_build
@pytest.mark.sampled(4)
@pytest.mark.parametrize("size", ["one warp", "an uneven cluster", "tall streams"])
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_the_kernels_compile_and_fit_the_device(gpu, size):
    with torch.no_grad():
        for launch in launches_on(gpu, lambda: fused(*make(*SIZES[size], device="meta"))):
            check_compiles(gpu, launch)


def test_the_text_reads_back():
    scan = scan_in_pieces(make(*SIZES["an uneven cluster"], reverse=True)[0]).scan
    assert parse(recipe(scan)) == scan


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda text, x: (text, [x[0][1:], *x[1:]]), "v0 must be"),
        (lambda text, x: (text, x[1:]), "expected 6 tensors"),
        (lambda text, x: (text.replace('"turns": 7', '"turns": 0'), x), "at least one turn"),
        (lambda text, x: (text.replace('{"v1"', '{"v0"'), x), "a carry has rows"),
        (lambda text, x: (text.replace('{"v1"', '{"v99"'), x), "missing or unknown"),
    ],
)
def test_bad_arguments_are_refused(change, problem):
    scan, inputs = make(Layer("rnn_relu", 3, 5, True), 4)
    text, inputs = change(recipe(scan_in_pieces(scan).scan), inputs)
    with pytest.raises(ValueError, match=problem):
        torch.ops.fusion.linear_scan_forward(inputs, [4], text)
