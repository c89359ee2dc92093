"""Makes Dynamo's graph of a loss function fit to be captured, or says why it cannot be."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .. import torch_private as private
from ..graph.naming import describe
from ..graph.trace import examples, storages_of
from .loop import CannotCapture

_ARGUMENTS = ("L['step_args']", "L['step_kwargs']")
_DRAWS = ("rand", "normal", "uniform", "bernoulli", "multinomial", "dropout", "poisson", "exponential")
# These wait inside cuSOLVER, which a failed capture may leave unfit for later calls.
_SOLVERS = ("svd", "linalg_eig", "lstsq", "pinv", "matrix_rank", "matrix_norm", "nuclear_norm", "linalg_cond")
_MOVES = ("to", "cuda", "copy_", "type")


@torch.compiler.allow_in_graph
def mark_loss(loss: Tensor) -> Tensor:
    """Leaves a node in Dynamo's graph that says which value the loss is."""
    return loss


@dataclass(frozen=True)
class LossGraph:
    """What is known of a graph whose first output is the loss, and whose other outputs are detached."""

    device: torch.device
    order: Sequence[int]  # for each output that Dynamo expects, its place among the graph's
    arguments: frozenset[int]  # the inputs that come from the step's arguments, and are no parameters or buffers
    unversioned: frozenset[int]  # the inputs whose `.data` the graph takes, and may write to

    @staticmethod
    def extracted(module: fx.GraphModule, inputs: Sequence[Any]) -> LossGraph:
        """Changes the module's outputs. Raises `CannotCapture`."""
        placeholders = module.graph.find_nodes(op="placeholder")
        for node, value in zip(placeholders, inputs, strict=True):
            _check_input(node, value)
        for each in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
            for node in each.graph.nodes:
                _check_call(node)
        values = [x for node in module.graph.nodes for x in examples(node)]
        devices = {x.device for x in values if x.device.type != "cpu"}
        if len(devices) != 1:
            raise CannotCapture(f"the loss function uses {len(devices)} GPUs")

        taken = storages_of([examples(node) for node in module.graph.nodes if private.reads_data_attribute(node)])
        paths = {i: private.input_path(node) for i, node in enumerate(placeholders) if not private.is_state(node)}
        return LossGraph(
            devices.pop(),
            _put_loss_first(module),
            frozenset(i for i, path in paths.items() if any(name in path for name in _ARGUMENTS)),
            frozenset(i for i, node in enumerate(placeholders) if storages_of(examples(node)) & taken),
        )


def _check_input(node: fx.Node, x: Any) -> None:
    if not isinstance(x, Tensor) or private.is_tensor_subclass(x):
        raise CannotCapture(f"{describe(node)} is a {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested or x.is_conj() or x.is_neg():
        raise CannotCapture(f"{describe(node)} is sparse, nested or a conjugate view")
    if x.is_cpu and (x.dim() or x.requires_grad):
        raise CannotCapture(f"{describe(node)} is on the CPU. Move it to the GPU before the step")
    if private.input_path(node).endswith(".grad"):
        raise CannotCapture("the loss function reads a `.grad`")


def _check_call(node: fx.Node) -> None:
    """A replay repeats nothing that the host did. Single numbers on the CPU are built into the kernels' arguments."""
    if private.makes_symbols(node) or node.target == "item":
        raise CannotCapture(f"{describe(node)} needs a value from the GPU")
    if node.op == "get_attr" and any(x.requires_grad for x in examples(node)):
        raise CannotCapture("a parameter is marked as static, as a compiled optimizer does")
    name = getattr(node.target, "__name__", str(node.target))
    if node.op.startswith("call") and any(solver in name for solver in _SOLVERS):
        raise CannotCapture(f"{describe(node)} waits for the GPU")
    if _has_sparse_gradient(node):
        raise CannotCapture(f"{describe(node)} has a sparse gradient")
    if node.target is torch.autograd.grad and not (node.kwargs.get("create_graph") or any(node.args[4:5])):
        raise CannotCapture("the loss function runs a backward pass of its own")
    from_cpu = any(x.is_cpu for source in node.all_input_nodes for x in examples(source))
    if from_cpu and name in _MOVES and any(x is True for x in (*node.args, *node.kwargs.values())):
        raise CannotCapture(f"{describe(node)} copies from the CPU without blocking. Make the tensor on the GPU")
    if node.op.startswith("call") and any(x.is_cpu for x in examples(node)):
        if any(draw in name for draw in _DRAWS):
            raise CannotCapture(f"{describe(node)} draws on the CPU. Give it a device")
        if any(not x.is_cpu for source in node.all_input_nodes for x in examples(source)):
            raise CannotCapture(f"{describe(node)} brings a tensor to the CPU")


def _has_sparse_gradient(node: fx.Node) -> bool:
    if node.target not in (F.embedding, F.embedding_bag):
        return bool(node.kwargs.get("sparse_grad"))
    return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("sparse"))


def _put_loss_first(module: fx.GraphModule) -> list[int]:
    """Any other output that needs a gradient would be given zeros, and so would parameters that get none in eager."""
    graph = module.graph
    (mark,), output = graph.find_nodes(op="call_function", target=mark_loss), graph.output_node()
    (loss,) = mark.all_input_nodes
    graph.erase_node(mark)

    places, order = {loss: 0}, []
    for node in private.tree_leaves(output.args):
        source = node.args[0] if node.target in ("detach", Tensor.detach) else node
        if source is not loss and any(x.requires_grad for x in examples(node)):
            with graph.inserting_before(output):
                node = graph.call_method("detach", (source,))
            node.meta = {**source.meta, "example_value": source.meta["example_value"].detach()}
        order.append(places.setdefault(loss if source is loss else node, len(places)))
    output.args = (tuple(places),)
    for node in [x for x in loss.users if x.target in ("detach", Tensor.detach) and not x.users]:
        graph.erase_node(node)
    module.recompile()
    return order
