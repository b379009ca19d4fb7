"""Routes that teach the guard, and show and remove its lessons."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from fastapi import Path, Query, Request, Response

from oodguard.calibration.taught import Lesson
from oodguard.errors import (
    ConflictError,
    InvalidValueError,
    KnownClassError,
    NotFoundError,
    listing,
)
from oodguard.server.protocol.schemas import (
    FILES,
    ChangeRequest,
    RevisionNumber,
    ThresholdChange,
    blank_fields,
    takes,
    validated,
    with_fields,
)
from oodguard.server.protocol.teaching_schemas import (
    ExampleInfo,
    LessonChange,
    LessonInfo,
    LessonRequest,
    Lessons,
    TeachRequest,
)
from oodguard.server.protocol.uploads import NamedFile
from oodguard.server.routes.admin import DryRun, admin_routes, change_threshold
from oodguard.server.service import Service, service_of
from oodguard.server.serving.deployment import Served
from oodguard.server.serving.thresholds import Change
from oodguard.teaching.teacher import MOST_EXAMPLES

ExampleId = Annotated[str, Path(pattern="^[0-9a-f]{16}$")]
ExpectedRevision = Annotated[RevisionNumber | None, Query(description="409 unless it is live.")]

router = admin_routes("teaching")


@router.get("/teach")
def lessons(request: Request) -> Lessons:
    """The lessons in force."""
    served = service_of(request).served
    revision = served.revision
    taught = revision.calibration.lessons
    names = served.lessons.photos.names([each for lesson in taught for each in lesson.examples])
    return Lessons(lessons=[_described(each, names) for each in taught], revision=revision.number)


@router.post(
    "/teach",
    openapi_extra=takes(
        {
            "multipart/form-data": with_fields(
                "images", images=FILES, **blank_fields(LessonRequest)
            ),
            "application/json": TeachRequest.model_json_schema(),
        }
    ),
)
async def teach(request: Request, dry_run: DryRun = False) -> LessonChange:
    """Reject what looks like these uploads or review images, at the same reject rate."""
    service = service_of(request)
    details: dict[str, object] = {}
    async with service.body(request, max_files=MOST_EXAMPLES) as body:
        asked = validated(TeachRequest, body.options(), strict=body.raw is not None)
        asked.dry_run |= dry_run
        if bool(body.files) == bool(asked.ids):
            raise InvalidValueError("Give either multipart `images`, or `ids` of review images.")

        def change(served: Served) -> Change:
            files = body.files or _review_images(service, served, asked.ids)
            made, outcome = served.lessons.teach(files, asked)
            # A swap that began before the lesson was stored may not have seen it.
            if service.deployment.agreed().guard.bundle.digest != served.guard.bundle.digest:
                raise ConflictError("Another model was swapped in meanwhile; teach it again.")
            names = {example.id: example.name for example in outcome.taught}
            details.update(lesson=_described(outcome.lesson, names), refused=outcome.refused)
            return made

        answer = await change_threshold(request, change, dry_run=asked.dry_run)
    return LessonChange.model_validate(dict(answer) | details)


@router.delete("/teach/{lesson_id}")
async def remove(
    request: Request,
    lesson_id: str,
    dry_run: Annotated[bool, Query(description="Show the effect and change nothing.")] = False,
    expected_revision: ExpectedRevision = None,
) -> ThresholdChange:
    """Remove one lesson, as a new revision."""
    # A misspelt `dry_run` must not remove it.
    if unknown := sorted(request.query_params.keys() - ChangeRequest.model_fields.keys()):
        raise InvalidValueError(f"These options are not known: {listing(unknown, 5)}.")
    asked = ChangeRequest(dry_run=dry_run, expected_revision=expected_revision)
    return await change_threshold(
        request, lambda served: served.lessons.remove(lesson_id, asked), dry_run=dry_run
    )


@router.get(
    "/teach/examples/{example_id}",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}},
)
def example(request: Request, example_id: ExampleId) -> Response:
    """One example, as the model that was first taught it saw it."""
    pngs = service_of(request).served.lessons.photos.pngs([example_id])
    if example_id not in pngs:
        raise NotFoundError(f"This server has no photo of an example {example_id}.")
    return Response(pngs[example_id], media_type="image/png", headers={"Cache-Control": "no-store"})


def _review_images(service: Service, served: Served, ids: Sequence[int]) -> list[NamedFile]:
    if not service.settings.review:
        raise NotFoundError("Review is off, so there are no ids; upload the photos instead.")
    bundle = served.guard.bundle
    kept = {image.id: image for image in service.kept.images(bundle.digest)}
    pngs = {
        id_: png for id_ in ids if id_ in kept and (png := service.kept.png(bundle.digest, id_))
    }
    if missing := [str(id_) for id_ in ids if id_ not in pngs]:
        raise NotFoundError(f"Nothing was taught: these images are not kept: {listing(missing)}.")
    names = {id_: f"{kept[id_].name} (image {id_})".lstrip() for id_ in pngs}
    if known := [names[id_] for id_ in pngs if kept[id_].label in bundle.manifest.classes]:
        raise KnownClassError(
            f"Nothing was taught: these are labelled as a known class: {listing(known)}."
        )
    return [NamedFile(names[id_], png) for id_, png in pngs.items()]


def _described(lesson: Lesson, names: Mapping[str, str]) -> LessonInfo:
    examples = [ExampleInfo(id=each, name=names.get(each)) for each in lesson.examples]
    return LessonInfo(id=lesson.id, name=lesson.name, examples=examples)
