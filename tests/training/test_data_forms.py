"""Tables, metadata, zips and deep frames, on their way into the training commands."""

import shutil

import numpy as np
import pytest
from PIL import Image

from oodguard import Guard
from oodguard.errors import UsageError
from oodguard.images import InputSpec
from oodguard_training import fit
from oodguard_training.data.dataset import read_dataset
from oodguard_training.data.pools import list_pool
from oodguard_training.data.sources import read_held_out, read_layout
from oodguard_training.data.white_level import with_white_level
from oodguard_training.evaluate.run import evaluate
from tests.support.pictures import scene, write_classes
from tests.support.processes import ROOT

SPEC = InputSpec(height=32, width=32)
HUGGING_FACE = ROOT / "tests" / "fixtures" / "hugging-face"


def frame(seed, level=128, bits=12):
    return np.asarray(scene(seed, tint=[level] * 3).convert("L"), np.uint16) << (bits - 8)


def test_a_zipped_table_of_12_bit_frames_is_fitted_and_evaluated(tmp_path):
    (data := tmp_path / "frames").mkdir()
    rows = [
        (f"{n}.png", ("dim", "bright")[n % 2], "test" if n < 12 else "train", f"part {n // 4}")
        for n in range(132)
    ]
    for n, (name, *_) in enumerate(rows):
        Image.fromarray(frame(n, (80, 180)[n % 2])).save(data / name)
    (data / "torn.png").touch()
    lines = ["file_name,label,split,group", "torn.png,dim,train,", *map(",".join, rows)]
    (data / "metadata.csv").write_text("\n".join(lines))
    archive = shutil.make_archive(str(data), "zip", data)
    noise = np.random.default_rng(0).integers(0, 256, (12, 48, 48, 3), np.uint8)
    (tmp_path / "noise").mkdir()
    for n, pixels in enumerate(noise):
        Image.fromarray(pixels).save(tmp_path / "noise" / f"{n}.png")
    outliers = shutil.make_archive(str(tmp_path / "noise"), "zip", tmp_path, "noise")

    tiny = {"backbone": "test_resnet.r160_in1k", "size": 64, "exact": True}
    summary = fit(None, archive, tmp_path / "out", outliers=outliers, **tiny)
    dataset, guard = summary.dataset, Guard.load(tmp_path / "out")
    assert (dataset.classes, len(dataset.test)) == (["bright", "dim"], 12)
    parts = {(photo.entry.group, photo.group) for photo in dataset.train + dataset.calibration}
    assert len(parts) == len(dict(parts)) == 30
    assert guard.manifest.input.white_level == 4095
    assert guard.predict(frame(999, 180)).label == "bright"
    assert guard.predict(np.zeros((48, 48), np.uint16)).rejected
    assert f"{archive}/torn.png,dim,unusable" in summary.audit_path.read_text()

    result = evaluate(tmp_path / "out", data / "metadata.csv", [outliers])
    assert (result.id.images, result.id.accuracy.value, result.sets_in_mean) == (12, 1, ("noise",))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_the_white_level_is_learnt_despite_hot_pixels_and_a_stray_file(tmp_path, bits):
    for n in range(20):
        samples = np.tile(frame(n, bits=bits if n else 16), (2, 2))
        samples[0, 0] = 65_535
        Image.fromarray(samples).save(tmp_path / f"{n}.{'png' if n % 2 else 'tif'}")
    assert with_white_level(SPEC, tmp_path).white_level == 2**bits - 1
    assert with_white_level(SPEC, tmp_path, 3000).white_level == 3000


def test_parquet_serves_as_data_as_calibration_and_as_outliers(tmp_path):
    entries, unlabelled = read_layout(HUGGING_FACE)
    assert ([entry.split for entry in entries], len(unlabelled)) == (["train"] * 4 + ["val"] * 2, 1)
    held = read_held_out(HUGGING_FACE, {"red", "green", "blue"})
    assert [entry.class_name for entry in held] == ["green", "blue"]
    with pytest.raises(UsageError, match="lacks: blue"):
        read_held_out(HUGGING_FACE, {"red", "green"})
    (tmp_path / "skip.txt").write_text("red")
    (tmp_path / "adopt.txt").write_text("leaf\\green")
    pool = list_pool([HUGGING_FACE], tmp_path / "skip.txt", tmp_path / "adopt.txt", tmp_path)
    assert (len(pool.outliers), [entry.class_name for entry in pool.adopted]) == (3, ["leaf"] * 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train/metadata.csv", "file_name,breed\n1.png,a\n2.png,b\n3.png,a"),
        ("labels.csv", "id,breed\n1,a\n2,b\n3,a"),
        ("annotations.json", '{"train/1.png": 0, "train/2.png": 1}'),
    ],
)
def test_photos_whose_labels_went_unread_do_not_become_one_class(tmp_path, name, text):
    write_classes(tmp_path, {"train": 3})
    (tmp_path / "notes.txt").write_text("Taken on 1 May.")
    assert len(read_layout(tmp_path)[0]) == 3
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=f"would be one class, but .*{name}"):
        read_layout(tmp_path)


def test_metadata_with_no_labels_leaves_the_classes_to_the_folders(tmp_path):
    write_classes(tmp_path, {"a": 1, "b": 1})
    (tmp_path / "metadata.csv").write_text("file_name,text,group\na/1.png,A cat.,x\ngone.png,,")
    assert [(e.class_name, e.group) for e in read_layout(tmp_path)[0]] == [("a", "x"), ("b", "")]


def test_classes_that_differ_only_in_case_are_questioned(tmp_path):
    write_classes(tmp_path, {"train/Cat": 2, "train/cat": 2})
    with pytest.raises(UsageError, match="'Cat' and 'cat'"):
        read_dataset(tmp_path, SPEC)
    assert read_dataset(tmp_path, SPEC, case_sensitive=True).classes == ["Cat", "cat"]
