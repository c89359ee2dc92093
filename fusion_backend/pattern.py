"""All that a pattern is written with. docs/patterns.md explains it, and the built-in families use nothing else."""

from .compiler.axes import Axis, atoms, extent
from .compiler.dropout import Noise
from .compiler.element import Element
from .compiler.formula import Form, Output, constant, either, formula, free, optional
from .compiler.match import Match, Pattern
from .compiler.network import Ending, Layer, Network, NetworkPattern, Value
from .compiler.reader import ReaderPattern, Reading, Root
from .compiler.sequence import Call, CallSequence, SequencePattern
from .compiler.sizes import size_hint
from .compiler.view import View
from .expression.cuda import device_function
from .expression.noise import noise
from .expression.program import Expression
from .expression.tracing import vjp
from .registry import register
from .replacing import replaces
from .runtime.config import Config
from .runtime.nvrtc import CUDA_TYPES, Kernel
from .runtime.ops import composite_op, kernel_op
from .runtime.plan import Argument, Gpu, Launch
from .runtime.recompute import differentiable_op

__all__ = [
    "CUDA_TYPES",
    "Argument",
    "Axis",
    "Call",
    "CallSequence",
    "Config",
    "Element",
    "Ending",
    "Expression",
    "Form",
    "Gpu",
    "Kernel",
    "Launch",
    "Layer",
    "Match",
    "Network",
    "NetworkPattern",
    "Noise",
    "Output",
    "Pattern",
    "ReaderPattern",
    "Reading",
    "Root",
    "SequencePattern",
    "Value",
    "View",
    "atoms",
    "composite_op",
    "constant",
    "device_function",
    "differentiable_op",
    "either",
    "extent",
    "formula",
    "free",
    "kernel_op",
    "noise",
    "optional",
    "register",
    "replaces",
    "size_hint",
    "vjp",
]
