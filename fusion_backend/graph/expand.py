"""Copies Dynamo's graph, with each call that PyTorch itself defines expanded into pre-dispatch ATen calls.

Nodes are traced one at a time. Tracing the whole graph again would see through `autograd.Function`,
drop hooks and flatten autocast; here they stay as Dynamo wrote them. The calls under a `torch.func`
transform or behind a derivative are traced together, if they hold none of those.
"""

import operator
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..expression.functions import FUNCTIONS
from ..torch_private import OpOverload, tree_leaves, tree_map, tree_map_only
from . import sizes
from .effects import has_effect
from .fast_paths import written_out
from .flatten import Refused, flatten
from .floats import Fixed, fixed_value
from .plain_calls import (
    TORCH_MODULES,
    as_factory,
    as_leaky_relu,
    is_defined_by_torch,
    is_idle_dropout,
    is_masked_fill,
    is_slice_fill,
    with_ranges_as_tensors,
)
from .saving import record_saved
from .spans import Span, Unsearchable, find_spans
from .tidy import ORIGIN
from .trace import STACKED_WEIGHT, TensorMeta, Trace, is_strided, storages_of

aten = torch.ops.aten

_LITERALS = (torch.tensor, torch.as_tensor)
_RESHAPES_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_")
_PRODUCTS_IN_PLACE = ("addmm_", "addmv_", "addr_", "baddbmm_")
_BITWISE_IN_PLACE = {f"__i{name}__": f"bitwise_{name}" for name in ("and", "or", "xor")}
_INHERITED_META = ("stack_trace", "nn_module_stack", "custom")
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expand(
    module: fx.GraphModule, inputs: Sequence[Any], outer: Trace | None = None, fixed: Fixed = (), unrolls: bool = True
) -> Trace:
    """`module` is left as it is. If it is a body in an `outer` trace, the inputs are that one's fake values.

    With `unrolls`, each of a Jacobian's few tangents gets calls of its own. Raises `Unsearchable`.
    """
    mode = outer.mode if outer else private.fake_mode_like(inputs)
    fakes = [mode.from_tensor(x) if isinstance(x, Tensor) and not outer else x for x in inputs]
    expander = _Expander(module, Trace(fx.Graph(), mode), fixed, unrolls)
    with private.faking(mode):
        expander.run(*fakes)
    given = zip(expander.trace.graph.find_nodes(op="placeholder"), inputs, strict=True)
    expander.trace.inference_inputs = {node for node, x in given if isinstance(x, Tensor) and x.is_inference()}
    expander.trace.ends_in_break = private.graph_break_after(module) is not None
    return expander.trace


def inherit_meta(source: fx.Node, node: fx.Node) -> None:
    node.meta.update({key: source.meta[key] for key in _INHERITED_META if key in source.meta})


def _literal(node: fx.Node) -> Any:
    """The data of a call that makes a tensor of one number, or None."""
    data = node.args[:1] if node.target in _LITERALS else node.args[1:2] if node.target == "new_tensor" else ()
    numbers = tree_leaves(data)
    single = len(numbers) == 1 and isinstance(numbers[0], int | float)
    return data[0] if single and not node.meta["example_value"].requires_grad else None


def _is_plain(value: Any) -> bool:
    """Whether a trace on a fake of this value holds for the value itself."""
    if isinstance(value, Tensor):
        return is_strided(value) and all(map(_is_plain, value.shape))
    return private.hint(value) is not None if isinstance(value, _SYMBOLS) else isinstance(value, int | float | None)


def _meta(value: Any) -> Any:
    return tree_map(lambda leaf: TensorMeta.of(leaf) if is_strided(leaf) else leaf, value)


def _kind(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype, value.device) if isinstance(value, Tensor) else value


def _autocast() -> dict[str, torch.dtype]:
    return {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)}


def _state() -> Hashable:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *_autocast().items()


