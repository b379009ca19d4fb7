"""Messy folders: the audit on synthetic features, and whole fits on real photos."""

import csv
import random
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from benchmarks.messy import folders
from oodguard import Guard
from oodguard.calibration.neighbours import unit
from oodguard.errors import LetsInTooMuchError, UsageError
from oodguard.folders import find_images
from oodguard.images import InputSpec
from oodguard_training import fit
from oodguard_training.data.audit import audit
from oodguard_training.data.audit.junk import find_foreign
from oodguard_training.data.audit.labels import find_disagreements
from oodguard_training.data.dataset import read_dataset
from oodguard_training.data.splits import split
from oodguard_training.options import BundleConfig
from tests.support.pictures import scene, write_classes

SPEC = InputSpec(height=32, width=32)
TINY = {"backbone": "test_resnet.r160_in1k", "size": 64}


def features(labels, seed):
    generator = np.random.default_rng(seed)
    means = generator.normal(size=(labels.max() + 1, 128))
    return unit(means[labels] + 0.8 * generator.normal(size=(len(labels), 128)))


@settings(max_examples=15)
@given(st.integers(1, 6), st.booleans(), st.integers(0, 99))
def test_junk_is_found_whether_of_one_kind_or_many_and_a_small_class_is_not(
    classes, one_kind, seed
):
    labels = np.append(np.arange(240) % classes, [classes] * 8)
    kinds = classes + 1 + np.arange(10) * (not one_kind)
    points = features(np.append(labels, kinds), seed)
    labels = np.append(labels, np.arange(10) % classes)
    junk = find_foreign(points, labels, np.arange(258), np.zeros(258, bool))
    assert not junk[:248].any()
    assert junk[248:].sum() >= 9


def test_wrong_labels_are_found_even_where_a_burst_repeats_them():
    truth, groups = np.arange(100) % 4, np.arange(300) // 3
    points, labels = features(truth, 0)[groups], truth[groups]
    labels[:9] = (labels[:9] + 1) % 4
    found = [
        (row, label) for row, label, clear in find_disagreements(points, labels, groups) if clear
    ]
    assert sorted(found) == [(row, row // 3) for row in range(9)]


def audited(root, **options):
    config, dataset = BundleConfig(), read_dataset(root, SPEC, **options)
    found = audit(dataset, lambda photos: features(np.zeros(len(photos), int), 0), config)
    return found.apply(dataset, config)


def test_photos_taken_seconds_apart_stay_on_one_side(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(120):
        exif = Image.Exif()
        time = f"2026:05:01 10:{number // 3:02}:0{2 * (number % 3)}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
        scene(number).save(tmp_path / "a" / f"{number}.jpg", exif=exif)
    dataset = split(audited(tmp_path), BundleConfig())
    train, held = (
        {int(p.path.stem) // 3 for p in side} for side in (dataset.train, dataset.calibration)
    )
    assert (len(train), len(held), train & held) == (24, 16, set())


def test_a_val_split_that_shares_subfolders_with_train_does_not_set_gamma(tmp_path):
    items = {f"{side}/a/item{n}": 2 for side in ("train", "val") for n in range(30)}
    write_classes(tmp_path, items)
    dataset = split(audited(tmp_path), BundleConfig())
    sides = [
        {photo.path.parent.name for photo in side} for side in (dataset.train, dataset.calibration)
    ]
    assert sides[0].isdisjoint(sides[1])
    assert len(dataset.found("shares a group")) == 60
    with pytest.raises(UsageError, match=r"60 more, such as .* belong with training photos"):
        split(audited(tmp_path, train_is_seen=True), BundleConfig())


def test_few_groups_are_cross_validated_and_the_rate_is_called_approximate(tmp_path):
    for label, tint in (("a", (190, 70, 70)), ("b", (70, 190, 70))):
        for item in range(10):
            (folder := tmp_path / "photos" / label / f"item{item}").mkdir(parents=True)
            whole = scene(item + 50 * (label == "b"), (128, 128), tint)
            for view in range(5):
                whole.crop((6 * view, 0, 96 + 6 * view, 96)).save(folder / f"{view}.png")
    summary = fit(None, tmp_path / "photos", tmp_path / "out", **TINY)
    groups = summary.bundle.calibration.groups  # So small a network finds some items alike.
    assert (len(summary.dataset.train), 15 <= groups <= 20) == (100, True)
    assert f"approximate, cross-validated over {groups} groups" in "".join(summary.lines())
    fresh = [
        scene(seed, (128, 128), (190, 70, 70)).crop((0, 0, 96, 96)) for seed in range(100, 200)
    ]
    assert np.mean([each.rejected for each in Guard(summary.bundle).predict_many(fresh)]) <= 0.15


def test_a_fit_that_accepts_blank_frames_stops_and_names_them(tmp_path):
    data = write_classes(tmp_path / "photos", {"a": 40, "empty": 0})
    for level in range(0, 256, 8):
        Image.new("L", (64, 64), level).save(data / "empty" / f"{level}.png")
    with pytest.raises(
        LetsInTooMuchError, match=r"all but blank\. Look at: photos/empty/.*--force"
    ):
        fit(None, data, tmp_path / "out", **TINY)
    assert not (tmp_path / "out").exists()
    summary = fit(None, data, tmp_path / "out", force=True, **TINY)
    assert summary.outliers_accepted["blank"] > 0.5
    assert "Blank frames get through" in summary.report_path.read_text()


def test_real_bursts_with_junk_and_wrong_labels(real_photos, tmp_path):
    generator, flowers = random.Random(0), find_images(real_photos / "flowers")
    photos = folders.draw(real_photos / "clothing" / "train", 150, generator)
    data = folders.bursts(tmp_path / "photos", photos, generator)
    for number, path in enumerate(flowers[:18]):
        shutil.copy(path, data / photos[number][0] / f"=flower{number}.jpg")
    Image.new("RGB", (64, 64)).save(data / "hat" / "black.jpg")
    shutil.copy(
        find_images(real_photos / "clothing" / "test" / "shoes")[0], data / "pants" / "shoe.jpg"
    )

    summary = fit(None, data, tmp_path / "out", preset="fast")
    with summary.audit_path.open(encoding="utf-8-sig") as file:
        junk = [row["path"] for row in csv.DictReader(file) if row["finding"] == "junk"]
    assert sum("flower" in path or "black" in path for path in junk) >= max(18, len(junk) - 6)
    assert "In pants, looks like shoes" in summary.report_path.read_text()
    guard = Guard(summary.bundle)
    fresh = guard.predict_many(find_images(real_photos / "clothing" / "test")[::2])
    assert np.mean([verdict.rejected for verdict in fresh]) <= 0.15
    assert np.mean([verdict.rejected for verdict in guard.predict_many(flowers[30:])]) >= 0.95
