"""Run the locustfile headless against a fresh server on loopback. Arguments go to locust."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import Server, environment

DEFAULTS = ["--users", "9", "--spawn-rate", "9", "--run-time", "20s"]


def run_locust(server, *arguments):
    # A process of its own, since importing locust patches the whole interpreter.
    command = [sys.executable, "-m", "locust", "-f", Path(__file__).with_name("locustfile.py")]
    return subprocess.run(
        [*command, "--headless", "--only-summary", *DEFAULTS, *arguments, "--host", server.url],
        cwd=Path(__file__).parents[2],
        env=environment(OODGUARD_ADMIN_TOKEN=server.token),
    ).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = Server("clothing", Path(folder, "state"), Path(folder, "server.log"))
        try:
            sys.exit(run_locust(server, *sys.argv[1:]))
        finally:
            server.kill()
