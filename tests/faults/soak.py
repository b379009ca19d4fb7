"""A long run of every kind of request, watching the server's memory."""

import base64
import itertools
from collections import Counter

from tests.faults.wire import request, resident_mb, send_all
from tests.support.pictures import encode, scene

LEGS = 10


def soak(server, count):
    """Return the statuses, and the resident megabytes after each tenth of the requests."""
    requests = []
    for seed in range(200):
        image = encode(scene(seed, tint=(seed + 30,) * 3), "JPEG")
        text = base64.b64encode(image).decode()
        tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [text]}
        requests += [
            request("POST", "/predict", content=image),
            request("POST", "/predict", files={"image": image}),
            request("POST", "/predict", json={"image": text}),
            request("POST", "/v2/models/oodguard/infer", json={"inputs": [tensor]}),
            request("POST", "/predict", content=image[:seed]),
        ]
    requests += [request("GET", path) for path in ("/metrics", "/traffic", "/nowhere")]
    endless, statuses, megabytes = itertools.cycle(requests), Counter(), []
    for _ in range(LEGS):
        statuses.update(send_all(server, itertools.islice(endless, count // LEGS)))
        megabytes.append(resident_mb(server))
    return statuses, megabytes
