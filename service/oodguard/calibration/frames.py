"""Synthetic frames that no guard should accept: what a faulty camera or pipeline gives."""

import numpy as np

from oodguard.images import InputSpec, Pixels

COLOURS = ((255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 255, 255), (255, 0, 255))
NOISES = ((8, 6), (30, 15), (128, 10), (128, 30), (128, 60), (128, 200), (220, 20), (245, 8))
PERIODS = (4, 16)  # Across the frame.


def synthetic_frames(spec: InputSpec) -> dict[str, Pixels]:
    shape, generator = (spec.height, spec.width, 3), np.random.default_rng(0)
    rows, columns = np.meshgrid(*(np.arange(side) / side for side in shape[:2]), indexing="ij")
    patterns = [rows, columns]
    for periods in PERIODS:
        bands, bars = (np.floor(2 * periods * axis) % 2 for axis in (rows, columns))
        patterns += [bands, bars, (bands + bars) % 2]
    frames = {
        "blank": [np.full(shape, grey) for grey in np.linspace(0, 255, 11)],
        "noise": [generator.normal(mean, spread, shape) for mean, spread in NOISES],
        "patterns": [np.broadcast_to(255 * pattern[..., None], shape) for pattern in patterns]
        + [np.full(shape, colour) for colour in COLOURS],
    }
    return {kind: np.clip(each, 0, 255).astype(np.uint8) for kind, each in frames.items()}
