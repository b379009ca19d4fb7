"""Short versions of the runs in benchmarks/faults.py."""

import pytest

from tests.faults.fuzz import run_schemathesis, send_mutated_images
from tests.faults.kills import kill_while_recalibrating
from tests.faults.overload import AFTERWARDS, overload
from tests.faults.soak import soak
from tests.support.pictures import encode, scene
from tests.support.processes import Server
from tests.support.toy import FINITE_GRAPH, write_toy_bundle


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    bundle = write_toy_bundle(folder / "toy", graph=FINITE_GRAPH)
    options = ["--review", "--max-queue=32", f"--models={folder}"]
    running = Server(bundle, folder / "state", folder / "server.log", *options)
    yield running
    running.kill()


def test_sigkills_lose_no_acknowledged_revision(toy_bundle, state):
    revisions = kill_while_recalibrating(toy_bundle, state, kills=5)
    assert revisions["acknowledged"] >= 5
    assert revisions["lost"] == 0


def test_five_times_the_capacity_is_shed_and_leaves_no_trace(server):
    result = overload(server, [encode(scene(0, (1400, 1400)), "JPEG")], seconds=2)
    assert (set(result.during), set(result.probes)) == ({200, 503}, {200})
    assert result.peak_mb < result.before_mb + 100
    assert result.afterwards == {200: AFTERWARDS}


def test_memory_stays_flat(server):
    statuses, megabytes = soak(server, 2000)
    assert max(statuses) < 500
    assert megabytes[-1] - megabytes[4] < 10


def test_mutated_images_get_a_verdict_or_a_client_error(server):
    statuses = send_mutated_images(server, 500)
    assert {200, 400} <= set(statuses) <= {200, 400, 413, 415}


def test_generated_requests_get_only_documented_answers(server, tmp_path):
    result = run_schemathesis(server, tmp_path, examples=3, phases="fuzzing")
    assert result.returncode == 0, result.stdout + result.stderr
