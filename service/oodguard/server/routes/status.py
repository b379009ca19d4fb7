"""Routes about the server itself: the model, probes, metrics and the page."""

from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from oodguard.errors import UnavailableError
from oodguard.images import MAX_DECODED_PIXELS, MAX_IMAGE_BYTES
from oodguard.server.protocol.schemas import ModelInfo, problems
from oodguard.server.protocol.uploads import MAX_REQUEST_BYTES
from oodguard.server.service import service_of
from oodguard.teaching.sources import why_not_teachable

STATIC = Path(__file__).parents[1] / "static"
PAGE_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"

# Else a browser could mix one release's page with another's scripts.
REVALIDATE = {"Cache-Control": "no-cache"}


class PageFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(REVALIDATE)
        return response


router = APIRouter(tags=["status"])


@router.get("/model", responses=problems(503))
def model(request: Request) -> ModelInfo:
    """The bundle's manifest, the device in use, and the limits on requests."""
    service = service_of(request)
    served = service.served
    guard = served.guard
    return ModelInfo(
        **dict(guard.manifest),
        digest=guard.bundle.digest,
        device=guard.engine.device,
        variant=guard.variant,
        device_note=guard.engine.device_note,
        limits={
            "image_bytes": min(MAX_IMAGE_BYTES, service.uploads.capacity),
            "request_bytes": min(MAX_REQUEST_BYTES, service.uploads.capacity),
            "decoded_pixels": MAX_DECODED_PIXELS,
            "batch_files": service.max_batch,
        },
        review=service.settings.review,
        cannot_teach=why_not_teachable(guard, served.revision.calibration),
        examples=service.examples is not None,
    )


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz", responses=problems(503))
async def readyz(request: Request) -> dict[str, str]:
    """The right model is warm, γ has been read, and the server is not shutting down."""
    service = service_of(request)
    if service.stopping:
        raise UnavailableError("The server is shutting down.")
    service.deployment.check_ready()
    if problem := service.deployment.problem:
        raise UnavailableError(problem)
    return {"status": "ready"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    service = service_of(request)
    text = await service.metrics.exposition(service.deployment.current.guard)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(
        STATIC / "index.html", headers={"Content-Security-Policy": PAGE_POLICY} | REVALIDATE
    )
