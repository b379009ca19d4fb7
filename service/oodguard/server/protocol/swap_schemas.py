"""The JSON that the routes for models take and give."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field

from oodguard.images import InputSpec
from oodguard.server.protocol.schemas import AdminRequest, ThresholdState, example


class SwapRequest(AdminRequest):
    model_config = ConfigDict(json_schema_extra=example(bundle="shop-v2", dry_run=True))

    bundle: str | None = Field(
        max_length=255, description="A name in the models folder; null for the starting BUNDLE."
    )
    from_sample: bool = Field(False, description="Set its γ from the labelled random sample.")
    groups: bool = Field(True, description="Count photos that belong together as one.")
    force: bool = Field(
        False,
        description="Discard a γ set from photos, or take a new one that lets in far more.",
    )


class Recalibration(BaseModel):
    source: str
    revision: int
    created_at: datetime


class TracedThreshold(ThresholdState):
    from_photos: Recalibration | None = Field(
        description="The revision that brought its calibration photos; null for the bundle's own."
    )


class Rejections(BaseModel):
    images: int
    before: int = Field(description="Rejected by the model in service, at the live γ.")
    after: int


class SampleEffect(BaseModel):
    """Both models' verdicts on the random sample, less the images that either was fitted on."""

    all: Rejections
    known: Rejections = Field(description="Labelled with one of the new model's classes.")
    foreign: Rejections = Field(description="Labelled with any other class, or with none.")
    newly_rejected: list[int] = Field(description="The ids of review images.")
    newly_accepted: list[int]
    relabelled: list[int] = Field(description="Accepted by both, as different classes.")
    approximate: bool = Field(description="The images were kept at another input size or crop.")


class Swapped(BaseModel):
    model: str
    digest: str
    input: InputSpec
    threshold: float
    revision: int
    previous_model: str
    dry_run: bool
    before: TracedThreshold
    after: TracedThreshold
    dropped: dict[str, float] = Field(
        description="What was set on the running server and does not carry over, by the names "
        "that /threshold/recalibrate takes."
    )
    refusal: str | None = Field(description="After a dry run: why the swap itself would stop.")
    sample: SampleEffect | None = Field(description="After a dry run, if review has a sample.")


class Bundles(BaseModel):
    bundles: list[str]
