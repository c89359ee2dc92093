"""Hides that autograd runs the nodes behind an **idle** input of a compiled node, to which eager gives no gradient.

Eager never reaches those nodes. Here autograd does, since it fixes its path before it knows the gradients, and calls
hooks that do not take None. A leaf's hooks can be found, and are passed by. Those of other tensors cannot. So their
nodes get zeros, which are followed, and dropped in front of the leaves.
"""

import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from .. import torch_private as private
from ..graph.trace import is_plain

Gradients = tuple[Tensor | None, ...]

# In a node's metadata:
_ZEROS = "fusion_zeros"  # those on their way to it, by backward pass and by their place
_IDLE = "fusion_idle"  # the last backward pass in which it had no real gradient
_HOOKS = "fusion_hooks"  # its tables of hooks, which take microseconds to find


@dataclass(eq=False)
class _Sent:
    """What was sent to one place of a node. Unless a real gradient is added to it, the node's hooks get it."""

    tensor: Tensor
    was_read: bool = False  # by such a hook
    freed_under: FrameType | bool | None = False  # the frame that was running if it was freed during those hooks

    def is_in(self, gradient: Tensor | None) -> bool:
        return gradient is self.tensor or (isinstance(gradient, _Zeros) and gradient.sent is self)

    def came_alone(self, taken: Tensor | None, engine: FrameType | None) -> bool:
        """A hook may have returned another tensor. If it never read the zeros, it is then the `engine` that frees them.

        A dispatch mode sees their addition, and may leave them to the garbage collector.
        """
        return self.is_in(taken) or self.was_read or (self.freed_under is engine and not private.in_dispatch_mode())

    def has_arrived(self) -> bool:
        node = private.running_autograd_node()
        return bool(node) and self in metadata(node).get(_ZEROS, {}).values()


