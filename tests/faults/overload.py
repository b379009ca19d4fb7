"""Offer a server five times what it can take, whether or not it answers."""

import asyncio
import itertools
import time
from collections import Counter
from dataclasses import dataclass, field

from tests.faults.wire import Client, request, resident_mb

FACTOR, TICK_SECONDS, AFTERWARDS = 5, 0.1, 50
PROBES = [request("GET", path) for path in ("/healthz", "/readyz")]


@dataclass
class Overload:
    before_mb: float
    peak_mb: float = 0
    during: Counter = field(default_factory=Counter)
    probes: Counter = field(default_factory=Counter)
    slowest_probe_seconds: float = 0
    afterwards: Counter = field(default_factory=Counter)


def overload(server, images, seconds):
    requests = itertools.cycle([request("POST", "/predict", content=image) for image in images])
    return asyncio.run(_overload(server, requests, seconds))


async def _overload(server, requests, seconds):
    async with Client(server.port) as client, Client(server.port) as prober:
        await client.send_all(itertools.islice(requests, AFTERWARDS))
        end = time.monotonic() + seconds / 3
        answered = await client.send_all(
            itertools.takewhile(lambda _: time.monotonic() < end, requests)
        )
        capacity = len(answered) / (seconds / 3)
        result, sent = Overload(resident_mb(server)), []

        async def probe(encoded):
            asked = time.monotonic()
            status = await prober.send(encoded)
            result.probes[status] += 1
            waited = time.monotonic() - asked
            result.slowest_probe_seconds = max(result.slowest_probe_seconds, waited)

        async with asyncio.TaskGroup() as group:
            started, probes = time.monotonic(), itertools.cycle(PROBES)
            while (elapsed := time.monotonic() - started) < seconds:
                while len(sent) < FACTOR * capacity * elapsed:
                    sent.append(group.create_task(client.send(next(requests))))
                group.create_task(probe(next(probes)))
                result.peak_mb = max(result.peak_mb, resident_mb(server))
                await asyncio.sleep(TICK_SECONDS)
        result.during.update(task.result() for task in sent)
        result.afterwards.update(await client.send_all(itertools.islice(requests, AFTERWARDS)))
    return result
