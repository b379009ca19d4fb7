import shutil
import unicodedata
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from oodguard.errors import UsageError
from oodguard.images import InputSpec
from oodguard_training.data import dataset as datasets
from oodguard_training.data.copies import group_copies
from oodguard_training.data.photos import Photo
from oodguard_training.data.sources import Entry
from oodguard_training.data.splits import NEVER_LEFT_OUT, group_folds, hold_out, split
from oodguard_training.options import BundleConfig
from tests.support.pictures import scene, write_classes

SPEC = InputSpec(height=32, width=32)


def read_dataset(root, spec, **options):
    return split(datasets.read_dataset(root, spec), BundleConfig(**options))


def photo(digest, label, group):
    return Photo(Entry(None, "train", ""), digest, None, 0, 0, None, group, label)


def sizes(dataset):
    return len(dataset.train), len(dataset.calibration), len(dataset.test)


def test_a_folder_as_people_keep_it(tmp_path, capsys):
    accented = unicodedata.normalize("NFD", "robe d'été")
    write_classes(tmp_path, {accented: 30, "train": 12, "rare": 1, "bus/2024/june": 5})
    (tmp_path / "empty").mkdir()
    (tmp_path / "train" / "loop").symlink_to(tmp_path / "train")
    scene(900).save(tmp_path / "train" / "IMG 1.JPG")
    scene(901).save(tmp_path / "train" / "no extension", "JPEG")
    scene(902).save(tmp_path / "cover.png")
    for clutter in (".DS_Store", "train/._1.png", "train/notes.txt", "train/Thumbs.db"):
        (tmp_path / clutter).write_bytes(b"\0\5\x16\7")
    (tmp_path / "train" / "torn.jpg").write_bytes(b"\xff\xd8\xff")

    dataset = read_dataset(tmp_path, SPEC)
    assert dataset.classes == ["bus", "rare", "robe d'été", "train"]
    assert sizes(dataset) == (31, 19, 0)
    assert {photo.label for photo in dataset.train} == {0, 1, 2, 3}
    assert [skipped.path.name for skipped in dataset.found("unusable")] == ["torn.jpg", "cover.png"]
    assert "torn.jpg" in capsys.readouterr().err


@pytest.mark.parametrize("val", ["val", "Validation"])
@pytest.mark.parametrize("wrapper", ["", "unzipped"])
def test_a_small_val_split_is_topped_up_to_a_fifth(tmp_path, val, wrapper):
    counts = {"train/a": 70, "train/b": 70, f"{val}/a": 10, "test/b": 7}
    write_classes(tmp_path / wrapper, counts)
    dataset = read_dataset(tmp_path, SPEC)
    assert (dataset.classes, sizes(dataset)) == (["a", "b"], (120, 30, 7))
    assert Counter(photo.path.parts[-3] for photo in dataset.calibration) == {val: 10, "train": 20}


def test_loose_photos_are_one_class(tmp_path):
    write_classes(tmp_path, {"parts": 30})
    assert read_dataset(tmp_path / "parts", SPEC).classes == ["parts"]


def test_copies_never_reach_another_split(tmp_path):
    write_classes(tmp_path, {"train/a": 40, "val/a": 20, "test/a": 3})
    original = tmp_path / "train" / "a" / "1.png"
    shutil.copy(original, tmp_path / "val" / "a" / "same.png")
    Image.open(original).save(tmp_path / "val" / "a" / "saved again.jpg", quality=85)
    Image.open(original).resize((192, 128)).save(tmp_path / "test" / "a" / "resized.png")
    dataset = read_dataset(tmp_path, SPEC)
    assert (sizes(dataset), len(dataset.found("copy"))) == ((40, 20, 3), 3)
    assert len(dataset.fitted) == 42


def test_photos_that_all_look_alike_are_not_taken_for_copies():
    noise = np.random.default_rng(0).integers(-2, 3, (200, 16, 16, 3))
    groups = group_copies(np.arange(200, dtype=np.uint64), (100 + noise).astype(np.uint8))
    assert len(set(groups)) == 200


