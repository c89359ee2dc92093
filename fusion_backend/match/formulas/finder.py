"""Searches a graph for a pattern: steps first, then the longest chain of them that can be replaced."""

from collections.abc import Hashable, Iterator, Sequence, Set

from torch import fx

from ...graph.effects import Schedule, is_barrier, written_arguments
from ...graph.naming import describe, source_of
from ...graph.trace import Trace
from ...index.terms import Term, Terms
from ...report import Miss
from .match import Pattern, Site
from .steps import Step, StepFinder, outside_use, role_assignments

# Variants of a chain by their kind. Each lists its steps from the last to the first.
_Chains = dict[Hashable, list[Step]]
_MIXING = ("sum", "softmax", "layer_norm")


class Matcher:
    """Finds the sites of one pattern that leave the `claimed` terms alone."""

    def __init__(self, pattern: Pattern, terms: Terms, schedule: Schedule, claimed: frozenset[Term]) -> None:
        self.sites: list[Site] = []
        self.misses: dict[fx.Node, Miss] = {}
        self.explained: set[fx.Node] = set()  # the nodes of all sites and refused chains
        self._pattern, self._schedule, self._claimed = pattern, schedule, claimed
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
        ends = {x.node for site in self.sites for x in site.steps[-1].outputs[formula.main].term.holders}
        for site in self.sites:
            start = site.steps[0].inputs[formula.stream].term
            if start.op == "leaf" and start.node in ends:
                barriers = self._schedule.barriers[self._schedule.region[start.node] : start.region]
                for cause in [*barriers, *self._schedule.writes[start.holders[0].meta.storage]][:1]:
                    site.cut = f"{describe(cause)} parts it from the step before it"

    def _match_at(self, root: Term) -> None:
        reason = ""
        for x, roles in role_assignments(self._pattern.formula, root):
            variants, why_not = self._finder.find(x, roles)
            if variants:
                reason = self._settle(*self._extend({step.kind: [step] for step in reversed(variants)}))
                break
            reason = reason or why_not
        if reason:
            self.misses[root.node] = Miss(self._pattern.family, source_of(root.node), reason)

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

    def _hidden_gradient(self, site: Site) -> str | None:
        """Autograd does not see the gradient that reaches an output from inside the replacement."""
        for step in site.steps:
            for x in step.outputs.values():
                if not step.inner.isdisjoint(x.term.users) and (watcher := self._watcher(x.term)):
                    return f"{watcher} may ask for the gradient of {describe(x.term.node)}, which the kernel hides"
        return None

    def _settle(self, chains: _Chains, cut: str) -> str:
        """Keeps the largest variant that can be replaced, or gives the reason why none can."""
        variants = sorted(chains.values(), key=lambda steps: -len(steps[0].inner))
        length, reason = len(variants[0]), ""
        while length:
            sites = [
                Site(self._pattern, steps[:length][::-1], self._schedule, self._claimed, cut) for steps in variants
            ]
            for site in sites:
                problem = self._hidden_gradient(site) or site.problem(self._schedule)
                if problem is None:
                    self.sites.append(site)
                    self._cover(site)
                    return ""
                reason = problem
            # A shorter chain helps only where a later step's input depends on an earlier step's output.
            if not self._schedule.obstacle(site.after, site.before):
                break
            length, cut = length - 1, f"with the step before it, {reason}"
        self._cover(site)
        return reason

    def _cover(self, site: Site) -> None:
        self._seen |= site.claims
        self._fed.update(*(feed.terms for feed in site.all_feeds()))
        # What only these chains need is gone with them, and so is no match of its own.
        for term in sorted(site.inner - self._fed, key=lambda term: -term.serial):
            if not outside_use(term, self._seen):
                self._seen.add(term)
        self.explained |= {holder.node for term in site.claims for holder in term.holders}


def interrupted(
    pattern: Pattern, trace: Trace, schedule: Schedule, trusting: Terms, explained: Set[fx.Node]
) -> Iterator[tuple[fx.Node, Miss]]:
    """The steps that would match if a barrier or a write were not in the middle of them."""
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
            yield root.node, Miss(pattern.family, source_of(root.node), reason)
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
