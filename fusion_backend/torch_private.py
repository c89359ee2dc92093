"""Every private PyTorch name that the project uses, so that a move between releases breaks one file."""

import contextlib
import functools
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CellType, CodeType
from typing import Any, Protocol

import sympy
import torch
from torch import fx
from torch._C import FunctionSchema
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.utils import (
    _disable_saved_tensors_hooks_during_tracing,
    counters,
    graph_break_reasons,
    numpy_method_wrapper,
    numpy_operator_wrapper,
    numpy_to_tensor_wrapper,
)
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import CompileContext, TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn, get_hash_for_files
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, is_fake, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx, maybe_enable_thunkify
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

__all__ = [
    "FakeTensorMode",
    "OpOverload",
    "OpOverloadPacket",
    "RestartAnalysis",
    "SkipFrame",
    "TorchDispatchMode",
    "core_aten_decompositions",
    "decomposition_table",
    "get_decompositions",
    "graph_break_reasons",
    "is_fake",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "unset_fake_temporarily",
]

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
# Cuts the graph of both passes into a forward and a backward graph.
Partitioner = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]
Hooks = dict[int, Callable[..., Any]]  # by their handles' numbers

# Where the C++ bindings behind torch.linalg, torch.nn.functional and torch.special say that they live.
BINDING_MODULES = ("torch._C._linalg", "torch._C._nn", "torch._C._special")
# The dicts of an `nn.Module` that show in Dynamo's paths.
MODULE_CONTAINERS = ("_modules", "_parameters", "_buffers")
# The op behind `untracked_view`, which its schema does not mark as a view.
UNTRACKED_VIEW = "_unsafe_view"
# Given a list twice, gives a copy of each tensor in it. Inductor makes one kernel of that.
COPIES_OF_EACH = torch.ops.aten._foreach_copy.default
# Given two lists, multiplies each tensor of one by that of the other. Inductor makes one kernel of that too.
PRODUCTS_OF_EACH = torch.ops.aten._foreach_mul.List
# The dispatch key at which a `torch.func` transform takes its wrappers off an op's arguments.
UNWRAPPING_KEY = "FuncTorchDynamicLayerBackMode"
# The reason that Dynamo gives for a graph break after which it leaves the rest of the function to Python.
GIVES_UP = "step_unsupported"
# What a trace raises when it needs the values in a tensor.
NEEDS_VALUES = (DataDependentOutputException, GuardOnDataDependentSymNode)

_MARK_OUTPUT = (  # by its newer name, or its name in 2.11
    vars(runtime_wrappers).get("mark_dynamo_propagated_dynamic_indices")
    or vars(runtime_wrappers)["maybe_mark_dynamic_helper"]
)
# By name, since Dynamo calls the functions in torch._C in 2.11, and wrappers of them in 2.13.
_ON_DUALS = ("_enter_dual_level", "_exit_dual_level", "_make_dual", "_unpack_dual", "_maybe_load_decompositions")
_AROUND_TRANSFORMS = (
    "_saved_tensors_hooks_disable",
    "_saved_tensors_hooks_enable",
    "_set_fwd_grad_enabled",
    "lazy_load_decompositions",
)
_EXACT_SAVERS = ("torch.autograd.graph", "torch.utils.checkpoint")
_TENSOR_HOOKS = operator.attrgetter("_backward_hooks")
_ACCUMULATION_HOOKS = operator.attrgetter("_post_accumulate_grad_hooks")


def schema(op: OpOverload) -> FunctionSchema:
    return op._schema


def hint(number: Symbolic) -> Any:
    """Its value on the call being compiled, or None if that depends on data. Asking adds no guard."""
    return number.node.hint


def expression(number: Symbolic) -> sympy.Expr:
    return number.node.expr


def hints(number: Symbolic) -> Mapping[sympy.Symbol, sympy.Expr]:
    """The values that all symbols beside this number's have on the call being compiled."""
    return number.node.shape_env.backed_var_to_val  # type: ignore[union-attr]


