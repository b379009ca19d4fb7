"""A graph, running on a device."""

from typing import get_args

import numpy as np

from oodguard.errors import BundleError, DeviceError, UsageError
from oodguard.images import InputSpec, Pixels
from oodguard.options import Device
from oodguard.runtime import sessions
from oodguard.runtime.sessions import Floats

__all__ = ["Engine", "Floats", "cuda_problem"]


class Engine:
    """Runs a guard's graph, from any number of threads.

    `device` is the one in use, and `device_note` says why `auto` did not get CUDA. `streams` is
    the number of concurrent runs that keeps the device busy.
    """

    def __init__(self, model: bytes, spec: InputSpec, device: Device = "auto") -> None:
        blank = np.zeros((1, spec.height, spec.width, 3), np.uint8)
        self._session: sessions.CpuSession | sessions.CudaSession
        self.device_note = cuda_problem(device)
        if device != "cpu" and not self.device_note:
            try:
                self._session = sessions.CudaSession(model, blank)
            except Exception as error:  # onnxruntime's errors share no base class
                self.device_note = _unusable(error, device)
        if device == "cpu" or self.device_note:
            try:
                self._session = sessions.CpuSession(model, blank)
            except Exception as error:
                raise BundleError(f"The model's graph cannot be run: {error}") from error
        self.device, self.streams = self._session.device, self._session.streams
        self.max_batch = self._session.max_batch

    def run(self, pixels: Pixels) -> tuple[Floats, Floats]:
        """Map uint8 [N, H, W, 3] to logits [N, K] and scores [N]."""
        logits, scores, _ = self.run_with_embeddings(pixels)
        return logits, scores

    def run_with_embeddings(self, pixels: Pixels) -> tuple[Floats, Floats, Floats]:
        """Also give [N, D] features that tell likeness: the logits, if the graph has no better."""
        parts = [
            self._session.run(pixels[at : at + self.max_batch])
            for at in range(0, len(pixels), self.max_batch)
        ]
        whole = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        logits, scores, *embeddings = whole
        return logits, scores, embeddings[0] if embeddings else logits


def cuda_problem(device: Device) -> str | None:
    """Why `auto` cannot have CUDA, if it cannot. For `cuda`, that is an error."""
    if device not in get_args(Device):
        raise UsageError(f"The device must be auto, cpu or cuda, not {device!r}.")
    try:
        if device != "cpu":
            sessions.require_cuda()
    except Exception as error:
        return _unusable(error, device)
    return None


def _unusable(cause: Exception, device: Device) -> str:
    note = f"CUDA is not usable: {cause}."
    if device == "cuda":
        raise DeviceError(note) from cause
    return note
