import csv
import io
import json
import os
import shutil
import stat
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from oodguard.errors import UsageError
from oodguard.folders import default_cache
from oodguard.server.serving.review.export import zipped
from oodguard.sources import find_photos, list_photos, shown_path, unpacking
from tests.support.pictures import encode, flat, scene
from tests.support.processes import ROOT, oodguard

HUGGING_FACE = ROOT / "tests" / "fixtures" / "hugging-face"
ROWS = [("img/a b.png", "café", "train", "p1"), ("img/c,d.png", "dog", "val", "")]


def said(source, **options):
    return [(p.name, p.label, p.split, p.group) for p in list_photos(source, **options).photos]


def write_zip(path, members, **options):
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "img").mkdir()
    for name, *_ in ROWS:
        (tmp_path / name).write_bytes(flat(9))
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        'path,label,split,group\nimg/a b.png,café,train,p1\n"img/c,d.png",dog,val,',
        "\ufeffsep=;\r\nFile Name;Class;Split;Group;\r\nimg\\a b.png;café ;Train;P1;\r\n;;;;\r\n"
        "img\\c,d.png;dog;Validation\r\nTotal;2\r\n",
        "Photo,,\r\r\tgroup\tlabel\tsplit\timage\r0\tp1\tcafe\u0301\ttrain\t./img/a b.png\r"
        "\tgroup\tlabel\tsplit\timage\r1\t\tdog\tdev\timg/c,d.png\r",
        'path, label, split, group, note\nimg/a b.png, café, train, p1, "two\nlines"\n'
        'img/a b.png, café, train, p1\n"img/c,d.png", dog, val',
    ],
    ids=["plain", "excel", "title, tabs and two headers", "typed, with a repeated row"],
)
def test_a_csv_says_the_same_however_it_was_saved(folder, text):
    (folder / "labels.csv").write_bytes(text.encode())
    assert said(folder / "labels.csv") == ROWS


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_metadata_labels_the_photos_beside_it_and_folders_give_the_split(tmp_path, name):
    for split, label in (("train", 7), ("validation", 8)):
        (place := tmp_path / split).mkdir()
        for image in ("1.png", "2.png"):
            (place / image).write_bytes(flat(9))
        record = {"file_name": "1.png", "label": label}
        if name.endswith("parquet"):
            pq.write_table(pa.Table.from_pylist([record]), place / name)
        else:
            as_csv = f"file_name,label\n1.png,{label}\n"
            (place / name).write_text(as_csv if name.endswith("csv") else json.dumps(record))
    assert said(tmp_path) == [
        ("train/1.png", "7", "train", ""),
        ("train/2.png", "", "train", ""),
        ("validation/1.png", "8", "val", ""),
        ("validation/2.png", "", "val", ""),
    ]
    (tmp_path / "train" / name).write_bytes(b"\xff")
    assert len(find_photos(tmp_path)) == 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"img/a b.png,cat\n", "no column of paths"),
        (b"path,label,label\n", "two columns called label"),
        (b"path,label\n", "no images"),
        ("path,label\nimg/a b.png,café\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("path,label\n".encode("utf-16"), "CSV UTF-8"),
        (b"path,label\nimg/c,d.png,dog\n", "line 2 has more cells"),
        (b'path,label\nimg/a b.png,"cat\nb.png,dog\n', "quote left open"),
        (b"path,label,split\nimg/a b.png,cat,tarin\n", "line 2: the split 'tarin'"),
        (b"path,label\nimg/a b.png,#N/A\n", "line 2: the label is '#N/A'"),
        (b"path,label\n,cat\n", "line 2 has no path"),
        (b"path,label\nimg/a b.png,cat\nimg/a b.png,dog\n", "line 3 gives .* another label"),
        (b"path,label\na b.png,cat\n", "relative to the table's folder"),
        (b"path,label\n" + b"x" * 200_000, "line 2: field larger"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_doubtful_csv_is_refused_with_its_line(folder, content, cause):
    (folder / "labels.csv").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        list_photos(folder / "labels.csv")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"path": "img/a b.png", "label": ["cat", "dog"]}', "one class"),
        ("a.jsonl", '[{"path": "img/a b.png"}]', "line 1 is not a JSON object"),
        ("a.xlsx", "", "Save it as CSV"),
        ("a.tar.gz", "", "Unpack it"),
        ("a.zip", "PK", "cut short or damaged"),
        ("a.parquet", "version of a Git LFS pointer", "cannot be read as Parquet"),
    ],
)
def test_other_files_are_refused_with_the_way_round(folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(UsageError, match=cause):
        list_photos(folder / name)


def test_hugging_face_parquet_gives_class_names_and_splits():
    listed = list_photos(HUGGING_FACE)
    assert [(photo.split, photo.label) for photo in listed.photos] == [
        ("test", ""),
        *(("train", label) for label in ("blue", "red", "green", "red")),
        *(("val", label) for label in ("green", "blue")),
    ]
    for photo in listed.photos[1:]:
        brightest = np.argmax(Image.open(photo.path).getpixel((0, 0)))
        assert ["red", "green", "blue"][brightest] == photo.label
    assert [photo.label for photo in listed.held_out("val").photos] == ["green", "blue"]
    assert shown_path(listed.photos[1].path).parent.name == "train-00000-of-00001.parquet"


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    shutil.copytree(HUGGING_FACE / "data", tmp_path / "data")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match="make install EXTRAS=parquet"):
        list_photos(tmp_path)


