"""The sweeps, as far as they go without timing. They read figures from a file in place of measuring them."""

import importlib
import json
import os
import re
import sys

import pytest
import targets

from fusion_backend.bench import race
from fusion_backend.bench.processes import Processes
from fusion_backend.bench.task import PASSES, Task

SWEEPS = ["attention_sweep", "conv_norm_sweep", "library_forms", "linear_sweep", "norm_blocks", "vae_sweep"]


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_prints_the_figures_that_it_resumes_from(name, tmp_path, monkeypatch, capsys):
    script, file = importlib.import_module(name), tmp_path / "figures.json"
    assert len({str(point) for point in script.POINTS}) == len(script.POINTS)
    assert {point.run for point in script.POINTS} == set(PASSES)  # any other would run with gradients
    monkeypatch.setattr(script, "POINTS", script.POINTS[-1:])
    monkeypatch.setattr(sys, "argv", [name, str(file)])
    for ours, slower in (20, False), (60, True):
        file.write_text(json.dumps({str(point): [30, ours, 0, 0] for point in script.POINTS}))
        with pytest.raises(SystemExit) as status:
            script.main()
        (cell,) = re.findall(rf"(\(?{30 / ours:.2f}\)?) \|", capsys.readouterr().out)
        assert status.value.code == (slower and "(" not in cell)


def test_the_run_of_all_bars_names_what_it_misses(tmp_path, monkeypatch, capsys):
    def row(task, ours_us, our_bytes=0):
        figures = {"inductor": race.Figures(100, 100, 9, 8, 0.1), "fusion": race.Figures(ours_us, 10, 1, our_bytes, 1)}
        return race.Row(task, 1, figures).as_json()

    def run(rows):
        file.write_text(json.dumps({"rows": rows}))
        with pytest.raises(SystemExit) as status:
            targets.main()
        return status.value.code

    file, (first, second, third, *rest) = tmp_path / "figures.json", targets.BARS
    monkeypatch.setattr(sys, "argv", ["targets", str(file)])
    assert run([row(task, 10) for task in targets.BARS]) is None
    assert "| planar-small infer fp32 | - | 100.0 | - | - | 10.0 | - | 2.5 | 10.00 |" in capsys.readouterr().out
    assert run([row(second, 50), row(third, 10, 9), *(row(task, 10) for task in rest)]).splitlines() == [
        f"{first}: not measured",
        f"{second}: the ratio in GPU time is 2.000, and its bar 4",
        f"{third}: the peak memory is 1 bytes above Inductor's",
    ]


def process_of(task):
    if task.workload == "bad":
        raise ValueError("no such model")
    return os.getpid()


def test_a_task_returns_to_the_process_that_prepared_it():
    bad, tasks = Task("bad", "infer"), [Task(name, "infer") for name in "abc"]
    with Processes(2) as processes:
        prepared = processes.side_by_side(process_of, [*tasks, bad])
        homes = [prepared[task].result() for task in tasks]
        assert homes[0] != homes[1] and homes == [processes.submit(process_of, task).result() for task in tasks]
    assert str(prepared[bad].exception()) == "no such model"
