"""Finds one occurrence of a formula, with its outputs, and sees that no inner value is needed elsewhere."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Set
from dataclasses import dataclass

from ...graph.naming import describe
from ...index.axes import Axis
from ...index.terms import Indexed, Term, Terms
from ...index.uses import between, outside_use
from .formula import Capture, Constant, Either, Form, Formula, Free, Group
from .unify import MAX_EXPRESSION, Binding, Unifier, arrangements

# Fits of the first output that are tried at one place, before giving up on it.
_MAX_FITS = 8


@dataclass(frozen=True, eq=False)
class Step:
    binding: Binding
    inputs: Mapping[str, Indexed]
    outputs: Mapping[str, Indexed]
    inner: frozenset[Term]  # all that it computes, outputs included
    streamed: frozenset[Term]  # those that depend on the formula's stream
    kind: Hashable  # equal for steps that one kernel can repeat


def role_assignments(formula: Formula, root: Term) -> Iterator[tuple[Indexed, dict[str, tuple[Axis, ...]]]]:
    """The ways to deal the axes of `root` to the roles of the formula's first output."""
    roles, holder = formula.outputs[formula.main].form.roles, root.holders[0]
    x = Indexed(root, tuple(map(Axis, root.sizes)))
    in_memory_order = [axis for _, axis in sorted(zip(holder.dims, x.axes, strict=True), key=lambda pair: pair[0])]
    units = len(holder.meta.shape) - len(x.axes)
    for chosen in itertools.product(roles, repeat=len(x.axes)):
        dealt = {
            role: tuple(a for a, its in zip(in_memory_order, chosen, strict=True) if its == role) for role in roles
        }
        if sum(not axes and role not in formula.starred for role, axes in dealt.items()) <= units:
            yield x, dealt


