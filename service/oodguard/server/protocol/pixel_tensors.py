"""UINT8 tensors of the Open Inference Protocol, read without a Python object for each value."""

import json
import math
import re

import numpy as np

from oodguard.errors import InvalidValueError, UsageError
from oodguard.images import Pixels
from oodguard.server.protocol.json_bodies import PIECE_BYTES, count

NUMERIC_DATA = re.compile(rb'"data"\s{0,64}+:\s{0,64}+(\[)[\s\[]{0,256}+[-\d]')
BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")
NOT_PIXELS = "The data of a UINT8 input must be whole numbers from 0 to 255."


def cut_out_numbers(document: bytes) -> tuple[bytes, bytes | None]:
    """Return the JSON with its numeric `data` array left empty, and that array's text."""
    match = NUMERIC_DATA.search(document)
    if match is None:
        return document, None
    start, limit = match.start(1), len(document)
    for after_the_array in (b'"', b"}"):
        if (found := document.find(after_the_array, start, limit)) >= 0:
            limit = found
    end = document.rfind(b"]", start, limit) + 1
    if not end:
        raise UsageError("The input's data must be an array of numbers alone, or of strings alone.")
    view = memoryview(document)
    return b"".join([view[:start], b"[]", view[end:]]), document[start:end]


def read_pixels(shape: list[int], numbers: bytes | None, binary: memoryview) -> list[Pixels]:
    """Return each image of a tensor that came as JSON text, flat or nested, or else as bytes."""
    if len(shape) != 4 or shape[3] != 3 or 0 in shape:
        raise InvalidValueError(
            f"A UINT8 input is RGB pixels shaped [N, H, W, 3], with no side of 0; not {shape}."
        )
    size = math.prod(shape)
    if size != (len(binary) if numbers is None else count(numbers, b",", most=size) + 1):
        raise InvalidValueError(f"The input's shape is {shape}: it needs exactly {size:,} values.")
    values = binary if numbers is None else _parse(numbers)
    if len(values) != size:
        raise InvalidValueError(NOT_PIXELS)
    return list(np.frombuffer(values, np.uint8).reshape(shape))


def _parse(numbers: bytes) -> bytearray:
    values, start = bytearray(), 0
    while start < len(numbers):
        end = start + PIECE_BYTES
        if end < len(numbers):
            end = numbers.rfind(b",", start, end)
        piece = numbers[start : max(start, end)].translate(BRACKETS_TO_SPACES)
        if not piece or piece.translate(None, b"0123456789, \t\r\n"):
            raise InvalidValueError(NOT_PIXELS)
        try:
            values += bytes(json.loads(b"[%s]" % piece))
        except ValueError as error:
            raise InvalidValueError(NOT_PIXELS) from error
        start = end + 1
    return values
