"""The real `oodguard` command, run as a user runs it."""

import json
import os
import subprocess
import sys
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "oodguard"]
PATIENCE_SECONDS = 120


def environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OODGUARD_")}
    return kept | variables


def oodguard(*arguments, cwd=None, **variables):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=environment(**variables),
        timeout=600,
    )


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Server:
    """`oodguard serve` on a free loopback port."""

    def __init__(self, bundle, state, log_path, *arguments, **variables):
        self.state, self.log_path = state, log_path
        with log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", str(bundle), "--port=0", f"--state={state}", *arguments],
                stderr=log,
                env=environment(**variables),
            )
        self.ready = wait_until(self._ready_line)
        self.url = self.ready["url"]
        self.port = httpx.URL(self.url).port
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        self.token = (
            variables.get("OODGUARD_ADMIN_TOKEN") or (state / "admin-token").read_text().strip()
        )

    def admin(self, route, **options):
        headers = {"Authorization": f"Bearer {self.token}"}
        return self.http.post(f"/threshold/{route}", headers=headers, **options)

    def predict(self, image):
        return self.http.post("/predict", content=image)

    def logs(self):
        lines = self.log_path.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.http.close()

    def _ready_line(self):
        assert self.process.poll() is None, self.log_path.read_text()
        return next((line for line in self.logs() if line["message"] == "ready"), None)
