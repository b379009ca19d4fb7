import shutil
from functools import partial

import pytest

from tests.support.pictures import flat
from tests.support.processes import ROOT, oodguard, repeating, wait_until
from tests.support.review import kept, label
from tests.support.toy import FINITE_GRAPH, GRAPH, SCORES, write_toy_bundle

NOT_A_NUMBER = "zero = Sub(mean, mean)\n one = Div(zero, zero)"


@pytest.fixture
def models(tmp_path):
    write_toy_bundle(tmp_path / "models" / "next", classes=["x", "y", "z"], scores=SCORES - 100)
    return tmp_path / "models"


def swap(server, bundle, **more):
    return server.as_admin("POST", "/model/swap", json={"bundle": bundle, **more})


def serving(server):
    verdict = server.predict(flat(150)).json()
    return verdict["model"], verdict["label"], round(verdict["threshold"])


def test_a_swap_reaches_every_replica_and_drops_no_request(start_server, state, models):
    first, second = (start_server(f"--models={models}", state=state) for _ in range(2))
    first.admin("recalibrate", json={"threshold": 170}).raise_for_status()
    old, new = ("toy", "red", 170), ("next", "x", 90)
    wait_until(lambda: serving(second) == old)
    with repeating(lambda: {serving(first), serving(second)}, threads=2) as seen:
        assert swap(first, "next", dry_run=True).json()["model"] == "next"
        assert serving(first) == old
        for bundle, expected in [("next", new), (None, old), ("next", new)]:
            swap(first, bundle).raise_for_status()
            assert serving(first) == expected
            wait_until(lambda expected=expected: serving(second) == expected)
    assert set().union(*seen) == {old, new}
    assert second.metric("oodguard_model_info", model="next") == 1
    assert second.http.get("/v2/models/toy/ready").status_code == 200

    # A change sent to a replica that has not polled yet must land on the new model.
    swap(first, None).raise_for_status()
    assert second.admin("recalibrate", json={"threshold": 5}).json()["previous_threshold"] == 170


def test_only_a_swap_ends_a_swap(start_server, toy_bundle, models, tmp_path):
    home = {"XDG_STATE_HOME": str(tmp_path / "home")}
    start = partial(start_server, state=None, cwd=tmp_path, **home)
    server = start()
    result = oodguard("swap", "next", OODGUARD_PORT=str(server.port), **home)
    assert "next replaces toy" in result.stdout, result.stderr

    other, stored = write_toy_bundle(tmp_path / "other"), server.state / "state.sqlite3"
    before = stored.read_bytes()
    failed = oodguard("serve", other, f"--port={server.port}", **home)
    assert ("already in use" in failed.stderr, stored.read_bytes() == before) == (True, True)

    assert serving(start(bundle=other))[0] == "other"
    assert serving(start(cwd=toy_bundle))[0] == "next"  # from where there is no ./models
    assert server.admin("recalibrate", json={"threshold": 5}).json()["previous_threshold"] < 91
    assert serving(server) == ("next", "x", 5)


def test_services_on_the_default_state_share_no_gamma(start_server, models, tmp_path):
    start = partial(start_server, state=None, cwd=tmp_path, XDG_STATE_HOME=str(tmp_path))
    first = start()
    swap(first, "next").raise_for_status()
    first.admin("recalibrate", json={"threshold": 5}).raise_for_status()
    second = start(bundle=models / "next")
    assert serving(second) == ("next", "x", 5)
    second.admin("recalibrate", json={"threshold": 6}).raise_for_status()
    assert first.admin("recalibrate", json={"threshold": 7}).json()["previous_threshold"] == 5
    assert second.admin("recalibrate", json={"threshold": 8}).json()["previous_threshold"] == 6


def test_an_upgrade_keeps_the_swap_and_a_recalibrated_shipped_model(
    start_server, state, models, tmp_path
):
    package = shutil.copytree(ROOT / "service/oodguard", tmp_path / "site/oodguard")

    def upgrade(shift):
        write_toy_bundle(package / "models/shipped", scores=SCORES + shift, overwrite=True)
        site = {"PYTHONPATH": str(package.parent)}
        return start_server(f"--models={models}", bundle="shipped", state=state, **site)

    upgrade(0).admin("recalibrate", json={"threshold": 33}).raise_for_status()
    server = upgrade(1)
    assert serving(server) == ("shipped", "red", 33)
    swap(server, "next").raise_for_status()
    server = upgrade(2)
    assert serving(server)[0] == "next"
    swap(server, None).raise_for_status()
    assert server.admin("recalibrate", json={"threshold": 1, "dry_run": True}).is_success
    assert serving(server) == ("shipped", "red", 192)
    assert serving(upgrade(3)) == ("shipped", "red", 193)


def test_undo_works_after_the_starting_folder_is_overwritten(start_server, models):
    server = start_server(f"--models={models}", bundle=write_toy_bundle(models / "first"))
    swap(server, "next").raise_for_status()
    write_toy_bundle(models / "first", graph=FINITE_GRAPH, scores=SCORES + 9, overwrite=True)
    swap(server, None).raise_for_status()
    assert serving(server) == ("first", "red", 190)


