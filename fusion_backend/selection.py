"""Searches a trace, and selects the matches that the options allow and that pay."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from .cost.autotune import measured_slower
from .cost.verdict import Judge, Verdict
from .finders import AnyPattern, finders_of, is_built_in
from .graph.trace import Trace
from .match.checks import warn_unfused
from .match.choose import choose
from .match.excerpt import Excerpt
from .match.findings import Findings
from .match.protocol import Match
from .match.search import Search
from .options import Options
from .preparation import prepare
from .rows.regions.finder import layers_of
from .rows.regions.match import RegionMatch
from .runtime.plan import Gpu
from .runtime.support import require_kernels, why_no_kernels
from .torch_private import RestartAnalysis, keeps_eagers_noise

_DIRECT_MICROSECONDS = 40.0  # of the host's time, that the direct path saves a call at the least
_TOLERANCE = 0.03  # the share of GPU time that may be given for those


def select(trace: Trace, patterns: Sequence[AnyPattern], options: Options, thorough: bool, build: bool) -> Findings:
    """`thorough` looks harder for misses, and gives each match its times."""
    prepare(trace, redraws=not keeps_eagers_noise(options.inductor))
    judge = Judge(may_time=build, sealed=options.backward_follows)
    selection = _Selection(trace, options, judge, thorough, build)
    found = selection.findings(patterns)
    if options.plain and not options.backward_follows and (allowance := selection.allowance_to_be_direct(found)):
        lenient = _Selection(trace, options, judge, thorough, build, allowance)
        if lenient.is_worth_it(more := lenient.findings(patterns)):
            selection, found = lenient, more
    if not thorough:
        return found
    verdicts = {match: selection.verdict(match) for match in found.matches if is_built_in(match.pattern)}
    return replace(found, times={match: (x.fused, x.unfused) for match, x in verdicts.items() if x})


class _Selection:
    """It takes a match that may be slower by less than the `allowance`, in µs."""

    def __init__(self, trace: Trace, options: Options, judge: Judge, thorough: bool, build: bool, allowance: float = 0):
        self._options, self._judge, self._build, self._allowance = options, judge, build, allowance
        self._search = Search(trace, self._declines, options.excludes, thorough)
        self._shortfalls: dict[Match, float] = {}  # of those that it has found to be slower
        self.verdict = functools.cache(self._verdict)

    def findings(self, patterns: Sequence[AnyPattern]) -> Findings:
        search, position = self._search, self._search.schedule.position
        chosen = choose([x for pattern in patterns for x in finders_of(pattern)], search, self._cannot_run)
        matches = dict(sorted(chosen.items(), key=lambda item: position[item[0].node]))
        misses = sorted(((node, miss) for (_, node), miss in search.misses.items()), key=lambda x: position[x[0]])
        return Findings(search.trace, search.terms, search.schedule, matches, misses)

    def allowance_to_be_direct(self, found: Findings) -> float:
        """The one with which a second search could leave nothing that needs Inductor, or else 0."""
        limit = self._limit([*found.applied, *self._shortfalls]) if self._shortfalls else 0
        close = {match: "" for match, shortfall in self._shortfalls.items() if shortfall < limit}
        return limit if close and not replace(found, matches=found.matches | close).coverage().left else 0

    def is_worth_it(self, found: Findings) -> bool:
        """Whether the slower matches cost little, and leave the graph with nothing that needs Inductor."""
        loss = sum(self._shortfalls.get(match, 0.0) for match in found.applied)
        return loss <= self._limit(found.applied) and not found.coverage().left

    def _limit(self, matches: Sequence[Match]) -> float:
        verdicts = (self.verdict(match) for match in matches if is_built_in(match.pattern))
        return min(_DIRECT_MICROSECONDS, _TOLERANCE * sum(x.fused for x in verdicts if x))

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
        if (reason := match.slower() or "") or match.always_pays or not is_built_in(match.pattern):
            return reason
        if (verdict := self.verdict(match)) is None:
            return "its cost could not be estimated"
        if verdict.shortfall is None:
            return verdict.reason
        # A tie with its layers goes to the whole, which spares the host launches. Not if the kernels' limits cut it
        # short: code that long is slow to build, and the least well estimated.
        if verdict.shortfall == 0 and isinstance(match, RegionMatch):
            return verdict.reason if match.is_cut else ""
        self._shortfalls[match] = verdict.shortfall
        return "" if verdict.shortfall < self._allowance else verdict.reason

    def _verdict(self, match: Match) -> Verdict | None:
        def layers() -> list[Excerpt]:
            assert isinstance(match, RegionMatch)
            return list(map(self._excerpt, layers_of(match, self._search)))

        if match.always_pays:
            return None
        is_divisible = isinstance(match, RegionMatch) and match.moves_columns and match.has_layers
        try:
            return self._judge(self._excerpt(match), layers if is_divisible and self._options.fuse == "auto" else None)
        except RestartAnalysis:
            raise
        except Exception as error:
            warn_unfused(f"the cost of {match.family} at {match.source} is unknown ({type(error).__name__}: {error})")
            return None

    def _excerpt(self, match: Match) -> Excerpt:
        return Excerpt(match, self._search.trace, self._search.terms, self._search.schedule)
