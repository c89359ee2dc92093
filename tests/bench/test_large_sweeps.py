"""The sweeps of wide layers and large convolutions: their sizes, and their results at a small scale."""

from dataclasses import replace

import pytest
from harness import jobs
from harness.results import Result, Results, Setup
from harness.tables import markdown
from suites import SUITES, conv_chains, wide_layers
from support import ALWAYS

from fusion_backend.bench.benchmark import checked_runners


def check_agrees(task):
    """By the check that comes before timing, which raises on a wrong output or gradient."""
    (runner,) = checked_runners(task, {"fusion": {"backend": "fusion", "options": ALWAYS}}).values()
    with task.settings():
        output = runner.results()["output 0"]
    assert output.isfinite().all()
    assert output.numel() == 1 or output.std() > 1e-3 * output.abs().mean(), "a constant would hide any fault"


@pytest.mark.sampled(8)
@pytest.mark.parametrize("point", {(x.workload, x.run): x for x in wide_layers.POINTS}.values(), ids=str)
def test_a_wide_layer_agrees_with_eager(point):
    check_agrees(replace(point, shape=wide_layers.Shape(12, 264, 272)))  # still too wide for a chain


@pytest.mark.sampled(8)
@pytest.mark.parametrize("chain", conv_chains.SUITE.tasks, ids=str)
def test_a_convolution_chain_agrees_with_eager(chain):
    small = chain.convolution._replace(batch=2, sides=(6, 8, 10)[-len(chain.convolution.sides) :])
    check_agrees(replace(chain, convolution=small))


def test_the_convolutions_have_the_sizes_that_the_page_gives():
    for chain in {x.convolution: x for x in conv_chains.INFERENCE}.values():
        model, inputs = chain.build("meta")
        assert 2**24 <= model[0](*inputs).numel() <= 2**30, chain


def test_a_large_row_gets_its_verdict_without_a_gpu():
    assert jobs.verdict(wide_layers.SUITE, wide_layers.POINTS[0]) == {"matches": "linear 1 of 1"}


@pytest.mark.parametrize(("name", "bar"), [("wide_layers", 2.1), ("conv_chains", 1.5)])
def test_the_table_names_a_slow_row_and_a_low_mean(name, bar, tmp_path):
    results, setup, tasks = Results(tmp_path / "absent.json"), Setup("H100", "2.11", "new"), SUITES[name].tasks
    results.rows[name] = {str(task): Result(setup, gpu_ratio=3) for task in tasks}
    assert markdown(name, results).endswith("is 3.00 for `infer` and 3.00 for `train`.")
    results.rows[name] = {str(task): Result(setup, gpu_ratio=0.9 if task is tasks[0] else 1) for task in tasks}
    assert markdown(name, results).splitlines()[-2:] == [
        f"- Missed: {tasks[0]}: the ratio in GPU time is 0.90, and its bar 0.97",
        f"- Missed: the geometric mean in GPU time is 1.00, and its bar {bar}",
    ]
