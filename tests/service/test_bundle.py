import json
import os
import shutil

import pytest

from oodguard.bundle import Bundle
from oodguard.errors import BundleError
from tests.support.toy import SCORES, write_toy_bundle


@pytest.fixture
def copy(toy_bundle, tmp_path):
    return shutil.copytree(toy_bundle, tmp_path / "toy")


@pytest.mark.parametrize("name", ["model.onnx", "calibration_scores.npy", "fitted_hashes.npy"])
def test_a_damaged_or_missing_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-1])
    with pytest.raises(BundleError, match=f"{name} does not match its checksum"):
        Bundle.open(copy)
    (copy / name).unlink()
    with pytest.raises(BundleError, match=f"{name} cannot be read"):
        Bundle.open(copy)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"format_version": 99}, "upgrade oodguard"),
        ({"classes": []}, "classes"),
        ({"checksums": {"../secret": "0"}}, "checksums"),
        ({"input": {"height": 16, "width": 16, "decoding": "other"}}, "decoding"),
        ({"calibration": {"threshold": 1.0, "reject_rate": 0.05, "n": 199}}, "recalibrate"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(copy, edit, cause):
    manifest = copy / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | edit))
    with pytest.raises(BundleError, match=cause):
        Bundle.open(copy)


def test_the_digest_follows_content_not_place_or_line_endings(toy_bundle, copy, tmp_path):
    manifest = copy / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert Bundle.open(copy).digest == Bundle.open(toy_bundle).digest
    other = write_toy_bundle(tmp_path / "other" / "toy", scores=SCORES + 1)
    assert Bundle.open(other).digest != Bundle.open(toy_bundle).digest


def test_an_unknown_name_lists_the_shipped_bundles():
    with pytest.raises(BundleError, match="clothing"):
        Bundle.open("no-such-bundle")


def test_a_bundle_is_replaced_only_when_asked_and_keeps_other_files(copy):
    (copy / "README.md").write_text("model card")
    with pytest.raises(BundleError, match="--overwrite"):
        write_toy_bundle(copy, scores=SCORES + 1)
    write_toy_bundle(copy, scores=SCORES + 1, overwrite=True)
    assert Bundle.open(copy).calibration.scores[0] == 2
    assert (copy / "README.md").read_text() == "model card"
    assert list(copy.parent.iterdir()) == [copy]


def test_a_folder_that_is_no_bundle_is_never_replaced(tmp_path):
    (tmp_path / "photo.jpg").write_text("precious")
    with pytest.raises(BundleError, match="not a bundle"):
        write_toy_bundle(tmp_path, overwrite=True)


@pytest.mark.parametrize(("failing", "call"), [("fsync", 2), ("rename", 1), ("replace", 1)])
def test_a_failed_write_leaves_the_old_bundle_and_nothing_else(copy, monkeypatch, failing, call):
    real, calls = getattr(os, failing), []

    def fail_once(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise OSError(28, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, failing, fail_once)
    with pytest.raises(BundleError, match="No space left"):
        write_toy_bundle(copy, scores=SCORES + 1, overwrite=True)
    assert Bundle.open(copy).calibration.scores[0] == 1
    assert list(copy.parent.iterdir()) == [copy]
