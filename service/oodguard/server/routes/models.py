"""Routes that list and swap bundles."""

import asyncio

from fastapi import Request
from pydantic import BaseModel, Field

from oodguard.server.protocol.schemas import AdminRequest, takes_json
from oodguard.server.routes.admin import DryRun, admin_routes, read_json
from oodguard.server.service import service_of
from oodguard.server.serving.models_folder import bundle_names

router = admin_routes("models")


class SwapRequest(AdminRequest):
    bundle: str | None = Field(
        max_length=255, description="A name in the models folder; null for the starting BUNDLE."
    )


class Swapped(BaseModel):
    model: str
    digest: str
    threshold: float
    revision: int
    previous_model: str
    dry_run: bool


class Bundles(BaseModel):
    bundles: list[str]


@router.get("/models")
def models(request: Request) -> Bundles:
    """The bundles in the models folder."""
    return Bundles(bundles=bundle_names(service_of(request).settings.models))


@router.post("/model/swap", openapi_extra=takes_json(SwapRequest))
async def swap(request: Request, dry_run: DryRun = False) -> Swapped:
    """Verify and warm a bundle, then serve it at its own γ, on every replica."""
    asked = await read_json(request, SwapRequest)
    dry_run |= asked.dry_run
    deployment = service_of(request).deployment
    before, after = await asyncio.to_thread(deployment.swap, asked.bundle, dry_run=dry_run)
    return Swapped(
        model=after.guard.manifest.name,
        digest=after.guard.bundle.digest,
        threshold=after.revision.calibration.threshold,
        revision=after.revision.number,
        previous_model=before.guard.manifest.name,
        dry_run=dry_run,
    )
