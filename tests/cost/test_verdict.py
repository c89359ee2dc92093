"""The one decision for all families: its report, its timing and its cache."""

import contextlib
import json
import threading
from unittest import mock

import pytest
import torch
from support import DEVICE, ops_run
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from verdicts import AS_FAST, layers, matches

import fusion_backend
from fusion_backend import selection
from fusion_backend.cost import libraries, stopwatch, verdict
from fusion_backend.cost.cards import CARDS, published
from fusion_backend.cost.estimate import Estimate, Part
from fusion_backend.cost.verdict import Verdict
from fusion_backend.runtime import nvrtc
from fusion_backend.runtime.launcher import build_launcher
from fusion_backend.runtime.plan import Launch

H100 = published(CARDS["h100"].gpu)


def test_the_report_gives_a_gain_or_a_loss():
    (wins,) = matches(layers(32, 64, 64, 16), (4096, 32))
    (loses,) = matches(layers(1024, 1024), (16384, 1024), dtype=torch.bfloat16)
    assert wins.gain > 2 and f"expected gain {wins.gain:.2f}" in str(wins)
    assert loses.gain < 0.8 and f"{loses.fused_us:.1f} µs fused" in str(loses)


def test_a_match_that_reads_a_piece_of_a_split():
    first, second = layers(8, 16), layers(8, 8)

    def forward(x):
        left, right = first(x).cumsum(0).chunk(2, 1)
        return second(left + right), second(left + right)

    assert all(x.gain for x in matches(forward, (64, 8)))


def test_a_pool_whose_indices_are_not_used():
    norm = nn.GroupNorm(4, 16, device="meta")
    (match,) = matches(lambda x: nn.functional.max_pool2d(norm(x), 2, return_indices=True)[0], (8, 16, 8, 8))
    assert match.gain


def test_an_empty_batch_has_no_gain():
    model = layers(8, 16, 8)
    (match,) = matches(lambda x: nn.functional.mse_loss(model(x), x), (0, 8))
    assert match.applied and match.gain is None


@pytest.mark.skipif(DEVICE == "cuda", reason="is about a machine without a GPU")
def test_without_a_gpu_it_tells_what_an_h100_would_get():
    (here,) = fusion_backend.explain(layers(32, 64, 16).to_empty(device="cpu"), torch.empty(4096, 32)).matches
    assert "NVIDIA GPU" in here.reason and here.gain == pytest.approx(matches(layers(32, 64, 16), (4096, 32))[0].gain)


@pytest.mark.parametrize(("microseconds", "megabytes", "fused"), [(90, 110, True), (90, 200, False), (40, 200, True)])
def test_memory_beyond_the_limit_counts_against_a_match(microseconds, megabytes, fused):
    ours, theirs = Estimate([Part(microseconds, 0)], megabytes << 20), Estimate([Part(100, 0)], 100 << 20)
    given = verdict._compare(H100, ours, theirs).reason
    assert given == "" if fused else "200 MiB to Inductor's 100" in given


@pytest.mark.parametrize(
    ("shortfall", "rest", "taken"),
    [(1.0, lambda y: y, True), (10.0, lambda y: y, False), (1.0, lambda y: y.logcumsumexp(0), False)],
    ids=["for the direct path", "too slow", "no direct path anyway"],
)
def test_a_small_loss_is_taken_to_keep_the_direct_path(shortfall, rest, taken, monkeypatch):
    monkeypatch.setattr(selection.Judge, "__call__", lambda *_: Verdict(100.0, 100 - shortfall, AS_FAST, shortfall))
    model = layers(8, 8)
    assert [x.applied for x in matches(lambda x: rest(model(x)), (4, 8))] == [taken]


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """Every match is close, and the cache is empty. Gives the stopwatch, which is still the real one."""
    library = build_launcher()
    (tmp_path / library.name).write_bytes(library.read_bytes())
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path))
    monkeypatch.setattr("fusion_backend.cost.estimate._OUR_ERROR", 100.0)
    monkeypatch.setattr(verdict, "_SPARE_SECONDS", 1000)
    monkeypatch.setattr(verdict, "_untimed", {})
    monkeypatch.setattr(stopwatch, "call_microseconds", watch := mock.Mock(wraps=stopwatch.call_microseconds))
    return watch


def fuses(rows=256):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = layers(32, 64, 16).to_empty(device="cuda"), torch.randn(rows, 32, device="cuda")
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    run, state = torch.compile(model, backend="fusion"), torch.cuda.get_rng_state()
    torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)
    assert torch.equal(state, torch.cuda.get_rng_state())
    return "fusion::linear_forward" in ops_run(lambda: run(x))


@pytest.mark.gpu
@pytest.mark.parametrize("ours", [0.1, 1000.0])
def test_times_decide_a_close_match_and_a_warm_cache_repeats_that(timed, ours):
    timed.side_effect = lambda node, *_: ours if node.target.namespace == "fusion" else 5.0
    assert fuses() == (ours < 1) and timed.called
    timed.reset_mock()
    assert fuses() == (ours < 1) and not timed.called


@pytest.mark.gpu
def test_timing_runs_both_passes_and_leaves_the_random_state(timed, tmp_path):
    fuses()
    names = {call.args[0].target.name() for call in timed.call_args_list}
    assert {"fusion::linear_forward", "fusion::linear_backward", "aten::addmm", "aten::mm"} <= names
    (file,) = tmp_path.glob("*-verdict.json")
    assert all(x > 0 for x in json.loads(file.read_bytes()[:-32])[:2])


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def in_a_job():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("setting", [deterministic, in_a_job])
def test_nothing_is_measured_where_verdicts_must_repeat(timed, setting, monkeypatch):
    monkeypatch.setattr(stopwatch, "measured", measured := mock.Mock())
    with setting():
        fuses()
    assert not timed.called and not measured.called


