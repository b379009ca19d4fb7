"""A graph, running on a device, and the choice of that device."""

from collections.abc import Callable, Mapping
from typing import Literal, get_args

import numpy as np

from oodguard.errors import BundleError, DeviceError, UsageError
from oodguard.images import InputSpec, Pixels
from oodguard.options import Device
from oodguard.runtime import cuda_driver, sessions
from oodguard.runtime.sessions import Floats

__all__ = ["Engine", "Floats", "is_int8", "open_engine"]

# CUDA leaves most of a graph with these to the CPU, with a copy each way at every layer.
INT8_OPERATORS = (b"QuantizeLinear", b"MatMulInteger")


class Engine:
    """Runs any graph that takes `pixels`, from any number of threads.

    `device_note` says why `auto` did not get CUDA. `streams` is the number of concurrent runs that
    keeps the device busy. `bf16` runs a CPU's graph in OpenVINO. Without `spread`, a lone run
    keeps to one core, which saves loading the graph twice.
    """

    device_note: str | None = None

    def __init__(
        self,
        model: bytes,
        spec: InputSpec,
        device: Literal["cpu", "cuda"],
        *,
        bf16: bool = False,
        spread: bool = True,
    ) -> None:
        blank = np.zeros((1, spec.height, spec.width, 3), np.uint8)
        self._session: sessions.CpuSession | sessions.CudaSession
        try:
            if device == "cuda":
                self._session = sessions.CudaSession(model, blank)
            else:
                kind = sessions.Bf16Session if bf16 else sessions.CpuSession
                self._session = kind(model, blank, spread=spread)
        except Exception as error:  # onnxruntime's errors share no base class
            if device == "cuda":
                raise DeviceError(f"CUDA is not usable: {error}.") from error
            raise BundleError(f"The model's graph cannot be run: {error}") from error
        self.device, self.streams = device, self._session.streams
        self.max_batch, self.output_names = self._session.max_batch, self._session.output_names

    def outputs(self, pixels: Pixels) -> dict[str, Floats]:
        """Map uint8 [N, H, W, 3] to each of the graph's outputs, by name."""
        parts = [
            self._session.run(pixels[at : at + self.max_batch])
            for at in range(0, len(pixels), self.max_batch)
        ]
        whole = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        return dict(zip(self.output_names, whole, strict=True))

    def run(self, pixels: Pixels) -> tuple[Floats, Floats]:
        """A guard's logits [N, K] and scores [N]."""
        outputs = self.outputs(pixels)
        return outputs["logits"], outputs["score"]


def is_int8(model: bytes) -> bool:
    return any(operator in model for operator in INT8_OPERATORS)


def open_engine(
    graphs: Mapping[str, Callable[[], bytes]],
    spec: InputSpec,
    device: Device,
    cuda_fault: Callable[[Engine], str | None] = lambda _: None,
    on_cpu: Callable[[], tuple[Engine, str]] | None = None,
) -> tuple[Engine, str]:
    """Run the first of `graphs` that works on CUDA, else the last on the CPU; also give its name.

    Only `auto` falls back to the CPU. For `cuda`, that is an error. `on_cpu` makes another
    choice for the CPU.
    """
    if device not in get_args(Device):
        raise UsageError(f"The device must be auto, cpu or cuda, not {device!r}.")
    faults = []
    if device != "cpu":
        try:
            cuda_driver.require_cuda()
        except Exception as error:
            faults.append(f"CUDA is not usable: {error}.")
        else:
            for name, read in graphs.items():
                model = read()
                if device == "auto" and is_int8(model):
                    faults.append(f"{name} is an int8 graph, which suits the CPU better than CUDA.")
                    continue
                try:
                    engine = Engine(model, spec, "cuda")
                except DeviceError as error:
                    faults.append(f"{name}: {error}")
                    continue
                if not (fault := cuda_fault(engine)):
                    return engine, name
                faults.append(f"On CUDA, {name} {fault}.")
    if device == "cuda":
        raise DeviceError(" ".join(faults))
    *_, name = graphs
    engine, name = on_cpu() if on_cpu else (Engine(graphs[name](), spec, "cpu"), name)
    engine.device_note = " ".join(faults) or None
    return engine, name
