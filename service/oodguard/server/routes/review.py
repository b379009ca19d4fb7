"""Routes for the images kept under --review."""

import asyncio
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import Path, Query, Request
from fastapi.responses import Response, StreamingResponse

from oodguard.errors import NotFoundError
from oodguard.server.protocol.review_schemas import (
    Counted,
    HiddenImages,
    ImagesRequest,
    Labelled,
    LabelRequest,
    Review,
    ReviewImage,
    SampleRequest,
)
from oodguard.server.protocol.schemas import ThresholdChange, takes_json
from oodguard.server.routes.admin import DryRun, admin_routes, change_threshold, read_json
from oodguard.server.service import Service, service_of
from oodguard.server.serving.deployment import Served
from oodguard.server.serving.recalibration import FROM_SAMPLE, recalibrate_on
from oodguard.server.serving.review.export import Kind, export_paths, zipped
from oodguard.server.serving.review.groups import group_alike
from oodguard.server.serving.review.labels import checked_label
from oodguard.server.serving.review.sample import calibration_photos
from oodguard.server.serving.review.store import KeptImage, distinct
from oodguard.server.serving.thresholds import Change

PRIVATE = {"Cache-Control": "no-store"}
LATEST_DATE = datetime(9999, 1, 1, tzinfo=UTC).timestamp()  # a stored time can be any number

Grouped = Annotated[bool, Query(description="False is quicker, and gives one group of rejects.")]
Exported = Annotated[
    Kind, Query(description="All classes, the model's, those that it lacks, or no class.")
]
OnlyLabels = Annotated[tuple[str, ...], Query(description="Only these classes.")]
Hidden = Annotated[bool, Query(description="The images of models that are not in service.")]
KeepLabelled = Annotated[bool, Query(description="For `rejects`: spare the labelled ones.")]
ExpectedLabelled = Annotated[
    int | None, Query(ge=0, description="For `labelled`: 409 unless so many are labelled.")
]

router = admin_routes("review")


def _reviewing(request: Request) -> Service:
    service = service_of(request)
    if not service.settings.review:
        raise NotFoundError("Review is off; start the server with --review to keep images.")
    return service


def kept_png(request: Request, image_id: int) -> bytes:
    service = _reviewing(request)
    png = service.kept.png(service.served.guard.bundle.digest, image_id)
    if png is None:
        raise NotFoundError(f"No image {image_id} is kept.")
    return png


@router.get("/review")
def review(request: Request, grouped: Grouped = True) -> Review:
    """The rejects, the random sample, the queue and the labelled images of the model in service."""
    service = _reviewing(request)
    bundle, store = service.served.guard.bundle, service.kept
    kept, hidden = store.images(bundle.digest), distinct(store.hidden_images(bundle.digest))

    def shown(images: Iterable[KeptImage]) -> list[ReviewImage]:
        return [_described(image, bundle.manifest.classes) for image in distinct(images)]

    rejects = {image.id: image for image in shown(each for each in kept if each.rejected)}
    queued = (image for image in kept if image.reason)
    queue = shown(sorted(queued, key=lambda image: (image.reason, -(image.priority or 0))))
    embeddings = store.embeddings(bundle.digest) if grouped else {}

    def groups(ids: list[int]) -> list[list[int]]:
        if grouped:
            return group_alike({id_: embeddings[id_] for id_ in ids if id_ in embeddings})
        return [ids] if ids else []

    return Review(
        rejects=[[rejects[id_] for id_ in group] for group in groups(list(rejects))],
        queue=queue,
        queue_groups=groups([image.id for image in queue if image.reason == "cluster"]),
        queue_size=sum(store.queue_room.values()),
        sample=shown(image for image in kept if image.sampled),
        labelled=shown(image for image in kept if image.labelled),
        size=store.size,
        sample_full=sum(image.sampled for image in kept) >= store.size,
        rejects_full=sum(image.rejected and not image.sampled for image in kept) >= store.size,
        skipped=service.collector.skipped(bundle.digest) if service.collector else 0,
        hidden=HiddenImages(images=len(hidden), labelled=sum(each.labelled for each in hidden)),
    )


