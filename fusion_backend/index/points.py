"""The vocabulary for models of points that are written as those of images: in convolutions of one point, and pools."""

import torch

from ..graph import sizes
from ..graph.trace import CONVOLUTIONS, Trace, aten_name
from .axis_ops import matrix_product, patch_convolution, real_among, reduced
from .terms import Indexed, Terms
from .vocabulary import Call, apply_function, rule, translate


def has_images(trace: Trace) -> bool:
    """Whether a convolution mixes neighbours. Pixels then stay in the layout that cuDNN's kernels want."""
    weights = (trace.tensor(x.args[1]) for x in trace.graph.nodes if aten_name(x.target) in CONVOLUTIONS)
    return not all(x and _is_one_point(x.shape[2:]) for x in weights)


def _is_one_point(window: tuple[sizes.Size, ...]) -> bool:
    return all(sizes.equal(size, 1) for size in window)


@rule("conv1d conv2d conv3d")
def _convolution(terms: Terms, call: Call) -> Indexed | None:
    """With a window of 1, it is a layer on each point."""
    x, weight, bias, stride, padding, _, groups = call.arguments
    if not _is_one_point(window := weight.meta.shape[2:]):
        return patch_convolution(terms, call) if call.name == "conv2d" else None
    is_padded = not isinstance(padding, str) and any(padding)
    if groups != 1 or is_padded or set(stride) != {1} or (terms.has_images and len(window) > 1):
        return None
    if any(real_among(each, range(-each.rank, 0)) is None for each in (x, weight)):
        return None
    channels, dtype = -1 - len(window), call.result.dtype
    points = x.labelled(["c" if dim == channels else dim for dim in range(-x.rank, 0)])
    matrix = weight.labelled([channels, "c", *["window"] * len(window)])
    y = matrix_product(terms, points, matrix, "c", weight.meta.shape[1], dtype)
    return y and (apply_function(terms, dtype, "add", y, bias.labelled([channels])) if bias else y)


@rule(" ".join(f"{how}{kind}_pool{n}d" for how in ("", "adaptive_") for kind in ("max", "avg") for n in (1, 2)))
def _pool(terms: Terms, call: Call) -> Indexed | None:
    """One that takes each dim whole or leaves it alone. A "max_pool" is a "max" whose gradient goes to the last NaN."""
    x, dims = call.arguments[0], range(-int(call.name[-2]), 0)
    is_plain = not any(call.get("padding", ())) and all(x == 1 for x in call.get("dilation", ()))
    if terms.has_images or not is_plain or call.get("divisor_override"):
        return None
    whole = [dim for dim in dims if not sizes.equal(x.meta.shape[dim], call.result.shape[dim])]
    given, wanted = call.get("kernel_size"), [x.meta.shape[dim] if dim in whole else 1 for dim in dims]
    is_window = given is None or sizes.all_equal([given[0], given[-1]], [wanted[0], wanted[-1]])
    if not (whole and is_window and all(sizes.equal(call.result.shape[dim], 1) for dim in whole)):
        return None
    if "avg" in call.name:
        return translate(terms, Call(torch.ops.aten.mean.dim, [x, whole, True, None], call.result, None))
    return reduced(terms, call, x, whole, True, "max_pool") if len(whole) == 1 else None
