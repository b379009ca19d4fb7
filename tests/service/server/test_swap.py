import shutil

import pytest

from tests.support.pictures import flat
from tests.support.processes import oodguard, repeating, wait_until
from tests.support.toy import GRAPH, SCORES, write_toy_bundle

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


def test_a_swap_outlives_restarts_until_another_bundle_is_started(start_server, models, tmp_path):
    def restart(**options):
        return start_server(f"--models={models}", **options)

    server = restart()
    result = oodguard("swap", "next", "--url", server.url, "--state", server.state)
    assert "next replaces toy" in result.stdout, result.stderr
    server.kill()
    assert serving(restart())[0] == "next"
    assert serving(restart(bundle=write_toy_bundle(tmp_path / "other")))[0] == "other"
    assert serving(restart())[0] == "toy"


def test_a_replica_that_lacks_the_bundle_says_so_and_catches_up(start_server, models, tmp_path):
    swap(start_server(f"--models={models}"), "next").raise_for_status()
    behind = start_server(f"--models={tmp_path / 'late'}")
    assert (serving(behind)[0], behind.metric("oodguard_model_in_sync")) == ("toy", 0)
    assert behind.admin("recalibrate", json={"threshold": 5}).status_code == 409
    shutil.copytree(models, tmp_path / "late")
    wait_until(lambda: serving(behind)[0] == "next")
    assert behind.metric("oodguard_model_in_sync") == 1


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
