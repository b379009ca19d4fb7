"""The time of each HTTP route, for the `commands` benchmark."""

import base64
import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.speed.client import closed_loop, request
from benchmarks.speed.limit import Limit
from oodguard.runtime.machine import usable_cores

TOKEN = secrets.token_hex(16)
ADMIN = {"Authorization": f"Bearer {TOKEN}"}
BATCH_FILES = 6  # Ten times this is within the server's default limit.
READ_ONLY = (
    *("/", "/docs", "/openapi.json", "/healthz", "/readyz", "/metrics", "/model", "/models"),
    *("/threshold", "/threshold/history", "/threshold/histogram", "/traffic"),
    "/threshold/preview?reject_rate=0.1",
)
BRIEF_SHARE = 0.1  # Of the time for a route that judges images.


@dataclass(frozen=True)
class Timing:
    what: str
    size: str
    seconds: float
    limit_seconds: float | None = None
    peak_mb: float | None = None


def as_json(route: str, content: Any, headers: Mapping[str, str] | None = None) -> bytes:
    return request(json.dumps(content).encode(), "application/json", route, headers)


def as_files(
    route: str, field: str, files: Sequence[bytes], headers: Mapping[str, str] | None = None
) -> bytes:
    boundary = secrets.token_hex(16)
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="{field}"; filename='
    parts = (f'{head}"{at}"\r\n\r\n'.encode() + file + b"\r\n" for at, file in enumerate(files))
    body = b"".join(parts) + f"--{boundary}--\r\n".encode()
    return request(body, f"multipart/form-data; boundary={boundary}", route, headers)


def _text(photo: bytes) -> str:
    return base64.b64encode(photo).decode()


def _as_tensor(photo: bytes) -> bytes:
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [_text(photo)]}
    return as_json("POST /v2/models/oodguard/infer", {"inputs": [tensor]})


Envelopes = Mapping[str, Callable[[bytes], bytes]]
JPEG_ENVELOPES: Envelopes = {
    "`/predict`, raw JPEG": request,
    "`/predict`, multipart": lambda photo: as_files("POST /predict", "image", [photo]),
    "`/predict`, base64": lambda photo: as_json("POST /predict", {"image": _text(photo)}),
    "`/v2` infer, base64": _as_tensor,
}
PNG_ENVELOPES: Envelopes = {"`/predict`, raw PNG": request}


def single_images(
    port: int,
    limit: Limit,
    envelopes: Envelopes,
    size: str,
    photos: Sequence[bytes],
    seconds: float,
) -> Iterator[Timing]:
    """The time that a request takes from a saturated server."""
    limit.use(photos, [limit.batch])
    least = 1 / limit.rate(seconds)
    for what, wrap in envelopes.items():
        run = closed_loop(port, list(map(wrap, photos)), 8 * usable_cores(), seconds)
        yield Timing(f"{what}, saturated", size, 1 / run.rate, least)


def batches(port: int, photos: Sequence[bytes], rate: float, seconds: float) -> Iterator[Timing]:
    for count in (BATCH_FILES, 10 * BATCH_FILES):
        groups = [photos[at * count :][:count] for at in range(len(photos) // count)]
        requests = [as_files("POST /predict/batch", "images", group) for group in groups]
        run = closed_loop(port, requests, 1, seconds)
        if any("error" in each for one in run.answers for each in json.loads(one)["results"]):
            raise SystemExit("An image of a batch was not judged.")
        yield Timing("`/predict/batch`", f"{count} photos", 1 / run.rate, count / rate)


def recalibration(port: int, photos: Sequence[bytes], rate: float) -> Timing:
    upload = as_files("POST /threshold/recalibrate", "images", photos, ADMIN)
    taken = closed_loop(port, [upload], 1, seconds=0).seconds
    return Timing("`/threshold/recalibrate`", f"{len(photos):,} photos", taken, len(photos) / rate)


def without_images(port: int, seconds: float) -> Iterator[Timing]:
    gets = (f"GET {path}" for path in READ_ONLY)
    requests = {route: request(b"", route=route, headers=ADMIN) for route in gets}
    for route, content in (
        ("POST /threshold/recalibrate", {"reject_rate": 0.1}),
        ("POST /threshold/rollback", {"revision": 1}),
    ):
        requests[route] = as_json(route, content, ADMIN)
    for route, message in requests.items():
        closed_loop(port, [message], 1, seconds=0)
        run = closed_loop(port, [message], 1, BRIEF_SHARE * seconds)
        yield Timing(f"`{route}`", "", median(run.milliseconds) / 1000)
