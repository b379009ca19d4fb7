"""Workers that die or hang, and a service that is stopped."""

import json
import os
import signal
from contextlib import ExitStack

import pytest

from tests.faults.wire import begin, is_listening
from tests.support.pictures import flat
from tests.support.processes import wait_until
from tests.support.workers import has_ended, holds, through_each_worker

IMAGE = flat(77)


def predict_afresh(server):
    with server.new_client() as client:
        return client.post("/predict", content=IMAGE).json()


def test_dead_workers_are_replaced_and_none_outlives_the_main_process(start_server):
    server = start_server("--workers=2")
    server.admin("recalibrate", json={"threshold": 50}).raise_for_status()
    for through in (both := through_each_worker(server)):
        through.predict_all([IMAGE] * 3)
    with begin(server, "/predict", 900, bytes(800)) as upload:
        wait_until(lambda: server.metric("oodguard_upload_bytes") == 800)
        victim, survivor = sorted(
            both, key=lambda c: not holds(c.worker, upload.sock.getsockname())
        )
        victim.worker.kill()
        wait_until(lambda: survivor.metric("oodguard_worker_restarts_total") == 1)
        assert survivor.metric("oodguard_upload_bytes") == 0
        assert survivor.metric("oodguard_predictions_total") == 6

    # With no worker left, the main process answers until their successors are ready.
    survivor.worker.kill()
    wait_until(lambda: has_ended(survivor.worker))
    assert [predict_afresh(server)["threshold"] for _ in range(2)] == [50, 50]
    wait_until(lambda: server.metric("oodguard_workers") == 2)
    for through in through_each_worker(server):
        assert through.predict(IMAGE).json()["threshold"] == 50
    assert server.metric("oodguard_predictions_total") == 10
    assert [line["status"] for line in server.logs() if "pid" in line] == [-signal.SIGKILL] * 2

    workers = server.workers()
    server.kill()
    wait_until(lambda: all(map(has_ended, workers)))
    assert not is_listening(server)


def test_a_frozen_worker_gets_no_new_connections(start_server):
    server = start_server("--workers=2")
    frozen, other = through_each_worker(server)
    frozen.worker.suspend()
    for _ in range(3):  # Each waits a second for it, so by now it has missed its own report.
        assert other.http.get("/metrics").is_success
    assert [predict_afresh(server)["ood_score"] for _ in range(4)] == [77] * 4
    frozen.worker.resume()
    assert frozen.predict(IMAGE).is_success


@pytest.mark.parametrize(("stop", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)])
def test_a_signal_drains_every_worker(start_server, stop, send):
    server = start_server("--workers=2", prefix=["setsid"])
    workers, change = server.workers(), b'{"threshold": 5}'
    with ExitStack() as stack:
        uploads = [
            stack.enter_context(begin(server, "/predict", len(IMAGE), IMAGE[:10])) for _ in workers
        ]
        token = {"Authorization": f"Bearer {server.token}"}
        changing = stack.enter_context(
            begin(server, "/threshold/recalibrate", len(change), change[:5], token)
        )
        wait_until(lambda: server.metric("oodguard_upload_bytes") == 25)
        send(server.process.pid, stop)
        wait_until(lambda: not is_listening(server))
        changing.send(change[5:])
        assert json.load(changing.getresponse())["threshold"] == 5
        for upload in uploads:
            upload.send(IMAGE[10:])
            assert json.load(upload.getresponse())["threshold"] == 5
    assert server.process.wait(60) == 0
    assert all(map(has_ended, workers))
    assert {line["level"] for line in server.logs()} == {"info"}
    assert len(server.logs()) == len(server.log_path.read_text().splitlines())


def with_startup_code(folder, code):
    """Variables under which every Python process first runs `code`."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


def test_without_shared_memory_or_uvloop_it_is_one_process(start_server, tmp_path):
    as_on_windows = """
import sys, types
sys.modules["uvloop"] = None
from oodguard.server.workers import memory
memory.sys = types.SimpleNamespace(platform="win32")
"""
    server = start_server("--workers=2", **with_startup_code(tmp_path, as_on_windows))
    assert (server.ready["workers"], server.workers()) == (1, [])
    assert "workers cannot run" in server.logs()[0]["message"]
    assert predict_afresh(server)["ood_score"] == 77


def test_the_main_process_serves_while_workers_fail_to_start(start_server, tmp_path):
    failing = "import os, sys; 'oodguard.server.workers' in sys.orig_argv and os._exit(3)"
    server = start_server("--workers=2", **with_startup_code(tmp_path, failing))
    assert predict_afresh(server)["ood_score"] == 77
    assert server.metric("oodguard_workers") == 0
    assert {line["status"] for line in server.logs() if "pid" in line} == {3}
    server.process.terminate()
    assert server.process.wait(60) == 0
