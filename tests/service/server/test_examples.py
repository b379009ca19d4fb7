"""The nearest training photos and the queue, on a toy whose embedding is its rows' means."""

import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from scipy.spatial.distance import cdist

from oodguard.server.serving.review.clusters import RecentTraffic
from tests.support.console import MARKUP, choose, give_secret, label_selected, show_pool
from tests.support.pictures import encode, flat
from tests.support.processes import oodguard, wait_until
from tests.support.review import kept, label, review_of, scores
from tests.support.toy import FINITE_GRAPH, write_toy_bundle

ROWS = np.random.default_rng(0).integers(20, 160, (160, 16))


def striped(rows):
    return encode(np.broadcast_to(np.uint8(rows)[:, None, None], (16, 16, 3)).copy())


@pytest.fixture
def examples(tmp_path):
    folder = tmp_path / "photos/train/red"
    folder.mkdir(parents=True)
    for index, rows in enumerate(ROWS[:20]):
        (folder / f"{index}{MARKUP}.png").write_bytes(striped(rows))
    (folder / "torn.png").write_bytes(b"torn")
    return tmp_path / "photos"


def toy(path, fitted):
    return write_toy_bundle(path, graph=FINITE_GRAPH, fitted=map(striped, fitted), bank=fitted)


def test_the_nearest_photos_are_fitted_ones_and_follow_a_swap(start_server, examples, tmp_path):
    toy(tmp_path / "models/next", ROWS[10:20])
    options = [f"--examples={examples}", f"--models={tmp_path / 'models'}"]
    server = start_server(*options, bundle=toy(tmp_path / "toy", ROWS[:10]))
    query = ROWS[30] + 95

    def nearest():
        def ask():
            return server.as_admin("POST", "/examples/nearest?count=3", content=striped(query))

        wait_until(lambda: ask().status_code != 503)
        return ask().json()["nearest"]

    for first, bundle in [(0, None), (10, "next"), (0, None)]:
        server.as_admin("POST", "/model/swap", json={"bundle": bundle}).raise_for_status()
        cosines = 1 - cdist([query], ROWS[first : first + 10], "cosine")[0]
        best, found = np.argsort(-cosines)[:3], nearest()
        assert [each["name"] for each in found] == [
            f"train/red/{i}{MARKUP}.png" for i in first + best
        ]
        assert [each["similarity"] for each in found] == pytest.approx(cosines[best], abs=1e-5)
    picture = Image.open(io.BytesIO(base64.b64decode(found[0]["thumbnail"].partition(",")[2])))
    assert np.asarray(picture).mean((1, 2)) == pytest.approx(ROWS[best[0]], abs=8)
    assert found[0]["label"] == "red"

    (examples / found[0]["name"]).write_bytes(flat(1))
    assert nearest() == found[1:]
    assert server.http.post("/examples/nearest", content=flat(9)).status_code == 401
    assert server.http.get("/examples/nearest/1").status_code == 401
    assert server.as_admin("POST", "/examples/nearest", content=b"torn").status_code == 415
    assert server.http.get("/traffic").json()["images"] == 0
    assert "examples" in oodguard("serve", f"--examples={tmp_path / 'none'}").stderr


