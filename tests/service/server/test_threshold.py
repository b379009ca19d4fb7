import math
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.pictures import encode, flat
from tests.support.toy import FITTED_PHOTO, SCORES, write_toy_bundle


def above(score):
    return math.nextafter(score, math.inf)


def uploads(levels):
    return [("images", (f"{level}.png", flat(level))) for level in levels]


def live(server):
    return server.http.get("/threshold").json()


def test_changes_take_effect_and_roll_back_with_their_scores(start_server):
    server = start_server()
    assert live(server).items() >= {"revision": 1, "threshold": above(190), "n": 199}.items()

    by_rate = server.admin("recalibrate", json={"reject_rate": 0.01}).json()
    assert (by_rate["revision"], by_rate["threshold"]) == (2, above(198))
    assert not server.predict(flat(195)).json()["rejected"]

    by_hand = server.admin("recalibrate", json={"threshold": 150}).json()
    assert (by_hand["threshold"], by_hand["reject_rate"]) == (150, 51 / 200)
    assert server.predict(flat(150)).json()["rejected"]

    by_images = server.admin("recalibrate", files=uploads(range(1, 40)), data={"reject_rate": 0.1})
    assert (by_images.json()["threshold"], by_images.json()["n"]) == (above(36), 39)
    assert server.predict(flat(30)).json()["p_value"] == 11 / 40

    assert server.admin("rollback", json={"revision": 2}).json()["revision"] == 5
    verdict = server.predict(flat(30)).json()
    assert (verdict["threshold"], verdict["p_value"]) == (above(198), 171 / 200)
    history = server.http.get("/threshold/history").json()["revisions"]
    assert [(each["revision"], each["source"]) for each in history] == list(
        enumerate(["bundle", "reject rate", "by hand", "images", "rollback to 2"], 1)
    )


@pytest.mark.parametrize(
    "sent",
    [
        {"json": {"reject_rate": 0.1, "dry_run": True}},
        {"json": {"reject_rate": 0.1}, "params": {"dry_run": "true"}},
        {"files": uploads(range(162, 181)), "data": {"dry_run": "true", "reject_rate": ""}},
    ],
)
def test_a_dry_run_shows_the_effect_and_changes_nothing(server, sent):
    before = live(server)
    assert server.admin("recalibrate", **sent).json()["threshold"] == above(180)
    assert live(server) == before


@pytest.mark.parametrize(
    ("route", "sent", "cause"),
    [
        ("recalibrate", {"json": {"reject_rate": 0.001}}, "at least 999"),
        ("recalibrate", {"json": {"reject_rate": 0.01, "confidence": 0.95}}, "at least 299"),
        ("recalibrate", {"json": {"reject_rate": 5}}, "between 0 and 1"),
        ("recalibrate", {"json": {"threshold": True}}, "threshold"),
        ("recalibrate", {"content": b'{"threshold": NaN}'}, "finite"),
        ("recalibrate", {"json": {"threshold": 1, "reject_rate": 0.1}}, "alone"),
        ("recalibrate", {"json": {"reject_rate": 0.1, "dryrun": True}}, "dryrun"),
        ("recalibrate", {"json": {}}, "reject_rate"),
        ("recalibrate", {"files": uploads(range(1, 6))}, "at least 19"),
        (
            "recalibrate",
            {"files": {"images": (None, b"a.jpg"), "reject_rate": (None, b".1")}},
            "images",
        ),
        ("rollback", {"json": {"revision": 7}}, "no revision 7"),
        ("rollback", {"json": {"revision": 10**30}}, "revision"),
    ],
)
def test_what_the_data_cannot_support_is_refused(server, route, sent, cause):
    before = live(server)
    response = server.admin(route, **sent)
    assert response.status_code == 422
    assert cause in response.json()["error"]
    assert live(server) == before


def test_unreadable_repeated_and_fitted_uploads_are_refused_by_name(server):
    spoilers = {
        "torn.png": flat(50)[:40],
        "again.bmp": flat(3),
        "trained.tiff": encode(FITTED_PHOTO, "TIFF"),
    }
    files = uploads(range(1, 30)) + [("images", spoiler) for spoiler in spoilers.items()]
    response = server.admin("recalibrate", files=files)
    assert (response.status_code, live(server)["revision"]) == (422, 1)
    for words in ("torn.png: The image", "again.bmp: It repeats 3.png", "trained.tiff: The model"):
        assert words in response.json()["error"]


@pytest.mark.parametrize("route", ["recalibrate", "rollback"])
@pytest.mark.parametrize(
    "header", [None, b"Bearer wrong", b"Bearer ", b"Basic abc", b"Bearer \xe9"]
)
def test_changes_need_the_token(server, route, header):
    headers = {"Authorization": header.strip()} if header else {}
    response = server.http.post(f"/threshold/{route}", json={"threshold": 1}, headers=headers)
    assert (response.status_code, response.json()["code"]) == (401, "unauthorized")


def test_defaults_are_private(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert stat.S_IMODE((server.state / "admin-token").stat().st_mode) == 0o600
    assert len(server.token) >= 32


def test_a_configured_token_is_not_written_down(start_server):
    server = start_server(OODGUARD_ADMIN_TOKEN="configured")
    assert server.admin("recalibrate", json={"reject_rate": 0.1}).status_code == 200
    assert not (server.state / "admin-token").exists()


def test_an_acknowledged_change_survives_sigkill_but_no_other_model_inherits_it(
    start_server, tmp_path
):
    first = start_server()
    first.admin("recalibrate", files=uploads(range(1, 40))).raise_for_status()
    first.kill()
    second = start_server()
    assert second.token == first.token
    assert live(second).items() >= {"revision": 2, "threshold": above(38), "n": 39}.items()
    other = start_server(bundle=write_toy_bundle(tmp_path / "toy", scores=SCORES + 1))
    assert live(other).items() >= {"revision": 1, "threshold": above(191)}.items()


def test_verdicts_never_mix_revisions_under_concurrent_changes(start_server):
    server = start_server()

    def act(index):
        if index % 4 == 0:
            return server.admin("recalibrate", json={"threshold": index}).json()
        return server.predict(flat(100)).json()

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(act, range(200)))
    history = server.http.get("/threshold/history").json()["revisions"]
    thresholds = {each["revision"]: each["threshold"] for each in history}
    assert sorted(answer["revision"] for answer in answers[::4]) == list(range(2, 52))
    for answer in answers:
        assert answer["threshold"] == thresholds[answer["revision"]]
        assert answer.get("rejected") in (None, answer["threshold"] <= 100)
