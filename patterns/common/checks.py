"""How a pattern refuses a model, and how an op refuses its arguments."""

from collections.abc import Callable, Iterable

import torch

from fusion_backend.pattern import CUDA_TYPES


class Refusal(ValueError):
    """The model has the form, and the kernels cannot take it. The message goes to the report."""


def why_not_dtypes(dtypes: Iterable[torch.dtype]) -> str | None:
    if other := set(dtypes) - CUDA_TYPES.keys():
        return f"it computes in {min(map(str, other))}, and the kernels take float32, float16 and bfloat16"
    return None


def requirement(op: str) -> Callable[[bool, str], None]:
    """Makes a `require(condition, problem)` whose errors name the op."""

    def require(condition: bool, problem: str) -> None:
        if not condition:
            raise ValueError(f"fusion::{op}: {problem}")

    return require
