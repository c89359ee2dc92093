"""Resolves the slices and concats in the body of a scan, as pieces.py does for a row program."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from fusion_backend.rows.scan import Scan

from ..common.checks import Refusal
from .pieces import InPieces, in_pieces
from .steps import MAX_WIDTH


class ScanInPieces(NamedTuple):
    """A scan that the kernels can read. It has the outputs of the `original`, but may take its inputs in parts."""

    scan: Scan
    original: Scan
    body: InPieces

    def run(self, op: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = self.body.with_parts(dict(zip(self.original.inputs, inputs, strict=True)))
        return op([tensors[x] for x in self.scan.inputs])


@functools.lru_cache(maxsize=64)
def scan_in_pieces(scan: Scan) -> ScanInPieces:
    """Raises a `Refusal` as `in_pieces` does."""
    if (width := max((x.width for x in scan.body.outputs), default=0)) > MAX_WIDTH:
        raise Refusal(f"width {width} is above the limit of {MAX_WIDTH} for a loop")
    body = in_pieces(scan.body, cuts_inputs=True)
    if len(body.program.outputs) != len(body.outputs) or any(split.whole in scan.on_chip for split in body.parts):
        raise Refusal("a value that it carries or gives would be needed in pieces")
    varying = (x for split, parts in body.parts.items() if split.whole in scan.varying for x in parts)
    resolved = scan.with_body(body.program, dict(zip(scan.body.outputs, body.program.outputs, strict=True)))
    return ScanInPieces(replace(resolved, varying=(*scan.varying, *varying)).pruned().read_by_maps(), scan, body)
