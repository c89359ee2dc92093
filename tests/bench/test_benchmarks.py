"""The benchmarks' runner, results and tables. No test looks at how long anything takes."""

import json
import math
import multiprocessing
import os
import re
import threading
from functools import partial

import fields
import pytest
import run
import torch
import write_docs
from harness import jobs, methods
from harness.results import PUBLISHED, Result, Results, Setup
from harness.tables import markdown
from suites import SUITES

from fusion_backend.bench import measure, side_by_side, workers
from fusion_backend.bench.task import PASSES, STEP, Runner, Task
from fusion_backend.bench.workers import Turn, run_jobs

OLD, NEW = Setup("H200", "2.11", "old"), Setup("H200", "2.11.0+cu130", "new")


def timed(setup, fields=None, **gpu_us):
    variants = {name: {"gpu_us": us} for name, us in gpu_us.items()}
    return Result(setup, variants, **fields or {}).with_ratios()


def test_the_page_is_what_the_script_writes():
    page = write_docs.PAGE.read_text("utf-8")
    assert sorted(re.findall(r"<!-- results: (\w+) -->", page)) == sorted(SUITES)
    assert write_docs.filled(page, Results(PUBLISHED)) == page, "run benchmarks/write_docs.py"


def test_the_chart_shows_the_published_ratios():
    labels = re.findall(r">(\d+\.\d)x<", write_docs.PAGE.with_name("speed.svg").read_text("utf-8"))
    published = Results(PUBLISHED).rows
    steps = (x for name, x in published["jax"].items() if " step " in name)
    ratios = [x.figure("reduce-overhead", "call_us") / x.figure("fusion", "call_us") for x in steps]
    ratios += [x.call_ratio for name, x in published["fields"].items() if " infer " in name]
    assert labels == [f"{ratio:.1f}" for ratio in ratios]


def test_each_row_has_a_name_of_its_own_and_each_published_one_a_task():
    published = Results(PUBLISHED)
    for name, suite in SUITES.items():
        names = {str(task) for task in suite.tasks}
        assert len(names) == len(suite.tasks) and published.rows[name].keys() <= names
        assert {task.run for task in suite.tasks} <= {*PASSES, STEP}  # any other would run with gradients


def test_saving_loses_nothing(tmp_path):
    results = Results(PUBLISHED)
    results.file = tmp_path / "copy.json"
    results.save()
    assert results.file.read_text() == PUBLISHED.read_text()


def test_a_row_without_baselines_keeps_those_of_the_same_card():
    old = timed(OLD, inductor=30, fusion=20, **{"fusion reduce-overhead": 5})
    merged = timed(NEW, fusion=10).after(old)
    assert merged == timed(NEW, {"baseline_commit": "old"}, inductor=30, fusion=10) and merged.gpu_ratio == 3
    assert timed(NEW._replace(commit="newer"), fusion=10).after(merged).baseline_commit == "old"
    for new in timed(NEW._replace(card="H100"), fusion=10), timed(NEW, eager=50, fusion=10):
        assert new.after(old) == new


def test_a_table_names_each_setup_and_each_failure(tmp_path):
    results, (first, second, third, *_) = Results(tmp_path / "absent.json"), map(str, SUITES["vae"].tasks)
    results.rows["vae"] = {
        first: timed(OLD, {"taken": True}, inductor=9, fusion=10),
        second: timed(OLD, {"taken": False}, inductor=5, fusion=10),
        third: Result(NEW, error="TimeoutError"),
    }
    assert markdown("vae", results).splitlines() == [
        "H200, PyTorch 2.11, commit old.",
        f"H200, PyTorch 2.11, commit new for {third}.",
        "",
        "| Widths | Rows | fp32 infer | fp32 train | bf16 infer |",
        "| --- | --- | --- | --- | --- |",
        "| 64, 64, 8 | 128 | 0.90 | (0.50) | failed |",
        "",
        f"- Failed: {third}: TimeoutError",
        f"- Missed: {first}: the ratio in GPU time is 0.90, and its bar 0.97",
    ]


@pytest.mark.parametrize(
    ("suite", "line"),
    [("linear", "| infer | layers | 2.83 (2.00 to 4.0) |"), ("attention", "| SDPA | 64 | 1, 2, 3 | 2.00 to 4.0 |")],
)
def test_a_range_leaves_out_the_rows_that_auto_declines(suite, line):
    results, tasks = Results(PUBLISHED), [x for x in SUITES[suite].tasks if (x.run, x.precision) == ("infer", "fp32")]
    rows = zip(tasks, (2, 4, 1))
    results.rows[suite] = {str(task): timed(NEW, {"taken": us > 1}, inductor=us, fusion=1) for task, us in rows}
    assert markdown(suite, results).splitlines()[4:] == [line]


