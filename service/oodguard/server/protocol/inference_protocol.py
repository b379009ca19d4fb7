"""The bodies of the Open Inference Protocol v2, with Triton's binary tensor extension."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from oodguard.errors import InvalidValueError, TooLargeError, UsageError
from oodguard.guard import Verdict
from oodguard.images import Pixels
from oodguard.server.protocol.json_bodies import from_base64, parse_object
from oodguard.server.protocol.pixel_tensors import cut_out_numbers, read_pixels
from oodguard.server.protocol.schemas import validated

HEADER_LENGTH = "Inference-Header-Content-Length"
LENGTH_BYTES = 4
# Double precision, so that the numbers are the very ones that /predict gives.
OUTPUTS = {
    "label": "BYTES",
    "confidence": "FP64",
    "ood_score": "FP64",
    "rejected": "BOOL",
    "p_value": "FP64",
    "uncertain": "BOOL",
}
NUMPY_TYPES = {"FP64": "<f8", "BOOL": "?"}

Count = Annotated[int, Field(ge=0, lt=2**31)]


class Parameters(BaseModel):
    """Those of the binary extension. Others are ignored, as the protocol asks."""

    binary_data_size: Count | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class Input(BaseModel):
    name: Literal["image"]
    datatype: Literal["BYTES", "UINT8"]
    shape: list[Count] = Field(max_length=8, examples=[[1]])
    # Of any type here, since pydantic would report on each wrong element.
    data: list[Any] | None = Field(
        None, description="BYTES: each image file, in base64. UINT8: RGB pixels, [N, H, W, 3]."
    )
    parameters: Parameters | None = None


class Output(BaseModel):
    name: str = Field(max_length=100)
    parameters: Parameters | None = None


class InferRequest(BaseModel):
    id: str | None = Field(None, max_length=65_536)
    inputs: list[Input] = Field(min_length=1, max_length=1)
    outputs: list[Output] | None = Field(None, max_length=len(OUTPUTS))
    parameters: Parameters | None = None


def read_request(
    raw: bytes, header_length: str | None, max_images: int
) -> tuple[InferRequest, Sequence[bytes | Pixels]]:
    """Split a body into its JSON and its images."""
    try:
        split = len(raw) if header_length is None else int(header_length)
    except ValueError:
        split = -1
    if not 0 <= split <= len(raw):
        raise UsageError(f"{HEADER_LENGTH} must be a number of bytes within the body.")
    document, numbers = cut_out_numbers(raw[:split])
    asked = validated(InferRequest, parse_object(document), strict=True)
    for output in asked.outputs or []:
        if output.name not in OUTPUTS:
            raise InvalidValueError(f"The outputs are {', '.join(OUTPUTS)}; not {output.name!r}.")
    [tensor], binary = asked.inputs, memoryview(raw)[split:]
    size = (tensor.parameters or Parameters()).binary_data_size
    if (size or 0) != len(binary):
        raise UsageError(f"binary_data_size is {size}, and {len(binary)} bytes follow the JSON.")
    is_pixels = tensor.datatype == "UINT8"
    if not is_pixels and (numbers or len(tensor.shape) > 2):
        raise InvalidValueError(
            "A BYTES input is image files, shaped [N] or [N, 1]. Send pixels as UINT8."
        )
    if math.prod(tensor.shape[:-3] if is_pixels else tensor.shape) > max_images:
        raise TooLargeError(f"The request has more than the limit of {max_images} images.")
    if is_pixels:
        in_json = size is None and tensor.data == []
        return asked, read_pixels(tensor.shape, numbers if in_json else None, binary)
    return asked, _read_files(tensor, None if size is None else binary)


def _read_files(tensor: Input, binary: memoryview | None) -> list[bytes]:
    count = math.prod(tensor.shape)
    if binary is not None:
        images = _elements(binary, count)
    else:
        rows = (row if isinstance(row, list) else [row] for row in tensor.data or [])
        texts = [text for row in rows for text in row]
        if not all(isinstance(text, str) for text in texts):
            raise InvalidValueError("The data of a BYTES input must be image files in base64.")
        images = list(map(from_base64, texts)) if len(texts) == count else []
    if not images:
        raise InvalidValueError(
            f"The input's shape is {tensor.shape}: it needs that many images, and at least one."
        )
    return images


def write_response(
    asked: InferRequest, model_name: str, verdicts: Sequence[Verdict]
) -> tuple[bytes, bytes]:
    """Return the JSON, and the binary tensors that follow it."""
    all_binary = (asked.parameters or Parameters()).binary_data_output
    outputs, binary = [], b""
    for output in asked.outputs or [Output(name=name) for name in OUTPUTS]:
        datatype, values = OUTPUTS[output.name], [getattr(each, output.name) for each in verdicts]
        tensor: dict[str, Any] = {"name": output.name, "datatype": datatype, "shape": [len(values)]}
        as_binary = (output.parameters or Parameters()).binary_data
        if all_binary if as_binary is None else as_binary:
            packed = _packed(values, datatype)
            tensor["parameters"] = {"binary_data_size": len(packed)}
            binary += packed
        else:
            tensor["data"] = values
        outputs.append(tensor)
    document = {
        "model_name": model_name,
        **({} if asked.id is None else {"id": asked.id}),
        "parameters": verdicts[0].model_dump(include={"model", "revision", "threshold"}),
        "outputs": outputs,
    }
    return json.dumps(document).encode(), binary


def _elements(binary: memoryview, count: int) -> list[bytes]:
    """Read `count` strings, each after its length, that fill `binary` exactly."""
    elements, end = [], 0
    for _ in range(count):
        start = end + LENGTH_BYTES
        end = start + int.from_bytes(binary[end:start], "little")
        elements.append(bytes(binary[start:end]))
    if end != len(binary):
        raise UsageError(f"The binary data is not {count} images, each after its 4-byte length.")
    return elements


def _packed(values: list[Any], datatype: str) -> bytes:
    if datatype in NUMPY_TYPES:
        return np.array(values, NUMPY_TYPES[datatype]).tobytes()
    texts = (value.encode() for value in values)
    return b"".join(len(text).to_bytes(LENGTH_BYTES, "little") + text for text in texts)
