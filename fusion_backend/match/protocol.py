"""What every match is, however it was found."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from types import MappingProxyType
from typing import Any

import torch
from torch import fx

from ..graph.naming import source_of
from ..index.dropout import Noise
from ..index.terms import Term
from .writer import Writer, Written


class Match(ABC):
    """A part of a trace, and what a pattern would run in its place."""

    pattern: Any
    node: fx.Node  # whose line the report names, and whose modes the replacement runs in
    device: torch.device

    # What it replaces.
    nodes: Set[fx.Node]  # the calls whose work it does
    inner: Set[Term]  # all that it computes
    claims: Set[Term]  # those of them that nothing else may compute. The rest is cheap, and may be shared.

    # What it reads.
    reads: Set[Term]
    given: Sequence[fx.Node]  # that hold those terms

    # What it gives.
    replaced: Sequence[fx.Node]  # the nodes whose values or effects come from the replacement
    hidden: Set[fx.Node] = frozenset()  # those of them whose values are lost

    # When it runs.
    after: Sequence[Any]  # the nodes and the matches that it waits for
    before: Sequence[fx.Node]  # those that wait for it

    endings: Mapping[fx.Node, str] = MappingProxyType(
        {}
    )  # the calls that it came up against, each with the reason, or ""
    noise: Sequence[Noise] = ()  # that it draws in the place of the model's dropouts
    is_one_loop = False  # whether, if it is slower, Inductor runs it as one kernel, which fusing a part would break up
    is_scan = False  # whether it stands for the turns of a loop
    saves_much = False  # whether its backward pass reads so much that the layers around it may as well save theirs
    always_pays = False  # whether it needs no estimate
    gives_way = False  # whether a divisible match that can take it along does better
    may_keep_calls = False  # whether its rewrite may make a replaced call itself, as when a convolution stays in cuDNN

    @property
    def family(self) -> str:
        return str(self.pattern.family)

    @property
    def source(self) -> str:
        return source_of(self.node)

    @property
    def listing(self) -> str:
        """Its code, for dumps, if it has a form that people can read."""
        return ""

    @property
    @abstractmethod
    def summary(self) -> str:
        """Its sizes, for the report."""

    @abstractmethod
    def slower(self) -> str | None:
        """The reason why Inductor would do as well, or None."""

    @abstractmethod
    def rewrite(self, writer: Writer) -> Sequence[Written]:
        """Writes the calls of the pattern's rewrite, and gives their results."""

    @abstractmethod
    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written]) -> None:
        """Makes of the results the very tensor that one of the `replaced` gave."""
