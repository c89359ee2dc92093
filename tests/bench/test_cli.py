"""The `fusion-backend` command."""

import contextlib
import json
import re
import sys

import pytest
import torch
from support import ALWAYS, DEVICE, needs_cuda_build

from fusion_backend.bench import benchmark
from fusion_backend.bench.check import Checker
from fusion_backend.bench.factory import FactoryTask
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


def test_rows_are_ranked_by_their_distance_from_the_limit():
    def row(workload, ours, limit):
        times = {"eager": 900, "inductor": 80, "fusion": 2 * ours, "fusion reduce-overhead": ours}
        figures = {name: benchmark.Figures(us, us + 80, 1, None, limit / us) for name, us in times.items()}
        return benchmark.Row(Task(workload, "infer"), limit, figures)

    _, *lines = map(str.split, benchmark.ranking([row("near", 40, 30), row("far", 10, 1)]).splitlines())
    assert lines == [
        ["far", "infer", "fp32", "8.00x", "1.78x", "10.0%"],
        ["near", "infer", "fp32", "2.00x", "1.33x", "75.0%"],
        ["geometric", "mean", "4.00x", "1.54x"],
    ]


@pytest.mark.gpu
def test_the_benchmark_writes_a_table_and_json(tmp_path, capsys):
    main(["bench", "planar-small", "--passes", "infer", "--peers", "eager", "--json", str(tmp_path / "out.json")])
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row["contenders"]["fusion"].keys() == {"gpu_us", "call_us", "launches", "peak_bytes", "share_of_limit"}
    assert round(row["contenders"]["fusion"]["launches"]) == 1
    assert "best peer / ours" in capsys.readouterr().out


@pytest.mark.gpu
def test_rows_that_run_side_by_side_finish_before_a_failure_is_raised(tmp_path, capsys):
    out, options = tmp_path / "out.json", ["--passes", "infer", "--peers", "eager", "--jobs", "2"]
    with pytest.raises(SystemExit):
        main(["bench", f"{tmp_path}/missing.py:factory", "planar-small", *options, "--json", str(out)])
    (row,) = json.loads(out.read_text())["rows"]
    assert row["workload"] == "planar-small" and round(row["contenders"]["fusion"]["launches"]) == 1
    assert "there is no file" in capsys.readouterr().err


MODELS = """
import torch
from torch import nn
from sizes import WIDTH


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, words, scale=1):
        logits = self.head(self.table(words)).tanh() * scale
        return {"logits": logits, "best": logits.argmax(-1), "name": "tags"}


def bare():
    return Tagger(), torch.arange(9)


def listed():
    return Tagger(), [torch.arange(9), 2]


def named():
    return Tagger(), {"scale": 2, "words": torch.arange(9)}


def function():
    return lambda x, w: (x @ w).relu(), (torch.randn(5, 4), torch.randn(4, 3, requires_grad=True))


def forgetful():
    return Tagger()
"""


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A file whose name is that of another module, and which imports its neighbour."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sizes.py").write_text("WIDTH = 8")
    (tmp_path / "json.py").write_text(MODELS)
    return tmp_path / "json.py"


@pytest.mark.parametrize("factory", ["bare", "listed", "named", "function"])
def test_explain_reports_on_a_users_model(models, factory, capsys):
    main(["explain", f"{models}:{factory}", "--fuse", "always"])
    output = capsys.readouterr().out
    assert "1 match (1 fused)" in output and f"linear at {models}:" in output and "Coverage:" in output


def test_explain_says_what_a_card_would_get_on_any_machine(models, capsys):
    main(["explain", f"{models}:bare", "--gpu", "RTX4090"])
    assert "1 match (1 fused)" in capsys.readouterr().out


def test_explain_verifies_and_dumps(models, tmp_path, capsys):
    flags = ["--fuse", "always", "--pass", "infer", "--precision", "bf16", "--verify", "--dump", str(tmp_path / "d")]
    main(["explain", f"{models}:bare", *flags])
    assert "were run and agree: 1" in capsys.readouterr().out
    assert "bfloat16" in next(tmp_path.glob("d/*/rewritten.py")).read_text() and (tmp_path / "d/index.html").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{}", "not of the form file.py:factory"),
        ("absent.py:bare", "there is no file absent.py"),
        ("{}:bear", "has no function 'bear'"),
        ("{}:forgetful", "must return the model and its inputs"),
    ],
)
def test_a_bad_factory_is_named(models, name, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", name.format(models)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("factory", ["named", "function"])
def test_the_benchmarks_check_takes_a_users_inputs_and_outputs(models, factory):
    task = FactoryTask(f"{models}:{factory}", "train")
    model, inputs = task.build(DEVICE)
    runner = Runner(task, model, inputs, backend="fusion", options=ALWAYS)
    assert Checker(task, model, inputs).disagreement(runner) == ""


@pytest.mark.gpu
def test_the_benchmark_times_a_users_model(models, capsys):
    main(["bench", f"{models}:named", "--passes", "train", "--peers", "eager"])
    assert "best peer / ours" in capsys.readouterr().out


def doctors_lines(capsys):
    with contextlib.suppress(SystemExit):
        main(["doctor"])
    return {line.split()[0]: line for line in re.split(r"\n(?! )", capsys.readouterr().out.strip())}


@needs_cuda_build
def test_the_doctor_shows_each_part(capsys):
    lines = doctors_lines(capsys)
    assert [name for name, line in lines.items() if line.split()[1] != "ok"] == ["GPU"] * (DEVICE == "cpu")
    assert "launcher.so" in lines["Launcher"] and "planar_flow" in lines["Patterns"]


def test_the_doctor_says_how_to_mend_what_is_missing(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    lines = doctors_lines(capsys)
    for name, cure in (("Compiler", "set CXX"), ("Cache", "set FUSION_CACHE"), ("NVRTC", "a CUDA build of PyTorch")):
        assert "MISSING" in lines[name] and cure in lines[name]
    assert "skipped" in lines["Launcher"]
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
