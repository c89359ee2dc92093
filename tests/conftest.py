import contextlib
import gc
import math
import zlib
from collections import defaultdict

import pytest
import torch
from older_gpu import as_sm80

from fusion_backend import registry

gc.set_threshold(200_000)  # by default, a sixth of the time goes into scanning PyTorch's objects
torch.set_num_threads(1)  # the tests run side by side

THINNING = 3  # without a GPU, one in this many cases runs of what a test's own marks leave


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests, and every case of the sampled ones")
    parser.addoption(
        "--sm80", metavar="CACHE", help="run sm_80's kernels on a newer GPU, with this folder as the cache"
    )


@pytest.fixture(scope="session", autouse=True)
def architecture(request):
    with as_sm80(cache) if (cache := request.config.option.sm80) else contextlib.nullcontext():
        yield


def left_out(items):
    """The slow tests, and those cases of each test that are not in its fixed sample."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            yield item
            continue
        sampled = item.get_closest_marker("sampled")
        is_acceptance = item.get_closest_marker("acceptance") or item.path.parent.name == "acceptance"
        if not item.get_closest_marker("skip"):
            cases[item.function, (sampled.args[0] if sampled else 1) * (1 if is_acceptance else THINNING)].append(item)
    for (_, one_in), group in cases.items():
        yield from sorted(group, key=lambda item: zlib.crc32(item.name.encode()))[math.ceil(len(group) / one_in) :]


def names_a_gpu(item):
    return not {"gpu", "architecture"}.isdisjoint(item.callspec.params if hasattr(item, "callspec") else ())


def pytest_collection_modifyitems(config, items):
    runnable = []
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif config.option.sm80 and names_a_gpu(item):
            item.add_marker(pytest.mark.skip(reason="plans or compiles for a GPU of its own, and runs nothing"))
        else:
            runnable.append(item)
    picked = config.option.keyword or config.option.markexpr or any("::" in x for x in config.args)
    if not (config.option.all or picked or torch.cuda.is_available()):
        for item in left_out(runnable):
            item.add_marker(pytest.mark.skip(reason="runs with --all"))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def own_registry(monkeypatch):
    """Patterns that a test registers are gone after it."""
    monkeypatch.setattr(registry, "_registered", {})


@pytest.fixture
def eagers_noise_and_precision():
    with torch._inductor.config.patch(fallback_random=True), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
