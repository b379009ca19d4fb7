"""The Open Inference Protocol v2 routes, which KServe and Triton clients call."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from oodguard.errors import (
    NotFoundError,
    NotReadyError,
    OodguardError,
    UnavailableError,
)
from oodguard.server.protocol.inference_protocol import (
    HEADER_LENGTH,
    OUTPUTS,
    InferRequest,
    read_request,
    write_response,
)
from oodguard.server.protocol.schemas import MAY_NEED_KEY, problems, takes_json
from oodguard.server.protocol.uploads import NamedFile
from oodguard.server.routes.status import readyz
from oodguard.server.service import predictor_of
from oodguard.server.serving.predictor import ANY_MODEL

ONLY_VERSION = "1"

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"], responses=problems(404, 503))


async def _check_model(request: Request, name: str) -> None:
    names = {ANY_MODEL, *await predictor_of(request).model_names(name)}
    if name not in names:
        raise NotFoundError(f"There is no model {name!r}; use {' or '.join(sorted(names))}.")
    if request.path_params.get("version", ONLY_VERSION) != ONLY_VERSION:
        raise NotFoundError(f"The model has only version {ONLY_VERSION}.")


@router.get("")
async def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data"]
    return {"name": "oodguard", "version": version("oodguard"), "extensions": extensions}


@router.get("/health/live")
async def server_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready", responses=problems(400))
async def server_ready(request: Request) -> dict[str, bool]:
    try:
        await readyz(request)
    except UnavailableError as error:
        raise NotReadyError(str(error)) from error
    return {"ready": True}


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}", include_in_schema=False)
async def model_metadata(request: Request, name: str) -> dict[str, Any]:
    await _check_model(request, name)
    return {
        "name": name,
        "versions": [ONLY_VERSION],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [{"name": n, "datatype": type_, "shape": [-1]} for n, type_ in OUTPUTS.items()],
    }


@router.get("/models/{name}/ready", responses=problems(400))
@router.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
async def model_ready(request: Request, name: str) -> dict[str, Any]:
    ready = await server_ready(request)
    await _check_model(request, name)
    return {"name": name, **ready}


@router.post(
    "/models/{name}/infer",
    openapi_extra=takes_json(InferRequest) | MAY_NEED_KEY,
    responses=problems(400, 401, 408, 413, 415, 422),
)
@router.post("/models/{name}/versions/{version}/infer", include_in_schema=False)
async def infer(request: Request, name: str) -> Response:
    """Judge the images in the input `image`. The protocol has one status for the whole request."""
    service = predictor_of(request)
    service.admit(request)
    await _check_model(request, name)
    async with service.body(request) as body:
        length = request.headers.get(HEADER_LENGTH)
        asked, images = await body.parse(
            lambda: read_request(body.raw or b"", length, service.max_batch)
        )
        outcomes = await service.predict([NamedFile("", image) for image in images], top_k=1)
    verdicts = []
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, OodguardError):
            raise type(outcome)(f"image[{index}]: {outcome}")
        verdicts.append(outcome)
    document, binary = write_response(asked, name, verdicts)
    if not binary:
        return Response(document, media_type="application/json")
    headers = {HEADER_LENGTH: str(len(document))}
    return Response(document + binary, headers=headers, media_type="application/octet-stream")