@router.get(
    "/review/images/{image_id}",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}},
)
def image(request: Request, image_id: Annotated[int, Path(ge=0, lt=2**63)]) -> Response:
    """One image, as the model saw it."""
    return Response(kept_png(request, image_id), media_type="image/png", headers=PRIVATE)


@router.post("/review/labels", openapi_extra=takes_json(LabelRequest))
async def label(request: Request) -> Labelled:
    """Say what images show. Only a class that the model knows makes them in-distribution."""
    service, asked = _reviewing(request), await read_json(request, LabelRequest)
    bundle = service.served.guard.bundle
    classes = bundle.manifest.classes
    name = None if asked.label is None else checked_label(asked.label, classes)
    count, name = await asyncio.to_thread(
        service.kept.label,
        bundle.digest,
        asked.ids,
        name,
        is_new=name not in classes,
        replace=asked.replace,
    )
    return Labelled(images=count, label=name)


@router.post("/review/unlabel", openapi_extra=takes_json(ImagesRequest))
async def unlabel(request: Request) -> Counted:
    """Take labels back."""
    service, asked = _reviewing(request), await read_json(request, ImagesRequest)
    digest = service.served.guard.bundle.digest
    return Counted(images=await asyncio.to_thread(service.kept.unlabel, digest, asked.ids))


@router.get(
    "/review/export",
    response_class=Response,
    responses={200: {"content": {"application/zip": {}}}},
)
def export(
    request: Request, classes: Exported = "all", label: OnlyLabels = (), hidden: Hidden = False
) -> Response:
    """The labelled images, as a zip with a folder for each class."""
    service = _reviewing(request)
    bundle, store = service.served.guard.bundle, service.kept
    kept = store.hidden_images(bundle.digest) if hidden else store.images(bundle.digest)
    if not (paths := export_paths(kept, bundle.manifest.classes, classes, label)):
        raise NotFoundError("No image has such a label yet.")

    def files() -> Iterator[tuple[str, bytes]]:
        for path, image in paths.items():
            if png := store.png(image.bundle_digest, image.id):
                yield path, png

    headers = {**PRIVATE, "Content-Disposition": f'attachment; filename="review-{classes}.zip"'}
    return StreamingResponse(zipped(files()), media_type="application/zip", headers=headers)


@router.post("/review/recalibrate", openapi_extra=takes_json(SampleRequest))
async def recalibrate_from_sample(request: Request, dry_run: DryRun = False) -> ThresholdChange:
    """Set γ from the random sample's in-distribution images, once all of it is labelled."""
    service, asked = _reviewing(request), await read_json(request, SampleRequest)
    asked.dry_run |= dry_run

    def change(served: Served) -> Change:
        bundle = served.guard.bundle
        photos = calibration_photos(service.kept, bundle.digest, bundle, asked.through)
        return recalibrate_on(served, asked, photos, FROM_SAMPLE)

    return await change_threshold(request, change, dry_run=asked.dry_run)


@router.delete("/review/pools/{pool}")
def discard(
    request: Request,
    pool: Literal["sample", "rejects", "queue", "labelled"],
    keep_labelled: KeepLabelled = False,
    expected_labelled: ExpectedLabelled = None,
) -> Counted:
    """Empty the sample, or delete the rejects, the unlabelled queue or the labelled images.

    The sample's rejected and labelled images stay on, as such, and only `sample` changes the
    sample. Other models' images are never touched.
    """
    service = _reviewing(request)
    digest, store = service.served.guard.bundle.digest, service.kept
    if pool == "sample":
        return Counted(images=store.discard_sample(digest))
    if pool == "queue":
        return Counted(images=store.discard_queue(digest))
    if pool == "rejects":
        return Counted(images=store.discard_rejects(digest, keep_labelled=keep_labelled))
    return Counted(images=store.discard_labelled(digest, expected_labelled))


def _described(image: KeptImage, classes: list[str]) -> ReviewImage:
    return ReviewImage(
        id=image.id,
        name=image.name,
        seen_at=datetime.fromtimestamp(image.seen_at, UTC),
        expires_at=datetime.fromtimestamp(min(image.expires_at, LATEST_DATE), UTC),
        ood_score=image.score,
        predicted=classes[image.predicted],
        rejected=image.rejected,
        sampled=image.sampled,
        labelled=image.labelled,
        label=image.label,
        reason=image.reason,
    )
