"""A `torch.compile` backend that replaces slow subgraphs with hand-written CUDA kernels.

`torch.compile(model, backend="fusion")` needs no import. `fusion_backend.pattern` is for writing patterns.
"""

from .debug.explain import explain
from .debug.verify.verifier import VerificationError
from .report import Report
from .training.step import train_step

__all__ = ["Report", "VerificationError", "explain", "train_step"]
