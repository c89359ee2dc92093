"""Whether a card's tensor cores make up for the way in which our kernels multiply in float32.

They split each factor, and take one product in TF32 and two in bfloat16. cuBLAS takes one on the plain cores. Where
TF32 is no faster than those, as on GeForce cards, a match wins only by the memory traffic and the launches it saves.
"""

import math

from ..graph import sizes
from ..index.element import precision_of
from ..index.terms import Term
from ..match.protocol import Match
from ..runtime.plan import Gpu
from .cards import rates_of

# The shares of the published rates that are assumed. Ours is low, so that a close case goes to Inductor.
_OUR_SHARE, _CUBLAS_SHARE = 0.6, 0.75
_LAUNCH_MICROSECONDS = 2.0


def slower_products(match: Match) -> str | None:
    """The reason why the match's float32 products alone would take longer than all its calls do unfused, or None."""
    products = [term for term in match.inner if term.op == "sum" and term.matrix_product]
    products = [term for term in products if precision_of(term, term.dtype, match.device) == "float32"]
    rates = rates_of(Gpu.for_reports(match.device))
    # With a size that may grow, only the rates count.
    is_static = not sizes.symbols(size for term in products for size in (*term.sizes, *term.summed))
    launch, byte = _LAUNCH_MICROSECONDS * is_static, 1e-3 / rates.gigabytes

    ours = theirs = 0.0
    for term in products:
        (product,) = (x.term for x in term.operands)
        megaflops, result = 2e-6 * _elements(product), 4 * _elements(term)
        factors = 4 * sum(_elements(x.term) for x in product.operands)
        ours += megaflops * (1 / rates.tf32 + 2 / rates.half) / _OUR_SHARE
        # Inductor follows a product with a kernel that reads and writes its result.
        theirs += max(megaflops / rates.float32 / _CUBLAS_SHARE, (factors + result) * byte) + 2 * (
            result * byte + launch
        )
    if ours <= theirs:
        return None
    return (
        f"this GPU's tensor cores are slow for float32: by its rates, that would take {ours / theirs:.1f} times as long"
    )


def _elements(term: Term) -> int:
    return math.prod(map(sizes.size_hint, term.sizes))
