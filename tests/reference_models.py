"""The five models, small enough for the CPU to train them, with inputs."""

import torch
from torch import nn

from fusion_backend.bench import workloads

FAMILIES = {"cvae": "vae", "cvit": "attention", "convt": "conv_norm", "planar": "planar_flow", "mlp": "linear"}


def tiny(name, rows=12):
    torch.manual_seed(0)
    model, shapes = {
        "cvae": lambda: (workloads.ConditionalVAE(12, 3, 16, 4), [(12,), (3,)]),
        "cvit": lambda: (workloads.ConvViT(5, 16, 2, 1, 2, 4), [(3, 4, 4)]),
        "convt": lambda: (workloads.upsample_block(4, 8, 4, 2, 2), [(4, 3, 3)]),
        "planar": lambda: (workloads.PlanarFlow(6, 2), [(6,)]),
        "mlp": lambda: (workloads.mlp(6, 16, 16, 3), [(6,)]),
    }[name]()
    return model, [torch.rand(rows, *shape) for shape in shapes]


def loss_of(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return sum(nn.functional.softplus(y.float() - 0.5).mean() for y in outputs)


def ran_fused(names, name):
    return any(each.startswith(f"fusion::{FAMILIES[name]}") for each in names)