@pytest.mark.gpu
def test_timing_stops_once_it_has_wasted_its_share(timed, monkeypatch):
    monkeypatch.setattr(verdict, "_SPARE_SECONDS", 0)
    fuses()
    assert not timed.called


def test_timing_does_not_wait_for_a_slow_kernel_that_the_estimate_declines(monkeypatch):
    monkeypatch.setattr(verdict, "_SPARE_SECONDS", 0.05)
    monkeypatch.setattr(nvrtc, "compile_kernel", lambda *_: finished.wait(60))
    finished, launch = threading.Event(), Launch(nvrtc.Kernel("slow.cu", "slow"), (1,), 32, ())
    ours, theirs = Estimate([Part(100, 50, launches=[launch])], 0), Estimate([Part(100, 50)], 0)
    judge = verdict.Judge(may_time=True, sealed=False)
    assert judge._timed(ours, theirs, H100, torch.device("cuda")) == (ours, theirs)
    finished.set()
    assert 0.05 <= judge._wasted < 60


@pytest.mark.parametrize(("ours", "fused"), [(99, False), (90, True)])
def test_a_match_that_was_timed_has_to_win_clearly(ours, fused):
    timed = (Estimate([Part(1, 1)], 0).timed(lambda _, time=time: time) for time in (ours, 100))
    assert (not verdict._compare(H100, *timed).reason) == fused


@pytest.mark.parametrize(("rows", "launches"), [(32, 2), (1 << 14, 1)])
def test_the_gap_in_a_split_product_is_not_timed(rows, launches):
    graph = make_fx(lambda x, w: x @ w)(
        torch.empty(rows, 4096, device="meta"), torch.empty(4096, 64, device="meta")
    ).graph
    (product,) = filter(libraries.multiplies, graph.nodes)
    assert libraries.launch_count(product) == launches


@pytest.mark.gpu
def test_a_card_s_rates_are_measured_once(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path))
    measure, device = stopwatch.measured.__wrapped__, torch.device("cuda", 0)
    card = measure(device, False)
    monkeypatch.setattr(stopwatch, "_rates", None)
    assert all(rate > 0 for rate in card.rates) and measure(device, False) == card


def bins(x):
    """Much work along a row, on few values."""
    for _ in range(3):
        x = x.view(len(x), 8, 8).softmax(-1).cumsum(-1).flatten(1)
    return x


@pytest.mark.parametrize(("cycles", "is_whole"), [(0.0, True), (40_000.0, False)])
def test_work_along_the_rows_has_to_beat_fusing_the_layers_alone(cycles, is_whole, monkeypatch):
    """The whole beats Inductor either way."""

    def estimate(joint, card, protected=()):
        found = real(joint, card, protected)
        moves = any("reduce(" in str(node.args) for node in joint.graph.nodes)
        if any(part.launches for part in found.parts):
            return found._replace(parts=[Part(1 + moves * card.rates.spending(cycles), 0.0)])
        return found

    real, model = verdict.estimate, layers(*[64] * 9)
    monkeypatch.setattr(verdict, "estimate", estimate)
    monkeypatch.setattr(verdict, "_untimed", {})
    whole, *others = matches(lambda x: bins(model(x)), (4096, 64), training=False)
    assert whole.gain > 1 and whole.applied == is_whole and [x.applied for x in others] == [True] * (not is_whole)
    assert is_whole or "with only its layers fused" in whole.reason


def test_a_loss_too_large_for_the_direct_path_is_searched_once(monkeypatch):
    monkeypatch.setattr(selection.Judge, "__call__", lambda *_: Verdict(100.0, 90.0, AS_FAST, 10.0))
    monkeypatch.setattr(selection, "choose", choose := mock.Mock(wraps=selection.choose))
    assert not matches(layers(8, 8), (4, 8))[0].applied and choose.call_count == 1


def test_close_losers_may_share_a_convolution(monkeypatch):
    """The chain is offered with its last activation and without, and both leave the convolution to cuDNN."""
    monkeypatch.setattr(selection.Judge, "__call__", lambda *_: Verdict(100.0, 99.0, AS_FAST, 1.0))
    convolution, scale = nn.Conv3d(16, 16, 3, device="meta"), torch.empty(16, 1, 1, 1, device="meta")

    def forward(x):
        return nn.functional.avg_pool3d(convolution(x), 2).sigmoid() * scale

    (match,) = matches(forward, (2, 16, 6, 6, 6), training=False)
    assert match.reason == AS_FAST


@pytest.mark.gpu
@pytest.mark.parametrize("cudnn", [0.1, 1e5])
@torch.no_grad()
def test_a_3d_convolution_is_timed_before_it_is_left_to_cudnn(timed, monkeypatch, cudnn):
    monkeypatch.setattr("fusion_backend.cost.estimate._OUR_ERROR", 0.0)
    timed.side_effect = lambda node, *_: cudnn if node.target.namespace == "aten" else 1000.0
    model, x = nn.Sequential(nn.Conv3d(48, 32, 5), nn.ReLU()).cuda(), torch.randn(8, 48, 24, 24, 32, device="cuda")
    (run := torch.compile(model, backend="fusion"))(x)
    assert timed.called and ("fusion::conv_norm_pixels" in ops_run(lambda: run(x))) == (cudnn > 1)
