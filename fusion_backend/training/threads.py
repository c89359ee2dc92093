"""Finds a thread that a capture could harm.

While a stream is captured, CUDA refuses to synchronize the device, and PyTorch refuses a random draw on another stream.
Neither waits, and a thread cannot be paused. So a capture has to find the other threads at rest.
"""

import site
import sys
import sysconfig
import threading
import traceback
from types import FrameType, ModuleType
from typing import Any

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def busy_thread() -> str:
    """The name of another thread that may call PyTorch in the next moments, or ""."""
    threads = {thread.ident: thread for thread in threading.enumerate()}
    for ident, top in sys._current_frames().items():
        if ident == threading.get_ident() or _waits_for_a_thread(top):
            continue
        modules = [frame.f_globals for frame, _ in traceback.walk_stack(top)]
        if isinstance(thread := threads.get(ident), threading.Timer):
            modules.append(getattr(thread.function, "__globals__", {}))
        if any(map(_may_call_pytorch, modules)):
            return thread.name if thread else str(ident)
    return ""


def _waits_for_a_thread(frame: FrameType) -> bool:
    """With no timeout, as on a full queue, an event, a future or a `join`."""
    return frame.f_globals is vars(threading) and frame.f_locals.get("timeout", 0) in (None, -1)


def _may_call_pytorch(module: dict[str, Any]) -> bool:
    """The user's code may, a model, and a library that imports PyTorch. Its threads and ours pin memory or compile."""
    name = module.get("__name__", "")
    if _package(name) in ("torch", _package(__name__)):
        return bool(name.startswith("torch.nn."))
    imported = (_package(x.__name__) for x in list(module.values()) if type(x) is ModuleType)
    return not str(module.get("__file__")).startswith(_LIBRARIES) or "torch" in imported


def _package(module: str) -> str:
    return module.partition(".")[0]
