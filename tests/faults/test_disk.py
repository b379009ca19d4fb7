"""The state on a real full or read-only file system, which only the server's process sees."""

import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.pictures import flat
from tests.support.processes import wait_until

PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture
def after_mounting(program, tmp_path):
    """Give a command prefix that first mounts something over the state folder."""
    trial = [program("unshare"), *PRIVATE_MOUNTS[1:], "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("this machine allows no private mounts")
    (tmp_path / "state").mkdir()

    def prefix(*arguments):
        mount = shlex.join(["mount", *map(str, arguments), str(tmp_path / "state")])
        return [*PRIVATE_MOUNTS, "sh", "-c", f'{mount} && exec "$@"', "sh"]

    return prefix


def assert_refuses_changes(server, cause):
    before = server.http.get("/threshold/history").json()
    for _ in range(10):  # the last page of the database may have room for a few more
        answer = server.admin("recalibrate", json={"threshold": 7})
        if not answer.is_success:
            break
        before = server.http.get("/threshold/history").json()
    assert (answer.status_code, answer.json()["code"]) == (503, "state_unavailable")
    assert cause in answer.json()["error"]
    assert server.http.get("/threshold/history").json() == before
    assert server.predict(flat(9)).json()["revision"] == before["revisions"][-1]["revision"]


def test_a_full_disk_refuses_changes_until_there_is_room(after_mounting, start_server):
    prefix = after_mounting("-t", "tmpfs", "-o", "size=512k", "tmpfs")
    server = start_server("--review", prefix=prefix, OODGUARD_ADMIN_TOKEN="token")
    filler = Path(f"/proc/{server.process.pid}/root{server.state}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(600_000))
    assert_refuses_changes(server, "disk is full")
    assert server.predict(flat(250)).json()["rejected"]
    wait_until(lambda: "keeping images for review failed" in server.log_path.read_text())
    filler.unlink()
    assert server.admin("recalibrate", json={"threshold": 7}).is_success


def test_a_read_only_disk_serves_its_last_gamma(after_mounting, start_server):
    writable = start_server()
    writable.admin("recalibrate", json={"threshold": 50}).raise_for_status()
    writable.kill()
    server = start_server(prefix=after_mounting("--bind", "-o", "ro", writable.state))
    assert_refuses_changes(server, "readonly")
    assert server.predict(flat(9)).json()["threshold"] == 50
