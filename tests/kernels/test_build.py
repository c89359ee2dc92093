"""Everything builds from PyTorch's wheels alone. None of this needs a GPU."""

import ctypes
import subprocess
import sys
from itertools import chain

import encoders
import pytest
import stages
import test_pixels
import torch
from flows import make_flow
from fusion_patterns.planar_flow import plan
from fusion_patterns.rows import epilogue
from networks import DROPPED, Net, planned_launches
from support import launches_on, needs_cuda_build
from test_convolve import Case
from torch.utils._pytree import tree_map_only

import fusion_backend
from fusion_backend.pattern import Expression, Gpu, Kernel
from fusion_backend.runtime.cache import cached
from fusion_backend.runtime.launcher import build_launcher
from fusion_backend.runtime.nvrtc import compile_kernel
from fusion_backend.runtime.ops import on_meta, watching
from fusion_backend.runtime.toolchain import BuildError, source_folder

GPUS = [Gpu(80, 108, 163 << 10), Gpu(90, 132, 227 << 10), Gpu(120, 170, 99 << 10, slow_tensor_cores=True)]
FLOWS = [
    {"rows": 1 << 20, "dim": 32, "steps": 8},
    {"rows": 100, "dim": 3, "steps": 256, "by_row": "b", "log_det": "each", "dtype": torch.float16, "kept": range(128)},
    {"rows": 1 << 16, "dim": 1024, "steps": 40, "log_det": "none", "dtype": torch.bfloat16},
    {"rows": 100, "dim": 50, "steps": 256, "by_row": "wubc", "kept": range(0, 255, 2)},
]
NETWORKS = {  # with whether the backward pass recomputes
    "few rows": (Net(100, "float32", device="meta").mlp(20, 32, 3), True),
    "many rows in float32": (Net(1 << 20, "float32", device="meta").mlp(20, 32, 3), True),
    "branchless": (Net(1 << 20, "float32", device="meta").mlp(20, 64, 3), True),
    "many rows": (Net(1 << 20, "bfloat16", device="meta").mlp(32, 64, 16), True),
    "streamed": (Net(1 << 16, "float16", torch.float16, "meta").mlp(63, 256, 256, 256, 4), False),
    "dropout": (Net(100, "float32", device="meta").mlp(20, 32, 300, 3, text=DROPPED), False),
    "norms": (Net(100, "bfloat16", device="meta").normed(20, 50, 300, 3), False),
    "tied": (Net(1 << 16, "float32", device="meta").tied(40, 3), True),
    "tied in pieces": (Net(1 << 16, "bfloat16", device="meta").tied(200, 3, cut=True), False),
    "lookups": (Net(1 << 16, "float32", device="meta").edges(20, 64), True),
    "sums by index": (Net(1 << 16, "float32", device="meta").messages(6, 16), True),
    "interpolation": (Net(1 << 16, "float32", device="meta").field(2, 16), True),
    "sets": (Net(96, "bfloat16", device="meta").sets(20, 48), False),
    "wide": (Net(8, "tf32", device="meta").mlp(2048, 1000), False),
    "narrow vae": (Net(100, "float16", device="meta").vae(20, 32, 3, ("columns", "rows")), True),
    "wide vae": (Net(1 << 14, "bfloat16", device="meta").vae(784, 400, 20), False),
}
IMAGES = {  # with whether the output is channels-last
    "in shared memory": (stages.Chain(stages.CHAINS["upsampling"], (128, 64, 64, 64), device="meta"), False),
    "in two passes": (stages.Chain(stages.CHAINS["diffusion"], (2, 64, 99, 99), torch.bfloat16, "meta"), True),
    "in wide groups": (stages.Chain([stages.stage(1)], (128, 128, 11, 12), device="meta"), True),
    "ragged": (stages.Chain(stages.CHAINS["average"], (2, 3, 301, 299), torch.float16, "meta"), False),
    "sliding": (stages.Chain(stages.BLOCKS["alexnet"], (8, 64, 55, 55), device="meta"), True),
}
IMAGES["ragged"][0].x = IMAGES["ragged"][0].x.detach().contiguous().requires_grad_()


def attention_calls():
    fusion, x = torch.ops.fusion, torch.empty(9, 2, 20, 24, dtype=torch.float16, device="meta", requires_grad=True)
    scores = str(encoders.make_scores("masked", dtype=x.dtype))
    return {
        "core": lambda: fusion.attention(x, x, x, [x[..., :20] > 0], scores, [0, 1, 2, 3], "float16 float16"),
        "norm": lambda: fusion.attention_norm(x, x, x[0, 0, 0], None, 0.1, "float32"),
        "encoder": encoders.Encoder((10, 3, 30), 3, 50, precision="bfloat16", device="meta").fused,
        "gated encoder": encoders.Encoder((999, 19, 32), 2, 50, gate="packed", dropout=0.1, device="meta").fused,
        "decoder": encoders.Encoder((999, 5, 32), shared=2, rotation=(3, False), centres=False, device="meta").fused,
        "patches": encoders.Patches((99, 3, 8, 8), 4, 64, 24, True, device="meta").fused,
    }


