"""The five reference models, written as their users would, each at two sizes.

"small" is bound by launches and host time; "large" fills an H100.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ConditionalVAE(nn.Module):
    def __init__(self, features: int = 784, labels: int = 10, hidden: int = 400, latent: int = 20) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(features + labels, hidden), nn.ReLU())
        self.to_mean = nn.Linear(hidden, latent)
        self.to_logvar = nn.Linear(hidden, latent)
        self.decoder = nn.Sequential(nn.Linear(latent + labels, hidden), nn.ReLU(), nn.Linear(hidden, features))

    def forward(self, x: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.encoder(torch.cat([x, label], dim=-1))
        mean, logvar = self.to_mean(hidden), self.to_logvar(hidden)
        std = torch.exp(0.5 * logvar)
        z = mean + std * torch.randn_like(std)
        rebuilt = self.decoder(torch.cat([z, label], dim=-1))
        error = F.mse_loss(rebuilt, x, reduction="sum") / x.shape[0]
        kl = -0.5 * torch.sum(1 + logvar - mean.pow(2) - logvar.exp()) / x.shape[0]
        return error + kl, error, kl


class ConvViT(nn.Module):
    """The whole image becomes one token; with the class token, attention sees two."""

    def __init__(
        self, classes: int = 1000, width: int = 128, heads: int = 4, depth: int = 6, patch: int = 4, image: int = 32
    ) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.project = nn.Linear(width * (image // patch) ** 2, width)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(width, classes)

    def forward(self, image: Tensor) -> Tensor:
        token = self.project(self.patches(image).flatten(1)).unsqueeze(1)
        x = torch.cat([self.class_token.expand(image.shape[0], -1, -1), token], dim=1)
        for layer in self.layers:
            x = layer(x)
        return self.head(x[:, 0])


def upsample_block(inputs: int, outputs: int, kernel: int, stride: int, groups: int) -> nn.Module:
    return nn.Sequential(
        nn.ConvTranspose2d(inputs, outputs, kernel, stride=stride, padding=1),
        nn.BatchNorm2d(outputs),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.GroupNorm(groups, outputs),
    )


class PlanarFlow(nn.Module):
    def __init__(self, dim: int = 32, steps: int = 8) -> None:
        super().__init__()
        self.w = nn.ParameterList(torch.randn(dim) / dim**0.5 for _ in range(steps))
        self.u = nn.ParameterList(torch.randn(dim) / dim**0.5 for _ in range(steps))
        self.b = nn.ParameterList(0.1 * torch.randn(1) for _ in range(steps))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        log_det = torch.zeros(z.shape[0], device=z.device, dtype=z.dtype)
        for w, u, b in zip(self.w, self.u, self.b, strict=True):
            overlap = (w * u).sum()
            u = u + (-1 + F.softplus(overlap) - overlap) * w / (w**2).sum()
            h = torch.tanh(z @ w + b)
            z = z + u.unsqueeze(0) * h.unsqueeze(-1)
            psi = (1.0 - h**2).unsqueeze(-1) * w.unsqueeze(0)
            log_det = log_det + torch.log(torch.abs(1.0 + psi @ u) + 1e-8)
        return z, log_det


def mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def labelled_images(batch: int) -> tuple[Tensor, Tensor]:
    return torch.rand(batch, 784), F.one_hot(torch.randint(10, (batch,)), 10).float()


# name -> () -> (module in train mode, inputs), on the CPU in float32
WORKLOADS: dict[str, Callable[[], tuple[nn.Module, tuple[Tensor, ...]]]] = {
    "cvae-small": lambda: (ConditionalVAE(), labelled_images(128)),
    "cvae-large": lambda: (ConditionalVAE(), labelled_images(16384)),
    "cvit-small": lambda: (ConvViT(), (torch.rand(10, 3, 32, 32),)),
    "cvit-large": lambda: (ConvViT(), (torch.rand(2048, 3, 32, 32),)),
    "convt-small": lambda: (upsample_block(32, 64, 4, 2, 4), (torch.randn(128, 32, 32, 32),)),
    "convt-large": lambda: (upsample_block(64, 128, 5, 1, 8), (torch.rand(512, 64, 32, 32),)),
    "planar-small": lambda: (PlanarFlow(), (torch.randn(1024, 32),)),
    "planar-large": lambda: (PlanarFlow(), (torch.randn(1 << 20, 32),)),
    "mlp-small": lambda: (mlp(64, 128, 128, 128, 128, 16), (torch.randn(256, 64),)),
    "mlp-large": lambda: (mlp(32, 64, 64, 64, 64, 16), (torch.randn(1 << 20, 32),)),
}
