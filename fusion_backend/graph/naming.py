"""Names a node for a report: its op, its module and the user's line."""

import operator
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import fx

from ..torch_private import MODULE_CONTAINERS, OpOverload

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in (.*)', re.MULTILINE)
# Dynamo writes a module's path almost as Python: L['self'].layers[0].<any name>, or getattr(L['self'], 'a b').
_PATH_STEP = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|\[(\d+)\]|\.((?:(?!\[['"\d]|, ['"])[^.])+)""")
_ESCAPE = re.compile(r"""\\([\\'"])""")
_NOT_THE_USERS = Path(torch.__file__).parent, Path(__file__).parents[1] / "bench" / "factory.py"


def source_of(node: fx.Node) -> str:
    """The user's `file:line`. A model that is only made of PyTorch's own modules has none, and the module is named."""
    frames, module = [(file, line) for file, line, _ in frames_of(node)], module_of(node)
    return f"module {module}" if module and not any(_is_users(file) for file, _ in frames) else user_frame(frames)


def module_of(node: fx.Node) -> str:
    """Its name, as `named_modules` gives it."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return dotted(paths[-1]) if paths else ""


def dotted(path: str) -> str:
    """Dynamo's path to a module or an input, as a user would write it."""
    steps = [_ESCAPE.sub(r"\1", "".join(groups)) for groups in _PATH_STEP.findall(path)]
    return ".".join(step for step in steps[steps[:1] in (["self"], ["fn"]) :] if step not in MODULE_CONTAINERS)


def frames_of(node: fx.Node) -> list[tuple[str, str, str]]:
    """File, line and function, outermost first."""
    return _FRAME.findall(node.meta.get("stack_trace") or "")


def user_frame(frames: Sequence[tuple[str, str]]) -> str:
    """`file:line` of the innermost frame that is not PyTorch's."""
    own = [frame for frame in frames if _is_users(frame[0])] or frames
    return ":".join(own[-1]) if own else "unknown"


def _is_users(file: str) -> bool:
    return not any(map(Path(file).is_relative_to, _NOT_THE_USERS))


def describe(node: fx.Node) -> str:
    if node.op in ("placeholder", "get_attr"):
        return f"the input `{node.name}`"
    if node.op == "output":
        return "the graph's output"
    node = call_of(node)
    return f"`{op_name(node)}` at {source_of(node)}" if frames_of(node) or module_of(node) else f"`{op_name(node)}`"


def call_of(node: fx.Node) -> fx.Node:
    """For one of the results of an op that has several, that op's node."""
    is_result = node.target is operator.getitem and isinstance(node.args[1], int)
    return node.all_input_nodes[0] if is_result and isinstance(node.all_input_nodes[0].target, OpOverload) else node


def op_name(node: fx.Node) -> str:
    target = node.target.overloadpacket if isinstance(node.target, OpOverload) else node.target
    return getattr(target, "__name__", str(target))
