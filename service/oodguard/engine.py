"""The ONNX Runtime session: device, threads and warm-up."""

import ctypes
import sys
from typing import get_args

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from oodguard.errors import BundleError, DeviceError, UsageError
from oodguard.images import InputSpec, Pixels
from oodguard.machine import usable_cores
from oodguard.options import Device

Floats = NDArray[np.float32]

CUDA = "CUDAExecutionProvider"
# TF32 would move scores past the bundle's tolerance.
CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
# Larger batches gain nothing on a CPU, and their activations stay resident.
MAX_BATCH = {"cpu": 4, "cuda": 32}


class Engine:
    """Runs a guard's graph, from any number of threads.

    `device` is the one in use, and `device_note` says why `auto` did not get CUDA. `streams` is
    the number of concurrent runs that keeps the device busy.
    """

    def __init__(self, model: bytes, spec: InputSpec, device: Device = "auto") -> None:
        if device not in get_args(Device):
            raise UsageError(f"The device must be auto, cpu or cuda, not {device!r}.")
        self._blank = np.zeros((1, spec.height, spec.width, 3), np.uint8)
        self.device_note: str | None = None
        if device != "cpu":
            try:
                self._start_on_cuda(model)
                return
            except DeviceError as error:
                if device == "cuda":
                    raise
                self.device_note = str(error)
        self._start_on_cpu(model)

    def run(self, pixels: Pixels) -> tuple[Floats, Floats]:
        """Map uint8 [N, H, W, 3] to logits [N, K] and scores [N]."""
        logits, scores, _ = self.run_with_embeddings(pixels)
        return logits, scores

    def run_with_embeddings(self, pixels: Pixels) -> tuple[Floats, Floats, Floats]:
        """Also give [N, D] features that tell likeness: the logits, if the graph has no better."""
        outputs = [
            self._session.run(self._outputs, {"pixels": pixels[at : at + self.max_batch]})
            for at in range(0, len(pixels), self.max_batch)
        ]
        logits, scores, *embeddings = map(np.concatenate, zip(*outputs, strict=True))
        return logits, scores, embeddings[0] if embeddings else logits

    def _start_on_cpu(self, model: bytes) -> None:
        try:
            self._start(model, "cpu", usable_cores(), ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class
            raise BundleError(f"The model's graph cannot be run: {error}") from error

    def _start_on_cuda(self, model: bytes) -> None:
        try:
            if CUDA not in ort.get_available_providers():
                raise RuntimeError("this platform's onnxruntime has no CUDA support")
            _load_cuda_libraries()
            self._start(model, "cuda", 2, [(CUDA, CUDA_OPTIONS)])
            # A session that cannot use CUDA only logs that, and runs on the CPU.
            if self._session.get_providers()[0] != CUDA:
                raise RuntimeError("its libraries did not load; install oodguard[cuda]")
        except Exception as error:
            raise DeviceError(f"CUDA is not usable: {error}.") from error

    def _start(self, model: bytes, device: str, streams: int, providers: list[object]) -> None:
        options = ort.SessionOptions()
        # One thread a run and one run a core gives more images a second than sharing each run.
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        self._session = ort.InferenceSession(model, options, providers, enable_fallback=0)
        offered = {output.name for output in self._session.get_outputs()}
        self._outputs = ["logits", "score", *({"embedding"} & offered)]
        self.device, self.streams, self.max_batch = device, streams, MAX_BATCH[device]
        self.class_count: int = self.run(self._blank)[0].shape[1]


def _load_cuda_libraries() -> None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise RuntimeError("no NVIDIA driver was found") from error
    if driver.cuInit(0) != 0:
        raise RuntimeError("the NVIDIA driver sees no GPU")
    ort.preload_dlls()
