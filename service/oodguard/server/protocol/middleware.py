"""Around every request: its host, id, log line and metrics, and errors turned into JSON."""

import logging
import random
import re
import time
from collections.abc import Awaitable
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oodguard.errors import InvalidValueError, OodguardError, describe_invalid
from oodguard.server.monitoring.logs import log, logger
from oodguard.server.monitoring.metrics import Metrics
from oodguard.server.protocol.hosts import AllowedHosts
from oodguard.text import printable

REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
QUIET_ROUTES = frozenset(
    {"/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready", "/traffic"}
)


def header(scope: Scope, name: bytes) -> str | None:
    """Starlette's `Headers` copies the list, and raises inside for each one that is missing."""
    for key, value in scope["headers"]:
        if key == name:
            return str(value, "latin-1")
    return None


def without_frames[Error: BaseException](error: Error) -> Error:
    """A traceback's frames hold the upload, in cycles that only a garbage collection would free."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


async def error_response(request: Request, error: Exception) -> Response:
    """The one place where an exception becomes a status and a JSON body."""
    if isinstance(error, RequestValidationError):
        error = InvalidValueError(f"The request is not valid: {describe_invalid(error.errors())}.")
    if isinstance(error, HTTPException):
        status, headers = error.status_code, error.headers
        code = HTTPStatus(status).name.lower()
        message = f"{request.method} {request.scope['path']}: {error.detail.lower()}."
    else:
        if not isinstance(error, OodguardError):
            fields = {"request_id": request.state.request_id}
            logger.error("unexpected error", exc_info=error, extra={"fields": fields})
            error = OodguardError("The server failed; its log has the cause, by request id.")
        status, code, message = error.status, error.code, str(error)
        headers = HEADERS_BY_STATUS.get(status)
    request.state.error_code = code
    without_frames(error)
    return JSONResponse({"error": printable(message), "code": code}, status, headers)


class ObserveRequests:
    """Plain ASGI, since Starlette's BaseHTTPMiddleware costs a task and a stream a request."""

    def __init__(self, app: ASGIApp, metrics: Metrics, hosts: AllowedHosts) -> None:
        self._app, self._metrics, self._hosts = app, metrics, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 0
        own_headers = identify(scope)

        def send_and_record(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *own_headers]
                # Before the answer leaves, so that a client's next scrape includes it.
                route = getattr(scope.get("route"), "path", "other")
                record(self._metrics, scope, route, status, time.perf_counter() - started)
            return send(message)

        try:
            self._hosts.check(header(scope, b"host"))
            await self._app(scope, receive, send_and_record)
        except Exception as error:
            if status:
                raise
            response = await error_response(Request(scope), error)
            await response(scope, receive, send_and_record)


def identify(scope: Scope) -> list[tuple[bytes, bytes]]:
    """Give the request its id, and return the headers that every answer has."""
    given = header(scope, b"x-request-id")
    request_id = given if given and REQUEST_ID.fullmatch(given) else random.randbytes(8).hex()
    scope.setdefault("state", {})["request_id"] = request_id
    return [(b"x-request-id", request_id.encode()), (b"x-content-type-options", b"nosniff")]


def record(metrics: Metrics, scope: Scope, route: str, status: int, seconds: float) -> None:
    state = scope["state"]
    metrics.request(route, status, seconds)
    if "error_code" in state:
        metrics.error(state["error_code"])
    level = logging.DEBUG if route in QUIET_ROUTES else logging.INFO
    log(
        "request",
        logging.WARNING if status >= 500 else level,
        method=scope["method"],
        path=scope["path"][:200],
        status=status,
        milliseconds=round(seconds * 1000, 2),
        **state,
    )