@pytest.mark.parametrize("source", ["photos.zip/train", "labels.csv"])
def test_examples_may_be_a_zip_or_a_table(start_server, examples, tmp_path, source):
    shutil.make_archive(tmp_path / "photos", "zip", examples)
    rows = [f"photos/train/red/{index}{MARKUP}.png,red" for index in range(20)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    server = start_server(f"--examples={tmp_path / source}", bundle=toy(tmp_path / "toy", ROWS[:9]))

    def ask():
        return server.as_admin("POST", "/examples/nearest", content=striped(ROWS[3]))

    wait_until(lambda: ask().status_code != 503)
    nearest = ask().json()["nearest"][0]
    assert (nearest["name"].endswith(f"red/3{MARKUP}.png"), nearest["label"]) == (True, "red")


def test_the_queue_is_bounded_and_apart_from_the_sample(start_server, state, tmp_path):
    options = ["--review", "--review-sample-rate=1", "--review-size=60", "--review-queue-size=10"]
    server = start_server(*options, state=state, bundle=toy(tmp_path / "toy", ROWS[:100]))

    def queue(reason):
        return [image for image in review_of(server)["queue"] if image["reason"] == reason]

    def send(images, *, last):
        """Once a reject is kept, all that came before it has been dealt with."""
        server.predict_all([*images, flat(last)])
        wait_until(lambda: last in scores(kept(server)[0]))

    send(map(striped, ROWS[100:]), last=252)
    sample = kept(server)[1]
    assert review_of(server)["queue"] == []
    # A kind that scores far below γ, and that only the bank shows to be new.
    lookalikes = [[20 + index] * 8 + [250] * 8 for index in range(20)]
    send(map(striped, lookalikes), last=253)
    assert [135 <= score < 145 for score in scores(queue("cluster"))] == [True] * 5
    server.as_admin("DELETE", "/review/pools/queue").raise_for_status()
    assert review_of(server)["queue"] == []

    send(map(flat, [183, 183]), last=254)
    label(server, review_of(server)["queue"], "red").raise_for_status()
    send(map(flat, [170, *range(181, 191)] * 2), last=255)
    assert len([image for image in queue("near_threshold") if not image["labelled"]]) == 5
    queued = review_of(server)["queue"]
    assert len(queued) == len(set(scores(queued))) <= 11
    assert {183, 190} <= set(scores(queued))
    assert not any(image["rejected"] or image["sampled"] for image in queued)
    label(server, queued + sample, "red")
    change = server.as_admin("POST", "/review/recalibrate", json={"groups": False}).json()
    assert (change["n"], change["threshold"] < 130) == (60, True)
    server.as_admin("DELETE", "/review/pools/queue").raise_for_status()
    assert len(review_of(server)["queue"]) == len(queued)


@pytest.mark.parametrize("has_bank", [True, False])
def test_cluster_evidence_matches_a_plain_search_in_any_batches(has_bank, monkeypatch):
    monkeypatch.setattr("oodguard.server.serving.review.clusters.RECENT_IMAGES", 50)
    random = np.random.default_rng(0)
    points, p_values = random.normal(size=(200, 8)).astype("f4"), random.uniform(0.01, 1, 120)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    bank, points = points[:80], points[80:]
    recent, found = RecentTraffic(bank if has_bank else None, 8), []
    for rows in np.split(np.arange(120), [1, 40, 110]):
        found += recent.add(rows.tolist(), points[rows], p_values[rows].tolist())
    for row in range(30, 120):
        earlier = np.arange(max(0, row - 50), row)
        distances = cdist(points[[row]], points[earlier])[0]
        expected = -np.log(p_values[earlier[distances.argsort()[:5]]]).mean()
        if has_bank:
            within = (distances < np.sort(cdist(points[[row]], bank)[0])[4]).sum()
            expected += np.log((within + 1) / (5 * len(earlier) / 80 + 1))
        assert found[row] == pytest.approx(expected - np.log(p_values[row]) / 4)
    assert recent.add([119], points[[119]], [0.5]) == [None]


def test_the_console_shows_the_queue_and_the_nearest_photos(
    open_console, start_server, examples, tmp_path
):
    options = ["--review", "--review-sample-rate=0", f"--examples={examples}"]
    server = start_server(*options, bundle=toy(tmp_path / "toy", ROWS[:10]))
    page = open_console(server.url)
    choose(page, near=flat(188))
    page.click("#show-nearest")
    give_secret(page, server.token)
    expect(page.locator("#nearest img").first).to_have_js_property("naturalWidth", 16)
    choose(page, familiar=flat(9))
    expect(page.locator("#verdict")).to_contain_text("Accepted")
    expect(page.locator("#nearest img")).to_have_count(0)
    choose(page, foreign=flat(250))
    expect(page.locator("#nearest figcaption span")).to_have_text(["red"] * 4)

    wait_until(lambda: review_of(server)["queue"])
    show_pool(page, "queue", 1)
    page.get_by_role("button", name="Enlarge").click()
    expect(page.locator("#enlarged-nearest img")).to_have_count(4)
    page.keyboard.press("Escape")
    page.click(".kept .tile")
    label_selected(page, "snow")
    expect(page.locator(".kept .foreign")).to_have_text("snow (new)")
    assert page.title() == "oodguard"
