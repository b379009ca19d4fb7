"""Choosing the fastest of a bundle's graphs that gives, on this machine, the scores it should."""

import math

import numpy as np

from oodguard.bundle import Bundle
from oodguard.bundle.files import MODEL, PROBES
from oodguard.errors import BundleError, DeviceError
from oodguard.options import Device
from oodguard.runtime.engine import Engine, cuda_problem


def start_engine(bundle: Bundle, device: Device) -> tuple[Engine, str]:
    """Return the engine, and the name of the file that it runs."""
    spec, note = bundle.manifest.input, cuda_problem(device)
    if device != "cpu" and not note:
        faults = []
        for file in [*filter(bundle.has, bundle.manifest.cuda_variants), MODEL]:
            try:
                engine = Engine(bundle.read(file), spec, "cuda")
            except DeviceError as error:
                faults.append(f"{file}: {error}")
                continue
            if not (fault := probe_fault(engine, bundle)):
                return engine, file
            faults.append(f"On CUDA, {file} {fault}.")
        note = " ".join(faults)
        if device == "cuda":
            raise DeviceError(note)
    engine = Engine(bundle.read(MODEL), spec, "cpu")
    if fault := probe_fault(engine, bundle):
        raise BundleError(
            f"On this machine, {bundle.path / MODEL} {fault}, so its threshold would not hold. "
            "Serve it with the ONNX Runtime that it was made with, or fit it again here."
        )
    engine.device_note = note
    return engine, MODEL


def probe_fault(engine: Engine, bundle: Bundle) -> str | None:
    """Say how the engine's scores of the probes stray from the bundle's, if they do."""
    probes = bundle.manifest.probes
    if not probes:
        return None
    logits, scores = engine.run(bundle.array(PROBES))
    if scores.shape != (len(probes),) or not np.isfinite(logits).all():
        return "does not give finite logits and one score for each probe"
    for probe, score, row in zip(probes, scores.tolist(), logits.tolist(), strict=True):
        if not abs(score - probe.score) <= probe.tolerance:
            return f"scores a probe {score:.6g}, not {probe.score:.6g} ± {probe.tolerance:.2g}"
        # Garbled features are as foreign as a probe's, and so could still score alike.
        errors = [own - wanted for own, wanted in zip(row, probe.logits, strict=False)]
        if math.hypot(*errors) > probe.logit_tolerance * math.sqrt(len(errors)):
            return "gives a probe other logits than it should"
    return None
