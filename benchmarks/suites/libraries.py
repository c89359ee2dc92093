"""Modules of six libraries, with random weights. Each library is imported when a row needs it."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from harness.suite import Suite
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, Task


def new(name: str, *arguments: Any, **options: Any) -> Any:
    """Calls `module:attribute`."""
    return pkgutil.resolve_name(name)(*arguments, **options)


class Method(nn.Module):
    """Calls another method than `forward`."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self.module, self.name = module, name

    def forward(self, *inputs: Tensor) -> Any:
        return getattr(self.module, self.name)(*inputs)


class Features(nn.Flatten):
    """Stable-Baselines3 casts observations to float32. This undoes that in the float64 copy that checks results."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        (self.features_dim,) = space.shape
        self.register_buffer("like", torch.empty(0))

    def forward(self, observations: Tensor) -> Tensor:
        return super().forward(observations).to(self.like.dtype)


class PyroGuide(nn.Module):
    """A sample and its log-determinant, as a `TransformedDistribution` over a normal one computes them."""

    def __init__(self, dim: int, steps: int) -> None:
        super().__init__()
        self.loc = nn.Parameter(torch.zeros(dim))
        self.transforms = nn.ModuleList(new("pyro.distributions.transforms:Planar", dim) for _ in range(steps))

    def forward(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        z, log_det = self.loc + noise, 0.0
        for transform in self.transforms:
            x, z = z, transform(z)
            log_det = log_det + transform.log_abs_det_jacobian(x, z)
        return z, log_det


def half_cheetah() -> tuple[Any, Any]:
    """The spaces of its observations and its actions."""
    return new("gymnasium.spaces:Box", -10, 10, (17,)), new("gymnasium.spaces:Box", -1, 1, (6,))


def ppo_policy() -> nn.Module:
    kind = "stable_baselines3.common.policies:ActorCriticPolicy"
    policy = new(kind, *half_cheetah(), lambda _: 3e-4, features_extractor_class=Features)
    return Method(policy, "evaluate_actions")


def sac_critic() -> nn.Module:
    observations, actions = half_cheetah()
    kind, features = "stable_baselines3.common.policies:ContinuousCritic", Features(observations)
    return new(kind, observations, actions, [256, 256], features, features.features_dim)


def normflows_planar(act: str) -> nn.Module:
    steps = [new("normflows.flows:Planar", (2,), act) for _ in range(16)]
    return Method(new("normflows:NormalizingFlow", None, steps), "forward_and_log_det")


def ft_transformer() -> nn.Module:
    kind = "rtdl_revisiting_models:FTTransformer"
    settings = new(f"{kind}.get_default_kwargs") | {"attention_dropout": 0.0, "ffn_dropout": 0.0}
    return new(kind, n_cont_features=8, cat_cardinalities=[], d_out=1, **settings)


# Each module with the shapes of its inputs. Dropout is off, so that results can be compared closely.
MODULES: dict[str, tuple[Callable[[], nn.Module], list[tuple[int, ...] | None]]] = {
    "Stable-Baselines3 PPO evaluate_actions": (ppo_policy, [(64, 17), (64, 6)]),
    "Stable-Baselines3 SAC critic": (sac_critic, [(256, 17), (256, 6)]),
    "Pyro Planar, 16 steps": (lambda: PyroGuide(10, 16), [(256, 10)]),
    "normflows Planar, 16 steps": (lambda: normflows_planar("tanh"), [(1024, 2)]),
    "normflows Planar, 16 steps, leaky ReLU": (lambda: normflows_planar("leaky_relu"), [(1024, 2)]),
    "normflows MLP": (lambda: new("normflows.nets:MLP", [1, 64, 64, 2]), [(512, 1)]),
    "rtdl FT-Transformer": (ft_transformer, [(256, 8), None]),
    "rtdl MLP": (
        lambda: new("rtdl_revisiting_models:MLP", d_in=8, d_out=1, n_blocks=2, d_block=384, dropout=0.0),
        [(256, 8)],
    ),
    "timm SwiGLU": (lambda: new("timm.layers:SwiGLU", 192, 512), [(32, 197, 192)]),
    "timm ViT Block, 17 tokens": (
        lambda: new("timm.models.vision_transformer:Block", 192, 3, qkv_bias=True),
        [(128, 17, 192)],
    ),
    "timm ResNet BasicBlock": (lambda: new("timm.models.resnet:BasicBlock", 64, 64), [(32, 64, 56, 56)]),
    "diffusers FeedForward, GEGLU": (lambda: new("diffusers.models.attention:FeedForward", 320), [(2, 4096, 320)]),
    "diffusers ResnetBlock2D": (
        lambda: new("diffusers.models.resnet:ResnetBlock2D", in_channels=128),
        [(16, 128, 32, 32), (16, 512)],
    ),
    "diffusers TimestepEmbedding": (
        lambda: new("diffusers.models.embeddings:TimestepEmbedding", 128, 512),
        [(16, 128)],
    ),
}


class LibraryModule(Task):
    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor | None, ...]]:
        torch.distributions.Distribution.set_default_validate_args(False)  # each validation is a graph break
        torch.manual_seed(0)
        make, shapes = MODULES[self.workload]
        model = make().train(self.run == "train").to(device)
        return model, tuple(torch.randn(shape).to(device) if shape else None for shape in shapes)


TASKS = [LibraryModule(name, run) for name in MODULES for run in PASSES]
SUITE = Suite(TASKS, counts_matches=True)