def out_of_place(op: OpOverload) -> OpOverload | None:
    """The op that takes the same arguments as an in-place one. Overloads' names do not tell: see `pow_.Scalar`."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in private.schema(overload).arguments]

    name = op.overloadpacket.__name__
    packet = (
        getattr(aten, _BITWISE_IN_PLACE.get(name, name[:-1]), None)
        if op.namespace == "aten" and name.endswith("_")
        else None
    )
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((overload for overload in overloads if signature(overload) == signature(op)), None)


class _Expander(fx.Interpreter):
    """Runs the graph on fake tensors, so that grad mode and autocast are right at every node."""

    def __init__(self, module: fx.GraphModule, trace: Trace, fixed: Fixed, unrolls: bool) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.trace, self._fixed, self._unrolls = trace, fixed, unrolls
        self._spans = {node: span for span in find_spans(module.graph) for node in span.nodes}
        self._copies: dict[fx.Node, Any] = {}  # Dynamo's node -> a new node, a constant, or a tuple of them
        self._values: dict[fx.Node, Any] = {}
        self._overwritten_by: dict[fx.Node, fx.Node] = {}
        self._sizes: dict[Hashable, fx.Node] = {}
        self._traces: dict[Hashable, fx.Graph] = {}
        self.extra_traceback = False  # which would go into the message of an `Unsearchable`
        self._scalars: dict[fx.Node, Any] = {}  # NumPy's, since the last node that may have changed one

    def run_node(self, node: fx.Node) -> Any:
        if (span := self._spans.get(node)) is None:
            return self._expand_node(node)
        if node is span.nodes[-1]:  # by which all of its inputs are declared
            self._expand_span(span)
        return self.env.get(node)

    def _expand_span(self, span: Span) -> None:
        copies = {node: self._copy_of(node) for node in span.inputs}
        # A tensor that has several names is still one tensor to differentiate by.
        inputs = list(dict.fromkeys(x for x in tree_leaves(list(copies.values())) if isinstance(x, fx.Node)))
        try:
            calls, is_unrolled = flatten(span, copies, {x: self._values[x] for x in inputs}, self._unrolls)
        except Refused as refusal:
            if span.differentiates_plain_tensors:
                raise Unsearchable(f"{span.name} {refusal}") from None
            self.trace.unflattened |= dict.fromkeys(span.nodes, f"{span.name} {refusal}")
            for node in span.nodes:
                self.env[node] = self._expand_node(node)
            return
        for node in span.stacked_weights:
            copies[node].meta[STACKED_WEIGHT] = True
        known = len(self.trace.graph.nodes)
        self._scalars.clear()
        for node, copy in zip(span.outputs, self._replay(span.nodes[-1], calls, inputs), strict=True):
            self.env[node] = self._resolve(node, copy)
        added = list(self.trace.graph.nodes)[known:]
        self.trace.spans |= dict.fromkeys(added, span)
        self.trace.unrolled.update(added if is_unrolled else ())

    def _expand_node(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._copy_of)
        if node.target is operator.getitem and isinstance(node.args[0], fx.Node) and isinstance(args[0], tuple):
            index: Any = args[1]
            if not any(isinstance(x, fx.Node) for x in tree_leaves(index)):
                return self._resolve(node, args[0][index])
        if (
            node.op != "placeholder"
            and (number := fixed_value(node.meta.get("example_value"), self._fixed)) is not None
        ):
            return self._resolve(node, number)
        if (number := self._numpy_scalar(node)) is not None:
            plain = isinstance(node.meta["example_value"], float)
            return self._resolve(node, number if plain else self._add_literal(node, number))
        inputs: dict[fx.Node, None] = {}
        fx.map_arg((args, kwargs), inputs.setdefault)
        if not self._expandable(node, [self._values[x] for x in inputs]):
            return self._keep(node, pure=self._only_reads(node, args))
        if (data := _literal(node)) is not None:
            return self._resolve(node, self._add_literal(node, data))
        try:
            calls = self._trace(node, args, kwargs, list(inputs))
        except private.NEEDS_VALUES:  # such as that of a literal used as an index, which its fake lacks
            return self._keep(node, pure=False)
        if any(x.op == "get_attr" or x.target is aten.item.default for x in calls.nodes):
            effects = any(has_effect(x) for x in calls.nodes if x.op == "call_function")
            value = self._keep(node, pure=not effects or (node.target in _LITERALS and not inputs))
            if node.target is operator.getitem and len(inputs) == 1:  # by a list, which defines no symbol
                del self._copies[node].meta["example_value"]
            return value
        return self._resolve(node, self._replay(node, calls, list(inputs)))

    def _numpy_scalar(self, node: fx.Node) -> float | None:
        """The value of code such as `1 / np.sqrt(2)`, which Dynamo leaves in the graph."""
        if not (private.is_numpy_arithmetic(node.target) or node.target is torch.sym_float):
            return None
        example, inputs = node.meta.get("example_value"), {x: self._copy_of(x) for x in node.all_input_nodes}
        scalar = isinstance(example, Tensor) and example.dim() == 0 and example.is_floating_point()
        known = all(x in self._scalars and copy in self.trace.literals for x, copy in inputs.items())
        if not (scalar or isinstance(example, float)) or not known or node.kwargs:
            return None
        args: Any = fx.map_arg(node.args, self._scalars.__getitem__)
        with private.unset_fake_temporarily():
            self._scalars[node] = self.call_function(node.target, args, {})
            return float(self._scalars[node])

    def _add_literal(self, source: fx.Node, data: Any) -> fx.Node:
        example = source.meta["example_value"]
        node = self._call(source, torch.tensor, (data,), {"dtype": example.dtype, "device": example.device})
        (self.trace.literals[node],) = tree_leaves(data)
        return node

    def _copy_of(self, node: fx.Node) -> Any:
        return fx.map_arg(self._copies[node], self._latest)

    def _latest(self, node: fx.Node) -> fx.Node:
        """After an in-place call, a tensor goes by that call's node."""
        while node in self._overwritten_by:
            node = self._overwritten_by[node]
        return node

    def _resolve(self, node: fx.Node, copy: Any) -> Any:
        self._copies[node] = copy
        return fx.map_arg(copy, self._values.__getitem__)

    def _record(self, source: fx.Node, node: fx.Node, value: Any) -> None:
        self.trace.origins[node] = source
        self._values[node] = value
        self.trace.meta[node] = _meta(value)
        self.trace.autocast[node] = _autocast()
        if not torch.is_grad_enabled():
            self.trace.without_grad.add(node)
        if isinstance(value, torch.SymInt):
            self._sizes.setdefault(sizes.symbolic(value), node)

    def _expandable(self, node: fx.Node, values: Sequence[Any]) -> bool:
        example = node.meta.get("example_value")
        results = list(example) if isinstance(example, tuple | list) else [example]
        return (
            is_defined_by_torch(node)
            and not private.makes_symbols(node)
            and node.target != "item"
            and not private.inside_functorch_transform()
            and all(map(_is_plain, (*values, *results)))
            and (node.target is operator.setitem or any(isinstance(x, Tensor | torch.SymInt) for x in results))
        )

    def _only_reads(self, node: fx.Node, args: Sequence[Any]) -> bool:
        if node.target is operator.getitem and isinstance(args[0], fx.Node):
            return not isinstance(self._values[args[0]], Tensor)
        if private.reads_data_attribute(node) or private.only_logs(node) or node.target is torch.broadcast_shapes:
            return True
        return is_defined_by_torch(node) and isinstance(node.meta.get("example_value"), (*_SYMBOLS, torch.Size))

    def _keep(self, node: fx.Node, pure: bool) -> Any:
        # A new symbol for .item() would be unknown to the real compilation.
        known = node.target == "item" and "example_value" in node.meta
        value = node.meta["example_value"] if known else super().run_node(node)
        # A `get_attr` gives a real tensor, and a fake mode really runs a call that is given no fake one.
        if any(isinstance(x, Tensor) for x in tree_leaves(value)):
            value = tree_map_only(Tensor, partial(private.as_fake, self.trace.mode), value)
        copy = self._copies[node] = self.trace.graph.node_copy(node, self._copy_of)
        private.copy_dynamo_source(node, copy)
        self._record(node, copy, value)
        if private.is_checkpoint(node):
            self.trace.checkpoints[copy] = fx.map_arg(copy.args[1:], self._values.__getitem__)
        if not pure and not is_defined_by_torch(node) and private.may_register_hook(node):
            self.trace.hooks.add(copy)
        if pure:
            self.trace.pure.add(copy)
        else:
            self._scalars.clear()
        return value

    def _trace(self, node: fx.Node, args: Any, kwargs: Any, inputs: Sequence[fx.Node]) -> fx.Graph:
        """Tracing takes milliseconds, and deep models repeat themselves, so traces are kept."""
        values = [self._values[x] for x in inputs]
        position = {x: [i] for i, x in enumerate(inputs)}
        call = fx.map_arg((args, kwargs), lambda x: ("input", position[x]))
        key = (node.op, node.target, repr((call, [_kind(value) for value in values])), _state())

        def run(*fakes: Any) -> Any:
            given = dict(zip(inputs, fakes, strict=True))
            positional, keywords = fx.map_arg((args, kwargs), given.__getitem__)
            if is_masked_fill(node.target, positional):
                positional[0].masked_fill_(*positional[1:])
                return None
            if is_slice_fill(node.target, positional):
                positional[0][positional[1]].fill_(positional[2])
                return None
            positional = with_ranges_as_tensors(node.target, positional)
            result = getattr(self, node.op)(written_out(node.target) or node.target, positional, keywords)
            return tuple(result) if isinstance(result, tuple | list) else result

        def traced(tracked: tuple[bool, ...] = ()) -> fx.Graph:
            if (key, tracked) not in self._traces:
                fakes = tree_map_only(Tensor, lambda x: TensorMeta.of(x).fake(), values)
                for x in compress(fakes, tracked):
                    x.requires_grad_()
                self._traces[key, tracked] = private.trace(run, fakes)
            return self._traces[key, tracked]

        # Which kernel attention takes, and so the strides that later views rely on, depends on what needs a gradient.
        # So does whether a bag is written out.
        attends = traced().find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
        if attends or node.target is torch.nn.functional.embedding_bag:
            return traced(tuple(isinstance(x, Tensor) and x.requires_grad for x in values))
        return traced()

    def _replay(self, source: fx.Node, calls: fx.Graph, inputs: Sequence[fx.Node]) -> Any:
        copies = dict(zip(calls.find_nodes(op="placeholder"), inputs, strict=True))

        def copied(argument: Any) -> Any:
            return fx.map_arg(argument, lambda x: self._latest(copies[x]))

        for node in calls.nodes:
            if node.op == "call_function":
                origin = node.meta.get(ORIGIN, source)
                copies[node] = self._call(origin, node.target, copied(node.args), copied(node.kwargs))
                if node.target is torch.tensor and len(numbers := tree_leaves(node.args)) == 1:
                    self.trace.literals[copies[node]] = numbers[0]
        return copied(calls.output_node().args[0])

    def _shape(self, tensor: Tensor) -> list[Any] | None:
        """The tensor's sizes as arguments, unless one has no node yet."""
        known = map(sizes.simplified, tensor.shape)
        shape = [x if isinstance(x, int) else self._sizes.get(sizes.symbolic(x)) for x in known]
        return None if None in shape else shape

    def _broadcast(self, source: fx.Node, tensors: Sequence[fx.Node], result: Tensor) -> tuple[fx.Node, ...] | None:
        """Each tensor by itself, so that none seems to depend on the others."""
        whole, shape = [sizes.all_equal(self._values[x].shape, result.shape) for x in tensors], self._shape(result)
        if shape is None and not all(whole):
            return None
        pairs = zip(tensors, whole, strict=True)
        return tuple(x if same else self._call(source, aten.expand.default, (x, shape), {}) for x, same in pairs)

    def _call(self, source: fx.Node, target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if target is operator.getitem and isinstance(args[0], tuple):
            return args[0][args[1]]
        if is_idle_dropout(target, args, kwargs):
            return args[0]
        if plain := as_leaky_relu(target, args, kwargs):
            return self._call(source, *plain, {})
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), self._values.__getitem__)
        with private.noting_saved_tensors() as saved:
            value = target(*fake_args, **fake_kwargs)
        if target is aten.broadcast_tensors.default and value and (apart := self._broadcast(source, args[0], value[0])):
            return apart
        if (factory := as_factory(target, value, kwargs)) and (shape := self._shape(value)) is not None:
            return self._call(source, factory[0], (shape,), factory[1])
        # Reading a size from an inner tensor would count as a use of that tensor.
        if isinstance(value, torch.SymInt) and sizes.symbolic(value) in self._sizes:
            return self._sizes[sizes.symbolic(value)]
        returns_input = isinstance(value, Tensor) and bool(args) and value is fake_args[0]
        in_place = isinstance(target, OpOverload) and private.schema(target).is_mutable
        if returns_input and not in_place:  # such as a cast that changes nothing
            return args[0]

        node = self.trace.graph.call_function(target, args, dict(kwargs))
        inherit_meta(source, node)
        self._record(source, node, value)
        if saved:
            record_saved(self.trace, node, storages_of(saved))
        if not isinstance(target, OpOverload) and getattr(target, "__module__", None) in TORCH_MODULES:
            self.trace.pure.add(node)  # getitem, literals, and arithmetic on sizes
        if returns_input:
            self._overwritten_by[args[0]] = node
            self._find_twin(node, fake_args, fake_kwargs)
        return node

    def _find_twin(self, node: fx.Node, fake_args: Any, fake_kwargs: Any) -> None:
        op = node.target
        assert isinstance(op, OpOverload)
        name, twin = op.overloadpacket.__name__, out_of_place(op)
        if twin is None or torch.Tag.nondeterministic_seeded in op.tags:
            return
        if name in _RESHAPES_IN_PLACE or (
            (torch.Tag.pointwise in twin.tags or name.removesuffix("_") in FUNCTIONS or name in _PRODUCTS_IN_PLACE)
            and TensorMeta.of(twin(*fake_args, **fake_kwargs)).laid_out_like(self.trace.meta[node])
        ):
            self.trace.twins[node] = twin
