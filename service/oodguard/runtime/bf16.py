"""A graph run by OpenVINO in bfloat16, on processors that have instructions for it."""

import ctypes
import os
import sys
import threading
from functools import cache
from importlib import import_module
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from oodguard.images import Pixels

NAME, PRECISION = "openvino-bf16", "bf16"
TELEMETRY = "openvino_telemetry"

_lock = threading.Lock()
_runners = WeakSet["Runner"]()
_is_forked = False


def _import_openvino() -> Any:
    """Importing it reports to Google Analytics, unless its telemetry package seems to be absent."""
    modules: dict[str, Any] = sys.modules
    loaded = {name: modules[name] for name in list(modules) if name.split(".")[0] == TELEMETRY}
    modules.update(dict.fromkeys([TELEMETRY, *loaded]))
    try:
        return import_module("openvino")
    finally:
        del modules[TELEMETRY]
        modules.update(loaded)


@cache
def _core() -> Any:
    return _import_openvino().Core()


def unavailable() -> str | None:
    """Say why this machine cannot run it, if it cannot."""
    try:
        with _lock:
            capabilities = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    except (ImportError, OSError, RuntimeError) as error:
        return f"OpenVINO is not usable: {error}"
    return None if "BF16" in capabilities else "this processor has no bf16 instructions"


class Runner:
    """Runs up to `streams` batches at a time, each on `threads` threads. They share the weights."""

    def __init__(self, model: bytes, blank: Pixels, streams: int, threads: int) -> None:
        self._model = model
        self._compiled: Any = _compile(model, *((1, 1) if _is_forked else (streams, threads)))
        # A tensor takes the names of all that were folded into it. Its last node keeps the one.
        nodes = [output.get_node().friendly_name for output in self._compiled.outputs]
        self.output_names: list[str] = [name.removesuffix("/sink_port_0") for name in nodes]
        self._idle = [self._compiled.create_infer_request() for _ in range(streams)]
        if streams > 1 and not _is_forked:  # Each stream makes its kernels on its first run.
            for request in self._idle:
                request.start_async([blank])
            for request in self._idle:
                request.wait()
        _runners.add(self)

    def __call__(self, pixels: Pixels) -> list[NDArray[np.float32]]:
        with _lock:
            if self._compiled is None:
                self._compiled = _compile(self._model, 1, 1)
            request = self._idle.pop() if self._idle else self._compiled.create_infer_request()
        outputs = list(request.infer([pixels]).values())
        self._idle.append(request)
        return outputs

    def after_fork(self) -> None:
        _never_free((self._compiled, self._idle))
        self._compiled, self._idle = None, []


def _compile(model: bytes, streams: int, threads: int) -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": PRECISION,
        # With no streams, it starts no thread, and runs on the caller's.
        "NUM_STREAMS": streams if streams * threads > 1 else 0,
        "INFERENCE_NUM_THREADS": streams * threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    return _core().compile_model(_core().read_model(model), "CPU", settings)


def _never_free(owner: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _after_fork() -> None:
    """OpenVINO's threads are gone: waiting for them would hang, and freeing them would crash."""
    global _lock, _is_forked
    _lock = threading.Lock()
    if _core.cache_info().currsize:
        _is_forked = True
        _never_free(_core())
    for runner in _runners:
        runner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
