"""Models from torchvision, timm and transformers, with random weights. Each is imported when a row needs it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from harness.suite import Suite
from torch import Tensor, nn

from fusion_backend.bench.task import PASSES, Task

IMAGE, TOKENS = (3, 224, 224), 128


class HiddenStates(nn.Module):
    def __init__(self, kind: str, **config: Any) -> None:
        super().__init__()
        transformers = import_module("transformers")
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).last_hidden_state


def vision(name: str, **options: Any) -> nn.Module:
    return import_module("torchvision.models").get_model(name, **options)


def timm(name: str, **options: Any) -> nn.Module:
    return import_module("timm").create_model(name, **options)


# Dropout is off, so that results can be compared closely.
MODELS: dict[str, Callable[[], nn.Module]] = {
    "torchvision ResNet-18": lambda: vision("resnet18"),
    "torchvision VGG-11 with BatchNorm": lambda: vision("vgg11_bn", dropout=0.0),
    "torchvision MobileNetV3-Small": lambda: vision("mobilenet_v3_small", dropout=0.0),
    "torchvision SqueezeNet 1.1": lambda: vision("squeezenet1_1", dropout=0.0),
    "torchvision ShuffleNetV2": lambda: vision("shufflenet_v2_x0_5"),
    "timm ViT-Tiny/32": lambda: timm("vit_tiny_patch16_224", patch_size=32),
    "timm Swin-Tiny": lambda: timm("swin_tiny_patch4_window7_224", drop_path_rate=0.0),
    "timm ConvNeXt-Atto": lambda: timm("convnext_atto"),
    "timm EfficientNet-B0": lambda: timm("efficientnet_b0"),
    "timm Mixer-S/32": lambda: timm("mixer_s32_224"),
    "transformers BERT": lambda: HiddenStates("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
    "transformers GPT-2": lambda: HiddenStates(
        "gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False
    ),
}


class PublicModel(Task):
    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        model = MODELS[self.workload]().train(self.run == "train")
        batch = 2 if device == "cpu" else 32
        text = isinstance(model, HiddenStates)
        x = torch.randint(1000, (batch, TOKENS)) if text else torch.randn(batch, *IMAGE)
        return model.to(device), (x.to(device),)


TASKS = [PublicModel(name, run) for name in MODELS for run in PASSES]
SUITE = Suite(TASKS, counts_matches=True)
