"""Races models from torchvision, timm and transformers, with random weights, against Inductor under `fuse="auto"`.

Without a GPU, it lists what would fuse on one, and checks every valid match against eager on a small batch.
"""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
import torchvision
import transformers
from sweep import SLOWEST_RATIO, auto_matches, sweep
from torch import Tensor, nn

from fusion_backend.bench.check import Checker
from fusion_backend.bench.task import PASSES, Runner, Task

IMAGE, TOKENS = (3, 224, 224), 128


class HiddenStates(nn.Module):
    def __init__(self, kind: str, **config: Any) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).last_hidden_state


# Dropout is off, so that results can be compared closely.
MODELS: dict[str, Callable[[], nn.Module]] = {
    "torchvision ResNet-18": torchvision.models.resnet18,
    "torchvision VGG-11 with BatchNorm": lambda: torchvision.models.vgg11_bn(dropout=0.0),
    "torchvision MobileNetV3-Small": lambda: torchvision.models.mobilenet_v3_small(dropout=0.0),
    "torchvision SqueezeNet 1.1": lambda: torchvision.models.squeezenet1_1(dropout=0.0),
    "torchvision ShuffleNetV2": torchvision.models.shufflenet_v2_x0_5,
    "timm ViT-Tiny/32": lambda: timm.create_model("vit_tiny_patch16_224", patch_size=32),
    "timm Swin-Tiny": lambda: timm.create_model("swin_tiny_patch4_window7_224", drop_path_rate=0.0),
    "timm ConvNeXt-Atto": lambda: timm.create_model("convnext_atto"),
    "timm EfficientNet-B0": lambda: timm.create_model("efficientnet_b0"),
    "timm Mixer-S/32": lambda: timm.create_model("mixer_s32_224"),
    "transformers BERT": lambda: HiddenStates("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
    "transformers GPT-2": lambda: HiddenStates(
        "gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False
    ),
}


@dataclass(frozen=True)
class PublicModel(Task):
    batch: int = 32

    def build(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        model = MODELS[self.workload]().train(self.run == "train")
        text = isinstance(model, HiddenStates)
        x = torch.randint(1000, (self.batch, TOKENS)) if text else torch.randn(self.batch, *IMAGE)
        return model.to(device), (x.to(device),)


def fused(task: PublicModel, device: str) -> str:
    """How many of each family's valid matches `fuse="auto"` takes on a GPU."""
    matches = auto_matches(task, device=device)
    valid, taken = Counter(x.family for x in matches), Counter(x.family for x in matches if x.applied)
    return ", ".join(f"{family} {taken[family]} of {valid[family]}" for family in sorted(valid)) or "no match"


def disagreement_on_cpu(task: PublicModel) -> str:
    model, inputs = task.build("cpu")
    torch.compiler.reset()
    with task.settings():
        runner = Runner(task, model, inputs, backend="fusion", options={"fuse": "always", "remainder": "eager"})
        return Checker(task, model, inputs).disagreement(runner)


def main() -> None:
    tasks, on_gpu = [PublicModel(name, run) for name in MODELS for run in PASSES], torch.cuda.is_available()
    figures = sweep(tasks, len(os.sched_getaffinity(0)), "auto") if on_gpu else {}
    failed = False
    print(f"| Model | Pass | Fused | {'Ratio' if on_gpu else 'Result'} |\n{'| --- ' * 4}|")
    for task in tasks:
        if on_gpu:
            result = f"{figures[task].ratio:.2f}" if task in figures else "failed"
            failed |= task not in figures or figures[task].ratio < SLOWEST_RATIO
        else:
            result = disagreement_on_cpu(PublicModel(task.workload, task.run, batch=2)) or "agrees"
            failed |= result != "agrees"
        print(f"| {task.workload} | {task.run} | {fused(task, 'cuda' if on_gpu else 'cpu')} | {result} |", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
