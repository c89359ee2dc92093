"""DDP and FSDP2 under torchrun give eager's gradients: two ranks with gloo, or one with NCCL on a GPU."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from reference_models import FAMILIES, loss_of, ran_fused, tiny
from support import DEVICE, compiled, ops_run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


class Model(torch.nn.Module):
    """Under DDP, Dynamo compiles nothing of a model that has only PyTorch's own code, such as a bare Sequential."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)


def check_rank(name, wrapper):
    eager, inputs = tiny(name)
    inputs = [x.chunk(dist.get_world_size())[dist.get_rank()].to(DEVICE) for x in inputs]
    model = Model(copy.deepcopy(eager.to(DEVICE)))
    if wrapper == "DDP":
        run = compiled(DistributedDataParallel(model))
    else:
        run = compiled(fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),))))

    def step(call):
        torch.manual_seed(dist.get_rank())
        loss_of(call(*inputs)).backward()

    step(run)
    model.zero_grad()
    assert ran_fused(ops_run(lambda: step(run)), name), f"nothing is fused in {name} under {wrapper}"
    step(eager)
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        dist.all_reduce(theirs.grad)
        gradient = ours.grad if wrapper == "DDP" else ours.grad.full_tensor()
        torch.testing.assert_close(gradient, theirs.grad / dist.get_world_size(), rtol=1e-4, atol=1e-5)


def test_each_model_under_ddp_and_fsdp2():
    ranks, folder = 1 if DEVICE == "cuda" else 2, Path(__file__).parents[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder / "acceptance"), *sys.path])}
    done = subprocess.run([*torchrun, f"--nproc-per-node={ranks}", __file__], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    assert done.stdout.count(b"agrees") == 2 * len(FAMILIES) * ranks


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    for each in FAMILIES:
        for kind in ("DDP", "FSDP2"):
            check_rank(each, kind)
            print(each, kind, "agrees", flush=True)
    dist.destroy_process_group()
