"""The package as users get it: a wheel built from a git URL, used outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = {"fusion_backend": "fusion_backend", "patterns": "fusion_patterns", "cuda_kernels": "fusion_kernels"}
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files(folder):
    return {x.relative_to(folder) for x in folder.rglob("*") if x.is_file() and x.suffix != ".pyc"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, wheels, target = map(tmp_path_factory.mktemp, ["source", "wheels", "target"])
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command, cwd=source)
    run(*PIP, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", wheels, f"git+{source.as_uri()}")
    run(*PIP, "install", "--no-deps", "--no-index", "--target", target, *wheels.iterdir())
    return target


def test_the_wheel_holds_every_source_file(installed):
    for folder, package in PACKAGES.items():
        assert files(installed / package) == files(ROOT / folder)


@pytest.mark.slow
def test_the_demo_runs_beside_a_users_own_patterns(installed, tmp_path):
    (tmp_path / "patterns.py").write_text("raise SystemExit('the wrong patterns')")
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{installed}"}}
    for package in PACKAGES.values():
        script = f"import importlib.util; print(importlib.util.find_spec({package!r}).origin)"
        assert run(sys.executable, "-c", script, **outside).startswith(str(installed))
    assert run(installed / "bin" / "fusion-backend", "demo", **outside).count("agree with eager") == 5
