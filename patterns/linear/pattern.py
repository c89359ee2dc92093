"""Linear layers with what lies between them, and the sums that follow. Layers that meet are fused as one."""

from collections.abc import Sequence

from torch import Tensor

from fusion_backend.pattern import Gpu, NetworkPattern, Region, size_hint
from fusion_backend.rows import scan
from fusion_backend.rows.derivatives import differentiated
from fusion_backend.rows.text import recipe

from ..rows import policy
from ..rows.limits import obstacle
from ..rows.ops import LINEAR, VAE
from ..rows.pieces import in_pieces
from ..rows.scan_limits import scan_obstacle
from ..rows.scan_ops import LINEAR_SCAN, VAE_SCAN
from ..rows.scan_pieces import scan_in_pieces
from ..rows.steps import MAX_WIDTH, lower
from ..vae.signs import is_vae
from .bags import rewrite_bags
from .pairs import rewrite_pairs

_MOST_NETWORKS = 65535  # of a grid's second dim


def check(region: Region) -> str | None:
    """Wide layers are a launch each, and one op holds all their results. Only a sum or a sample makes up for that."""
    if region.scan:
        return scan_obstacle(Gpu.for_reports(region.device), region.scan, region.requires_grad)
    if reason := obstacle(region.program):
        return reason
    program, _, parts, _ = in_pieces(region.program)
    reached = differentiated(program, program.outputs).union(split.whole for split in parts)
    if not reached >= region.requires_grad.intersection(region.program.inputs):
        return "a piece of a cat is never read, and its gradient of zeros would be lost"
    if program.ensemble and (width := policy.widest(program)) > MAX_WIDTH:
        return f"width {width} is above the limit of {MAX_WIDTH} for an ensemble"
    if (program.ensemble or 0) > _MOST_NETWORKS:
        return f"an ensemble has at most {_MOST_NETWORKS} networks"
    is_chain = len(lower(program).steps) > 1 and not policy.is_gated_pair(program)
    if is_chain and (width := policy.widest(program)) > MAX_WIDTH and not (program.find("sum") or is_vae(region)):
        return f"width {width} is above the limit of {MAX_WIDTH} for a chain of layers"
    return None


def rewrite(region: Region, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if region.scan:
        loop, run = scan_in_pieces(region.scan), (VAE_SCAN if is_vae(region) else LINEAR_SCAN).run
        return loop.run(lambda tensors: run(tensors, region.sizes, scan.recipe(loop.scan)), inputs)
    resolved, ops = in_pieces(region.program), VAE if is_vae(region) else LINEAR
    gpu, rows = Gpu.for_reports(region.device), size_hint(region.sizes[0])
    # Beside all that a loop saves, computing a few layers again spares too little to pay for a copy of their biases.
    recomputes = not region.may_save and policy.recomputes(gpu, resolved.program, rows)
    arguments = region.sizes, recipe(resolved.program), recomputes
    return resolved.run(lambda tensors: ops.run(tensors, *arguments), inputs)


PATTERN = NetworkPattern(
    "linear",
    check,
    rewrite,
    subfamilies={"vae": is_vae},
    ensembles=True,
    loops=True,
    pairs=rewrite_pairs,
    bags=rewrite_bags,
)