def test_the_reference_rows_bars_name_what_misses_them():
    def result(ratio, peak_mib):
        return Result(NEW, {"inductor": {"peak_mib": 8}, "fusion": {"peak_mib": peak_mib}}, ratio, 10)

    suite = SUITES["reference"]
    _, second, third, *_ = results = dict.fromkeys(suite.tasks, result(10, 8))
    assert list(suite.misses(results)) == []
    assert list(suite.misses(results | {second: result(2, 24), third: result(10, 9)})) == [
        f"{second}: the ratio in GPU time is 2.00, and its bar 4",
        f"{third}: the peak memory is 9.00 MiB, and Inductor's 8.00",
    ]


def test_the_field_models_bars_are_for_the_means():
    suite = SUITES["fields"]
    assert list(suite.misses(dict.fromkeys(suite.tasks, Result(NEW, gpu_ratio=4, call_ratio=3)))) == []
    assert list(suite.misses(dict.fromkeys(suite.tasks, Result(NEW, gpu_ratio=3, call_ratio=2)))) == [
        "the geometric mean in GPU time is 3.00, and its bar 3.6",
        "the geometric mean of inference in call time is 2.00, and its bar 2.5",
    ]


def test_the_steps_are_set_against_jax_and_not_the_best_baseline(tmp_path):
    def result(jax_us):
        call_us = {"reduce-overhead": 50, "jax": jax_us, "fusion": 100}
        return Result(NEW, {name: {"call_us": us} for name, us in call_us.items()})

    results, steps = Results(tmp_path / "absent.json"), [x for x in SUITES["jax"].tasks if x.run == STEP]
    results.rows["jax"] = {str(task): result(400) for task in steps}
    assert markdown("jax", results).endswith("The geometric mean of the ratios is 4.0 for `step`.")
    results.rows["jax"][str(steps[0])] = result(90)
    lines = markdown("jax", results).splitlines()
    assert "| ppo | step | 50 | 90 | 100 | 0.90 |" in lines
    assert lines[-2:] == [
        "- Missed: ppo step fp32: the ratio to JAX in call time is 0.90, and its bar 1",
        "- Missed: the geometric mean of the steps' ratios is below 3",
    ]


def logged(log, name, crashes=False):
    for stage, turn in enumerate([Turn.ALONE, Turn.SIDE_BY_SIDE, Turn.ALONE]):
        with log.open("a") as file:
            print(name, stage, file=file)
        yield turn
        if crashes:
            os._exit(1)
    return os.getpid()


def test_jobs_keep_step_in_processes_of_their_own(tmp_path):
    log = tmp_path / "log"
    homes = dict(run_jobs({name: partial(logged, log, name) for name in "ab"}, workers=2))
    assert len({*homes.values(), os.getpid()}) == 3
    assert log.read_text().splitlines()[2:4] == ["a 1", "b 1"]  # in turn, and after all first stages


