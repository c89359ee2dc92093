import pytest
import torch

from fusion_backend import registry


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def own_registry(monkeypatch):
    """Patterns that a test registers are gone after it."""
    monkeypatch.setattr(registry, "_registered", {})
