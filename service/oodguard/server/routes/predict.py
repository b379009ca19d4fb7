"""Routes that judge images."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from oodguard.errors import OodguardError, UsageError
from oodguard.guard import Verdict
from oodguard.images import MAX_IMAGE_BYTES
from oodguard.options import DEFAULT_TOP_K
from oodguard.server.monitoring.metrics import Metrics
from oodguard.server.protocol.hosts import AllowedHosts
from oodguard.server.protocol.middleware import ObserveRequests, header
from oodguard.server.protocol.schemas import (
    FILE,
    FILES,
    MAY_NEED_KEY,
    BatchResults,
    Problem,
    problems,
    takes,
    with_fields,
)
from oodguard.server.protocol.uploads import Body
from oodguard.server.service import predictor_of

TopK = Annotated[int, Query(ge=1, description="How many classes to list.")]

PREDICT_PATH = "/predict"
ENVELOPE_BYTES = 65_536
BASE64_GROWTH = 1.4  # four thirds, and line breaks
ONE_IMAGE = takes(
    {
        "multipart/form-data": with_fields("image", image=FILE),
        "application/octet-stream": FILE,
        "application/json": with_fields("image", image={"type": "string"}),
    }
)

router = APIRouter(tags=["predictions"], responses=problems(400, 401, 408, 413, 415, 422, 503))


def one_image_body(request: Request) -> AbstractAsyncContextManager[Body]:
    growth = BASE64_GROWTH if "json" in (header(request.scope, b"content-type") or "") else 1
    max_bytes = int(MAX_IMAGE_BYTES * growth) + ENVELOPE_BYTES
    return predictor_of(request).body(request, max_bytes=max_bytes, max_files=1)


@router.post(PREDICT_PATH, openapi_extra=ONE_IMAGE | MAY_NEED_KEY)
async def predict(request: Request, top_k: TopK = DEFAULT_TOP_K) -> Verdict:
    """Judge one image: a multipart file, a raw body, or base64 in JSON. A rejection is a 200."""
    service = predictor_of(request)
    service.admit(request)
    async with one_image_body(request) as body:
        [outcome] = await service.predict([await body.single_image()], top_k)
    if isinstance(outcome, OodguardError):
        raise outcome
    request.scope["state"]["rejected"] = outcome.rejected
    return outcome


class Shortcut:
    """Answers a plain POST /predict ahead of FastAPI's layers, which cost as much as the rest."""

    def __init__(self, app: FastAPI, metrics: Metrics, hosts: AllowedHosts) -> None:
        self._app, self._observed = app, ObserveRequests(self._answer, metrics, hosts)
        self._route = Route(PREDICT_PATH, predict)  # Its path labels the request's metrics.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_predict = scope.get("path") == PREDICT_PATH and scope.get("method") == "POST"
        handle = self._observed if is_predict and not scope["query_string"] else self._app
        await handle(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"], scope["route"] = self._app, self._route
        verdict = await predict(Request(scope, receive))
        for message in messages_of(verdict):
            await send(message)


def messages_of(verdict: Verdict, headers: Sequence[tuple[bytes, bytes]] = ()) -> list[Message]:
    body = verdict.__pydantic_serializer__.to_json(verdict)
    own = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json"), *headers]
    return [
        {"type": "http.response.start", "status": 200, "headers": own},
        {"type": "http.response.body", "body": body},
    ]


@router.post(
    "/predict/batch",
    openapi_extra=takes({"multipart/form-data": with_fields("images", images=FILES)})
    | MAY_NEED_KEY,
)
async def predict_batch(request: Request, top_k: TopK = DEFAULT_TOP_K) -> BatchResults:
    """Judge several multipart files. A bad one gets an error in its place, and fails no other."""
    service = predictor_of(request)
    service.admit(request)
    async with service.body(request, max_files=service.max_batch) as body:
        if not body.files:
            raise UsageError("Send multipart files, as in `-F images=@a.jpg -F images=@b.jpg`.")
        outcomes = await service.predict(body.files, top_k)
    results: list[Verdict | Problem] = []
    for outcome in outcomes:
        if isinstance(outcome, OodguardError):
            service.metrics.error(outcome.code)
            results.append(Problem(error=str(outcome), code=outcome.code))
        else:
            results.append(outcome)
    return BatchResults(results=results)
