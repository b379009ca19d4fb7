"""Lessons on running servers."""

import numpy as np
import pytest
from playwright.sync_api import expect

from oodguard.images import pixel_digest
from tests.support.console import MARKUP, choose, select_all, show_pool, sign_in
from tests.support.pictures import encode
from tests.support.processes import oodguard, wait_until
from tests.support.review import kept, label
from tests.support.teachable import familiar, pixels, uploads, write_folder, write_teachable_bundle
from tests.support.toy import write_toy_bundle

SOCKS, GLOVES = pixels("sock", 5, 10), pixels("glove", 5, 10)


@pytest.fixture
def bundle(tmp_path):
    return write_teachable_bundle(tmp_path / "toy")


def teach(server, images, **fields):
    return server.as_admin("POST", "/teach", files=uploads(images), data=fields)


def verdicts(server, images):
    return server.http.post("/predict/batch", files=uploads(images)).json()["results"]


def rejects(server, kind, **options):
    """Whether a lesson rejects it. Any lesson also rejects more of what is unlike all classes."""
    found = verdicts(server, pixels(kind, 20, 99, **options))
    assert all(each["rejected"] == (each["ood_score"] >= each["threshold"]) for each in found)
    own = {f"{pixel_digest(each):016x}" for each in pixels(kind, 5, 10, **options)}
    return np.mean([each["rejected"] and each["taught_example"] in own for each in found]) > 0.8


def test_a_lesson_is_a_revision_on_every_replica(start_server, state, bundle, tmp_path):
    models = tmp_path / "models"
    write_teachable_bundle(models / "next", seed=50)
    write_toy_bundle(models / "plain")
    first, second = (start_server(f"--models={models}", bundle=bundle, state=state) for _ in "12")
    untaught = first.http.get("/threshold").json()["threshold"]
    assert first.http.post("/teach", files=uploads(SOCKS)).status_code == 401
    assert teach(first, SOCKS, dry_run=True).json()["revision"] == 1
    assert teach(first, SOCKS, expected_revision=7).status_code == 409
    assert not rejects(first, "sock")

    socks = teach(first, SOCKS, name="socks").json()["lesson"]
    first.kill()  # What was acknowledged is durable.
    wait_until(lambda: rejects(second, "sock"))
    [verdict] = verdicts(second, SOCKS[3:4])
    assert verdict["taught_example"] == socks["examples"][3]["id"]
    photo = second.as_admin("GET", f"/teach/examples/{verdict['taught_example']}").content
    assert second.predict(photo).json() == verdict
    assert "taught already" in teach(second, SOCKS).json()["error"]

    teach(second, GLOVES).raise_for_status()
    second.as_admin("DELETE", f"/teach/{socks['id']}").raise_for_status()
    assert (rejects(second, "sock"), rejects(second, "glove")) == (False, True)
    assert second.admin("rollback", json={"revision": 1}).json()["threshold"] == untaught
    second.admin("rollback", json={"revision": 3}).raise_for_status()
    history = second.http.get("/threshold/history").json()["revisions"]
    assert [len(each["lessons"]) for each in history] == [0, 1, 2, 1, 0, 2]

    def swap(name, **more):
        return second.as_admin("POST", "/model/swap", json={"bundle": name, **more})

    assert swap("plain").json()["code"] == "cannot_teach"
    swap("next", dry_run=True).raise_for_status()
    assert swap("next").json()["revision"] == 2
    assert (rejects(second, "sock"), rejects(second, "glove")) == (True, True)
    second.as_admin("DELETE", f"/teach/{socks['id']}").raise_for_status()
    swap(None).raise_for_status()
    assert (rejects(second, "sock"), rejects(second, "glove")) == (False, True)


def test_lessons_and_recalibrations_keep_each_other(start_server, bundle, tmp_path):
    server = start_server(bundle=bundle)
    access = (f"--url={server.url}", f"--state={server.state}")
    result = oodguard("teach", write_folder(tmp_path / "socks", SOCKS), *access)
    assert "Revision 2 is live" in result.stdout, result.stderr
    assert "photo-4.png" in oodguard("lessons", *access).stdout

    def recalibrate(images, **fields):
        files = uploads(images, "red/photo")
        return server.admin("recalibrate", files=files, data={"groups": False, **fields})

    assert "taught as one to reject" in recalibrate([*familiar(40, 5), SOCKS[0]]).json()["error"]
    tainted = recalibrate([*familiar(40, 5), *pixels("sock", 12, 6)]).json()
    assert "12 of the photos look like the taught examples" in tainted["error"]
    # Brighter photos set γ, and then a second lesson must go by them too.
    recalibrate(familiar(60, 5, brightness=135), force=True, reject_rate=0.1).raise_for_status()
    teach(server, pixels("glove", 5, 10, brightness=135)).raise_for_status()
    preview = server.http.get("/threshold/preview?reject_rate=0.2").json()
    live = server.admin("recalibrate", json={"reject_rate": 0.2}).json()
    assert (live["threshold"], live["n"]) == (preview["threshold"], 180)

    batches = np.split(np.random.default_rng(0).permutation(familiar(160, 7, brightness=135)), 16)
    found = [each for batch in batches for each in verdicts(server, batch)]
    assert np.mean([each["rejected"] for each in found]) == pytest.approx(0.2, abs=0.09)
    traffic = wait_until(lambda: (seen := server.http.get("/traffic").json())["drift"] and seen)
    assert not traffic["drift"]["scores"]["alarm"]
    assert {each["ood_score"] for each in found} <= set(traffic["scores"])
    assert (rejects(server, "sock"), rejects(server, "glove", brightness=135)) == (True, True)
    for seed in range(4):
        verdicts(server, pixels("sock", 30, seed, brightness=135))
    wait_until(lambda: server.metric("oodguard_drift_alarm", signal="scores"))


def test_the_console_teaches_from_review(start_server, bundle, open_console):
    server = start_server("--review", "--review-sample-rate=1", bundle=bundle)
    verdicts(server, SOCKS)
    sample = wait_until(lambda: len(images := kept(server)[1]) == 5 and images)
    label(server, sample[:1], "red").raise_for_status()
    for ids, code in ([sample[0]["id"]], "looks_known"), ([10**9], "not_found"):
        assert server.as_admin("POST", "/teach", json={"ids": ids}).json()["code"] == code
    label(server, sample, "sock").raise_for_status()

    page = open_console(server.url)
    sign_in(page, server.token)
    show_pool(page, "sample", 5)
    select_all(page)
    page.fill("#lesson-name", MARKUP)
    page.click("#teach-selected")
    expect(page.locator(".lesson h3")).to_have_text(f"{MARKUP}: 5 examples")
    choose(page, sock=encode(pixels("sock", 1, 77)[0]))
    expect(page.locator("#taught-by")).to_contain_text(f"example of the lesson {MARKUP}")
    expect(page.locator("#taught-by img")).to_have_js_property("naturalWidth", 16)

    gloves = [{"name": n, "mimeType": "image/png", "buffer": b} for _, (n, b) in uploads(GLOVES)]
    page.set_input_files("#lesson-files", gloves)
    expect(page.locator(".lesson")).to_have_count(2)
    page.locator(".lesson button").first.click()
    expect(page.locator(".lesson")).to_have_count(1)
    assert (rejects(server, "sock"), rejects(server, "glove")) == (False, True)
