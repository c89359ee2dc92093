"""Searches a graph for a pattern: steps first, then the longest chain of them that can be replaced."""

from collections.abc import Hashable, Sequence, Set

from torch import fx

from ...graph.effects import Schedule, is_barrier, written_arguments
from ...graph.naming import describe
from ...index.terms import Term, Terms
from ...index.uses import outside_use
from ..search import Search
from .match import FormulaMatch
from .pattern import Pattern
from .steps import Step, StepFinder, role_assignments

# Variants of a chain by their kind. Each lists its steps from the last to the first.
_Chains = dict[Hashable, list[Step]]
_MIXING = ("sum", "softmax", "layer_norm")


def find_formulas(pattern: Pattern, search: Search) -> list[FormulaMatch]:
    finder, schedule = _Finder(pattern, search), search.schedule
    if search.thorough and (len(schedule.barriers) > 1 or any(schedule.writes.values())):
        _explain_interruptions(pattern, search, finder.explained)
    return finder.matches


class _Finder:
    def __init__(self, pattern: Pattern, search: Search) -> None:
        terms, schedule, claimed = search.terms, search.schedule, search.claimed
        self.matches: list[FormulaMatch] = []
        self.explained = {x.node for term in claimed for x in term.holders}  # and the nodes of all chains that it sees
        self._pattern, self._search, self._schedule, self._claimed = pattern, search, schedule, claimed
        self._finder = StepFinder(terms, pattern.formula, claimed)
        self._watchers = _gradient_watchers(terms, schedule)
        self._seen: set[Term] = set(claimed)
        self._fed: set[Term] = set()  # what the chains so far read
        for root in _roots(terms):
            if root not in self._seen:
                self._match_at(root)
        if pattern.repeat > 1:
            self._explain_cuts()

    def _explain_cuts(self) -> None:
        """Where one chain begins with what another ends in, and neither knew of the other, says what parts them."""
        formula = self._pattern.formula
        ends = {x.node for match in self.matches for x in match.steps[-1].outputs[formula.main].term.holders}
        for match in self.matches:
            start = match.steps[0].inputs[formula.stream].term
            if start.op == "leaf" and start.node in ends:
                barriers = self._schedule.barriers[self._schedule.stretch[start.node] : start.stretch]
                for cause in [*barriers, *self._schedule.writes[start.holders[0].meta.storage]][:1]:
                    match.cut = f"{describe(cause)} parts it from the step before it"

    def _match_at(self, root: Term) -> None:
        reason = ""
        for x, roles in role_assignments(self._pattern.formula, root):
            variants, why_not = self._finder.find(x, roles)
            if variants:
                reason = self._settle(*self._extend({step.kind: [step] for step in reversed(variants)}))
                break
            reason = reason or why_not
        if reason:
            self._search.miss(self._pattern.family, root.node, reason, overrules=True)

    def _extend(self, chains: _Chains) -> tuple[_Chains, str]:
        """Adds earlier steps for as long as there are some of the same kind. Says why one was left out."""
        formula, kept = self._pattern.formula, 0
        while self._pattern.repeat > 1:
            first = next(iter(chains.values()))[-1]
            link = first.inputs[formula.stream]
            if link.term in self._seen:
                break
            roles = zip(formula.outputs[formula.main].form.roles, formula.inputs[formula.stream].roles, strict=True)
            variants, _ = self._finder.find(link, {role: first.binding.roles[fed] for role, fed in roles})
            earlier = {step.kind: step for step in reversed(variants)}
            alike = [kind for kind in chains if kind in earlier]
            joined = [kind for kind in alike if not self._use_of_link(link.term, chains[kind], kept)]
            if not variants:
                break
            if len(next(iter(chains.values()))) == self._pattern.repeat:
                return chains, f"one match takes at most {self._pattern.repeat} steps"
            if not alike:
                return chains, "the step before it is of another form"
            if not joined:
                use = self._use_of_link(link.term, chains[alike[0]], kept)
                return chains, f"the step before it is also needed by {use}"
            kept += any(outside_use(link.term, chains[kind][-1].inner) for kind in joined)
            chains = {kind: [*chains[kind], earlier[kind]] for kind in joined}
        return chains, ""

    def _use_of_link(self, link: Term, chain: Sequence[Step], kept: int) -> str | None:
        """What needs the value that a chain starts from, and cannot get it from a longer chain."""
        stream, first = self._pattern.formula.stream, chain[-1]
        if others := [name for name, x in first.inputs.items() if x.term is link and name != stream]:
            return f"its `{others[0]}`"
        use = outside_use(link, first.inner)
        if not use or not self._pattern.keep:
            return use
        if watcher := self._watcher(link):
            return f"{watcher}, which may ask for its gradient"
        if link.differentiated and not any(x.term.differentiated for step in chain for x in step.outputs.values()):
            return f"{use}, and the later steps get no gradient"  # zeros would become NaN where theirs is infinite
        if kept == self._pattern.keep:
            return f"{use}, and one match keeps at most {kept} such values"
        given = [x.term.holders[0].node for step in chain for name, x in step.inputs.items() if name != stream]
        waiting = self._schedule.obstacle(given, [holder.node for holder in link.producers])
        return f"{describe(waiting)}, which the chain reads" if waiting else None

    def _watcher(self, term: Term) -> str | None:
        watchers = (self._watchers.get(holder.meta.storage) for holder in term.holders)
        return next((describe(node) for node in watchers if node), None)

    def _hidden_gradient(self, match: FormulaMatch) -> str | None:
        """Autograd does not see the gradient that reaches an output from inside the replacement."""
        for step in match.steps:
            for x in step.outputs.values():
                if not step.inner.isdisjoint(x.term.users) and (watcher := self._watcher(x.term)):
                    return f"{watcher} may ask for the gradient of {describe(x.term.node)}, which the kernel hides"
        return None

    def _settle(self, chains: _Chains, cut: str) -> str:
        """Keeps the largest variant that can be replaced, or gives the reason why none can."""
        variants = sorted(chains.values(), key=lambda steps: -len(steps[0].inner))
        length, reason = len(variants[0]), ""
        while length:
            matches = [
                FormulaMatch(self._pattern, steps[:length][::-1], self._schedule, self._claimed, cut)
                for steps in variants
            ]
            for match in matches:
                problem = self._hidden_gradient(match) or match.problem(self._schedule)
                if problem is None:
                    self.matches.append(match)
                    self._cover(match)
                    return ""
                reason = problem
            # A shorter chain helps only where a later step's input depends on an earlier step's output.
            if not self._schedule.obstacle(match.after, match.before):
                break
            length, cut = length - 1, f"with the step before it, {reason}"
        self._cover(match)
        return reason

    def _cover(self, match: FormulaMatch) -> None:
        self._seen |= match.claims
        self._fed.update(*(feed.terms for feed in match.all_feeds()))
        # What only these chains need is gone with them, and so is no match of its own.
        for term in sorted(match.inner - self._fed, key=lambda term: -term.serial):
            if not outside_use(term, self._seen):
                self._seen.add(term)
        self.explained |= {holder.node for term in match.claims for holder in term.holders}


