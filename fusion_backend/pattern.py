"""All that a pattern is written with. docs/patterns.md explains it, and the built-in families use nothing else."""

from .expression.cuda import device_function
from .expression.expression import Expression
from .expression.noise import noise
from .expression.tracing import vjp
from .graph.sizes import size_hint
from .index.axes import Axis, atoms, extent
from .index.dropout import Noise
from .index.element import Element
from .index.view import View
from .match.formulas.formula import Form, Output, constant, either, formula, free, optional
from .match.formulas.match import Match, Pattern
from .match.readers.pattern import ReaderPattern, Reading, Root
from .match.sequences.pattern import Call, CallSequence, SequencePattern
from .registry import register
from .replacing import replaces
from .rows.pattern import Ending, Layer, Network, NetworkPattern, Value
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
