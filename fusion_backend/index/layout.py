"""Moves tensors between the model's layouts and the one dim for each axis that a pattern sees. This is traced."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..graph import sizes
from ..graph.trace import TensorMeta
from .axes import Axis
from .terms import Holder

# An axis for each dim of a tensor, or None where it has size 1.
Labels = Sequence[Axis | None]


def labels_of(holder: Holder, axes: Sequence[Axis]) -> Labels:
    by_dim = dict(zip(holder.dims, axes, strict=True))
    return [by_dim.get(dim) for dim in range(-len(holder.meta.shape), 0)]


def align(tensor: Tensor, labels: Labels, wanted: Labels) -> Tensor:
    """A view with the wanted dims. Those that the tensor lacks get size 1."""
    wanted = [axis if axis in labels else None for axis in wanted]
    if list(labels) == wanted:
        return tensor
    if units := [dim for dim, axis in enumerate(labels) if axis is None]:
        tensor = tensor.squeeze(units)
    real = [axis for axis in labels if axis]
    order = [real.index(axis) for axis in wanted if axis]
    if order != sorted(order):
        tensor = tensor.permute(order)
    for dim, axis in enumerate(wanted):
        if axis is None:
            tensor = tensor.unsqueeze(dim)
    return tensor


def merge(tensor: Tensor, labels: Labels, groups: Sequence[Sequence[Axis]], size: Mapping[Axis, sizes.Size]) -> Tensor:
    """The tensor with one dim for each group of axes."""
    unit: Labels = [None]
    wanted = [axis for group in groups for axis in group or unit]
    tensor = align(tensor, labels, wanted)
    if len(wanted) == len(groups):
        return tensor
    whole = tensor.expand([size[axis] if axis else 1 for axis in wanted])
    return whole.reshape([math.prod(size[axis] for axis in group) for group in groups])


def split(tensor: Tensor, groups: Sequence[Sequence[Axis]], size: Mapping[Axis, sizes.Size]) -> Tensor:
    """Undoes `merge`: the tensor with one dim for each axis."""
    if all(len(group) == 1 for group in groups):
        return tensor
    return tensor.reshape([size[axis] for group in groups for axis in group])


def conform(tensor: Tensor, meta: TensorMeta) -> Tensor:
    """The tensor with the dtype and the strides of the one that it replaces, which later views rely on."""
    if tensor.dtype != meta.dtype:
        tensor = tensor.to(meta.dtype)
    if TensorMeta.of(tensor).laid_out_like(meta):
        return tensor
    order = sorted(range(tensor.dim()), key=lambda dim: -(sizes.example(meta.strides[dim]) or 0))
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.dim())])
