"""Damaged images, and requests generated from the OpenAPI document."""

import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.faults.wire import request, send_all
from tests.support.pictures import encode, scene

ENCODINGS = [
    ("JPEG", "RGB", {}),
    ("JPEG", "CMYK", {"progressive": True}),
    ("PNG", "RGBA", {}),
    ("PNG", "P", {"transparency": 3}),
    ("WEBP", "RGB", {}),
    ("WEBP", "RGBA", {"lossless": True}),
    ("AVIF", "RGB", {"speed": 10}),
    ("GIF", "P", {}),
    ("BMP", "RGB", {}),
    ("TIFF", "RGB", {"compression": "tiff_lzw"}),
    ("TIFF", "L", {}),
]
HEADER_BYTES = 200
CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance,ignored_auth"


def mutated(image, rng):
    data = bytearray(image)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(min(len(data), rng.choice([HEADER_BYTES, len(data)])) + 1)
        length = rng.choice([1, 1, 2, 4, 32])
        match rng.choice(["noise", "noise", "extreme", "drop", "repeat", "cut"]):
            case "noise":
                data[at : at + length] = rng.randbytes(length)
            case "extreme":
                data[at : at + length] = bytes([rng.choice([0, 127, 255])]) * length
            case "drop":
                del data[at : at + length]
            case "repeat":
                data[at:at] = data[at : at + length]
            case "cut":
                del data[rng.randrange(len(data) + 1) :]
    return bytes(data)


def send_mutated_images(server, count):
    rng = random.Random(0)
    sound = [encode(scene(0).convert(mode), format, **more) for format, mode, more in ENCODINGS]
    images = (mutated(rng.choice(sound), rng) for _ in range(count))
    return Counter(send_all(server, (request("POST", "/predict", content=each) for each in images)))


def run_schemathesis(server, folder, examples, phases):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    options = {
        "header": f"Authorization: Bearer {server.token}",
        "checks": CHECKS,
        "phases": phases,
        "max-examples": examples,
        "seed": 0,
        "request-timeout": 60,
        "suppress-health-check": "all",
    }
    (folder / "schemathesis.toml").write_text('[parameters]\n"path.name" = "oodguard"\n')
    arguments = [f"--{name}={value}" for name, value in options.items()]
    return subprocess.run([*command, *arguments], cwd=folder, capture_output=True, text=True)
