"""Writes the instructions of cuda_kernels/common/warpgroup.cuh, and knows the sizes of what they read."""

from fusion_backend.pattern import Config, Gpu

from ..common.sizes import FRAGMENT
from .precision import Precision

WARPGROUP = 4  # warps

_ARCHITECTURE = 90
_PLANE_BYTES = 512
_BARRIER_BYTES = 8
_PTX_TYPES = {"float": "tf32", "__half": "f16", "__nv_bfloat16": "bf16"}
_PLANES = {  # their types
    "Split<float>": ("float",) * 4,
    "Split<__nv_bfloat16>": ("__nv_bfloat16", "__nv_bfloat16", "float", "float"),
    "Tf32": ("float", "float"),
    "__half": ("__half",),
    "__nv_bfloat16": ("__nv_bfloat16",),
}


def has_warpgroups(gpu: Gpu) -> bool:
    return gpu.architecture == _ARCHITECTURE


def strip_bytes(precision: Precision, across: int) -> int:
    return len(_PLANES[precision.type]) * across * _PLANE_BYTES


def ring_bytes(slots: int, slot_bytes: int) -> int:
    return slots * (slot_bytes + 2 * _BARRIER_BYTES)


def instructions(precision: Precision, across: int) -> list[str]:
    """The definitions that a product with so many fragments of results needs. A kernel may have each only once."""
    return [_start_product(kind, across) for kind in dict.fromkeys(_PLANES[precision.type])]


def _start_product(kind: str, across: int) -> str:
    sums = [
        f'"+f"(c.at[0][{n}].at[{h}][{j + i}])' for n in range(across) for j in (0, 1) for h in (0, 1) for i in (0, 2)
    ]
    left = [f'"r"(a.words[{h}][{j}])' for j in (0, 1) for h in (0, 1)]
    count, name = len(sums), _PTX_TYPES[kind]
    registers = [", ".join(f"%{i}" for i in each) for each in (range(count), range(count, count + 4))]
    shape, options = ("k8", "1, 1") if kind == "float" else ("k16", "1, 1, 0")
    lines = [
        f'asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 5}, 0; "',
        f'  "wgmma.mma_async.sync.aligned.m64n{FRAGMENT * across}{shape}.f32.{name}.{name} "',
        f'  "{{{registers[0]}}}, {{{registers[1]}}}, %{count + 4}, p, {options}; }}"',
        f'  : {", ".join(sums)} : {", ".join(left)}, "l"(b), "r"(adds));',
    ]
    config = Config()
    config.write("template <>")
    config.function(f"void start_product<{kind}>(Tile<float, 1, {across}>& c, const Plane& a, u64 b, int adds)", lines)
    return str(config)