def _explain_interruptions(pattern: Pattern, search: Search, explained: Set[fx.Node]) -> None:
    """Adds a miss for each step that would match if a barrier or a write were not in the middle of it."""
    trace, schedule, trusting = search.trace, search.schedule, search.trusting_terms
    finder, nodes = StepFinder(trusting, pattern.formula, frozenset()), list(schedule.position)
    for root in _roots(trusting):
        if root.node in explained:
            continue
        fits = ((x, fit) for x, roles in role_assignments(pattern.formula, root) for fit in finder.fits(x, roles)[0])
        found = next(fits, None)
        if found is None:
            continue
        step = finder.step(found[1], {pattern.formula.main: found[0]})
        places = [schedule.position[term.node] for term in step.streamed]
        touched = {
            holder.meta.storage for t in (*step.inner, *(x.term for x in step.inputs.values())) for holder in t.holders
        }
        for node in nodes[min(places) : max(places) + 1]:
            if is_barrier(trace, node):
                reason = f"{describe(node)} comes in the middle of it, and may change tensors or modes"
            elif trace.storages(written_arguments(node)) & touched:
                reason = f"{describe(node)} writes in place to one of its tensors, which is visible elsewhere"
            else:
                continue
            search.miss(pattern.family, root.node, reason, overrules=True)
            break


def _gradient_watchers(terms: Terms, schedule: Schedule) -> dict[Hashable, fx.Node]:
    """The barriers, such as `autograd.grad` or a hook, by the memory of the differentiable tensors that they get."""
    return {
        holder.meta.storage: barrier
        for barrier in schedule.barriers[:-1]
        for value in filter(None, map(terms.value, barrier.all_input_nodes))
        for holder in value.term.holders
        if holder.meta.requires_grad
    }


def _roots(terms: Terms) -> list[Term]:
    """Latest first, so that a chain is met at its end."""
    return [term for term in reversed(terms.all) if term.holders and (term.pointwise or term.op in _MIXING)]
