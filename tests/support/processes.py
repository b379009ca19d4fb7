"""The real `oodguard` command, run as a user runs it."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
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


def wait_until(condition, seconds=PATIENCE_SECONDS, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} never held"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get_json(url, **parameters):
    """Return None while nothing there answers with a 200."""
    with suppress(httpx.HTTPError):
        # Loading the TLS roots would cost more than the request.
        response = httpx.get(url, params=parameters, trust_env=False, verify=False)
        return response.raise_for_status().json()


@contextmanager
def background(*command, cwd=None):
    with subprocess.Popen(command, cwd=cwd) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def repeating(act, threads):
    """Call `act` again and again during the block. Yield its results; raise its errors."""
    results, stop = [], threading.Event()

    def repeat():
        while not stop.wait(0.02):
            results.append(act())

    with ThreadPoolExecutor(threads) as pool:
        workers = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield results
        finally:
            stop.set()
    for worker in workers:
        worker.result()


class Server:
    """`oodguard serve` on a free loopback port."""

    def __init__(self, bundle, state, log_path, *arguments, prefix=(), cwd=None, **variables):
        """With `state` None it is the default one, below XDG_STATE_HOME."""
        arguments = (f"--state={state}", *arguments) if state else arguments
        state = state or Path(variables["XDG_STATE_HOME"], "oodguard")
        self.state, self.log_path = state, log_path
        if "://" in str(state):
            variables.setdefault("OODGUARD_ADMIN_TOKEN", "shared-token")
        # Workers take a second to start. TEST_WORKERS=2 runs every test with them.
        variables.setdefault("OODGUARD_WORKERS", os.environ.get("TEST_WORKERS", "1"))
        command = [*prefix, *COMMAND, "serve", str(bundle), "--port=0"]
        with log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *arguments],
                stderr=log,
                cwd=cwd,
                env=environment(**variables),
            )
        self.ready = wait_until(self._ready_line)
        self.url = self.ready["url"]
        self.port = httpx.URL(self.url).port
        self.http = self.new_client()
        self.token = (
            variables.get("OODGUARD_ADMIN_TOKEN") or (state / "admin-token").read_text().strip()
        )

    def new_client(self):
        return httpx.Client(
            base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False, verify=False
        )

    def as_admin(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self.token}"}
        return self.http.request(method, path, headers=headers, **options)

    def admin(self, route, **options):
        return self.as_admin("POST", f"/threshold/{route}", **options)

    def predict(self, image):
        return self.http.post("/predict", content=image)

    def predict_all(self, images):
        for image in images:
            self.predict(image).raise_for_status()

    def logs(self):
        lines = self.log_path.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.http.close()

    def _ready_line(self):
        assert self.process.poll() is None, self.log_path.read_text()
        return next((line for line in self.logs() if "url" in line), None)
