"""For the tests of a pattern."""

from collections.abc import Callable
from typing import Any

from .debug.explain import explain
from .report import Report

__all__ = ["assert_fuses"]


def assert_fuses(family: str, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Asserts that `model(*args, **kwargs)` has a match of the family, and runs each replacement against its nodes.

    A failure shows the report with its near misses, or is a `VerificationError`. Kernels only run on CUDA tensors.
    """
    report = explain(model, *args, fusion_options={"fuse": "always", "only": [family], "verify": True}, **kwargs)
    if not any(match.applied for match in report.matches):
        raise AssertionError(f"nothing was fused as {family}: {report}")
    return report
