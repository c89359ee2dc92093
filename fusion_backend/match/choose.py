"""Decides which matches to keep where they overlap.

One rule holds for all kinds. An outside pattern wins over a built-in one, and then a whole loop over its parts. Then a
match that has to be taken whole wins over one that can give up a part, unless it norms or mixes narrow layers. Then
the one that replaces more calls wins. A pattern that lost searches again in what is left, and a match that is declined
leaves its calls to others.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from ..index.terms import Term
from .protocol import Match
from .search import Search


class Finder(NamedTuple):
    """`find` gives one pattern's matches that leave the chosen ones alone. Only declined ones overlap each other."""

    find: Callable[[Search], Iterable[Match]]
    built_in: bool
    divisible: bool  # whether a match can do without any of its calls, and be found again with the others
    rolls: bool = False  # whether it finds whole loops, of which the others would take parts

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        return self.built_in, not self.rolls, self.divisible


def choose(finders: Sequence[Finder], search: Search, cannot_run: Callable[[Match], str]) -> dict[Match, str]:
    """The matches, each with the reason why it is not rewritten, or "". Those to rewrite are in the schedule.

    A match that cannot run here keeps its calls, so that the report tells what would happen where it can.
    """
    chooser = _Chooser(search, cannot_run)
    for (*_, divisible), equals in groupby(sorted(finders, key=lambda finder: finder.rank), lambda finder: finder.rank):
        if divisible:
            chooser.leave_loops_to_inductor()
        chooser.settle(list(equals))
    chooser.settle(list(chooser.waiting), is_last=True)
    return chooser.matches


class _Chooser:
    def __init__(self, search: Search, cannot_run: Callable[[Match], str]) -> None:
        self.matches: dict[Match, str] = {}
        self._search, self._cannot_run = search, cannot_run
        self._declined: set[tuple[str, object]] = set()  # the nodes of declined matches, by family
        self.waiting: dict[Finder, None] = {}  # those with a match that has given way

    def settle(self, finders: Sequence[Finder], is_last: bool = False) -> None:
        while finders:
            finders = self._round(finders, is_last)

    def _round(self, finders: Sequence[Finder], is_last: bool) -> list[Finder]:
        """Gives the finders that have to search again."""
        search, found, missed = self._search, dict[Match, Finder](), {}
        for finder in finders:
            known = set(search.misses)
            found |= dict.fromkeys(finder.find(search), finder)
            missed[finder] = search.misses.keys() - known

        taken, beaten = list[Match](), set[Finder]()
        computed: set[Term] = set()  # by this round's matches, whose reads the others have not seen
        for match in sorted(found, key=lambda match: -len(match.nodes)):
            fits = computed.isdisjoint(match.claims) and self._fits(match)
            if match.gives_way and found[match].built_in and not is_last:
                self.waiting[found[match]] = None
            elif reason := search.declines(match):
                if fits:
                    self._decline(match, reason)
            elif fits:
                self._take(match)
                taken.append(match)
                computed |= match.inner
            else:
                beaten.add(found[match])

        # What it missed inside the winners is of no interest. A divisible one may have lost before it found a match.
        for finder in finders:
            won = {node: match.family for match in taken if found[match] is not finder for node in match.nodes}
            for family, node in missed[finder]:
                if node in won and (finder in beaten or (finder.divisible and won[node] == family)):
                    del search.misses[family, node]
        return [finder for finder in finders if finder in beaten and taken]

    def leave_loops_to_inductor(self) -> None:
        """Keeps divisible matches out of those that Inductor runs as well, in one kernel."""
        for match, reason in self.matches.items():
            if reason and match.is_one_loop and not self._search.excludes(match.family) and self._fits(match):
                self._claim(match)

    def _fits(self, match: Match) -> bool:
        search = self._search
        is_free = search.claimed.isdisjoint(match.inner) and search.replaced.isdisjoint(match.replaced)
        is_free &= search.hidden.isdisjoint(match.given) and search.given.isdisjoint(match.hidden)
        return is_free and not search.schedule.obstacle(match.after, match.before)

    def _decline(self, match: Match, reason: str) -> None:
        """Of a family's declined matches that overlap, the report lists the largest."""
        nodes = {(match.family, node) for node in match.nodes}
        if self._declined.isdisjoint(nodes):
            self._declined |= nodes
            self.matches[match] = reason

    def _take(self, match: Match) -> None:
        """The report need not list another way to fuse the same calls, which was declined."""
        declined = (x for x, reason in self.matches.items() if reason and x.family == match.family)
        for other in [x for x in declined if x.nodes == match.nodes]:
            del self.matches[other]
        self.matches[match] = self._cannot_run(match)
        self._claim(match)
        if not self.matches[match]:
            self._search.schedule.insert(match, match.after, match.before)

    def _claim(self, match: Match) -> None:
        self._search.claimed |= match.claims
        self._search.replaced.update(match.replaced)
        self._search.hidden |= match.hidden
        self._search.given.update(match.given)
        self._search.saves_much |= match.saves_much
        _note_reads(match)


def _note_reads(match: Match) -> None:
    """A later match has to deliver what this one reads, even if it computes all else that uses it."""
    for term in match.reads:
        term.readers.append(match.node)