def makes_symbols(node: fx.Node) -> bool:
    """Whether Dynamo saw it give sizes or numbers that depend on data."""
    return bool(node.meta.get("unbacked_bindings"))


def is_tensor_subclass(value: Any) -> bool:
    plain = (torch.Tensor, torch.nn.Parameter, FakeTensor)
    return isinstance(value, torch.Tensor) and type(value) not in plain


def inside_functorch_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_functorch_wrapper(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Without the wrappers of `torch.func`."""
    while is_functorch_wrapper(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def needs_any_gradient(tensor: torch.Tensor) -> bool:
    """That of autograd, or of a `torch.func` transform."""
    is_wrapper = is_functorch_wrapper(tensor)
    return tensor.requires_grad or (is_wrapper and needs_any_gradient(torch._C._functorch.get_unwrapped(tensor)))


def is_functorchs_own(node: fx.Node) -> bool:
    """Whether this is one of the calls that Dynamo writes for a `torch.func` transform itself."""
    is_dual = getattr(node.target, "__name__", "") in _ON_DUALS
    return is_dual or "._functorch" in (getattr(node.target, "__module__", None) or "")


def sets_up_transform(node: fx.Node) -> bool:
    """Whether Dynamo writes this call right before a transform starts, or right after it ends."""
    return node.op == "call_function" and getattr(node.target, "__name__", "") in _AROUND_TRANSFORMS


def is_functorchs_gradient(node: fx.Node) -> bool:
    return is_functorchs_own(node) and getattr(node.target, "__name__", "") == "_autograd_grad"


def sets_requires_grad(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "_set_tensor_requires_grad"


def transforms_entered(node: fx.Node) -> int:
    """1 for the call that starts a `torch.func` transform, and -1 for the one that ends it."""
    name = getattr(node.target, "__name__", "") if is_functorchs_own(node) else ""
    return name.endswith("_increment_nesting") - name.endswith("_decrement_nesting")


def enters_vmap(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "_vmap_increment_nesting"


def batches(node: fx.Node) -> Any:
    """The level of the `vmap` that this call hands a tensor to, along the dim that follows that. Or None."""
    return node.args[2] if getattr(node.target, "__name__", "") == "_add_batch_dim" else None


def unbatches(node: fx.Node) -> Any:
    """The level of the `vmap` that this call takes a tensor from, or None. Its last argument is the new dim."""
    return node.args[1] if getattr(node.target, "__name__", "") == "_remove_batch_dim" else None


def dual_levels_entered(node: fx.Node) -> int:
    """1 for the call that starts forward-mode differentiation, and -1 for the one that ends it."""
    name = getattr(node.target, "__name__", "")
    return (name == "_enter_dual_level") - (name == "_exit_dual_level")


def switches_grad_mode(node: fx.Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def switches_autocast(node: fx.Node) -> bool:
    return node.op == "call_function" and "autocast" in getattr(node.target, "__name__", "")


@contextlib.contextmanager
def leaving_transforms() -> Iterator[None]:
    """Puts back all that the calls of a transform switch, also if they fail halfway."""
    functorch: Any = torch._C._functorch
    autograd: Any = torch._C._autograd
    depth, may_track = functorch.get_dynamic_layer_stack_depth(), functorch.get_inplace_requires_grad_allowed()
    allows_hooks, forward_ad = autograd._saved_tensors_hooks_is_enabled(), torch.autograd.forward_ad
    has_tangents = torch._C._is_fwd_grad_enabled()
    with torch.set_grad_enabled(torch.is_grad_enabled()), forward_ad._set_fwd_grad_enabled(has_tangents):
        try:
            yield
        except BaseException:
            while functorch.get_dynamic_layer_stack_depth() > depth:
                getattr(functorch, f"_{functorch.peek_interpreter_stack().key().name.lower()}_decrement_nesting")()
            functorch.set_inplace_requires_grad_allowed(may_track)
            with contextlib.suppress(RuntimeError):  # if none was entered
                torch._C._exit_dual_level(forward_ad._current_level + 1)
            if allows_hooks:
                autograd._saved_tensors_hooks_enable()
            raise


def version(tensor: torch.Tensor) -> int:
    """The number of writes to it."""
    return tensor._version


def base(tensor: torch.Tensor) -> Any:
    """The tensor that autograd takes it for a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def running_autograd_node() -> torch.autograd.graph.Node:
    """Inside a hook, the node that it belongs to."""
    return torch._C._current_autograd_node()


def in_compiled_autograd() -> bool:
    """Whether a backward pass runs as one traced graph, in which hooks have no node."""
    return torch._dynamo.compiled_autograd.in_compiled_autograd_region


def uses_compiled_autograd() -> bool:
    """Whether a later backward pass may."""
    return bool(torch._dynamo.compiled_autograd.compiled_autograd_enabled or torch._dynamo.config.compiled_autograd)


@contextlib.contextmanager
def without_compiled_autograd() -> Iterator[None]:
    """For the derivatives that we take while compiling."""
    with torch._dynamo.compiled_autograd._disable():
        yield


def replace_next_backward(node: Any, gradients: Sequence[Any]) -> None:
    """Has the node of an `autograd.Function` give these, once, and not run its backward pass."""

    def apply(*_: Any) -> Sequence[Any]:
        del node.apply, node.apply_boxed
        return gradients

    node.apply = node.apply_boxed = apply


def wrap_backward(node: torch.autograd.graph.Node, wrap: Callable[[Any], Any]) -> None:
    """Replaces the backward pass of the `autograd.Function` that made this node."""
    function = node._forward_cls  # type: ignore[attr-defined]
    function.backward = staticmethod(wrap(function.backward))


def retains_graph() -> bool:
    """Whether the running backward pass does."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined,no-any-return]


def will_run(node: torch.autograd.graph.Node) -> bool:
    """Whether the running backward pass needs this node's gradient."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined,no-any-return]
    except RuntimeError:  # for a leaf that `autograd.grad` was asked for
        return True


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def running_backward_pass() -> int:
    return torch._C._current_graph_task_id()


def keeping_version(tensor: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    """Sets its version back at the end, so that autograd misses the writes in between."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def without_saved_tensors_hooks() -> contextlib.AbstractContextManager[None]:
    """Has autograd save tensors as it does by default, also inside a checkpoint, which counts them."""
    return _disable_saved_tensors_hooks_during_tracing()


def saving_may_round() -> bool:
    """Whether autograd would save tensors through hooks, other than those of a checkpoint or of `save_on_cpu`."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks) and getattr(hooks[0], "__module__", "") not in _EXACT_SAVERS


def is_held_outside_python(x: Any) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return bool(x._use_count() > 1)


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return _disable_current_modes()


def buffers_by_name(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    """The module's own table, which is empty until its constructor has run."""
    return vars(module).get("_buffers", {})  # type: ignore[no-any-return]


@contextlib.contextmanager
def noting_saved_tensors() -> Iterator[list[torch.Tensor]]:
    """Gives a list that fills with what autograd saves. It works inside `faking`, but not under `torch.func`."""
    saved: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with contextlib.ExitStack() as stack:
        if torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
            set_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing
            stack.callback(set_tracing, set_tracing(False))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor))
        yield saved


def _budget_annotations(graph: fx.Graph) -> list[tuple[fx.Node, str]]:
    """The nodes in a region with a budget of its own, each with the key under which it says so."""
    return [(node, key) for node in graph.nodes for key in node.meta.get("custom") or () if "memory_budget" in str(key)]


def memory_budget(graph: fx.Graph) -> float:
    """Below 1, AOTAutograd may run any call again in the backward pass."""
    regions = [node.meta["custom"][key] for node, key in _budget_annotations(graph)]
    marked = [node.meta["memory_budget"] for node in graph.nodes if "memory_budget" in node.meta]
    return float(min(regions or marked, default=aot_config.activation_memory_budget))  # type: ignore[attr-defined]


def without_memory_budget() -> contextlib.AbstractContextManager[None]:
    """Sets aside the config's, but not a region's."""
    return aot_config.patch(activation_memory_budget=1.0)  # type: ignore[attr-defined, no-any-return]


def set_memory_budget(joint: fx.GraphModule, budget: float) -> None:
    """Has the graph of both passes partitioned under this budget, whatever the config or a region says."""
    next(iter(joint.graph.nodes)).meta["memory_budget"] = budget  # the first node that has one decides
    for module in (x for x in joint.modules() if isinstance(x, fx.GraphModule)):
        for node, key in _budget_annotations(module.graph):
            node.meta["custom"] = node.meta["custom"] | {key: budget}


def runs_in_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def is_checkpointed(node: fx.Node) -> bool:
    """Whether this call of a joint graph is in a checkpoint, which may make it again."""
    return node.meta.get("recompute") in (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def autograd_number(node: fx.Node) -> int | None:
    """A call of a joint graph shares it with the calls of its derivative."""
    return node.meta.get("seq_nr")


def pin(node: fx.Node) -> None:
    """Forbids AOTAutograd to make the call again in the backward pass."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def untracked_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in a tensor that autograd does not take for a view. `matmul` returns such a one."""
    return torch.ops.aten._unsafe_view(tensor, tensor.shape)


def release_saved_tensors(ctx: Any) -> None:
    """Has an `autograd.Function` let go of them before its backward pass ends, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def inside_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def reads_data_attribute(node: fx.Node) -> bool:
    """Whether this is how Dynamo writes `tensor.data`."""
    return node.target is torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


def only_logs(node: fx.Node) -> bool:
    """Whether this is the call that a module's constructor leaves in the graph, as when a `ModuleList` is sliced."""
    return node.target is torch._C._log_api_usage_once


def is_checkpoint(node: fx.Node) -> bool:
    """Whether this is how Dynamo writes an activation checkpoint: its body, and then the body's inputs."""
    return node.target is tag_activation_checkpoint


def is_higher_order(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def applies_function(node: fx.Node) -> bool:
    """Whether this is how Dynamo writes the call of an `autograd.Function`."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "autograd_function_apply"


def may_register_hook(node: fx.Node) -> bool:
    """Whether a call that is not one of PyTorch's own functions may hook the gradient of its arguments."""
    if isinstance(node.target, HigherOrderOperator):
        return node.target.name() == "register_hook"
    return node.op == "call_function" or node.target in ("register_hook", "retain_grad")


def is_encoder_fast_path(target: Any) -> bool:
    """Whether this is the one call that `nn.TransformerEncoderLayer` makes in eval mode without gradients."""
    return target is torch._transformer_encoder_layer_fwd


def add_missing_fakes() -> None:
    """For an op without one, PyTorch runs the real op on zeros, and breaks the graph on symbolic sizes."""

    def gru_cell(from_input: Any, from_state: Any, state: torch.Tensor, *biases: Any) -> Any:
        return state.new_empty(state.shape), state.new_empty(state.shape[0], 5 * state.shape[1])

    def gru_cell_backward(grad: torch.Tensor, saved: Any, has_bias: bool) -> Any:
        (rows, width), new = grad.shape, grad.new_empty
        biases = [new(3 * width) if has_bias else None for _ in range(2)]
        return new(rows, 3 * width), new(rows, 3 * width), new(rows, width), *biases

    fakes: dict[str, Callable[..., Any]] = {
        "aten::_transformer_encoder_layer_fwd": lambda src, *args, **kwargs: src.new_empty(src.shape),
        "aten::_thnn_fused_gru_cell": gru_cell,
        "aten::_thnn_fused_gru_cell_backward": gru_cell_backward,
    }
    for name, fake in fakes.items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
            torch.library.impl(name, "Meta", fake)


def mend_lstm_states() -> None:
    """PyTorch 2.11's decomposition gives an LSTM's final states a dim too many, which Dynamo then traces with."""
    decompositions: Any = torch._decomp.decompositions
    one_layer = decompositions.one_layer_lstm

    def mended(x: torch.Tensor, states: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        y, finals = one_layer(x, states, *args, **kwargs)
        return y, tuple(new.view_as(old) for new, old in zip(finals, states, strict=True))

    if torch.__version__ < "2.14":
        decompositions.one_layer_lstm = mended


def is_numpy_arithmetic(target: Any) -> bool:
    """Whether this is how Dynamo calls a NumPy ufunc, scalar type, operator or `item`."""
    if isinstance(target, numpy_to_tensor_wrapper):
        return target.f.__module__ in ("torch._numpy._ufuncs", "torch._numpy._dtypes")
    if isinstance(target, numpy_operator_wrapper):
        return target.op.__name__ in ("add", "sub", "mul", "truediv", "pow", "neg")
    return isinstance(target, numpy_method_wrapper) and target.method == "item"


def inductor_option_names() -> list[str]:
    return list(inductor_config.get_config_copy())  # type: ignore[attr-defined]


def keeps_eagers_noise(options: Mapping[str, Any]) -> bool:
    """Whether Inductor, with these options, has to draw the random numbers that eager does."""
    given = {name.replace("-", "_"): value for name, value in options.items()}
    return bool(given.get("fallback_random", inductor_config.fallback_random))


class PartitionHooks(Protocol):
    def observe(self, joint: fx.Graph, /) -> None:
        """Is shown the graph of both passes before anything simplifies it."""

    def partition(self, inner: Partitioner, /, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        """Is called in place of the `inner` partitioner."""

    def finish(self, graph: fx.Graph, /) -> None:
        """Is shown each graph that Inductor is about to lower."""


def _source_hash(hooks: PartitionHooks) -> bytes:
    return get_hash_for_files((inspect.getfile(hooks.partition), __file__), repr(hooks))


@dataclass(frozen=True)
class _Pass(CustomGraphPass):
    hooks: PartitionHooks
    hook: str
    own: tuple[Any, ...]  # the user's passes

    def __call__(self, graph: fx.Graph) -> None:
        for each in (*self.own, getattr(self.hooks, self.hook)):
            each(graph)

    def uuid(self) -> Any:
        """None turns the caches off."""
        own = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.own]
        return (_source_hash(self.hooks), *own) if all(own) else None


@dataclass(frozen=True)
class _Partitioner(CustomPartitionerFn):
    hooks: PartitionHooks
    own: CustomPartitionerFn | None  # the user's

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Any:
        return self.hooks.partition(self.own or min_cut_rematerialization_partition, gm, joint_inputs, **kwargs)

    def uuid(self) -> Any:
        return _source_hash(self.hooks), self.own and self.own.uuid()


def inductor(mode: str | None, options: Mapping[str, Any], hooks: PartitionHooks | None = None) -> Compiler:
    """What `torch.compile(mode=..., options=...)` would use as its backend, with the hooks."""
    compiler = torch._TorchCompileInductorWrapper(mode, dict(options), None)
    if hooks:
        config = compiler.config
        for name, hook in (("joint_custom_pre_pass", "observe"), ("post_grad_custom_post_pass", "finish")):
            own = config.get(name, getattr(inductor_config, name))
            config[name] = _Pass(hooks, hook, tuple(own if isinstance(own, list | tuple) else filter(None, [own])))
        own = config.get("custom_partitioner_fn", inductor_config.custom_partitioner_fn)
        config["custom_partitioner_fn"] = _Partitioner(hooks, own)
    return compiler


def aot_eager(hooks: PartitionHooks) -> Compiler:
    """PyTorch's backend of that name, with the hooks."""

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        hooks.observe(joint.graph)
        return hooks.partition(min_cut_rematerialization_partition, joint, *args, **kwargs)

    return aot_autograd(fw_compiler=boxed_nop, partition_fn=partition, keep_inference_input_mutations=True)


def fake_mode_like(inputs: Sequence[Any]) -> FakeTensorMode:
    """A fake mode of our own that knows the symbolic sizes of the graph being compiled."""
    outer = detect_fake_mode(inputs)
    return FakeTensorMode(shape_env=outer.shape_env if outer else None, allow_non_fake_inputs=True)


def as_fake(mode: FakeTensorMode, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_fake(tensor) else mode.from_tensor(tensor, static_shapes=True)


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Lets parts of Dynamo's graph run on `mode`'s tensors, and leaves no trace on the real compilation."""
    unbacked = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()
    # A graph may leave grad mode switched, and torch.cond asks the tracing context for the mode.
    grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())
    hooks = _disable_saved_tensors_hooks_during_tracing()  # a checkpoint around the model counts what is saved
    context = tracing(TracingContext(mode))
    with mode, enable_python_dispatcher(), unbacked, grad_mode, hooks, context, without_compiled_autograd():
        yield


@contextlib.contextmanager
def separate_compilation() -> Iterator[None]:
    """Lets Inductor compile and run a graph of ours, while Dynamo is in the middle of compiling the user's.

    Dynamo holds a lock that Inductor needs for a backward graph. So this has to happen in Dynamo's thread,
    and the backward graph must not be left for autograd's thread to compile.
    """
    with tracing(None), aot_config.patch(force_non_lazy_backward_lowering=True):  # type: ignore[attr-defined]
        yield


def tracing_anew() -> contextlib.AbstractContextManager[None]:
    """Has AOTAutograd trace a graph even if its cache has the result."""
    return aot_config.patch(enable_autograd_cache=False)  # type: ignore[attr-defined, no-any-return]


@contextlib.contextmanager
def minding_shared_outputs(outputs: Sequence[torch.Tensor]) -> Iterator[None]:
    """Avoids two faults in how AOTAutograd makes outputs that share memory, by repeating their views on a base.

    For `y` and `y.detach()`, it takes `y` for the base, and so repeats a transpose once too often.
    An entry of its cache holds the views, and before 2.14 it reads `_unsafe_view`'s sizes from freed memory.
    """
    strided = [x for x in outputs if x.layout == torch.strided and not (is_functorch_wrapper(x) or x.is_nested)]
    detached = [x.untyped_storage() for x in strided if not x.requires_grad]
    with contextlib.ExitStack() as stack:
        if any(y.untyped_storage() in detached for y in strided if y.requires_grad and y._is_view()):
            stack.enter_context(aot_config.patch(view_replay_for_aliased_outputs=False))  # type: ignore[attr-defined]
        if len({id(base(x)) for x in outputs}) < len(outputs) and torch.__version__ < "2.14":
            stack.enter_context(tracing_anew())
        yield


def guarded(condition: Callable[[], bool]) -> bool:
    """Its value now. If a later call finds another, Dynamo compiles the frame again."""
    value = condition()

    def build(builder: Any, guard: Any) -> None:
        text = f"{condition.__name__}() == {value}"
        builder.guard_manager.root.add_lambda_guard(lambda _: condition() == value, [text], guard.user_stack)

    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(build))
    return value


def graph_break_after(module: fx.GraphModule) -> Any:
    """The entry of `graph_break_reasons` at which Dynamo ended this graph, or None."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason if reason is not None and reason.graph_break else None


def refusals() -> Counter[str]:
    """Dynamo's messages so far about code that it could neither capture nor resume after."""
    return Counter(counters["unimplemented"])


def compile_id() -> str:
    """Dynamo's number for the frame being compiled, and for the recompilation, as in its logs."""
    return str(CompileContext.current_compile_id() or "")


def trace(
    function: Callable[..., Any], arguments: Sequence[Any], pre_dispatch: bool = True, decompositions: Any = None
) -> fx.Graph:
    """The ATen calls that `function` makes, by default above autograd and autocast. Call it inside `faking`."""
    return make_fx(lambda *values: function(*values), decompositions, pre_dispatch=pre_dispatch)(*arguments).graph


def running_trace() -> fx.Graph:
    """Inside a function that `trace` runs, the calls so far."""
    return get_proxy_mode().tracer.graph  # type: ignore[union-attr]


def lazy_sizes() -> contextlib.AbstractContextManager[None]:
    """Has the running trace record arithmetic on sizes only if an op is given the result."""
    return maybe_enable_thunkify()


def copy_dynamo_source(source: fx.Node, destination: fx.Node) -> None:
    """AOTAutograd tells parameters from other inputs by this attribute, which `node_copy` drops."""
    if hasattr(source, "_dynamo_source"):
        destination._dynamo_source = source._dynamo_source  # type: ignore[attr-defined]


def input_path(node: fx.Node) -> str:
    """The Python code by which Dynamo reaches a placeholder's value, or ""."""
    source = getattr(node, "_dynamo_source", None)
    return str(source.name) if source else ""


def is_in_module(path: str) -> bool:
    """Whether an `input_path` leads through a module."""
    return any(step in path for step in ("['self']", "._modules[", "._buffers["))


def is_global(path: str) -> bool:
    return path.startswith("G[")


def is_state(node: fx.Node) -> bool:
    """Whether an input of the graph is a parameter, a buffer or a global, and not an argument of the call."""
    is_parameter = isinstance(node.meta.get("example_value"), torch.nn.Parameter)
    return is_parameter or node.op == "get_attr" or is_in_module(path := input_path(node)) or is_global(path)


def python_float(node: fx.Node) -> torch.SymFloat | None:
    """The symbol of a placeholder that stands for a Python float, which Dynamo passes in a tensor."""
    argument = node.meta.get("grapharg")
    if argument is None or argument.is_tensor or not argument.pass_arg_as_tensor:
        return None
    number = argument.fake_tensor.item_memo
    return number if isinstance(number, torch.SymFloat) else None


def let_floats_vary(symbols: set[str]) -> None:
    """Takes them off the list of floats that Dynamo makes constants of."""
    TensorifyState.force_specializations -= symbols


def static_by_default() -> bool:
    """False while Dynamo compiles with `dynamic=True`."""
    return bool(torch._dynamo.config.assume_static_by_default)


def marked_symbols(size: torch.SymInt) -> dict[sympy.Symbol, bool]:
    """Those in the size's graph that `mark_dynamic` forbids a guard to fix, each with whether it also has a range."""
    found: dict[sympy.Symbol, bool] = {}
    shape_env: Any = size.node.shape_env
    for tracked in shape_env.tracked_fakes or ():
        for dim, constraint in enumerate(getattr(tracked.symbolic_context, "constraint_sizes", None) or ()):
            if constraint and not constraint.warn_only and isinstance(marked := tracked.fake.shape[dim], torch.SymInt):
                found |= dict.fromkeys(expression(marked).free_symbols, hasattr(constraint, "vr"))
    return found


def symbols_in(size: torch.SymInt) -> list[Any]:
    """Each symbol that it is computed from, as a size."""
    shape_env: Any = size.node.shape_env
    return [shape_env.create_symintnode(symbol, hint=None) for symbol in sorted(expression(size).free_symbols, key=str)]


def copy_size_marks(source: torch.Tensor, target: torch.Tensor) -> None:
    """Those that `mark_dynamic` and its kin leave on a tensor."""
    vars(target).update((name, x) for name, x in vars(source).items() if name.startswith("_dynamo_"))


def pass_on_dynamic(output: torch.Tensor, dims: set[int]) -> None:
    """Has a later graph take these sizes for dynamic at once, as it does after one of AOTAutograd's."""
    _MARK_OUTPUT(output, dims)


def call_without_compiling(function: Callable[..., Any], *args: Any) -> Any:
    """Runs the code that Dynamo has for the function if its guards hold, and else the function as it is.

    This is the core of `torch._dynamo.run`, whose other checks take ten microseconds.
    """
    prior = set_eval_frame(None if torch._dynamo.eval_frame._stance.stance == "force_eager" else False)
    try:
        return function(*args)
    finally:
        set_eval_frame(prior)


def strict_guards() -> contextlib.AbstractContextManager[None]:
    """By default, Dynamo's guards may miss a parameter that is frozen, thaws or is tied, and a new hook on a module."""
    return torch._dynamo.config.patch(  # type: ignore[no-any-return]
        skip_tensor_guards_with_matching_dict_tags=False,
        use_recursive_dict_tags_for_guards=False,
        skip_nnmodule_hook_guards=False,
        skip_no_tensor_aliasing_guards_on_parameters=False,
        record_runtime_overhead=False,  # which marks each call for the profiler, and takes microseconds
    )


def tracing_autograd() -> contextlib.AbstractContextManager[None]:
    """Has Dynamo put calls of `torch.autograd.grad` into its graphs."""
    return torch._dynamo.config.patch(trace_autograd_ops=True)  # type: ignore[no-any-return]


def compilations(code: CodeType) -> int:
    """How many versions of the code Dynamo holds."""
    return len(_debug_get_cache_entry_list(code))


def raw_stream(device: int) -> int:
    """The handle of the current stream, in a tenth of the time that `torch.cuda.current_stream` takes."""
    return torch._C._cuda_getCurrentRawStream(device)


def spin(cycles: int) -> None:
    """Keeps the current stream busy."""
    torch.cuda._sleep(cycles)


def has_gradient_hooks(leaves: Sequence[torch.Tensor]) -> bool:
    return any(map(_TENSOR_HOOKS, leaves)) or any(map(_ACCUMULATION_HOOKS, leaves))


def leaf_hooks(leaf: torch.Tensor) -> tuple[Hooks, Hooks]:
    """Those of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    return _TENSOR_HOOKS(leaf) or {}, _ACCUMULATION_HOOKS(leaf) or {}


def tensor_hooks(x: torch.Tensor) -> Hooks:
    """Those of `register_hook`. Later ones join this table."""
    with x.register_hook(print) as handle:
        return handle.hooks_dict_ref()  # type: ignore[no-any-return]


def node_hooks(node: torch.autograd.graph.Node) -> tuple[Hooks, Hooks]:
    """Those in Python that run before it, and after it. Later ones join these tables, which only a handle leads to."""
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return before.hooks_dict_ref(), after.hooks_dict_ref()  # type: ignore[return-value]


def multi_grad_callback(hook: Any) -> CellType | None:
    """Where the user's function is, if this is a hook by which `register_multi_grad_hook` waits for all gradients."""
    if getattr(hook, "__qualname__", "").startswith("register_multi_grad_hook."):
        return hook.__closure__[hook.__code__.co_freevars.index("fn")]  # type: ignore[no-any-return]
    return None


def saved_by_node(node: torch.autograd.graph.Node) -> dict[str, Any]:
    """What it holds for its backward pass, by name. A leaf is there itself, and a result is detached."""
    found = {name: getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")}
    return {name.removeprefix("_raw_saved_"): getattr(saved, "data", None) for name, saved in found.items()}


def zeros_maker(node: torch.autograd.graph.Node, place: int) -> Callable[[], torch.Tensor]:
    """For zeros like the gradient that it takes there."""
    like = node._input_metadata[place]
    return functools.partial(torch.zeros, tuple(like.shape), dtype=like.dtype, device=like.device)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its `step` has hooks, or a wrapper other than a scheduler's."""
    own = vars(optimizer)
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or ("step" in own and not hasattr(own["step"], "_wrapped_by_lr_sched"))
    )


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Or a scheduler would warn that the optimizer has not stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def add_each(tensors: Sequence[torch.Tensor], others: Any) -> None:
    torch._foreach_add_(list(tensors), others)


def copy_each(tensors: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(tensors), list(sources))
