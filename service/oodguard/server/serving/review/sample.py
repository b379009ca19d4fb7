"""From the random sample to calibration images."""

from collections.abc import Sequence

from oodguard.bundle import Bundle
from oodguard.errors import CalibrationError
from oodguard.server.serving.recalibration import CalibrationPhoto
from oodguard.server.serving.review.store import KeptImage, ReviewStore, distinct


def calibration_photos(
    store: ReviewStore, digest: str, bundle: Bundle, through: int | None = None
) -> list[CalibrationPhoto]:
    """The photos for `bundle`'s γ, from the sample that was drawn under the model `digest`."""
    return [
        CalibrationPhoto(f"{image.name} (image {image.id})", png, image.label)
        for image in in_distribution(store.images(digest), bundle, through)
        if (png := store.png(digest, image.id))
    ]


def in_distribution(
    kept: Sequence[KeptImage], bundle: Bundle, through: int | None
) -> list[KeptImage]:
    """Return the sample's images of known classes, rejected or not, up to the id `through`.

    Any other selection would bend γ: leaving out the rejected ones lowers it, and counting
    unlabelled ones raises it until foreign images pass. The sample up to an id is still random.
    """
    sample = distinct(
        each for each in kept if each.sampled and (through is None or each.id <= through)
    )
    if unlabelled := sum(not each.labelled for each in sample):
        raise CalibrationError(
            f"Nothing was changed: {unlabelled} of the {len(sample)} images in the random sample "
            "have no label yet."
        )
    return [
        each
        for each in sample
        if each.label in bundle.manifest.classes and int(each.pixel_digest, 16) not in bundle.fitted
    ]
