"""Routes that show and change γ."""

from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Request

from oodguard.server.protocol.schemas import (
    FILES,
    HISTOGRAM_BINS,
    RateRequest,
    RecalibrateRequest,
    RollbackRequest,
    ScoreHistogram,
    ThresholdChange,
    ThresholdHistory,
    ThresholdState,
    blank_fields,
    problems,
    takes,
    takes_json,
    validated,
    with_fields,
)
from oodguard.server.routes.admin import DryRun, admin_routes, change_threshold, read_json
from oodguard.server.service import service_of
from oodguard.server.serving.recalibration import MAX_CALIBRATION_UPLOADS, recalibrate

Last = Annotated[int | None, Query(ge=1, lt=2**31, description="Only so many of the latest.")]

router = APIRouter(tags=["threshold"], responses=problems(503))
admin_router = admin_routes("threshold")


@router.get("/threshold")
def threshold(request: Request) -> ThresholdState:
    """The live γ."""
    served = service_of(request).served
    return ThresholdState.of(served.revision, served.guard.outliers)


@router.get("/threshold/history", responses=problems(422))
def history(request: Request, last: Last = None) -> ThresholdHistory:
    """Every revision of γ for this bundle."""
    served = service_of(request).served
    revisions, outliers = served.threshold.store.history(last), served.guard.outliers
    return ThresholdHistory(revisions=[ThresholdState.of(each, outliers) for each in revisions])


@router.get("/threshold/histogram")
def histogram(request: Request) -> ScoreHistogram:
    """The calibration scores behind the live γ."""
    revision = service_of(request).served.revision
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
            "multipart/form-data": with_fields("images", images=FILES, **blank_fields(RateRequest)),
        }
    ),
)
async def recalibrate_threshold(request: Request, dry_run: DryRun = False) -> ThresholdChange:
    """Set γ from a reject rate, by hand, or from uploaded in-distribution images."""
    service = service_of(request)
    async with service.body(request, max_files=MAX_CALIBRATION_UPLOADS) as body:
        asked = validated(RecalibrateRequest, body.options(), strict=body.raw is not None)
        asked.dry_run |= dry_run
        return await change_threshold(
            request, lambda served: recalibrate(served, asked, body.files), dry_run=asked.dry_run
        )


@admin_router.post("/threshold/rollback", openapi_extra=takes_json(RollbackRequest))
async def rollback(request: Request, dry_run: DryRun = False) -> ThresholdChange:
    """Return to an earlier revision's γ and scores, recorded as a new revision."""
    asked = await read_json(request, RollbackRequest)
    asked.dry_run |= dry_run
    return await change_threshold(
        request,
        lambda served: served.threshold.roll_back(asked.revision, asked),
        dry_run=asked.dry_run,
    )