class _Zeros(Tensor):
    """They note what becomes of them. Added to a real gradient they give a plain tensor, as does a hook's code."""

    sent: _Sent

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = private.tree_map_only(cls, cls._read, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _read(self) -> Tensor:
        """Once they have been added, autograd lets go of them. A hook may still have them from elsewhere."""
        self.sent.was_read |= self.sent.has_arrived() and private.is_held_outside_python(self)
        return self.sent.tensor

    def __del__(self) -> None:
        if self.sent.has_arrived():
            self.sent.freed_under = sys._getframe().f_back


def real_places(taken: Sequence[Tensor | None]) -> set[int]:
    """Those of the running node's real gradients."""
    if metadata(private.running_autograd_node()).get(_IDLE) == private.running_backward_pass():
        return set()
    return {i for i, x in enumerate(taken) if x is not None}


def only_real(taken: Sequence[Tensor | None]) -> Gradients:
    real = real_places(taken)
    return tuple([x if i in real else None for i, x in enumerate(taken)])


def with_stand_ins(
    given: Sequence[Tensor | None], needed: Sequence[bool], edges: Sequence[tuple[Node | None, int]]
) -> Gradients:
    """What a node gives whose backward pass has None for the idle inputs."""
    rows = zip(given, needed, edges, strict=True)
    return tuple([stand_in(*edge) if x is None and is_needed else x for x, is_needed, edge in rows])


def without(given: Gradients, idle: Container[int]) -> Gradients | None:
    """What the running node gives in the end. A hook may not put a tensor in the place of None."""
    if not _can_be_replaced(given):
        return None
    edges = private.running_autograd_node().next_functions
    return tuple(stand_in(*edges[i], x) if i in idle and x is not None else x for i, x in enumerate(given))


def stand_in(node: Node | None, place: int, gradient: Tensor | None = None) -> Tensor | None:
    """What the node gets for a gradient that eager does not have. `gradient` is what it would have got."""
    if node is None:
        return None
    if node.name() == "torch::autograd::AccumulateGrad":
        _pass_by_hooks(node)
        return None
    if _ZEROS not in metadata(node):
        node.register_prehook(_take_zeros)
        node.register_hook(_pass_zeros_on)
    zeros, key = metadata(node).setdefault(_ZEROS, {}), (private.running_backward_pass(), place)
    if key in zeros:  # a sum of two would count as a gradient
        return gradient if zeros[key].is_in(gradient) else None
    if gradient is not None and not is_plain(gradient):
        zeros[key] = _Sent(gradient)
        return gradient
    zeros[key] = _Sent(plain := private.zeros_maker(node, place)())
    watched = plain.as_subclass(_Zeros)
    watched.sent = zeros[key]
    return watched


def _take_zeros(taken: Gradients) -> Gradients | None:
    """Beside a real gradient, None takes their place. In doubt, a gradient is real."""
    if private.in_compiled_autograd() or not _can_be_replaced(taken):
        return None
    node, task = private.running_autograd_node(), private.running_backward_pass()
    sent, metadata(node)[_ZEROS] = metadata(node)[_ZEROS], {}
    engine = sys._getframe().f_back
    zeros = {i: x.tensor for (at, i), x in sent.items() if at == task and x.came_alone(taken[i], engine)}
    real = tuple(None if i in zeros else x for i, x in enumerate(taken))
    if not zeros or any(x is not None for x in real):
        return real
    metadata(node)[_IDLE] = task
    _pass_by_checkpoint(node)
    return tuple(x if x is None else zeros[i] for i, x in enumerate(taken))


def _pass_zeros_on(given: Gradients, taken: Gradients) -> Gradients | None:
    return None if private.in_compiled_autograd() or real_places(taken) else without(given, range(len(given)))


def _can_be_replaced(gradients: Gradients) -> bool:
    """Autograd compares the sizes of what a hook returns, and a nested tensor that is not jagged has none."""
    return not any(type(x) is Tensor and x.is_nested for x in gradients)


def _pass_by_checkpoint(node: Any) -> None:
    """A reentrant one would start a backward pass of its own, which takes the zeros for a gradient."""
    if "Checkpoint" in node.name() and all(x is None or is_plain(x) for x in node.saved_tensors):
        edges = (edge for edge in node.next_functions if edge[0] is not None)
        given = tuple(stand_in(*next(edges)) if is_needed else None for is_needed in node.needs_input_grad)
        private.replace_next_backward(node, given)


def _pass_by_hooks(node: Any) -> None:
    """Has a leaf's hooks run only when it gets a gradient, as it still may from elsewhere. Handles keep working."""
    if _HOOKS not in metadata(node):
        metadata(node)[_HOOKS] = private.node_hooks(node)
    (on_tensor, on_sum), (before, after) = private.leaf_hooks(node.variable), metadata(node)[_HOOKS]
    for hooks in (on_tensor, before):  # nothing runs earlier that could set these aside
        hooks.update({key: _unless_none(hook) for key, hook in hooks.items()})
    if (on_sum or after) and _set_later_hooks_aside not in before.values():
        node.register_prehook(_set_later_hooks_aside)


def _set_later_hooks_aside(taken: Gradients) -> None:
    """While the node runs without a gradient."""
    if taken[0] is not None:
        return
    node: Any = private.running_autograd_node()
    tables = [(hooks, dict(hooks)) for hooks in (private.leaf_hooks(node.variable)[1], metadata(node)[_HOOKS][1])]
    for hooks, _ in tables:
        hooks.clear()

    def restore(*_: Any) -> None:
        handle.remove()
        for hooks, kept in tables:
            hooks.update(kept)

    handle = node.register_hook(restore)


@dataclass(frozen=True)
class _UnlessNone:
    hook: Callable[[Any], Any]

    def __call__(self, grads: Any) -> Any:
        return self.hook(grads) if any(x is not None for x in private.tree_leaves(grads)) else None


def _unless_none(hook: Callable[..., Any]) -> Callable[..., Any]:
    if callback := private.multi_grad_callback(hook):  # such a hook counts its calls, and takes None
        callback.cell_contents = _unless_none(callback.cell_contents)
        return hook
    return hook if isinstance(hook, _UnlessNone) or hook is _set_later_hooks_aside else _UnlessNone(hook)


def metadata(node: Node) -> dict[str, Any]:
    return node.metadata  # type: ignore[return-value]  # PyTorch declares a method
