"""Routes for the images kept under --review."""

import asyncio
import unicodedata
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import Path, Query, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from oodguard.errors import InvalidValueError, NotFoundError
from oodguard.server.protocol.schemas import RateRequest, ThresholdChange, takes_json
from oodguard.server.routes.admin import DryRun, acknowledge, admin_routes, read_json
from oodguard.server.service import Service, service_of
from oodguard.server.serving.recalibration import recalibrate_on
from oodguard.server.serving.review.export import folder_name, zipped
from oodguard.server.serving.review.groups import group_alike
from oodguard.server.serving.review.sample import in_distribution
from oodguard.server.serving.review.store import KeptImage
from oodguard.server.serving.thresholds import Change

LONGEST_LABEL = 100
OUTLIERS_FOLDER = "outliers"
PRIVATE = {"Cache-Control": "no-store"}

Id = Annotated[int, Field(ge=0, lt=2**63)]
Exported = Annotated[
    Literal["all", "new", "none"],
    Query(description="All classes, those that the model lacks, or the images of no class."),
]

router = admin_routes("review")


class ReviewImage(BaseModel):
    id: int
    name: str
    seen_at: datetime
    ood_score: float
    predicted: str
    rejected: bool
    labelled: bool
    label: str | None = Field(description="Null on a labelled image means: of no class.")


class Review(BaseModel):
    rejects: list[list[ReviewImage]] = Field(description="In groups by likeness, largest first.")
    sample: list[ReviewImage] = Field(description="Drawn from all traffic, oldest first.")
    size: int = Field(description="The most images that the sample holds.")


class LabelRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    ids: list[Id] = Field(min_length=1, max_length=10_000)
    label: str | None = Field(description="A class, known or new; null for images of no class.")


class SampleRequest(RateRequest):
    through: Id | None = Field(None, description="Leave out images that came after this id.")


class Counted(BaseModel):
    images: int


class Labelled(Counted):
    label: str | None


def _reviewing(request: Request) -> Service:
    service = service_of(request)
    if not service.settings.review:
        raise NotFoundError("Review is off; start the server with --review to keep images.")
    return service


@router.get("/review")
def review(request: Request) -> Review:
    """The rejected images and the random sample, for the model in service."""
    service = _reviewing(request)
    bundle = service.served.guard.bundle
    embeddings = service.kept.reject_embeddings(bundle.digest)
    kept = {image.id: image for image in service.kept.images(bundle.digest)}

    def shown(image: KeptImage) -> ReviewImage:
        return ReviewImage(
            id=image.id,
            name=image.name,
            seen_at=datetime.fromtimestamp(image.seen_at, UTC),
            ood_score=image.score,
            predicted=bundle.manifest.classes[image.predicted],
            rejected=image.rejected,
            labelled=image.labelled,
            label=image.label,
        )

    groups = group_alike({id_: each for id_, each in embeddings.items() if id_ in kept})
    return Review(
        rejects=[[shown(kept[id_]) for id_ in group] for group in groups],
        sample=[shown(image) for image in kept.values() if image.sampled],
        size=service.kept.size,
    )


@router.get(
    "/review/images/{image_id}",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}},
)
def image(request: Request, image_id: Annotated[int, Path(ge=0, lt=2**63)]) -> Response:
    """One image, as the model saw it."""
    service = _reviewing(request)
    png = service.kept.png(service.served.guard.bundle.digest, image_id)
    if png is None:
        raise NotFoundError(f"No image {image_id} is kept.")
    return Response(png, media_type="image/png", headers=PRIVATE)


@router.post("/review/labels", openapi_extra=takes_json(LabelRequest))
async def label(request: Request) -> Labelled:
    """Say what images show. Only a class that the model knows makes them in-distribution."""
    service, asked = _reviewing(request), await read_json(request, LabelRequest)
    bundle, name = service.served.guard.bundle, asked.label
    if name is not None and name not in bundle.manifest.classes:
        name = _checked_label(name, bundle.manifest.classes)
    count = await asyncio.to_thread(service.kept.label, bundle.digest, asked.ids, name)
    return Labelled(images=count, label=name)


@router.get(
    "/review/export",
    response_class=Response,
    responses={200: {"content": {"application/zip": {}}}},
)
def export(request: Request, classes: Exported = "all") -> Response:
    """The labelled images, as a zip with a folder for each class."""
    service = _reviewing(request)
    bundle = service.served.guard.bundle
    left_out = {None, *bundle.manifest.classes} if classes == "new" else {None}
    chosen = {
        image.pixel_digest: image
        for image in service.kept.images(bundle.digest)
        if image.labelled
        and (image.label is None if classes == "none" else image.label not in left_out)
    }
    if not chosen:
        raise NotFoundError("No image has such a label yet.")

    def files() -> Iterator[tuple[str, bytes]]:
        # Named by content, so that exports can be unpacked over each other.
        for digest, image in chosen.items():
            folder = OUTLIERS_FOLDER if image.label is None else folder_name(image.label)
            if png := service.kept.png(bundle.digest, image.id):
                yield f"{folder}/{digest}.png", png

    headers = {**PRIVATE, "Content-Disposition": f'attachment; filename="review-{classes}.zip"'}
    return StreamingResponse(zipped(files()), media_type="application/zip", headers=headers)


@router.post("/review/recalibrate", openapi_extra=takes_json(SampleRequest))
async def recalibrate_from_sample(request: Request, dry_run: DryRun = False) -> ThresholdChange:
    """Set γ from the random sample's in-distribution images, once all of it is labelled."""
    service, asked = _reviewing(request), await read_json(request, SampleRequest)
    asked.dry_run |= dry_run

    def change() -> Change:
        served = service.deployment.agreed()
        bundle = served.guard.bundle
        usable = in_distribution(service.kept.images(bundle.digest), bundle, asked.through)
        judged = [(image.score, image.predicted) for image in usable]
        return recalibrate_on(served, asked, judged, "review sample")

    return acknowledge(request, await asyncio.to_thread(change), dry_run=asked.dry_run)


@router.delete("/review/pools/{pool}")
def discard(request: Request, pool: Literal["sample", "rejects"]) -> Counted:
    """Delete the sample, or the rejects outside it, labels and all. Collecting starts afresh."""
    return Counted(images=_reviewing(request).kept.discard(sampled=pool == "sample"))


def _checked_label(given: str, classes: list[str]) -> str:
    name = unicodedata.normalize("NFC", given).strip()
    if not (0 < len(name) <= LONGEST_LABEL and name.isprintable()):
        raise InvalidValueError(f"A label is 1 to {LONGEST_LABEL} printable characters.")
    # As a new class, `Shirt` would silently take shirts out of the calibration.
    return next((known for known in classes if known.casefold() == name.casefold()), name)
