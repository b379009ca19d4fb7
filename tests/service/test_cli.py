import csv
import io
import json
import os
import subprocess
from pathlib import Path

import pytest

from oodguard import Guard
from tests.support.pictures import flat, scene
from tests.support.processes import COMMAND, environment, oodguard
from tests.support.toy import FITTED_PHOTO, write_toy_bundle


def test_jsonl_is_the_verdict_plus_the_path_as_given(toy_bundle, tmp_path):
    (tmp_path / "photos" / "été").mkdir(parents=True)
    (tmp_path / "photos" / "été" / "A B.PNG").write_bytes(flat(200))
    (tmp_path / "photos" / "notes.txt").write_text("not a photo")
    (tmp_path / "broken.jpg").write_bytes(b"")
    result = oodguard(
        "predict", toy_bundle, "./photos", "broken.jpg", "--format", "jsonl", cwd=tmp_path
    )
    good, bad = map(json.loads, result.stdout.splitlines())
    expected = Guard.load(toy_bundle).predict(flat(200)).model_dump()
    assert good == {"path": "./photos/été/A B.PNG", **expected}
    assert (bad["path"], bad["code"], result.returncode) == ("broken.jpg", "bad_image", 1)


def test_odd_entries_of_a_folder_are_each_reported(toy_bundle, tmp_path):
    for name in ("a.jp2", "b.ppm"):
        scene(0).save(tmp_path / name)
    (tmp_path / "b.ppm").rename(tmp_path / "b")
    (tmp_path / "c.jxl").write_bytes(b"\xff\x0a" + bytes(30))
    for name in ("d.jpg", "pipe"):
        os.mkfifo(tmp_path / name)
    for name in ("e.jpg", "loop"):
        (tmp_path / name).symlink_to(name)
    result = oodguard("predict", toy_bundle, tmp_path, "--format", "jsonl")
    errors = [json.loads(line)["error"] for line in result.stdout.splitlines()]
    causes = ["JPEG 2000", "Netpbm", "JPEG XL", "a pipe", "symbolic links"]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)


@pytest.mark.parametrize("images", [1, 200])
def test_a_full_stdout_is_one_line_of_error(toy_bundle, tmp_path, images):
    (tmp_path / "a.png").write_bytes(flat(9))
    command = [*COMMAND, "predict", toy_bundle, *[tmp_path / "a.png"] * images]
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment())
    assert result.returncode == 1
    assert result.stderr == b"Error: Input or output failed: No space left on device.\n"


def test_names_stay_text_in_csv_and_on_the_terminal(tmp_path):
    bundle = write_toy_bundle(tmp_path / "toy", classes=["=1+1", "b", "c"])
    name = '@x,"y"\n\x1b[31m.png'
    (tmp_path / name).write_bytes(flat(200))
    output = oodguard("predict", bundle, name, "--format", "csv", cwd=tmp_path).stdout
    [row] = csv.DictReader(io.StringIO(output))
    assert (row["label"], row["rejected"]) == ("'=1+1", "true")
    assert row["path"] == '\'@x,"y"\\n\\x1b[31m.png'
    table = oodguard("predict", bundle, name, cwd=tmp_path).stdout
    assert "\x1b" not in table
    assert table.splitlines()[1].startswith("REJECTED  =1+1")


def test_mistakes_end_in_one_line_that_names_the_cause(toy_bundle, tmp_path):
    for arguments, variables, cause in [
        (["predict", tmp_path, "x.jpg"], {}, "has no manifest.json"),
        (["serve", toy_bundle, "--device", "cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "CUDA is not"),
        (["serve", toy_bundle], {"OODGUARD_PORT": "many"}, "port"),
        (["recalibrate", "--reject-rate", "0.1"], {}, "OODGUARD_ADMIN_TOKEN"),
    ]:
        result = oodguard(*arguments, OODGUARD_STATE=str(tmp_path / arguments[0]), **variables)
        assert result.returncode != 0
        assert cause in result.stderr
        assert "Traceback" not in result.stderr


def test_recalibrate_finds_the_token_and_ignores_proxies(server):
    result = oodguard(
        *("recalibrate", "--url", server.url, "--state", server.state, "--reject-rate", "0.1"),
        HTTP_PROXY="http://127.0.0.1:1",
    )
    assert "10.00%" in result.stdout, result.stderr
    assert server.http.get("/threshold").json()["reject_rate"] == 0.1


def test_the_generated_token_is_sent_to_loopback_only(server):
    # The proxy is the test's own server, so nothing could leave the machine in any case.
    result = oodguard(
        *("recalibrate", "--url", "http://remote.invalid", "--state", server.state),
        *("--reject-rate", "0.1"),
        HTTP_PROXY=server.url,
    )
    assert "loopback only" in result.stderr


def test_a_folder_gives_the_same_threshold_as_uploading_its_files(server, tmp_path):
    for seed in range(20):
        scene(seed, (300, 200)).save(tmp_path / f"{seed}.jpg")
    files = [("images", path.read_bytes()) for path in tmp_path.iterdir()]
    form = {"reject_rate": 0.1, "dry_run": True}
    uploaded = server.admin("recalibrate", files=files, data=form).json()
    command = ["recalibrate", tmp_path, "--url", server.url, "--reject-rate", "0.1"]
    assert oodguard(*command, OODGUARD_ADMIN_TOKEN=server.token).returncode == 0
    assert server.http.get("/threshold").json()["threshold"] == uploaded["threshold"]

    FITTED_PHOTO.save(tmp_path / "seen before.bmp")
    refused = oodguard(*command, OODGUARD_ADMIN_TOKEN=server.token)
    assert (refused.returncode, "seen before.bmp" in refused.stderr) == (2, True)
