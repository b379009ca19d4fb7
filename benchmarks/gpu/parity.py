"""Each graph that the device could serve, against the main graph on the CPU."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from scipy.stats import binom

from benchmarks.gpu.timing import describe_speed, some_photos
from oodguard.bundle import Bundle
from oodguard.bundle.files import MODEL
from oodguard.errors import OodguardError
from oodguard.images import Pixels, decode
from oodguard.runtime import bf16
from oodguard.runtime.engine import Engine, Floats, is_int8, open_engine
from oodguard.runtime.variants import probe_fault

BATCHES = (32, 5, 1)  # Full, padded, and alone.
MOST_BEYOND_TOLERANCE = 0.01  # The tolerance of a lossy graph is four deviations, not a bound.
FALSE_ALARMS = 0.001


def check(given: argparse.Namespace) -> None:
    """Fail unless some graph passes the probes, and all that pass them keep the tolerance."""
    bundle = Bundle.open(given.bundle)
    manifest, main = bundle.manifest, bundle.read(MODEL)
    pixels = np.stack([decode(p, manifest.input) for p in some_photos(given.photos, given.limit)])
    expected = in_batches(Engine(main, manifest.input, "cpu", spread=False), pixels, 1)
    tolerance = manifest.score_tolerance / bundle.calibration.scores.std()
    print(f"{len(pixels)} photos; gaps in deviations of the scores; tolerance {tolerance:.3f}")
    if given.device == "cuda":
        names = [*filter(bundle.has, manifest.cuda_variants), *([] if is_int8(main) else [MODEL])]
    else:
        names = [MODEL] if bf16.unavailable() else [bf16.NAME, MODEL]
    agreements = []
    for name in names:
        try:
            engine = _engine(bundle, name, given.device)
        except OodguardError as error:
            print(f"{name} does not run: {error}")
            continue
        fault = probe_fault(engine, bundle, manifest.cpu_variants.get(name, ()))
        if name == bf16.NAME and name not in manifest.cpu_variants:
            fault = "is not among the bundle's variants"
        print(f"{name} {f'would not be served: it {fault}' if fault else 'passes the probes'}")
        agrees = [_agrees(bundle, engine, pixels, size, expected) for size in BATCHES]
        print(f"  {describe_speed(engine.run, pixels)}")
        agreements += [] if fault else agrees
    if not agreements:
        raise SystemExit(f"No graph of this bundle would be served on {given.device}.")
    if not all(agreements):
        raise SystemExit("More scores stray than the bundle's tolerance explains.")


def in_batches(engine: Engine, pixels: Pixels, size: int) -> tuple[Floats, Floats]:
    """With as many batches in flight as a server has."""
    with ThreadPoolExecutor(engine.streams) as pool:
        parts = pool.map(engine.run, (pixels[at : at + size] for at in range(0, len(pixels), size)))
        logits, scores = map(np.concatenate, zip(*parts, strict=True))
    return logits, scores


def _engine(bundle: Bundle, name: str, device: str) -> Engine:
    if device == "cuda":
        return open_engine({name: partial(bundle.read, name)}, bundle.manifest.input, "cuda")[0]
    return Engine(bundle.read(MODEL), bundle.manifest.input, "cpu", bf16=name == bf16.NAME)


def _agrees(
    bundle: Bundle, engine: Engine, pixels: Pixels, size: int, expected: tuple[Floats, Floats]
) -> bool:
    (logits, scores), (wanted_logits, wanted) = in_batches(engine, pixels, size), expected
    beyond = np.sum(~(np.abs(scores - wanted) <= bundle.manifest.score_tolerance))
    gaps = (scores - wanted) / bundle.calibration.scores.std()
    rejected, was = (each >= bundle.calibration.threshold for each in (scores, wanted))
    print(
        f"  batch {size:2}: gap {gaps.mean():+.3f} ± {gaps.std():.3f}, "
        f"at most {np.abs(gaps).max():.3f}; beyond tolerance {beyond}; "
        f"now rejected {np.sum(rejected & ~was)}, now accepted {np.sum(was & ~rejected)}; "
        f"other label {np.sum(logits.argmax(1) != wanted_logits.argmax(1))}"
    )
    return bool(beyond <= binom.isf(FALSE_ALARMS, len(gaps), MOST_BEYOND_TOLERANCE))
