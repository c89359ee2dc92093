"""All that a pattern is written with. docs/patterns.md explains it, and the built-in families use nothing else."""

from .compiler.formula import Form, Output, constant, either, formula, free, optional
from .compiler.match import Match, Pattern
from .compiler.network import Layer, Network, NetworkPattern, Value
from .compiler.sequence import Call, CallSequence, SequencePattern
from .compiler.sizes import size_hint
from .expression.cuda import device_function
from .expression.program import Expression
from .expression.tracing import vjp
from .runtime.nvrtc import CUDA_TYPES, Kernel
from .runtime.ops import composite_op, kernel_op
from .runtime.plan import Argument, Gpu, Launch

__all__ = [
    "CUDA_TYPES",
    "Argument",
    "Call",
    "CallSequence",
    "Expression",
    "Form",
    "Gpu",
    "Kernel",
    "Launch",
    "Layer",
    "Match",
    "Network",
    "NetworkPattern",
    "Output",
    "Pattern",
    "SequencePattern",
    "Value",
    "composite_op",
    "constant",
    "device_function",
    "either",
    "formula",
    "free",
    "kernel_op",
    "optional",
    "size_hint",
    "vjp",
]
