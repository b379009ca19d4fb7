"""Sessions: how a batch is run on a CPU, and how on CUDA."""

import ctypes
import os
import threading
import time
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from oodguard.images import Pixels
from oodguard.runtime import bf16
from oodguard.runtime.cuda_driver import CUDA
from oodguard.runtime.machine import usable_cores

Floats = NDArray[np.float32]

CPU = "CPUExecutionProvider"
# TF32 is on by default, and would make the single-precision graph as inexact as the half one.
CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
# On a CPU only quick graphs gain from batches, so a batch is as many images as fit in this time.
CPU_BATCH_SECONDS, LARGEST_CPU_BATCH = 0.045, 16
LARGEST_BF16_BATCH = 8  # Each new size costs OpenVINO some 40 ms, once.
SLOW_RUN_SECONDS, MOST_THREADS = 0.015, 8
# Each new batch size costs CUDA a search for kernels, so batches are padded to one of these.
BUCKETS = (1, 4, 16, 32)
CUDA_STREAMS = 2


class Runner(Protocol):
    output_names: list[str]

    def __call__(self, pixels: Pixels) -> list[Floats]: ...


class CpuSession:
    """One run a core, on one thread each, which gives the most images a second.

    A slow graph that runs alone is spread over the idle cores instead, to answer sooner.
    """

    largest_batch = LARGEST_CPU_BATCH

    def __init__(self, model: bytes, blank: Pixels, *, spread: bool = True) -> None:
        self.streams = usable_cores()
        self._narrow = self._runner(model, blank, self.streams, 1)
        self._wide, self._lock, self._running = self._narrow, threading.Lock(), 0
        self.output_names = self._narrow.output_names
        expected = self.run(blank)
        seconds = max(self._seconds_for(blank), CPU_BATCH_SECONDS / self.largest_batch)
        self.max_batch = max(1, round(CPU_BATCH_SECONDS / seconds))
        if spread and seconds >= SLOW_RUN_SECONDS and self.streams > 1:
            self._wide = self._runner(model, blank, 1, min(self.streams, MOST_THREADS))
            # A score must not depend on the load, and int8 would magnify a last digit.
            pairs = zip(self.run(blank), expected, strict=True)
            if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
                self._wide = self._narrow
        _open_on_cpu.add(self)

    def _runner(self, model: bytes, blank: Pixels, streams: int, threads: int) -> Runner:
        return _OnnxRunner(model, CPU, threads)

    def _seconds_for(self, pixels: Pixels) -> float:
        started = time.thread_time()
        self.run(pixels)
        return time.thread_time() - started

    def run(self, pixels: Pixels) -> list[Floats]:
        with self._lock:
            self._running += 1
            alone = self._running == 1
        try:
            return (self._wide if alone else self._narrow)(pixels)
        finally:
            with self._lock:
                self._running -= 1

    def after_fork(self) -> None:
        """The pool's threads are gone, and freeing it would wait for them for ever."""
        if self._wide is not self._narrow:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._wide))
        self._wide, self._lock, self._running = self._narrow, threading.Lock(), 0


class Bf16Session(CpuSession):
    """The same, in OpenVINO."""

    largest_batch = LARGEST_BF16_BATCH

    def _runner(self, model: bytes, blank: Pixels, streams: int, threads: int) -> Runner:
        return bf16.Runner(model, blank, streams, threads)

    def _seconds_for(self, pixels: Pixels) -> float:
        """Another thread does the work. A busy machine inflates one clock, a busy process both."""
        clock, processor = time.perf_counter(), time.process_time()
        self.run(pixels)
        return min(time.perf_counter() - clock, time.process_time() - processor)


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
        self._runner = _OnnxRunner(model, self.provider)
        self.output_names = self._runner.output_names
        for size in BUCKETS:
            self.run(blank.repeat(size, 0))

    def run(self, pixels: Pixels) -> list[Floats]:
        count = len(pixels)
        if padding := next(size for size in BUCKETS if size >= count) - count:
            pixels = np.pad(pixels, [(0, padding), (0, 0), (0, 0), (0, 0)])
        return [rows[:count] for rows in self._runner(pixels)]


class _OnnxRunner:
    def __init__(self, model: bytes, provider: Any, threads: int = 1) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = 3
        self._session = ort.InferenceSession(model, options, [provider], enable_fallback=0)
        # A session that cannot use CUDA only logs that, and runs on the CPU.
        if provider != CPU and self._session.get_providers()[0] != CUDA:
            raise RuntimeError("its libraries did not load; install oodguard[cuda]")
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def __call__(self, pixels: Pixels) -> list[Floats]:
        outputs: list[Floats] = self._session.run(self.output_names, {"pixels": pixels})
        return outputs
