"""Makes a formula of a plain PyTorch function. It is traced and normalised as a model is, so the two meet."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor, fx

from ... import torch_private as private
from ...expression.functions import FUNCTIONS
from ...graph.effects import Schedule
from ...graph.expand import expand
from ...graph.functionalise import functionalise
from ...graph.naming import op_name
from ...index.lift import lift
from ...index.terms import Indexed
from .formula import Along, Apply, Capture, Constant, Count, Form, Formula, Group, Literal, Sum

_MOST_PARTS = 6  # of a group, whose ways to fit grow exponentially
_DTYPES = (torch.float32, torch.bfloat16)  # of the two traces, whose sizes and numbers differ too


class TracedFormula(Formula):
    """The function's parameters without axes are numbers. Those, and each axis's size, are constants of the formula."""

    def __init__(self, function: Callable[..., Any], axes: Mapping[str, str]) -> None:
        declared = inspect.signature(function).parameters
        self.parameters = list(declared)
        if any(x.kind not in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) for x in declared.values()):
            raise TypeError(f"{function.__name__} may only have positional parameters")
        if not axes or not axes.keys() <= set(self.parameters):
            raise TypeError(f"{function.__name__} takes {self.parameters}, but axes are given for {list(axes)}")
        for name, text in axes.items():
            if "?" in text or len(set(text.split())) < len(text.split()):
                raise ValueError(f"the axes of {name} must be different names, and none optional, not {text!r}")
        axes = {name: axes[name] for name in self.parameters if name in axes}
        first, second = (_Trace(function, self.parameters, axes, trial) for trial in range(len(_DTYPES)))
        super().__init__(first.read, axes)
        second.read(**self.inputs)
        if set(first.literals) - {0, 1} != set(second.literals) - {0, 1}:
            raise ValueError(
                f"{function.__name__} does Python arithmetic on a size, a dtype or one of its numbers, which cannot"
                " be recognised in a model. Make the result a parameter, and check it."
            )
        if unused := [name for name in self.parameters if name not in self.outputs[self.main].form.names]:
            raise ValueError(f"the first result of {function.__name__} does not depend on {', '.join(unused)}")
        used = frozenset().union(*(output.form.names for output in self.outputs.values()))
        self.integers = [name for name, x in declared.items() if name not in axes and x.annotation in (int, "int")]
        self.differentiated = {name for output in self.outputs.values() for name in _differentiated(output.form)}
        self.widens = second.widens  # whether it casts half precision to float32
        self.units = first.units  # for each result, the dims of size 1 that the function gives it
        self.sizes = {name: role for role in first.size if (name := _size_name(role)) in used}


def _differentiated(form: Form) -> set[str]:
    if isinstance(form, Capture):
        return {form.name}
    stops = isinstance(form, Apply) and (form.function == "detach" or FUNCTIONS[form.function].boolean)
    return set() if stops else set().union(*map(_differentiated, form.parts))


class _Number(float):
    """A trace would hold only for one side of a comparison."""

    def _compared(self, *_: Any) -> NoReturn:
        raise ValueError("a function may not branch on one of its numbers; write one for each case, with a check")

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = _compared
    __hash__ = float.__hash__


def _size_name(role: str) -> str:
    return f"the size of {role}"


class _Trace:
    """Each axis has a prime size and each number an odd value, by which they are known again."""

    def __init__(
        self, function: Callable[..., Any], parameters: Sequence[str], axes: Mapping[str, str], trial: int
    ) -> None:
        self._name, self.literals, self.units = function.__name__, list[float](), list[list[int]]()
        self._roles = {name: Capture(name, text).roles for name, text in axes.items()}
        roles = dict.fromkeys(role for each in self._roles.values() for role in each)
        self.size = {role: int(sympy.prime(200 + 100 * trial + i)) for i, role in enumerate(roles)}
        numbers = {name: 0.1 + 0.3 * trial + i / 97 for i, name in enumerate(parameters) if name not in axes}
        self._constants: dict[float, Form] = {float(size): Count(_size_name(role)) for role, size in self.size.items()}
        self._constants |= {number: Constant(name) for name, number in numbers.items()}

        def call(*tensors: Tensor) -> list[Tensor]:
            given = {name: _Number(x) for name, x in numbers.items()} | dict(zip(axes, tensors, strict=True))
            result = function(*(given[name] for name in parameters))
            return private.tree_leaves(result)

        with private.separate_compilation(), torch.autocast("cpu", enabled=False):
            with private.faking(private.fake_mode_like([])):
                shapes = [[self.size[role] for role in each] for each in self._roles.values()]
                tensors = [torch.empty(shape, dtype=_DTYPES[trial], device="cpu") for shape in shapes]
                graph = private.trace(call, tensors)
            if graph.find_nodes(op="get_attr", sort=False):
                raise ValueError(f"{self._name} uses a tensor that is none of its parameters")
            for node in graph.nodes:
                node.meta["example_value"] = node.meta.get("val")
            self._trace = expand(fx.GraphModule({}, graph), tensors)
        self.widens = any(x and x.dtype == torch.float32 for x in map(self._trace.tensor, self._trace.graph.nodes))
        functionalise(self._trace)
        self._terms = lift(self._trace, Schedule(self._trace))

    def read(self, **captures: Form) -> dict[str, Form]:
        graph = self._trace.graph
        self._captures = dict(zip(graph.find_nodes(op="placeholder"), captures.values(), strict=True))
        outputs: dict[str, Form] = {}
        for i, node in enumerate(private.tree_leaves(graph.output_node().args)):
            if (value := self._terms.computed.get(node)) is None:
                raise self._unknown(node)
            form = self._form(value.relabelled(dict(zip(value.axes, self._named(value.term.sizes), strict=True))))
            if form in self._captures.values() or sorted(form.roles) != sorted(self._named(value.term.sizes)):
                raise ValueError(f"a result of {self._name} is only a view of its inputs")
            # A group of one part also fits behind a cast, and can have the order of axes that the function gives.
            outputs[f"result {i}"] = form = form if isinstance(form, Group) else Group("mul", [(form, False)])
            shape = self._trace.meta[node].shape
            form.roles = self._named([size for size in shape if size != 1])
            self.units.append([dim for dim, size in enumerate(shape) if size == 1])
        return outputs

    def _named(self, shape: Sequence[Any]) -> tuple[str, ...]:
        role_of = {size: role for role, size in self.size.items()}
        if not set(shape) <= role_of.keys() or len(set(shape)) < len(shape):
            raise ValueError(f"{self._name} splits, merges or repeats an axis, which only a ReaderPattern can match")
        return tuple(role_of[size] for size in shape)

    def _unknown(self, node: fx.Node) -> ValueError:
        return ValueError(
            f"{self._name} calls `{op_name(node)}`, but may only use pointwise functions, sums, means, products,"
            " softmax, layer_norm and transposes"
        )

    def _number(self, number: float) -> Form:
        if number in self._constants:
            return self._constants[number]
        self.literals.append(number)
        return Literal(number)

    def _form(self, x: Indexed) -> Form:
        """`x` is labelled by roles."""
        term = x.term
        match term.op:
            case "leaf" if term.node in self._captures:
                return self._captures[term.node]
            case "const":
                return self._number(float(term.detail))
            case "add" | "sub" | "neg":
                return self._group("add", x)
            case "mul" | "div" | "reciprocal" | "rsqrt":
                return self._group("mul", x)
            case "sum":
                summed = self._named(term.summed)
                if len(summed) > 1:
                    raise ValueError(f"{self._name} sums over {' and '.join(summed)}; one name may stand for both")
                return Sum(self._form(x.operands(summed)[0]), *summed)
            case "softmax" | "layer_norm":
                numbers = [self._number(term.detail[1])] if term.op == "layer_norm" else []
                return Along(term.op, x.axes[: term.detail[0]], [*map(self._form, x.operands()), *numbers])
        if term.op not in FUNCTIONS:
            raise self._unknown(term.node)
        return Apply(term.op, *map(self._form, x.operands()))

    def _group(self, function: str, whole: Indexed) -> Form:
        ops = ("add", "sub", "neg") if function == "add" else ("mul", "div", "reciprocal")

        def parts(x: Indexed, inverse: bool, room: int) -> list[tuple[Form, bool]]:
            if x.term.op == ops[2]:
                return parts(x.operands()[0], not inverse, room)
            if (function, x.term.op) == ("mul", "rsqrt"):
                return [(Apply("sqrt", self._form(x.operands()[0])), not inverse)]
            if x.term.op not in ops or room < 2:
                return [(self._form(x), inverse)]
            a, b = x.operands()
            left = parts(a, inverse, room - 1)
            return left + parts(b, inverse != (x.term.op == ops[1]), room - len(left))

        unit = float(function == "mul")
        found = parts(whole, False, _MOST_PARTS)
        return Group(function, [x for x in found if not (isinstance(x[0], Literal) and x[0].value == unit)])
