"""Searches a trace, and selects the matches that the options allow and that pay."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from .cost.autotune import measured_slower
from .cost.verdict import Judge, Verdict
from .finders import AnyPattern, finder_of, is_built_in
from .graph.functionalise import functionalise
from .graph.trace import Trace
from .index import dropout
from .match.checks import warn_unfused
from .match.choose import choose
from .match.excerpt import Excerpt
from .match.findings import Findings
from .match.protocol import Match
from .match.search import Search
from .options import Options
from .rows.regions.match import RegionMatch
from .runtime.plan import Gpu
from .runtime.support import require_kernels, why_no_kernels
from .torch_private import RestartAnalysis, keeps_eagers_noise

_DIRECT_MICROSECONDS = 40.0  # of the host's time, that the direct path saves a call at the least
_TOLERANCE = 0.03  # the share of GPU time that may be given for those


def select(trace: Trace, patterns: Sequence[AnyPattern], options: Options, thorough: bool, build: bool) -> Findings:
    """`thorough` looks harder for misses, and gives each match its times."""
    redraws = not keeps_eagers_noise(options.inductor)
    if redraws:
        dropout.allow_out_of_place(trace)
    functionalise(trace)
    if redraws:
        dropout.free_draws(trace)

    judge = Judge(may_time=build, sealed=options.backward_follows)
    may_be_direct = options.plain and not options.backward_follows
    for allowance in (_DIRECT_MICROSECONDS * may_be_direct, 0.0):
        selection = _Selection(trace, options, judge, thorough, build, allowance)
        if selection.is_worth_it(found := selection.findings(patterns)):
            break
    if not thorough:
        return found
    verdicts = {match: selection.verdict(match) for match in found.matches if is_built_in(match.pattern)}
    return replace(found, times={match: (x.fused, x.unfused) for match, x in verdicts.items() if x})


class _Selection:
    """It takes a match that may be slower by less than the `allowance`, in µs."""

    def __init__(self, trace: Trace, options: Options, judge: Judge, thorough: bool, build: bool, allowance: float):
        self._options, self._judge, self._build, self._allowance = options, judge, build, allowance
        self._search = Search(trace, self._declines, options.excludes, thorough)
        self._shortfalls: dict[Match, float] = {}  # of those that it took so
        self.verdict = functools.cache(self._verdict)

    def findings(self, patterns: Sequence[AnyPattern]) -> Findings:
        search, position = self._search, self._search.schedule.position
        chosen = choose(list(map(finder_of, patterns)), search, self._cannot_run)
        matches = dict(sorted(chosen.items(), key=lambda item: position[item[0].node]))
        misses = sorted(((node, miss) for (_, node), miss in search.misses.items()), key=lambda x: position[x[0]])
        return Findings(search.trace, search.terms, search.schedule, matches, misses)

    def is_worth_it(self, found: Findings) -> bool:
        """Whether any slower matches cost little, and leave the graph with nothing that needs Inductor."""
        if self._shortfalls.keys().isdisjoint(found.applied):
            return True
        loss = sum(self._shortfalls.get(match, 0.0) for match in found.applied)
        verdicts = (self.verdict(match) for match in found.applied if is_built_in(match.pattern))
        limit = min(self._allowance, _TOLERANCE * sum(x.fused for x in verdicts if x))
        return loss <= limit and not found.coverage().left

    def _cannot_run(self, match: Match) -> str:
        if self._options.fuse == "auto":
            return "" if Gpu.is_assumed() else why_no_kernels(match.device, self._build)
        if self._build:
            require_kernels(match.device)
        return ""

    def _declines(self, match: Match) -> str:
        options = self._options
        if (reason := options.excludes(match.family)) or options.fuse == "always" or self._cannot_run(match):
            return reason
        tunes = options.tune and isinstance(match, RegionMatch)
        if tunes and (timed := measured_slower(match, self._excerpt(match), options.inductor)) is not None:  # type: ignore[arg-type]
            return timed
        if (reason := match.slower() or "") or not is_built_in(match.pattern):
            return reason
        if (verdict := self.verdict(match)) is None:
            return "its cost could not be estimated"
        if verdict.shortfall is not None and verdict.shortfall < self._allowance:
            self._shortfalls[match] = verdict.shortfall
            return ""
        return verdict.reason

    def _verdict(self, match: Match) -> Verdict | None:
        try:
            return self._judge(self._excerpt(match))
        except RestartAnalysis:
            raise
        except Exception as error:
            warn_unfused(f"the cost of {match.family} at {match.source} is unknown ({type(error).__name__}: {error})")
            return None

    def _excerpt(self, match: Match) -> Excerpt:
        return Excerpt(match, self._search.trace, self._search.terms, self._search.schedule)
