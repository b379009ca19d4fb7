import io
import math
import sqlite3
import zipfile
from contextlib import closing
from pathlib import PurePosixPath, PureWindowsPath

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from oodguard.class_folders import folder_name, label_of_folder
from oodguard.folders import is_clutter
from oodguard.server.serving.review.groups import group_alike
from tests.support.pictures import encode, flat
from tests.support.processes import wait_until
from tests.support.toy import FINITE_GRAPH, FITTED_PHOTO, write_toy_bundle


def kept(server):
    review = server.as_admin("GET", "/review").json()
    return [image for group in review["rejects"] for image in group], review["sample"]


def scores(images):
    return sorted(image["ood_score"] for image in images)


def label(server, images, name):
    body = {"ids": [image["id"] for image in images], "label": name}
    return server.as_admin("POST", "/review/labels", json=body)


def stored_images(server):
    with closing(sqlite3.connect(server.state / "state.sqlite3")) as database:
        return database.execute("SELECT count(*) FROM oodguard_kept_images").fetchone()[0]


def test_review_is_off_by_default_and_always_behind_the_token(server):
    server.predict(flat(250))
    assert "--review" in server.as_admin("GET", "/review").json()["error"]
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(m, path) for path in paths if path.startswith("/review") for m in paths[path]]
    assert len(routes) == 7
    for method, path in routes:
        url = path.format(image_id=1, pool="sample")
        assert server.http.request(method, url).status_code == 401
    assert stored_images(server) == 0


def test_only_a_wholly_labelled_sample_sets_gamma(start_server, state):
    server = start_server("--review", "--review-sample-rate=1", state=state)
    own, foreign = [*range(161, 199), 220], [240, 241, 242]
    server.predict_all([*map(flat, [*own, *foreign, 161]), encode(FITTED_PHOTO)])
    wait_until(lambda: len(kept(server)[1]) == 43)
    sample = kept(server)[1]

    def recalibrate(**body):
        return server.as_admin("POST", "/review/recalibrate", json=body)

    label(server, [image for image in sample if not image["rejected"]], " RED")
    assert "12 of the 43 images" in recalibrate().json()["error"]
    label(server, [image for image in sample if image["rejected"]], "red")
    label(server, [image for image in sample if image["ood_score"] in foreign[:2]], "snow")
    label(server, [image for image in sample if image["ood_score"] == foreign[2]], None)

    server.predict(flat(255))
    wait_until(lambda: len(kept(server)[1]) == 44)
    assert recalibrate().status_code == 422
    change = recalibrate(through=sample[-1]["id"]).json()
    assert (change["n"], change["threshold"]) == (39, math.nextafter(198, math.inf))
    assert not server.predict(flat(195)).json()["rejected"]

    for classes, expected in [("all", {"red", "snow"}), ("new", {"snow"}), ("none", {"outliers"})]:
        content = server.as_admin("GET", "/review/export", params={"classes": classes}).content
        archive = zipfile.ZipFile(io.BytesIO(content))
        assert {name.split("/")[0] for name in archive.namelist()} == expected
    assert server.predict(archive.read(archive.namelist()[0])).json()["ood_score"] == foreign[2]


def test_rejects_are_bounded_in_number_and_age_and_never_set_gamma(start_server):
    server = start_server("--review", "--review-sample-rate=0", "--review-size=25")
    server.predict_all(map(flat, [5, 200, 200]))
    label(server, wait_until(lambda: kept(server)[0]), "red").raise_for_status()
    server.predict_all(map(flat, range(201, 231)))
    wait_until(lambda: scores(kept(server)[0]) == [200, *range(207, 231)])
    label(server, kept(server)[0], "red").raise_for_status()
    refusal = server.as_admin("POST", "/review/recalibrate", json={}).json()
    assert "there are 0" in refusal["error"]
    assert label(server, kept(server)[0], "a\0b").status_code == 422
    assert server.as_admin("DELETE", "/review/pools/rejects").json() == {"images": 25}

    brief = start_server("--review", f"--review-days={1 / 86_400}")
    brief.predict(flat(250))
    wait_until(lambda: stored_images(brief) == 1)
    wait_until(lambda: stored_images(brief) == 0)


def test_a_full_sample_takes_no_newcomers_and_rejects_group_by_embedding(start_server, tmp_path):
    bundle = write_toy_bundle(tmp_path / "toy", graph=FINITE_GRAPH)
    server = start_server("--review", "--review-sample-rate=1", "--review-size=8", bundle=bundle)
    server.predict_all(map(flat, range(1, 13)))
    wait_until(lambda: scores(kept(server)[1]) == list(range(1, 9)))
    # All have the same logits; only the embedding sees which half is dark.
    for level in range(4):
        pixels = np.full((16, 16, 3), 255, np.uint8)
        pixels[:8] = 150 + level
        for name, image in [("top", pixels), ("bottom", pixels[::-1])]:
            server.http.post("/predict", files={"image": (name, encode(Image.fromarray(image)))})
    wait_until(lambda: len(kept(server)[0]) == 8)
    groups = server.as_admin("GET", "/review").json()["rejects"]
    assert sorted([image["name"] for image in g] for g in groups) == [["bottom"] * 4, ["top"] * 4]
    assert scores(kept(server)[1]) == list(range(1, 9))


def test_identical_embeddings_make_one_group():
    assert [sorted(group) for group in group_alike(dict.fromkeys(range(9), np.ones(3)))] == [
        list(range(9))
    ]


@given(st.text(st.characters(codec="utf-8"), max_size=300))
@example("..")
@example("../../x")
@example("C:\\x")
@example("nul.txt")
@example("__MACOSX")
@example("é" * 200)
def test_any_label_exports_as_one_visible_folder(name):
    folder = folder_name(name)
    assert PurePosixPath(folder).parts == PureWindowsPath(folder).parts == (folder,)
    assert not is_clutter(folder)
    assert not PureWindowsPath(folder).is_reserved()
    assert len(folder.encode()) < 255


def test_ordinary_labels_export_as_they_are():
    names = ["t-shirt", "robe d'été", "100% wool", "v1.2"]
    assert list(map(folder_name, names)) == names
