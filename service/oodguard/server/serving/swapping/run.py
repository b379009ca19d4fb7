"""A request for a swap, checked and carried out. It blocks, so run it off the event loop."""

from collections.abc import Sequence

from oodguard.errors import CalibrationError, DiscardsCalibrationError, InvalidValueError
from oodguard.server.protocol.schemas import RateRequest
from oodguard.server.protocol.swap_schemas import (
    Recalibration,
    Swapped,
    SwapRequest,
    TracedThreshold,
)
from oodguard.server.protocol.uploads import NamedFile
from oodguard.server.serving.deployment import Deployment, Served
from oodguard.server.serving.recalibration import (
    FROM_SAMPLE,
    FROM_UPLOADS,
    CalibrationPhoto,
    recalibrate_on,
)
from oodguard.server.serving.review.sample import calibration_photos
from oodguard.server.serving.review.store import ReviewStore
from oodguard.server.serving.swapping.effect import effect_on_sample, same_view
from oodguard.server.serving.swapping.origin import dropped, photos_behind, set_by_operator
from oodguard.server.state.revisions import Revision


def swap_model(
    deployment: Deployment,
    review: ReviewStore | None,
    asked: SwapRequest,
    files: Sequence[NamedFile],
) -> Swapped:
    if asked.from_sample and files:
        raise InvalidValueError("Give photos or `from_sample`, not both.")

    def prepare(before: Served, after: Served) -> Swapped:
        live, revision = before.revision, after.revision
        if files:
            classes = after.guard.manifest.classes
            photos = [CalibrationPhoto.of_upload(file, classes) for file in files]
            revision = _carry_over(before, after, asked, photos, FROM_UPLOADS)
        elif asked.from_sample:
            revision = _carry_over(
                before, after, asked, _sample(review, before, after), FROM_SAMPLE
            )
        old, new = _traced(before, live), _traced(after, revision)
        refusal = None
        if old.from_photos and not new.from_photos and not asked.force:
            refusal = _refusal(old.from_photos, before, after)
            if not asked.dry_run:
                raise DiscardsCalibrationError(f"Nothing was changed. {refusal}")
        return Swapped(
            model=after.guard.manifest.name,
            digest=after.guard.bundle.digest,
            input=after.guard.manifest.input,
            threshold=new.threshold,
            revision=new.revision,
            previous_model=before.guard.manifest.name,
            dry_run=asked.dry_run,
            before=old,
            after=new,
            dropped=dropped(live.calibration, before.guard.calibration, revision.calibration),
            refusal=refusal,
            sample=effect_on_sample(review, before, after, revision)
            if asked.dry_run and review
            else None,
        )

    return deployment.swap(asked.bundle, prepare, dry_run=asked.dry_run)


def _carry_over(
    before: Served,
    after: Served,
    asked: SwapRequest,
    photos: Sequence[CalibrationPhoto],
    source: str,
) -> Revision:
    """Calibrate the new model before it serves, at any rate and bound that the operator set."""
    promise = set_by_operator(before.revision.calibration, before.guard.calibration)
    promise.pop("threshold", None)  # It is on the old model's scale.
    options = asked.model_dump(include={"dry_run", "force", "groups"})
    return recalibrate_on(after, RateRequest(**promise, **options), photos, source).after


def _sample(review: ReviewStore | None, before: Served, after: Served) -> list[CalibrationPhoto]:
    if review is None:
        raise CalibrationError("Nothing was changed: review is off, so there is no sample.")
    if not same_view(before.guard.manifest.input, after.guard.manifest.input):
        raise CalibrationError(
            "Nothing was changed: the sample was kept at another input size or crop than "
            f"{after.guard.manifest.name} takes, which would bend its γ. Give the original photos."
        )
    return calibration_photos(review, before.guard.bundle.digest, after.guard.bundle)


def _traced(served: Served, revision: Revision) -> TracedThreshold:
    origin = photos_behind(revision, served.threshold.store.history())
    photos = origin and Recalibration(
        source=origin.source, revision=origin.number, created_at=origin.created_at
    )
    return TracedThreshold.of(revision, served.guard.outliers, from_photos=photos)


def _refusal(origin: Recalibration, before: Served, after: Served) -> str:
    old, new = before.guard.manifest, after.guard.manifest
    ways = "--recalibrate DIR, a folder of such photos (multipart `images` over HTTP)"
    if origin.source == FROM_SAMPLE and same_view(old.input, new.input):
        ways = f"--recalibrate-from-sample (`from_sample` over HTTP), or with {ways}"
    return (
        f"This swap would discard a recalibration: {old.name}'s γ was set from your photos on "
        f"{origin.created_at:%Y-%m-%d} (revision {origin.revision}), and {new.name} has only its "
        "bundle's calibration photos, so it may reject far more of your traffic. To carry the "
        f"recalibration over, swap with {ways}. To go on without it, pass --force (`force`)."
    )
