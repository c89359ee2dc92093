"""Linear layers, each with whatever pointwise code follows it. Layers that feed one another are fused as one."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from torch import Tensor

from fusion_backend.pattern import Form, Layer, Network, NetworkPattern, formula, size_hint

from . import auto, policy
from .ops import linear
from .program import DTYPES, FACTOR_DTYPES, MAX_LAYERS, MAX_WIDTH, Program, Step, Term

_MAX_PIECES = 8  # each is padded to whole blocks, so more are better concatenated first


@formula(x="*rows inputs", w="*outputs inputs")
def layer(x: Form, w: Form) -> dict[str, Form]:
    return {"y": (x * w).sum("inputs")}


def check(network: Network) -> str | None:
    first, *later = network.layers
    dtypes = {value.dtype for value in network.values} - {*DTYPES.values()}
    if dtypes or first.precision not in FACTOR_DTYPES:
        name = min(map(str, dtypes), default=first.precision)
        return f"it computes in {name}, and the kernels take float32, float16 and bfloat16"
    shapes = policy.weight_shapes(network)
    if any(size_hint(network.values[x].shape[1]) == 0 for each in network.layers for x in each.stream + each.results):
        return "a layer has no inputs or no outputs"
    if other := {each.precision for each in later} - {first.precision}:
        return f"one layer multiplies in {first.precision} and another in {min(other)}"
    if later and (width := max(outputs for outputs, _ in shapes)) > MAX_WIDTH:
        return f"width {width} is above the limit of {MAX_WIDTH} for a chain of layers"
    if any(len(each.stream) > _MAX_PIECES for each in network.layers):
        return f"a layer reads at most {_MAX_PIECES} pieces of a cat"
    if len(network.layers) > MAX_LAYERS:
        return f"a chain has at most {MAX_LAYERS} layers"
    return None


def rewrite(network: Network, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    def width(value: int) -> int:
        return int(network.values[value].shape[1])

    def step(layer: Layer) -> Step:
        spans = pairwise(accumulate(map(width, layer.stream), initial=0))
        terms = tuple(Term(x, layer.tensors["w"], *span) for x, span in zip(layer.stream, spans, strict=True))
        dtypes = tuple(network.values[x].dtype for x in layer.results)
        return Step(width(layer.results[0]), terms, layer.operands, layer.expression, layer.results, dtypes)

    first = network.layers[0]
    order = tuple(dict.fromkeys([first.stream[0], *range(network.inputs)]))
    program = Program(first.precision, order, tuple(map(step, network.layers)), network.outputs).pruned()
    return linear([inputs[x] for x in program.inputs], str(program), policy.recomputes(network))


PATTERN = NetworkPattern("linear", layer, check, rewrite, auto.slower)
