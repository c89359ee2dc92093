"""Prints a kernel's config.h, and collects its arguments."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from ..expression.cuda import device_function
from ..expression.expression import Expression
from .nvrtc import CUDA_TYPES, Kernel
from .plan import Argument

Definition = torch.dtype | Expression | int | float | str | None

_TYPES = CUDA_TYPES | {torch.float64: "double", torch.bool: "bool", torch.uint8: "unsigned char"}


class Config:
    """`str()` gives the text of config.h, and `arguments` those of the launch, each in the order of the calls."""

    def __init__(self, *arguments: Argument, **values: Definition) -> None:
        self.arguments = list(arguments)
        self._lines: list[str] = []
        self._depth = 0
        self.define(**values)

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def kernel(self, source: str | Path, name: str, native: bool = False) -> Kernel:
        return Kernel(source, name, str(self), native)

    @staticmethod
    def type_name(dtype: torch.dtype | None) -> str:
        return "void" if dtype is None else _TYPES[dtype]

    def add(self, *arguments: Argument) -> None:
        self.arguments += arguments

    def strided(self, x: Tensor | None, dims: int) -> None:
        """Adds a `Strided` of common/types.cuh, for x when it is broadcast to that many dims."""
        strides = [] if x is None else [0 if size == 1 else n for size, n in zip(x.shape, x.stride(), strict=True)]
        if len(strides) > dims:
            raise ValueError(f"a tensor with {len(strides)} dims does not fit a `Strided` with {dims}")
        self.add(x, *[0] * (dims - len(strides)), *strides)

    def define(self, **values: Definition) -> None:
        """An expression becomes a function. Else a name such as `Output` gets a type, and any other a constant."""
        for name, value in values.items():
            if isinstance(value, Expression):
                self.expression(name, value)
            elif isinstance(value, torch.dtype | None):
                self.write(f"using {name} = {self.type_name(value)};")
            elif name[0].isupper():
                self.write(f"using {name} = {value};")
            else:
                self.write(f"{self._static}constexpr auto {name} = {_constant(value)};")

    def expression(self, name: str, expression: Expression, uniform: int = 0) -> None:
        """Defines it as `device_function` does."""
        self.write(self._static + device_function(name, expression, uniform))

    def function(self, signature: str, body: Iterable[str], forced: bool = True) -> None:
        """Unless its inlining is `forced`, NVRTC is a third faster on a long body, but may call a very long one."""
        with self._braces(f"__device__ {'__forceinline__' if forced else 'inline'} {signature}", "}"):
            self.write(*body)

    def struct(self, name: str) -> contextlib.AbstractContextManager[None]:
        """What is defined or written in the `with` block becomes its members."""
        return self._braces(f"struct {name}", "};")

    def table(self, name: str, numbers: Iterable[int]) -> None:
        """An array in constant memory, which unlike a `constexpr` one may be indexed at run time."""
        self.write(f"__constant__ const int {name}[] = {{{', '.join(map(str, numbers))}}};")

    def macros(self, **texts: str) -> None:
        self.write(*(f"#define {name} {text}" for name, text in texts.items()))

    def write(self, *code: str) -> None:
        self._lines += ("  " * self._depth + line for text in code for line in text.splitlines())

    @property
    def _static(self) -> str:
        return "static " if self._depth else ""

    @contextlib.contextmanager
    def _braces(self, head: str, end: str) -> Iterator[None]:
        self.write(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.write(end)


def _constant(value: int | float | str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"float({value!r})" if isinstance(value, float) else str(value)
