"""Writes what a problem of a grouped GEMM does with each fragment of its sums."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusion_backend.pattern import CUDA_TYPES

from ..common.config import indented
from .groups import Group
from .source import Source
from .steps import Step


class Epilogue(NamedTuple):
    operands: Mapping[str, str]  # the name of each fragment that it loads, and the matrix
    lines: Sequence[str]
    steps: Sequence[Step] = ()
    last: Sequence[str] = ()  # the lines after those for each fragment

    def _parts(self) -> tuple[list[str], list[str]]:
        """All loads come first, since the compiler would not move one in front of a store."""
        requests = [f"const auto next_{x} = {matrix}.request(m, n);" for x, matrix in self.operands.items()]
        return requests, [*(f"const auto {x} = next_{x}.get();" for x in self.operands), *self.lines]

    def of_product(self, weights: int) -> list[str]:
        requests, body = self._parts()
        return [f"gemm.finish<{weights}>([&](int m, int n, const auto& y) {{", *indented([*requests, *body]), "});"]

    def of_wide_tile(self, finish: str) -> list[str]:
        (requests, body), captures = self._parts(), "".join(f", next_{x}" for x in self.operands)
        rest = [f"return [&, m, n{captures}](const auto& y) {{", *indented(body), "};"]
        return [f"gemm.{finish}([&](int m, int n) {{", *indented([*requests, *rest]), "});"]


def epilogue_of(source: Source, group: Group, layers: Sequence[Step]) -> Epilogue:
    """It gets a fragment of the product of each of the `layers`."""
    width, lines = group.steps[0].width, []
    streams = dict(draw for step in group.steps for draw in step.draws)
    repeats = dict(repeat for step in group.steps for repeat in step.repeats)

    def by_rows(value: int) -> str:
        if value in streams:
            return source.rng(group.values[value], streams[value], group.first_row)
        if value in repeats:
            return source.repeated(group.values[value], repeats[value], group.span, width)
        return source.matrix(group.values[value].expand(group.rows, width), batch=0)

    born = {x for step in group.steps for x in step.results}
    loaded = dict.fromkeys(x for step in group.steps for x in step.plain_operands if x not in born)
    operands = {f"v{x}": by_rows(x) for x in loaded}
    for i, step in enumerate(group.steps):
        y = f"y[{layers.index(step)}]" if step in layers else "Fragment<float>{}"
        if step.row_op:
            matrices = step.row_op.arguments("m", "n", *map(by_rows, step.row_op_inputs))
            y = f"{step.row_op.function}_fragment<{width}>({matrices})"
        if step.lookup:
            y = f"{step.lookup.reader(source, group.values, group.rows)}.request(m, n).get()"
        names = {x: f"v{x}" for x in step.operands}
        for op in step.column_ops:
            matrices = ", ".join(source.matrix(group.values[x], batch=0) for x in op.sources)
            names[op.result] = f"along_rows_fragment<{width}>({source.column_op(op)}, m, n, {matrices})"
        arguments = [source.function(step.expression), y, *(names[x] for x in step.operands)]
        lines.append(f"const auto r{i} = pointwise({', '.join(arguments)});")
        for k, (x, dtype) in enumerate(zip(step.results, step.dtypes, strict=True)):
            lines.append(f"const auto v{x} = convert<{CUDA_TYPES[dtype]}>(r{i}[{k}]);")
            targets = [by_rows(x)] if x in group.stored else []
            targets += [sink.printed(source, group.span) for sink in group.sinks if sink.value.number == x]
            lines += [f"{target}.store(m, n, v{x});" for target in targets]
    return Epilogue(operands, lines, group.steps)
