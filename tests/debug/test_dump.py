"""The files of a graph dump. test_dump_page.py has the page that shows them."""

import ast
import json
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from models import planar
from support import ALWAYS, DEVICE, compiled, needs_cuda_build
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusion_backend import explain
from fusion_backend.bench.task import Runner, Task
from fusion_backend.rows.text import parse
from fusion_backend.runtime import driver
from fusion_backend.runtime.nvrtc import Kernel, compile_kernel, whole_source

STAGES = ("captured", "normalised", "rewritten")


def dump(model, inputs, folder, options=ALWAYS, **keywords):
    compiled(model.to(DEVICE), {**options, "dump": folder}, **keywords)(*(x.to(DEVICE) for x in inputs))
    return graphs_in(folder)


def graphs_in(folder):
    return sorted(path.parent for path in folder.glob("*/report.json"))


def read(path):
    return json.loads(path.read_text("utf-8"))


def test_a_graph_has_its_stages_kernels_and_report(tmp_path):
    (graph,) = dump(*planar(), tmp_path / "new" / "folder")
    report, nodes = read(graph / "report.json"), read(graph / "nodes.json")
    assert (report["version"], report["compile_id"], report["matches"][0]["family"]) == (1, "0/0", "planar_flow")
    assert {re.sub(r"-\w+", "", name) for name in report["kernels"]} == {"kernels/forward.cu", "kernels/backward.cu"}
    for stage, op in zip(STAGES, ("tanh", "aten.tanh", "fusion.planar_flow")):
        code = (graph / f"{stage}.py").read_text()
        assert ast.parse(code) and f"= {op}(" in code and f'label="{op}\\n' in (graph / f"{stage}.dot").read_text()
        assert {node["match"] for node in nodes[stage] if node["op"] == op} == {0}
    assert "aten.tanh" not in {node["op"] for node in nodes["rewritten"]}
    assert (graph.parent / "index.html").exists()


@needs_cuda_build
def test_a_dumped_kernel_compiles_by_itself(tmp_path):
    (graph,) = dump(*planar(), tmp_path, dynamic=True)
    source = next(graph.glob("kernels/forward-*.cu"))
    assert '#include "' not in source.read_text()
    assert compile_kernel(Kernel(source, "unused"), 90).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cvae", "cvit", "convt", "planar", "mlp"])
def test_the_dumped_kernels_are_those_that_run(name, tmp_path):
    task = Task(f"{name}-small", "train")
    model, inputs = task.build("cuda")
    inputs = tuple(x[:-1] for x in inputs)  # no other test has this size, so that the plans are made here
    with mock.patch.object(driver, "load_kernel", wraps=driver.load_kernel) as load:
        Runner(task, model, inputs, backend="fusion", options={**ALWAYS, "dump": tmp_path})()
    dumped = {path.read_text() for path in tmp_path.glob("*/kernels/*.cu")}
    assert dumped and dumped == {whole_source(call.args[0]) for call in load.call_args_list}


def test_a_regions_row_program_is_there_to_read(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
    explain(model, torch.randn(3, 4), fusion_options={"fuse": "always", "dump": tmp_path})
    title, text = next(tmp_path.glob("*/programs.txt")).read_text().split("\n", 1)
    assert title == "# match 0" and [x.op for x in parse(text).instructions] == ["matmul", "map"]


def test_the_kernels_are_there_when_pytorchs_cache_has_the_graph(tmp_path):
    for _ in range(2):
        graphs = dump(*planar(steps=1), tmp_path, {"fuse": "always"})
    first, second = (read(graph / "report.json")["kernels"] for graph in graphs)
    assert first and first == second


def test_recompiles_and_graph_breaks_have_folders_of_their_own(tmp_path, monkeypatch):
    def broken(x):
        y = x.sin()
        print(end="")
        return y.cos()

    monkeypatch.setenv("FUSION_DUMP", str(tmp_path))
    run = compiled(broken, {"remainder": "eager"})
    run(torch.ones(2)), run(torch.ones(3))
    assert [read(graph / "report.json")["compile_id"] for graph in graphs_in(tmp_path)] == ["0/0", "1/0", "0/1", "1/1"]
    (ending,), last = (read(graph / "report.json")["graph_breaks"] for graph in graphs_in(tmp_path)[:2])
    assert ending["source"].startswith(__file__) and "print outside" in ending["cure"] and not last


def test_a_checkpoints_parameters_have_the_users_names(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    explain(lambda x: checkpoint(model, x, use_reentrant=False), torch.ones(2, 3), fusion_options={"dump": tmp_path})
    for graph in graphs_in(tmp_path):
        names = {x["op"] for x in read(graph / "nodes.json")["normalised"] if x["kind"] in ("input", "parameter")}
        assert names >= {"x", "model.0.weight", "model.0.bias"}
    assert len(graphs_in(tmp_path)) == 2


RANK = """
import sys, torch
folder, rank = sys.argv[1], int(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{folder}/.store", rank=rank, world_size=2)
run = torch.compile(torch.nn.Linear(2, 2), backend="fusion", options={"dump": folder, "remainder": "eager"})
for rows in (1, 2):
    torch.distributed.barrier()
    run(torch.ones(rows, 2))
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_do_not_overwrite_each_other(tmp_path):
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, tmp_path, rank]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert sorted(read(graph / "report.json")["rank"] for graph in graphs_in(tmp_path)) == [0, 0, 1, 1]
    assert all(graph.name in (tmp_path / "index.html").read_text() for graph in graphs_in(tmp_path))


def test_a_near_miss_is_marked_at_its_node(tmp_path):
    (graph,) = dump(*planar(dim=2048, steps=1), tmp_path)
    (miss,) = (i for i, x in enumerate(read(graph / "report.json")["misses"]) if "above the limit" in x["reason"])
    assert all(sum(miss in x["misses"] for x in read(graph / "nodes.json")[stage]) == 1 for stage in STAGES[:2])
    assert "# near miss: dim 2048 is above the limit" in (graph / "captured.py").read_text()


def test_a_graph_that_is_not_searched_is_dumped_with_the_reason(tmp_path):
    def sine(x):
        with torch.autocast("cpu", enabled=False):
            return x.sin()

    def second_derivative(x):
        return torch.func.jvp(sine, (x,), (x,))

    explain(second_derivative, torch.ones(2), fusion_options={"dump": tmp_path})
    assert "switches autocast" in read(graphs_in(tmp_path)[0] / "report.json")["skipped"][0]


@pytest.mark.parametrize("name", ["<script>", 'a"b', "a'b", "a\\", "é&amp;"])
def test_a_modules_name_stays_text(name, tmp_path):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(3, 3))
    (graph,) = dump(model.append(nn.ReLU()), (torch.ones(2, 3),), tmp_path)
    assert name in {node["module"] for node in read(graph / "nodes.json")["captured"]}
    label = r'"(?:[^"\\\n]|\\.)*"'
    statement = rf"  n\d+ (-> n\d+|\[label={label}, tooltip={label}(, \w+=(\w+|{label}))*\]);"
    for stage in STAGES:
        assert ast.parse((graph / f"{stage}.py").read_text("utf-8"))
        assert all(re.fullmatch(statement, x) for x in (graph / f"{stage}.dot").read_text("utf-8").splitlines()[2:-1])


@pytest.mark.parametrize(
    ("value", "message"), [(True, "must be the path of a folder"), (__file__, "is a file, and not a folder")]
)
def test_a_bad_folder_is_named(value, message):
    with pytest.raises(ValueError, match=message):
        explain(torch.sin, torch.ones(2), fusion_options={"dump": value})
