"""Imports run one way: each part of the package only knows those before it."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
ORDER = {
    "fusion_backend": """torch_private options report expression graph runtime index match rows finders registry
        cost preparation selection pipeline kernel_calls building replacing pattern debug backend
        training testing bench cli __init__""",
    "fusion_patterns": "__init__ common rows vae linear attention conv_norm planar_flow",
}
FOLDERS = {"fusion_backend": "fusion_backend", "fusion_patterns": "patterns"}
MODULES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): path
    for package, folder in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.py")
}


def imported_by(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from {base, *(f"{base}.{alias.name}" for alias in node.names)} & MODULES.keys()


IMPORTS = {module: set(imported_by(module)) for module in MODULES}


def level(module):
    package, part, *_ = module.split(".")
    return list(ORDER).index(package), ORDER[package].split().index(part)


def test_no_part_imports_a_later_one():
    assert [(a, b) for a, others in IMPORTS.items() for b in others if level(b) > level(a)] == []


def test_there_are_no_cycles():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES) > 100


def test_families_only_use_the_public_api_and_the_row_ir():
    used = {b for a, others in IMPORTS.items() for b in others if level(a)[0] > level(b)[0]}
    assert {name.split(".")[1] for name in used} == {"pattern", "rows", "expression"}
    assert not any(".regions." in name for name in used)
