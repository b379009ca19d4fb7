"""The shipped model and the decoder on real photos."""

import shutil

import numpy as np
import pytest
from PIL import Image

from oodguard import Guard
from oodguard.folders import find_images
from oodguard.images import decode
from oodguard_training.fitting.add_class import add_class
from tests.support.pictures import encode, scene
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def guard():
    return Guard.load("clothing")


def test_it_is_small_holds_no_path_and_rejects_a_synthetic_scene(guard):
    contents = [path.read_bytes() for path in guard.bundle.path.iterdir()]
    assert sum(map(len, contents)) <= 20_000_000
    assert not any(b"site-packages" in content or b"/home/" in content for content in contents)
    assert guard.predict(scene(0)).rejected


def test_a_state_of_the_first_release_keeps_its_threshold_and_can_be_taught(start_server, tmp_path):
    (tmp_path / "state").mkdir()
    shutil.copy(ROOT / "tests/fixtures/format-1-clothing.sqlite3", tmp_path / "state/state.sqlite3")
    server = start_server(bundle="clothing")
    live = server.http.get("/threshold").json()
    assert (live["revision"], live["threshold"]) == (2, 1.0439327955245974)
    files = [("images", encode(scene(seed))) for seed in range(3)]
    taught = server.as_admin("POST", "/teach", files=files).json()
    assert (taught["revision"], taught["reject_rate"]) == (3, 0.1)
    assert server.predict(encode(scene(9))).json()["taught_example"]
    assert server.admin("recalibrate", json={"max_error": 0.05}).json()["min_confidence"] > 0


def test_it_takes_a_new_class(real_photos, tmp_path):
    paths = find_images(real_photos / "flowers")
    (tmp_path / "flower").mkdir()
    for path in paths[::3]:
        shutil.copy(path, tmp_path / "flower")
    more = Guard(add_class("clothing", tmp_path / "flower", tmp_path / "more").bundle)
    verdicts = more.predict_many(paths[1::3])
    assert np.mean([v.label == "flower" and not v.rejected for v in verdicts]) > 0.8


def test_accuracy_and_reject_rate_on_the_test_split(guard, real_photos):
    paths = find_images(real_photos / "clothing" / "test")
    verdicts = list(guard.predict_many(paths))
    assert np.mean([v.label == p.parent.name for v, p in zip(verdicts, paths, strict=True)]) >= 0.88
    low, high = guard.calibration.interval()
    assert low <= np.mean([verdict.rejected for verdict in verdicts]) <= high


def test_flowers_are_rejected(guard, real_photos):
    verdicts = guard.predict_many(find_images(real_photos / "flowers"))
    assert np.mean([not verdict.rejected for verdict in verdicts]) <= 0.02


def test_every_format_file_is_served_with_the_python_score(guard, real_photos, start_server):
    server, paths = start_server(bundle="clothing"), find_images(real_photos / "formats")
    assert len(paths) >= 169
    served = [server.predict(path.read_bytes()).json()["ood_score"] for path in paths]
    batched = [verdict.ood_score for verdict in guard.predict_many(paths)]
    assert served == pytest.approx(batched, abs=guard.manifest.score_tolerance)


def test_camera_orientations_all_come_out_upright(guard, real_photos):
    paths = find_images(real_photos / "formats" / "exif-orientation")
    pixels = np.array([decode(path, guard.manifest.input) for path in paths], float)
    assert np.abs(pixels - pixels[0]).mean(axis=(1, 2, 3)).max() < 3


def test_a_lossless_copy_of_a_photo_gets_its_score(guard, real_photos):
    for path in find_images(real_photos / "clothing" / "test")[::60]:
        twin = encode(Image.open(path).convert("RGBA"), "TIFF")
        assert guard.predict(twin).ood_score == guard.predict(path).ood_score
