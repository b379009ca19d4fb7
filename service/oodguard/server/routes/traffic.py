"""Routes about the images that this replica has lately judged."""

from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from oodguard.server.protocol.schemas import (
    HISTOGRAM_BINS,
    Interval,
    OutliersAccepted,
    ThresholdState,
    problems,
)
from oodguard.server.service import service_of

router = APIRouter(tags=["traffic"], responses=problems(503))


class Drift(BaseModel):
    alarm: bool
    evidence: float = Field(description="The alarm rings at 1.")


class ClassShare(BaseModel):
    label: str
    recent: float
    calibration: float | None


class RecentTraffic(BaseModel):
    digest: str
    threshold: ThresholdState
    images: int = Field(description="How many of the latest images the figures cover.")
    ood_rate: float = Field(description="The share of them that the live threshold rejects.")
    scores: list[float] = Field(description="Their OOD scores, lowest first.")
    counts: list[int] = Field(description="Scores in the bins of /threshold/histogram.")
    above: int = Field(description="Scores past the last bin; those below count in the first.")
    classes: list[ClassShare]
    drift: dict[str, Drift] = Field(description="By signal, once there has been traffic.")


class Preview(BaseModel):
    threshold: float
    reject_rate_interval: Interval
    outliers_accepted: OutliersAccepted
    recent_ood_rate: float | None = Field(description="What it would reject of recent traffic.")
    revision: int = Field(description="The live one, to send as `expected_revision`.")


@router.get("/traffic")
def traffic(request: Request) -> RecentTraffic:
    """The latest images' OOD rate, scores and classes, and the drift alarms."""
    served = service_of(request).served
    recent, revision = served.traffic.recent(), served.revision
    labels, reference = served.guard.manifest.classes, revision.class_counts
    edges = np.histogram_bin_edges(revision.calibration.scores, HISTOGRAM_BINS)
    counts, _ = np.histogram(np.maximum(recent["score"], edges[0]), edges)
    shares = np.bincount(recent["predicted"], minlength=len(labels)) / max(len(recent), 1)
    return RecentTraffic(
        digest=served.guard.bundle.digest,
        threshold=ThresholdState.of(revision, served.guard.outliers),
        images=len(recent),
        ood_rate=served.traffic.ood_rate(revision.calibration.threshold),
        scores=np.sort(recent["score"]).tolist(),
        counts=counts.tolist(),
        above=len(recent) - int(counts.sum()),
        classes=[
            ClassShare(
                label=label,
                recent=shares[index],
                calibration=reference[index] / sum(reference) if reference else None,
            )
            for index, label in enumerate(labels)
        ],
        drift={
            signal: Drift(alarm=alarm.ringing, evidence=alarm.evidence)
            for signal, alarm in served.traffic.alarms.items()
        },
    )


@router.get("/threshold/preview", responses=problems(422))
def preview(request: Request, reject_rate: Annotated[float, Query(gt=0, lt=1)]) -> Preview:
    """The γ that a reject rate would give. It changes nothing, and needs no token."""
    served = service_of(request).served
    has_traffic, revision = len(served.traffic.recent()) > 0, served.revision
    proposed = revision.calibration.with_rate(reject_rate)
    return Preview(
        threshold=proposed.threshold,
        reject_rate_interval=proposed.interval(),
        outliers_accepted=served.guard.outliers.accepted_by(proposed),
        recent_ood_rate=served.traffic.ood_rate(proposed.threshold) if has_traffic else None,
        revision=revision.number,
    )
