import io
import math
import ntpath
import sqlite3
import zipfile
from concurrent.futures import ThreadPoolExecutor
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
from tests.support.review import exported, kept, label, review_of, scores
from tests.support.toy import FINITE_GRAPH, FITTED_PHOTO, write_toy_bundle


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
    # The sample scores far above the calibration photos, as it would if it held other things.
    assert recalibrate(through=sample[-1]["id"]).json()["code"] == "lets_in_too_much"
    assert server.predict(flat(195)).json()["rejected"]
    change = recalibrate(through=sample[-1]["id"], force=True).json()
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


def test_no_pool_loses_a_label_to_discarding_trimming_or_a_swap(start_server, state, tmp_path):
    write_toy_bundle(tmp_path / "models" / "next", classes=["x", "y", "z"])
    options = ["--review-sample-rate=1", "--review-size=4", f"--models={tmp_path / 'models'}"]
    server = start_server("--review", *options, state=state)

    def discard(pool, **query):
        return server.as_admin("DELETE", f"/review/pools/{pool}", params=query)

    def send(levels, sample, rejects):
        server.predict_all(map(flat, levels))
        wait_until(lambda: list(map(scores, kept(server))) == [rejects, sample])

    first = [10, 11, 200, 201, 202, 203, 204, 205]
    send(first, sample=first[:4], rejects=first[2:])
    rejects, sample = kept(server)
    label(server, rejects, "snow")
    label(server, sample[:1], "red")
    labelled = [10, *first[2:]]

    # The pool is full of labelled images, so a newcomer is skipped, and that is said.
    server.predict(flat(206))
    wait_until(lambda: review_of(server)["skipped"] == 1)
    assert (review_of(server)["sample_full"], review_of(server)["rejects_full"]) == (True, True)

    server.as_admin("POST", "/model/swap", json={"bundle": "next"}).raise_for_status()
    second = [20, 21, 22, 23, 230, 231, 232, 233]
    send(second, sample=second[:4], rejects=second[4:])
    for pool in ("sample", "rejects", "labelled"):
        discard(pool).raise_for_status()
    assert kept(server) == ([], [])
    assert review_of(server)["hidden"] == {"images": 7, "labelled": 7}
    assert exported(server, hidden=True) == {"red": 1, "snow": 6}

    server.as_admin("POST", "/model/swap", json={"bundle": None}).raise_for_status()
    # What the other model's images displaced must not pass for a wholly labelled sample.
    assert kept(server)[1] == []
    send([10, 12, 200], sample=[10, 12, 200], rejects=first[2:])
    assert [image["label"] for image in kept(server)[1]] == ["red", None, "snow"]
    assert discard("sample").json() == {"images": 3}
    assert discard("rejects", keep_labelled=True).json() == {"images": 0}
    assert discard("labelled", expected_labelled=6).status_code == 409
    assert scores(review_of(server)["labelled"]) == labelled
    assert discard("labelled", expected_labelled=7).json() == {"images": 7}
    assert review_of(server)["labelled"] == []


def test_a_photo_has_one_label_and_a_class_one_spelling(start_server):
    server = start_server("--review", "--review-sample-rate=1", "--review-size=5")
    server.predict_all(map(flat, range(200, 205)))
    wait_until(lambda: len(kept(server)[1]) == 5)
    server.as_admin("DELETE", "/review/pools/sample")
    server.predict(flat(200))
    [drawn] = wait_until(lambda: kept(server)[1])
    one, two, three, four, five = sorted(kept(server)[0], key=lambda image: image["ood_score"])

    assert label(server, [one], "Wild  Flowe\u0301r").json()["label"] == "Wild Flowér"
    assert label(server, [two], "wild flowÉr ").json()["label"] == "Wild Flowér"
    assert kept(server)[1][0]["label"] == "Wild Flowér"
    assert label(server, [one, two], "wild flowér").json()["label"] == "wild flowér"
    assert label(server, [two, three], "bags/purses", replace=False).json()["images"] == 1
    label(server, [four], "RED")
    label(server, [five], "test")
    assert label(server, [five], "花" * 90).status_code == 422
    assert exported(server) == {"wild flowér": 2, "bags/purses": 1, "red": 1, "test": 1}
    assert exported(server, classes="known") == {"red": 1}
    assert exported(server, classes="new", label=["Bags/purses", "red"]) == {"bags/purses": 1}

    taken_back = server.as_admin("POST", "/review/unlabel", json={"ids": [drawn["id"]]})
    assert taken_back.json() == {"images": 1}
    assert scores(review_of(server)["labelled"]) == [201, 202, 203, 204]


def test_replicas_keep_one_pool_while_two_operators_label(start_server, postgres):
    options = ["--review", "--review-sample-rate=1", "--review-size=30"]
    state, own, foreign = postgres.new_database(), list(range(1, 31)), list(range(200, 220))
    with ThreadPoolExecutor(4) as pool:
        replicas = list(pool.map(lambda _: start_server(*options, state=state), range(2)))
        first, second = replicas
        first.predict_all(map(flat, own[:15]))
        second.predict_all(map(flat, own[15:]))
        wait_until(lambda: scores(kept(first)[1]) == own)
        list(pool.map(lambda replica: replica.predict_all(map(flat, foreign)), replicas))
        wait_until(lambda: scores(kept(second)[0]) == foreign)
        rejects, sample = kept(second)

        # Both label everything at once, in opposite orders, while more rejects push in.
        def work(replica, images, name):
            answers = [label(replica, [image], name, replace=False).json() for image in images]
            return sum(answer["images"] for answer in answers)

        flood = pool.submit(first.predict_all, map(flat, range(220, 230)))
        saved = pool.map(work, replicas, [rejects, rejects[::-1]], ["Snow", "snow"])
        assert sum(saved) == len(foreign)
        flood.result()
    wait_until(lambda: 229 in scores(kept(first)[0]))  # Or these could be written last.
    second.predict_all(map(flat, range(230, 256)))
    wait_until(lambda: 255 in scores(kept(first)[0]))
    assert len(kept(first)[0]) <= 30
    assert scores(review_of(first)["labelled"]) == foreign
    assert len({image["label"] for image in review_of(first)["labelled"]}) == 1
    assert list(exported(second).values()) == [len(foreign)]

    label(first, sample, "red")
    change = second.as_admin("POST", "/review/recalibrate", json={}).json()
    assert (change["n"], change["threshold"]) == (30, math.nextafter(30, math.inf))
    wait_until(lambda: first.predict(flat(31)).json()["rejected"])


def test_identical_embeddings_make_one_group():
    assert [sorted(group) for group in group_alike(dict.fromkeys(range(9), np.ones(3)))] == [
        list(range(9))
    ]


@given(st.text(st.characters(codec="utf-8"), max_size=300))
@example("..")
@example("a%2fb")
@example("../../x")
@example("C:\\x")
@example("nul.txt")
@example("__MACOSX")
@example("é" * 200)
def test_any_label_exports_as_one_visible_folder(name):
    folder = folder_name(name)
    assert PurePosixPath(folder).parts == PureWindowsPath(folder).parts == (folder,)
    assert not is_clutter(folder)
    assert not ntpath.isreserved(folder)
    assert len(folder.encode()) < 255
    if 0 < len(name.encode()) <= 60:
        assert label_of_folder(folder) == name


def test_ordinary_labels_export_as_they_are():
    names = ["t-shirt", "robe d'été", "100% wool", "v1.2"]
    assert list(map(folder_name, names)) == names
    assert label_of_folder("50%20off") == "50%20off"