def test_a_replica_that_lacks_the_bundle_is_not_ready_and_catches_up(
    start_server, models, tmp_path
):
    running = start_server(f"--models={tmp_path / 'late'}")
    swap(start_server(f"--models={models}"), "next").raise_for_status()
    newcomer = start_server(f"--models={tmp_path / 'late'}")
    for behind in (running, newcomer):
        assert behind.admin("recalibrate", json={"threshold": 5}).status_code == 409
        assert behind.metric("oodguard_model_in_sync") == 0
        probes = ["/readyz", "/v2/health/ready", "/v2/models/oodguard/ready"]
        assert [behind.http.get(path).status_code for path in probes] == [503, 400, 400]
    assert "no bundle named 'next'" in newcomer.predict(flat(9)).json()["error"]
    shutil.copytree(models, tmp_path / "late")
    for behind in (running, newcomer):
        wait_until(lambda behind=behind: behind.http.get("/readyz").is_success)
        assert (serving(behind)[0], behind.metric("oodguard_model_in_sync")) == ("next", 1)


def test_broken_and_outside_bundles_leave_the_old_model_serving(start_server, models, tmp_path):
    outside = write_toy_bundle(tmp_path / "outside")
    (models / "link").symlink_to(outside)
    (write_toy_bundle(models / "torn") / "model.onnx").write_bytes(b"half")
    write_toy_bundle(models / "miscounted", classes=["only"])
    write_toy_bundle(models / "nan", graph=GRAPH.replace("one = Div(mean, mean)", NOT_A_NUMBER))
    server = start_server(f"--models={models}")
    causes = {"torn": "checksum", "miscounted": "1 classes", "nan": "finite"}
    elsewhere = ["link", "../outside", str(outside), "clothing", "", ".", "next/", "a\0"]
    for name, cause in (causes | dict.fromkeys(elsewhere, "no bundle named")).items():
        answer = swap(server, name)
        assert (answer.status_code, cause in answer.json()["error"]) == (422, True), name
    assert server.http.post("/model/swap", json={"bundle": "next"}).status_code == 401
    assert serving(server) == ("toy", "red", 190)
    assert server.as_admin("GET", "/models").json()["bundles"] == sorted([*causes, "next"])


def test_a_swap_shows_its_effect_and_discards_no_recalibration(start_server, models, tmp_path):
    write_toy_bundle(models / "strict", scores=SCORES - 30)
    server = start_server(f"--models={models}", "--review", "--review-sample-rate=1")
    (field := tmp_path / "field/red").mkdir(parents=True)
    for level in range(1, 197, 4):
        (field / f"{level}.png").write_bytes(flat(level))
    run = partial(oodguard, OODGUARD_URL=server.url, OODGUARD_ADMIN_TOKEN=server.token)
    photos = [("images", (f"red/{path.name}", path.read_bytes())) for path in field.iterdir()]
    server.admin("recalibrate", files=photos).raise_for_status()
    # Neither a later rate nor a rollback and its undoing may hide where the photos came from.
    server.admin("recalibrate", json={"reject_rate": 0.1, "max_error": 0.2}).raise_for_status()
    server.admin("rollback", json={"revision": 1}).raise_for_status()
    assert swap(server, "strict", dry_run=True).json()["refusal"] is None
    server.admin("rollback", json={"revision": 3}).raise_for_status()
    assert serving(server) == ("toy", "red", 177)

    levels = [*range(150, 175), 250]
    server.predict_all(map(flat, levels))
    wait_until(lambda: len(kept(server)[1]) == len(levels))
    *own, foreign = kept(server)[1]
    label(server, own, "red")
    label(server, [foreign], None)
    answer = swap(server, "strict", dry_run=True).json()
    assert answer["before"]["from_photos"]["revision"] == 2
    assert answer["dropped"] == {"reject_rate": 0.1, "max_error": 0.2}
    assert answer["sample"]["known"] == {"images": 25, "before": 0, "after": 14}
    assert answer["sample"]["foreign"] == {"images": 1, "before": 1, "after": 1}
    assert answer["sample"]["newly_rejected"] == [i["id"] for i in own if i["ood_score"] > 160]
    assert len(swap(server, "next", dry_run=True).json()["sample"]["newly_rejected"]) == 25
    shown = run("swap", "strict", "--dry-run").stdout
    for part in ["49 uploaded photos", "3.8% now, 57.7% after", "--reject-rate 0.1", "will stop"]:
        assert part in shown

    refused = swap(server, "strict")
    assert (refused.status_code, refused.json()["code"]) == (409, "discards_calibration")
    assert "--recalibrate DIR" in refused.json()["error"]
    bad = [*photos, ("images", ("torn.png", b"torn"))]
    failed = server.as_admin("POST", "/model/swap", data={"bundle": "strict"}, files=bad)
    assert "torn.png" in failed.json()["error"]
    assert server.as_admin("POST", "/model/swap", files=photos).status_code == 422
    trial = swap(server, "strict", from_sample=True, force=True, dry_run=True).json()
    assert (trial["after"]["n"], round(trial["threshold"]), trial["dropped"]) == (25, 173, {})
    assert serving(server) == ("toy", "red", 177)

    loose = server.as_admin("POST", "/model/swap", data={"bundle": "strict"}, files=photos)
    assert loose.json()["code"] == "lets_in_too_much"
    with repeating(lambda: serving(server), threads=1) as seen:
        carried = run("swap", "strict", "--recalibrate", field.parent, "--force")
    assert carried.returncode == 0, carried.stderr
    assert serving(server) == ("strict", "red", 177)
    assert {threshold for _, _, threshold in seen} == {177}
    live = server.http.get("/threshold").json()
    assert (live["reject_rate"], live["max_error"], live["revision"]) == (0.1, 0.2, 2)

    swap(server, None).raise_for_status()  # It has a recalibration of its own.
    assert swap(server, "next", force=True).json()["dropped"]["reject_rate"] == 0.1
    assert serving(server) == ("next", "x", 90)
