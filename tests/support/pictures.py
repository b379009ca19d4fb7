"""Synthetic images."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def encode(image, format="PNG", **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def png(width, height, depth, colour_type, rows, **chunks):
    parts = {
        "IHDR": struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0),
        **chunks,
        "IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        "IEND": b"",
    }
    tagged = [name.encode() + data for name, data in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part))
        for part in tagged
    )


def scene(seed, size=(96, 64), tint=(128, 128, 128)):
    """Smooth blotches around a colour: unlike noise, they survive resizing as a photo does."""
    coarse = np.random.default_rng(seed).normal(tint, 35, (6, 6, 3)).clip(0, 255)
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def flat(level, size=(16, 16)):
    """A PNG whose toy score is `level`."""
    return encode(Image.new("RGB", size, (level, level, level)))


def write_classes(root, counts):
    """Write `counts[name]` distinct scenes under each `root/name`, tinted by the class."""
    tints = [(190, 70, 70), (70, 190, 70), (70, 70, 190), (190, 190, 70)]
    classes = sorted({name.split("/")[-1] for name in counts})
    seed = 0
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        tint = tints[classes.index(name.split("/")[-1]) % len(tints)]
        for seed in range(seed + 1, seed + 1 + count):  # noqa: B020
            scene(seed, tint=tint).save(root / name / f"{seed}.png")
    return root
