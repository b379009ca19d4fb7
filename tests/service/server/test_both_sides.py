"""What a threshold lets in, and the bound on wrong answers, on a running server."""

import numpy as np
import pytest

from tests.support.pictures import encode, flat
from tests.support.processes import oodguard, wait_until
from tests.support.toy import write_toy_bundle


def uploads(levels):
    return [("images", (f"{level}.png", flat(level))) for level in levels]


def tinted(level, lead):
    """The toy model calls it red, the more confidently the larger `lead` is."""
    return encode(np.full((16, 16, 3), (level + 2 * lead, level - lead, level - lead), np.uint8))


def test_photos_that_open_the_guard_need_force_and_a_typed_threshold_does_not(
    start_server, tmp_path
):
    server = start_server(bundle=write_toy_bundle(tmp_path / "dark", scores=np.arange(1.0, 60)))
    # Of the 11 grey frames, 25 and 51 lie under γ. The toy model has no score for black.
    assert server.http.get("/threshold").json()["outliers_accepted"]["blank"] == 2 / 11
    preview = server.http.get("/threshold/preview", params={"reject_rate": 0.5}).json()
    assert preview["outliers_accepted"]["blank"] == 1 / 11

    junk = uploads([*range(10, 40), 170, 180, 190])
    refusal = server.admin("recalibrate", files=junk).json()
    assert refusal["code"] == "lets_in_too_much"
    assert "64% of blank frames (now 18%)" in refusal["error"]
    assert "Look at: 190.png; 180.png; 170.png" in refusal["error"]
    assert server.http.get("/threshold").json()["revision"] == 1
    assert server.admin("recalibrate", files=uploads(range(10, 62))).json()["revision"] == 2
    assert server.admin("recalibrate", files=junk, data={"force": "true"}).json()["revision"] == 3

    options = (f"--url={server.url}", f"--state={server.state}")
    printed = oodguard("recalibrate", "--threshold=300", *options).stdout
    assert "Lets in      91% of blank frames" in printed


def test_the_bound_on_errors_is_a_revision_that_follows_gamma(start_server, state):
    server, replica = start_server(state=state), start_server(state=state)
    assert server.predict(tinted(100, 1)).json()["uncertain"] is False
    assert "there are 0" in server.admin("recalibrate", json={"max_error": 0.1}).json()["error"]

    # Photos with a lead of 1 or 2 are in fact green.
    files = [
        ("images", (f"{'red' if lead > 2 else 'green'}/{level}-{lead}.png", tinted(level, lead)))
        for level in range(60, 180, 12)
        for lead in range(1, 13)
    ]
    answer = server.admin("recalibrate", files=files, data={"max_error": "0.05"}).json()
    assert "error" not in answer, server.log_path.read_text()
    assert (answer["max_error"], answer["n"]) == (0.05, 120)
    assert 2 / 12 <= answer["uncertain_rate"] <= 0.5
    wait_until(lambda: replica.predict(tinted(100, 2)).json()["uncertain"])
    assert replica.predict(tinted(100, 12)).json()["uncertain"] is False
    assert replica.metric("oodguard_uncertain_total") == 1

    # Too few of the labelled photos lie under this γ to show the bound.
    assert server.admin("recalibrate", json={"threshold": 80}).json()["uncertain_rate"] == 1
    restored = server.admin("rollback", json={"revision": 2}).json()
    assert restored["min_confidence"] == pytest.approx(answer["min_confidence"])
    assert server.admin("recalibrate", json={"max_error": 1}).json()["max_error"] is None
    assert server.predict(tinted(100, 1)).json()["uncertain"] is False
