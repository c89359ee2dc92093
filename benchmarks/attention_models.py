"""Races whole models that are too wide or too long for one stack against Inductor, under `fuse="auto"`."""

import os
from itertools import groupby, product

import torch
from sweep import sweep
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, Task
from fusion_backend.bench.workloads import ConvViT


def long_encoder() -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(2)))


MODELS = {  # with the input's shape
    "ConvViT 512, 10 images": (lambda: ConvViT(width=512, heads=8), (10, 3, 32, 32)),
    "ConvViT 512, 2048 images": (lambda: ConvViT(width=512, heads=8), (2048, 3, 32, 32)),
    "Encoder 256, 32 x 128 tokens": (long_encoder, (32, 128, 256)),
}


class Model(Task):
    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        make, shape = MODELS[self.workload]
        return make().to(device).train(self.run == "train"), (torch.rand(shape, device=device),)


TASKS = [Model(name, run, precision) for name, precision, run in product(MODELS, ("fp32", "bf16"), PASSES)]


def main() -> None:
    figures = sweep(TASKS, len(os.sched_getaffinity(0)), "auto")
    print(f"| Model | fp32 infer | fp32 train | bf16 infer | bf16 train |\n{'| --- ' * 5}|")
    for name, tasks in groupby(figures, lambda task: task.workload):
        print(f"| {name} | {' | '.join(f'{figures[task].ratio:.2f}' for task in tasks)} |")
    raise SystemExit(len(figures) < len(TASKS))


if __name__ == "__main__":
    main()
