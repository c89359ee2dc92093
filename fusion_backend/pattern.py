"""All that a pattern is written with. docs/patterns.md explains it."""

from .expression.cuda import device_function
from .expression.expression import Expression
from .expression.noise import noise
from .expression.tracing import vjp
from .graph.sizes import is_dynamic, size_hint, stays_below
from .index.axes import Axis, atoms, extent
from .index.dropout import Noise
from .index.element import Element
from .index.view import View
from .match.formulas.formula import Form, Output, constant, either, formula, free, optional
from .match.formulas.pattern import Captures as Match
from .match.formulas.pattern import Pattern
from .match.readers.pattern import ReaderPattern, Reading, Root
from .match.sequences.pattern import POINTWISE, Call, CallSequence, SequencePattern
from .registry import register
from .replacing import replaces
from .rows.ir import ANY, ROWS, Instruction, RowProgram, Value
from .rows.ops import interpret
from .rows.regions.pattern import Bag, NetworkPattern, Region
from .rows.text import show
from .runtime.config import Config
from .runtime.nvrtc import CUDA_TYPES, Kernel
from .runtime.ops import composite_op, kernel_op
from .runtime.plan import Argument, Gpu, Launch, Work
from .runtime.recompute import differentiable_op
from .runtime.snapshot import write_back

__all__ = [
    "ANY",
    "CUDA_TYPES",
    "POINTWISE",
    "ROWS",
    "Argument",
    "Axis",
    "Bag",
    "Call",
    "CallSequence",
    "Config",
    "Element",
    "Expression",
    "Form",
    "Gpu",
    "Instruction",
    "Kernel",
    "Launch",
    "Match",
    "NetworkPattern",
    "Noise",
    "Output",
    "Pattern",
    "ReaderPattern",
    "Reading",
    "Region",
    "Root",
    "RowProgram",
    "SequencePattern",
    "Value",
    "View",
    "Work",
    "atoms",
    "composite_op",
    "constant",
    "device_function",
    "differentiable_op",
    "either",
    "extent",
    "formula",
    "free",
    "interpret",
    "is_dynamic",
    "kernel_op",
    "noise",
    "optional",
    "register",
    "replaces",
    "show",
    "size_hint",
    "stays_below",
    "vjp",
    "write_back",
]
