"""SIGKILL a server again and again while it recalibrates."""

import itertools
import multiprocessing
import random
import threading
from collections import Counter
from contextlib import suppress

import httpx

from oodguard.server.run import run
from oodguard.server.settings import load_settings
from tests.support.processes import PATIENCE_SECONDS, free_port, wait_until

PRELOADED = ["oodguard.server.run", "scipy.special", "httpx", "psycopg", "onnx", "pytest"]
TOKEN = "fault-run"
LATEST_KILL_SECONDS = 0.04


def kill_while_recalibrating(bundle, state, kills):
    """Count the revisions that were acknowledged, lost, and stored with no acknowledgement."""
    # Each server is a real process, forked after the imports, which take most of a start.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(PRELOADED)
    port, rng, thresholds, acknowledged = free_port(), random.Random(0), itertools.count(), []
    options = {"admin_token": TOKEN, "log_level": "error", "device": "cpu", "workers": 1}
    settings = load_settings(bundle=str(bundle), state=str(state), port=port, **options)
    http = httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {TOKEN}"},
        timeout=PATIENCE_SECONDS,
        trust_env=False,
    )

    def is_ready():
        assert server.is_alive()
        with suppress(httpx.TransportError):
            return http.get("/readyz").is_success

    def recalibrate():
        answer = http.post("/threshold/recalibrate", json={"threshold": next(thresholds)})
        change = answer.raise_for_status().json()
        acknowledged.append((change["revision"], change["threshold"]))

    for start in range(kills + 1):
        server = processes.Process(target=run, args=[settings])
        server.start()
        try:
            wait_until(is_ready)
            if start == kills:
                history = http.get("/threshold/history").json()["revisions"][1:]
                break
            recalibrate()
            threading.Timer(rng.uniform(0, LATEST_KILL_SECONDS), server.kill).start()
            with suppress(httpx.TransportError):
                while True:
                    recalibrate()
        finally:
            server.kill()
            server.join()
    http.close()
    stored = {(each["revision"], each["threshold"]) for each in history}
    return Counter(
        acknowledged=len(acknowledged),
        lost=len(set(acknowledged) - stored),
        unacknowledged=len(stored - set(acknowledged)),
    )
