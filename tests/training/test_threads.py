"""Other threads go on as they would beside the plain loop."""

import contextlib
import queue
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, needs_cuda_build
from torch.utils.data import DataLoader
from twins import adam, batch, mlp, squared_error

from fusion_backend import train_step
from fusion_backend.runtime import nvrtc
from fusion_backend.runtime.config import Config
from fusion_backend.training.threads import busy_thread


@contextlib.contextmanager
def beside(work):
    """Runs `work(stop)` in a thread, and raises its error."""
    stop, started = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1, "actor") as pool:
        result = pool.submit(lambda: (started.set(), work(stop)))
        started.wait()
        try:
            yield
        finally:
            stop.set()
        result.result()


def comes_to_rest():
    return any(not busy_thread() or time.sleep(0.01) for _ in range(1000))


def polling(stop):
    while not stop.wait(0.001):
        pass


def sleeping(stop):
    while not stop.is_set():
        time.sleep(0.001)


@pytest.mark.parametrize("work", [polling, sleeping])
def test_a_thread_that_wakes_by_itself_is_busy(work):
    with beside(work):
        assert busy_thread() == "actor_0"
    assert not busy_thread()


def test_a_timer_of_the_users_is_busy():
    (timer := threading.Timer(1000, lambda: None)).start()
    found = busy_thread()
    timer.cancel()
    timer.join()
    assert found == timer.name


def test_a_thread_that_waits_for_another_is_at_rest():
    batches = queue.Queue(1)
    with beside(lambda stop: (batches.put(1), batches.put(2), stop.wait())):
        assert comes_to_rest()
        batches.get()
        assert comes_to_rest()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(comes_to_rest).result()


@needs_cuda_build
def test_a_build_in_the_background_is_harmless(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSION_CACHE", str(tmp_path))
    nvrtc.begin_kernels([(Config(kTensors=1, kThreads=32).kernel("common/snapshot.cu", "snapshot"), 90)])
    for _ in range(10_000):
        assert not busy_thread()
        if built := list(tmp_path.glob("*.cubin")):
            break
        time.sleep(0.01)
    assert built


def test_a_loaders_threads_are_harmless():
    batches = iter(DataLoader(torch.zeros(64, 2), num_workers=1, pin_memory=DEVICE == "cuda"))
    next(batches)
    assert threading.active_count() > 1 and not busy_thread()


@pytest.mark.gpu
@pytest.mark.parametrize("call", [lambda: torch.randn(8, device=DEVICE), torch.cuda.synchronize], ids=["draw", "sync"])
def test_a_capture_waits_until_an_actor_rests(call, graphs):
    def act(stop):
        while not stop.wait(0.0005):
            call()

    model = mlp(8, 32, 4)
    step = train_step(lambda x, y: squared_error(model, x + torch.randn_like(x), y), adam(model))
    with beside(act), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(20):
            step(*batch())
    assert graphs() == (0, 0) and sum("'actor_0' is running" in str(x.message) for x in caught) == 1
    step(*batch())
    with beside(act):
        assert all(step(*batch()).isfinite() for _ in range(20))
    assert graphs() == (1, 20)
