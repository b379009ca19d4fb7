"""What the routes behind the admin token have in common."""

import asyncio
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from oodguard.server.monitoring.logs import log
from oodguard.server.protocol.schemas import ThresholdChange, problems, validated
from oodguard.server.protocol.uploads import SMALL_BODY_BYTES
from oodguard.server.service import service_of
from oodguard.server.serving.deployment import Served
from oodguard.server.serving.thresholds import Change

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
DryRun = Annotated[bool, Query(description="The same as `dry_run` in the body.")]


async def require_token(request: Request, bearer: Bearer) -> None:
    service_of(request).access.check_token(bearer.credentials if bearer else None)


def admin_routes(tag: str) -> APIRouter:
    """These routes read their own bodies: FastAPI would read one before checking the token."""
    return APIRouter(
        tags=[tag],
        dependencies=[Depends(require_token)],
        responses=problems(400, 401, 404, 408, 409, 413, 422, 503),
    )


async def read_json[Schema: BaseModel](request: Request, schema: type[Schema]) -> Schema:
    async with service_of(request).body(request, max_bytes=SMALL_BODY_BYTES) as body:
        return validated(schema, body.json(), strict=True)


async def change_threshold(
    request: Request, make: Callable[[Served], Change], *, dry_run: bool
) -> ThresholdChange:
    """Make a change to the model that all replicas serve, off the event loop, and log it."""

    def made() -> ThresholdChange:
        served = service_of(request).deployment.agreed()
        change, outliers = make(served), served.guard.outliers
        previous = change.before.calibration
        return ThresholdChange.of(
            change.after,
            outliers,
            previous_threshold=previous.threshold,
            previous_outliers_accepted=outliers.accepted_by(previous),
            dry_run=dry_run,
        )

    answer = await asyncio.to_thread(made)
    if not dry_run:
        fields = answer.model_dump(include={"revision", "threshold", "reject_rate", "source"})
        log("threshold changed", request_id=request.state.request_id, **fields)
    return answer
