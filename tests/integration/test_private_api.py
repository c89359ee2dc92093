"""Names each private PyTorch API that has moved. This imports nothing of ours, which would fail on the first."""

import ast
import pkgutil
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRIVATE = ROOT / "fusion_backend" / "torch_private.py"
SOURCES = {*ROOT.glob("fusion_backend/**/*.py"), *ROOT.glob("patterns/**/*.py")} - {PRIVATE}


def torch_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.split(".")[0] == "torch":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("torch."))
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"torch(\.\w+)+", name := ast.unparse(node)):
            yield name


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_no_private_name_has_moved():
    names = set(torch_names(PRIVATE))
    assert len(names) > 30 and not exists("torch._C.absent")
    assert [name for name in sorted(names) if not exists(name)] == []


def test_only_one_module_looks_inside_symbolic_numbers():
    inside = [path.name for path in SOURCES if re.search(r"\.node\.(hint|expr|shape_env)\b", path.read_text("utf-8"))]
    assert len(SOURCES) > 100 and inside == []


def test_only_one_module_uses_private_names():
    used = {(path.name, name) for path in SOURCES for name in torch_names(path) if re.search(r"\._(?!_)", name)}
    assert {each for each in used if not each[1].startswith("torch.ops.")} == set()
