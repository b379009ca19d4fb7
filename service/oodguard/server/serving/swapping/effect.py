"""What two models make of the review's random sample."""

from dataclasses import dataclass

from oodguard.guard import Verdict
from oodguard.images import InputSpec
from oodguard.server.protocol.swap_schemas import Rejections, SampleEffect
from oodguard.server.serving.deployment import Served
from oodguard.server.serving.review.store import KeptImage, ReviewStore, distinct
from oodguard.server.state.revisions import Revision

IMAGES_AT_ONCE = 16


@dataclass(frozen=True)
class _Pair:
    image: KeptImage
    before: Verdict
    after: Verdict


def same_view(one: InputSpec, other: InputSpec) -> bool:
    """Whether pixels that were kept for one model show all that the other would have seen."""
    return (one.height, one.width, one.crop, one.decoding.startswith("crop")) == (
        other.height,
        other.width,
        other.crop,
        other.decoding.startswith("crop"),
    )


def effect_on_sample(
    store: ReviewStore, before: Served, after: Served, revision: Revision
) -> SampleEffect | None:
    """`revision` is the new model's γ, which a dry run has not stored."""
    old, new, live = before.guard.bundle, after.guard.bundle, before.revision
    fitted = old.fitted | new.fitted
    sample = distinct(
        image
        for image in store.images(old.digest)
        if image.sampled and int(image.pixel_digest, 16) not in fitted
    )
    pairs: list[_Pair] = []
    for start in range(0, len(sample), IMAGES_AT_ONCE):
        part = sample[start : start + IMAGES_AT_ONCE]
        pngs = {image: png for image in part if (png := store.png(old.digest, image.id))}
        # The stored verdicts will not do: they date from whichever γ was live then.
        files = list(pngs.values())
        pairs += map(
            _Pair,
            pngs,
            _verdicts(before, live, files),
            _verdicts(after, revision, files),
            strict=True,
        )
    if not pairs:
        return None
    labelled, classes = [pair for pair in pairs if pair.image.labelled], new.manifest.classes
    return SampleEffect(
        all=_rejections(pairs),
        known=_rejections([pair for pair in labelled if pair.image.label in classes]),
        foreign=_rejections([pair for pair in labelled if pair.image.label not in classes]),
        newly_rejected=[p.image.id for p in pairs if p.after.rejected > p.before.rejected],
        newly_accepted=[p.image.id for p in pairs if p.after.rejected < p.before.rejected],
        relabelled=[
            p.image.id
            for p in pairs
            if not (p.before.rejected or p.after.rejected) and p.before.label != p.after.label
        ],
        approximate=not same_view(old.manifest.input, new.manifest.input),
    )


def _verdicts(served: Served, revision: Revision, files: list[bytes]) -> list[Verdict]:
    guard = served.guard
    futures = guard.batcher.stream(files)
    return [guard.verdict(each.result(), revision.calibration, top_k=1) for each in futures]


def _rejections(pairs: list[_Pair]) -> Rejections:
    return Rejections(
        images=len(pairs),
        before=sum(pair.before.rejected for pair in pairs),
        after=sum(pair.after.rejected for pair in pairs),
    )