def test_a_crash_ends_one_job_and_its_neighbour_starts_again(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_SPAWN", multiprocessing.get_context("fork"))  # which saves importing PyTorch twice
    log = tmp_path / "log"
    outcomes = dict(run_jobs({name: partial(logged, log, name, name == "a") for name in "ab"}, workers=1, share=2))
    assert isinstance(outcomes["a"], RuntimeError) and isinstance(outcomes["b"], int)
    assert log.read_text().splitlines() == ["a 0", "b 0", "b 0", "b 1", "b 2"]


def endless():
    yield threading.Event().wait()


def test_a_job_that_never_ends_does_not_stop_the_next():
    outcomes = dict(run_jobs(dict.fromkeys("ab", endless), workers=1, time_limit=0.1))
    assert {name: type(x) for name, x in outcomes.items()} == dict.fromkeys("ab", TimeoutError)


def in_this_process(work, *_, **__):
    for key, job in work.items():
        try:
            stages = job()
            while True:
                next(stages)
        except StopIteration as end:
            yield key, end.value
        except Exception as error:
            yield key, error


@pytest.fixture
def own_limits():
    """A job lifts Dynamo's limits for its process."""
    config = torch._dynamo.config
    with config.patch({name: getattr(config, name) for name in ("recompile_limit", "accumulated_recompile_limit")}):
        yield


@pytest.fixture
def made_up_figures(monkeypatch, own_limits):
    """The runner takes its paths for a GPU, with no other process, and with these figures."""
    for module in methods, side_by_side:
        monkeypatch.setattr(module, "run_jobs", in_this_process)
    monkeypatch.setattr(methods, "default_device", lambda: "cuda")
    monkeypatch.setitem(jobs.VARIANTS, "fusion", {})  # which then compiles nothing
    monkeypatch.setattr(measure, "call_times", lambda calls: {name: 80 / len(name) for name in calls})
    monkeypatch.setattr(measure, "gpu_time", lambda call: (8, 2))
    monkeypatch.setattr(measure, "peak_memory", lambda runner: 3 << 20)
    monkeypatch.setattr(measure, "hardware_limit", lambda task, runner: 2)
    monkeypatch.setattr(measure, "start_profiler", lambda: None)


def rows_after(file, *arguments):
    run.main([*arguments, "--output", str(file), "--default-mode"])
    return {row["row"]: row for each in json.loads(file.read_text()) for row in each["rows"]}


@pytest.mark.usefixtures("made_up_figures")
def test_the_runner_records_figures_and_what_auto_takes(tmp_path):
    filters = ["--rows", "mlp-small", "8 infer fp32 128 ", "--passes", "infer", "--baselines"]
    figures = {"gpu_us": 8, "launches": 2, "peak_mib": 3}
    whole = {**figures, "call_us": 13.3333, "share_of_limit": 0.25}
    swept = {"row": "64, 64, 8 infer fp32 128 rows", "variants": {"fusion": figures}}
    rows = rows_after(tmp_path / "out.json", "reference", "vae", *filters)
    assert list(rows.values()) == [{"row": "mlp-small infer fp32", "variants": {"fusion": whole}}, swept]
    (row,) = rows_after(tmp_path / "always.json", "vae", "--always", *filters).values()
    assert row.pop("expected_ratio") > 1 and row == {**swept, "taken": True}
    assert list(rows_after(tmp_path / "always.json", "vae", "--resume", *filters).values()) == [swept]


@pytest.mark.usefixtures("made_up_figures")
def test_a_failed_row_is_recorded_and_is_the_only_one_to_resume(tmp_path, monkeypatch, capsys):
    file, arguments = tmp_path / "out.json", ["reference", "--rows", "mlp-small", "--resume", "--baselines"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="infer fp32: ZeroDivisionError"):
        patch.setattr(measure, "hardware_limit", lambda task, runner: 1 / (task.run == "train"))
        rows_after(file, *arguments)
    errors = [x.error for x in Results(file).rows["reference"].values()]
    assert errors == ["ZeroDivisionError: division by zero", None]
    capsys.readouterr()
    assert not any("error" in row for row in rows_after(file, *arguments).values())
    assert capsys.readouterr().out == "reference: mlp-small infer fp32: gpu_us 8, call_us 13.333\n"


@pytest.mark.usefixtures("made_up_figures")
def test_a_changed_rule_is_set_against_the_files_times(tmp_path):
    results, task = Results(tmp_path / "out.json"), SUITES["vae"].tasks[0]
    results.rows["vae"][str(task)] = timed(OLD, {"taken": False}, inductor=5, fusion=10)
    results.save()
    with pytest.raises(SystemExit, match=r"the ratio in GPU time is 0\.50, and its bar"):
        rows_after(results.file, "vae", "--rules-only")
    renewed = Results(results.file).rows["vae"]
    verdict = {"taken": True, "expected_ratio": renewed[str(task)].expected_ratio}
    assert verdict["expected_ratio"] > 1 and renewed == {str(task): timed(OLD, verdict, inductor=5, fusion=10)}


def test_a_field_models_step_is_checked_and_runs(monkeypatch, own_limits):
    monkeypatch.setattr(measure, "call_times", lambda calls: {name: call().item() for name, call in calls.items()})
    (task,) = (x for x in SUITES["steps"].tasks if x.workload == "mlp_classifier")
    ((_, losses),) = in_this_process({task: partial(jobs.on_the_cpu, task, ["eager", "fusion"])})
    assert losses["fusion"]["call_us"] == pytest.approx(losses["eager"]["call_us"], rel=1e-3)


def test_the_hardwares_limit_counts_products_under_vjp(monkeypatch):
    monkeypatch.setattr(measure, "copy_bandwidth", lambda: math.inf)
    monkeypatch.setattr(measure, "tensor_core_rate", lambda: 6e6)  # in float32, one operation a µs
    task, points = Task("sdf", "infer"), torch.randn(1, 3)
    runner = Runner(task, fields.EikonalSDF(), (points, points))
    weights = sum(x.numel() for x in runner.model.parameters() if x.dim() == 2)
    assert measure.hardware_limit(task, runner) == pytest.approx(3 * 2 * weights)  # twice forward, and once back


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rows", "planer"], "no row passes the filters"),
        (["--output", "absent/out.json"], "there is no folder absent"),
        (["--output", __file__], "is not a file of results"),
        (["--baselines", "jax"], "only the suite jax has models in JAX"),
        (["--always"], "--always: it is for the suites planar_flow, linear"),
        (["--workers", "0"], "0 is not positive"),
    ],
)
def test_bad_arguments_are_named(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run.main(["reference", "--output", str(tmp_path / "out.json"), *arguments])
    assert message in capsys.readouterr().err
