"""Collects a kernel's arguments and its config.h. The structs that the arguments fill are in cuda_kernels/attention."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Argument, Expression, Kernel, Launch, device_function

from ..linear.source import indented

MAX_PLACES = 1 << 31

Definition = torch.dtype | Expression | int | float | str | None


def type_name(dtype: torch.dtype | None) -> str:
    return "void" if dtype is None else "bool" if dtype == torch.bool else CUDA_TYPES[dtype]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(x: Tensor | None) -> torch.dtype | None:
    return None if x is None else x.dtype


def steps(x: Tensor) -> list[int]:
    """The strides, with 0 where the tensor broadcasts."""
    return [0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]


def pack_of(x: Tensor) -> int:
    """How many neighbours along the last dim can move together."""
    return math.gcd(4, x.shape[-1], x.storage_offset(), *steps(x)[:-1]) if x.stride(-1) == 1 else 1


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"fusion::attention: {problem}")


def definitions(static: bool = False, **values: Definition) -> list[str]:
    """A name such as `kSize` gets a constant, one such as `Output` a type, and any other a function."""
    lines, prefix = [], "static " * static
    for name, value in values.items():
        if isinstance(value, Expression):
            lines += (prefix + device_function(name, value)).splitlines()
        elif name[0].isupper():
            lines.append(f"using {name} = {value if isinstance(value, str) else type_name(value)};")  # type: ignore[arg-type]
        else:
            text = f"float({value!r})" if isinstance(value, float) else value
            lines.append(f"{prefix}constexpr auto {name} = {str(text).lower() if isinstance(text, bool) else text};")
    return lines


class Source:
    def __init__(self, **values: Definition) -> None:
        self._arguments, self._lines = list[Argument](), definitions(False, **values)

    def add(self, *arguments: Argument) -> None:
        self._arguments += arguments

    def define(self, **values: Definition) -> None:
        self._lines += definitions(False, **values)

    def write(self, line: str) -> None:
        self._lines.append(line)

    def struct(self, name: str, members: Sequence[str]) -> None:
        self._lines += [f"struct {name} {{", *indented(members), "};"]

    def batch(self, shape: Sequence[int]) -> None:
        """Adds a `Batch`."""
        require(math.prod(shape) < MAX_PLACES, "the leading dims have 2^31 places or more")
        self.define(kDims=len(shape))
        self.add(math.prod(shape), *shape)

    def batched(self, **tensors: Tensor) -> None:
        """Adds a `Batched` for each, and gives its type that name."""
        for name, x in tensors.items():
            self.define(**{name: f"Batched<{type_name(x.dtype)}, kDims, {pack_of(x)}>"})
            self.add(x, *steps(x))

    def operands(self, tensors: Sequence[Tensor], dims: int) -> str:
        """Adds an `Operands`, and gives its type."""
        for x in tensors:
            self.add(x, *steps(x))
        if not tensors:
            self.add(None, *[0] * (dims + 2))
        return f"Operands<{', '.join([str(dims), *(type_name(x.dtype) for x in tensors)])}>"

    def launch(self, name: str, grid: tuple[int, ...], threads: int, shared_bytes: int = 0) -> Launch:
        kernel = Kernel(f"attention/{name}.cu", f"attention_{name}", "\n".join([*self._lines, ""]))
        return Launch(kernel, grid, threads, self._arguments, shared_bytes)