ATTENTION = attention_calls()


def check_compiles(gpu, launch):
    assert launch.kernel.name.encode() in compile_kernel(launch.kernel, gpu.architecture)
    assert launch.shared_bytes <= gpu.shared_bytes
    assert 8 * len(launch.arguments) <= 32764


def launches_of(gpu, options):
    with torch.no_grad(), torch.device("meta"):
        flow = make_flow(**options, device="meta")
        outputs = torch.ops.fusion.planar_flow_forward(*flow, True)
        grads = torch.ops.fusion.planar_flow_backward(*flow, *outputs[:-1], True)
        return plan.forward(gpu, outputs, flow, True), plan.backward(gpu, grads, flow, *outputs[:-1], True)


@torch.no_grad()
def conv_norm_inference(gpu):
    return stages.planned_launches(gpu, *IMAGES["in shared memory"])


@needs_cuda_build
@pytest.mark.parametrize("options", FLOWS, ids=str)
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_kernels_compile_and_fit_the_device(gpu, options):
    forward, backward = launches_of(gpu, options)
    assert len(forward) == 1 and len(backward) <= 2
    for launch in forward + backward:
        check_compiles(gpu, launch)


@needs_cuda_build
@pytest.mark.sampled(9)
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_linear_kernels_compile_and_fit_the_device(gpu, network):
    for launch in planned_launches(gpu, *NETWORKS[network]):
        check_compiles(gpu, launch)


def test_the_uses_of_a_weight_share_an_accumulator():
    _, backward, _ = planned_launches(GPUS[1], *NETWORKS["tied"])
    assert backward.kernel.config.count("Layout::WeightGrad<") == 2 and backward.kernel.config.count(".add(") == 6


def totals_launch(parts):
    sums, weight = torch.empty(7, parts, device="meta"), torch.empty((), dtype=torch.float16, device="meta")
    expression = Expression.parse("(n, s, a) t0 = mul(s, a); t1 = div(t0, n); return t1, s")
    outputs = [torch.empty(7, dtype=dtype, device="meta") for dtype in (torch.bfloat16, torch.float32)]
    return epilogue.launch(expression, [7, sums, weight], [None, "sum", None], outputs, parts)


@needs_cuda_build
@pytest.mark.parametrize("parts", [1, 100, 100_000])
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_the_totals_kernel_compiles(gpu, parts):
    check_compiles(gpu, totals_launch(parts))


@needs_cuda_build
@pytest.mark.sampled(3)
@pytest.mark.parametrize("images", IMAGES)
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_conv_norm_kernels_compile_and_fit_the_device(gpu, images):
    for launch in stages.planned_launches(gpu, *IMAGES[images]) + conv_norm_inference(gpu):
        check_compiles(gpu, launch)


def pixel_launches(gpu, convolution, tail):
    model, x = test_pixels.build(convolution, tail, samples=4096)
    model, x, found = model.to("meta").requires_grad_(False), x.to("meta"), []
    with watching(lambda planner, arguments: found.append((planner, arguments))):
        fusion_backend.explain(model, x, fusion_options={"fuse": "always"})
    return [x for planner, arguments in found for x in planner(gpu, *tree_map_only(torch.Tensor, on_meta, arguments))]


def normed_tail(model, y):
    return torch.nn.functional.instance_norm(y).softmax(1)


@needs_cuda_build
@pytest.mark.parametrize(
    ("convolution", "tail", "kernel"),
    [
        ("3-D, upsampling", "softmax", "conv_norm_pixels"),
        ("wide", "pool, mean", "conv_norm_pixels"),
        ("1-D", "min, pool", "conv_norm_pixels"),
        ("3 x 3", normed_tail, "conv_norm_pixels"),
        ("deep", "pool, mean", "conv_norm_stored_pixels"),
        ("grouped, 3-D", normed_tail, "conv_norm_stored_pixels"),
    ],
)
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_the_kernels_of_a_large_convolution_compile_and_fit_the_device(gpu, convolution, tail, kernel):
    launches = pixel_launches(gpu, convolution, tail)
    assert kernel in [launch.kernel.name for launch in launches]
    for launch in launches:
        check_compiles(gpu, launch)


def convolving_launches(gpu, precision="tf32"):
    return launches_on(gpu, Case("upsampling", "upsampling", (128, 32, 32, 32), 64, precision, "meta").fused)


@needs_cuda_build
@pytest.mark.sampled(3)
@pytest.mark.parametrize("precision", ["exact", "tf32", "bfloat16"])
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_the_convolution_compiles_and_fits_the_device(gpu, precision):
    check_compiles(gpu, convolving_launches(gpu, precision)[0])


