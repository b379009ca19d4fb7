"""ONNX Runtime sessions: how a batch is run on a CPU, and how on CUDA."""

import ctypes
import os
import threading
import time
from typing import Any
from weakref import WeakSet

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from oodguard.images import Pixels
from oodguard.runtime.cuda_driver import CUDA
from oodguard.runtime.machine import usable_cores

Floats = NDArray[np.float32]

CPU = "CPUExecutionProvider"
# TF32 is on by default, and would make the single-precision graph as inexact as the half one.
CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
# On a CPU only quick graphs gain from batches, so a batch is as many images as fit in this time.
CPU_BATCH_SECONDS, LARGEST_CPU_BATCH = 0.045, 16
SLOW_RUN_SECONDS, MOST_THREADS = 0.015, 8
# Each new batch size costs CUDA a search for kernels, so batches are padded to one of these.
BUCKETS = (1, 4, 16, 32)
CUDA_STREAMS = 2


class CpuSession:
    """One run a core, on one thread each, which gives the most images a second.

    A slow graph that runs alone is spread over the idle cores instead, to answer sooner.
    """

    def __init__(self, model: bytes, blank: Pixels) -> None:
        self._narrow, self.output_names = _open(model, CPU)
        self._wide, self._lock, self._running = self._narrow, threading.Lock(), 0
        self.streams = usable_cores()
        expected = self.run(blank)
        started = time.thread_time()
        self.run(blank)
        seconds = max(time.thread_time() - started, CPU_BATCH_SECONDS / LARGEST_CPU_BATCH)
        self.max_batch = max(1, round(CPU_BATCH_SECONDS / seconds))
        if seconds >= SLOW_RUN_SECONDS and self.streams > 1:
            self._wide = _open(model, CPU, min(self.streams, MOST_THREADS))[0]
            # A score must not depend on the load, and int8 would magnify a last digit.
            pairs = zip(self.run(blank), expected, strict=True)
            if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
                self._wide = self._narrow
        _open_on_cpu.add(self)

    def run(self, pixels: Pixels) -> list[Floats]:
        with self._lock:
            self._running += 1
            alone = self._running == 1
        try:
            session = self._wide if alone else self._narrow
            outputs: list[Floats] = session.run(self.output_names, {"pixels": pixels})
            return outputs
        finally:
            with self._lock:
                self._running -= 1

    def after_fork(self) -> None:
        """The pool's threads are gone, and freeing it would wait for them for ever."""
        if self._wide is not self._narrow:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._wide))
        self._wide, self._lock, self._running = self._narrow, threading.Lock(), 0


_open_on_cpu = WeakSet[CpuSession]()


def _after_fork() -> None:
    for session in _open_on_cpu:
        session.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class CudaSession:
    """Runs batches padded to a few warmed sizes.

    A plain `run` frees the GIL and waits for its own stream alone. Synchronising an I/O binding
    would hold the GIL and wait for the whole device.
    """

    streams, max_batch = CUDA_STREAMS, BUCKETS[-1]
    provider: Any = (CUDA, CUDA_OPTIONS)

    def __init__(self, model: bytes, blank: Pixels) -> None:
        self._session, self.output_names = _open(model, self.provider)
        for size in BUCKETS:
            self.run(blank.repeat(size, 0))

    def run(self, pixels: Pixels) -> list[Floats]:
        count = len(pixels)
        if padding := next(size for size in BUCKETS if size >= count) - count:
            pixels = np.pad(pixels, [(0, padding), (0, 0), (0, 0), (0, 0)])
        return [rows[:count] for rows in self._session.run(self.output_names, {"pixels": pixels})]


def _open(model: bytes, provider: Any, threads: int = 1) -> tuple[ort.InferenceSession, list[str]]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    session = ort.InferenceSession(model, options, [provider], enable_fallback=0)
    # A session that cannot use CUDA only logs that, and runs on the CPU.
    if provider != CPU and session.get_providers()[0] != CUDA:
        raise RuntimeError("its libraries did not load; install oodguard[cuda]")
    return session, [output.name for output in session.get_outputs()]
