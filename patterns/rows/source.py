"""What the two kernels' config.h have in common: the `Tensors` argument, and the printed expressions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.expression.index_code import index_function
from fusion_backend.pattern import CUDA_TYPES, Argument, Config, Expression, device_function

from .column_ops import ColumnOp


class Repeat(NamedTuple):
    """The attributes of a `repeat`."""

    times: int
    period: int | None


class Fields(NamedTuple):
    declarations: tuple[str, ...]
    arguments: Sequence[Argument]


class Source:
    """Collects a kernel's arguments. The code that reads them calls the struct `t`."""

    def __init__(self, dynamic: bool) -> None:
        self._dynamic = dynamic  # whether the kernel must serve any number of rows
        self._arguments: list[Argument] = []
        self._fields: list[str] = []
        self._functions: dict[str, tuple[str, Expression]] = {}
        self._index_functions: dict[Expression, str] = {}
        self._tables: dict[tuple[int, ...], str] = {}
        self.checks_index = False

    def struct(self, kind: str, *fields: Argument) -> str:
        """A further argument of that type."""
        name = f"a{len(self._fields)}"
        self._fields.append(f"{kind} {name};")
        self._arguments += fields
        return f"t.{name}"

    def number(self, value: int) -> str:
        """A number that may change without a new kernel."""
        return self.struct("i64", value)

    def pointer(self, tensor: Tensor, kind: str) -> str:
        return self.struct(f"{kind}*", tensor)

    def matrix(self, tensor: Tensor, batch: int | None = None, shift: int = 0) -> str:
        """A `Global`. Its sizes and strides are compiled in, except for those that change with the `batch` axis.

        It may be shifted by any multiple of `shift` elements.
        """
        if tensor.dtype == torch.int64:
            return self.struct(f"Integers<{tensor.shape[1]}>", tensor, len(tensor), *tensor.stride())
        if tensor.dtype not in CUDA_TYPES:
            raise ValueError(f"fusion::linear has no kernel for {tensor.dtype}")
        shape, strides = tensor.shape, tensor.stride()
        sizes = ["kDynamic" if axis == batch else size for axis, size in enumerate(shape)]
        steps = [x if batch is None or x in (0, 1, shape[1 - batch]) else "kDynamic" for x in strides]
        pack, axis = 1, int(strides[1] == 1)
        if 1 in strides and not (self._dynamic and axis == batch):
            multiples = shape[axis], strides[1 - axis], tensor.storage_offset(), shift
            pack = next(n for n in (4, 2, 1) if n <= 2 + 2 * axis and all(x % n == 0 for x in multiples))
        kind = f"Global<{', '.join(map(str, [CUDA_TYPES[tensor.dtype], *sizes, *steps, pack]))}>"
        return self.struct(kind, tensor, *shape, *strides)

    def strided(self, tensor: Tensor) -> str:
        """A `Matrix`, for single elements. A vector is its one row."""
        kind = "i64" if tensor.dtype == torch.int64 else CUDA_TYPES[tensor.dtype]
        return self.struct(f"Matrix<{kind}>", tensor, *(0, *tensor.stride())[-2:])

    def lookup(self, table: Tensor, index: Tensor, wraps: bool) -> str:
        """What reads the fragments of a `Lookup`, within one statement."""
        # The kernel gets only the address. Estimates count these rows as read.
        return self._reader(table[: index.numel()], len(table), *self.listed(index, wraps))

    def lookup_sum(self, table: Tensor, rows: int, fields: int, terms: int, wraps: bool) -> str:
        self.checks_index = True
        kind = f"LookupSum<{_table_type(table)}, {fields}, {terms}, {int(wraps)}>"
        return self.struct(kind, table[: rows * fields * terms], len(table), *table.stride(), rows)

    def repeated(self, table: Tensor, repeat: Repeat, rows: range, width: int) -> str:
        """What reads those of a `repeat`. A table of one column is broadcast to the width."""
        places = f"Counted<{repeat.times}, {repeat.period or 0}>"
        return self._reader(table.expand(-1, width), len(table), places, [rows.start, len(rows)])

    def listed(self, index: Tensor, wraps: bool) -> tuple[str, list[Argument]]:
        """The type and the fields of a `Listed`."""
        self.checks_index = True
        return f"Listed<{index.shape[1]}, {int(wraps)}>", [index, len(index), *index.stride()]

    def rng(self, seed: Tensor, stream: int, first_row: int) -> str:
        return self.struct("Noise", seed, stream, first_row)

    def function(self, expression: Expression) -> str:
        """Expressions that print alike share a function."""
        name, _ = self._functions.setdefault(device_function("f", expression), (f"f{len(self._functions)}", expression))
        return f"{name}()"

    def index_function(self, code: Expression) -> str:
        return f"{self._index_functions.setdefault(code, f'pick{len(self._index_functions)}')}()"

    def column_op(self, op: ColumnOp) -> str:
        self.checks_index |= op.checks_index
        return f"{op.type}{{{', '.join(map(self.table, op.tables))}}}"

    def table(self, words: tuple[int, ...]) -> str:
        return self._tables.setdefault(words, f"kTable{len(self._tables)}")

    def config(self, *first: Argument) -> Config:
        """With all that was collected. The kernel takes the `first` arguments before the struct."""
        config = self.definitions(*first, *self._arguments)
        with config.struct("Tensors"):
            config.write(*self._fields)
        return config

    def take_fields(self) -> Fields:
        """Those that were collected, for a struct of their own. Then `t` stands for a new one."""
        fields, self._fields, self._arguments = Fields(tuple(self._fields), self._arguments), [], []
        return fields

    def definitions(self, *arguments: Argument) -> Config:
        """Of the functions and the tables alone."""
        config = Config(*arguments)
        config.define(**dict(self._functions.values()))
        config.write(*(index_function(name, code) for code, name in self._index_functions.items()))
        for words, name in self._tables.items():
            config.table(name, words)
        return config

    def _reader(self, table: Tensor, height: int, places: str, fields: Sequence[Argument]) -> str:
        kind = f"Lookup<{_table_type(table)}, {places}>"
        return f"{self.struct(kind, table, height, *table.stride(), *fields)}.reader()"


def _table_type(table: Tensor) -> str:
    """The type of its elements, its width, and how many neighbours move together."""
    width, (row_stride, column_stride) = table.shape[1], table.stride()
    pack = math.gcd(4, width, row_stride, int(table.storage_offset())) if column_stride == 1 else 1
    return f"{CUDA_TYPES[table.dtype]}, {width}, {pack}"