@needs_cuda_build
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_attention_kernels_compile_and_fit_the_device(gpu, name):
    for launch in encoders.planned_launches(gpu, ATTENTION[name]):
        check_compiles(gpu, launch)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_the_widest_stack_is_one_launch_that_fits(gpu):
    encoder = encoders.Encoder((3, 16, 256), 2, 1024, 6, device="meta")
    forward, backward = encoders.planned_launches(gpu, encoder.fused)
    assert max(forward.shared_bytes, backward.shared_bytes) <= gpu.shared_bytes
    assert ("__cluster_dims__" in forward.kernel.config) == (gpu.architecture >= 90)


def test_inference_holds_no_sum_for_each_thread_block_beside_the_extremes():
    clear, moments, *_ = conv_norm_inference(GPUS[1])
    sums = [x for x in moments.arguments if isinstance(x, torch.Tensor) and x.dtype == torch.float64]
    assert clear.kernel.name == "conv_norm_clear" and [x.shape for x in sums] == [(1, 64, 1, 2)]


def test_a_group_that_fits_only_without_the_static_shared_memory_takes_two_passes():
    def first_kernel(gpu):
        return stages.planned_launches(gpu, *IMAGES["in wide groups"])[0].kernel.name

    assert [first_kernel(gpu) for gpu in GPUS] == ["conv_norm_group", "conv_norm_group", "conv_norm_moments"]


def test_no_kernel_file_is_left_out_above():
    used = {launch.kernel.source for options in FLOWS for launch in chain(*launches_of(GPUS[0], options))}
    used |= {launch.kernel.source for network in NETWORKS.values() for launch in planned_launches(GPUS[0], *network)}
    used |= {launch.kernel.source for each in IMAGES.values() for launch in stages.planned_launches(GPUS[0], *each)}
    used |= {launch.kernel.source for launch in conv_norm_inference(GPUS[0]) + convolving_launches(GPUS[0])}
    used |= {x.kernel.source for call in ATTENTION.values() for x in encoders.planned_launches(GPUS[0], call)}
    used |= {x.kernel.source for each in ("wide", "deep") for x in pixel_launches(GPUS[0], each, "pool, mean")}
    used |= {launch.kernel.source for launch in pixel_launches(GPUS[0], "3 x 3", normed_tail)}
    used.add(totals_launch(1).kernel.source)
    # These have tests of their own.
    used |= {"common/snapshot.cu", "rows/pack.cu", "training/feed.cu", "training/update.cu"}
    used |= {"pairs/forward.cu", "pairs/backward.cu", "rows/bags.cu", "rows/table_sum.cu"}
    assert used == {path.relative_to(source_folder()).as_posix() for path in source_folder().rglob("*.cu")}


@needs_cuda_build
def test_the_launcher_builds_and_loads_without_a_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path / "a cache with $paces"))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    library = ctypes.CDLL(str(build_launcher()))
    library.fusion_install.restype = ctypes.c_char_p
    assert b"fusion_plan::absent" in library.fusion_install(b"absent")


@needs_cuda_build
def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"(?s)set CXX.*no-such-compiler"):
        build_launcher()
    assert not list(tmp_path.iterdir())


@needs_cuda_build
def test_the_cache_is_keyed_by_source_config_and_architecture(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path / "cache"))
    source = tmp_path / "fill.cu"

    def entries_after(body, config, architecture):
        source.write_text(f'#include "config.h"\nextern "C" __global__ void fill(int* x) {{ {body} }}')
        compile_kernel(Kernel(source, "fill", config), architecture)
        return len(list((tmp_path / "cache").iterdir()))

    assert entries_after("*x = N;", "#define N 1", 90) == 1
    assert entries_after("*x = N;", "#define N 1", 90) == 1
    assert entries_after("*x = N;", "#define N 2", 90) == 2
    assert entries_after("*x = -N;", "#define N 2", 90) == 3
    assert entries_after("*x = -N;", "#define N 2", 80) == 4
    with pytest.raises(BuildError, match='identifier "N" is undefined'):
        entries_after("*x = N;", "", 80)


def test_a_failed_build_leaves_no_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path))

    def fail(target):
        target.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("file", ["key"], fail)
    assert cached("file", ["key"], lambda target: target.write_text("whole")).content == b"whole"


def test_the_backend_needs_no_import_and_is_not_shadowed(tmp_path):
    (tmp_path / "patterns.py").write_text("raise SystemExit('the wrong patterns')")
    (tmp_path / "cuda_kernels").mkdir()
    script = """
import torch
def step(z, w, u):
    return z + u * torch.tanh(z @ w)[:, None]
step = torch.compile(step, backend="fusion", options={"fuse": "always", "remainder": "eager"})
step(torch.ones(3, 4), *torch.ones(2, 4))
print(torch.ops.fusion.planar_flow_forward)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "fusion.planar_flow_forward", done.stderr
