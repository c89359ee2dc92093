"""The `fusion-backend` command."""

import json

import pytest
import torch
from support import DEVICE

from fusion_backend.bench.check import Checker
from fusion_backend.bench.task import Runner, Task
from fusion_backend.cli import main

without_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="describes a machine with no GPU")


@without_gpu
def test_the_demo_checks_all_models_and_says_that_no_kernel_ran(capsys):
    main(["demo"])
    output = capsys.readouterr()
    assert "[5/5] compiling" in output.err
    assert "planar_flow at" in output.out and output.out.count("agree with eager") == 5
    assert "no kernel ran" in output.out


@without_gpu
def test_the_benchmark_says_that_it_needs_a_gpu(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["bench"])
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["planer"], "unknown workload 'planer'"), (["--json", "absent/out.json"], "there is no folder absent")],
)
def test_bad_arguments_are_named(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_the_benchmarks_check_notices_a_wrong_result(error):
    task = Task("planar-small", "train")
    model, inputs = task.build("cpu")
    checker, runner = Checker(task, model, inputs), Runner(task, model, inputs)
    assert checker.disagreement(runner) == ""
    with torch.no_grad():
        runner.model.b[3] += error
    assert "is off by" in checker.disagreement(runner)


@pytest.mark.gpu
def test_the_benchmark_writes_a_table_and_json(tmp_path, capsys):
    main(["bench", "planar-small", "--passes", "infer", "--peers", "eager", "--json", str(tmp_path / "out.json")])
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row["contenders"]["fusion"].keys() == {"gpu_us", "call_us", "launches", "peak_bytes", "share_of_limit"}
    assert round(row["contenders"]["fusion"]["launches"]) == 1
    assert "best peer / ours" in capsys.readouterr().out