@pytest.mark.parametrize(("rate", "needed"), [(0.05, 29), (0.01, 109)])
def test_too_few_images_says_exactly_how_many_are_needed(tmp_path, rate, needed):
    write_classes(tmp_path / "short", {"a": needed - 4, "b": 3})
    with pytest.raises(UsageError, match=f"at least {needed} are needed"):
        read_dataset(tmp_path / "short", SPEC, reject_rate=rate)
    write_classes(tmp_path / "enough", {"a": needed - 3, "b": 3})
    assert len(read_dataset(tmp_path / "enough", SPEC, reject_rate=rate).train) == 10


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({"a": 0}, "no images"),
        ({"train/a": 40, "val/b": 5}, "no readable training photo: b"),
        ({"val/a": 20, "test/a": 20}, "no `train` folder"),
        ({"train/a": 20, "dev/a": 20}, "a split or a class"),
        ({"train/a": 40, "test/a": 5, "b": 5}, "neither a split nor one of its classes: b"),
    ],
)
def test_a_layout_that_cannot_be_read_names_the_cause(tmp_path, counts, cause):
    with pytest.raises(UsageError, match=cause):
        read_dataset(write_classes(tmp_path, counts), SPEC)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(0, 5))
def test_holding_out_partitions_and_leaves_every_class_a_photo(class_sizes, seed):
    labels = [label for label, size in enumerate(class_sizes) for _ in range(size)]
    photos = [photo(digest, label, digest) for digest, label in enumerate(labels)]
    count = min(len(photos) // 5, len(photos) - len(class_sizes))
    rest, held = hold_out(photos, count, seed)
    assert (len(held), set(rest) | set(held), set(rest) & set(held)) == (count, set(photos), set())
    assert {photo.label for photo in rest} == set(labels)
    assert hold_out(photos[::-1], count, seed) == (rest, held)


GROUPED = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 15)), min_size=1, max_size=80)


@given(GROUPED, st.integers(0, 30), st.integers(0, 5))
def test_no_group_is_on_both_sides_and_no_class_is_emptied(pairs, count, seed):
    photos = [photo(digest, *pair) for digest, pair in enumerate(pairs)]
    rest, held = hold_out(photos, count, seed, most=40)
    assert {each.group for each in rest}.isdisjoint(each.group for each in held)
    assert {each.label for each in rest} == {label for label, _ in pairs}
    assert len(rest) + len(held) == len(photos)
    assert len(held) <= 40


@given(GROUPED, st.integers(2, 5))
def test_a_fold_holds_whole_groups_and_never_a_whole_class(pairs, count):
    labels, groups = np.array(pairs).T
    folds = group_folds(labels, groups, count)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert all(set(labels[folds != fold]) == set(labels) for fold in set(folds) - {NEVER_LEFT_OUT})


@pytest.mark.parametrize("beside", [{"test/a": 3}, {}])
def test_a_class_folder_beside_the_splits_is_trained_on(tmp_path, beside):
    dataset = read_dataset(write_classes(tmp_path, {"train/a": 40, "a": 10} | beside), SPEC)
    assert (dataset.classes, sizes(dataset)[:2], dataset.findings) == (["a"], (31, 19), [])


def test_under_two_labels_only_the_same_pixels_are_a_copy(tmp_path):
    write_classes(tmp_path, {"ok": 30, "stained": 0})
    for path in (tmp_path / "ok").iterdir():
        spotted = Image.open(path)
        spotted.paste((90, 60, 20), (40, 30, 44, 34))
        spotted.save(tmp_path / "stained" / path.name)
    shutil.copy(tmp_path / "ok" / "1.png", tmp_path / "stained" / "misfiled.png")
    dataset = read_dataset(tmp_path, SPEC)
    [conflict] = dataset.findings
    assert (conflict.kind, conflict.path.name) == ("label conflict", "misfiled.png")
    assert "ok/1.png, which is labelled ok" in conflict.reason
    assert sum(sizes(dataset)) == 60
    names = [{each.path.name for each in side} for side in (dataset.train, dataset.calibration)]
    assert names[0].isdisjoint(names[1])
