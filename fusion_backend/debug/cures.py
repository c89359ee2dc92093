"""What to do about the common graph breaks."""

from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary

# By the file of PyTorch's that the break is in.
_BY_FILE = {
    "torch/distributions/distribution.py": (
        "call torch.distributions.Distribution.set_default_validate_args(False), and pass no validate_args=True"
    ),
    "torch/nn/modules/batchnorm.py": "give the batch norm a momentum; with None, it reads its counter on the host",
}
# By a part of Dynamo's reason.
_BY_REASON = {
    "Tensor.item()": "keep the value a tensor, or set torch._dynamo.config.capture_scalar_outputs = True",
    "Dynamic shape operator": (
        "mask with torch.where and keep the shape, or set torch._dynamo.config.capture_dynamic_output_shape_ops = True"
    ),
    "Data-dependent branching": (
        "choose with torch.where or torch.cond, or skip a check of values under `if not torch.compiler.is_compiling()`"
    ),
    "logging.Logger": "log outside the model, or under `if not torch.compiler.is_compiling()`",
    "`print`": "print outside the model, or under `if not torch.compiler.is_compiling()`",
}


def cure(reason: str, stack: Sequence[FrameSummary]) -> str:
    """For Dynamo's whole reason and the frames that it was in, or "" if none is known."""
    by_file = [text for file, text in _BY_FILE.items() if any(Path(x.filename).match(file) for x in stack)]
    return next(iter([*by_file, *(text for words, text in _BY_REASON.items() if words in reason)]), "")
