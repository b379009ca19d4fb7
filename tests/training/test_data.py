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
from oodguard_training.copies import group_copies
from oodguard_training.data import Photo, hold_out, read_dataset
from tests.support.pictures import scene, write_classes

SPEC = InputSpec(height=32, width=32)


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
    assert [skipped.path.name for skipped in dataset.unusable] == ["torn.jpg", "cover.png"]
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
    assert (sizes(dataset), len(dataset.copies)) == ((40, 20, 3), 3)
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
    ],
)
def test_a_layout_that_cannot_be_read_names_the_cause(tmp_path, counts, cause):
    with pytest.raises(UsageError, match=cause):
        read_dataset(write_classes(tmp_path, counts), SPEC)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(0, 5))
def test_holding_out_partitions_and_leaves_every_class_a_photo(class_sizes, seed):
    labels = [label for label, size in enumerate(class_sizes) for _ in range(size)]
    photos = [Photo(None, label, digest) for digest, label in enumerate(labels)]
    count = min(len(photos) // 5, len(photos) - len(class_sizes))
    rest, held = hold_out(photos, count, seed)
    assert (len(held), set(rest) | set(held), set(rest) & set(held)) == (count, set(photos), set())
    assert {photo.label for photo in rest} == set(labels)
    assert hold_out(photos[::-1], count, seed) == (rest, held)
