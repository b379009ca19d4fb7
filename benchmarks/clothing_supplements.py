"""Adds to the released `clothing` bundle the files that `teach` and `add-class` need.

    python -m benchmarks.clothing_supplements clothing-dataset-small models/clothing

The graph and its calibration scores stay as they were released, so the bundle keeps its digest.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from oodguard import Guard
from oodguard.bundle import files
from oodguard.calibration.embeddings import NO_FOLD, Bank
from oodguard.calibration.held_out import HeldOut
from oodguard.calibration.outliers import LEFT_OUT, ReferenceOutliers
from oodguard.folders import find_images
from oodguard.images import pixel_digest
from oodguard_training.fitting.incremental import IncrementalState
from oodguard_training.fitting.learning import fit_head
from oodguard_training.guards.scoring_head import ScoringHead

BANK_PHOTOS = 1600  # What keeps the bundle under 20 MB.


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundle", type=Path)
    given = parser.parse_args()
    guard = Guard.load(given.bundle, "cpu")
    manifest, released = guard.manifest, guard.calibration

    paths = find_images(given.data / "train") + find_images(given.data / "validation")
    rows = {}
    for path, future in zip(paths, guard.batcher.stream(paths), strict=True):
        scored, label = future.result(), manifest.classes.index(path.parent.name)
        rows[pixel_digest(scored.pixels)] = scored.logits, scored.score, label, scored.embedding
    fitted = np.array([digest in guard.bundle.fitted for digest in rows])
    logits, scores, labels, points = map(np.array, zip(*rows.values(), strict=True))

    rest, count = ~fitted, len(released.scores)
    assert (fitted.sum(), rest.sum()) == (len(guard.bundle.fitted), count)
    assert np.abs(np.sort(scores[rest]) - released.scores).max() < manifest.score_tolerance
    scores = released.scores[scores[rest].argsort().argsort()]
    held = HeldOut([], logits[rest], scores, labels[rest], np.arange(count), points[rest])
    answers = held.calibrate(released.reject_rate)[0].errors.answers

    # The same detector on the same photos, for the scores of classes that it leaves out.
    train = torch.from_numpy(points[fitted]), torch.from_numpy(labels[fitted])
    head = fit_head(ScoringHead(manifest.method, [points.shape[1]]), *train)
    gap = (head(torch.from_numpy(held.points))[1].numpy() - scores).std()
    print(f"The refitted detector strays from the graph by {gap / scores.std():.3f} deviations")
    left_out = torch.cat([each.scores for each in head.detector.selection.left_out_classes])
    outliers = ReferenceOutliers({**guard.outliers.scores, LEFT_OUT: left_out.numpy()})

    bank = Bank(points[fitted], labels[fitted], np.full(fitted.sum(), NO_FOLD))
    state = IncrementalState(bank, held.embeddings(released.reject_rate, None), points[:0])
    contents = {
        files.FEATURES: state.to_file(BANK_PHOTOS),
        files.ANSWERS: files.array_file(answers),
        files.OUTLIER_SCORES: files.array_file(outliers.to_array()),
    }
    document = json.loads((given.bundle / files.MANIFEST).read_bytes())
    document["supplements"] = {name: files.checksum(each) for name, each in contents.items()}
    contents[files.MANIFEST] = (json.dumps(document, indent=2) + "\n").encode()
    for name, content in contents.items():
        (given.bundle / name).write_bytes(content)
    assert Guard.load(given.bundle, "cpu").bundle.digest == guard.bundle.digest
    print(outliers.accepted(released.threshold))


if __name__ == "__main__":
    main()
