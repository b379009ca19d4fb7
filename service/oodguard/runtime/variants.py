"""Choosing the fastest of a bundle's graphs that gives, on this machine, the scores it should."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from oodguard.bundle import Bundle
from oodguard.bundle.files import MODEL, PROBES
from oodguard.bundle.manifest import Probe
from oodguard.errors import BundleError
from oodguard.options import Device
from oodguard.runtime import bf16
from oodguard.runtime.engine import Engine, open_engine


def start_engine(bundle: Bundle, device: Device) -> tuple[Engine, str]:
    """Return the engine, and the name of the file or the CPU variant that it runs."""
    manifest = bundle.manifest
    names = [*filter(bundle.has, manifest.cuda_variants), MODEL]
    graphs = {name: partial(bundle.read, name) for name in names}
    fault = partial(probe_fault, bundle=bundle)
    return open_engine(graphs, manifest.input, device, fault, partial(_on_cpu, bundle))


def _on_cpu(bundle: Bundle) -> tuple[Engine, str]:
    """No clock takes part in the choice, so every process on a machine gives the same scores."""
    model, spec = bundle.read(MODEL), bundle.manifest.input
    if (probes := bundle.manifest.cpu_variants.get(bf16.NAME)) and not bf16.unavailable():
        with suppress(BundleError, RuntimeError):  # The second is OpenVINO's, on a batch.
            engine = Engine(model, spec, "cpu", bf16=True)
            if not probe_fault(engine, bundle, probes):
                return engine, bf16.NAME
    engine = Engine(model, spec, "cpu")
    if fault := probe_fault(engine, bundle):
        raise BundleError(
            f"On this machine, {bundle.path / MODEL} {fault}, so its threshold would not hold. "
            "Serve it with the ONNX Runtime that it was made with, or fit it again here."
        )
    return engine, MODEL


def probe_fault(engine: Engine, bundle: Bundle, probes: Sequence[Probe] = ()) -> str | None:
    """Say how the engine strays from `probes`, or else from the main graph's, if it does."""
    if not {"logits", "score"} <= set(engine.output_names):
        return "does not have the outputs `logits` and `score`"
    probes = probes or bundle.manifest.probes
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