class StepFinder:
    def __init__(self, terms: Terms, formula: Formula, claimed: Set[Term]) -> None:
        self._terms, self._formula, self._claimed = terms, formula, claimed
        self._main = formula.outputs[formula.main].form
        self._skeleton = _skeleton(self._main)

    def fits(self, root: Indexed, roles: Mapping[str, tuple[Axis, ...]]) -> tuple[Iterator[Binding], Unifier]:
        unifier = Unifier(self._terms)
        return itertools.islice(unifier.fit(self._main, root, Binding(roles)), _MAX_FITS), unifier

    def find(self, root: Indexed, roles: Mapping[str, tuple[Axis, ...]]) -> tuple[list[Step], str]:
        """The variants of a step that ends at `root`, largest first. If there are none but it was close, why not."""
        fits, unifier = self.fits(root, roles)
        problems = []
        for binding in fits:
            variants = []
            for step in self._variants(root, binding):
                problem = self._problem(step)
                if problem is None:
                    variants.append(step)
                else:
                    problems.append((-len(step.inner), problem))
            if variants:
                return sorted(variants, key=lambda step: -len(step.inner)), ""
            if not problems:
                problems.append((0, f"the model does not compute all of {', '.join(self._formula.outputs)}"))
        if problems:
            return [], min(problems, key=lambda problem: problem[0])[1]
        fitted, reason = unifier.furthest
        return [], reason if 3 * len(fitted & self._skeleton) >= 2 * len(self._skeleton) else ""

    def step(self, binding: Binding, outputs: Mapping[str, Indexed]) -> Step:
        formula = self._formula
        inputs = {name: x for name in formula.inputs if (x := binding.values.get(name))}
        inner = between([x.term for x in outputs.values()], {x.term for x in inputs.values()})
        streamed = {inputs[formula.stream].term}
        for term in sorted(inner, key=lambda term: term.serial):
            if any(operand.term in streamed for operand in term.operands):
                streamed.add(term)
        kind = (
            tuple(outputs),
            tuple(binding.expressions.items()),
            tuple((name, x.term.detail) for name, x in binding.values.items() if x and x.term.op == "const"),
            tuple(
                (
                    name,
                    x.term.holders[0].meta.dtype,
                    tuple(set(axes).isdisjoint(x.axes) for axes in binding.roles.values()),
                )
                for name, x in inputs.items()
                if name != formula.stream
            ),
        )
        return Step(binding, inputs, outputs, frozenset(inner), frozenset(streamed & inner), kind)

    def _variants(self, root: Indexed, binding: Binding) -> Iterator[Step]:
        found = [(binding, {self._formula.main: root})]
        for name, output in list(self._formula.outputs.items())[1:]:
            extended = [
                (further, {**outputs, name: x})
                for so_far, outputs in found
                for x, further in self._search(output.form, so_far, root.term)
            ]
            found = extended + found if output.optional else extended
        return (self.step(*variant) for variant in found)

    def _search(self, form: Form, binding: Binding, root: Term) -> Iterator[tuple[Indexed, Binding]]:
        """Finds a further output by walking from the captured tensors to their users."""
        axes = binding.axes(form.roles)
        # Each term comes with the operands that were found on the way to it.
        queue = [(term, binding) for term in _near(form, binding)]
        seen = {term for term, _ in queue}
        for term, so_far in queue:
            if term is root or not term.live:
                continue
            # A whole addend is no new operand: it is a running total, and `find_total` takes care of those.
            given = so_far if _adds_equals(term) else binding
            shaped = [Indexed(term, order) for order in arrangements(axes, term.sizes)]
            found = next(((x, fit) for x in shaped for fit in Unifier(self._terms).fit(form, x, given)), None)
            if found:
                yield found
            # An expression may grow further, also by way of a larger tensor that is summed again.
            if isinstance(form, Free) and (found or not shaped) and len(queue) < MAX_EXPRESSION:
                users = [user for user in term.users if (user.pointwise or user.op == "sum") and user not in seen]
                seen.update(users)
                queue += [(user, found[1].without(form.name) if found else so_far) for user in users]

    def _problem(self, step: Step) -> str | None:
        if not self._claimed.isdisjoint(step.inner):
            return ""
        outputs = {x.term for x in step.outputs.values()}
        for term in sorted(step.streamed - outputs, key=lambda term: -term.serial):
            if use := outside_use(term, step.inner):
                return f"the result of {describe(term.node)} is also needed by {use}, and the kernel does not write it"
        for name, x in step.outputs.items():
            unwanted = name != self._formula.main and not outside_use(x.term, step.inner)
            if unwanted or not x.term.producers or x.term not in step.inner or not x.term.dtype.is_floating_point:
                return ""
        return None if any(term.live for term in outputs) else ""


def _adds_equals(term: Term) -> bool:
    """Whether the term adds or subtracts two tensors of its own shape."""
    whole = (len(x.axes) == len(term.sizes) and x.term.op != "const" for x in term.operands)
    return term.op in ("add", "sub") and all(whole)


def _skeleton(form: Form) -> frozenset[Form]:
    """The forms that every match has."""
    parts = form.parts[:1] if isinstance(form, Free) else form.parts[-1:] if isinstance(form, Either) else form.parts
    return frozenset([] if isinstance(form, Either) else [form]).union(*map(_skeleton, parts))


def _near(form: Form, binding: Binding) -> dict[Term, None]:
    """Terms among which all fits of `form` are. For a free expression, those of its first operand."""
    if isinstance(form, Capture | Constant | Free) and form.name in binding.values:
        bound = binding.values[form.name]
        return {bound.term: None} if bound else {}
    if isinstance(form, Either):
        return {term: None for choice in form.parts for term in _near(choice, binding)}
    inner = next(filter(None, (_near(part, binding) for part in form.parts)), {})
    if isinstance(form, Free) or binding.roles.get(getattr(form, "role", "")) == ():
        return inner
    if isinstance(form, Group):  # any of its parts may be as deep as it has parts, with a cast or an inverse at each
        for _ in range(3 * len(form.parts)):
            inner = inner | {user: None for term in inner for user in term.users if user.pointwise}
        return inner
    op = getattr(form, "function", "sum")
    return {user: None for term in inner for user in term.users if user.op == op}
