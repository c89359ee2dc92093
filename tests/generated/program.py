"""A training program, and its text as a script that needs only PyTorch.

The script's `build()` gives the model and its inputs. `train(model, inputs, compile)` takes one step, and returns all
that the caller can observe, by names such as "output h3" and "gradient fc1.weight".
"""

import re
from dataclasses import dataclass, replace
from textwrap import indent
from typing import NamedTuple

_DRAW = re.compile(r'"((?:dropped|noise)\d+)"')
_HIDDEN_DROPOUT = re.compile(r"F\.dropout|dropout(_p)?=0\.5")

_IMPORTS = """\
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn
"""

# Each is part of a script that holds its key.
_HELPERS = {
    "checkpoint(": "from torch.utils.checkpoint import checkpoint\n",
    "DRAWN": "\nDRAWN = {}  # the results of the run whose random draws are to be repeated\n",
    " dropout(": """

def dropout(x, name):
    return x * (DRAWN[f"output {name}"] != 0) * 2 if DRAWN else F.dropout(x, 0.5)
""",
    " noise(": """

def noise(x, name):
    return DRAWN[f"output {name}"].to(x.dtype) if DRAWN else torch.randn_like(x)
""",
    " planar(": """

def planar(z, w, u, b):
    log_det = 0
    for i in range(len(w)):
        h = torch.tanh(z @ w[i] + b[i])
        z = z + h.unsqueeze(-1) * u[i]
        log_det = log_det + torch.log(torch.abs(1 + (1 - h**2) * (w[i] @ u[i])))
    return z, log_det
""",
    " looped(": """

def looped(turn, h, turns):
    return torch.stack([h := turn(h, t) for t in range(turns)]), h
""",
    "fused_step(": """

def fused_step(parameter):
    parameter.grad = torch.linspace(-1, 2, parameter.numel(), device=parameter.device).view_as(parameter)
    torch.optim.SGD([parameter], lr=1.0, fused=True).step()
    parameter.grad = None
""",
}

_SCRIPT = """

class Model(nn.Module):
    def __init__(self):
        super().__init__()
{members}
    def forward({arguments}):
{forward}        return dict({outputs})


def build():
    torch.manual_seed(0)
    with torch.device("{device}"):
        return Model(), dict({inputs})


def train(model, inputs, compile):
{call}    seen = {{f"output {{name}}": y.detach().clone() for name, y in outputs.items()}}
    trained = [outputs[name] for name in {trained}]
    loss = sum((y * torch.arange(y.numel(), device=y.device).cos().view(y.shape)).sum() for y in trained)
{loss}{between}    loss.backward()
    leaves = inputs | dict(model.named_parameters())
    seen |= {{f"gradient {{name}}": x.grad for name, x in leaves.items()}}
{step}    return seen | {{f"final {{name}}": x for name, x in (outputs | leaves | dict(model.named_buffers())).items()}}
"""


def names_in(code):
    return set(re.findall(r"\b[a-z_]+\d+\b", code))


class Line(NamedTuple):
    """A statement of `forward`. The `stand_in` is an earlier value with the shape of its main result."""

    code: str
    stand_in: str | None = None

    @property
    def results(self):
        left, equals, _ = self.code.partition(" = ")
        return left.split(", ") if equals else []

    @property
    def main_result(self):
        return next((name for name in self.results if name.startswith("h")), self.results[0])

    @property
    def reads(self):
        return names_in(self.code) - {*self.results}


@dataclass(frozen=True)
class Program:
    """The names of all members, inputs and values end in a number."""

    device: str
    members: dict[str, str]  # the expression of each module, parameter and buffer
    inputs: dict[str, str]
    lines: tuple[Line, ...]
    trained: tuple[str, ...]  # the outputs that the loss is computed from
    returned: tuple[str, ...] = ()  # further outputs
    frozen: tuple[str, ...] = ()  # members that need no gradient, or only their weight does not
    between: tuple[str, ...] = ()  # writes between the forward and the backward pass
    autocast: bool = False
    memory_budget: float | None = None
    optimizer: str | None = None
    compiled_step: bool = False

    @property
    def draws(self):
        """The results of dropouts and noise. They are returned, so that eager can repeat them."""
        return [name for line in self.lines for name in _DRAW.findall(line.code)]

    @property
    def hides_masks(self):
        """Whether it has a dropout whose result is not returned."""
        return any(map(_HIDDEN_DROPOUT.search, [*self.members.values(), *(line.code for line in self.lines)]))

    @property
    def may_redraw(self):
        """Whether the backward pass may compute a random value again."""
        recomputes = self.memory_budget is not None or any("checkpoint(" in line.code for line in self.lines)
        return recomputes and (bool(self.draws) or self.hides_masks)

    @property
    def outputs(self):
        return list(dict.fromkeys([*self.trained, *self.returned, *self.draws]))

    @property
    def writes_callers_tensors(self):
        return any("inputs[" in write or "outputs[" in write for write in self.between)

    def pruned(self):
        """Without whatever reads an undefined name, and without unused members and inputs."""
        known, lines = {*self.members, *self.inputs}, []
        for line in self.lines:
            if line.reads <= known:
                lines.append(line)
                known.update(line.results)
        trained, returned = (tuple(x for x in names if x in known) for names in (self.trained, self.returned))
        used = {*trained, *returned}.union(*(line.reads for line in lines))
        members, inputs = ({k: v for k, v in each.items() if k in used} for each in (self.members, self.inputs))
        rest = replace(self, members=members, inputs=inputs, lines=tuple(lines), trained=trained, returned=returned)
        reachable = {*members, *inputs, *rest.outputs}
        return replace(
            rest,
            frozen=tuple(x for x in self.frozen if names_in(x) <= reachable),
            between=tuple(x for x in self.between if names_in(x) <= reachable),
        )

    def script(self):
        members = [f"self.{name} = {value}" for name, value in self.members.items()]
        body = _SCRIPT.format(
            device=self.device,
            members=_block([*members, *(f"self.{name}.requires_grad_(False)" for name in self.frozen)], 2),
            arguments=", ".join(["self", *self.inputs]),
            forward=_block([line.code for line in self.lines], 2),
            outputs=", ".join(f"{name}={name}" for name in self.outputs),
            inputs=", ".join(f"{name}={value}" for name, value in self.inputs.items()),
            call=_block(self._call(), 1),
            trained=str(list(self.trained)).replace("'", '"'),
            loss=_block(['seen["loss"] = loss.detach()'] * self.hides_masks, 1),
            between=_block(["with torch.no_grad():"], 1) + _block(self.between, 2) if self.between else "",
            step=_block(self._step(), 1),
        )
        text = body + "DRAWN" * bool(self.draws)
        return _IMPORTS + "".join(helper for key, helper in _HELPERS.items() if key in text) + body

    def _call(self):
        contexts = [f'torch.autocast("{self.device}", torch.bfloat16)'] if self.autocast else []
        if self.memory_budget is not None:
            contexts.append(f"torch._functorch.config.patch(activation_memory_budget={self.memory_budget})")
        call = "outputs = compile(model)(**inputs)"
        return [f"with {', '.join(contexts)}:", f"    {call}"] if contexts else [call]

    def _step(self):
        step = "compile(optimizer.step)()" if self.compiled_step else "optimizer.step()"
        return [f"optimizer = torch.optim.{self.optimizer}", step] if self.optimizer else []


def _block(lines, depth):
    return indent("".join(f"{line}\n" for line in lines), "    " * depth)
