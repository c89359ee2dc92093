"""The scripts of docs/recipes.md, as they stand there: fused ops run, and they train the weights that eager trains.

Each runs in a process of its own, since the libraries keep global state. This file is that process's main module.
"""

import importlib.util
import os
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, ops_run

from fusion_backend.options import Options

TESTS = Path(__file__).parents[1]
PAGE = (TESTS.parent / "docs" / "recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## (.+?)\n.*?^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
LIBRARIES = {
    "Lightning": "lightning",
    "Accelerate": "accelerate",
    "Stable-Baselines3": "stable_baselines3",
    "torch-geometric": "torch_geometric",
    "torchrun": "torch",
}


def trained(script):
    """The parameters of the script's `model`, and their last gradients."""
    random.seed(0)
    torch.manual_seed(0)
    parameters = dict(runpy.run_path(script, run_name="__main__")["model"].named_parameters())
    assert all(x.grad is not None for x in parameters.values())
    return {name: (x.detach(), x.grad) for name, x in parameters.items()}


def check(script, remainder):
    with torch.compiler.set_stance("force_eager"):
        expected = trained(script)

    # A recipe passes no options, and by default nothing fuses on a CPU or in so small a model.
    parse, results = Options.parse, []
    options = {"fuse": "always", "remainder": remainder}
    with (
        mock.patch.object(Options, "parse", lambda given, *rest: parse({**(given or {}), **options}, *rest)),
        torch._inductor.config.patch(fallback_random=True),
    ):
        ops = ops_run(lambda: results.append(trained(script)))

    steps = sum(name.startswith("Optimizer.step") for name in ops)
    assert steps > 1
    assert ops.count("fusion::linear_forward") >= steps and ops.count("fusion::linear_backward") >= steps
    # A step of Adam moves a weight by about its learning rate, which is 15 times this or more.
    torch.testing.assert_close(results[0], expected, rtol=1e-4, atol=2e-5)


def test_each_block_of_the_page_is_a_tested_recipe():
    assert list(RECIPES) == list(LIBRARIES) and PAGE.count("```python") == len(RECIPES)


@pytest.mark.slow  # .ci/run picks the eager half, once it has installed the libraries
@pytest.mark.parametrize("remainder", ["eager", "inductor"])
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_recipe_fuses_and_trains_as_eager_does(name, remainder, tmp_path):
    if not importlib.util.find_spec(LIBRARIES[name]):
        pytest.skip("needs the extra `recipes`")
    (script := tmp_path / "train.py").write_text(RECIPES[name], "utf-8")
    launcher, ranks = [sys.executable], 1
    if name == "torchrun":
        ranks = min(2, torch.cuda.device_count()) if DEVICE == "cuda" else 2
        launcher += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher += [f"--nproc-per-node={ranks}"]
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {**os.environ, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    command = [*launcher, __file__, script, remainder]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("agrees with eager") == ranks


if __name__ == "__main__":
    # The script runs twice in one process group, since a second group would find the first one's keys in the store.
    init = dist.init_process_group
    with (
        mock.patch.object(dist, "init_process_group", lambda backend: dist.is_initialized() or init(backend)),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        check(*sys.argv[1:])
    if dist.is_initialized():
        dist.destroy_process_group()
    print("agrees with eager", flush=True)
