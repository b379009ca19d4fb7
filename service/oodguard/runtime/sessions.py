"""ONNX Runtime sessions: how a batch is run on a CPU, and how on CUDA."""

import ctypes
import os
import sys
import threading
import time
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from oodguard.images import Pixels
from oodguard.runtime.machine import usable_cores

Floats = NDArray[np.float32]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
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
    """Runs padded batches of a few warmed sizes, from buffers that stay on the device."""

    streams, max_batch = CUDA_STREAMS, BUCKETS[-1]
    provider: Any = (CUDA, CUDA_OPTIONS)
    memory = "cuda"

    def __init__(self, model: bytes, blank: Pixels) -> None:
        self._session, self.output_names = _open(model, self.provider)
        self._idle: SimpleQueue[dict[int, _Bucket]] = SimpleQueue()
        for _ in range(self.streams):
            self._idle.put(
                {
                    size: _Bucket(
                        self._session, self.output_names, blank.repeat(size, 0), self.memory
                    )
                    for size in BUCKETS
                }
            )

    def run(self, pixels: Pixels) -> list[Floats]:
        buckets = self._idle.get()
        try:
            return buckets[next(size for size in BUCKETS if size >= len(pixels))].run(pixels)
        finally:
            self._idle.put(buckets)


class _Bucket:
    """The bound input and outputs of one batch size, for one run at a time."""

    def __init__(
        self, session: ort.InferenceSession, outputs: list[str], staging: Pixels, memory: str
    ) -> None:
        self._session, self._staging = session, staging
        self._input = ort.OrtValue.ortvalue_from_numpy(staging, memory)
        self._binding = session.io_binding()
        self._binding.bind_ortvalue_input("pixels", self._input)
        for name in outputs:
            self._binding.bind_output(name, memory)
        self.run(staging[:1].copy())

    def run(self, pixels: Pixels) -> list[Floats]:
        self._staging[: len(pixels)] = pixels
        self._staging[len(pixels) :] = 0
        self._input.update_inplace(self._staging)
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        return [output[: len(pixels)].copy() for output in self._binding.copy_outputs_to_cpu()]


def require_cuda() -> None:
    """Load CUDA's libraries, or raise a RuntimeError with the reason why there is no GPU."""
    if CUDA not in ort.get_available_providers():
        raise RuntimeError("this platform's onnxruntime has no CUDA support")
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise RuntimeError("no NVIDIA driver was found") from error
    if driver.cuInit(0) != 0:
        raise RuntimeError("the NVIDIA driver sees no GPU")
    ort.preload_dlls()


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
