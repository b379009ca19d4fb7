"""Large requests of the wrong shape, and the largest images, with an eye on /healthz and memory."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from tests.faults.wire import resident_mb
from tests.support.pictures import encode
from tests.support.processes import repeating

FORM = "multipart/form-data; boundary=x"
PART = b'--x\r\nContent-Disposition: form-data; name="a"; filename="a"\r\n\r\n'
TENSOR = b'{"inputs":[{"name":"image","datatype":"%s","shape":%s,"data":['
# The start of a body, what fills it, and its end.
JSON_SHAPES = [
    (TENSOR % (b"UINT8", b"[8,224,224,3]"), b"0,", b"0]}]}"),
    (TENSOR % (b"FP32", b"[8,3,224,224]"), b"0.5,", b"0]}]}"),
    (TENSOR % (b"BYTES", b"[1]"), b'"a",', b'"a"]}]}'),
    (TENSOR % (b"BYTES", b"[1]") + b'"', b"AAAA", b'"]}]}'),
    (b'{"image":[', b"{},", b"{}]}"),
    (b'{"ids":', b"[", b""),
    (b'{"image":"\\ud83d\\ude00', b"A", b'"}'),
    (b'{"image":"', b"\\n", b'"}'),
    (b'{"', b"k", b'":1}'),
    (b'{"threshold":', b"1", b"}"),
    (b"", b" ", b"{"),
]
FORM_SHAPES = [(b"", b"\r\n", b""), (b"", PART + b"\r\n", b"--x--"), (PART, b"\r\n--xy", b"")]


@dataclass
class Strain:
    slowest_answer: float = 0
    slowest_probe: float = 0
    peak_mb: float = 0


@contextmanager
def watching(server):
    strain = Strain()
    with (
        repeating(lambda: server.http.get("/healthz").elapsed, threads=1) as probes,
        repeating(lambda: resident_mb(server), threads=1) as totals,
    ):
        yield strain
    strain.slowest_probe = max(probes).total_seconds()
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    # The kernel knows one process's exact peak. That of several together can only be sampled.
    strain.peak_mb = max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6, *totals)


def send_misshapen_bodies(server, size):
    """Send each shape to each POST route of the OpenAPI document, and expect a client error."""
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [path.format(name="oodguard") for path, each in paths.items() if "post" in each]
    with watching(server) as strain:
        for kind, shapes in (("application/json", JSON_SHAPES), (FORM, FORM_SHAPES)):
            headers = {"Content-Type": kind, "Authorization": f"Bearer {server.token}"}
            for start, filler, end in shapes:
                body = start + filler * (size // len(filler)) + end
                for route in routes:
                    began = time.monotonic()
                    answer = server.http.post(route, content=body, headers=headers)
                    strain.slowest_answer = max(strain.slowest_answer, time.monotonic() - began)
                    assert answer.is_client_error, (route, start, filler, answer.text)
                    assert len(answer.content) < 10_000
    return strain


def send_uploads_then_huge_images(server, rounds):
    """Fill the upload budget with files that are no images, then decode 70 MP with alpha."""
    junk, turned = bytes(95_000_000), Image.Exif()
    turned[274] = 6
    huge = encode(Image.new("RGBA", (10_000, 7_000), (9, 9, 9, 9)), compress_level=1, exif=turned)
    with watching(server) as strain, ThreadPoolExecutor(5) as pool:
        for body, count, status in ((junk, 5, 415), (huge, 2, 200)):
            for answer in pool.map(server.predict, [body] * count * rounds):
                assert answer.status_code == status
    return strain
