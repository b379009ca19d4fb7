"""Routes that list and swap bundles."""

import asyncio

from fastapi import Request

from oodguard.server.protocol.schemas import FILES, blank_fields, takes, validated, with_fields
from oodguard.server.protocol.swap_schemas import Bundles, Swapped, SwapRequest
from oodguard.server.routes.admin import DryRun, admin_routes
from oodguard.server.service import service_of
from oodguard.server.serving.models_folder import bundle_names
from oodguard.server.serving.recalibration import MAX_CALIBRATION_UPLOADS
from oodguard.server.serving.swapping.run import swap_model

router = admin_routes("models")


@router.get("/models")
def models(request: Request) -> Bundles:
    """The bundles in the models folder."""
    return Bundles(bundles=bundle_names(service_of(request).settings.models))


@router.post(
    "/model/swap",
    openapi_extra=takes(
        {
            "application/json": SwapRequest.model_json_schema(),
            "multipart/form-data": with_fields("bundle", images=FILES, **blank_fields(SwapRequest)),
        }
    ),
)
async def swap(request: Request, dry_run: DryRun = False) -> Swapped:
    """Verify and warm a bundle, then serve it on every replica: at its own γ, or one from `images`.

    A form has no null, so there a blank `bundle` stands for the starting BUNDLE.
    """
    service = service_of(request)
    async with service.body(request, max_files=MAX_CALIBRATION_UPLOADS) as body:
        is_form = body.raw is None
        fields = {k: v or None for k, v in body.fields.items() if v or k == "bundle"}
        values = fields if is_form else body.json()
        asked = validated(SwapRequest, values, strict=not is_form)
        asked.dry_run |= dry_run
        review = service.kept if service.settings.review else None
        return await asyncio.to_thread(swap_model, service.deployment, review, asked, body.files)
