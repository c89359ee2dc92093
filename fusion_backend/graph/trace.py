"""An FX graph of ATen calls, with what is known about each node's value."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from ..torch_private import FakeTensorMode, OpOverload, is_functorch_wrapper, is_tensor_subclass, tree_leaves
from . import sizes

CATS = ("cat", "concat", "concatenate")
ZEROS = ("zeros", "zeros_like", "new_zeros")
UNREDUCED, MEAN = 0, 1  # of the reductions of ATen's losses; the third is the sum
# These read their input in either layout.
CONVOLUTIONS = ("convolution", *(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)))
# In the meta of a node whose tensor holds a layer's weight for each network of an ensemble, as far as a `vmap` tells.
STACKED_WEIGHT = "fusion_stacked_weight"


@dataclass(frozen=True, eq=False)
class TensorMeta:
    """A tensor as it was when its node ran."""

    shape: tuple[sizes.Size, ...]
    strides: tuple[sizes.Size, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    storage: Hashable  # equal for tensors that share memory

    @staticmethod
    def of(tensor: Tensor) -> TensorMeta:
        storage = storage_of(tensor)
        return TensorMeta(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, storage
        )

    def fake(self) -> Tensor:
        """A tensor of this kind, to trace with."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    @property
    def is_narrow(self) -> bool:
        """Whether a region could work along all dims after the first."""
        return isinstance(width := sizes.simplified(math.prod(self.shape[1:])), int) and width <= sizes.WIDEST

    @property
    def is_contiguous(self) -> bool:
        strides = tuple(math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        return self.laid_out_like(replace(self, strides=strides))

    @property
    def is_channels_last(self) -> bool:
        """In all of its strides, and with several channels."""
        if len(self.shape) not in (4, 5) or sizes.equal(self.shape[1], 1):
            return False
        _, channels, *image = self.shape
        outer, *inner = (channels * math.prod(image[dim:]) for dim in range(len(image) + 1))
        return sizes.all_equal(self.strides, [outer, 1, *inner])

    def laid_out_like(self, other: TensorMeta) -> bool:
        return (
            self.dtype == other.dtype
            and sizes.all_equal(self.shape, other.shape)
            and all(sizes.equal(self.strides[dim], other.strides[dim]) for dim in sizes.real_dims(self.shape))
        )


@dataclass
class Trace:
    graph: fx.Graph
    mode: FakeTensorMode
    # Each node's value, with `TensorMeta` in place of tensors.
    meta: dict[fx.Node, Any] = field(default_factory=dict)
    # Nodes that are no ATen calls, but are known to have no effect.
    pure: set[fx.Node] = field(default_factory=set)
    # Nodes that run with grad mode off.
    without_grad: set[fx.Node] = field(default_factory=set)
    # For each node, the dtype that autocast has for each type of device on which it is on.
    autocast: dict[fx.Node, dict[str, torch.dtype]] = field(default_factory=dict)
    # The number in each `torch.tensor(number)`. The call stays, since the compiler may need that number as an index.
    literals: dict[fx.Node, float] = field(default_factory=dict)
    # For in-place calls: an op that gives the same values, in a new tensor with the same layout.
    twins: dict[fx.Node, OpOverload] = field(default_factory=dict)
    # For each activation checkpoint, the fake values that its body is called with.
    checkpoints: dict[fx.Node, Sequence[Any]] = field(default_factory=dict)
    # For each node, the one in the graph before this that it was written for.
    origins: dict[fx.Node, fx.Node] = field(default_factory=dict)
    # For some calls, those of their arguments and results that their backward passes read.
    saved: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)
    # The inputs that were made in inference mode.
    inference_inputs: set[fx.Node] = field(default_factory=set)
    # Whether Dynamo ended the graph at a break, so that another goes on from its outputs.
    ends_in_break: bool = False
    # Calls that may hook the gradients of their arguments.
    hooks: set[fx.Node] = field(default_factory=set)
    # The nodes of Dynamo's graph that are in a span which stays as it is, each with the reason.
    unflattened: dict[fx.Node, str] = field(default_factory=dict)
    # For each call that a span became, that span.
    spans: dict[fx.Node, Hashable] = field(default_factory=dict)
    # The calls of the spans in which a `vmap` over tangents is unrolled.
    unrolled: set[fx.Node] = field(default_factory=set)

    def tensor(self, node: Any) -> TensorMeta | None:
        meta = self.meta.get(node) if isinstance(node, fx.Node) else None
        return meta if isinstance(meta, TensorMeta) else None

    def needs_gradient(self, node: fx.Node) -> bool:
        """Whether any of its tensors does."""
        return any(isinstance(x, TensorMeta) and x.requires_grad for x in tree_leaves(self.meta[node]))

    def storages(self, nodes: Any) -> set[Hashable]:
        """The memory behind a node, or behind the nodes in a nested argument."""
        return storages_of([self.meta[node] for node in tree_leaves(nodes) if isinstance(node, fx.Node)])

    def can_stack(self, dtype: torch.dtype, place: fx.Node) -> bool:
        """The CPU's autocast refuses to join tensors of the other 16-bit type."""
        return dtype not in (torch.float16, torch.bfloat16) or self.autocast[place].get("cpu", dtype) == dtype

    @contextlib.contextmanager
    def modes_at(self, node: fx.Node) -> Iterator[None]:
        """Sets grad mode and autocast as they are when the node runs."""
        with torch.set_grad_enabled(node not in self.without_grad), contextlib.ExitStack() as modes:
            for device in ("cpu", "cuda"):
                dtype = self.autocast[node].get(device)
                modes.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield


def examples(node: fx.Node) -> list[Tensor]:
    """The fake tensors that Dynamo saw a node of its graph give."""
    return [x for x in tree_leaves(node.meta.get("example_value")) if isinstance(x, Tensor)]


def storage_of(x: Tensor) -> Hashable:
    return StorageWeakRef(x.untyped_storage())


def storages_of(value: Any) -> set[Hashable]:
    """The memory behind the tensors and the `TensorMeta` in a nested value."""
    leaves = tree_leaves(value)
    tensors = (x for x in leaves if is_strided(x))
    known = {x.storage for x in leaves if isinstance(x, TensorMeta)}
    return known | set(map(storage_of, tensors))


def is_strided(value: Any) -> bool:
    if not isinstance(value, Tensor) or is_functorch_wrapper(value):
        return False
    return value.layout == torch.strided and not value.is_nested


def is_plain(x: Tensor) -> bool:
    """Whether its memory, strides and dtype are all that there is to it."""
    return is_strided(x) and not (is_tensor_subclass(x) or x.is_conj() or x.is_neg() or x.is_quantized or x.is_meta)


def aten_op(target: Any) -> OpOverload | None:
    return target if isinstance(target, OpOverload) and target.namespace == "aten" else None


def is_fused(node: fx.Node) -> bool:
    """Whether it calls one of the ops in `torch.ops.fusion`."""
    return getattr(node.target, "namespace", "") == "fusion"


def aten_name(target: Any) -> str:
    """The name of a node's target, or "" if that is no ATen op."""
    op = aten_op(target)
    return op.overloadpacket.__name__ if op else ""
