"""Routes that show and change γ."""

import asyncio
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from oodguard.server.logs import log
from oodguard.server.recalibration import MAX_CALIBRATION_UPLOADS, recalibrate
from oodguard.server.schemas import (
    FILES,
    RecalibrateRequest,
    RollbackRequest,
    ScoreHistogram,
    ThresholdChange,
    ThresholdHistory,
    ThresholdState,
    problems,
    takes,
    validated,
    with_fields,
)
from oodguard.server.service import service_of
from oodguard.server.thresholds import Change
from oodguard.server.uploads import MAX_REQUEST_BYTES, read_body

HISTOGRAM_BINS = 40
SMALL_BODY_BYTES = 65_536

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
DryRun = Annotated[bool, Query(description="The same as `dry_run` in the body.")]


async def require_token(request: Request, bearer: Bearer) -> None:
    service_of(request).check_token(bearer.credentials if bearer else None)


router = APIRouter(tags=["threshold"])
# These routes read their own bodies: FastAPI would read one before checking the token.
admin_router = APIRouter(
    tags=["threshold"],
    dependencies=[Depends(require_token)],
    responses=problems(400, 401, 408, 413, 422, 503),
)


@router.get("/threshold")
def threshold(request: Request) -> ThresholdState:
    """The live γ."""
    return ThresholdState.of(service_of(request).threshold.current)


@router.get("/threshold/history", responses=problems(503))
def history(request: Request) -> ThresholdHistory:
    """Every revision of γ for this bundle."""
    revisions = service_of(request).threshold.history()
    return ThresholdHistory(revisions=[ThresholdState.of(revision) for revision in revisions])


@router.get("/threshold/histogram")
def histogram(request: Request) -> ScoreHistogram:
    """The calibration scores behind the live γ."""
    revision = service_of(request).threshold.current
    counts, edges = np.histogram(revision.calibration.scores, HISTOGRAM_BINS)
    return ScoreHistogram(
        edges=edges.tolist(),
        counts=counts.tolist(),
        threshold=revision.calibration.threshold,
        revision=revision.number,
    )


@admin_router.post(
    "/threshold/recalibrate",
    openapi_extra=takes(
        {
            "application/json": RecalibrateRequest.model_json_schema(),
            "multipart/form-data": with_fields(
                "images", images=FILES, **RecalibrateRequest.model_json_schema()["properties"]
            ),
        }
    ),
)
async def recalibrate_threshold(request: Request, dry_run: DryRun = False) -> ThresholdChange:
    """Set γ from a reject rate, by hand, or from uploaded in-distribution images."""
    service = service_of(request)
    async with read_body(
        request, service.uploads, max_bytes=MAX_REQUEST_BYTES, max_files=MAX_CALIBRATION_UPLOADS
    ) as body:
        is_form = body.raw is None
        # Browsers send the fields that were left blank.
        values = {k: v for k, v in body.fields.items() if v} if is_form else body.json()
        asked = validated(RecalibrateRequest, values, strict=not is_form)
        asked.dry_run |= dry_run
        change = await asyncio.to_thread(
            recalibrate, service.guard, service.threshold, asked, body.files
        )
    return _acknowledge(request, change, dry_run=asked.dry_run)


@admin_router.post(
    "/threshold/rollback",
    openapi_extra=takes({"application/json": RollbackRequest.model_json_schema()}),
)
async def rollback(request: Request, dry_run: DryRun = False) -> ThresholdChange:
    """Return to an earlier revision's γ and scores, recorded as a new revision."""
    service = service_of(request)
    async with read_body(request, service.uploads, max_bytes=SMALL_BODY_BYTES, max_files=0) as body:
        asked = validated(RollbackRequest, body.json(), strict=True)
    dry_run |= asked.dry_run
    change = await asyncio.to_thread(service.threshold.roll_back, asked.revision, dry_run=dry_run)
    return _acknowledge(request, change, dry_run=dry_run)


def _acknowledge(request: Request, change: Change, *, dry_run: bool) -> ThresholdChange:
    answer = ThresholdChange.of(
        change.after, previous_threshold=change.before.calibration.threshold, dry_run=dry_run
    )
    if not dry_run:
        fields = answer.model_dump(include={"revision", "threshold", "reject_rate", "source"})
        log("threshold changed", request_id=request.state.request_id, **fields)
    return answer
