"""A region is a VAE's if it draws a reparameterised sample, `mean + spread * noise`, or has a KL term."""

from collections.abc import Iterable

from fusion_backend.expression.expression import Builder, Operand
from fusion_backend.pattern import Region, Value

_CASTS = ("round_to_half", "round_to_bfloat16")


def is_vae(region: Region) -> bool:
    code = _Code(region)
    noise = {x.name for x in region.normal}
    seen: set[Operand] = set()
    for i in reversed(range(len(code.statements))):
        function, operands = code.statements[i]
        if function in ("add", "sub"):
            if noise and not noise.isdisjoint(code.factors(operands)):
                return True
            if i not in seen:
                seen |= (addends := code.addends(i))
                if _is_divergence(code, addends):
                    return True
    return False


def _is_divergence(code: "_Code", addends: set[Operand]) -> bool:
    """That between two Gaussians adds up a square, a variance, and the logarithm of that variance."""
    roots = {code.root(x) for x in addends}
    exponents = (code.root(x) for root in roots for x in code.operands(root, "exp"))
    variances = (code.root(y) for x in addends for z in code.operands(x, "log") for y in code.factors([z]))
    has_variance = not (addends.isdisjoint(exponents) and roots.isdisjoint(variances))
    return has_variance and any(map(code.is_square, addends))


class _Code:
    """All of a region's pointwise code as one list of statements, with its sums left out."""

    def __init__(self, region: Region) -> None:
        builder, known = Builder(), dict[Value, Operand]()
        for each in region.program.instructions:
            operands = [known.get(x, x.name) for x in each.operands]
            if each.op in ("map", "sum", "reduce"):
                results = builder.inline(each.expression, operands) if each.op == "map" else operands
                known.update(zip(each.results, results, strict=True))
        self.statements = builder.finish([], list(known.values())).statements
        self._tensors = {x.name for x in region.program.values if x.shape}

    def operands(self, x: Operand, *functions: str) -> tuple[Operand, ...]:
        """Those of a call of one of these functions that are no scalars."""
        function, operands = self.statements[x] if isinstance(x, int) else ("", ())
        return tuple(y for y in operands if isinstance(y, int) or y in self._tensors) if function in functions else ()

    def is_square(self, x: Operand) -> bool:
        factors = self.operands(x, "mul")
        return len(factors) == 2 and factors[0] == factors[1]

    def root(self, x: Operand) -> Operand:
        """What it is a multiple or a square of, or a constant away from."""
        while len(inner := set(self.operands(x, "mul", "div", "add", *_CASTS))) == 1:
            x = inner.pop()
        return x

    def factors(self, products: Iterable[Operand]) -> set[Operand]:
        found, pending = set(), list(products)
        while pending:
            if (x := pending.pop()) not in found:
                found.add(x)
                pending += self.operands(x, "mul", "div", *_CASTS)
        return found

    def addends(self, total: Operand) -> set[Operand]:
        """With the partial sums, and without their scalings and divisors."""
        found, pending = set(), [total]
        while pending:
            if (x := pending.pop()) not in found:
                found.add(x)
                scaled = self.operands(x, "mul")
                pending += [*self.operands(x, "add", "sub", "neg", *_CASTS), *self.operands(x, "div")[:1]]
                pending += scaled if len(scaled) == 1 else ()
        return found
