"""A toy bundle that can be taught. A kind of photo is a profile of brightness down the rows.

The score is the mean brightness, which is alike in all kinds, so only a lesson tells them apart.
"""

import json

import numpy as np

from oodguard.bundle import files
from oodguard.calibration.embeddings import NO_FOLD, Bank, HeldOutEmbeddings
from oodguard.calibration.neighbours import unit
from oodguard.calibration.packed import pack
from tests.support.pictures import encode
from tests.support.toy import CLASSES, FINITE_GRAPH, write_toy_bundle

KINDS = [*CLASSES, "sock", "glove"]
PROFILES = np.random.default_rng(0).normal(0, 25, (len(KINDS), 16))
PROFILES -= PROFILES.mean(1, keepdims=True)


def pixels(kind, count, seed, brightness=120):
    generator, number = np.random.default_rng([seed, KINDS.index(kind)]), KINDS.index(kind)
    rows = PROFILES[number] + generator.normal(0, 9, (count, 16))
    rows += generator.normal(brightness, 5, (count, 1))
    tinted = rows[:, :, None, None] + 12 * np.eye(3)[number % 3] + np.zeros((16, 3))
    return tinted.clip(0, 255).astype(np.uint8)


def familiar(each, seed, **options):
    return np.concatenate([pixels(kind, each, seed, **options) for kind in CLASSES])


def uploads(images, prefix="photo"):
    return [("images", (f"{prefix}-{at}.png", encode(image))) for at, image in enumerate(images)]


def write_folder(folder, images):
    folder.mkdir(parents=True)
    for _, (name, content) in uploads(images):
        (folder / name).write_bytes(content)
    return folder


def outputs(images):
    """The graph's embeddings and scores."""
    return unit(images.mean((2, 3))), images.mean((1, 2, 3))


def embeddings(train, held_points):
    labels = np.repeat(np.arange(3), len(train) // 3)
    bank = Bank(outputs(train)[0], labels, np.full(len(train), NO_FOLD))
    rows = np.arange(len(held_points))
    return bank, HeldOutEmbeddings(held_points, np.full(len(rows), NO_FOLD), rows, rows[:0])


def write_teachable_bundle(path, seed=0, classes=CLASSES):
    points, scores = outputs(familiar(70, seed + 1))
    bank, held_out = embeddings(familiar(100, seed), points[scores.argsort()])
    write_toy_bundle(path, classes, scores, graph=FINITE_GRAPH)
    content = pack(bank.to_arrays() | held_out.to_arrays())
    (path / files.FEATURES).write_bytes(content)
    manifest = json.loads((path / files.MANIFEST).read_text())
    manifest["checksums"][files.FEATURES] = files.checksum(content)
    (path / files.MANIFEST).write_text(json.dumps(manifest))
    return path