def test_a_zip_of_a_folder_reads_as_the_folder_does(tmp_path, program):
    for name in ("train/été/1.png", "test/été/2.png", "__MACOSX/train/._1.png"):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True)
        path.write_bytes(flat(9))
    (tmp_path / "photos" / "link.png").symlink_to(path)
    subprocess.run([program("zip"), "-qry", "all.zip", "photos"], cwd=tmp_path, check=True)
    assert [name for name, *_ in said(tmp_path / "all.zip")] == [
        "test/été/2.png",
        "train/été/1.png",
    ]
    assert said(tmp_path / "all.zip" / "test") == [("été/2.png", "", "", "")]


def test_a_table_in_a_zip_is_read_and_named_in_errors(tmp_path):
    members = {"a.png": flat(9), "good.csv": "path,label\na.png,cat", "bad.csv": "path,label\n,cat"}
    archive = write_zip(tmp_path / "a.zip", members)
    assert said(archive / "good.csv") == [("a.png", "cat", "", "")]
    with pytest.raises(UsageError, match=r"a\.zip.bad\.csv, line 2"):
        list_photos(archive / "bad.csv")


def test_a_review_export_of_one_class_keeps_its_name(tmp_path):
    (tmp_path / "export.zip").write_bytes(b"".join(zipped([("A%2FB/1.png", flat(9))])))
    listed = list_photos(tmp_path / "export.zip")
    assert [(listed.class_of(p), p.path.read_bytes()) for p in listed.photos] == [("A/B", flat(9))]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"../../../../out.png": b"x"}, "leads out"),
        ({"a\\..\\..\\out.png": b"x"}, "leads out"),
        ({"a.png": b"x", "a.png/b.png": b"x"}, "twice"),
        ({"a/" * 40 + "b.png": b"x"}, "folders deep"),
        ({"a" * 300 + ".png": b"x"}, "cannot be unpacked"),
        ({"metadata.csv": "path,label\n../../lock,a", "a.png": b"x"}, "outside the zip"),
        ({"a.png": bytes(3_000_000)}, "more than the limit"),
        ({f"{n}/a.png": b"" for n in range(900)}, "more than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_zip_stays_within_its_folder_and_its_size(tmp_path, monkeypatch, members, cause):
    monkeypatch.setattr(unpacking, "SPARE_BYTES", 1_000_000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(UsageError, match=cause):
        list_photos(write_zip(tmp_path / "a.zip", members, compression=zipfile.ZIP_DEFLATED))
    assert not list(tmp_path.rglob("out.png"))


def test_parquet_stays_within_its_folder_and_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "SPARE_BYTES", 1_000_000)
    image = {"bytes": flat(9) + bytes(100_000), "path": "../../out.png"}
    for count in (1, 100):
        pq.write_table(pa.table({"img": [image] * count}), tmp_path / f"{count}.parquet")
    [path] = find_photos(tmp_path / "1.parquet")
    assert path.resolve().is_relative_to(default_cache())
    with pytest.raises(UsageError, match="more than the limit"):
        list_photos(tmp_path / "100.parquet")


def test_predict_names_photos_as_the_user_knows_them_and_leaves_none_behind(toy_bundle, folder):
    write_zip(folder / "a.zip", {"/cat/1.png": flat(200), "dog\\2.png": flat(100)})
    (folder / "a.csv").write_text("path\nimg/a b.png\nimg/gone.png\n")
    unpacked = folder / "cache" / "oodguard" / "unpacked"
    (unpacked / "process-killed").mkdir(parents=True)
    options = {"cwd": folder, "XDG_CACHE_HOME": str(folder / "cache")}
    result = oodguard("predict", toy_bundle, "a.zip", "a.csv", "--format", "csv", **options)
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [(row["path"], row["ood_score"], bool(row["error"])) for row in rows] == [
        ("a.zip/cat/1.png", "200.0", False),
        ("a.zip/dog/2.png", "100.0", False),
        ("img/a b.png", "9.0", False),
        ("img/gone.png", "", True),
    ]
    assert not list(unpacked.glob("process-*"))
    assert os.name != "posix" or stat.S_IMODE(unpacked.parent.stat().st_mode) == 0o700


def test_recalibrate_takes_the_labels_and_groups_of_a_tables_val_rows(server, tmp_path):
    lines = ["path,label,split,group", "unread.png,red,train,"]
    for n in range(80):
        (tmp_path / f"{n}.png").write_bytes(encode(scene(n, tint=(220, 60, 60))))
        lines.append(f"{n}.png,red,val,{n // 2}")
    (tmp_path / "a.csv").write_text("\n".join(lines))
    options = ["--url", server.url, "--state", server.state, "--max-error", "0.5"]
    result = oodguard("recalibrate", tmp_path / "a.csv", *options)
    assert "from 80 images" in result.stdout, result.stderr
    assert "from 40 groups" in result.stdout
    assert "Uncertain    0%" in result.stdout
